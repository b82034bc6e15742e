//! Asks the kubelet's PodResources API which containers each device is allocated to.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Context;
use http::uri::PathAndQuery;
use joiner_agent_base::host::Host;
use prost::Message;
use tonic::client::Grpc;
use tonic::transport::Endpoint;

use super::Device;

const SOCKET: &str = "/var/lib/kubelet/pod-resources/kubelet.sock";
const TIMEOUT: Duration = Duration::from_secs(5);

/// A container to which a device is allocated.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ContainerRef {
    pub namespace: String,
    pub pod: String,
    pub container: String,
}

/// The fields that are needed of the kubelet's `ListPodResourcesResponse`.
#[derive(Clone, PartialEq, Message)]
pub struct ListResponse {
    #[prost(message, repeated, tag = "1")]
    pub pods: Vec<PodResources>,
}

/// The devices of one pod, in the PodResources API.
#[derive(Clone, PartialEq, Message)]
pub struct PodResources {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub namespace: String,
    #[prost(message, repeated, tag = "3")]
    pub containers: Vec<ContainerResources>,
}

/// The devices of one container, in the PodResources API.
#[derive(Clone, PartialEq, Message)]
pub struct ContainerResources {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, repeated, tag = "2")]
    pub devices: Vec<ContainerDevices>,
}

/// A container's device ids for one extended resource, such as `nvidia.com/gpu`.
#[derive(Clone, PartialEq, Message)]
pub struct ContainerDevices {
    #[prost(string, tag = "1")]
    pub resource: String,
    #[prost(string, repeated, tag = "2")]
    pub ids: Vec<String>,
}

/// The containers that each device is allocated to, by extended resource and device id.
#[derive(Default)]
pub struct DeviceAllocations(BTreeMap<(String, String), Vec<ContainerRef>>);

impl From<ListResponse> for DeviceAllocations {
    fn from(list: ListResponse) -> Self {
        let mut containers = Self::default();
        for (pod, container) in list
            .pods
            .iter()
            .flat_map(|pod| pod.containers.iter().map(move |one| (pod, one)))
        {
            let assigned = ContainerRef {
                namespace: pod.namespace.clone(),
                pod: pod.name.clone(),
                container: container.name.clone(),
            };
            for devices in &container.devices {
                // A time-sliced GPU is allocated as `nvidia.com/gpu.shared`, with ids like
                // `GPU-...::3`.
                let resource = devices.resource.trim_end_matches(".shared");
                for id in devices.ids.iter().filter_map(|id| id.split("::").next()) {
                    containers
                        .0
                        .entry((resource.to_owned(), id.to_owned()))
                        .or_default()
                        .push(assigned.clone());
                }
            }
        }
        containers
    }
}

impl DeviceAllocations {
    pub async fn fetch(host: &Host) -> anyhow::Result<Self> {
        let socket = host.path(SOCKET);
        let call = async {
            let mut client = Grpc::new(
                Endpoint::from_shared(format!("unix://{}", socket.display()))?
                    .connect()
                    .await?,
            );
            client.ready().await?;
            let method = PathAndQuery::from_static("/v1.PodResourcesLister/List");
            let codec = tonic_prost::ProstCodec::<(), ListResponse>::default();
            anyhow::Ok(
                client
                    .unary(tonic::Request::new(()), method, codec)
                    .await?
                    .into_inner()
                    .into(),
            )
        };
        let outcome = tokio::time::timeout(TIMEOUT, call)
            .await
            .unwrap_or_else(|elapsed| Err(elapsed.into()));
        outcome.with_context(|| format!("cannot ask the kubelet at {}", socket.display()))
    }

    /// Adds to `device` the containers that it is allocated to.
    pub fn attribute(&self, device: &mut Device) {
        for (resource, id) in &device.resource_ids {
            device.containers.extend(
                self.0
                    .get(&((*resource).to_owned(), id.clone()))
                    .into_iter()
                    .flatten()
                    .cloned(),
            );
        }
    }
}
