//! Pods, cut down to what decisions need.

use std::net::IpAddr;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use crate::{InlineDisk, Labels, PodResourceClaim, Resources, Selector, Taint, Toleration};

/// A pod. It holds only what differs between the replicas of a workload, which share one
/// [`PodSpec`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    /// This is empty for a pod that was made from a manifest.
    pub uid: String,
    pub spec: Arc<PodSpec>,
    pub owner: Option<Arc<Owner>>,
    /// The names of the PersistentVolumeClaims that it mounts, including those of ephemeral
    /// volumes.
    pub volume_claims: Vec<String>,
    pub inline_disks: Vec<InlineDisk>,
    pub resource_claims: Vec<PodResourceClaim>,
    pub node_name: Option<String>,
    pub phase: Phase,
    pub ready: bool,
    /// Whether a field could not be read, and was left out.
    pub partly_read: bool,
    /// Whether kube-scheduler has tried it and found no node.
    pub unschedulable: bool,
    /// Its `nominatedNodeName`, which is the node where kube-scheduler is preempting other pods for it.
    pub nominated_node: Option<String>,
    /// Whether its `preemptionPolicy` is `Never`.
    pub never_preempts: bool,
    /// Whether only its scheduler may bind it, because it sets a field that Joiner does not judge as
    /// kube-scheduler does, or could be read only in part.
    pub needs_scheduler: bool,
    pub created: Timestamp,
    pub started: Option<Timestamp>,
    /// Its `deletionTimestamp`, which is when its grace period ends.
    pub deleted: Option<Timestamp>,
}

impl Pod {
    /// Returns `namespace/name`.
    pub fn id(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// Whether the pod has run to its end, and so holds no resources.
    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Succeeded | Phase::Failed)
    }

    pub fn is_daemon(&self) -> bool {
        self.owner
            .as_ref()
            .is_some_and(|owner| owner.kind == "DaemonSet")
    }

    /// Whether the kubelet runs the pod from a file, so that the API holds only its mirror.
    pub fn is_static(&self) -> bool {
        self.owner
            .as_ref()
            .is_some_and(|owner| owner.kind == "Node")
    }

    /// Whether the pod would need another node if its own went away.
    pub fn is_movable(&self) -> bool {
        !self.is_daemon() && !self.is_static() && !self.is_finished() && self.deleted.is_none()
    }
}

/// A pod's controller, in the pod's namespace.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Owner {
    pub kind: String,
    pub name: String,
}

/// A pod's `status.phase`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
}

/// A pod's labels and scheduling rules, as admission leaves them. Node label keys are
/// [`crate::keys::canonical`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct PodSpec {
    pub labels: Labels,
    /// Everything that kube-scheduler reserves, including sidecars, overhead and the pod's own
    /// slot.
    pub requests: Resources,
    /// The `nodeSelector`, together with the operating system that `spec.os` names.
    pub node_selector: Selector,
    /// The terms of required node affinity, of which one must hold if there are any. A
    /// `matchFields` becomes a requirement on [`crate::keys::NODE_NAME`].
    pub node_terms: Vec<Selector>,
    pub preferred_node_terms: Vec<Weighted<Selector>>,
    pub tolerations: Vec<Toleration>,
    pub spread: Vec<Spread>,
    pub affinity: Vec<AffinityTerm>,
    pub anti_affinity: Vec<AffinityTerm>,
    pub preferred_affinity: Vec<Weighted<AffinityTerm>>,
    pub preferred_anti_affinity: Vec<Weighted<AffinityTerm>>,
    pub host_ports: Vec<HostPort>,
    pub priority: i32,
    /// Whether its priority class is `system-cluster-critical` or `system-node-critical`.
    pub critical: bool,
    /// Whether it names a scheduler other than the default one.
    pub other_scheduler: bool,
    pub gated: bool,
    /// Whether it asks for devices through dynamic resource allocation.
    pub resource_claims: bool,
    pub do_not_disrupt: DoNotDisrupt,
    pub termination_grace: SignedDuration,
    /// The value of `controller.kubernetes.io/pod-deletion-cost`.
    pub deletion_cost: i32,
}

impl PodSpec {
    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerations
            .iter()
            .any(|toleration| toleration.covers(taint))
    }
}

/// What a pod's `karpenter.sh/do-not-disrupt` says.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum DoNotDisrupt {
    #[default]
    None,
    Always,
    /// The pod is protected for this long after it has started.
    For(SignedDuration),
}

/// A preferred scheduling term with its weight.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Weighted<T> {
    pub weight: i32,
    pub term: T,
}

/// A topology spread constraint. It counts pods of the pod's own namespace.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Spread {
    pub topology_key: String,
    /// The label selector, with `matchLabelKeys` merged in.
    pub selector: Selector,
    pub max_skew: u32,
    pub min_domains: u32,
    /// This is true for `DoNotSchedule` and false for `ScheduleAnyway`.
    pub required: bool,
    pub honor_node_affinity: bool,
    pub honor_taints: bool,
}

impl Default for Spread {
    fn default() -> Self {
        Self {
            topology_key: String::new(),
            selector: Selector::nothing(),
            max_skew: 1,
            min_domains: 1,
            required: true,
            honor_node_affinity: true,
            honor_taints: false,
        }
    }
}

/// A term of pod affinity or anti-affinity.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct AffinityTerm {
    pub topology_key: String,
    /// The label selector, with `matchLabelKeys` and `mismatchLabelKeys` merged in.
    pub selector: Selector,
    /// A term that has neither these nor a namespace selector applies to the pod's own namespace.
    pub namespaces: Vec<String>,
    pub namespace_selector: Option<Selector>,
}

/// A port that a pod takes on its node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct HostPort {
    /// The protocol is `TCP`, `UDP` or `SCTP`.
    pub protocol: String,
    pub port: u16,
    /// `None` stands for every address.
    pub address: Option<IpAddr>,
}

impl HostPort {
    pub fn clashes_with(&self, other: &Self) -> bool {
        self.port == other.port
            && self.protocol == other.protocol
            && (self.address.is_none() || other.address.is_none() || self.address == other.address)
    }
}

/// A DaemonSet, whose pods take room on each new node that they can run on.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct DaemonSet {
    pub namespace: String,
    pub name: String,
    /// The pod template, with the tolerations that the DaemonSet controller adds but without its
    /// pinning to one node.
    pub spec: Arc<PodSpec>,
}
