//! Every kind of record that is watched or read from a file, and the keys that name them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::{
    CapacityBuffer, CsiDriver, DaemonSet, Labels, Node, NodeClaim, NodeClass, NodeOverlay,
    NodePool, Pod, PodDisruptionBudget, PodSpec, ResourceClaim, ResourceSlice, Settings,
    StorageCapacity, StorageClass, Volume, VolumeAttachment, VolumeClaim, Workload,
};

/// One Kubernetes object of any kind that Joiner reads. It is cheap to clone.
#[derive(Debug, Clone, PartialEq)]
pub enum Object {
    Pod(Arc<Pod>),
    Node(Arc<Node>),
    NodeClaim(Arc<NodeClaim>),
    NodePool(Arc<NodePool>),
    NodeClass(Arc<NodeClass>),
    NodeOverlay(Arc<NodeOverlay>),
    DaemonSet(DaemonSet),
    Workload(Arc<Workload>),
    PodDisruptionBudget(Arc<PodDisruptionBudget>),
    CapacityBuffer(Arc<CapacityBuffer>),
    PodTemplate {
        namespace: String,
        name: String,
        spec: Arc<PodSpec>,
    },
    Namespace {
        name: String,
        labels: Labels,
    },
    VolumeClaim {
        namespace: String,
        name: String,
        claim: VolumeClaim,
    },
    Volume {
        name: String,
        volume: Volume,
    },
    StorageClass {
        name: String,
        class: StorageClass,
    },
    CsiDriver {
        name: String,
        driver: CsiDriver,
    },
    StorageCapacity {
        namespace: String,
        name: String,
        capacity: StorageCapacity,
    },
    ResourceClaim {
        namespace: String,
        name: String,
        claim: ResourceClaim,
    },
    ResourceClaimTemplate {
        namespace: String,
        name: String,
        claim: ResourceClaim,
    },
    ResourceSlice {
        name: String,
        slice: ResourceSlice,
    },
    DeviceClass {
        name: String,
    },
    /// How many volumes each CSI driver can attach to the node of this name.
    CsiNode {
        name: String,
        limits: BTreeMap<String, u32>,
    },
    VolumeAttachment(VolumeAttachment),
    /// The flags, overridden by Joiner's ConfigMap. There is only one such object, so its key has
    /// no name.
    Settings(Arc<Settings>),
}

/// The kinds of [`Object`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    Pod,
    Node,
    NodeClaim,
    NodePool,
    NodeClass,
    NodeOverlay,
    DaemonSet,
    Deployment,
    ReplicaSet,
    StatefulSet,
    Job,
    PodDisruptionBudget,
    CapacityBuffer,
    PodTemplate,
    Namespace,
    VolumeClaim,
    Volume,
    StorageClass,
    CsiDriver,
    StorageCapacity,
    ResourceClaim,
    ResourceClaimTemplate,
    ResourceSlice,
    DeviceClass,
    CsiNode,
    VolumeAttachment,
    Settings,
}

impl Kind {
    /// Returns the name that Kubernetes has for the kind.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pod => "Pod",
            Self::Node => "Node",
            Self::NodeClaim => "NodeClaim",
            Self::NodePool => "NodePool",
            Self::NodeClass => "EC2NodeClass",
            Self::NodeOverlay => "NodeOverlay",
            Self::DaemonSet => "DaemonSet",
            Self::Deployment => "Deployment",
            Self::ReplicaSet => "ReplicaSet",
            Self::StatefulSet => "StatefulSet",
            Self::Job => "Job",
            Self::PodDisruptionBudget => "PodDisruptionBudget",
            Self::CapacityBuffer => "CapacityBuffer",
            Self::PodTemplate => "PodTemplate",
            Self::Namespace => "Namespace",
            Self::VolumeClaim => "PersistentVolumeClaim",
            Self::Volume => "PersistentVolume",
            Self::StorageClass => "StorageClass",
            Self::CsiDriver => "CSIDriver",
            Self::StorageCapacity => "CSIStorageCapacity",
            Self::ResourceClaim => "ResourceClaim",
            Self::ResourceClaimTemplate => "ResourceClaimTemplate",
            Self::ResourceSlice => "ResourceSlice",
            Self::DeviceClass => "DeviceClass",
            Self::CsiNode => "CSINode",
            Self::VolumeAttachment => "VolumeAttachment",
            Self::Settings => "ConfigMap",
        }
    }

    /// Returns the kind with this name, if it is the kind of a [`Workload`].
    pub fn of_workload(kind: &str) -> Option<Self> {
        [
            Self::Deployment,
            Self::ReplicaSet,
            Self::StatefulSet,
            Self::Job,
        ]
        .into_iter()
        .find(|k| k.as_str() == kind)
    }
}

/// What identifies an [`Object`] in the cluster.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectKey {
    pub kind: Kind,
    /// This is empty for a cluster-scoped kind.
    pub namespace: String,
    pub name: String,
}

impl ObjectKey {
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        Self {
            kind,
            namespace: namespace.to_owned(),
            name: name.to_owned(),
        }
    }

    /// Returns the key of a cluster-scoped object.
    pub fn global(kind: Kind, name: &str) -> Self {
        Self::new(kind, "", name)
    }

    pub fn node(name: &str) -> Self {
        Self::global(Kind::Node, name)
    }

    pub fn claim(name: &str) -> Self {
        Self::global(Kind::NodeClaim, name)
    }

    pub fn pool(name: &str) -> Self {
        Self::global(Kind::NodePool, name)
    }

    pub fn pod(pod: &Pod) -> Self {
        Self::new(Kind::Pod, &pod.namespace, &pod.name)
    }

    pub fn settings() -> Self {
        Self::global(Kind::Settings, "")
    }

    /// Returns `namespace/name`, or only the name for a cluster-scoped kind.
    pub fn id(&self) -> String {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        format!("{}{slash}{}", self.namespace, self.name)
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.as_str(), self.id())
    }
}

impl Object {
    pub fn key(&self) -> ObjectKey {
        let new = ObjectKey::new;
        let global = ObjectKey::global;
        match self {
            Self::Pod(pod) => ObjectKey::pod(pod),
            Self::Node(node) => global(Kind::Node, &node.name),
            Self::NodeClaim(claim) => global(Kind::NodeClaim, &claim.name),
            Self::NodePool(pool) => global(Kind::NodePool, &pool.name),
            Self::NodeClass(class) => global(Kind::NodeClass, &class.name),
            Self::NodeOverlay(overlay) => global(Kind::NodeOverlay, &overlay.name),
            Self::DaemonSet(set) => new(Kind::DaemonSet, &set.namespace, &set.name),
            Self::Workload(workload) => new(
                Kind::of_workload(&workload.kind).unwrap_or(Kind::ReplicaSet),
                &workload.namespace,
                &workload.name,
            ),
            Self::PodDisruptionBudget(budget) => {
                new(Kind::PodDisruptionBudget, &budget.namespace, &budget.name)
            }
            Self::CapacityBuffer(buffer) => {
                new(Kind::CapacityBuffer, &buffer.namespace, &buffer.name)
            }
            Self::PodTemplate {
                namespace, name, ..
            } => new(Kind::PodTemplate, namespace, name),
            Self::Namespace { name, .. } => global(Kind::Namespace, name),
            Self::VolumeClaim {
                namespace, name, ..
            } => new(Kind::VolumeClaim, namespace, name),
            Self::Volume { name, .. } => global(Kind::Volume, name),
            Self::StorageClass { name, .. } => global(Kind::StorageClass, name),
            Self::CsiDriver { name, .. } => global(Kind::CsiDriver, name),
            Self::StorageCapacity {
                namespace, name, ..
            } => new(Kind::StorageCapacity, namespace, name),
            Self::ResourceClaim {
                namespace, name, ..
            } => new(Kind::ResourceClaim, namespace, name),
            Self::ResourceClaimTemplate {
                namespace, name, ..
            } => new(Kind::ResourceClaimTemplate, namespace, name),
            Self::ResourceSlice { name, .. } => global(Kind::ResourceSlice, name),
            Self::DeviceClass { name } => global(Kind::DeviceClass, name),
            Self::CsiNode { name, .. } => global(Kind::CsiNode, name),
            Self::VolumeAttachment(attachment) => global(Kind::VolumeAttachment, &attachment.name),
            Self::Settings(_) => ObjectKey::settings(),
        }
    }
}
