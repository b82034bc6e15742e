//! Lists the kinds that Joiner reads, and where the API server has them.

use joiner_model::{Kind, ObjectKey};

/// A kind of object, and its place in the API.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Resource {
    /// The API group, which is empty for the core group.
    pub group: &'static str,
    pub version: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
    pub namespaced: bool,
    /// The kind of record that an object becomes, or `None` if it only shapes other objects.
    pub record: Option<Kind>,
}

pub(crate) const KARPENTER: &str = "karpenter.sh";
pub(crate) const KARPENTER_AWS: &str = "karpenter.k8s.aws";
pub(crate) const AUTO_MODE: &str = "eks.amazonaws.com";
const STORAGE: &str = "storage.k8s.io";
pub(crate) const DEVICES: &str = "resource.k8s.io";

/// The kinds that the controller watches. Of ConfigMaps, only [`joiner_model::CONFIG_MAP`] is read.
pub const RESOURCES: &[Resource] = &[
    global("", "v1", "Namespace", "namespaces", Some(Kind::Namespace)),
    namespaced("", "v1", "ConfigMap", "configmaps", Some(Kind::Settings)),
    namespaced("", "v1", "LimitRange", "limitranges", None),
    global(
        "scheduling.k8s.io",
        "v1",
        "PriorityClass",
        "priorityclasses",
        None,
    ),
    global("node.k8s.io", "v1", "RuntimeClass", "runtimeclasses", None),
    global(
        KARPENTER_AWS,
        "v1",
        "EC2NodeClass",
        "ec2nodeclasses",
        Some(Kind::NodeClass),
    ),
    global(
        KARPENTER,
        "v1",
        "NodePool",
        "nodepools",
        Some(Kind::NodePool),
    ),
    global(
        KARPENTER,
        "v1alpha1",
        "NodeOverlay",
        "nodeoverlays",
        Some(Kind::NodeOverlay),
    ),
    global(
        KARPENTER,
        "v1",
        "NodeClaim",
        "nodeclaims",
        Some(Kind::NodeClaim),
    ),
    namespaced(
        "autoscaling.x-k8s.io",
        "v1beta1",
        "CapacityBuffer",
        "capacitybuffers",
        Some(Kind::CapacityBuffer),
    ),
    global("", "v1", "Node", "nodes", Some(Kind::Node)),
    global(
        DEVICES,
        "v1",
        "DeviceClass",
        "deviceclasses",
        Some(Kind::DeviceClass),
    ),
    global(
        DEVICES,
        "v1",
        "ResourceSlice",
        "resourceslices",
        Some(Kind::ResourceSlice),
    ),
    namespaced(
        DEVICES,
        "v1",
        "ResourceClaimTemplate",
        "resourceclaimtemplates",
        Some(Kind::ResourceClaimTemplate),
    ),
    namespaced(
        DEVICES,
        "v1",
        "ResourceClaim",
        "resourceclaims",
        Some(Kind::ResourceClaim),
    ),
    global(
        STORAGE,
        "v1",
        "CSIDriver",
        "csidrivers",
        Some(Kind::CsiDriver),
    ),
    namespaced(
        STORAGE,
        "v1",
        "CSIStorageCapacity",
        "csistoragecapacities",
        Some(Kind::StorageCapacity),
    ),
    global(STORAGE, "v1", "CSINode", "csinodes", Some(Kind::CsiNode)),
    global(
        STORAGE,
        "v1",
        "StorageClass",
        "storageclasses",
        Some(Kind::StorageClass),
    ),
    global(
        STORAGE,
        "v1",
        "VolumeAttachment",
        "volumeattachments",
        Some(Kind::VolumeAttachment),
    ),
    global(
        "",
        "v1",
        "PersistentVolume",
        "persistentvolumes",
        Some(Kind::Volume),
    ),
    namespaced(
        "",
        "v1",
        "PersistentVolumeClaim",
        "persistentvolumeclaims",
        Some(Kind::VolumeClaim),
    ),
    namespaced(
        "policy",
        "v1",
        "PodDisruptionBudget",
        "poddisruptionbudgets",
        Some(Kind::PodDisruptionBudget),
    ),
    namespaced(
        "",
        "v1",
        "PodTemplate",
        "podtemplates",
        Some(Kind::PodTemplate),
    ),
    namespaced(
        "apps",
        "v1",
        "DaemonSet",
        "daemonsets",
        Some(Kind::DaemonSet),
    ),
    namespaced(
        "apps",
        "v1",
        "Deployment",
        "deployments",
        Some(Kind::Deployment),
    ),
    namespaced(
        "apps",
        "v1",
        "ReplicaSet",
        "replicasets",
        Some(Kind::ReplicaSet),
    ),
    namespaced(
        "apps",
        "v1",
        "StatefulSet",
        "statefulsets",
        Some(Kind::StatefulSet),
    ),
    namespaced("batch", "v1", "Job", "jobs", Some(Kind::Job)),
    namespaced("", "v1", "Pod", "pods", Some(Kind::Pod)),
];

/// The kinds that [`crate::Manifests`] reads besides [`RESOURCES`].
pub const PREVIEW_RESOURCES: &[Resource] = &[
    namespaced(
        "",
        "v1",
        "ReplicationController",
        "replicationcontrollers",
        None,
    ),
    namespaced("batch", "v1", "CronJob", "cronjobs", None),
    namespaced(
        "autoscaling",
        "v2",
        "HorizontalPodAutoscaler",
        "horizontalpodautoscalers",
        None,
    ),
    global(AUTO_MODE, "v1", "NodeClass", "nodeclasses", None),
];

type Name = &'static str;

const fn global(
    group: Name,
    version: Name,
    kind: Name,
    plural: Name,
    record: Option<Kind>,
) -> Resource {
    Resource {
        group,
        version,
        kind,
        plural,
        namespaced: false,
        record,
    }
}

const fn namespaced(
    group: Name,
    version: Name,
    kind: Name,
    plural: Name,
    record: Option<Kind>,
) -> Resource {
    Resource {
        namespaced: true,
        ..global(group, version, kind, plural, record)
    }
}

impl Resource {
    pub fn of(kind: Kind) -> &'static Self {
        RESOURCES
            .iter()
            .find(|resource| resource.record == Some(kind))
            .expect("every kind of record is watched")
    }

    pub fn all() -> impl Iterator<Item = &'static Self> {
        RESOURCES.iter().chain(PREVIEW_RESOURCES)
    }

    pub fn named(kind: &str) -> Option<&'static Self> {
        Self::all().find(|resource| resource.kind == kind)
    }

    pub fn api_version(&self) -> String {
        if self.group.is_empty() {
            self.version.to_owned()
        } else {
            format!("{}/{}", self.group, self.version)
        }
    }

    /// Returns the key of the record that an object of this kind becomes.
    pub fn key(&self, namespace: &str, name: &str) -> Option<ObjectKey> {
        self.record.map(|kind| match kind {
            Kind::Settings => ObjectKey::settings(),
            _ => ObjectKey::new(kind, if self.namespaced { namespace } else { "" }, name),
        })
    }
}
