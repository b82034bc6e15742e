//! Volumes, as far as they decide where a pod can run.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{
    Kind, Labels, NodePhase, Object, ObjectKey, Operator, Phase, Pod, Selector, StateNode, keys,
};

/// The provisioner of a StorageClass whose volumes something else creates ahead of their claims.
pub const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";

/// AWS's CSI drivers for network file systems, whose volumes any number of nodes can mount.
const FILE_DRIVERS: [&str; 5] = [
    "efs.csi.aws.com",
    "filecache.csi.aws.com",
    "fsx.csi.aws.com",
    "fsx.openzfs.csi.aws.com",
    "s3.csi.aws.com",
];

/// The cluster's PersistentVolumeClaims, PersistentVolumes, StorageClasses, CSIDrivers and
/// CSIStorageCapacities.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Storage {
    /// The keys are `namespace/name`.
    pub claims: BTreeMap<String, VolumeClaim>,
    pub volumes: BTreeMap<String, Volume>,
    pub classes: BTreeMap<String, StorageClass>,
    pub drivers: BTreeMap<String, CsiDriver>,
    /// The keys are `namespace/name`.
    pub capacities: BTreeMap<String, StorageCapacity>,
}

/// A PersistentVolumeClaim.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct VolumeClaim {
    pub volume_name: Option<String>,
    pub class_name: Option<String>,
    pub request: Arc<VolumeRequest>,
    /// The node for which kube-scheduler has asked that its volume be provisioned.
    pub selected_node: Option<String>,
    /// The pod that it is deleted with, as the claim of an ephemeral volume is.
    pub owner_pod: Option<String>,
    /// It names a volume, but the volume controller has not bound the two.
    pub unconfirmed: bool,
    pub lost: bool,
    pub deleting: bool,
    /// Whether only kube-scheduler may bind its pods, as it must those of a `ReadWriteOncePod` claim.
    pub needs_scheduler: bool,
}

/// What a claim asks of its volume.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct VolumeRequest {
    pub traits: VolumeTraits,
    /// The selector of the volume's labels.
    pub selector: Selector,
}

/// The properties that a claim asks for and a volume has.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct VolumeTraits {
    pub bytes: i64,
    pub access_modes: Vec<AccessMode>,
    /// Whether its `volumeMode` is `Block`.
    pub block: bool,
    pub attributes_class: Option<String>,
}

/// One of the `accessModes` of a claim or a volume.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Deserialize)]
pub enum AccessMode {
    ReadWriteOncePod,
    ReadWriteOnce,
    ReadOnlyMany,
    ReadWriteMany,
}

impl VolumeTraits {
    fn allows_many_nodes(&self) -> bool {
        let many = [AccessMode::ReadOnlyMany, AccessMode::ReadWriteMany];
        self.access_modes.is_empty() || self.access_modes.iter().any(|mode| many.contains(mode))
    }
}

/// A PersistentVolume.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Volume {
    /// The CSI driver. An in-tree volume that has migrated to a driver has it too.
    pub driver: Option<String>,
    /// The terms of its node affinity, each with its zone and region labels. One of them must hold.
    /// With none, any node will do.
    pub node_terms: Vec<Selector>,
    pub details: Arc<VolumeDetails>,
    /// The `namespace/name` of the claim that it is bound to or reserved for.
    pub claim: Option<String>,
    /// Whether it has been released or has failed, so that no new claim can get it.
    pub spent: bool,
    pub deleting: bool,
    /// Whether only kube-scheduler may bind its pods, as it must those of a local volume.
    pub needs_scheduler: bool,
}

/// What a claim can choose a volume by.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct VolumeDetails {
    pub class_name: String,
    pub labels: Labels,
    pub traits: VolumeTraits,
}

impl Volume {
    /// Whether it is all that a claim asks for, apart from its class.
    pub fn satisfies(&self, request: &VolumeRequest) -> bool {
        let (has, wanted) = (&self.details.traits, &request.traits);
        has.bytes >= wanted.bytes
            && has.block == wanted.block
            && has.attributes_class == wanted.attributes_class
            && (wanted.access_modes.iter()).all(|mode| has.access_modes.contains(mode))
            && request.selector.matches(&self.details.labels)
    }

    /// Returns the hostname of the only node that reaches it, if it is such a local volume.
    pub fn hostname(&self) -> Option<&str> {
        let [term] = &self.node_terms[..] else {
            return None;
        };
        term.0.iter().find_map(|rule| match &rule.values[..] {
            [only] if rule.key == keys::HOSTNAME && rule.operator == Operator::In => Some(&**only),
            _ => None,
        })
    }
}

/// A StorageClass, which decides where an unbound claim's volume can be created.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StorageClass {
    /// The volume that the class would create, from its provisioner and `allowedTopologies`.
    pub volume: Volume,
    pub waits_for_consumer: bool,
}

/// A CSIDriver.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CsiDriver {
    /// Whether its volumes are attached to a node before they are mounted.
    pub attaches: bool,
    /// Whether a volume is provisioned only where a [`StorageCapacity`] has room for it.
    pub reports_capacity: bool,
}

/// A CSIStorageCapacity: the largest volume that a class can provision for some nodes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StorageCapacity {
    pub class_name: String,
    pub nodes: Selector,
    pub largest_volume: i64,
}

/// A disk that a pod names in its spec, without a claim.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct InlineDisk {
    /// The kind of disk and its name. Two pods on one node conflict if they have the same.
    pub id: String,
    /// Pods that only read the disk do not conflict. This never holds for EBS.
    pub read_only: bool,
    /// The CSI driver whose attachment limit it counts towards.
    pub driver: Option<&'static str>,
}

impl StateNode {
    /// Whether local volumes or storage capacity may still appear for the node, because it is
    /// booting or a DaemonSet's pod has yet to start on it.
    pub fn may_gain_storage(&self) -> bool {
        let is_starting = |pod: &Arc<Pod>| pod.is_daemon() && pod.phase == Phase::Pending;
        self.state == NodePhase::Booting || self.pods.iter().any(is_starting)
    }
}

/// What a PersistentVolumeClaim demands of a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mount<'a> {
    pub claim: &'a VolumeClaim,
    /// Its volume or, while it has none, the one that its class would create.
    pub volume: &'a Volume,
    pub bound: bool,
    pub sharing: Sharing,
    /// Whether only kube-scheduler may bind the pod. It alone can have a volume provisioned.
    pub needs_scheduler: bool,
}

impl Mount<'_> {
    /// Whether the claim has to get one of its class's free volumes, since none is created for it.
    pub fn needs_free_volume(&self) -> bool {
        !self.bound && self.volume.driver.as_deref() == Some(NO_PROVISIONER)
    }
}

/// How far apart the pods that use one claim may be.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Sharing {
    OnePod,
    /// kube-scheduler would put pods on several nodes, but those of only one node could start.
    OneNode,
    /// The volume will be created in the zone of the first pod.
    OneZone,
    Anywhere,
}

/// Why a pod with this PersistentVolumeClaim can run on no node. Each message continues "its claim
/// NAME".
#[derive(Debug, Clone, PartialEq, Eq, Hash, thiserror::Error)]
pub enum ClaimProblem {
    #[error("does not exist")]
    Missing,
    #[error("is being deleted")]
    Deleting,
    #[error("has lost its volume")]
    Lost,
    #[error("is bound to volume {0}, which does not exist")]
    VolumeMissing(String),
    #[error("is bound to volume {0}, which is being deleted")]
    VolumeDeleting(String),
    #[error("names volume {0}, but is not bound to it yet")]
    Unconfirmed(String),
    #[error("is unbound and has no storage class")]
    NoClass,
    #[error("needs storage class {0}, which does not exist")]
    ClassMissing(String),
    #[error("is still unbound, and its storage class {0} binds without waiting for a node")]
    BindsImmediately(String),
}

impl Storage {
    pub fn holds(kind: Kind) -> bool {
        use Kind::*;
        matches!(
            kind,
            VolumeClaim | Volume | StorageClass | CsiDriver | StorageCapacity
        )
    }

    /// Stores an object of a kind that it [holds](Self::holds), and ignores any other.
    pub fn insert(&mut self, object: &Object) {
        let key = object.key().id();
        match object {
            Object::VolumeClaim { claim, .. } => drop(self.claims.insert(key, claim.clone())),
            Object::Volume { volume, .. } => drop(self.volumes.insert(key, volume.clone())),
            Object::StorageClass { class, .. } => drop(self.classes.insert(key, class.clone())),
            Object::CsiDriver { driver, .. } => drop(self.drivers.insert(key, *driver)),
            Object::StorageCapacity { capacity, .. } => {
                self.capacities.insert(key, capacity.clone());
            }
            _ => {}
        }
    }

    pub fn remove(&mut self, key: &ObjectKey) {
        let id = key.id();
        match key.kind {
            Kind::VolumeClaim => drop(self.claims.remove(&id)),
            Kind::Volume => drop(self.volumes.remove(&id)),
            Kind::StorageClass => drop(self.classes.remove(&id)),
            Kind::CsiDriver => drop(self.drivers.remove(&id)),
            Kind::StorageCapacity => drop(self.capacities.remove(&id)),
            _ => {}
        }
    }

    fn claim(&self, namespace: &str, name: &str) -> Option<&VolumeClaim> {
        self.claims.get(&format!("{namespace}/{name}"))
    }

    /// Returns what a claim demands of the node of a pod that uses it now.
    pub fn mount(&self, namespace: &str, claim_name: &str) -> Result<Mount<'_>, ClaimProblem> {
        let claim = self
            .claim(namespace, claim_name)
            .ok_or(ClaimProblem::Missing)?;
        if claim.deleting {
            return Err(ClaimProblem::Deleting);
        }
        if claim.lost {
            return Err(ClaimProblem::Lost);
        }
        let Some(name) = &claim.volume_name else {
            return self.unbound_mount(claim);
        };
        let volume = self
            .volumes
            .get(name)
            .ok_or_else(|| ClaimProblem::VolumeMissing(name.clone()))?;
        if claim.unconfirmed {
            return Err(ClaimProblem::Unconfirmed(name.clone()));
        }
        if volume.deleting {
            return Err(ClaimProblem::VolumeDeleting(name.clone()));
        }
        Ok(Mount {
            claim,
            volume,
            bound: true,
            sharing: self.sharing(claim, volume, true),
            needs_scheduler: claim.needs_scheduler || volume.needs_scheduler,
        })
    }

    /// Returns what a claim demands of the next node of this pod or of its replacement. The
    /// replacement of a pod with an ephemeral volume gets a new volume.
    pub fn next_mount(&self, pod: &Pod, claim_name: &str) -> Result<Mount<'_>, ClaimProblem> {
        let is_renewed = |claim: &&VolumeClaim| claim.owner_pod.as_ref() == Some(&pod.name);
        let renewed = (pod.node_name.as_ref())
            .and_then(|_| self.claim(&pod.namespace, claim_name))
            .filter(is_renewed);
        renewed
            .and_then(|claim| self.unbound_mount(claim).ok())
            .map_or_else(|| self.mount(&pod.namespace, claim_name), Ok)
    }

    fn unbound_mount<'a>(&'a self, claim: &'a VolumeClaim) -> Result<Mount<'a>, ClaimProblem> {
        let name = claim.class_name.as_ref().ok_or(ClaimProblem::NoClass)?;
        let class = self
            .classes
            .get(name)
            .ok_or_else(|| ClaimProblem::ClassMissing(name.clone()))?;
        if !class.waits_for_consumer {
            return Err(ClaimProblem::BindsImmediately(name.clone()));
        }
        Ok(Mount {
            claim,
            volume: &class.volume,
            bound: false,
            sharing: self.sharing(claim, &class.volume, false),
            needs_scheduler: true,
        })
    }

    fn sharing(&self, claim: &VolumeClaim, volume: &Volume, bound: bool) -> Sharing {
        let wanted = &claim.request.traits;
        if wanted.access_modes.contains(&AccessMode::ReadWriteOncePod) {
            return Sharing::OnePod;
        }
        let Some(driver) = (volume.driver.as_deref()).filter(|it| !FILE_DRIVERS.contains(it))
        else {
            return Sharing::Anywhere;
        };
        // Kubernetes takes a driver without a CSIDriver object for one that attaches.
        let attaches = self.drivers.get(driver).is_none_or(|it| it.attaches);
        if bound {
            // It is the attach controller that keeps a volume to one node, by the volume's modes.
            if attaches && !volume.details.traits.allows_many_nodes() {
                return Sharing::OneNode;
            }
        } else if !wanted.allows_many_nodes() || driver == NO_PROVISIONER {
            // Until the claim has its volume, that may turn out to be a local one.
            return Sharing::OneNode;
        } else if attaches && !wanted.access_modes.is_empty() {
            return Sharing::OneZone;
        }
        Sharing::Anywhere
    }

    /// Returns the CSI driver whose attachment limit a claim counts towards while a pod uses it. A
    /// claim or volume that is being deleted stays attached until then.
    pub fn driver_of(&self, namespace: &str, claim_name: &str) -> Option<&str> {
        let claim = self.claim(namespace, claim_name)?;
        let bound = (claim.volume_name.as_ref()).and_then(|name| self.volumes.get(name));
        let volume = bound.or_else(|| Some(&self.classes.get(claim.class_name.as_ref()?)?.volume));
        volume?.driver.as_deref()
    }

    /// Whether a [`StorageCapacity`] must have room before this claim's volume is provisioned.
    pub fn needs_capacity(&self, mount: &Mount) -> bool {
        let driver = (mount.volume.driver.as_ref()).and_then(|name| self.drivers.get(name));
        !mount.bound && driver.is_some_and(|driver| driver.reports_capacity)
    }
}
