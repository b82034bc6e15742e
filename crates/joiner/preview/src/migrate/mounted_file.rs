//! A configuration file of the old stack, and findings that quote one of its lines.

use std::fmt;

use joiner_diagnose_logs::mask;
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

use super::{MigrationFinding, Severity};
use crate::diff::free_text::harmless_parts;

/// A file may be one long line, so only this many characters are quoted.
const MAX_QUOTED: usize = 160;

/// The text of a file, and where in the cluster it is kept.
#[derive(Debug, Clone)]
pub(super) struct MountedFile {
    /// For example `ConfigMap logging/fluent-bit, key parsers.conf`.
    pub origin: String,
    pub text: String,
}

/// A place in a file. Both count from 1.
#[derive(Clone, Copy)]
struct Position {
    line: usize,
    column: usize,
}

impl Position {
    fn of(location: serde_saphyr::Location) -> Self {
        Self {
            line: location.line() as usize,
            column: location.column() as usize,
        }
    }
}

impl MountedFile {
    /// Makes a finding that quotes a line, without its secrets. Lines count from 1.
    pub fn finding(
        &self,
        severity: Severity,
        id: &'static str,
        line: usize,
        why: &str,
    ) -> MigrationFinding {
        self.quoting(severity, id, Position { line, column: 1 }, why)
    }

    pub fn blocker(&self, id: &'static str, line: usize, why: &str) -> MigrationFinding {
        self.finding(Severity::Blocker, id, line, why)
    }

    /// Makes a blocker from a message about a JSON or YAML file. It quotes the key whose path the
    /// message starts with, or else the line that the message names.
    pub fn blocker_for(&self, id: &'static str, message: &str) -> MigrationFinding {
        self.blocker_at(id, self.position_of(message), message)
    }

    /// Does the same for a file that may hold a secret under any key. Only the plainly harmless
    /// parts of the line are quoted.
    pub fn masked_blocker_for(&self, id: &'static str, message: &str) -> MigrationFinding {
        let masked = Self {
            origin: self.origin.clone(),
            text: harmless_parts(&self.text),
        };
        masked.blocker_at(id, self.position_of(message), message)
    }

    fn position_of(&self, message: &str) -> Option<Position> {
        self.find_key(message).or_else(|| named_position(message))
    }

    fn blocker_at(
        &self,
        id: &'static str,
        position: Option<Position>,
        message: &str,
    ) -> MigrationFinding {
        match position {
            Some(position) => self.quoting(Severity::Blocker, id, position, message),
            None => {
                let message = format!("{}: {}", self.origin, mask(message));
                MigrationFinding::new(Severity::Blocker, id, message)
            }
        }
    }

    fn quoting(
        &self,
        severity: Severity,
        id: &'static str,
        Position { line, column }: Position,
        why: &str,
    ) -> MigrationFinding {
        let whole = self.text.lines().nth(line.saturating_sub(1));
        let whole = whole.unwrap_or_default();
        let skipped = if whole.trim().len() > MAX_QUOTED {
            column.saturating_sub(1)
        } else {
            0
        };
        let rest: String = whole.chars().skip(skipped).collect();
        let masked = mask(rest.trim());
        let mut quote: String = masked.chars().take(MAX_QUOTED).collect();
        if quote.len() < masked.len() {
            quote += "...";
        }
        let message = format!(
            "{}, line {line}: `{}`: {}",
            self.origin,
            quote.replace('\t', " "),
            mask(why)
        );
        MigrationFinding::new(severity, id, message)
    }

    /// Follows a path such as `a.b[2]: c` as far as the file has it.
    fn find_key(&self, mut path: &str) -> Option<Position> {
        // JSON may be indented with tabs, which YAML forbids.
        let root: Outline = serde_saphyr::from_str(&self.text.replace('\t', " ")).ok()?;
        let mut node = &root;
        let mut found = None;
        loop {
            let ends_after = |key: &str| {
                let rest = path.strip_prefix(key);
                rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[', ':', ' ']))
            };
            let matching = node.0.iter().filter(|(key, ..)| ends_after(key));
            let Some((key, position, child)) = matching.max_by_key(|(key, ..)| key.len()) else {
                return found;
            };
            path = path[key.len()..].trim_start_matches(['.', ':', ' ']);
            found = Some(*position);
            node = child;
        }
    }
}

/// Reads the `line 3 column 7` of a parser's error.
fn named_position(message: &str) -> Option<Position> {
    let number_after = |word: &str| {
        let (_, rest) = message.rsplit_once(word)?;
        let digits = rest.split(|letter: char| !letter.is_ascii_digit()).next()?;
        digits.parse().ok()
    };
    Some(Position {
        line: number_after("line ")?,
        column: number_after("column ").unwrap_or(1),
    })
}

/// The keys of a map, or the indices of a list written as `[0]`, each with its place and children.
#[derive(Default)]
struct Outline(Vec<(String, Position, Outline)>);

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

macro_rules! ignore_scalars {
    ($($method:ident($($type:ty)?))*) => {
        $(fn $method<E>(self $(, _: $type)?) -> Result<Self, E> { Ok(self) })*
    };
}

impl<'de> Visitor<'de> for Outline {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("any value")
    }

    ignore_scalars!(visit_bool(bool) visit_i64(i64) visit_u64(u64) visit_f64(f64) visit_str(&str));
    ignore_scalars!(visit_unit() visit_none());

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(item) = list.next_element::<Spanned<Self>>()? {
            let index = format!("[{}]", self.0.len());
            self.0
                .push((index, Position::of(item.referenced), item.value));
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = map.next_entry::<Spanned<String>, Self>()? {
            self.0
                .push((key.value, Position::of(key.referenced), value));
        }
        Ok(self)
    }
}
