//! Exit statuses.

use std::process::ExitCode;

/// How a command that ran to its end went. An error is bad input, unless it is marked as [`Outside`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Success = 0,
    /// Unplaced pods, failed checks, differences.
    Findings = 1,
    /// Some of the input was left out, and the command went on with the rest.
    BadInput = 2,
}

/// As the context of an error, says that it is no fault of the input: `.context(Outside("the Kubernetes API"))`.
#[derive(Debug, thiserror::Error)]
#[error("{0} failed")]
pub struct Outside(pub &'static str);

pub fn code(result: anyhow::Result<Status>) -> ExitCode {
    ExitCode::from(match result {
        Ok(status) => status as u8,
        Err(error) => {
            crate::output::error(format_args!("{error:#}"));
            if error.is::<Outside>() { 3 } else { Status::BadInput as u8 }
        }
    })
}
