//! Checkpoints: the position in each source up to which CloudWatch has acknowledged everything.
//!
//! They are kept in a file that is appended to after each acknowledgement. The first line is
//! `{"version":1}`. Each other line is a checksum, a space and `[key, position]`. The last line for
//! a key counts, and `null` removes the key. Whatever is damaged or missing only makes positions
//! older, which repeats lines and loses none. For that reason appends are not synced.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::status::AgentStatus;

const HEADER: &str = r#"{"version":1}"#;
/// The file is rewritten once this much has been appended, and as much as it last held. The cost of
/// an append then does not grow with the number of sources.
const REWRITE_AFTER_BYTES: usize = 1 << 20;
const RETRY: Duration = Duration::from_secs(5);
const TOPIC: &str = "checkpoints";

/// The position of each source, by the source's key.
pub struct Checkpoints {
    /// This is `None` in a dry run, which stores nothing.
    path: Option<PathBuf>,
    /// Each key's `[key, position]` is kept as text, which takes a tenth of the memory of parsed
    /// JSON.
    entries: BTreeMap<String, String>,
    file: Option<File>,
    appended: usize,
    rewritten: usize,
    failed: Option<Instant>,
    status: Arc<AgentStatus>,
}

impl Checkpoints {
    pub fn open(folder: Option<&Path>, status: Arc<AgentStatus>) -> Self {
        let path = folder.map(|folder| folder.join("checkpoints"));
        let entries = path.as_deref().map(load).unwrap_or_default();
        let mut checkpoints = Self {
            path,
            entries,
            file: None,
            appended: 0,
            rewritten: 0,
            failed: None,
            status,
        };
        checkpoints.rewrite();
        checkpoints
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        let parsed = serde_json::from_str::<(String, T)>(self.entries.get(key)?);
        let warn = |error: &_| {
            tracing::warn!("the checkpoint of {key} is unusable ({error}); reading from the start")
        };
        parsed.inspect_err(warn).ok().map(|(_, position)| position)
    }

    /// Stores a position. `null` removes the key.
    pub fn set(&mut self, key: &str, position: &Value) {
        let entry = serde_json::to_string(&(key, position)).expect("any value can be written");
        let line = checked_line(&entry);
        if position.is_null() {
            self.entries.remove(key);
        } else {
            self.entries.insert(key.to_owned(), entry);
        }
        self.appended += line.len();
        match self
            .file
            .as_mut()
            .map(|file| file.write_all(line.as_bytes()))
        {
            Some(Err(error)) => self.report(&error),
            Some(Ok(())) if self.appended > REWRITE_AFTER_BYTES.max(self.rewritten) => {
                self.rewrite()
            }
            _ => {}
        }
    }

    pub fn retry_if_failed(&mut self) {
        if self.failed.is_some_and(|at| at.elapsed() > RETRY) {
            self.rewrite();
        }
    }

    /// Replaces the file with one that has a single line for each key.
    pub fn rewrite(&mut self) {
        let Some(path) = &self.path else { return };
        self.file = None;
        match write_whole(path, &self.entries) {
            Ok(file) => {
                self.file = Some(file);
                self.appended = 0;
                self.rewritten = self.entries.values().map(String::len).sum();
                self.failed = None;
                self.status.resolve_problem(TOPIC);
            }
            Err(error) => self.report(&error),
        }
    }

    fn report(&mut self, error: &io::Error) {
        self.file = None;
        self.failed = Some(Instant::now());
        let path = self.path.as_deref().unwrap_or(Path::new("")).display();
        let outcome = "logs are still shipped, but a restart will send some again";
        self.status.report_problem(
            TOPIC,
            format_args!("cannot write checkpoints to {path}: {error}; {outcome}"),
        );
    }
}

fn checked_line(entry: &str) -> String {
    format!("{:016x} {entry}\n", xxh3_64(entry.as_bytes()))
}

fn write_whole(path: &Path, entries: &BTreeMap<String, String>) -> io::Result<File> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let draft = path.with_extension("tmp");
    let mut out = BufWriter::new(File::create(&draft)?);
    writeln!(out, "{HEADER}")?;
    for entry in entries.values() {
        out.write_all(checked_line(entry).as_bytes())?;
    }
    let file = out.into_inner()?;
    file.sync_data()?;
    fs::rename(draft, path)?;
    Ok(file)
}

fn load(path: &Path) -> BTreeMap<String, String> {
    let outcome = "some logs may be sent again; none is lost";
    let bytes = match fs::read(path) {
        Ok(bytes) => bytes,
        Err(error) => {
            if error.kind() != io::ErrorKind::NotFound {
                tracing::warn!(
                    "cannot read checkpoints from {}: {error}; {outcome}",
                    path.display()
                );
            }
            return BTreeMap::new();
        }
    };
    let text = String::from_utf8_lossy(&bytes);
    let mut lines = text.lines();
    if lines.next() != Some(HEADER) {
        tracing::warn!(
            "the checkpoint file {} is corrupt or from a later release; {outcome}",
            path.display()
        );
        return BTreeMap::new();
    }
    let mut entries = BTreeMap::new();
    let mut damaged = Vec::new();
    for (number, line) in (2..).zip(lines) {
        match parse_line(line) {
            Some((key, Value::Null, _)) => {
                entries.remove(&key);
            }
            Some((key, _, entry)) => {
                entries.insert(key, entry.to_owned());
            }
            None => damaged.push(number),
        }
    }
    if let Some(first) = damaged.first() {
        let path = path.display();
        let count = damaged.len();
        tracing::warn!(
            "the checkpoint file {path} is corrupt at line {first} ({count} in all); {outcome}"
        );
    }
    entries
}

/// Returns a line's key, its position and its text after the checksum, unless the line is damaged.
pub fn parse_line(line: &str) -> Option<(String, Value, &str)> {
    let (checksum, entry) = line.split_once(' ')?;
    let (key, position) = serde_json::from_str(entry).ok()?;
    if u64::from_str_radix(checksum, 16) != Ok(xxh3_64(entry.as_bytes())) {
        return None;
    }
    Some((key, position, entry))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_anywhere_never_yields_a_position_that_was_not_stored() {
        let folder = tempfile::tempdir().unwrap();
        let mut checkpoints = Checkpoints::open(Some(folder.path()), Arc::default());
        [10, 20, 30]
            .iter()
            .for_each(|position| checkpoints.set("a", &(*position).into()));
        drop(checkpoints);
        let path = folder.path().join("checkpoints");
        let whole = fs::read(&path).unwrap();
        assert_eq!(load(&path)["a"], r#"["a",30]"#);
        for place in 0..whole.len() {
            let mut damaged = whole.clone();
            damaged[place] ^= 1;
            fs::write(&path, damaged).unwrap();
            let stored = [r#"["a",10]"#, r#"["a",20]"#, r#"["a",30]"#];
            assert!(
                load(&path)
                    .values()
                    .all(|entry| stored.contains(&entry.as_str())),
                "byte {place}"
            );
        }
    }
}
