//! The evaluator, which judges NodeClaims for disruption. `blockers`, `budget`, `drift`, `repair`
//! and `candidates` each add their own questions to it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{
    Kind, ObjectKey, Pod, PodDisruptionBudget, PodSpec, SignedDuration, Timestamp, keys,
};
use rustc_hash::FxHashMap;

use super::workloads::{Rollout, rollouts};
use crate::cache::{Index, InstanceTypes};
use crate::static_drift::DesiredSpec;
use crate::time::{later, seconds};

/// A DaemonSet's pod gets this long to make room for itself by preemption.
const PREEMPTION_WAIT: SignedDuration = seconds(120);

/// The PodDisruptionBudgets that cover the pods of one namespace and spec.
pub(super) type PdbCache = FxHashMap<(String, *const PodSpec), Vec<Arc<PodDisruptionBudget>>>;

/// Answers questions about the cluster at one moment, and remembers when any answer may change.
pub(super) struct Evaluator<'a> {
    pub index: &'a Index,
    pub now: Timestamp,
    /// This and `types` are keyed by the name of a NodePool.
    pub desired: BTreeMap<&'a str, DesiredSpec<'a>>,
    pub types: BTreeMap<&'a str, Arc<InstanceTypes>>,
    /// This has the zones of each instance type, if the catalogue is known to be complete.
    pub listed: Option<FxHashMap<&'a str, &'a [String]>>,
    /// For each node, this has the DaemonSet pods that have long been unschedulable there.
    pub stuck_daemons: BTreeMap<&'a str, Vec<&'a Pod>>,
    /// A consolidation has left these nodes for a follow-up. The pods that it has sent to them do
    /// not restart their `consolidateAfter`.
    pub follow_up_nodes: &'a [String],
    pub rollouts: BTreeMap<ObjectKey, Rollout>,
    /// This has a pod for each node on which kube-scheduler is making room for one.
    pub preemptors: BTreeMap<&'a str, &'a Pod>,
    /// This is `None` in a cluster without PodDisruptionBudgets.
    pub pdbs: Option<RefCell<PdbCache>>,
    /// The key is a namespace.
    pub partly_read_pdbs: BTreeMap<String, ObjectKey>,
    next: Cell<Option<Timestamp>>,
}

impl<'a> Evaluator<'a> {
    pub fn new(index: &'a Index, now: Timestamp, catalog_known: bool) -> Self {
        let catalog = index.catalog();
        let listed = if catalog_known && catalog.caveats.is_empty() && !catalog.types.is_empty() {
            Some(
                catalog
                    .types
                    .iter()
                    .map(|entry| (entry.name.as_str(), &entry.zones[..]))
                    .collect(),
            )
        } else {
            None
        };
        let mut evaluator = Self {
            index,
            now,
            desired: index
                .pools()
                .filter_map(|pool| Some((pool.name.as_str(), DesiredSpec::of(index, pool)?)))
                .collect(),
            types: BTreeMap::new(),
            listed,
            stuck_daemons: BTreeMap::new(),
            follow_up_nodes: &[],
            rollouts: rollouts(index),
            preemptors: index
                .unbound()
                .filter(|pod| pod.is_movable())
                .filter_map(|pod| Some((pod.nominated_node.as_deref()?, &**pod)))
                .collect(),
            pdbs: index
                .objects(Kind::PodDisruptionBudget)
                .next()
                .map(|_| RefCell::default()),
            partly_read_pdbs: super::partly_read::budgets_by_namespace(index),
            next: Cell::new(None),
        };
        for claim in index.claims() {
            if let Some(pool) = claim
                .pool()
                .filter(|pool| !evaluator.types.contains_key(pool))
            {
                evaluator
                    .types
                    .extend(index.types_of_claim(claim).map(|types| (pool, types)));
            }
        }
        for pod in index
            .unbound()
            .filter(|pod| pod.is_daemon() && pod.unschedulable && pod.nominated_node.is_none())
        {
            if let Some(node) = pinned_to(pod)
                && evaluator.is_due(later(pod.created, PREEMPTION_WAIT))
            {
                evaluator.stuck_daemons.entry(node).or_default().push(pod);
            }
        }
        evaluator
    }

    /// Returns whether `time` has come. If not, it is noted for [`Self::next_change`].
    pub fn is_due(&self, time: Timestamp) -> bool {
        if time > self.now {
            self.next
                .set(Some(self.next.get().map_or(time, |next| next.min(time))));
        }
        time <= self.now
    }

    /// Returns the first time at which an answer given so far may change by itself.
    pub fn next_change(&self) -> Option<Timestamp> {
        self.next.get()
    }
}

/// Returns the node that the DaemonSet controller has created a pod for.
fn pinned_to(pod: &Pod) -> Option<&str> {
    let mut requirements = pod
        .spec
        .node_terms
        .iter()
        .chain([&pod.spec.node_selector])
        .flat_map(|term| &term.0);
    requirements.find_map(|requirement| match &requirement.values[..] {
        [node] if keys::names_node(&requirement.key) && requirement.accepts(Some(node)) => {
            Some(node.as_str())
        }
        _ => None,
    })
}
