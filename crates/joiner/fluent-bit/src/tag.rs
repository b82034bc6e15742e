//! A tag whose variable parts stay open, and whether a `Match` takes it.

use std::collections::BTreeSet;

use regex_automata::hybrid::dfa::DFA;
use regex_automata::{Anchored, Input};
use serde_json::{Value, json};

use crate::document::{Property, Section};
use crate::expression::Expression;
use crate::finding::Result;

pub(crate) const FILE_NAME: &str = "{file_name}";

/// A piece of a [`Tag`].
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Part {
    Text(String),
    /// Something that only the agent can fill in.
    Open {
        placeholder: String,
        /// Its value for the sample container, if that is known. The sample shows what the
        /// `kubernetes` filter makes of the tag.
        sample: Option<String>,
    },
}

impl Part {
    pub fn open(placeholder: impl Into<String>, sample: Option<&str>) -> Self {
        Self::Open {
            placeholder: placeholder.into(),
            sample: sample.map(str::to_owned),
        }
    }
}

/// The tag of all the records of a branch. No two texts are neighbours in it.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Tag(Vec<Part>);

/// Which records of a branch a filter or an output takes.
pub(crate) enum Verdict {
    Always,
    Never,
    When(Test),
}

/// A test that the agent makes, because its outcome depends on the tag's open parts.
pub(crate) struct Test {
    pub condition: Value,
    /// The same test as wildcards on the file's name, where it can be put so. With those a route
    /// need not read the files that it would drop every line of.
    pub file_names: Option<Vec<String>>,
}

impl FromIterator<Part> for Tag {
    fn from_iter<T: IntoIterator<Item = Part>>(parts: T) -> Self {
        let mut joined = Vec::new();
        for part in parts {
            match (joined.last_mut(), part) {
                (Some(Part::Text(last)), Part::Text(text)) => *last += &text,
                (_, Part::Text(text)) if text.is_empty() => {}
                (_, part) => joined.push(part),
            }
        }
        Self(joined)
    }
}

impl Tag {
    pub fn parts(&self) -> &[Part] {
        &self.0
    }

    /// Returns the tag as one of the agent's templates.
    pub fn template(&self) -> String {
        let spell = |part: &Part| match part {
            Part::Text(text) => Property::to_template(text),
            Part::Open { placeholder, .. } => placeholder.clone(),
        };
        let template: String = self.0.iter().map(spell).collect();
        // On Windows the path has its drive, as in Fluent Bit's tags there.
        template.replace("var.log.containers.{file_name}", "{dotted_path}")
    }

    pub fn sample(&self) -> Option<String> {
        let samples = self.0.iter().map(|part| match part {
            Part::Text(text) => Some(text.as_str()),
            Part::Open { sample, .. } => sample.as_deref(),
        });
        samples.collect()
    }

    /// Returns the text before the first open part, and whether that is the whole tag.
    pub fn known_start(&self) -> (&str, bool) {
        match self.0.as_slice() {
            [] => ("", true),
            [Part::Text(text), rest @ ..] => (text.as_str(), rest.is_empty()),
            _ => ("", false),
        }
    }

    /// Decides a section's `Match` and `Match_Regex`, of which either may take a tag.
    pub fn matches(&self, section: &Section) -> Result<Verdict> {
        let by_wildcard = section.text("match")?.map(|it| self.matches_wildcard(it));
        let by_regex = section.get("match_regex").map(|it| self.matches_regex(it));
        let verdicts = [by_wildcard, by_regex.transpose()?];
        Ok(match verdicts.map(|it| it.unwrap_or(Verdict::Never)) {
            [Verdict::Never, other] | [other, Verdict::Never] => other,
            [Verdict::When(one), Verdict::When(other)] => Verdict::When(Test {
                condition: json!({"any": [one.condition, other.condition]}),
                file_names: None,
            }),
            _ => Verdict::Always,
        })
    }

    fn matches_wildcard(&self, written: &str) -> Verdict {
        let wildcard = Wildcard(written);
        let (mut certain, mut possible) = (wildcard.start(), wildcard.start());
        for part in &self.0 {
            (certain, possible) = match part {
                Part::Text(text) => (
                    wildcard.after(certain, text),
                    wildcard.after(possible, text),
                ),
                Part::Open { .. } => (
                    wildcard.after_every_text(certain),
                    wildcard.after_some_text(&possible),
                ),
            };
        }
        if certain.contains(&written.len()) {
            return Verdict::Always;
        }
        if !possible.contains(&written.len()) {
            return Verdict::Never;
        }
        let file_names = match self.0.as_slice() {
            [Part::Text(start), Part::Open { placeholder, .. }] if placeholder == FILE_NAME => {
                let rests = wildcard.rests_after(start).into_iter();
                let literal = |rest: &str| rest.split('*').map(globset::escape).collect::<Vec<_>>();
                Some(rests.map(|rest| literal(rest).join("*")).collect())
            }
            _ => None,
        };
        let pieces: Vec<_> = written.split('*').map(regex::escape).collect();
        Verdict::When(Test {
            condition: self.condition(&format!("^{}$", pieces.join(".*"))),
            file_names,
        })
    }

    fn matches_regex(&self, property: &Property) -> Result<Verdict> {
        let source = Expression::of(property)?.source;
        let anchored = Expression::new(format!("^(?:{source})"), &property.line)?;
        let (start, is_whole) = self.known_start();
        let decided = if is_whole {
            Some(anchored.pattern.is_match(start))
        } else {
            decide_by_start(&source, start)
        };
        Ok(match decided {
            Some(true) => Verdict::Always,
            Some(false) => Verdict::Never,
            None => Verdict::When(Test {
                condition: self.condition(&anchored.source),
                file_names: None,
            }),
        })
    }

    fn condition(&self, expression: &str) -> Value {
        json!({"value": self.template(), "matches": expression})
    }
}

/// Says whether an anchored expression matches every text that begins with `start`, or none.
fn decide_by_start(source: &str, start: &str) -> Option<bool> {
    let automaton = DFA::new(source).ok()?;
    let mut cache = automaton.create_cache();
    let input = Input::new(start).anchored(Anchored::Yes);
    let mut state = automaton.start_state_forward(&mut cache, &input).ok()?;
    for (index, byte) in start.bytes().enumerate() {
        state = automaton.next_state(&mut cache, state, byte).ok()?;
        // A match shows one byte late, and Fluent Bit does not count an empty one.
        if state.is_match() && index > 0 {
            return Some(true);
        }
        if state.is_dead() {
            return Some(false);
        }
    }
    None
}

/// A pattern in which `*` stands for any text.
pub(crate) struct Wildcard<'a>(pub &'a str);

/// The places in a [`Wildcard`] that the text so far can have led to.
type Places = BTreeSet<usize>;

impl<'a> Wildcard<'a> {
    /// Returns the patterns of which one must match what follows `start`.
    pub fn rests_after(&self, start: &str) -> Vec<&'a str> {
        let places = self.after(self.start(), start);
        // What can follow a star is matched by the rest that begins with that star.
        let is_covered = |at: usize| at > 0 && self.is_star(at - 1);
        let places = places.into_iter().filter(|at| !is_covered(*at));
        let rests = places.filter_map(|at| self.0.get(at..));
        rests.filter(|rest| !rest.is_empty()).collect()
    }

    fn is_star(&self, at: usize) -> bool {
        self.0.as_bytes().get(at) == Some(&b'*')
    }

    fn start(&self) -> Places {
        self.with_skipped_stars([0])
    }

    /// Adds the places after each star, since a star may stand for nothing.
    fn with_skipped_stars(&self, places: impl IntoIterator<Item = usize>) -> Places {
        let mut all = Places::new();
        for mut at in places {
            while all.insert(at) && self.is_star(at) {
                at += 1;
            }
        }
        all
    }

    fn after(&self, places: Places, text: &str) -> Places {
        text.bytes().fold(places, |places, byte| {
            let step = |at: usize| match self.0.as_bytes().get(at)? {
                b'*' => Some(at),
                wanted => (*wanted == byte).then_some(at + 1),
            };
            self.with_skipped_stars(places.into_iter().filter_map(step))
        })
    }

    fn after_every_text(&self, places: Places) -> Places {
        self.with_skipped_stars(places.into_iter().filter(|at| self.is_star(*at)))
    }

    fn after_some_text(&self, places: &Places) -> Places {
        let from = |first: &usize| (*first..=self.0.len()).collect();
        places.first().map(from).unwrap_or_default()
    }
}
