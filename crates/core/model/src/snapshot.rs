//! Everything that a plan is made from.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{
    DaemonSet, InstanceType, Labels, NodePool, Pod, Resources, Settings, Storage, Taint, UnavailableOfferings,
};

/// Cheap to clone, so that a job can take one off the loop.
#[derive(Debug, Clone, Default)]
pub struct Snapshot {
    pub settings: Arc<Settings>,
    /// Static pools may be listed; nothing is planned on them.
    pub pools: Vec<PoolSupply>,
    pub unavailable_offerings: UnavailableOfferings,
    pub daemon_sets: Vec<DaemonSet>,
    /// Labels by namespace. One that is not listed has only `kubernetes.io/metadata.name`.
    pub namespaces: Arc<BTreeMap<String, Labels>>,
    pub storage: Arc<Storage>,
    pub state_nodes: Vec<Arc<StateNode>>,
    /// The pods to find room for. None of them is also among a host's pods.
    pub pending: Vec<Arc<Pod>>,
}

/// A pool with all that its node class could launch, before the pool's requirements narrow that down.
#[derive(Debug, Clone, Default)]
pub struct PoolSupply {
    pub pool: Arc<NodePool>,
    pub types: Arc<Vec<InstanceType>>,
    /// Why the pool cannot launch at all just now, such as a node class that is not ready.
    pub blocked: Option<String>,
}

/// A machine that is paid for already: a Node, or a NodeClaim that will become one.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct StateNode {
    /// Unique in the snapshot, and the host's domain for rules on the hostname.
    pub name: String,
    /// The pool whose limits it counts towards.
    pub pool: Option<String>,
    pub state: NodePhase,
    /// With [`crate::keys::canonical`] keys.
    pub labels: Labels,
    /// Those that pods must tolerate. While booting, startup and transient taints are left out.
    pub taints: Vec<Taint>,
    pub capacity: Resources,
    pub allocatable: Resources,
    pub volume_limits: BTreeMap<String, u32>,
    /// Bound and not finished, or promised to it. Those that are terminating hold room, but count for no spread.
    pub pods: Vec<Arc<Pod>>,
    /// USD an hour, where known.
    pub price: Option<f64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum NodePhase {
    /// Takes pods.
    #[default]
    Ready,
    /// Takes pods, and keeps room for each DaemonSet that will run there and has no pod among [`StateNode::pods`] yet.
    Booting,
    /// Cordoned or not ready: takes no pods, but its own count for spread and affinity.
    Closed,
    /// Being removed: takes no pods, and counts for nothing but limits.
    Leaving,
}

impl NodePhase {
    pub fn takes_pods(self) -> bool {
        matches!(self, Self::Ready | Self::Booting)
    }
}
