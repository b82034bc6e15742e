//! Compares today's programs with what a release stored and offered, as `fixtures/` records it.
//!
//! Nothing here writes to that folder, because a fixture that follows the code pins nothing.

mod help;
mod json;
mod metrics;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use crate::checkout;

const SEPARATOR: &str = " | ";

/// The path of a file or folder in `fixtures/v1`.
pub fn fixture(name: &str) -> PathBuf {
    checkout().join("fixtures/v1").join(name)
}

/// The text of a file in `fixtures/v1`.
#[track_caller]
pub fn read_fixture(name: &str) -> String {
    std::fs::read_to_string(fixture(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
}

/// The names that users rely on, such as flags or JSON keys, each with its properties, such as a
/// default or a type. As text it has one line for each name: `NAME | PROPERTY | PROPERTY`.
#[derive(Debug, Default)]
pub struct Interface(BTreeMap<String, BTreeSet<String>>);

impl Interface {
    /// Adds a name, or more properties to a name that is there already.
    pub fn add(&mut self, name: &str, properties: impl IntoIterator<Item = String>) {
        self.0
            .entry(name.to_owned())
            .or_default()
            .extend(properties);
    }

    fn parse(text: &str) -> Self {
        let mut interface = Self::default();
        for line in text.lines() {
            let mut parts = line.split(SEPARATOR);
            interface.add(parts.next().unwrap_or_default(), parts.map(str::to_owned));
        }
        interface
    }

    /// Describes each name and property of `released` that this interface lacks.
    fn missing_from(&self, released: &Self) -> Vec<String> {
        let mut missing = Vec::new();
        for (name, wanted) in &released.0 {
            let Some(found) = self.0.get(name) else {
                missing.push(format!("{name} is gone"));
                continue;
            };
            for property in wanted.difference(found) {
                missing.push(format!("{name} has lost `{property}`, and has {found:?}"));
            }
        }
        missing
    }

    /// Fails unless this interface has every name and property of `released`. It may have more.
    #[track_caller]
    pub fn assert_includes(&self, released: &Self) {
        assert!(!released.0.is_empty(), "there is nothing to compare with");
        let missing = self.missing_from(released).join("\n");
        assert!(
            missing.is_empty(),
            "this breaks programs that use the release:\n{missing}"
        );
    }

    /// Compares with the list `fixtures/v1/interface/NAME.txt`. If there is no such list, the
    /// failure shows what a new one would hold.
    #[track_caller]
    pub fn assert_includes_list(&self, name: &str) {
        let path = fixture(&format!("interface/{name}.txt"));
        match std::fs::read_to_string(&path) {
            Ok(list) => self.assert_includes(&Self::parse(&list)),
            Err(error) => panic!("{}: {error}. It would hold:\n{self}", path.display()),
        }
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, properties) in &self.0 {
            out.write_str(name)?;
            for property in properties {
                write!(out, "{SEPARATOR}{property}")?;
            }
            writeln!(out)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn additions_pass_and_removals_and_changes_fail() {
        let released = Interface::parse("--port | default 80\n--quiet\n");
        let missing = |text| Interface::parse(text).missing_from(&released).len();
        assert_eq!(
            missing("--new\n--port | default 80 | env PORT\n--quiet\n"),
            0
        );
        assert_eq!(missing("--port | default 80\n"), 1);
        assert_eq!(missing("--port | default 81\n--quiet\n"), 1);
    }
}
