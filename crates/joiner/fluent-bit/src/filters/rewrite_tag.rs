//! The `rewrite_tag` filter, whose rules send records through the pipeline again under a new tag.

use joiner_agent_base::config::routes::field::FieldPath;
use serde_json::json;

use super::grep;
use super::kubernetes::FROM_TAG;
use crate::accessor::{self, Piece};
use crate::branch::Branch;
use crate::document::Section;
use crate::expression::Expression;
use crate::finding::{Line, Result};
use crate::tag::{Part, Tag};

/// Rules can repeat a tag within itself, so its size needs a bound.
const MAX_TAG_BYTES: usize = 4096;

/// Returns a new branch for each rule, and leaves in `branch` the records that keep their tag.
pub(crate) fn apply(filter: &Section, branch: &mut Branch) -> Result<Vec<Branch>> {
    filter.allow_only(&["rule emitter_*", super::MATCH])?;
    let mut emitted = Vec::new();
    // Only the first rule that matches a record counts.
    let mut unmatched = branch.clone();
    let mut kept = Vec::new();
    for rule in filter.all("rule") {
        let line = &rule.line;
        rule.text()?;
        let words = rule.words()?;
        let [field, expression, tag, keep] = words.as_slice() else {
            let message = "a Rule has a field, an expression, a tag, and true or false";
            return Err(line.blocker(message));
        };
        if branch.rewrites.contains(line) {
            return Err(line.blocker("this filter takes the tag that its own rule makes"));
        }
        let field = accessor::field(field, line)?;
        let expression = Expression::read(expression, line)?;
        let condition = grep::condition(&field, &expression);
        if !grep::is_about_pod(&field) {
            unmatched.line_key = None;
        }
        let mut matched = unmatched.clone();
        matched.rewrites.push(line.clone());
        matched.extend(vec![json!({"include": condition})], line)?;
        matched.tag = new_tag(&mut matched, tag, (&field, &expression), line)?;
        emitted.push(matched);
        unmatched.steps.push(json!({"exclude": condition}));
        if ["true", "on", "yes"].contains(&keep.to_lowercase().as_str()) {
            kept.push(condition);
            continue;
        }
        branch.line_key.clone_from(&unmatched.line_key);
        branch.steps.push(match kept.as_slice() {
            [] => json!({"exclude": condition}),
            kept => json!({"exclude": {"all": [condition, {"not": {"any": kept}}]}}),
        });
    }
    Ok(emitted)
}

/// Says whether a branch has come from one of a filter's rules.
pub(crate) fn has_emitted(filter: &Section, branch: &Branch) -> bool {
    filter
        .all("rule")
        .any(|it| branch.rewrites.contains(&it.line))
}

/// Returns the tag that a rule makes. What it takes from the record is stored in variables, because
/// later filters may change the record. Whatever is missing is empty.
fn new_tag(
    branch: &mut Branch,
    template: &str,
    (tested, expression): (&FieldPath, &Expression),
    line: &Line,
) -> Result<Tag> {
    let mut parts = Vec::new();
    let mut has_captured = false;
    for piece in accessor::template(template, line)? {
        let value = match piece {
            Piece::Text(text) => Part::Text(text.to_owned()),
            Piece::Tag => {
                parts.extend_from_slice(branch.tag.parts());
                continue;
            }
            Piece::TagPart(number, _) => branch.tag_part(number, None),
            Piece::Field(path) => Part::open(format!("{{record.{path}}}"), Some(sample(&path))),
            Piece::Group(number) => {
                if !std::mem::replace(&mut has_captured, true) {
                    let value = format!("{{record.{tested}}}");
                    let capture = json!({"value": value, "matches": expression.source});
                    branch.extend(vec![json!({"capture": capture})], line)?;
                }
                Part::open(format!("{{vars.{number}}}"), Some("value"))
            }
        };
        parts.push(match value {
            Part::Text(_) => value,
            Part::Open {
                placeholder,
                sample,
            } => {
                let name = branch.new_variable();
                let steps = ["", &placeholder].map(|value| json!({"let": {&name: value}}));
                branch.extend(steps.into(), line)?;
                Part::open(format!("{{vars.{name}}}"), sample.as_deref())
            }
        });
    }
    let tag = Tag::from_iter(parts);
    if tag.template().len() > MAX_TAG_BYTES {
        return Err(line.blocker("this tag grows too long"));
    }
    Ok(tag)
}

/// Returns a field's value in a record of the sample container.
fn sample(path: &FieldPath) -> &'static str {
    let known = FROM_TAG
        .iter()
        .find(|(key, ..)| path.keys() == ["kubernetes", key]);
    known.map_or("value", |(.., sample)| sample)
}
