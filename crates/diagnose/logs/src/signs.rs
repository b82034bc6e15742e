//! The table of `data/signs.yaml`, compiled so that one pass over a line tries every sign.

use std::collections::HashMap;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use regex::bytes::{Regex, RegexBuilder};
use serde::Deserialize;

use crate::{Cause, Stage, cause};

pub static TABLE: LazyLock<Table> =
    LazyLock::new(|| Table::compile(include_str!("../data/signs.yaml")).expect("data/signs.yaml is valid"));

/// How much a line says about the cause.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Rank {
    #[default]
    Sign,
    /// Also follows from other faults.
    Symptom,
    /// An error of any kind.
    Hint,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    has: Vec<String>,
    not: Vec<String>,
    regex: Option<String>,
    /// Any line of a file whose name ends so.
    pub file: Option<String>,
    pub mark: Option<String>,
    causes: Vec<String>,
    stage: Option<Stage>,
    pub rank: Rank,
    /// The sign may have a cause that is not listed.
    pub likely: bool,
    /// Marks without which it says nothing.
    pub when: Vec<String>,
    /// Marks with which it says nothing.
    pub unless: Vec<String>,
    /// Marks that end it, if they come later.
    pub until: Vec<String>,
    /// While the fault lasts, the line comes again within this many seconds.
    pub repeats: Option<i64>,
    /// It counts only among so many lines at the end of a log.
    pub last: Option<u64>,
    /// Causes whose signs follow from this one.
    pub hides: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Source {
    lists: HashMap<String, String>,
    noise: String,
    skipped: String,
    progress: Vec<Rule>,
    failures: Vec<Rule>,
}

pub struct Sign {
    pub rule: Rule,
    /// Likeliest first. Empty for progress, and for a failure with no known cause.
    pub causes: Vec<&'static Cause>,
    /// `None` for progress.
    pub stage: Option<Stage>,
    has: Vec<Term>,
    not: Vec<Term>,
    regex: Option<Regex>,
}

/// The number of a set of phrases, of which any one will do.
type Term = usize;

pub struct Table {
    pub signs: Vec<Sign>,
    phrases: AhoCorasick,
    terms_of_phrase: Vec<Vec<Term>>,
    /// A sign is tried only on lines that have its first term.
    signs_of_term: Vec<Vec<usize>>,
    noise: Term,
    skipped: Vec<String>,
}

/// What [`Table::matches`] keeps from line to line, so as not to allocate.
#[derive(Default)]
pub struct Scratch {
    line: u64,
    /// For each term: the last line that had it, and where.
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
                Some(name) => lists.get(name).ok_or_else(|| format!("there is no list {name}"))?,
                None => item,
            };
            for spelling in alternatives(expanded).flat_map(spellings) {
                let terms = self.of_phrase.entry(spelling).or_default();
                terms.extend((!terms.contains(&term)).then_some(term));
            }
        }
        Ok(term)
    }
}

fn alternatives(text: &str) -> impl Iterator<Item = &str> {
    text.split(" | ").map(str::trim)
}

/// Logs quote each other, so a phrase's quotes may be escaped for Go, JSON, CSV or XML.
fn spellings(phrase: &str) -> [String; 6] {
    let phrase = phrase.to_lowercase();
    let xml = phrase.replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;");
    let [go, json, csv, go_in_csv] = [r#"\""#, r#"\\\""#, r#""""#, r#"\"""#].map(|quote| phrase.replace('"', quote));
    [phrase, go, json, csv, go_in_csv, xml]
}

impl Sign {
    fn compile(rule: Rule, terms: &mut Terms, lists: &HashMap<String, String>) -> Result<Self, String> {
        let mut numbers = |texts: &[String]| texts.iter().map(|text| terms.add(text, lists)).collect::<Result<_, _>>();
        let has = numbers(&rule.has)?;
        let not = numbers(&rule.not)?;
        let causes = rule.causes.iter().map(|id| cause(id).ok_or_else(|| format!("there is no cause {id}")));
        let causes: Vec<_> = causes.collect::<Result<_, _>>()?;
        let stage = rule.stage.or(causes.first().map(|cause| cause.stage));
        if stage.is_some() == rule.mark.is_some() || rule.has.is_empty() == rule.file.is_none() {
            return Err(format!("{rule:?} needs one of mark, causes and stage, and one of has and file"));
        }
        let regex = rule.regex.as_ref().map(|regex| RegexBuilder::new(regex).unicode(false).build());
        Ok(Self { causes, stage, has, not, regex: regex.transpose().map_err(|error| error.to_string())?, rule })
    }
}

impl Table {
    fn compile(yaml: &str) -> Result<Self, String> {
        let Source { lists, noise, skipped, progress, failures } =
            serde_saphyr::from_str(yaml).map_err(|error| error.to_string())?;
        let mut terms = Terms::default();
        let noise = terms.add(&noise, &lists)?;
        let signs = progress.into_iter().chain(failures).map(|rule| Sign::compile(rule, &mut terms, &lists));
        let signs: Vec<Sign> = signs.collect::<Result<_, _>>()?;
        check_marks(&signs)?;
        let mut signs_of_term = vec![Vec::new(); terms.numbers.len()];
        for (number, sign) in signs.iter().enumerate() {
            sign.has.first().into_iter().for_each(|term| signs_of_term[*term].push(number));
        }
        let (phrases, terms_of_phrase): (Vec<_>, Vec<_>) = terms.of_phrase.into_iter().unzip();
        let mut builder = AhoCorasick::builder();
        let phrases = builder.ascii_case_insensitive(true).kind(Some(AhoCorasickKind::DFA)).build(phrases);
        let phrases = phrases.map_err(|error| error.to_string())?;
        let skipped = alternatives(&skipped).map(str::to_owned).collect();
        Ok(Self { signs, phrases, terms_of_phrase, signs_of_term, noise, skipped })
    }

    /// Calls `found` with each sign of progress in the line and with the first sign of failure, and where it is.
    /// A sign that depends on other lines may come to nothing, so the search goes on after it.
    pub fn matches(&self, line: &[u8], scratch: &mut Scratch, mut found: impl FnMut(usize, usize)) {
        let Scratch { line: now, seen, candidates } = scratch;
        *now += 1;
        seen.resize(self.signs_of_term.len(), (0, 0));
        candidates.clear();
        for hit in self.phrases.find_overlapping_iter(line) {
            for &term in &self.terms_of_phrase[hit.pattern()] {
                if seen[term].0 != *now {
                    seen[term] = (*now, hit.start());
                    candidates.extend(&self.signs_of_term[term]);
                }
            }
        }
        let present = |term: &Term| seen[*term].0 == *now;
        if present(&self.noise) {
            return;
        }
        candidates.sort_unstable();
        for &number in candidates.iter() {
            let sign = &self.signs[number];
            let fits = sign.has.iter().all(present) && !sign.not.iter().any(present);
            if fits && sign.regex.as_ref().is_none_or(|regex| regex.is_match(line)) {
                found(number, seen[sign.has[0]].1);
                if sign.stage.is_some() && sign.rule.when.is_empty() {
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

fn check_marks(signs: &[Sign]) -> Result<(), String> {
    let is_set = |mark: &&String| signs.iter().any(|sign| sign.rule.mark.as_ref() == Some(mark));
    let mut used = signs.iter().flat_map(|Sign { rule, .. }| rule.when.iter().chain(&rule.unless).chain(&rule.until));
    used.find(|mark| !is_set(mark)).map_or(Ok(()), |mark| Err(format!("nothing sets the mark {mark}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_in_the_table_is_named() {
        let error = |sign: &str| {
            let yaml = format!("{{lists: {{}}, noise: a, skipped: b, progress: [], failures: [{sign}]}}");
            Table::compile(&yaml).err().unwrap_or_default()
        };
        assert_eq!(error("{causes: [A1], has: [x]}"), "");
        assert_eq!(error("{causes: [Z1], has: [x]}"), "there is no cause Z1");
        assert_eq!(error("{causes: [A1], has: [$x]}"), "there is no list x");
        assert_eq!(error("{causes: [A1], has: [x], until: [dawn]}"), "nothing sets the mark dawn");
        assert!(error("{has: [x]}").contains("needs one of mark, causes and stage"));
    }
}
