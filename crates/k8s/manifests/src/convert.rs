//! Converts one object, without knowing any other.

mod bindable;
mod claim;
mod class;
mod devices;
mod fields;
mod node;
mod pod;
mod policies;
mod pool;
mod requests;
mod selector;
mod settings;
mod storage;
mod workload;

use joiner_model::{Labels, NodeClaim, Object};
use serde_json::Value;

pub use class::{auto_mode, auto_mode_name, default_node_class};
pub use pod::{PodDraft, PodSpecDraft};
pub use pool::PoolDraft;
pub use requests::{PodRequests, ResourceList};
pub use settings::configured;
pub use workload::{Autoscaler, WorkloadDraft};

use crate::admission::AdmissionRule;
use crate::problem::{Result, fail};
use crate::{InputProblem, Resource};

/// An object, converted as far as it can be without the other objects.
#[derive(Debug)]
pub enum Converted {
    Plain(Object),
    Pod(Box<PodDraft>),
    Workload(Box<WorkloadDraft>),
    DaemonSet(Box<PodSpecDraft>),
    PodTemplate(Box<PodSpecDraft>),
    Autoscaler(Autoscaler),
    Admission(AdmissionRule),
    DefaultStorageClass(Object),
    Pool(Box<PoolDraft>),
    /// A NodeClaim whose node class is not an EC2NodeClass, so another controller manages it.
    ForeignClaim(Box<NodeClaim>),
    /// The data of Joiner's ConfigMap.
    Config(Labels),
    Skipped,
}

/// The kind, namespace and name of an object.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ObjectId {
    pub resource: &'static Resource,
    /// The namespace, which is empty for a cluster-scoped kind.
    pub namespace: String,
    pub name: String,
}

impl ObjectId {
    pub fn of(resource: &'static Resource, object: &Value, default_namespace: &str) -> Self {
        let text = |field| {
            object["metadata"][field]
                .as_str()
                .filter(|text| !text.is_empty())
        };
        let namespace = if resource.namespaced {
            text("namespace").unwrap_or(default_namespace)
        } else {
            ""
        };
        Self {
            resource,
            namespace: namespace.to_owned(),
            name: text("name").unwrap_or_default().to_owned(),
        }
    }

    /// Names this object in a problem.
    pub fn attribute(&self, problem: InputProblem) -> InputProblem {
        problem.of(self.resource.kind, &self.namespace, &self.name)
    }
}

/// The JSON of the object that is being converted, and the place for its warnings.
pub struct ObjectReader<'a> {
    namespace: &'a str,
    name: &'a str,
    object: &'a Value,
    warnings: &'a mut Vec<InputProblem>,
}

/// Converts an object of any kind that Joiner reads.
pub fn convert(
    identity: &ObjectId,
    object: &Value,
    warnings: &mut Vec<InputProblem>,
) -> Result<Converted> {
    let ObjectId {
        resource,
        namespace,
        name,
    } = identity;
    let mut source = ObjectReader {
        namespace,
        name,
        object,
        warnings,
    };
    settings::warn_of_misplaced(&mut source, resource.kind);
    match resource.kind {
        "ConfigMap" if name != joiner_model::CONFIG_MAP => Ok(Converted::Skipped),
        _ if name.is_empty() => fail("metadata.name", "is missing, or is not text"),
        "ConfigMap" => settings::config_map(source),
        "Pod" => pod::pod(source),
        "PodTemplate" => workload::pod_template(source),
        "DaemonSet" => workload::daemon_set(source),
        "Deployment" => workload::deployment(source),
        "ReplicaSet" => workload::replica_set(source),
        "ReplicationController" => workload::replication_controller(source),
        "StatefulSet" => workload::stateful_set(source),
        "Job" => workload::job(source),
        "CronJob" => workload::cron_job(source),
        "HorizontalPodAutoscaler" => workload::autoscaler(source),
        "PodDisruptionBudget" => policies::pod_disruption_budget(source),
        "LimitRange" => policies::limit_range(source),
        "PriorityClass" => policies::priority_class(source),
        "RuntimeClass" => policies::runtime_class(source),
        "Namespace" => policies::namespace(source),
        "CapacityBuffer" => policies::capacity_buffer(source),
        "Node" => node::node(source),
        "CSINode" => storage::csi_node(source),
        "CSIDriver" => storage::csi_driver(source),
        "CSIStorageCapacity" => storage::capacity(source),
        "ResourceClaim" => Ok(devices::claim(&source)),
        "ResourceClaimTemplate" => Ok(devices::template(&source)),
        "ResourceSlice" => Ok(devices::slice(&source)),
        "DeviceClass" => Ok(devices::class(&source)),
        "StorageClass" => storage::class(source),
        "PersistentVolume" => storage::volume(source),
        "PersistentVolumeClaim" => storage::claim(source),
        "VolumeAttachment" => storage::attachment(source),
        "NodePool" => pool::pool(source),
        "NodeOverlay" => pool::overlay(source),
        "NodeClaim" => claim::claim(source),
        "EC2NodeClass" => class::class(source),
        "NodeClass" => class::auto_mode_class(source),
        _ => Ok(Converted::Skipped),
    }
}
