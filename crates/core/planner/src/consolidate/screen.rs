//! Rules out removals that cannot pay, at a cost that does not grow with the cluster.
//!
//! A simulation reads every node, and a large cluster has thousands of sets to try. So a set is first
//! planned under looser rules, among only the nodes that have room for its pods. What saves too
//! little even then needs no simulation.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_model::{
    NodePool, Pod, PodSpec, PoolSettings, PoolSupply, Resources, Settings, Snapshot, StateNode,
};
use rustc_hash::FxHashMap;

use super::KeepReason;
use super::simulate::{NEGLIGIBLE, RemovalSimulator, WORK_OF_PLAN, WORK_OF_POD};

/// With up to this many nodes, a simulation costs little more than the screen.
const SMALL_CLUSTER: usize = 256;
/// Larger sets are few, and a part of one may pay where the whole does not.
const LARGEST_SET: usize = 8;
/// A pod that this many nodes have room for is taken to find a place for nothing.
const PLENTY_OF_ROOM: usize = 24;

/// Screens the sets of one consolidation pass.
pub(super) struct Screen<'s, 'a> {
    simulator: &'s RemovalSimulator<'a>,
    /// The cluster without nodes, limits, weights, or rules on the mix of capacity types.
    loosened: Snapshot,
    /// The nodes that take pods, each with its free resources.
    rooms: Vec<(&'a StateNode, Resources)>,
    /// For each request, the positions in `rooms` of the first nodes that it fits.
    receivers: FxHashMap<&'a Resources, Vec<usize>>,
}

impl<'s, 'a> Screen<'s, 'a> {
    /// Returns `None` for a small cluster, and where commitments make a node's cost depend on all
    /// the others.
    pub fn new(simulator: &'s RemovalSimulator<'a>, pools: &[PoolSupply]) -> Option<Self> {
        let snapshot = simulator.snapshot;
        let settings = &snapshot.settings;
        if snapshot.state_nodes.len() <= SMALL_CLUSTER || !settings.commitments.is_empty() {
            return None;
        }
        let room = |state_node: &'a StateNode| {
            let mut free = state_node.allocatable.clone();
            for pod in &state_node.pods {
                if !(settings.is_below_cutoff(&pod.spec) && pod.is_daemon()) {
                    free -= &pod.spec.requests;
                }
            }
            (state_node, free)
        };
        let open = (snapshot.state_nodes.iter().map(Arc::as_ref))
            .filter(|state_node| state_node.state.takes_pods());
        Some(Self {
            simulator,
            loosened: Snapshot {
                settings: Arc::new(Settings {
                    cluster_limits: Default::default(),
                    ..Settings::clone(settings)
                }),
                pools: pools.iter().map(loosened_pool).collect(),
                unavailable_offerings: snapshot.unavailable_offerings.clone(),
                daemon_sets: snapshot.daemon_sets.clone(),
                ..Snapshot::default()
            },
            rooms: open.map(room).collect(),
            receivers: FxHashMap::default(),
        })
    }

    /// Returns why removing the set cannot pay, or `None` if only a simulation can tell.
    pub fn rules_out(&mut self, set: &[&'a StateNode]) -> Option<KeepReason> {
        let simulator = self.simulator;
        if set.len() > LARGEST_SET || set.iter().any(|state_node| state_node.price.is_none()) {
            return None;
        }
        let mut snapshot = self.loosened.clone();
        let mut receivers = BTreeSet::new();
        let mut specs = FxHashMap::default();
        for pod in set.iter().flat_map(|state_node| simulator.pods(state_node)) {
            let requests = &pod.spec.requests;
            let fitting = self.receivers.entry(requests).or_insert_with(|| {
                let all = 0..self.rooms.len();
                all.filter(|at| requests.fits_in(&self.rooms[*at].1))
                    .take(PLENTY_OF_ROOM)
                    .collect()
            });
            if fitting.len() < PLENTY_OF_ROOM {
                receivers.extend(fitting.iter().copied());
                let spec = specs.entry(Arc::as_ptr(&pod.spec));
                snapshot.pending.push(Arc::new(Pod {
                    namespace: pod.namespace.clone(),
                    name: pod.name.clone(),
                    spec: Arc::clone(spec.or_insert_with(|| loosened_spec(&pod.spec))),
                    ..Pod::default()
                }));
            }
        }
        snapshot.state_nodes = (receivers.into_iter().map(|at| &self.rooms[at]))
            .filter(|(receiver, _)| set.iter().all(|removed| removed.name != receiver.name))
            .map(|(receiver, free)| emptied(receiver, free))
            .collect();

        // The work counts for less in a larger cluster, so that going through all of its sets takes
        // no more passes, each of which reads every node.
        let work = WORK_OF_PLAN + WORK_OF_POD * snapshot.pending.len() as u64;
        let share = work * SMALL_CLUSTER as u64 / simulator.snapshot.state_nodes.len() as u64;
        simulator.work.set(simulator.work.get() + share);

        let plan = (simulator.options.pack)(&snapshot);
        let saving = simulator.saving(set, &plan.nodes);
        let min_saving = set.iter().map(|node| simulator.min_saving(node)).sum();
        if !plan.unplaced.is_empty() {
            None
        } else if saving < NEGLIGIBLE {
            Some(KeepReason::NoSaving)
        } else {
            (saving < min_saving).then_some(KeepReason::SmallSaving { saving, min_saving })
        }
    }
}

fn loosened_pool(supply: &PoolSupply) -> PoolSupply {
    let pool = NodePool {
        weight: 0,
        limits: Default::default(),
        settings: PoolSettings {
            node_cost: supply.pool.settings.node_cost,
            headroom: supply.pool.settings.headroom,
            ..PoolSettings::default()
        },
        ..NodePool::clone(&supply.pool)
    };
    PoolSupply {
        pool: Arc::new(pool),
        ..supply.clone()
    }
}

/// Keeps the required rules that do not depend on other pods.
fn loosened_spec(spec: &PodSpec) -> Arc<PodSpec> {
    Arc::new(PodSpec {
        requests: spec.requests.clone(),
        node_selector: spec.node_selector.clone(),
        node_terms: spec.node_terms.clone(),
        tolerations: spec.tolerations.clone(),
        priority: spec.priority,
        ..PodSpec::default()
    })
}

/// Returns a node without pods that is as large as this one's free room.
fn emptied(state_node: &StateNode, free: &Resources) -> Arc<StateNode> {
    Arc::new(StateNode {
        name: state_node.name.clone(),
        labels: state_node.labels.clone(),
        taints: state_node.taints.clone(),
        allocatable: free.clone(),
        ..StateNode::default()
    })
}
