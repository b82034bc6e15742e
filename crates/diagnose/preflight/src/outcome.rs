//! The outcome of one check, and the helpers that build and combine outcomes.

use joiner_model::preflight::{CheckResult, CheckStatus};

use crate::Fact;

const MAX_LISTED: usize = 5;

/// What a check found. A problem is a failure or a warning, with the id of its cause if it has one.
#[derive(Debug, Clone)]
pub(super) enum CheckOutcome {
    Problem {
        status: CheckStatus,
        cause: Option<&'static str>,
        message: String,
        fix: String,
    },
    Passed(String),
    DoesNotApply,
}

pub(super) fn passed(message: impl Into<String>) -> Fact<CheckOutcome> {
    Ok(CheckOutcome::Passed(message.into()))
}

pub(super) const DOES_NOT_APPLY: Fact<CheckOutcome> = Ok(CheckOutcome::DoesNotApply);

pub(super) fn failed(
    cause: impl Into<Option<&'static str>>,
    message: impl Into<String>,
    fix: impl Into<String>,
) -> Fact<CheckOutcome> {
    Ok(CheckOutcome::Problem {
        status: CheckStatus::Failed,
        cause: cause.into(),
        message: message.into(),
        fix: fix.into(),
    })
}

pub(super) fn warning(
    cause: impl Into<Option<&'static str>>,
    message: impl Into<String>,
    fix: impl Into<String>,
) -> Fact<CheckOutcome> {
    downgraded(failed(cause, message, fix), "")
}

/// Downgrades a failure to a warning. `unless` is added to the message, and says what might excuse
/// the failure.
pub(super) fn downgraded(outcome: Fact<CheckOutcome>, unless: &str) -> Fact<CheckOutcome> {
    match outcome? {
        CheckOutcome::Problem {
            status: CheckStatus::Failed,
            cause,
            message,
            fix,
        } => Ok(CheckOutcome::Problem {
            status: CheckStatus::Warning,
            cause,
            message: message + unless,
            fix,
        }),
        other => Ok(other),
    }
}

/// Returns the first of the worst outcomes. A problem outweighs an unknown fact, which outweighs a
/// pass.
pub(super) fn worst(outcomes: impl IntoIterator<Item = Fact<CheckOutcome>>) -> Fact<CheckOutcome> {
    let severity = |outcome: &Fact<CheckOutcome>| match outcome {
        Ok(CheckOutcome::Problem { status, .. }) => (*status, false),
        Err(unknown) => (CheckStatus::NotChecked, unknown.permission.is_none()),
        Ok(CheckOutcome::Passed(_)) => (CheckStatus::Passed, false),
        Ok(CheckOutcome::DoesNotApply) => (CheckStatus::Passed, true),
    };
    outcomes
        .into_iter()
        .min_by_key(severity)
        .unwrap_or(DOES_NOT_APPLY)
}

/// Turns an outcome into the check's result. Returns `None` if the check does not apply.
pub(super) fn result(
    check: &'static str,
    causes: &[&'static str],
    outcome: Fact<CheckOutcome>,
) -> Option<CheckResult> {
    let open = CheckResult {
        check,
        causes: causes.to_vec(),
        ..CheckResult::default()
    };
    Some(match outcome {
        Ok(CheckOutcome::DoesNotApply) => return None,
        Ok(CheckOutcome::Passed(message)) => CheckResult {
            status: CheckStatus::Passed,
            message,
            ..open
        },
        Ok(CheckOutcome::Problem {
            status,
            cause,
            message,
            fix,
        }) => CheckResult {
            status,
            causes: Vec::from_iter(cause),
            message,
            fix: Some(fix),
            ..open
        },
        Err(unknown) => CheckResult {
            message: unknown.reason,
            permission: unknown.permission,
            ..open
        },
    })
}

/// Lists the first few items, and says how many more there are.
pub(super) fn listed<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let first: Vec<_> = items
        .by_ref()
        .take(MAX_LISTED)
        .map(|item| item.as_ref().to_owned())
        .collect();
    match items.count() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}
