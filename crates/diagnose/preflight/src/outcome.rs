//! What a check comes to.

use joiner_model::preflight::{CheckResult, CheckStatus};

use crate::Fact;

const MOST_LISTED: usize = 5;

#[derive(Debug, Clone)]
pub(super) enum Outcome {
    Problem { status: CheckStatus, cause: Option<&'static str>, message: String, fix: String },
    Passed(String),
    DoesNotApply,
}

pub(super) fn passed(message: impl Into<String>) -> Fact<Outcome> {
    Ok(Outcome::Passed(message.into()))
}

pub(super) const DOES_NOT_APPLY: Fact<Outcome> = Ok(Outcome::DoesNotApply);

pub(super) fn failed(
    cause: impl Into<Option<&'static str>>,
    message: impl Into<String>,
    fix: impl Into<String>,
) -> Fact<Outcome> {
    Ok(Outcome::Problem { status: CheckStatus::Failed, cause: cause.into(), message: message.into(), fix: fix.into() })
}

pub(super) fn warning(
    cause: impl Into<Option<&'static str>>,
    message: impl Into<String>,
    fix: impl Into<String>,
) -> Fact<Outcome> {
    doubted(failed(cause, message, fix), "")
}

/// Makes a failure a warning, with what might excuse it.
pub(super) fn doubted(outcome: Fact<Outcome>, unless: &str) -> Fact<Outcome> {
    match outcome? {
        Outcome::Problem { status: CheckStatus::Failed, cause, message, fix } => {
            Ok(Outcome::Problem { status: CheckStatus::Warning, cause, message: message + unless, fix })
        }
        other => Ok(other),
    }
}

/// The first of the gravest. A failure outweighs a gap, and a gap a pass.
pub(super) fn worst(outcomes: impl IntoIterator<Item = Fact<Outcome>>) -> Fact<Outcome> {
    let gravity = |outcome: &Fact<Outcome>| match outcome {
        Ok(Outcome::Problem { status, .. }) => (*status, false),
        Err(gap) => (CheckStatus::NotChecked, gap.permission.is_none()),
        Ok(Outcome::Passed(_)) => (CheckStatus::Passed, false),
        Ok(Outcome::DoesNotApply) => (CheckStatus::Passed, true),
    };
    outcomes.into_iter().min_by_key(gravity).unwrap_or(DOES_NOT_APPLY)
}

pub(super) fn result(check: &'static str, causes: &[&'static str], outcome: Fact<Outcome>) -> Option<CheckResult> {
    let open = CheckResult { check, causes: causes.to_vec(), ..CheckResult::default() };
    Some(match outcome {
        Ok(Outcome::DoesNotApply) => return None,
        Ok(Outcome::Passed(message)) => CheckResult { status: CheckStatus::Passed, message, ..open },
        Ok(Outcome::Problem { status, cause, message, fix }) => {
            CheckResult { status, causes: Vec::from_iter(cause), message, fix: Some(fix), ..open }
        }
        Err(gap) => CheckResult { message: gap.reason, permission: gap.permission, ..open },
    })
}

/// The first few, and how many more there are.
pub(super) fn listed<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let first: Vec<_> = items.by_ref().take(MOST_LISTED).map(|item| item.as_ref().to_owned()).collect();
    match items.count() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}
