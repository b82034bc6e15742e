//! The agent's exit statuses.

/// How a command ended. The number is the process's exit status.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Success = 0,
    /// `check --strict` has warnings.
    Findings = 1,
    /// The flags or the configuration are wrong.
    BadInput = 2,
    /// Some data could not be collected or sent.
    ServiceFailed = 3,
}
