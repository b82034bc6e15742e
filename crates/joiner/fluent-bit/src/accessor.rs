//! How Fluent Bit names the fields of a record and the parts of a tag, in its two notations.

use joiner_agent_base::config::routes::field::FieldPath;

use crate::finding::{Line, Result};

/// A piece of a template.
#[derive(Debug, PartialEq)]
pub(crate) enum Piece<'a> {
    Text(&'a str),
    Field(FieldPath),
    Tag,
    /// One of the parts between the tag's dots, counted from 0, and the text that stands in for it
    /// if the tag is too short.
    TagPart(usize, Option<&'a str>),
    /// A group of the expression of a `rewrite_tag` rule.
    Group(usize),
}

/// Reads a record accessor's template, such as `$TAG[1].$kubernetes['pod_name']`.
pub(crate) fn template<'a>(text: &'a str, line: &Line) -> Result<Vec<Piece<'a>>> {
    let unreadable = || {
        line.blocker(
            "this record accessor cannot be read; only a dot, a comma or a space may follow a field",
        )
    };
    let mut pieces = Vec::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('$') {
        let (piece, after) =
            if let Some(digit) = after.chars().next().and_then(|it| it.to_digit(10)) {
                (Piece::Group(digit as usize), &after[1..])
            } else if let Some(after) = after.strip_prefix("TAG[") {
                let (number, after) = after.split_once(']').ok_or_else(unreadable)?;
                let number = number.parse().map_err(|_| unreadable())?;
                (Piece::TagPart(number, Some("")), after)
            } else if let Some(after) = after.strip_prefix("TAG") {
                (Piece::Tag, after)
            } else {
                let (name, after) = after.split_at(field_length(after));
                (Piece::Field(path(name).ok_or_else(unreadable)?), after)
            };
        pieces.extend([Piece::Text(before), piece]);
        rest = after;
    }
    pieces.push(Piece::Text(rest));
    pieces.retain(|piece| *piece != Piece::Text(""));
    Ok(pieces)
}

/// Reads a template of the older `cloudwatch` plugin, such as `$(tag[1])/$(kubernetes['host'])`.
pub(crate) fn older_template<'a>(text: &'a str, line: &Line) -> Result<Vec<Piece<'a>>> {
    let unknown = || line.blocker("the agent has no such placeholder");
    let mut pieces = Vec::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("$(") {
        let (name, after) = after.split_once(')').ok_or_else(unknown)?;
        let number = name
            .strip_prefix("tag[")
            .and_then(|it| it.strip_suffix(']'));
        let piece = match (name, number) {
            ("tag", _) => Piece::Tag,
            // The plugin splits a tag into ten parts at most, of which the last is all the rest.
            (_, Some(number)) => match number.parse() {
                Ok(number @ 0..9) => Piece::TagPart(number, None),
                _ => return Err(unknown()),
            },
            ("uuid" | "ecs_task_id" | "ecs_cluster" | "ecs_task_arn", _) => return Err(unknown()),
            _ => Piece::Field(path(name).ok_or_else(unknown)?),
        };
        pieces.extend([Piece::Text(before), piece]);
        rest = after;
    }
    pieces.push(Piece::Text(rest));
    pieces.retain(|piece| *piece != Piece::Text(""));
    Ok(pieces)
}

/// Reads the field that a rule tests. Its `$` is optional. As in Fluent Bit, what follows a dot
/// does not count, so `a.b` tests the field `a`.
pub(crate) fn field(text: &str, line: &Line) -> Result<FieldPath> {
    let name = text.strip_prefix('$').unwrap_or(text);
    path(&name[..field_length(name)]).ok_or_else(|| line.blocker("this field cannot be read"))
}

/// Returns where the field at the start of `text` ends.
fn field_length(text: &str) -> usize {
    let mut is_quoted = false;
    let is_end = |letter| {
        is_quoted ^= letter == '\'';
        matches!(letter, ' ' | ',' | '"') || letter == '.' && !is_quoted
    };
    text.find(is_end).unwrap_or(text.len())
}

/// Reads `a['b']['c']`.
fn path(text: &str) -> Option<FieldPath> {
    let (first, mut rest) = text.split_at(text.find('[').unwrap_or(text.len()));
    if first.is_empty() || first.contains(['$', '(', ')', '{', '}']) {
        return None;
    }
    let mut path = FieldPath::top(first);
    while !rest.is_empty() {
        let (key, after) = rest.strip_prefix("['")?.split_once("']")?;
        path = path.join(key);
        rest = after;
    }
    Some(path)
}

/// Spells a key at the top of the record as the agent does.
pub(crate) fn top(key: &str) -> String {
    FieldPath::top(key).to_string()
}

/// Spells the keys at the top of the record that begin with `prefix`.
pub(crate) fn beginning_with(prefix: &str) -> String {
    top(prefix) + "*"
}
