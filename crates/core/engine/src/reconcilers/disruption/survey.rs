//! One look at the index: what keeps each node from being disrupted, and when to look again.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{
    ConsolidationPolicy, DoNotDisrupt, Kind, Node, NodeClaim, NodePool, Object, ObjectKey, Phase, Pod,
    PodDisruptionBudget, PodSpec, SignedDuration, Timestamp, Workload, keys,
};
use rustc_hash::FxHashMap;

use crate::cache::{Index, StateNodeId, Types, in_shifted_zone, is_landing};
use crate::drain::is_drainable;
use crate::names::INITIALIZED;
use crate::static_drift::{Current, awaits_opt_in};
use crate::time::{later, seconds};

/// A rollout that has made no pod for this long is stuck, and is waited for no longer.
const ROLLOUT_STALL: SignedDuration = seconds(15 * 60);
/// How long a DaemonSet's pod gets to make room by preemption.
const PREEMPTION_WAIT: SignedDuration = seconds(120);

/// Reads on from "it stays, as".
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Blocker {
    #[error("it is not initialized")]
    NotInitialized,
    #[error("it has the annotation {}", keys::DO_NOT_DISRUPT)]
    Annotated,
    #[error("its zone is under a zonal shift")]
    ZoneShifted,
    #[error("room on it is held for pods that are on their way")]
    Held,
    #[error("pod {0} has the annotation {key}", key = keys::DO_NOT_DISRUPT)]
    ProtectedPod(String),
    #[error("pod {0} is protected by {key} until {1:.0}", key = keys::DO_NOT_DISRUPT)]
    ProtectedUntil(String, Timestamp),
    #[error("PodDisruptionBudget {0} allows no disruption")]
    PodDisruptionBudget(String),
    #[error("pod {0} is under two PodDisruptionBudgets, so it cannot be evicted")]
    TwoPodBudgets(String),
    #[error("its pool has a fixed number of nodes")]
    StaticPool,
    #[error("Karpenter launched it, and its pool lacks the annotation joiner.sh/consolidate-adopted: \"true\"")]
    Adopted,
    #[error("its pool's consolidateAfter is Never")]
    Never,
    #[error("its pool's consolidateAfter runs until {0:.0}")]
    TooSoon(Timestamp),
    #[error("it runs pods, and its pool's consolidationPolicy is WhenEmpty")]
    NotEmpty,
    #[error("{0} is being rolled out")]
    Rollout(String),
    #[error("pod {0} is stopping, and its successor does not exist yet")]
    Stopping(String),
}

/// The budgets over the pods of one namespace and spec.
type BudgetCache = FxHashMap<(String, *const PodSpec), Vec<Arc<PodDisruptionBudget>>>;

pub(super) struct Survey<'a> {
    pub index: &'a Index,
    pub now: Timestamp,
    /// By pool.
    pub current: BTreeMap<&'a str, Current<'a>>,
    pub types: BTreeMap<&'a str, Arc<Types>>,
    /// Zones by instance type, if the catalogue is known to be whole.
    pub listed: Option<FxHashMap<&'a str, &'a [String]>>,
    /// By node: DaemonSets' pods that have long been unschedulable.
    pub stuck_daemons: BTreeMap<&'a str, Vec<&'a Pod>>,
    /// The nodes that a move has left for later. The pods that it has sent there restart no wait.
    pub unfinished: &'a [String],
    /// When each workload that is rolling out last made a pod.
    rollouts: BTreeMap<ObjectKey, Timestamp>,
    budgets: Option<RefCell<BudgetCache>>,
    next: Cell<Option<Timestamp>>,
}

impl<'a> Survey<'a> {
    pub fn new(index: &'a Index, now: Timestamp, catalog_known: bool) -> Self {
        let catalog = index.catalog();
        let whole = catalog_known && catalog.caveats.is_empty() && !catalog.types.is_empty();
        let mut survey = Self {
            index,
            now,
            current: index.pools().filter_map(|pool| Some((pool.name.as_str(), Current::of(index, pool)?))).collect(),
            types: BTreeMap::new(),
            listed: whole.then(|| catalog.types.iter().map(|entry| (entry.name.as_str(), &entry.zones[..])).collect()),
            stuck_daemons: BTreeMap::new(),
            unfinished: &[],
            rollouts: rollouts(index),
            budgets: index.objects(Kind::PodDisruptionBudget).next().map(|_| RefCell::default()),
            next: Cell::new(None),
        };
        for claim in index.claims() {
            if let Some(pool) = claim.pool().filter(|pool| !survey.types.contains_key(pool)) {
                survey.types.extend(index.types_of_claim(claim).map(|types| (pool, types)));
            }
        }
        for pod in index.unbound().filter(|pod| pod.is_daemon() && pod.unschedulable && !pod.nominated) {
            if let Some(node) = pinned_to(pod).filter(|_| survey.is_due(later(pod.created, PREEMPTION_WAIT))) {
                survey.stuck_daemons.entry(node).or_default().push(pod);
            }
        }
        survey
    }

    /// Whether `time` has come. If not, it is worth another look then.
    pub fn is_due(&self, time: Timestamp) -> bool {
        if time > self.now {
            self.next.set(Some(self.next.get().map_or(time, |next| next.min(time))));
        }
        time <= self.now
    }

    /// When an answer given so far may change by itself.
    pub fn next_look(&self) -> Option<Timestamp> {
        self.next.get()
    }

    /// What keeps a node from any voluntary disruption. With `past_pods`, its pods' own protection does not.
    pub fn blocker(&self, claim: &NodeClaim, node: &Node, past_pods: bool) -> Option<Blocker> {
        if !claim.status.conditions.is_true(INITIALIZED) {
            return Some(Blocker::NotInitialized);
        }
        if is_landing(node) || self.index.is_nominated(&StateNodeId::Claim(claim.name.clone())) {
            return Some(Blocker::Held);
        }
        self.lasting_blocker(claim, node, self.index.pods_on(&node.name).filter(|_| !past_pods))
    }

    /// What may come up even while a node is tainted.
    pub fn lasting_blocker<'p>(
        &self,
        claim: &NodeClaim,
        node: &Node,
        pods: impl Iterator<Item = &'p Arc<Pod>>,
    ) -> Option<Blocker> {
        if [&node.annotations, &claim.annotations]
            .iter()
            .any(|own| own.get(keys::DO_NOT_DISRUPT).is_some_and(|value| value == "true"))
        {
            return Some(Blocker::Annotated);
        }
        if in_shifted_zone(self.index, &node.labels) {
            return Some(Blocker::ZoneShifted);
        }
        let mut active = pods.filter(|pod| !pod.is_finished() && pod.deleted.is_none());
        active.find_map(|pod| self.do_not_disrupt(pod).or_else(|| self.pod_budget(claim, pod)))
    }

    fn do_not_disrupt(&self, pod: &Pod) -> Option<Blocker> {
        match pod.spec.do_not_disrupt {
            DoNotDisrupt::None => None,
            DoNotDisrupt::Always => Some(Blocker::ProtectedPod(pod.id())),
            DoNotDisrupt::For(span) => {
                let end = later(pod.started.unwrap_or(pod.created), span);
                (!self.is_due(end)).then(|| Blocker::ProtectedUntil(pod.id(), end))
            }
        }
    }

    fn pod_budget(&self, claim: &NodeClaim, pod: &Pod) -> Option<Blocker> {
        // The Eviction API asks no budget about a pod that has not started.
        let cache = self.budgets.as_ref().filter(|_| pod.phase != Phase::Pending && is_drainable(pod, self.now))?;
        let mut cache = cache.borrow_mut();
        let key = (pod.namespace.clone(), Arc::as_ptr(&pod.spec));
        match &cache.entry(key).or_insert_with(|| self.index.pdbs_of(pod).cloned().collect())[..] {
            [] => None,
            [budget] if budget.disruptions_allowed > 0 || (budget.always_allow_unhealthy && !pod.ready) => None,
            _ if surging_workload(self.index, claim, pod).is_some() => None,
            [budget] => Some(Blocker::PodDisruptionBudget(format!("{}/{}", budget.namespace, budget.name))),
            _ => Some(Blocker::TwoPodBudgets(pod.id())),
        }
    }

    /// What keeps a node from being `Consolidatable`.
    pub fn unripe(&self, claim: &NodeClaim, pool: &NodePool) -> Option<Blocker> {
        let Some(initialized) =
            claim.status.conditions.get(INITIALIZED).filter(|initialized| initialized.status == Some(true))
        else {
            return Some(Blocker::NotInitialized);
        };
        let Some(wait) = pool.disruption.consolidate_after else { return Some(Blocker::Never) };
        if awaits_opt_in(claim, pool) {
            return Some(Blocker::Adopted);
        }
        let ripe =
            later(claim.status.last_pod_event.map_or(initialized.since, |event| event.max(initialized.since)), wait);
        if pool.replicas.is_some() {
            Some(Blocker::StaticPool)
        } else {
            (!self.is_due(ripe)).then_some(Blocker::TooSoon(ripe))
        }
    }

    /// What in its pods or its pool's policy keeps a ripe node from being consolidated.
    pub fn unsettled(&self, node: &Node, pool: &NodePool) -> Option<Blocker> {
        if pool.disruption.policy == ConsolidationPolicy::WhenEmpty && !self.is_empty(node) {
            return Some(Blocker::NotEmpty);
        }
        self.index.pods_on(&node.name).filter(|pod| !pod.is_finished()).find_map(|pod| {
            let stateful = pod.owner.as_ref().is_some_and(|owner| owner.kind == "StatefulSet");
            if stateful && pod.deleted.is_some_and(|end| !self.is_due(end)) {
                return Some(Blocker::Stopping(pod.id()));
            }
            let key = key_of(workload_of(self.index, Some(pod).filter(|_| !self.rollouts.is_empty())?)?);
            let progress = self.rollouts.get(&key).filter(|_| pod.is_movable())?;
            (!self.is_due(later(*progress, ROLLOUT_STALL))).then(|| Blocker::Rollout(key.to_string()))
        })
    }

    /// Pods below the priority cutoff keep no node, as they get none.
    pub fn is_empty(&self, node: &Node) -> bool {
        let cutoff = self.index.settings().priority_cutoff.unwrap_or(i32::MIN);
        !self.index.pods_on(&node.name).any(|pod| pod.is_movable() && pod.spec.priority >= cutoff)
    }
}

/// The node that the DaemonSet controller has made a pod for.
fn pinned_to(pod: &Pod) -> Option<&str> {
    let mut requirements = pod.spec.node_terms.iter().chain([&pod.spec.node_selector]).flat_map(|term| &term.0);
    requirements.find_map(|requirement| match &requirement.values[..] {
        [node] if requirement.key == keys::HOSTNAME && requirement.accepts(Some(node)) => Some(node.as_str()),
        _ => None,
    })
}

pub(super) fn key_of(workload: &Workload) -> ObjectKey {
    ObjectKey::new(Kind::of_workload(&workload.kind).unwrap_or(Kind::ReplicaSet), &workload.namespace, &workload.name)
}

/// A pod's Deployment if it has one, else its own controller.
pub(super) fn workload_of<'a>(index: &'a Index, pod: &Pod) -> Option<&'a Arc<Workload>> {
    let own = index.workload(&pod.namespace, pod.owner.as_ref()?)?;
    own.owner.as_ref().and_then(|owner| index.workload(&pod.namespace, owner)).or(Some(own))
}

/// The Deployment to restart in place of evicting its only pod. A volume could not be on two nodes at once.
pub(super) fn surging_workload<'a>(index: &'a Index, claim: &NodeClaim, pod: &Pod) -> Option<&'a Arc<Workload>> {
    index.pool(claim.pool()?).filter(|pool| pool.settings.disruption.surge_lone_replicas)?;
    workload_of(index, pod).filter(|workload| {
        workload.replicas == 1 && workload.surges && pod.is_movable() && pod.volume_claims.is_empty()
    })
}

fn rollouts(index: &Index) -> BTreeMap<ObjectKey, Timestamp> {
    let workloads = [Kind::Deployment, Kind::StatefulSet].into_iter().flat_map(|kind| index.objects(kind));
    let rolling = workloads.filter(|object| matches!(object, Object::Workload(workload) if workload.rolling_out));
    let mut rollouts: BTreeMap<_, _> = rolling.map(|object| (object.key(), Timestamp::MIN)).collect();
    if !rollouts.is_empty() {
        for pod in index.nodes().flat_map(|node| index.pods_on(&node.name)).chain(index.unbound()) {
            if let Some(newest) = workload_of(index, pod).and_then(|workload| rollouts.get_mut(&key_of(workload))) {
                *newest = pod.created.max(*newest);
            }
        }
    }
    rollouts
}
