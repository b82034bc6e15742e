//! Getting pods onto the nodes that were bought for them.
//!
//! kube-scheduler does not know the plan, and would fill the first nodes with whatever comes first. So a new node
//! registers cordoned, and its pods are bound once it is initialized. On a node that is open, room is only held
//! for a while.

mod restore;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::{
    ApiCall, ApiError, ApiResult, Node, NodeClaim, NodePhase, ObjectKey, Pod, Resources, SignedDuration, Timestamp,
};
use joiner_verify::{Binder, Rule};

pub(crate) use self::restore::NominationRestorer;
use crate::cache::{Changes, Cordon, Index, NodeEdit, StateNodeId, awaits_daemon, is_landing, is_ready, needs_cordon};
use crate::context::Context;
use crate::names::{INITIALIZED, LANDING};
use crate::outbox::Priority;
use crate::reconciler::Reconciler;
use crate::time::{later, seconds};

/// From initialization: the longest wait for the nodes that a spread needs, or for the successors of evicted pods.
const LANDING_LIMIT: SignedDuration = seconds(120);
/// From registration: the longest that a node which does not initialize stays cordoned.
const BOOT_LIMIT: SignedDuration = seconds(300);
/// From initialization: the longest wait for DaemonSet pods, whose room other pods would take on an open node.
const DAEMON_LIMIT: SignedDuration = seconds(300);
/// The same, where that wait also keeps out pods that only their scheduler can bind.
const SHORT_DAEMON_LIMIT: SignedDuration = seconds(60);
/// How long a vacant seat keeps a node cordoned.
const SUCCESSOR_WAIT: SignedDuration = seconds(10);
/// How long room on an open node is held. kube-scheduler backs off for 10 s at most.
const HOLD: SignedDuration = seconds(20);
/// A pass may look at the whole cluster, so changes are gathered for this long.
const PACE: SignedDuration = SignedDuration::from_millis(200);

#[derive(Debug, Default)]
pub(crate) struct PodBinder {
    /// Initialized and still cordoned, by node.
    runways: BTreeMap<String, Runway>,
    next_pass: Option<Timestamp>,
}

#[derive(Debug)]
struct Runway {
    machine: StateNodeId,
    limit: Timestamp,
    initialized: Timestamp,
    /// Since when it has had no pod to wait for.
    idle_since: Option<Timestamp>,
    binds_under_way: usize,
    /// A pod's spread or affinity does not hold yet.
    blocked: bool,
}

impl Reconciler for PodBinder {
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes) {
        for name in &changes.nodes {
            match (cx.cache.node(name).cloned(), cx.cache.state_node_id(name)) {
                (Some(node), Some(machine)) => self.look_at(cx, &node, &machine),
                _ => drop(self.runways.remove(name)),
            }
        }
        if !changes.claims.is_empty() && self.runways.values().any(|runway| runway.blocked) {
            self.next_pass.get_or_insert(cx.after(PACE));
        }
        if self.next_pass.take_if(|due| *due <= cx.now).is_some() {
            self.bind(cx);
            self.lift_cordons(cx);
        }
    }

    fn next_wake(&self) -> Option<Timestamp> {
        self.next_pass
    }

    fn on_api(&mut self, cx: &mut Context, call: ApiCall, result: ApiResult) {
        let ApiCall::Bind { pod, uid, node } = call else { return };
        if let Some(runway) = self.runways.get_mut(&node) {
            runway.binds_under_way = runway.binds_under_way.saturating_sub(1);
        }
        cx.cache.requeue(&ObjectKey::node(&node));
        let Err(error) = result else { return cx.outbox.count("joiner_pods_bound_total", &[]) };
        let Some(refused) = cx.cache.pod(&pod.namespace, &pod.name).filter(|it| it.uid == uid).cloned() else { return };
        cx.cache.assume_bound(&pod, None);
        match error {
            // Admission refuses with the same status, but names no verb and may mind only this pod.
            ApiError::Forbidden(message) if message.contains("pods/binding") => {
                if cx.cache.settings().bind_pods {
                    cx.cache.deny_binding();
                    cx.outbox.warn(format!("binding is off, and plans leave slack for kube-scheduler: {message}"));
                }
            }
            ApiError::Forbidden(_) | ApiError::Invalid(_) => {
                cx.outbox.warn(format!("cannot bind {pod} to {node}: {error}"))
            }
            ApiError::Failed(_) | ApiError::TooManyRequests(_) => {
                let unbound = cx.cache.pod(&pod.namespace, &pod.name).is_some_and(|pod| pod.node_name.is_none());
                if let Some(runway) = self.runways.get(&node).filter(|runway| unbound && runway.limit > cx.now) {
                    cx.cache.nominate(&runway.machine, &[refused]);
                }
            }
            ApiError::Conflict | ApiError::NotFound => {}
        }
    }
}

impl PodBinder {
    fn look_at(&mut self, cx: &mut Context, node: &Node, machine: &StateNodeId) {
        if node.annotations.contains_key(LANDING) {
            match cx.cache.claim_of(node).cloned().filter(|_| is_landing(node) && needs_cordon(&cx.cache, machine)) {
                Some(claim) => return self.approach(cx, node, &claim, machine),
                None => end_landing(cx, &node.name),
            }
        }
        self.runways.remove(&node.name);
        if cx.cache.is_nominated(machine) {
            hold(cx, node, machine);
        }
    }

    fn approach(&mut self, cx: &mut Context, node: &Node, claim: &NodeClaim, machine: &StateNodeId) {
        let Some(initialized) = claim.status.conditions.get(INITIALIZED).filter(|c| c.status == Some(true)) else {
            if cx.timers.is_due(&ObjectKey::node(&node.name), later(node.created, BOOT_LIMIT)) {
                end_landing(cx, &node.name);
            }
            return;
        };
        self.runways.entry(node.name.clone()).or_insert_with(|| Runway {
            machine: machine.clone(),
            // After a long outage there is still time to bind.
            limit: later(initialized.since, LANDING_LIMIT).max(cx.after(SUCCESSOR_WAIT)),
            initialized: initialized.since,
            idle_since: None,
            binds_under_way: 0,
            blocked: false,
        });
        self.next_pass.get_or_insert(cx.after(PACE));
    }

    /// Binds every pod that may be bound now. One binding can allow another, on this node or the next.
    fn bind(&mut self, cx: &mut Context) {
        let mut queue = Vec::new();
        for (node, runway) in &mut self.runways {
            runway.blocked = false;
            if cx.cache.node(node).is_some_and(|node| is_ready(node)) {
                let pods = cx.cache.nominated_pods(&runway.machine).filter(|pod| can_bind(&cx.cache, pod));
                queue.extend(pods.map(|pod| (node.clone(), pod.clone())));
            }
        }
        if queue.is_empty() {
            return;
        }
        let snapshot = cx.cache.snapshot_for_binding(&queue);
        let mut binder = Binder::new(&snapshot);
        let mut left: Vec<_> = queue.iter().collect();
        let mut misfits = BTreeMap::<&str, BTreeSet<String>>::new();
        let mut before = usize::MAX;
        while left.len() < before {
            before = left.len();
            // Replicas come in a row, and what blocks one blocks the next.
            let mut blocked = None;
            left.retain(|(node, pod)| {
                let attempt = Some((node, Arc::as_ptr(&pod.spec)));
                if blocked != attempt {
                    match binder.bind(node, pod).map_err(|fault| fault.rule) {
                        Err(Rule::Spread { .. } | Rule::Affinity(_) | Rule::AntiAffinity(_)) => blocked = attempt,
                        Err(_) => drop(misfits.entry(node).or_default().insert(pod.id())),
                        Ok(()) => self.send(cx, node, pod),
                    }
                }
                blocked == attempt
            });
        }
        for (node, runway) in &mut self.runways {
            runway.blocked = left.iter().any(|(target, _)| target == node);
            if let Some(misfits) = misfits.get(node.as_str()) {
                cx.cache.release_seats_where(&runway.machine, |pod| misfits.contains(&pod.id()));
            }
        }
    }

    fn send(&mut self, cx: &mut Context, node: &str, pod: &Pod) {
        let key = ObjectKey::pod(pod);
        cx.cache.assume_bound(&key, Some(node));
        cx.outbox.call_api(ApiCall::Bind { pod: key, uid: pod.uid.clone(), node: node.to_owned() });
        self.runways.entry(node.to_owned()).and_modify(|runway| runway.binds_under_way += 1);
    }

    fn lift_cordons(&mut self, cx: &mut Context) {
        // Pods that have yet to arrive anywhere may be what a blocked pod needs.
        let stuck: BTreeSet<_> = self.runways.values().map(|runway| runway.machine.clone()).collect();
        let more_to_come = cx.cache.held_machines().any(|machine| {
            cx.cache.nominated_pods(machine).any(|pod| !stuck.contains(machine) || !can_bind(&cx.cache, pod))
        });
        for (node, runway) in self.runways.iter_mut().filter(|(_, runway)| runway.binds_under_way == 0) {
            let promised = || cx.cache.nominated_pods(&runway.machine);
            let scheduler_needed = !cx.cache.settings().bind_pods
                || promised().any(|pod| pod.node_name.is_none() && !can_bind(&cx.cache, pod));
            let successors_due = promised().any(|pod| pod.node_name.is_some());
            let until = if (runway.blocked && more_to_come) || (successors_due && !scheduler_needed) {
                runway.idle_since = None;
                runway.limit
            } else if cx.cache.vacant_seats(&runway.machine) > 0 && !scheduler_needed {
                later(*runway.idle_since.get_or_insert(cx.now), SUCCESSOR_WAIT).min(runway.limit)
            } else {
                cx.now
            };
            let key = ObjectKey::node(node);
            let daemon_limit = if scheduler_needed { SHORT_DAEMON_LIMIT } else { DAEMON_LIMIT };
            if cx.timers.is_due(&key, until)
                && (!awaits_daemon(&cx.cache, &runway.machine)
                    || cx.timers.is_due(&key, later(runway.initialized, daemon_limit)))
            {
                end_landing(cx, node);
            }
        }
    }
}

/// The rest need their scheduler, which also provisions volumes and allocates devices.
fn can_bind(index: &Index, pod: &Arc<Pod>) -> bool {
    let bound = |claim: &String| index.storage().mount(&pod.namespace, claim).is_ok_and(|mount| mount.bound);
    index.settings().bind_pods
        && pod.node_name.is_none()
        && !(pod.nominated || pod.spec.other_scheduler || pod.spec.gated || pod.spec.resource_claims)
        && pod.volume_claims.iter().all(bound)
}

fn end_landing(cx: &mut Context, node: &str) {
    cx.cache.edit_node(node, NodeEdit { cordon: Some(Cordon::EndLanding), ..NodeEdit::default() }, Priority::Normal);
}

/// Ends the promises that a node can no longer keep, or that kube-scheduler has not taken up.
fn hold(cx: &mut Context, node: &Node, machine: &StateNodeId) {
    let Some(state_node) = cx.cache.state_node(machine).filter(|state_node| state_node.state != NodePhase::Booting)
    else {
        return;
    };
    let requests: Resources = state_node.pods.iter().map(|pod| &pod.spec.requests).sum();
    if state_node.state != NodePhase::Ready || !requests.fits_in(&state_node.allocatable) {
        return cx.cache.release_seats(machine);
    }
    // A pod that still runs on its old node has not had its chance yet.
    let has_chance = |pod: &Pod| pod.node_name.is_none();
    let ticking = cx.cache.vacant_seats(machine) > 0 || cx.cache.nominated_pods(machine).any(|pod| has_chance(pod));
    let renewed = cx.after(HOLD);
    let Some(end) = cx.cache.hold_end(machine) else { return };
    *end = end.or(Some(renewed)).filter(|_| ticking);
    if end.to_owned().is_some_and(|end| cx.timers.is_due(&ObjectKey::node(&node.name), end)) {
        cx.cache.release_seats_where(machine, has_chance);
    }
}
