//! Dynamic resource allocation, as far as it hands out whole NVIDIA GPUs and Neuron devices.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Kind, Object, ObjectKey, Pod, Selector, keys};

/// The cluster's ResourceClaims, ResourceClaimTemplates, ResourceSlices and DeviceClasses.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Devices {
    /// The keys are `namespace/name`.
    pub claims: BTreeMap<String, ResourceClaim>,
    /// The keys are `namespace/name`.
    pub templates: BTreeMap<String, ResourceClaim>,
    pub slices: BTreeMap<String, ResourceSlice>,
    /// The names of the DeviceClasses.
    pub classes: BTreeSet<String>,
}

/// A kind of device whose claims Joiner plans for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Accelerator {
    NvidiaGpu,
    Neuron,
}

impl Accelerator {
    pub const ALL: [Self; 2] = [Self::NvidiaGpu, Self::Neuron];
    /// The node labels that [`Self::installed`] reads.
    pub const LABELS: [&str; 3] = [
        keys::GPU_MANUFACTURER,
        keys::GPU_COUNT,
        keys::ACCELERATOR_COUNT,
    ];

    /// Returns the name of its driver, which is also that of the driver's class of whole devices.
    pub fn driver(self) -> &'static str {
        match self {
            Self::NvidiaGpu => "gpu.nvidia.com",
            Self::Neuron => "neuron.aws.com",
        }
    }

    pub fn of_driver(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|it| it.driver() == name)
    }

    /// Returns the extended resource under which a device plugin offers the same devices.
    pub fn resource(self) -> &'static str {
        match self {
            Self::NvidiaGpu => keys::NVIDIA_GPU,
            Self::Neuron => keys::NEURON,
        }
    }

    /// Returns how many of them a node or an instance type has, by its labels.
    pub fn installed<'a>(self, label: impl Fn(&str) -> Option<&'a str>) -> u32 {
        let count = match self {
            Self::NvidiaGpu if label(keys::GPU_MANUFACTURER) != Some("nvidia") => None,
            Self::NvidiaGpu => label(keys::GPU_COUNT),
            Self::Neuron => label(keys::ACCELERATOR_COUNT),
        };
        count.and_then(|count| count.parse().ok()).unwrap_or(0)
    }
}

/// One entry of a pod's `spec.resourceClaims`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct PodResourceClaim {
    /// The ResourceClaim that the pod names, or that has been made for it from the template.
    pub claim: Option<String>,
    pub template: Option<String>,
}

impl PodResourceClaim {
    /// Returns the name that the pod's spec gives.
    pub fn name(&self) -> &str {
        (self.template.as_deref().or(self.claim.as_deref())).unwrap_or_default()
    }

    /// Returns the name of the ResourceClaim if other pods can name it too.
    pub fn shareable(&self) -> Option<&str> {
        self.claim.as_deref().filter(|_| self.template.is_none())
    }
}

/// A ResourceClaim, or the one that a ResourceClaimTemplate makes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ResourceClaim {
    /// `Err` says why it cannot be planned for.
    pub request: Result<DeviceRequest, DeviceProblem>,
    /// How many devices it holds, once kube-scheduler has allocated it.
    pub allocated: Option<BTreeMap<Accelerator, u32>>,
}

/// The devices that a claim asks for, all on one node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct DeviceRequest {
    pub counts: Vec<(Accelerator, DeviceCount)>,
    /// What its device selectors say about the node.
    pub node_selector: Selector,
}

/// A request's `allocationMode` and `count`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum DeviceCount {
    Exactly(u32),
    /// Every device of the node, which must have one at least and none in use.
    All,
}

/// A ResourceSlice of one of the drivers that Joiner knows.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ResourceSlice {
    pub accelerator: Accelerator,
    pub node_name: String,
    /// The whole devices without a taint.
    pub devices: u32,
}

/// Why no node is planned for a pod with this resource claim. Each message continues "its resource
/// claim NAME".
#[derive(Debug, Clone, PartialEq, Eq, Hash, thiserror::Error)]
pub enum DeviceProblem {
    #[error("does not exist")]
    Missing,
    #[error("is being deleted")]
    Deleting,
    #[error("needs DeviceClass {0}, which does not exist")]
    ClassMissing(&'static str),
    #[error(
        "{0}, and Joiner plans only for whole devices of the classes gpu.nvidia.com and \
         neuron.aws.com"
    )]
    NotPlanned(String),
}

impl Devices {
    pub fn holds(kind: Kind) -> bool {
        use Kind::*;
        matches!(
            kind,
            ResourceClaim | ResourceClaimTemplate | ResourceSlice | DeviceClass
        )
    }

    /// Stores an object of a kind that it [holds](Self::holds), and ignores any other.
    pub fn insert(&mut self, object: &Object) {
        let key = object.key().id();
        match object {
            Object::ResourceClaim { claim, .. } => drop(self.claims.insert(key, claim.clone())),
            Object::ResourceClaimTemplate { claim, .. } => {
                self.templates.insert(key, claim.clone());
            }
            Object::ResourceSlice { slice, .. } => drop(self.slices.insert(key, slice.clone())),
            Object::DeviceClass { .. } => drop(self.classes.insert(key)),
            _ => {}
        }
    }

    pub fn remove(&mut self, key: &ObjectKey) {
        let id = key.id();
        match key.kind {
            Kind::ResourceClaim => drop(self.claims.remove(&id)),
            Kind::ResourceClaimTemplate => drop(self.templates.remove(&id)),
            Kind::ResourceSlice => drop(self.slices.remove(&id)),
            Kind::DeviceClass => drop(self.classes.remove(&id)),
            _ => {}
        }
    }

    /// Returns a pod's ResourceClaim or, until that has been made, its template.
    pub fn current(&self, namespace: &str, entry: &PodResourceClaim) -> Option<&ResourceClaim> {
        let find = |name: &String| self.claims.get(&format!("{namespace}/{name}"));
        (entry.claim.as_ref().and_then(find)).or_else(|| self.template(namespace, entry))
    }

    fn template(&self, namespace: &str, entry: &PodResourceClaim) -> Option<&ResourceClaim> {
        (self.templates).get(&format!("{namespace}/{}", entry.template.as_ref()?))
    }

    /// Returns what a claim asks of the next node of this pod or of its replacement, whose claim is
    /// made anew from the template.
    pub fn next_request(
        &self,
        pod: &Pod,
        entry: &PodResourceClaim,
    ) -> Result<&DeviceRequest, DeviceProblem> {
        let claim = if pod.node_name.is_some() && entry.template.is_some() {
            self.template(&pod.namespace, entry)
        } else {
            self.current(&pod.namespace, entry)
        };
        let request = &claim.ok_or(DeviceProblem::Missing)?.request;
        let request = request.as_ref().map_err(Clone::clone)?;
        let mut classes = request.counts.iter().map(|(it, _)| it.driver());
        match classes.find(|class| !self.classes.contains(*class)) {
            Some(class) => Err(DeviceProblem::ClassMissing(class)),
            None => Ok(request),
        }
    }
}
