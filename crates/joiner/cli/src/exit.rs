//! The exit status of a command: 0 for success, 1 for findings, 2 for bad input, and 3 when an
//! external service failed.

use std::process::ExitCode;

/// The result of a command that ran to its end. The variants are ordered from best to worst, so
/// `max` combines two of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ExitStatus {
    Success = 0,
    /// The command found unschedulable pods, failed checks or differences.
    Findings = 1,
    /// Some of the input was left out, and the command went on with the rest.
    BadInput = 2,
}

/// Marks an error as the fault of an external service, so that the exit status is 3. An error
/// without this context counts as bad input. Use it as `.context(ExternalFailure::AWS)`.
#[derive(Debug, thiserror::Error)]
#[error("{0} failed")]
pub struct ExternalFailure(pub &'static str);

impl ExternalFailure {
    pub const KUBERNETES: Self = Self("the Kubernetes API");
    pub const AWS: Self = Self("AWS");
}

/// Prints the error, if there is one, and returns the process's exit code.
pub fn code(result: anyhow::Result<ExitStatus>) -> ExitCode {
    ExitCode::from(match result {
        Ok(status) => status as u8,
        Err(error) => {
            crate::output::error(format_args!("{error:#}"));
            if error.is::<ExternalFailure>() {
                3
            } else {
                ExitStatus::BadInput as u8
            }
        }
    })
}
