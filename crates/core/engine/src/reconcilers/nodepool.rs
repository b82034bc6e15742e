//! Writing the status of NodePools and NodeOverlays.

mod refusals;

use std::collections::BTreeMap;

use joiner_model::{
    ConditionType, Kind, NodeOverlay, NodePool, ObjectKey, Patch, PoolStatus, Resources,
    SignedDuration, Timestamp, keys,
};

use self::refusals::Refusals;
use crate::cache::{Changes, pool_usage};
use crate::conditions::{condition, set_ready};
use crate::context::Context;
use crate::outbox::Priority;
use crate::reconciler::Reconciler;
use crate::signals::Registration;

/// Changes are gathered for this long, so that a thousand launches make a few writes.
const WRITE_INTERVAL: SignedDuration = SignedDuration::from_millis(500);
/// A NodePool's `NodeRegistrationHealthy` is False once this many of its recent NodeClaims have
/// failed to register.
const REGISTRATION_FAILURES: usize = 2;
/// This many of a NodePool's NodeClaims count as recent.
const REGISTRATIONS_KEPT: usize = 4;

/// For each NodePool, this says whether each of its last NodeClaims registered in time, newest
/// first.
type RegistrationHistory = BTreeMap<String, Vec<bool>>;

/// Keeps each NodePool's resources and conditions up to date.
#[derive(Debug, Default)]
pub(crate) struct NodePoolStatus {
    due: Option<Timestamp>,
    registrations: RegistrationHistory,
    refusals: Refusals,
    /// What each NodePool's nodes add up to. It is summed again once a Node or NodeClaim changes.
    usage: Option<BTreeMap<String, Resources>>,
}

impl Reconciler for NodePoolStatus {
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes) {
        for Registration { pool, succeeded } in cx.signals.registrations.take() {
            let history = self.registrations.entry(pool).or_default();
            history.insert(0, succeeded);
            history.truncate(REGISTRATIONS_KEPT);
        }
        self.refusals.review(cx, changes);
        let overlaid = changes
            .others
            .iter()
            .any(|key| key.kind == Kind::NodeOverlay);
        if overlaid || !changes.classes.is_empty() || (changes.supply && !changes.pools.is_empty())
        {
            validate_overlays(cx);
        }
        if !(changes.claims.is_empty() && changes.nodes.is_empty()) {
            self.usage = None;
        }
        if [&changes.pools, &changes.classes, &changes.usage]
            .iter()
            .any(|names| !names.is_empty())
        {
            self.due.get_or_insert(cx.after(WRITE_INTERVAL));
        }
        if self.due.take_if(|due| *due <= cx.now).is_some() {
            self.registrations
                .retain(|pool, _| cx.cache.pool(pool).is_some());
            let usage = self.usage.get_or_insert_with(|| pool_usage(&cx.cache));
            for pool in cx.cache.pools().cloned().collect::<Vec<_>>() {
                let status = status_of(
                    cx,
                    &mut self.registrations,
                    &pool,
                    self.refusals.message(&pool.name),
                    usage.get(&pool.name).cloned().unwrap_or_default(),
                );
                cx.cache.patch(
                    ObjectKey::pool(&pool.name),
                    Patch::PoolStatus(status),
                    Priority::Normal,
                );
            }
        }
    }

    fn next_wake(&self) -> Option<Timestamp> {
        self.due
    }
}

fn status_of(
    cx: &Context,
    registrations: &mut RegistrationHistory,
    pool: &NodePool,
    refusal: Option<&str>,
    resources: Resources,
) -> PoolStatus {
    let name = &pool.template.node_class;
    let class = cx.cache.class(name).cloned();
    let class_generation = class.as_ref().map_or(0, |class| class.generation);
    let mut conditions = pool.status.conditions.clone();
    // What happened before the NodePool or its EC2NodeClass was edited says nothing about new
    // nodes.
    let edited = pool.status.node_class_observed_generation != class_generation
        || conditions
            .get(ConditionType::NodeRegistrationHealthy)
            .is_none_or(|healthy| healthy.observed_generation != pool.generation);
    if edited
        && conditions
            .get(ConditionType::NodeRegistrationHealthy)
            .is_some()
    {
        registrations.remove(&pool.name);
    }
    let mut set =
        |kind, status, why| conditions.set(condition(cx.now, pool.generation, kind, status, why));
    set(
        ConditionType::ValidationSucceeded,
        Some(refusal.is_none()),
        refusal.map_or(("", ""), |message| (refusals::REASON, message)),
    );

    let problem = cx
        .cache
        .class_problem(name)
        .map(|problem| format!("EC2NodeClass {name} {problem}"));
    let (status, reason) = match &class {
        _ if problem.is_none() => (Some(true), ""),
        None => (Some(false), "NodeClassNotFound"),
        Some(class) if class.deleted.is_some() => (Some(false), "NodeClassTerminating"),
        Some(class)
            if class
                .status
                .conditions
                .get(ConditionType::Ready)
                .is_some_and(|ready| ready.status == Some(false)) =>
        {
            (Some(false), "NodeClassNotReady")
        }
        Some(_) => (None, "NodeClassReadinessUnknown"),
    };
    set(
        ConditionType::NodeClassReady,
        status,
        (reason, problem.as_deref().unwrap_or_default()),
    );

    let last = registrations.get(&pool.name).map_or(&[][..], Vec::as_slice);
    if last.iter().filter(|registered| !**registered).count() >= REGISTRATION_FAILURES {
        set(
            ConditionType::NodeRegistrationHealthy,
            Some(false),
            (
                "RegistrationFailed",
                "Nodes did not launch or register in time",
            ),
        );
    } else if last.contains(&true) {
        set(ConditionType::NodeRegistrationHealthy, Some(true), ("", ""));
    } else if edited {
        set(
            ConditionType::NodeRegistrationHealthy,
            None,
            (
                "AwaitingReconciliation",
                "No node has registered since the last change",
            ),
        );
    }
    set_ready(
        cx.now,
        pool.generation,
        &mut conditions,
        &[
            ConditionType::ValidationSucceeded,
            ConditionType::NodeClassReady,
        ],
    );
    PoolStatus {
        nodes: resources.get(keys::NODES),
        resources,
        node_class_observed_generation: class_generation,
        conditions,
    }
}

/// Marks each NodeOverlay as valid, or as in conflict with another.
fn validate_overlays(cx: &mut Context) {
    let overlays = cx.cache.overlays();
    let conflicts = if overlays.len() > 1 {
        cx.cache.overlay_conflicts()
    } else {
        BTreeMap::new()
    };
    for NodeOverlay {
        name,
        generation,
        mut conditions,
        ..
    } in overlays
    {
        let conflict = conflicts.get(&name).map(|winner| {
            format!(
                "NodeOverlay {winner} has the same weight, and sets the same price or resource of \
                 some instance type"
            )
        });
        let why = conflict
            .as_deref()
            .map_or(("", ""), |message| ("Conflict", message));
        conditions.set(condition(
            cx.now,
            generation,
            ConditionType::ValidationSucceeded,
            Some(conflict.is_none()),
            why,
        ));
        set_ready(
            cx.now,
            generation,
            &mut conditions,
            &[ConditionType::ValidationSucceeded],
        );
        cx.cache.patch(
            ObjectKey::global(Kind::NodeOverlay, &name),
            Patch::OverlayStatus(conditions),
            Priority::Normal,
        );
    }
}
