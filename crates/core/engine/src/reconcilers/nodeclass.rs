//! Keeps each EC2NodeClass's status resolved, and releases its AWS resources when it is deleted.
//!
//! A class is resolved when it changes, and again every minute. A deleted class keeps its finalizer
//! until its last NodeClaim is gone and the cloud has deleted its launch templates and instance
//! profiles.

mod preflight;

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::cloud::{ClassProblem, CloudError, ResolvedClass, request};
use joiner_model::{ConditionType, Kind, NodeClass, ObjectKey, Patch, SignedDuration, Timestamp};

use self::preflight::Preflight;
use crate::cache::Changes;
use crate::conditions::{condition, set_ready};
use crate::context::Context;
use crate::interface::Config;
use crate::outbox::Priority;
use crate::reconciler::Reconciler;
use crate::time::{backoff, seconds};

const DEFAULT_REFRESH: SignedDuration = seconds(60);
/// A deleted class checks this often whether its last NodeClaim is gone.
const RELEASE_POLL: SignedDuration = seconds(10);

/// Resolves and finalizes every EC2NodeClass.
#[derive(Debug)]
pub(crate) struct NodeClassReconciler {
    refresh_interval: SignedDuration,
    runs_preflight: bool,
    by_name: BTreeMap<String, ClassState>,
}

/// The cloud calls for one class.
#[derive(Debug, Default)]
struct ClassState {
    /// When the call that is under way was made.
    called_at: Option<Timestamp>,
    /// The revision of the class at the last call.
    revision: Revision,
    /// When that same revision is due for another call.
    next_call: Timestamp,
    failures: u32,
    preflight: Preflight,
}

/// What makes the reply to an earlier call out of date when it changes.
#[derive(Debug, Default, PartialEq, Eq)]
struct Revision {
    uid: String,
    generation: i64,
    is_deleted: bool,
}

impl Revision {
    fn of(class: &NodeClass) -> Self {
        Self {
            uid: class.uid.clone(),
            generation: class.generation,
            is_deleted: class.deleted.is_some(),
        }
    }
}

fn key_of(class: &NodeClass) -> ObjectKey {
    ObjectKey::global(Kind::NodeClass, &class.name)
}

impl Reconciler for NodeClassReconciler {
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes) {
        for name in &changes.classes {
            if let Some(class) = cx.cache.class(name).cloned() {
                self.reconcile_class(cx, class);
            } else {
                self.by_name.remove(name);
            }
        }
    }
}

impl NodeClassReconciler {
    pub fn new(config: &Config) -> Self {
        Self {
            refresh_interval: config
                .class_refresh
                .unwrap_or(DEFAULT_REFRESH)
                .max(seconds(1)),
            runs_preflight: config.preflight,
            by_name: BTreeMap::new(),
        }
    }

    fn reconcile_class(&mut self, cx: &mut Context, class: Arc<NodeClass>) {
        let key = key_of(&class);
        let state = self.by_name.entry(class.name.clone()).or_default();
        if state.called_at.is_some() || !cx.cache.is_stored(&key) {
            return;
        }
        if !class.finalizer {
            return cx.cache.set_finalizer(key, class.deleted.is_none());
        }
        if state.revision == Revision::of(&class) && !cx.timers.is_due(&key, state.next_call) {
            return;
        }
        if class.deleted.is_some() {
            let users = cx
                .cache
                .claims()
                .filter(|claim| claim.template.node_class == class.name)
                .count();
            if users > 0 {
                let message = format!("Waiting on the termination of {users} NodeClaims");
                cx.outbox
                    .event(key.clone(), "WaitingOnNodeClaimTermination", message);
                return cx.timers.requeue_at(key, cx.after(RELEASE_POLL));
            }
        }
        state.called_at = Some(cx.now);
        state.revision = Revision::of(&class);
        if class.deleted.is_some() {
            cx.call_cloud(
                request::release_class(class.clone()),
                move |this: &mut Self, cx, reply| {
                    this.on_released(cx, &class, reply);
                },
            );
        } else {
            let pools = cx.cache.pools_of_class(&class.name);
            cx.call_cloud(
                request::resolve_class(class.clone(), pools),
                move |this: &mut Self, cx, reply| {
                    this.on_resolved(cx, &class, reply);
                },
            );
        }
    }

    /// Notes that a call is over. Unless the class has changed since, returns it with the time of
    /// the call.
    fn finish_call(
        &mut self,
        cx: &mut Context,
        sent: &NodeClass,
    ) -> Option<(Arc<NodeClass>, Timestamp)> {
        let state = self.by_name.get_mut(&sent.name)?;
        let class = cx.cache.class(&sent.name)?.clone();
        let called_at = state.called_at.take().unwrap_or(cx.now);
        cx.cache.requeue(&key_of(&class));
        (Revision::of(&class) == Revision::of(sent)).then_some((class, called_at))
    }

    fn on_resolved(
        &mut self,
        cx: &mut Context,
        sent: &NodeClass,
        reply: Result<ResolvedClass, CloudError>,
    ) {
        let Some((class, called_at)) = self.finish_call(cx, sent) else {
            return;
        };
        let was_answered = reply.is_ok();
        let resolved = reply.unwrap_or_else(|error| {
            cx.outbox
                .warn(format!("EC2NodeClass {}: {error}", class.name));
            all_lookups_failed(&class, &error)
        });
        let succeeded = resolved.problems.is_empty();
        write_status(cx, &class, resolved, called_at);
        if was_answered
            && self.runs_preflight
            && let Some(state) = self.by_name.get_mut(&class.name)
        {
            state.preflight.run_if_due(cx, &class.name);
        }
        self.schedule_next_call(cx, &class, succeeded);
    }

    fn on_released(&mut self, cx: &mut Context, sent: &NodeClass, reply: Result<(), CloudError>) {
        let Some((class, _)) = self.finish_call(cx, sent) else {
            return;
        };
        match &reply {
            Ok(()) => cx.cache.set_finalizer(key_of(&class), false),
            Err(error) => cx
                .outbox
                .warn(format!("EC2NodeClass {}: {error}", class.name)),
        }
        self.schedule_next_call(cx, &class, reply.is_ok());
    }

    fn schedule_next_call(&mut self, cx: &Context, class: &NodeClass, succeeded: bool) {
        let Some(state) = self.by_name.get_mut(&class.name) else {
            return;
        };
        if succeeded {
            state.failures = 0;
            state.next_call = cx.after(self.refresh_interval);
        } else {
            state.failures += 1;
            state.next_call = cx.after(backoff(state.failures).min(self.refresh_interval));
        }
    }
}

fn all_lookups_failed(class: &NodeClass, error: &CloudError) -> ResolvedClass {
    let problem = ClassProblem {
        reason: "LookupFailed".to_owned(),
        message: error.to_string(),
        transient: true,
    };
    let problems = NodeClass::CONDITIONS
        .map(|kind| (kind, problem.clone()))
        .into();
    ResolvedClass {
        status: class.status.clone(),
        problems,
        ..ResolvedClass::default()
    }
}

fn write_status(
    cx: &mut Context,
    class: &NodeClass,
    resolved: ResolvedClass,
    called_at: Timestamp,
) {
    let ResolvedClass {
        mut status,
        problems,
        free_slots,
        placement_group_id,
        placement_strategy,
    } = resolved;
    status.conditions = class.status.conditions.clone();
    let mut kinds = NodeClass::CONDITIONS.to_vec();
    if !cx.cache.settings().gates.reserved_capacity {
        kinds.retain(|kind| *kind != ConditionType::CapacityReservationsReady);
        status
            .conditions
            .remove(ConditionType::CapacityReservationsReady);
    }
    for &kind in &kinds {
        let old = status.conditions.get(kind);
        let is_known = old
            .is_some_and(|old| old.status.is_some() && old.observed_generation == class.generation);
        let (value, why) = match problems.get(&kind) {
            None => (Some(true), ("", "")),
            // A failed lookup says nothing about the class, so what is known about this generation
            // stays.
            Some(problem) if problem.transient && is_known => continue,
            Some(problem) => {
                let value = if problem.transient { None } else { Some(false) };
                (value, (problem.reason.as_str(), problem.message.as_str()))
            }
        };
        status
            .conditions
            .set(condition(cx.now, class.generation, kind, value, why));
    }
    set_ready(cx.now, class.generation, &mut status.conditions, &kinds);
    for problem in problems.values() {
        cx.outbox
            .warn(format!("EC2NodeClass {}: {}", class.name, problem.message));
    }
    cx.cache.patch(
        key_of(class),
        Patch::ClassStatus(Box::new(status)),
        Priority::Normal,
    );
    for (id, free) in &free_slots {
        cx.cache.set_free_slots(id, *free, called_at);
    }
    cx.cache
        .set_placement_group(&class.name, placement_group_id);
    if !problems.contains_key(&ConditionType::PlacementGroupReady) {
        cx.cache
            .set_placement_strategy(&class.name, placement_strategy);
    }
}
