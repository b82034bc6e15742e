//! The YAML syntax. It is read from the parser's events, because Fluent Bit takes every scalar as
//! text and lets keys repeat, and because each key needs its line.

use std::sync::Arc;

use serde_saphyr::granit_parser::{Event, Parser};

use super::{Item, Kind, Section};
use crate::finding::{Line, Result};

/// A tree is dropped by recursion, so its depth needs a bound.
const MAX_DEPTH: usize = 32;

struct Node {
    line: Line,
    content: Content,
}

enum Content {
    Scalar(String),
    List(Vec<Node>),
    /// Keys and values alternate.
    Map(Vec<Node>),
}

impl Node {
    fn text(&self) -> Result<&str> {
        match &self.content {
            Content::Scalar(text) => Ok(text),
            _ => Err(self.line.blocker("a single value is expected here")),
        }
    }

    /// Says whether nothing is written after a key.
    fn is_empty(&self) -> bool {
        matches!(self.text(), Ok("" | "~"))
    }

    fn items(&self) -> Result<&[Self]> {
        match &self.content {
            Content::List(items) => Ok(items),
            _ if self.is_empty() => Ok(&[]),
            _ => Err(self.line.blocker("a list is expected here")),
        }
    }

    fn entries(&self) -> Result<&[[Self; 2]]> {
        match &self.content {
            Content::Map(nodes) => Ok(nodes.as_chunks().0),
            _ if self.is_empty() => Ok(&[]),
            _ => Err(self.line.blocker("keys with values are expected here")),
        }
    }
}

pub(super) fn read(path: &str, text: &str) -> Result<Vec<Item>> {
    let mut items = Vec::new();
    for root in trees(path, text)? {
        for [key, value] in root.entries()? {
            match snake_case(key.text()?).as_str() {
                "env" => {
                    for [name, value] in value.entries()? {
                        items.push(Item::Set(name.text()?.into(), value.text()?.into()));
                    }
                }
                "includes" => {
                    for name in value.items()? {
                        items.push(Item::Include(name.line.clone(), name.text()?.into()));
                    }
                }
                "service" => items.push(Item::Section(section(Kind::Service, value)?)),
                "parsers" => items.extend(sections(Kind::Parser, value)?),
                "multiline_parsers" => items.extend(sections(Kind::MultilineParser, value)?),
                "pipeline" => items.extend(pipeline(value)?),
                // These only load plugins, and list the servers of other outputs.
                "plugins" | "upstream_servers" => {}
                _ => items.push(Item::Section(Section::new(Kind::Other, key.line.clone()))),
            }
        }
    }
    Ok(items)
}

fn pipeline(node: &Node) -> Result<Vec<Item>> {
    let mut items = Vec::new();
    for [key, value] in node.entries()? {
        let kind = match key.text()?.to_lowercase().as_str() {
            "inputs" => Kind::Input,
            "filters" => Kind::Filter,
            "outputs" => Kind::Output,
            _ => Kind::Other,
        };
        items.extend(sections(kind, value)?);
    }
    Ok(items)
}

fn sections(kind: Kind, list: &Node) -> Result<Vec<Item>> {
    let read = |node| section(kind, node).map(Item::Section);
    list.items()?.iter().map(read).collect()
}

fn section(kind: Kind, node: &Node) -> Result<Section> {
    let mut result = Section::new(kind, node.line.clone());
    for [key_node, value] in node.entries()? {
        let key = snake_case(key_node.text()?);
        match &value.content {
            Content::Map(_) if key == "processors" => {
                for [signal, list] in value.entries()? {
                    if signal.text()? == "logs" {
                        for processor in list.items()? {
                            result.processors.push(section(Kind::Filter, processor)?);
                        }
                    }
                }
            }
            Content::List(rules) if kind == Kind::MultilineParser && key == "rules" => {
                for rule in rules {
                    result.push("rule", &classic_rule(rule)?, rule.line.clone());
                }
            }
            Content::Scalar(text) => result.push(&key, text, key_node.line.clone()),
            Content::List(values) if values.iter().all(|it| it.text().is_ok()) => {
                for value in values {
                    result.push(&key, value.text()?, value.line.clone());
                }
            }
            // No key that is carried over takes more. Under this name it blocks where it matters.
            _ => result.push(&format!("({key})"), "", key_node.line.clone()),
        }
    }
    Ok(result)
}

/// Writes a multiline rule as the classic syntax does.
fn classic_rule(rule: &Node) -> Result<String> {
    let mut words = Vec::new();
    for wanted in ["state", "regex", "next_state"] {
        for [key, value] in rule.entries()? {
            if snake_case(key.text()?) == wanted {
                words.push(format!("\"{}\"", value.text()?.replace('"', "\\\"")));
            }
        }
    }
    Ok(words.join(" "))
}

/// Fluent Bit reads a key such as `mergeLog` as `merge_log`.
fn snake_case(key: &str) -> String {
    if !key.starts_with(char::is_lowercase) || key.contains('_') {
        return key.to_lowercase();
    }
    let words = key.chars().flat_map(|letter| {
        let gap = letter.is_ascii_uppercase().then_some('_');
        gap.into_iter().chain([letter.to_ascii_lowercase()])
    });
    words.collect()
}

/// Returns the root of each document.
fn trees(path: &str, text: &str) -> Result<Vec<Node>> {
    let file: Arc<str> = path.into();
    let line_at = |number| Line {
        file: file.clone(),
        number,
    };
    let mut roots = Vec::new();
    let mut open: Vec<Node> = Vec::new();
    let mut parser = Parser::new_from_str(text);
    while let Some(next) = parser.next_event() {
        let (event, span) =
            next.map_err(|error| line_at(error.marker().line()).blocker("this is not YAML"))?;
        let line = line_at(span.start.line());
        let complete = match &event {
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => open.pop(),
            _ if open.len() == MAX_DEPTH => return Err(line.blocker("this is nested too deeply")),
            Event::SequenceStart { .. } | Event::MappingStart { .. } => {
                let content = match event {
                    Event::SequenceStart { .. } => Content::List(Vec::new()),
                    _ => Content::Map(Vec::new()),
                };
                open.push(Node { line, content });
                None
            }
            Event::Alias { .. } => return Err(line.blocker("aliases are not followed")),
            _ => event.scalar().map(|(text, _)| Node {
                line,
                content: Content::Scalar(text.to_owned()),
            }),
        };
        match open.last_mut().map(|parent| &mut parent.content) {
            Some(Content::List(nodes) | Content::Map(nodes)) => nodes.extend(complete),
            _ => roots.extend(complete),
        }
    }
    Ok(roots)
}
