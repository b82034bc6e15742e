//! The classic syntax, with `[SECTION]` headers and indented keys.

use std::sync::Arc;

use super::{Item, Kind, Section};
use crate::finding::{Line, Result};

pub(super) fn read(path: &str, text: &str) -> Result<Vec<Item>> {
    let file: Arc<str> = path.into();
    let mut items = Vec::new();
    // A section goes on after an `@INCLUDE` or `@SET` in its middle.
    let mut open = None;
    for (index, text) in text.lines().map(str::trim).enumerate() {
        if text.is_empty() || text.starts_with('#') {
            continue;
        }
        let line = Line {
            file: file.clone(),
            number: index + 1,
        };
        if let Some(header) = text.strip_prefix('[') {
            let Some((name, _)) = header.split_once(']') else {
                return Err(line.blocker("this header has no closing bracket"));
            };
            open = Some(items.len());
            items.push(Item::Section(Section::new(kind(name), line)));
            continue;
        }
        let Some((key, value)) = text.split_once([' ', '\t']) else {
            return Err(line.blocker("this key has no value"));
        };
        let value = value.trim_start();
        if key.eq_ignore_ascii_case("@include") {
            items.push(Item::Include(line, value.to_owned()));
        } else if key.eq_ignore_ascii_case("@set") {
            let Some((name, value)) = value.split_once('=') else {
                return Err(line.blocker("@SET takes NAME=VALUE"));
            };
            items.push(Item::Set(name.to_owned(), value.to_owned()));
        } else if let Some(Item::Section(section)) = open.map(|at| &mut items[at]) {
            section.push(key, value, line);
        } else {
            return Err(line.blocker("this line is in no section"));
        }
    }
    Ok(items)
}

fn kind(name: &str) -> Kind {
    match name.trim().to_lowercase().as_str() {
        "service" => Kind::Service,
        "input" => Kind::Input,
        "filter" => Kind::Filter,
        "output" => Kind::Output,
        "parser" => Kind::Parser,
        "multiline_parser" => Kind::MultilineParser,
        _ => Kind::Other,
    }
}
