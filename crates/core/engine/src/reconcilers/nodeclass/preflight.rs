//! Has each class checked when it changes, and reports on it. No result ever keeps a class from launching.

use std::collections::BTreeSet;

use joiner_model::cloud::CloudCall;
use joiner_model::preflight::{CONDITION, CheckResult, CheckStatus};
use joiner_model::{NodeClass, Patch, SignedDuration, Timestamp};
use xxhash_rust::xxh3::xxh3_64;

use super::key_of;
use crate::cache::{Index, preflight_subject};
use crate::conditions::condition;
use crate::context::Context;
use crate::outbox::Priority;
use crate::time::seconds;

/// The account changes without notice, and a mended fault should not be reported for long.
const AFTER_FAILURE: SignedDuration = seconds(5 * 60);
const OTHERWISE: SignedDuration = seconds(60 * 60);
const LONGEST_MESSAGE: usize = 8000;

#[derive(Debug, Default)]
pub(super) struct Checks {
    under_way: bool,
    /// A digest of what was last checked.
    about: u64,
    next: Timestamp,
}

fn digest(index: &Index, class: &NodeClass) -> u64 {
    let pools = index.pools().filter(|pool| pool.template.node_class == class.name);
    let pools: Vec<_> = pools.map(|pool| (&pool.uid, pool.generation)).collect();
    let status = &class.status;
    let validation = status.conditions.get(NodeClass::VALIDATION_SUCCEEDED).map(|found| &found.reason);
    let resolved = (&status.subnets, &status.security_groups, &status.amis, &status.instance_profile, validation);
    xxh3_64(format!("{:?}", (&class.uid, class.generation, class.settings().boot_logs, pools, resolved)).as_bytes())
}

impl Checks {
    /// Called whenever the class has been resolved.
    pub fn ask_if_due(&mut self, cx: &mut Context, name: &str) {
        let Some(class) = cx.cache.class(name).cloned() else { return };
        let about = digest(&cx.cache, &class);
        if !self.under_way && (about != self.about || cx.now >= self.next) {
            self.under_way = true;
            self.about = about;
            let subject = preflight_subject(&cx.cache, &class);
            cx.outbox.call_cloud(CloudCall::Preflight(subject));
        }
    }

    /// `results` is empty if the call failed.
    pub fn answered(&mut self, cx: &mut Context, name: &str, results: &[CheckResult]) {
        self.under_way = false;
        let Some(class) = cx.cache.class(name).cloned().filter(|class| class.deleted.is_none()) else { return };
        if digest(&cx.cache, &class) != self.about {
            return self.ask_if_due(cx, name);
        }
        let is_unsettled = results.is_empty() || results.iter().any(|result| result.status == CheckStatus::Failed);
        self.next = cx.after(if is_unsettled { AFTER_FAILURE } else { OTHERWISE });
        if !results.is_empty() {
            report(cx, &class, results);
        }
    }
}

fn report(cx: &mut Context, class: &NodeClass, results: &[CheckResult]) {
    let with = |status| results.iter().filter(move |result| result.status == status);
    let mut parts = Vec::new();
    for (status, reason) in [(CheckStatus::Failed, "PreflightFailed"), (CheckStatus::Warning, "PreflightWarning")] {
        for problem in with(status).map(describe) {
            cx.outbox.warning_event(key_of(class), reason, &problem);
            parts.push(problem);
        }
    }
    let open: Vec<_> = with(CheckStatus::NotChecked).map(|result| result.check).collect();
    let missing: BTreeSet<_> = results.iter().filter_map(|result| result.permission.as_deref()).collect();
    parts.extend((!open.is_empty()).then(|| format!("Not checked: {}.", open.join(", "))));
    parts
        .extend((!missing.is_empty()).then(|| format!("Missing permissions: {}.", Vec::from_iter(missing).join(", "))));
    let (value, reason) = match (with(CheckStatus::Failed).next(), open.is_empty()) {
        (Some(_), _) => (Some(false), "ChecksFailed"),
        (None, false) => (None, "NotAllChecked"),
        (None, true) => (Some(true), "ChecksPassed"),
    };
    let message: String = parts.join(" ").chars().take(LONGEST_MESSAGE).collect();
    let mut status = class.status.clone();
    status.conditions.set(condition(cx.now, class.generation, CONDITION, value, (reason, &message)));
    cx.cache.patch(key_of(class), Patch::ClassStatus(Box::new(status)), Priority::Normal);
}

fn describe(result: &CheckResult) -> String {
    let causes: String = result.causes.iter().map(|id| format!(" ({id})")).collect();
    let word = if result.status == CheckStatus::Failed { "failed" } else { "warns" };
    format!("{} {word}{causes}: {}. Fix: {}.", result.check, result.message, result.fix.as_deref().unwrap_or_default())
}
