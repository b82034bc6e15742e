//! Keeping each EC2NodeClass resolved, and cleaning up after it.

mod preflight;

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::cloud::{ClassProblem, CloudCall, CloudReply, ResolvedClass};
use joiner_model::{Conditions, Kind, NodeClass, ObjectKey, Patch, SignedDuration, Timestamp};

use self::preflight::Checks;
pub use self::preflight::subject;
use crate::context::{Caller, Context, Part, Priority, condition};
use crate::index::Changes;
use crate::lifecycle::set_finalizer;
use crate::names::READY;
use crate::time::{backoff, seconds};

/// How often a deleted class looks whether its last claim is gone.
const RELEASE_POLL: SignedDuration = seconds(10);

#[derive(Debug, Default)]
pub(crate) struct Classes {
    refresh: Option<SignedDuration>,
    preflight: bool,
    by_name: BTreeMap<String, Progress>,
}

#[derive(Debug, Default)]
struct Progress {
    /// Since when a call is under way.
    asked: Option<Timestamp>,
    /// The uid, the generation and whether it was deleted, at the last call.
    asked_about: (String, i64, bool),
    next: Timestamp,
    failures: u32,
    checks: Checks,
}

fn key_of(class: &NodeClass) -> ObjectKey {
    ObjectKey::global(Kind::NodeClass, &class.name)
}

fn version(class: &NodeClass) -> (String, i64, bool) {
    (class.uid.clone(), class.generation, class.deleted.is_some())
}

impl Part for Classes {
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes) {
        for name in &changes.classes {
            match cx.index.class(name).cloned() {
                Some(class) => self.advance(cx, class),
                None => drop(self.by_name.remove(name)),
            }
        }
    }

    fn on_cloud(&mut self, cx: &mut Context, call: CloudCall, reply: CloudReply) {
        if let CloudCall::Preflight(subject) = &call
            && let Some(progress) = self.by_name.get_mut(&subject.class.name)
        {
            let results = if let CloudReply::Preflight(results) = &reply { &results[..] } else { &[] };
            return progress.checks.answered(cx, &subject.class.name, results);
        }
        let (CloudCall::ResolveClass(asked_for) | CloudCall::ReleaseClass(asked_for)) = &call else { return };
        let Some((progress, class)) =
            self.by_name.get_mut(&asked_for.name).zip(cx.index.class(&asked_for.name).cloned())
        else {
            return;
        };
        let asked = progress.asked.take().unwrap_or(cx.now);
        cx.index.touch(&key_of(&class));
        if version(&class) != version(asked_for) {
            return;
        }
        let succeeded = match reply {
            CloudReply::Class(resolved) => {
                let is_whole = write_status(cx, &class, *resolved, asked);
                if self.preflight {
                    progress.checks.ask_if_due(cx, &class.name);
                }
                is_whole
            }
            CloudReply::Failed(error) => {
                cx.warn(format!("EC2NodeClass {}: {error}", class.name));
                if class.deleted.is_none() {
                    let problem =
                        ClassProblem { reason: "LookupFailed".to_owned(), message: error.to_string(), transient: true };
                    let problems = NodeClass::CONDITIONS.map(|kind| (kind, problem.clone())).into();
                    write_status(
                        cx,
                        &class,
                        ResolvedClass { status: class.status.clone(), problems, ..Default::default() },
                        asked,
                    );
                }
                false
            }
            _ => {
                set_finalizer(cx, key_of(&class), class.deleted.is_none());
                true
            }
        };
        progress.failures = if succeeded { 0 } else { progress.failures + 1 };
        let refresh = self.refresh.unwrap_or(seconds(60)).max(seconds(1));
        progress.next = cx.after(if succeeded { refresh } else { backoff(progress.failures).min(refresh) });
    }
}

impl Classes {
    pub fn new(config: &crate::Config) -> Self {
        Self { refresh: config.class_refresh, preflight: config.preflight, ..Self::default() }
    }

    fn advance(&mut self, cx: &mut Context, class: Arc<NodeClass>) {
        let key = key_of(&class);
        let progress = self.by_name.entry(class.name.clone()).or_default();
        if progress.asked.is_some() || !cx.is_stored(&key) {
            return;
        }
        if !class.finalizer {
            return set_finalizer(cx, key, class.deleted.is_none());
        }
        if progress.asked_about == version(&class) && !cx.is_due(&key, progress.next) {
            return;
        }
        let users = || cx.index.claims().filter(|claim| claim.template.node_class == class.name).count();
        if let Some(users) = class.deleted.map(|_| users()).filter(|users| *users > 0) {
            cx.event(
                key.clone(),
                "WaitingOnNodeClaimTermination",
                format!("Waiting on the termination of {users} NodeClaims"),
            );
            return cx.revisit(key, cx.after(RELEASE_POLL));
        }
        progress.asked = Some(cx.now);
        progress.asked_about = version(&class);
        let call = if class.deleted.is_some() { CloudCall::ReleaseClass } else { CloudCall::ResolveClass };
        cx.cloud(Caller::Classes, call(class));
    }
}

/// Returns whether everything resolved.
fn write_status(cx: &mut Context, class: &NodeClass, resolved: ResolvedClass, asked: Timestamp) -> bool {
    let ResolvedClass { mut status, problems, free_slots, placement_group_id } = resolved;
    let reserved = cx.index.settings().gates.reserved_capacity;
    let kinds: Vec<_> =
        NodeClass::CONDITIONS.into_iter().filter(|kind| reserved || *kind != NodeClass::RESERVATIONS_READY).collect();
    status.conditions = class.status.conditions.clone();
    if !reserved {
        status.conditions.remove(NodeClass::RESERVATIONS_READY);
    }
    for kind in &kinds {
        let known = status
            .conditions
            .get(kind)
            .is_some_and(|old| old.status.is_some() && old.observed_generation == class.generation);
        let (value, why) = match problems.get(kind) {
            None => (Some(true), ("", "")),
            Some(problem) if problem.transient && known => continue,
            Some(problem) => {
                ((!problem.transient).then_some(false), (problem.reason.as_str(), problem.message.as_str()))
            }
        };
        status.conditions.set(condition(cx, class.generation, kind, value, why));
    }
    sum_up(cx, class.generation, &mut status.conditions, &kinds);
    problems.values().for_each(|problem| cx.warn(format!("EC2NodeClass {}: {}", class.name, problem.message)));
    cx.patch(key_of(class), Patch::ClassStatus(Box::new(status)), Priority::Normal);
    free_slots.iter().for_each(|(id, free)| cx.index.set_free_slots(id, *free, asked));
    cx.index.set_placement_group(&class.name, placement_group_id);
    problems.is_empty()
}

/// Sets `Ready` from the conditions that it depends on.
pub(crate) fn sum_up(cx: &Context, generation: i64, conditions: &mut Conditions, kinds: &[&str]) {
    let with = |status| {
        let found = kinds.iter().filter_map(|kind| conditions.get(kind)).filter(|found| found.status == status);
        let word = if status.is_some() { "False" } else { "Unknown" };
        found.map(|found| format!("{}={word} ({})", found.kind, found.message)).collect::<Vec<_>>().join(", ")
    };
    let failed = with(Some(false));
    let open = with(None);
    let (status, why) = match (failed.as_str(), open.as_str()) {
        ("", "") => (Some(true), ("", "")),
        ("", open) => (None, ("ReconcilingDependents", open)),
        (failed, _) => (Some(false), ("UnhealthyDependents", failed)),
    };
    conditions.set(condition(cx, generation, READY, status, why));
}
