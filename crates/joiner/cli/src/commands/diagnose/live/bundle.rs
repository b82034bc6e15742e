//! Writes the evidence of a failed join as an archive that `joiner diagnose -f` reads.

use std::path::Path;

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use joiner_diagnose_logs::{FACTS_FILE, mask};
use joiner_engine::join_failure::JoinEvidence;
use joiner_model::Timestamp;

/// Every path in the archive starts with this folder.
const FOLDER: &str = "joiner-evidence-v1";

pub fn write(path: &Path, evidence: &JoinEvidence) -> Result<()> {
    let mut facts = evidence.facts.clone();
    facts
        .confirmed
        .values_mut()
        .for_each(|why| *why = mask(why).into_owned());
    let logs = evidence
        .texts
        .iter()
        .map(|(source, text)| (file_name(source), mask(text).into_owned()));
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (name, text) in logs.chain([(FACTS_FILE.to_owned(), serde_json::to_string_pretty(&facts)?)])
    {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(Timestamp::now().as_second().unsigned_abs());
        archive.append_data(&mut header, format!("{FOLDER}/{name}"), text.as_bytes())?;
    }
    std::fs::write(path, archive.into_inner()?.finish()?)
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Makes a safe file name from a source's name, which may come from the instance's own logs. The
/// ending is kept, because a name such as `err.tmp` is evidence in itself.
fn file_name(source: &str) -> String {
    let name = source
        .split('/')
        .map(|part| part.trim_matches('.'))
        .collect::<Vec<_>>()
        .join("-");
    if name.contains('.') {
        name
    } else {
        name + ".log"
    }
}

#[cfg(test)]
mod tests {
    use joiner_diagnose_logs::{Evidence, Facts};

    use super::*;

    #[test]
    fn a_cause_that_only_a_files_name_shows_is_still_found_in_the_bundle() {
        let mut evidence = JoinEvidence::default();
        evidence
            .texts
            .insert("boot/err.tmp".into(), "Zugriff verweigert".into());
        let file = tempfile::NamedTempFile::new().unwrap();
        write(file.path(), &evidence).unwrap();
        let mut evidence = Evidence::default();
        evidence.read("bundle", file.reopen().unwrap()).unwrap();
        assert_eq!(evidence.diagnose(&Facts::default()).causes[0].id, "W2");
    }
}
