//! Everything that a plan is made from.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{
    DaemonSet, InstanceType, Labels, NodePool, Pod, Resources, Settings, Storage, Taint,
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
    pub state_nodes: Vec<Arc<StateNode>>,
    /// The pods to find room for. None of them is also in a [`StateNode`].
    pub pending: Vec<Arc<Pod>>,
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
    /// The node is being removed. It takes no pods, and counts only towards limits.
    Leaving,
}

impl NodePhase {
    pub fn takes_pods(self) -> bool {
        matches!(self, Self::Ready | Self::Booting)
    }
}
