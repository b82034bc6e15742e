//! Finds the lines of fields. Only documents with a problem are read again for this.

use std::collections::HashMap;
use std::ops::Range;

use serde_saphyr::granit_parser::{Event, Parser};

use crate::InputProblem;

/// A file that was read, kept so that lines can be found in it.
pub struct File {
    pub name: String,
    pub text: String,
}

/// Where an object was written.
#[derive(Debug, Clone, Default)]
pub struct Origin {
    /// The file's index, or `None` for an object that came from a cluster.
    pub file: Option<usize>,
    pub document: Range<usize>,
    pub item: Option<usize>,
}

/// Gives each problem its file and line, and sorts the problems by those. A line that is already
/// set counts from the start of its document.
pub fn locate(files: &[File], mut problems: Vec<(Origin, InputProblem)>) -> Vec<InputProblem> {
    let document_of = |origin: &Origin| (origin.file, origin.document.start);
    problems.sort_by_key(|(origin, _)| document_of(origin));
    let mut counted = (None, 0, 0);
    for group in problems.chunk_by_mut(|(a, _), (b, _)| document_of(a) == document_of(b)) {
        let Origin {
            file: Some(index),
            document,
            ..
        } = group[0].0.clone()
        else {
            continue;
        };
        let file = &files[index];
        let (from, lines) = if counted.0 == Some(index) {
            (counted.1, counted.2)
        } else {
            (0, 0)
        };
        let lines_before = lines
            + file.text[from..document.start]
                .bytes()
                .filter(|byte| *byte == b'\n')
                .count();
        counted = (Some(index), document.start, lines_before);
        let paths: Vec<_> = group
            .iter()
            .map(|(origin, problem)| path(origin, problem))
            .collect();
        let lines = lines_of(
            &file.text[document],
            paths.iter().flat_map(|path| with_parents(path)),
        );
        for ((_, problem), path) in group.iter_mut().zip(&paths) {
            let line = problem
                .line
                .or_else(|| with_parents(path).find_map(|path| lines.get(path).copied().flatten()));
            problem.file.clone_from(&file.name);
            problem.line = Some(lines_before + line.unwrap_or(1));
        }
        group.sort_by_key(|(_, problem)| problem.line);
    }
    problems.into_iter().map(|(_, problem)| problem).collect()
}

/// Returns the path of a problem's field from the root of the document, with a dot before every
/// key.
fn path(origin: &Origin, problem: &InputProblem) -> String {
    let item = origin
        .item
        .map(|index| format!(".items[{index}]"))
        .unwrap_or_default();
    if problem.field.is_empty() {
        item
    } else {
        format!("{item}.{}", problem.field)
    }
}

/// Returns a path and its parents, longest first. A missing field is reported at the nearest parent
/// that is there.
fn with_parents(path: &str) -> impl Iterator<Item = &str> {
    std::iter::once(path).chain(path.rmatch_indices(['.', '[']).map(|(at, _)| &path[..at]))
}

enum Within {
    Sequence { next: usize },
    Mapping { at_key: bool },
}

fn lines_of<'a>(
    document: &str,
    wanted: impl Iterator<Item = &'a str>,
) -> HashMap<String, Option<usize>> {
    let mut lines: HashMap<_, _> = wanted.map(|path| (path.to_owned(), None)).collect();
    let mut path = String::new();
    let mut open: Vec<(usize, Within)> = Vec::new();
    let mut parser = Parser::new_from_str(document);
    while let Some(Ok((event, span))) = parser.next_event() {
        if matches!(event, Event::SequenceEnd { .. } | Event::MappingEnd { .. }) {
            open.pop();
        }
        if !event.is_node() {
            continue;
        }
        let is_value = matches!(open.last(), Some((_, Within::Mapping { at_key: false })));
        match open.last_mut() {
            Some((length, Within::Sequence { next })) => {
                path.replace_range(*length.., &format!("[{next}]"));
                *next += 1;
            }
            Some((length, Within::Mapping { at_key })) => {
                if *at_key {
                    path.replace_range(*length.., ".");
                    path += event.scalar().map_or("?", |(key, _)| key);
                }
                *at_key = !*at_key;
            }
            // The elements of a bare array count as items.
            None if matches!(event, Event::SequenceStart { .. }) => path += ".items",
            None => {}
        }
        if let Some(line) = lines.get_mut(&path)
            && !is_value
        {
            *line = Some(span.start.line());
        }
        match event {
            Event::SequenceStart { .. } => open.push((path.len(), Within::Sequence { next: 0 })),
            Event::MappingStart { .. } => open.push((path.len(), Within::Mapping { at_key: true })),
            _ => {}
        }
    }
    lines
}
