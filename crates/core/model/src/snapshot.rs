//! Everything that a plan is made from.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::{
    DaemonSet, Devices, InstanceType, Labels, NodePool, Pod, Resources, Settings, Storage, Taint,
    UnavailableOfferings,
};

/// The cluster at one moment, as the planner sees it. It is cheap to clone, so a job can take it to
/// another thread.
#[derive(Debug, Clone, Default)]
pub struct Snapshot {
    pub settings: Arc<Settings>,
    /// Static NodePools may be listed, but nothing is planned on them.
    pub pools: Vec<PoolSupply>,
    pub unavailable_offerings: UnavailableOfferings,
    pub daemon_sets: Vec<DaemonSet>,
    /// The labels of each namespace. One that is not listed has only `kubernetes.io/metadata.name`.
    pub namespaces: Arc<BTreeMap<String, Labels>>,
    pub storage: Arc<Storage>,
    pub devices: Arc<Devices>,
    pub state_nodes: Vec<Arc<StateNode>>,
    /// The pods to find room for. Only a node that is leaving may list one of them too.
    pub pending: Vec<Arc<Pod>>,
}

impl Snapshot {
    /// Returns the cluster in which each leaving node lists only the pods that may stay on it for
    /// long. Those are the movable pods that are neither in `moved` nor nominated for another node.
    pub fn after_moving<'p>(
        &'p self,
        moved: impl IntoIterator<Item = &'p Arc<Pod>>,
    ) -> Cow<'p, Self> {
        let is_occupied =
            |node: &StateNode| node.state == NodePhase::Leaving && !node.pods.is_empty();
        if !self.state_nodes.iter().any(|node| is_occupied(node)) {
            return Cow::Borrowed(self);
        }
        let nominated = self.state_nodes.iter().flat_map(|node| {
            let is_elsewhere = |name: &String| *name != node.name;
            (node.pods.iter()).filter(move |pod| pod.node_name.as_ref().is_some_and(is_elsewhere))
        });
        let gone: BTreeSet<_> = (moved.into_iter().chain(nominated))
            .map(|pod| (&pod.namespace, &pod.name))
            .collect();
        let mut after = self.clone();
        for node in (after.state_nodes.iter_mut()).filter(|node| is_occupied(node)) {
            Arc::make_mut(node)
                .pods
                .retain(|pod| pod.is_movable() && !gone.contains(&(&pod.namespace, &pod.name)));
        }
        Cow::Owned(after)
    }
}

/// A NodePool with every instance type that its EC2NodeClass could launch, before its requirements
/// narrow them down.
#[derive(Debug, Clone, Default)]
pub struct PoolSupply {
    pub pool: Arc<NodePool>,
    pub types: Arc<Vec<InstanceType>>,
    /// Why the pool cannot launch at all just now, such as a node class that is not ready.
    pub blocked: Option<String>,
}

/// Capacity that is paid for already: a Node, or a NodeClaim that will become one.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct StateNode {
    /// The name is unique in the snapshot, and is the node's topology domain for rules on the
    /// hostname.
    pub name: String,
    /// The pool whose limits it counts towards.
    pub pool: Option<String>,
    pub state: NodePhase,
    /// Their keys are [`crate::keys::canonical`].
    pub labels: Labels,
    /// The taints that pods must tolerate. While the node is booting, startup and transient taints
    /// are left out.
    pub taints: Vec<Taint>,
    pub capacity: Resources,
    pub allocatable: Resources,
    pub volume_limits: BTreeMap<String, u32>,
    /// The unfinished pods that are bound or nominated to it. A terminating pod holds its room, but
    /// counts for no topology spread.
    pub pods: Vec<Arc<Pod>>,
    /// The price in USD an hour, if it is known.
    pub price: Option<f64>,
}

impl StateNode {
    /// Whether the node is leaving and lists no pod, so that no scheduling rule counts it.
    pub fn is_vacated(&self) -> bool {
        self.state == NodePhase::Leaving && self.pods.is_empty()
    }
}

/// What a [`StateNode`] is good for in a plan.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum NodePhase {
    /// The node takes pods.
    #[default]
    Ready,
    /// The node takes pods, and keeps room for each DaemonSet that will run there but is not in
    /// [`StateNode::pods`] yet.
    Booting,
    /// The node is cordoned or not Ready. It takes no pods, but its own pods count for spread and
    /// affinity.
    Closed,
    /// The node is being removed. It takes no pods, and counts towards limits. It counts for spread
    /// and affinity while it has pods with nowhere to go: see [`Snapshot::after_moving`].
    Leaving,
}

impl NodePhase {
    pub fn takes_pods(self) -> bool {
        matches!(self, Self::Ready | Self::Booting)
    }
}
