//! What a node's agent asks the cluster agent: the workload behind an address, and the Services of a pod.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Takes a POST of a [`WorkloadsRequest`]. It answers 503 until the cluster has been listed.
pub const WORKLOADS_ROUTE: &str = "/v1/workloads";
pub const MAX_ADDRESSES: usize = 1000;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct WorkloadsRequest {
    /// IP addresses, with or without a port.
    pub addresses: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadsResponse {
    #[serde(default)]
    pub api_version: String,
    /// By the address as it was asked. Unknown addresses are absent.
    pub workloads: BTreeMap<String, Workload>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Workload {
    pub name: String,
    pub namespace: String,
    #[serde(default)]
    pub kind: String,
}

/// Takes a POST of [`ServicesRequest`], and answers with [`ServicesResponse`].
pub const SERVICES_ROUTE: &str = "/v1/services";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ServicesRequest {
    /// Each is `namespace/name`.
    pub pods: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServicesResponse {
    #[serde(default)]
    pub api_version: String,
    /// The sorted names of the Services that each pod is a ready endpoint of. Pods with none are absent.
    pub services: BTreeMap<String, Vec<String>>,
}
