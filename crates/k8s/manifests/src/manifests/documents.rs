//! Parses the text of a file into one JSON value for each object in it.

mod objects;

use std::io::{self, Read};
use std::ops::Range;

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::{DeserializeSeed, IgnoredAny};
use serde_json::Value;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{DuplicateKeyPolicy, Error, NonFiniteFloatPolicy, UserMessageFormatter};

use self::objects::Objects;
use super::{MAX_DEPTH, MAX_FILE_BYTES};

/// Aliases may add this many values to a document, and one more for each of its bytes.
const ALIAS_VALUES: usize = 100_000;
const ALIAS_BYTES: usize = 16 << 20;

/// One YAML document or JSON object within a file.
pub struct Document {
    pub span: Range<usize>,
    /// JSON is YAML too, but its own parser is many times faster.
    is_json: bool,
}

/// Why a document cannot be parsed.
pub struct SyntaxError {
    /// The line within the document, counted from 1.
    pub line: usize,
    pub message: String,
    /// Whether the document broke a limit on its size, after which the rest of the file is not
    /// read.
    pub is_limit: bool,
}

/// Reads a file that is in UTF-8, or in UTF-16 with a byte order mark.
pub fn decode(reader: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    DecodeReaderBytesBuilder::new()
        .strip_bom(true)
        .build(reader)
        .take(MAX_FILE_BYTES + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!(
            "it is larger than the limit of {} GiB",
            MAX_FILE_BYTES >> 30
        )));
    }
    // YAML takes a lone CR for the end of a line, as the splitting and counting here must.
    for at in 0..bytes.len() {
        if bytes[at] == b'\r' && bytes.get(at + 1) != Some(&b'\n') {
            bytes[at] = b'\n';
        }
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = 1 + valid.iter().filter(|byte| **byte == b'\n').count();
        io::Error::other(format!(
            "line {line} is not UTF-8; save the file as UTF-8, or as UTF-16 with a byte order mark"
        ))
    })
}

/// Splits a file as kubectl does, at `---` lines and between JSON objects, so that a syntax error
/// costs only one document.
pub fn split(text: &str) -> Vec<Document> {
    let mut documents = Vec::new();
    let mut add = |span: Range<usize>| match json_objects(text, span.clone()) {
        Some(objects) => documents.extend(objects),
        None => documents.push(Document {
            span,
            is_json: false,
        }),
    };
    let mut start = 0;
    let mut end = 0;
    let mut has_content = false;
    for line in text.split_inclusive('\n') {
        let after = |marker| {
            line.strip_prefix(marker)
                .filter(|rest| rest.chars().next().is_none_or(char::is_whitespace))
        };
        let is_blank = |rest: &str| {
            rest.trim_start()
                .chars()
                .next()
                .is_none_or(|first| first == '#')
        };
        if let Some(rest) = after("---").or_else(|| after("...")) {
            if has_content {
                add(start..end);
            }
            has_content = !is_blank(rest);
            start = if has_content { end } else { end + line.len() };
        } else {
            // A directive such as `%YAML 1.1` is no document.
            has_content = has_content || !(is_blank(line) || line.starts_with('%'));
        }
        end += line.len();
    }
    if has_content {
        add(start..end);
    }
    documents
}

fn json_objects(text: &str, span: Range<usize>) -> Option<Vec<Document>> {
    let body = text[span.clone()].trim_start_matches("---").trim_start();
    if !body.starts_with('{') {
        return None;
    }
    let offset = span.end - body.len();
    let mut values = serde_json::Deserializer::from_str(body).into_iter::<IgnoredAny>();
    let mut documents = Vec::new();
    let mut start = offset;
    while let Some(value) = values.next() {
        value.ok()?;
        let end = offset + values.byte_offset();
        documents.push(Document {
            span: start..end,
            is_json: true,
        });
        start = end;
    }
    Some(documents)
}

/// Receives each object, with its index if it is one of the `items` of a list.
pub type Sink<'a> = &'a mut dyn FnMut(Option<usize>, Value);

impl Document {
    pub fn parse(&self, text: &str, sink: Sink) -> Result<(), SyntaxError> {
        let text = &text[self.span.clone()];
        if self.is_json {
            return Objects(sink)
                .deserialize(&mut serde_json::Deserializer::from_str(text))
                .map_err(|error| {
                    // serde_json has no error type for its limit on nesting.
                    let is_limit = error.to_string().starts_with("recursion limit");
                    SyntaxError {
                        line: error.line(),
                        message: if is_limit {
                            too_deep()
                        } else {
                            error.to_string()
                        },
                        is_limit,
                    }
                });
        }
        serde_saphyr::with_deserializer_from_str_with_options(text, options(text.len()), |it| {
            Objects(sink).deserialize(it)
        })
        .map_err(|error| explain(&error, text))
    }
}

/// Returns the options that read YAML as kubectl does. Only aliases and nesting are limited, since
/// all else grows only with the text.
fn options(bytes: usize) -> serde_saphyr::Options {
    let mut budget = serde_saphyr::Budget::default();
    budget.max_depth = MAX_DEPTH;
    budget.max_total_scalar_bytes = ALIAS_BYTES + 4 * bytes;
    budget.max_recorded_anchor_events = 10 * ALIAS_VALUES + bytes;
    budget.enforce_alias_anchor_ratio = false;
    budget.max_events = usize::MAX;
    budget.max_nodes = usize::MAX;
    budget.max_aliases = usize::MAX;
    budget.max_anchors = usize::MAX;
    budget.max_merge_keys = usize::MAX;
    let mut options = serde_saphyr::Options::default();
    options.budget = Some(budget);
    options.alias_limits.max_total_replayed_events = ALIAS_VALUES + bytes;
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    options.non_finite_float_policy = NonFiniteFloatPolicy::AsString;
    options.legacy_octal_numbers = true;
    options.emit_comments = false;
    options.with_snippet = false;
    options
}

fn too_deep() -> String {
    format!("nesting is deeper than the limit of {MAX_DEPTH} levels")
}

fn explain(error: &Error, text: &str) -> SyntaxError {
    let line = error
        .location()
        .and_then(|place| usize::try_from(place.line()).ok())
        .unwrap_or(1)
        .max(1);
    let cause = error.original_error();
    let message =
        serde_saphyr::MessageFormatter::format_message(&UserMessageFormatter, cause).into_owned();
    let limit = match (cause.budget_breach(), cause) {
        (Some(BudgetBreach::Depth { .. }), _) => Some(too_deep()),
        (Some(_), _) | (_, Error::AliasReplayLimitExceeded { .. }) => Some(format!(
            "aliases expand beyond the limit of {ALIAS_VALUES} values or {} MiB more than the \
             document's own size",
            ALIAS_BYTES >> 20
        )),
        // The parser has no error type for its own limit on nesting.
        _ if message.contains("recursion limit") => Some(too_deep()),
        _ => None,
    };
    let hint = hint(text, line);
    SyntaxError {
        line,
        is_limit: limit.is_some(),
        message: limit.unwrap_or_else(|| format!("not valid YAML: {message}{hint}")),
    }
}

fn hint(text: &str, line: usize) -> &'static str {
    let up_to_error = || text.lines().take(line);
    if up_to_error().last().is_some_and(|line| line.contains("{{")) {
        "; this looks like a template, so render it first, as with `helm template`"
    } else if up_to_error().any(|line| line.contains('\u{a0}')) {
        "; there is a no-break space on this line or above it"
    } else if up_to_error().any(|line| line.trim_start().starts_with("//")) {
        "; a comment starts with #, not //"
    } else {
        ""
    }
}
