//! What the user must know about a line of the configuration.

use std::sync::Arc;

/// The error is the blockers that stand in the way, of which there is at least one.
pub(crate) type Result<T> = std::result::Result<T, Vec<Finding>>;

/// How serious a finding is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Something cannot be carried over.
    Blocker,
    /// Something is carried over, but the result differs.
    Warning,
    /// Something is carried over exactly, though it is probably not what was meant.
    Note,
}

/// A line of a mounted file.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Line {
    /// The file's path in the container.
    pub file: Arc<str>,
    /// The first line has the number 1.
    pub number: usize,
}

/// One thing that is not carried over as it is, or that deserves a look.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Finding {
    pub severity: Severity,
    /// There is no line for a finding about the command line or the whole configuration.
    pub line: Option<Line>,
    pub message: String,
}

impl Line {
    pub(crate) fn finding(&self, severity: Severity, message: impl Into<String>) -> Finding {
        Finding {
            severity,
            line: Some(self.clone()),
            message: message.into(),
        }
    }

    pub(crate) fn blocker(&self, message: impl Into<String>) -> Vec<Finding> {
        vec![self.finding(Severity::Blocker, message)]
    }
}
