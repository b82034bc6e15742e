//! The log signatures of `data/signatures.yaml`, compiled so that one pass over a line tries all of
//! them.
//!
//! A signature is a set of phrases that shows either progress or a failure. `docs/diagnose.md`
//! explains the keys of the file.

use std::collections::HashMap;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use regex::bytes::{Regex, RegexBuilder};
use serde::Deserialize;

use crate::{Cause, Stage, cause};

pub static TABLE: LazyLock<SignatureTable> = LazyLock::new(|| {
    SignatureTable::compile(include_str!("../data/signatures.yaml"))
        .expect("data/signatures.yaml is valid")
});

/// How much a matching line says about the cause. A lower rank counts only when no higher one does.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Rank {
    /// The line points at the fault itself.
    #[default]
    Signature,
    /// The line may also be a consequence of other faults.
    Symptom,
    /// The line is an error of no particular kind.
    Hint,
}

/// One signature as it is written in the file.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SignatureSpec {
    has: Vec<String>,
    not: Vec<String>,
    regex: Option<String>,
    /// The signature matches every line of a file whose name ends with this.
    pub file: Option<String>,
    pub mark: Option<String>,
    causes: Vec<String>,
    stage: Option<Stage>,
    pub rank: Rank,
    /// The signature may also have a cause that is not listed.
    pub likely: bool,
    /// The signature counts only if all of these marks are set.
    pub when: Vec<String>,
    /// The signature does not count if any of these marks is set.
    pub unless: Vec<String>,
    /// The error is resolved if one of these marks comes after it.
    pub until: Vec<String>,
    /// While the fault lasts, the line comes again within this many seconds.
    pub repeats: Option<i64>,
    /// The signature counts only within this many lines of the end of a log.
    pub last: Option<u64>,
    /// The causes whose signatures are only consequences of this one.
    pub hides: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SignatureFile {
    lists: HashMap<String, String>,
    noise: String,
    settings: String,
    skipped: String,
    progress: Vec<SignatureSpec>,
    failures: Vec<SignatureSpec>,
}

/// A compiled signature.
pub struct Signature {
    pub spec: SignatureSpec,
    /// The causes, likeliest first. There are none for progress, or for a failure with no known
    /// cause.
    pub causes: Vec<&'static Cause>,
    /// The stage that fails. It is `None` for a signature of progress.
    pub stage: Option<Stage>,
    has: Vec<Term>,
    not: Vec<Term>,
    regex: Option<Regex>,
}

/// The index of a set of phrases. A line has the term if it has any one of them.
type Term = usize;

/// All signatures, with one Aho-Corasick automaton over all their phrases.
pub struct SignatureTable {
    pub signatures: Vec<Signature>,
    phrases: AhoCorasick,
    terms_of_phrase: Vec<Vec<Term>>,
    /// A signature is tried only on lines that have its first term.
    signatures_of_term: Vec<Vec<usize>>,
    noise: Term,
    /// A line with this term shows progress at most.
    settings: Term,
    skipped: Vec<String>,
}

/// The buffers that [`SignatureTable::matches`] reuses from line to line, so that it does not
/// allocate.
#[derive(Default)]
pub struct MatchBuffers {
    line: u64,
    /// For each term, the last line that had it and the offset in that line.
    seen: Vec<(u64, usize)>,
    candidates: Vec<usize>,
}

#[derive(Default)]
struct Terms {
    numbers: HashMap<String, Term>,
    of_phrase: HashMap<String, Vec<Term>>,
}

impl Terms {
    fn add(&mut self, text: &str, lists: &HashMap<String, String>) -> Result<Term, String> {
        if let Some(term) = self.numbers.get(text) {
            return Ok(*term);
        }
        let term = self.numbers.len();
        self.numbers.insert(text.to_owned(), term);
        for item in alternatives(text) {
            let expanded = match item.strip_prefix('$') {
                Some(name) => lists
                    .get(name)
                    .ok_or_else(|| format!("there is no list {name}"))?,
                None => item,
            };
            for spelling in alternatives(expanded).flat_map(spellings) {
                let terms = self.of_phrase.entry(spelling).or_default();
                if !terms.contains(&term) {
                    terms.push(term);
                }
            }
        }
        Ok(term)
    }
}

fn alternatives(text: &str) -> impl Iterator<Item = &str> {
    text.split(" | ").map(str::trim)
}

/// Returns the ways to write a phrase. Logs quote each other, so its quotes may be escaped for Go,
/// JSON, CSV or XML.
fn spellings(phrase: &str) -> [String; 6] {
    let phrase = phrase.to_lowercase();
    let xml = phrase
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;");
    let [go, json, csv, go_in_csv] =
        [r#"\""#, r#"\\\""#, r#""""#, r#"\"""#].map(|quote| phrase.replace('"', quote));
    [phrase, go, json, csv, go_in_csv, xml]
}

impl Signature {
    fn compile(
        spec: SignatureSpec,
        terms: &mut Terms,
        lists: &HashMap<String, String>,
    ) -> Result<Self, String> {
        let mut numbers = |texts: &[String]| {
            texts
                .iter()
                .map(|text| terms.add(text, lists))
                .collect::<Result<_, _>>()
        };
        let has = numbers(&spec.has)?;
        let not = numbers(&spec.not)?;
        let causes = spec
            .causes
            .iter()
            .map(|id| cause(id).ok_or_else(|| format!("there is no cause {id}")));
        let causes: Vec<_> = causes.collect::<Result<_, _>>()?;
        let stage = spec.stage.or(causes.first().map(|cause| cause.stage));
        if stage.is_some() == spec.mark.is_some() || spec.has.is_empty() == spec.file.is_none() {
            return Err(format!(
                "{spec:?} needs one of mark, causes and stage, and one of has and file"
            ));
        }
        let regex = spec
            .regex
            .as_ref()
            .map(|regex| RegexBuilder::new(regex).unicode(false).build());
        Ok(Self {
            causes,
            stage,
            has,
            not,
            regex: regex.transpose().map_err(|error| error.to_string())?,
            spec,
        })
    }
}

impl SignatureTable {
    fn compile(yaml: &str) -> Result<Self, String> {
        let SignatureFile {
            lists,
            noise,
            settings,
            skipped,
            progress,
            failures,
        } = serde_saphyr::from_str(yaml).map_err(|error| error.to_string())?;
        let mut terms = Terms::default();
        let noise = terms.add(&noise, &lists)?;
        let settings = terms.add(&settings, &lists)?;
        let signatures = progress
            .into_iter()
            .chain(failures)
            .map(|spec| Signature::compile(spec, &mut terms, &lists));
        let signatures: Vec<Signature> = signatures.collect::<Result<_, _>>()?;
        check_marks(&signatures)?;
        let mut signatures_of_term = vec![Vec::new(); terms.numbers.len()];
        for (number, signature) in signatures.iter().enumerate() {
            if let Some(term) = signature.has.first() {
                signatures_of_term[*term].push(number);
            }
        }
        let (phrases, terms_of_phrase): (Vec<_>, Vec<_>) = terms.of_phrase.into_iter().unzip();
        let mut builder = AhoCorasick::builder();
        let phrases = builder
            .ascii_case_insensitive(true)
            .kind(Some(AhoCorasickKind::DFA))
            .build(phrases);
        let phrases = phrases.map_err(|error| error.to_string())?;
        let skipped = alternatives(&skipped).map(str::to_owned).collect();
        Ok(Self {
            signatures,
            phrases,
            terms_of_phrase,
            signatures_of_term,
            noise,
            settings,
            skipped,
        })
    }

    /// Calls `found` with the index and offset of each signature of progress in the line, and of
    /// the first signature of failure. A signature with `when` may turn out not to count, so the
    /// search goes on after it.
    pub fn matches(
        &self,
        line: &[u8],
        scratch: &mut MatchBuffers,
        mut found: impl FnMut(usize, usize),
    ) {
        let MatchBuffers {
            line: now,
            seen,
            candidates,
        } = scratch;
        *now += 1;
        seen.resize(self.signatures_of_term.len(), (0, 0));
        candidates.clear();
        for hit in self.phrases.find_overlapping_iter(line) {
            for &term in &self.terms_of_phrase[hit.pattern()] {
                if seen[term].0 != *now {
                    seen[term] = (*now, hit.start());
                    candidates.extend(&self.signatures_of_term[term]);
                }
            }
        }
        let present = |term: &Term| seen[*term].0 == *now;
        if present(&self.noise) {
            return;
        }
        if present(&self.settings) {
            candidates.retain(|number| self.signatures[*number].stage.is_none());
        }
        candidates.sort_unstable();
        for &number in candidates.iter() {
            let signature = &self.signatures[number];
            let fits = signature.has.iter().all(present) && !signature.not.iter().any(present);
            if fits
                && signature
                    .regex
                    .as_ref()
                    .is_none_or(|regex| regex.is_match(line))
            {
                found(number, seen[signature.has[0]].1);
                if signature.stage.is_some() && signature.spec.when.is_empty() {
                    break;
                }
            }
        }
    }

    pub fn skips(&self, path: &str) -> bool {
        let path = format!("/{}", path.to_lowercase().replace('\\', "/"));
        self.skipped.iter().any(|part| path.contains(part))
    }
}

fn check_marks(signatures: &[Signature]) -> Result<(), String> {
    let is_set = |mark: &&String| {
        signatures
            .iter()
            .any(|signature| signature.spec.mark.as_ref() == Some(mark))
    };
    let mut used = signatures
        .iter()
        .flat_map(|Signature { spec, .. }| spec.when.iter().chain(&spec.unless).chain(&spec.until));
    used.find(|mark| !is_set(mark))
        .map_or(Ok(()), |mark| Err(format!("nothing sets the mark {mark}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_in_the_table_is_named() {
        let error = |signature: &str| {
            let yaml = format!(
                "{{lists: {{}}, noise: a, settings: c, skipped: b, progress: [], \
                 failures: [{signature}]}}"
            );
            SignatureTable::compile(&yaml).err().unwrap_or_default()
        };
        assert_eq!(error("{causes: [A1], has: [x]}"), "");
        assert_eq!(error("{causes: [Z1], has: [x]}"), "there is no cause Z1");
        assert_eq!(error("{causes: [A1], has: [$x]}"), "there is no list x");
        assert_eq!(
            error("{causes: [A1], has: [x], until: [dawn]}"),
            "nothing sets the mark dawn"
        );
        assert!(error("{has: [x]}").contains("needs one of mark, causes and stage"));
    }
}
