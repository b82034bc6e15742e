//! Has the cloud run an EC2NodeClass's preflight checks when the class changes, and reports the
//! results in the `PreflightPassed` condition and in events. No result ever keeps a class from
//! launching.

use std::collections::BTreeSet;

use joiner_model::cloud::request;
use joiner_model::preflight::{CheckResult, CheckStatus};
use joiner_model::{ConditionType, NodeClass, NodeClassStatus, Patch, SignedDuration, Timestamp};

use super::{NodeClassReconciler, key_of};
use crate::cache::{Index, preflight_subject};
use crate::conditions::condition;
use crate::context::Context;
use crate::outbox::Priority;
use crate::time::seconds;

/// Failed checks are repeated this soon, because the account changes without notice and a fixed
/// fault should not be reported for long.
const INTERVAL_AFTER_FAILURE: SignedDuration = seconds(5 * 60);
const INTERVAL: SignedDuration = seconds(60 * 60);
const MAX_MESSAGE_CHARS: usize = 8000;

/// The state of one class's preflight checks.
#[derive(Debug, Default)]
pub(super) struct Preflight {
    in_flight: bool,
    last_checked: Option<CheckedInputs>,
    next_run: Timestamp,
}

/// What the results depend on, so that a change in any of it has the checks run again.
#[derive(Debug, PartialEq)]
struct CheckedInputs {
    uid: String,
    generation: i64,
    boot_logs: bool,
    /// The uid and generation of each NodePool that refers to the class.
    pools: Vec<(String, i64)>,
    /// The class's subnets, security groups, images and instance profile.
    resolved: NodeClassStatus,
    validation_reason: Option<String>,
}

impl CheckedInputs {
    fn of(index: &Index, class: &NodeClass) -> Self {
        let pools = index
            .pools()
            .filter(|pool| pool.template.node_class == class.name);
        let status = &class.status;
        let validation = status.conditions.get(ConditionType::ValidationSucceeded);
        Self {
            uid: class.uid.clone(),
            generation: class.generation,
            boot_logs: class.settings().boot_logs,
            pools: pools
                .map(|pool| (pool.uid.clone(), pool.generation))
                .collect(),
            resolved: NodeClassStatus {
                subnets: status.subnets.clone(),
                security_groups: status.security_groups.clone(),
                amis: status.amis.clone(),
                instance_profile: status.instance_profile.clone(),
                ..NodeClassStatus::default()
            },
            validation_reason: validation.map(|condition| condition.reason.clone()),
        }
    }
}

impl Preflight {
    /// Starts the checks if their inputs have changed or their interval is over. It is called
    /// whenever the class has been resolved, so it needs no timer.
    pub fn run_if_due(&mut self, cx: &mut Context, name: &str) {
        let Some(class) = cx.cache.class(name).cloned() else {
            return;
        };
        let inputs = Some(CheckedInputs::of(&cx.cache, &class));
        if self.in_flight || (inputs == self.last_checked && cx.now < self.next_run) {
            return;
        }
        self.in_flight = true;
        self.last_checked = inputs;
        let request = request::preflight(preflight_subject(&cx.cache, &class));
        cx.call_cloud(
            request,
            move |reconciler: &mut NodeClassReconciler, cx, reply| {
                if let Some(state) = reconciler.by_name.get_mut(&class.name) {
                    state
                        .preflight
                        .on_results(cx, &class.name, &reply.unwrap_or_default());
                }
            },
        );
    }

    /// Takes in the results, of which there are none if the call failed.
    fn on_results(&mut self, cx: &mut Context, name: &str, results: &[CheckResult]) {
        self.in_flight = false;
        let Some(class) = cx
            .cache
            .class(name)
            .cloned()
            .filter(|class| class.deleted.is_none())
        else {
            return;
        };
        if Some(CheckedInputs::of(&cx.cache, &class)) != self.last_checked {
            return self.run_if_due(cx, name);
        }
        let has_failed = results.is_empty()
            || results
                .iter()
                .any(|result| result.status == CheckStatus::Failed);
        self.next_run = cx.after(if has_failed {
            INTERVAL_AFTER_FAILURE
        } else {
            INTERVAL
        });
        if !results.is_empty() {
            report(cx, &class, results);
        }
    }
}

fn report(cx: &mut Context, class: &NodeClass, results: &[CheckResult]) {
    let with = |status| results.iter().filter(move |result| result.status == status);
    let mut sentences = Vec::new();
    for (status, reason) in [
        (CheckStatus::Failed, "PreflightFailed"),
        (CheckStatus::Warning, "PreflightWarning"),
    ] {
        for problem in with(status).map(describe) {
            cx.outbox.warning_event(key_of(class), reason, &problem);
            sentences.push(problem);
        }
    }
    let not_checked: Vec<_> = with(CheckStatus::NotChecked)
        .map(|result| result.check)
        .collect();
    if !not_checked.is_empty() {
        sentences.push(format!("Not checked: {}.", not_checked.join(", ")));
    }
    let missing: BTreeSet<_> = results
        .iter()
        .filter_map(|result| result.permission.as_deref())
        .collect();
    if !missing.is_empty() {
        sentences.push(format!(
            "Missing permissions: {}.",
            Vec::from_iter(missing).join(", ")
        ));
    }
    let (value, reason) = if with(CheckStatus::Failed).next().is_some() {
        (Some(false), "ChecksFailed")
    } else if not_checked.is_empty() {
        (Some(true), "ChecksPassed")
    } else {
        (None, "NotAllChecked")
    };
    let message: String = sentences
        .join(" ")
        .chars()
        .take(MAX_MESSAGE_CHARS)
        .collect();
    let mut status = class.status.clone();
    let kind = ConditionType::PreflightPassed;
    status.conditions.set(condition(
        cx.now,
        class.generation,
        kind,
        value,
        (reason, &message),
    ));
    cx.cache.patch(
        key_of(class),
        Patch::ClassStatus(Box::new(status)),
        Priority::Normal,
    );
}

fn describe(result: &CheckResult) -> String {
    let causes: String = result.causes.iter().map(|id| format!(" ({id})")).collect();
    let word = if result.status == CheckStatus::Failed {
        "failed"
    } else {
        "warns"
    };
    format!(
        "{} {word}{causes}: {}. Fix: {}.",
        result.check,
        result.message,
        result.fix.as_deref().unwrap_or_default()
    )
}
