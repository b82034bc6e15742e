//! Reads one object, knowing nothing of any other.

mod claim;
mod class;
mod fields;
mod node;
mod pod;
mod pool;
mod requests;
mod rules;
mod selector;
mod settings;
mod storage;
mod workload;

use joiner_model::{Labels, NodeClaim, Object};
use serde_json::Value;

pub use class::{auto_mode, auto_mode_name, stand_in};
pub use pod::{Draft, PodDraft};
pub use pool::PoolDraft;
pub use requests::{Amounts, Demands};
pub use settings::configured;
pub use workload::{Autoscaler, WorkloadDraft};

use crate::admission::Rule;
use crate::problem::{Result, fail};
use crate::{Problem, Resource};

/// An object, as far as it can be understood alone.
#[derive(Debug)]
pub enum Record {
    Plain(Object),
    Pod(Box<PodDraft>),
    Workload(Box<WorkloadDraft>),
    DaemonSet(Box<Draft>),
    PodTemplate(Box<Draft>),
    Autoscaler(Autoscaler),
    Rule(Rule),
    DefaultStorageClass(Object),
    Pool(Box<PoolDraft>),
    /// One whose node class is no EC2NodeClass, so that another controller looks after it.
    ForeignClaim(Box<NodeClaim>),
    /// The data of Joiner's ConfigMap.
    Config(Labels),
    Skipped,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Identity {
    pub resource: &'static Resource,
    /// Empty for a kind that has none.
    pub namespace: String,
    pub name: String,
}

impl Identity {
    pub fn of(resource: &'static Resource, object: &Value, default_namespace: &str) -> Self {
        let text = |field| object["metadata"][field].as_str().filter(|text| !text.is_empty());
        let namespace = if resource.namespaced { text("namespace").unwrap_or(default_namespace) } else { "" };
        Self { resource, namespace: namespace.to_owned(), name: text("name").unwrap_or_default().to_owned() }
    }

    pub fn blame(&self, problem: Problem) -> Problem {
        problem.of(self.resource.kind, &self.namespace, &self.name)
    }
}

/// An object being read.
pub struct Source<'a> {
    namespace: &'a str,
    name: &'a str,
    object: &'a Value,
    warnings: &'a mut Vec<Problem>,
}

pub fn record(identity: &Identity, object: &Value, warnings: &mut Vec<Problem>) -> Result<Record> {
    let Identity { resource, namespace, name } = identity;
    let mut source = Source { namespace, name, object, warnings };
    settings::warn_of_misplaced(&mut source, resource.kind);
    match resource.kind {
        "ConfigMap" if name != joiner_model::CONFIG_MAP => Ok(Record::Skipped),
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
        "PodDisruptionBudget" => rules::pod_budget(source),
        "LimitRange" => rules::limit_range(source),
        "PriorityClass" => rules::priority_class(source),
        "RuntimeClass" => rules::runtime_class(source),
        "Namespace" => rules::namespace(source),
        "CapacityBuffer" => rules::capacity_buffer(source),
        "Node" => node::node(source),
        "CSINode" => storage::csi_node(source),
        "StorageClass" => storage::class(source),
        "PersistentVolume" => storage::volume(source),
        "PersistentVolumeClaim" => storage::claim(source),
        "VolumeAttachment" => storage::attachment(source),
        "NodePool" => pool::pool(source),
        "NodeOverlay" => pool::overlay(source),
        "NodeClaim" => claim::claim(source),
        "EC2NodeClass" => class::class(source),
        "NodeClass" => class::auto_mode_class(source),
        _ => Ok(Record::Skipped),
    }
}
