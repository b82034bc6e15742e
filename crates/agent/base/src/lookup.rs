//! The requests that a node's agent sends the cluster agent: for the workload behind an address,
//! and for the Services of a pod.

mod client;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::client::ClusterAgentClient;

/// This path takes a POST of a [`WorkloadsRequest`]. It answers 503 until the cluster has been
/// listed.
pub const WORKLOADS_ROUTE: &str = "/v1/workloads";
/// One request may name this many addresses or pods.
pub const MAX_ADDRESSES: usize = 1000;

/// Asks which workloads are behind some addresses.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct WorkloadsRequest {
    /// Each is an IP address, with or without a port.
    pub addresses: Vec<String>,
}

/// The answer to a [`WorkloadsRequest`].
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadsResponse {
    #[serde(default)]
    pub api_version: String,
    /// The keys are the addresses as the request spelt them. Unknown addresses are absent.
    pub workloads: BTreeMap<String, Workload>,
}

/// A Deployment or another owner of pods, or else a Service or a pod that stands for itself.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Workload {
    pub name: String,
    pub namespace: String,
    #[serde(default)]
    pub kind: String,
}

/// This path takes a POST of a [`ServicesRequest`].
pub const SERVICES_ROUTE: &str = "/v1/services";

/// Asks which Services some pods belong to.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ServicesRequest {
    /// Each is `namespace/name`.
    pub pods: Vec<String>,
}

/// The answer to a [`ServicesRequest`].
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServicesResponse {
    #[serde(default)]
    pub api_version: String,
    /// The sorted names of the Services that each pod is a ready endpoint of. Pods with none are
    /// absent.
    pub services: BTreeMap<String, Vec<String>>,
}
