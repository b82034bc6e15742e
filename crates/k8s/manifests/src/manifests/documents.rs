//! From the text of a file to one JSON value for each object in it.

use std::fmt;
use std::ops::Range;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{DuplicateKeyPolicy, Error, NonFiniteFloatPolicy, UserMessageFormatter};

use super::MAX_DEPTH;

/// Aliases may add this many values to a document, and one more for each of its bytes.
const ALIAS_VALUES: usize = 100_000;
const ALIAS_BYTES: usize = 16 << 20;

pub struct Document {
    pub span: Range<usize>,
    /// JSON is YAML too, but its own parser is many times faster.
    is_json: bool,
}

pub struct SyntaxError {
    /// Within the document, from 1.
    pub line: usize,
    pub message: String,
    pub is_limit: bool,
}

/// Splits as kubectl does, so that a syntax error costs one document: at `---` lines, and between JSON objects.
pub fn split(text: &str) -> Vec<Document> {
    let mut documents = Vec::new();
    let mut add = |span: Range<usize>| match json_objects(text, span.clone()) {
        Some(objects) => documents.extend(objects),
        None => documents.push(Document { span, is_json: false }),
    };
    let mut start = 0;
    let mut end = 0;
    let mut has_content = false;
    for line in text.split_inclusive('\n') {
        let after =
            |marker| line.strip_prefix(marker).filter(|rest| rest.chars().next().is_none_or(char::is_whitespace));
        let is_blank = |rest: &str| rest.trim_start().chars().next().is_none_or(|first| first == '#');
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
        documents.push(Document { span: start..end, is_json: true });
        start = end;
    }
    Some(documents)
}

/// Takes an object, and its place among the `items` of its document if it is one of them.
pub type Sink<'a> = &'a mut dyn FnMut(Option<usize>, Value);

impl Document {
    pub fn parse(&self, text: &str, sink: Sink) -> Result<(), SyntaxError> {
        let text = &text[self.span.clone()];
        if self.is_json {
            return Objects(sink).deserialize(&mut serde_json::Deserializer::from_str(text)).map_err(|error| {
                let is_limit = error.to_string().starts_with("recursion limit");
                SyntaxError {
                    line: error.line(),
                    message: if is_limit { too_deep() } else { error.to_string() },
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

/// kubectl's reading of YAML. Only aliases and nesting are limited, since the rest grows with the text alone.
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
    let line = error.location().and_then(|place| usize::try_from(place.line()).ok()).unwrap_or(1).max(1);
    let cause = error.original_error();
    let said = serde_saphyr::MessageFormatter::format_message(&UserMessageFormatter, cause).into_owned();
    let limit = match (cause.budget_breach(), cause) {
        (Some(BudgetBreach::Depth { .. }), _) => Some(too_deep()),
        (Some(_), _) | (_, Error::AliasReplayLimitExceeded { .. }) => Some(format!(
            "aliases expand beyond the limit of {ALIAS_VALUES} values or {} MiB more than the document's own size",
            ALIAS_BYTES >> 20
        )),
        _ => said.contains("recursion limit").then(too_deep),
    };
    let hint = hint(text, line);
    SyntaxError {
        line,
        is_limit: limit.is_some(),
        message: limit.unwrap_or_else(|| format!("not valid YAML: {said}{hint}")),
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

/// Hands on the items of a list one by one, so that a dump of a cluster is never in memory as values.
struct Objects<'a>(Sink<'a>);

impl<'de> DeserializeSeed<'de> for Objects<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Objects<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a Kubernetes object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let mut fields = Map::new();
        let mut kindless = Vec::new();
        let mut is_list = false;
        while let Some(key) = map.next_key::<String>()? {
            if key == "items" && fields.get("kind").and_then(Value::as_str).is_none_or(|kind| kind.ends_with("List")) {
                is_list = true;
                let mut sink = |index, item: Value| {
                    if item.is_object() && item["kind"].is_null() {
                        kindless.push((index, item))
                    } else {
                        self.0(index, item)
                    }
                };
                map.next_value_seed(Items(&mut sink))?;
            } else {
                fields.insert(key, map.next_value()?);
            }
        }
        // The items of a PodList and the like take their kind from it, which may come after them.
        let kind = fields.get("kind").and_then(Value::as_str).and_then(|kind| kind.strip_suffix("List"));
        for (index, mut item) in kindless {
            item["kind"] = kind.filter(|kind| !kind.is_empty()).into();
            if item["apiVersion"].is_null() && !item["kind"].is_null() {
                item["apiVersion"] = fields.get("apiVersion").cloned().unwrap_or_default();
            }
            self.0(index, item);
        }
        if !is_list && !fields.is_empty() {
            self.0(None, fields.into());
        }
        Ok(())
    }

    /// A bare array of objects, as `jq .items` prints it.
    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<(), A::Error> {
        Items(self.0).visit_seq(items)
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.0(None, text.into());
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_none<E>(self) -> Result<(), E> {
        Ok(())
    }
}

struct Items<'a>(Sink<'a>);

impl<'de> DeserializeSeed<'de> for Items<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Items<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of objects")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        for index in 0.. {
            let Some(item) = items.next_element()? else { break };
            self.0(Some(index), item);
        }
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }
}
