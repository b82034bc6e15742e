//! Keeping each EC2NodeClass resolved, and cleaning up after it.

mod preflight;

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::cloud::{ClassProblem, CloudCall, CloudReply, ResolvedClass};
use joiner_model::{Kind, NodeClass, ObjectKey, Patch, SignedDuration, Timestamp};

use self::preflight::Checks;
use crate::cache::Changes;
use crate::conditions::{condition, set_ready};
use crate::context::Context;
use crate::interface::Config;
use crate::outbox::Priority;
use crate::reconciler::Reconciler;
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

impl Reconciler for Classes {
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes) {
        for name in &changes.classes {
            match cx.cache.class(name).cloned() {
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
            self.by_name.get_mut(&asked_for.name).zip(cx.cache.class(&asked_for.name).cloned())
        else {
            return;
        };
        let asked = progress.asked.take().unwrap_or(cx.now);
        cx.cache.requeue(&key_of(&class));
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
                cx.outbox.warn(format!("EC2NodeClass {}: {error}", class.name));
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
                cx.cache.set_finalizer(key_of(&class), class.deleted.is_none());
                true
            }
        };
        progress.failures = if succeeded { 0 } else { progress.failures + 1 };
        let refresh = self.refresh.unwrap_or(seconds(60)).max(seconds(1));
        progress.next = cx.after(if succeeded { refresh } else { backoff(progress.failures).min(refresh) });
    }
}

impl Classes {
    pub fn new(config: &Config) -> Self {
        Self { refresh: config.class_refresh, preflight: config.preflight, ..Self::default() }
    }

    fn advance(&mut self, cx: &mut Context, class: Arc<NodeClass>) {
        let key = key_of(&class);
        let progress = self.by_name.entry(class.name.clone()).or_default();
        if progress.asked.is_some() || !cx.cache.is_stored(&key) {
            return;
        }
        if !class.finalizer {
            return cx.cache.set_finalizer(key, class.deleted.is_none());
        }
        if progress.asked_about == version(&class) && !cx.timers.is_due(&key, progress.next) {
            return;
        }
        let users = || cx.cache.claims().filter(|claim| claim.template.node_class == class.name).count();
        if let Some(users) = class.deleted.map(|_| users()).filter(|users| *users > 0) {
            cx.outbox.event(
                key.clone(),
                "WaitingOnNodeClaimTermination",
                format!("Waiting on the termination of {users} NodeClaims"),
            );
            return cx.timers.requeue_at(key, cx.after(RELEASE_POLL));
        }
        progress.asked = Some(cx.now);
        progress.asked_about = version(&class);
        let call = if class.deleted.is_some() { CloudCall::ReleaseClass } else { CloudCall::ResolveClass };
        cx.outbox.call_cloud(call(class));
    }
}

/// Returns whether everything resolved.
fn write_status(cx: &mut Context, class: &NodeClass, resolved: ResolvedClass, asked: Timestamp) -> bool {
    let ResolvedClass { mut status, problems, free_slots, placement_group_id } = resolved;
    let reserved = cx.cache.settings().gates.reserved_capacity;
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
        status.conditions.set(condition(cx.now, class.generation, kind, value, why));
    }
    set_ready(cx.now, class.generation, &mut status.conditions, &kinds);
    problems.values().for_each(|problem| cx.outbox.warn(format!("EC2NodeClass {}: {}", class.name, problem.message)));
    cx.cache.patch(key_of(class), Patch::ClassStatus(Box::new(status)), Priority::Normal);
    free_slots.iter().for_each(|(id, free)| cx.cache.set_free_slots(id, *free, asked));
    cx.cache.set_placement_group(&class.name, placement_group_id);
    problems.is_empty()
}
