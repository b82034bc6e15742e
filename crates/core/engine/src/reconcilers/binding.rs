//! Binding pods to the nodes that were launched for them.
//!
//! kube-scheduler does not know the plan, and would fill the first nodes with whatever pods come
//! first. So a new node registers with a taint, and Joiner binds its nominated pods once it is
//! initialized. The node is said to be landing until it is opened. On a node that is already open,
//! Joiner binds nothing and only sets room aside for a while.

mod expiry;
mod hold;
mod refusals;
mod restore;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::metrics::{Counter, PodsBound};
use joiner_model::{
    ApiCall, ApiError, ApiResult, ConditionType, Kind, Node, NodeClaim, ObjectKey, Pod,
    SignedDuration, Timestamp, keys,
};
use joiner_verify::BindingRound;

use self::expiry::expire_nominations;
use self::hold::Holds;
use self::refusals::Refusals;
pub(crate) use self::restore::NominationRestorer;
use crate::cache::{Changes, Index, StateNodeId, awaits_daemon, awaits_taint, is_ready};
use crate::context::Context;
use crate::reconciler::Reconciler;
use crate::time::{later, seconds};

/// After initialization, a node waits at most this long for the other nodes that a topology spread
/// needs, or for the replacements of evicted pods.
const LANDING_LIMIT: SignedDuration = seconds(50);
/// A node that does not initialize is held for at most this long after it registered.
const BOOT_LIMIT: SignedDuration = seconds(300);
/// Until then, it is held for at most this long against a pod of its own that could run there
/// already. That pod may be the one that lifts the startup taint.
const USABLE_LIMIT: SignedDuration = seconds(30);
/// After initialization, a node waits at most this long for its DaemonSet pods, whose room other
/// pods would take on an open node.
const DAEMON_LIMIT: SignedDuration = seconds(30);
/// A vacant nomination keeps a node landing for this long.
const VACANCY_WAIT: SignedDuration = seconds(10);
/// A pass may look at the whole cluster, so changes are gathered for this long before it.
const PASS_INTERVAL: SignedDuration = SignedDuration::from_millis(200);

/// Binds the pods of landing nodes, and then opens the nodes.
#[derive(Debug, Default)]
pub(crate) struct PodBinder {
    /// These nodes are initialized and still landing.
    landing: BTreeMap<String, LandingNode>,
    /// These nodes are not initialized, but have been usable for one of their pods since this time.
    usable_since: BTreeMap<String, Timestamp>,
    holds: Holds,
    refusals: Refusals,
    next_pass: Option<Timestamp>,
}

/// A node whose pods are being bound.
#[derive(Debug)]
struct LandingNode {
    id: StateNodeId,
    /// The node waits no longer than this for its nominated pods.
    limit: Timestamp,
    initialized: Timestamp,
    /// Since this time, the node has had only vacant nominations to wait for.
    idle_since: Option<Timestamp>,
    binds_in_flight: usize,
    /// One of the node's pods cannot be bound yet, because its topology spread or affinity does not
    /// hold.
    blocked: bool,
}

impl Reconciler for PodBinder {
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes) {
        for name in &changes.nodes {
            match (cx.cache.node(name).cloned(), cx.cache.state_node_id(name)) {
                (Some(node), Some(id)) => self.reconcile_node(cx, &node, &id),
                _ => {
                    self.landing.remove(name);
                    self.usable_since.remove(name);
                    self.holds.forget(name);
                }
            }
        }
        if changes.others.iter().any(|key| key.kind == Kind::DaemonSet) {
            self.holds.review_all(cx);
        }
        if !changes.claims.is_empty() && self.landing.values().any(|landing| landing.blocked) {
            self.next_pass.get_or_insert(cx.after(PASS_INTERVAL));
        }
        if self.next_pass.take_if(|due| *due <= cx.now).is_some() {
            self.bind(cx);
            self.open_nodes(cx);
        }
    }

    fn next_wake(&self) -> Option<Timestamp> {
        self.next_pass
    }

    fn on_api(&mut self, cx: &mut Context, call: ApiCall, result: ApiResult) {
        let ApiCall::Bind { pod, uid, node } = call else {
            return;
        };
        if let Some(landing) = self.landing.get_mut(&node) {
            landing.binds_in_flight = landing.binds_in_flight.saturating_sub(1);
        }
        cx.cache.requeue(&ObjectKey::node(&node));
        let Err(error) = result else {
            return cx.outbox.measure(PodsBound.increment());
        };
        let Some(refused) = cx
            .cache
            .pod(&pod.namespace, &pod.name)
            .filter(|it| it.uid == uid)
            .cloned()
        else {
            return;
        };
        cx.cache.assume_bound(&pod, None);
        match error {
            ApiError::Conflict | ApiError::NotFound => return,
            ApiError::Forbidden(_) | ApiError::Invalid(_) => {
                self.refusals.note(cx, &refused, &node, &error)
            }
            ApiError::Failed(_) | ApiError::TooManyRequests(_) => {}
        }
        // The pod keeps its room, for the next pass after a failure or for kube-scheduler after a
        // refusal.
        let unbound = cx
            .cache
            .pod(&pod.namespace, &pod.name)
            .is_some_and(|pod| pod.node_name.is_none());
        if let Some(landing) = self
            .landing
            .get(&node)
            .filter(|landing| unbound && landing.limit > cx.now)
        {
            cx.cache.nominate(&landing.id, &[refused]);
        }
    }
}

impl PodBinder {
    fn reconcile_node(&mut self, cx: &mut Context, node: &Node, id: &StateNodeId) {
        if self.holds.review(cx, node, id)
            && let Some(claim) = cx.cache.claim_of(node).cloned()
        {
            return self.track_landing(cx, node, &claim, id);
        }
        self.landing.remove(&node.name);
        self.usable_since.remove(&node.name);
        if cx.cache.is_nominated(id) {
            expire_nominations(cx, node, id);
        }
    }

    /// Has a landing node's pods bound once it is initialized.
    fn track_landing(
        &mut self,
        cx: &mut Context,
        node: &Node,
        claim: &NodeClaim,
        id: &StateNodeId,
    ) {
        let Some(initialized) = claim
            .status
            .conditions
            .true_since(ConditionType::Initialized)
        else {
            return self.await_initialization(cx, node, id);
        };
        self.landing
            .entry(node.name.clone())
            .or_insert_with(|| LandingNode {
                id: id.clone(),
                // Even after a long outage of the controller, the node gets some time to bind its
                // pods.
                limit: later(initialized, LANDING_LIMIT).max(cx.after(VACANCY_WAIT)),
                initialized,
                idle_since: None,
                binds_in_flight: 0,
                blocked: false,
            });
        self.next_pass.get_or_insert(cx.after(PASS_INTERVAL));
    }

    /// Opens a node that is not initialized, once it has been held for long enough.
    fn await_initialization(&mut self, cx: &mut Context, node: &Node, id: &StateNodeId) {
        let key = ObjectKey::node(&node.name);
        let mut limit = later(node.created, BOOT_LIMIT);
        let since = self.usable_since.remove(&node.name).unwrap_or(cx.now);
        if hold::keeps_own_pod_waiting(&cx.cache, node, id) {
            self.usable_since.insert(node.name.clone(), since);
            limit = limit.min(later(since, USABLE_LIMIT));
        } else if is_ready(node) {
            // Such a pod may yet be nominated.
            cx.timers.requeue_at(key.clone(), cx.after(USABLE_LIMIT));
        }
        if cx.timers.is_due(&key, limit) {
            hold::release(cx, &node.name);
        }
    }

    /// Binds every pod that may be bound now. One binding can allow another, on this node or the
    /// next.
    fn bind(&mut self, cx: &mut Context) {
        self.refusals.expire(cx.now);
        let mut queue = Vec::new();
        for (node, landing) in &mut self.landing {
            landing.blocked = false;
            if cx.cache.node(node).is_some_and(|node| is_ready(node)) {
                let is_known = is_fully_known(&cx.cache, node);
                let pods = cx
                    .cache
                    .nominated_pods(&landing.id)
                    .filter(|pod| is_known && may_bind(&cx.cache, &self.refusals, pod));
                queue.extend(pods.map(|pod| (node.clone(), pod.clone())));
            }
        }
        if queue.is_empty() {
            return;
        }
        let snapshot = cx.cache.snapshot_for_binding(&queue);
        let round = BindingRound::of(&snapshot, &queue);
        for (node, pod) in round.bound {
            self.send_binding(cx, node, pod);
        }
        let mut misfits = BTreeMap::<&str, BTreeSet<String>>::new();
        for (node, pod) in round.misfits {
            misfits.entry(node).or_default().insert(pod.id());
        }
        for (node, landing) in &mut self.landing {
            landing.blocked = round.blocked.iter().any(|(target, _)| target == node);
            // A taint that is being waited out leaves the pods their room.
            let (claim, _) = cx.cache.claim_and_node(&landing.id);
            if let Some(misfits) = misfits.get(node.as_str())
                && !claim.is_some_and(|claim| awaits_taint(claim))
            {
                cx.cache
                    .release_nominations_where(&landing.id, |pod| misfits.contains(&pod.id()));
            }
        }
    }

    fn send_binding(&mut self, cx: &mut Context, node: &str, pod: &Pod) {
        let key = ObjectKey::pod(pod);
        cx.cache.assume_bound(&key, Some(node));
        cx.outbox.call_api(ApiCall::Bind {
            pod: key,
            uid: pod.uid.clone(),
            node: node.to_owned(),
        });
        self.landing
            .entry(node.to_owned())
            .and_modify(|landing| landing.binds_in_flight += 1);
    }

    /// Opens each landing node that has nothing more to wait for, or has waited long enough.
    fn open_nodes(&mut self, cx: &mut Context) {
        // A pod that has yet to arrive on another node may be what a blocked pod needs.
        let landing_ids: BTreeSet<_> = self
            .landing
            .values()
            .map(|landing| landing.id.clone())
            .collect();
        let more_to_come = cx.cache.nominations.nodes().any(|id| {
            cx.cache
                .nominated_pods(id)
                .any(|pod| !landing_ids.contains(id) || !may_bind(&cx.cache, &self.refusals, pod))
        });
        // kube-scheduler would put these pods on the first node that opens.
        let more_to_bind = self.landing.values().any(|it| it.binds_in_flight > 0)
            || cx.cache.nominations.nodes().any(|id| {
                let mut pods = cx.cache.nominated_pods(id);
                !cx.cache.is_open_to_scheduler(id)
                    && pods.any(|pod| may_bind(&cx.cache, &self.refusals, pod))
            });
        for (node, landing) in self
            .landing
            .iter_mut()
            .filter(|(_, landing)| landing.binds_in_flight == 0)
        {
            let promised = || cx.cache.nominated_pods(&landing.id);
            let left_to_scheduler = || {
                promised().filter(|pod| {
                    pod.node_name.is_none() && !may_bind(&cx.cache, &self.refusals, pod)
                })
            };
            let scheduler_needed = !cx.cache.settings().bind_pods
                || !is_fully_known(&cx.cache, node)
                || left_to_scheduler().next().is_some();
            let awaits_replacements = promised().any(|pod| pod.node_name.is_some());
            let until = if cx.cache.awaits_preemptor(&landing.id) {
                cx.now
            } else if (landing.blocked && more_to_come)
                || (awaits_replacements && !scheduler_needed)
                || (more_to_bind && must_share_a_node(left_to_scheduler()))
            {
                landing.idle_since = None;
                landing.limit
            } else if cx.cache.nominations.has_vacancy(&landing.id) && !scheduler_needed {
                later(*landing.idle_since.get_or_insert(cx.now), VACANCY_WAIT).min(landing.limit)
            } else {
                cx.now
            };
            let key = ObjectKey::node(node);
            if cx.timers.is_due(&key, until)
                && (!awaits_daemon(&cx.cache, &landing.id)
                    || cx
                        .timers
                        .is_due(&key, later(landing.initialized, DAEMON_LIMIT)))
            {
                hold::release(cx, node);
            }
        }
    }
}

/// Returns whether a Node and the pods on it were read whole, so that its taints and its free room
/// are known.
fn is_fully_known(index: &Index, node: &str) -> bool {
    index.node(node).is_some_and(|node| !node.partly_read)
        && index.pods_on(node).all(|pod| !pod.partly_read)
}

/// Returns whether any of these pods may be tied to another's node, by an affinity or a shared
/// volume. If other pods take its room there, no new node can help it.
fn must_share_a_node<'a>(mut pods: impl Iterator<Item = &'a Arc<Pod>>) -> bool {
    let mut mounted = BTreeSet::new();
    pods.any(|pod| {
        (pod.spec.affinity.iter()).any(|term| term.topology_key == keys::HOSTNAME)
            || (pod.volume_claims.iter()).any(|claim| !mounted.insert((&pod.namespace, claim)))
    })
}

fn may_bind(index: &Index, refusals: &Refusals, pod: &Arc<Pod>) -> bool {
    can_bind(index, pod) && !refusals.includes(pod)
}

/// Returns whether Joiner may bind the pod itself. Other pods need their scheduler, which also
/// provisions volumes and allocates devices. `convert/bindable.rs` of the manifests crate lists the
/// fields that are safe.
pub fn can_bind(index: &Index, pod: &Arc<Pod>) -> bool {
    let is_bindable = |claim: &String| {
        index
            .storage()
            .mount(&pod.namespace, claim)
            .is_ok_and(|mount| !mount.needs_scheduler)
    };
    index.settings().bind_pods
        && pod.node_name.is_none()
        && !(pod.nominated_node.is_some()
            || pod.needs_scheduler
            || pod.spec.other_scheduler
            || pod.spec.gated
            || pod.spec.resource_claims)
        && pod.volume_claims.iter().all(is_bindable)
}
