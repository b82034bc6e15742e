//! The records of one input that have come the same way through the filters so far.

use joiner_agent_base::config::routes::step::Step;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::accessor::Piece;
use crate::finding::{Line, Result};
use crate::tag::{Part, Tag, Test, Verdict};

/// Where a branch's records come from.
#[derive(Debug, Clone)]
pub(crate) enum Source {
    /// The links in `/var/log/containers`, by wildcards on their names.
    Containers {
        /// With `None` every link is read.
        include: Option<Vec<String>>,
        exclude: Vec<String>,
        /// The runtime's prefix stays on each line.
        raw_lines: bool,
    },
    /// The value of a route's `files`.
    Files(Value),
    /// The value of a route's `journal`.
    Journal(Value),
}

/// How far `fluentbit.io/exclude` counts, from least to most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum OptOut {
    Ignored,
    /// It counts only where it covers both streams of a container.
    ByContainer,
    ByStream,
}

/// A route in the making.
#[derive(Debug, Clone)]
pub(crate) struct Branch {
    pub source: Source,
    pub tag: Tag,
    pub steps: Vec<Value>,
    pub multiline: Option<Value>,
    /// The key that still holds each line as it was read. The agent joins lines before its steps,
    /// so a `multiline` filter can be carried over only while there is such a key.
    pub line_key: Option<String>,
    /// The records have the key `stream`, by which the `kubernetes` filter picks annotations.
    pub has_stream: bool,
    pub opt_out: OptOut,
    /// The `rewrite_tag` rules that have led here.
    pub rewrites: Vec<Line>,
    /// The conditions whose outcome is the same for all the records.
    decided: Vec<(Value, bool)>,
    variables: usize,
}

impl Branch {
    pub fn new(source: Source, tag: Tag) -> Self {
        Self {
            source,
            tag,
            steps: Vec::new(),
            multiline: None,
            line_key: None,
            has_stream: false,
            opt_out: OptOut::Ignored,
            rewrites: Vec::new(),
            decided: Vec::new(),
            variables: 0,
        }
    }

    pub fn reads_containers(&self) -> bool {
        matches!(self.source, Source::Containers { .. })
    }

    /// Adds the steps that a section has led to, if the agent accepts them.
    pub fn extend(&mut self, steps: Vec<Value>, line: &Line) -> Result<()> {
        if steps.iter().any(|step| Step::deserialize(step).is_err()) {
            return Err(line.blocker("the agent cannot spell a name that this section uses"));
        }
        self.steps.extend(steps);
        Ok(())
    }

    /// Settles a verdict, if the branch has been split on the same test before.
    pub fn settle(&self, verdict: Verdict) -> Verdict {
        let Verdict::When(test) = &verdict else {
            return verdict;
        };
        match self.decided.iter().find(|(it, _)| *it == test.condition) {
            Some((_, true)) => Verdict::Always,
            Some((_, false)) => Verdict::Never,
            None => verdict,
        }
    }

    /// Keeps only the records for which a test has this outcome.
    pub fn narrow(&mut self, test: &Test, outcome: bool) {
        self.decided.push((test.condition.clone(), outcome));
        match (&mut self.source, &test.file_names, outcome) {
            (Source::Containers { include, .. }, Some(names), true) if include.is_none() => {
                *include = Some(names.clone());
            }
            (Source::Containers { exclude, .. }, Some(names), false) => {
                exclude.extend_from_slice(names);
            }
            (.., true) => self.steps.push(json!({"include": test.condition})),
            (.., false) => self.steps.push(json!({"exclude": test.condition})),
        }
    }

    /// Returns a name that no other variable of the branch has.
    pub fn new_variable(&mut self) -> String {
        self.variables += 1;
        format!("tag_{}", self.variables)
    }

    /// Returns one of the parts between the tag's dots. Unless the tag's known start has it, a
    /// step is added that finds it. If the tag is too short, it is `otherwise` or has no value.
    pub fn tag_part(&mut self, number: usize, otherwise: Option<&str>) -> Part {
        let (start, is_whole) = self.tag.known_start();
        let known: Vec<_> = start.split('.').collect();
        if number < known.len() - usize::from(!is_whole) {
            return Part::Text(known[number].to_owned());
        }
        let name = self.new_variable();
        let expression = format!(r"^(?:[^.]*\.){{{number}}}(?<{name}>[^.]*)");
        let capture = json!({"value": self.tag.template(), "matches": expression});
        self.steps
            .extend(otherwise.map(|text| json!({"let": {&name: text}})));
        self.steps.push(json!({"capture": capture}));
        let sample = self.tag.sample();
        let sample = sample.as_ref().and_then(|tag| tag.split('.').nth(number));
        Part::open(format!("{{vars.{name}}}"), sample)
    }

    /// Turns a template of an output into one of the agent's.
    pub fn template(&mut self, pieces: &[Piece], line: &Line) -> Result<String> {
        let mut parts = Vec::new();
        for piece in pieces {
            match piece {
                Piece::Text(text) => parts.push(Part::Text((*text).to_owned())),
                Piece::Field(path) => parts.push(Part::open(format!("{{record.{path}}}"), None)),
                Piece::Tag => parts.extend_from_slice(self.tag.parts()),
                Piece::TagPart(number, otherwise) => parts.push(self.tag_part(*number, *otherwise)),
                Piece::Group(_) => return Err(line.blocker("there is no group to refer to here")),
            }
        }
        Ok(Tag::from_iter(parts).template())
    }

    /// Returns the keys of a route that say what it reads and what it does to each record.
    pub fn into_route(self) -> Map<String, Value> {
        let mut route = Map::new();
        let mut put = |key: &str, value: Value| route.insert(key.to_owned(), value);
        match self.source {
            Source::Containers {
                include,
                exclude,
                raw_lines,
            } => {
                if let Some(names) = include {
                    put("match", json!({"file_names": names}));
                }
                if !exclude.is_empty() {
                    put("exclude", json!([{"file_names": exclude}]));
                }
                if raw_lines {
                    put("raw_lines", true.into());
                }
                // Fluent Bit joins no stack traces unless it is told to.
                put("multiline", "none".into());
            }
            Source::Files(files) => {
                put("files", files);
            }
            Source::Journal(journal) => {
                put("journal", journal);
            }
        }
        if let Some(multiline) = self.multiline {
            put("multiline", multiline);
        }
        if self.opt_out != OptOut::Ignored {
            put("exclude_annotation", true.into());
        }
        if self.opt_out == OptOut::ByContainer {
            put("exclude_by_stream", false.into());
        }
        put("steps", self.steps.into());
        route
    }
}
