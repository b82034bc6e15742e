//! Who holds which device, from the kubelet's pod resources socket.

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

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Holder {
    pub namespace: String,
    pub pod: String,
    pub container: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ListResponse {
    #[prost(message, repeated, tag = "1")]
    pub pods: Vec<PodResources>,
}

#[derive(Clone, PartialEq, Message)]
pub struct PodResources {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub namespace: String,
    #[prost(message, repeated, tag = "3")]
    pub containers: Vec<ContainerResources>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ContainerResources {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, repeated, tag = "2")]
    pub devices: Vec<ContainerDevices>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ContainerDevices {
    #[prost(string, tag = "1")]
    pub resource: String,
    #[prost(string, repeated, tag = "2")]
    pub ids: Vec<String>,
}

/// By resource and id.
#[derive(Default)]
pub struct Holders(BTreeMap<(String, String), Vec<Holder>>);

impl From<ListResponse> for Holders {
    fn from(list: ListResponse) -> Self {
        let mut holders = Self::default();
        for (pod, container) in list.pods.iter().flat_map(|pod| pod.containers.iter().map(move |one| (pod, one))) {
            let holder =
                Holder { namespace: pod.namespace.clone(), pod: pod.name.clone(), container: container.name.clone() };
            for devices in &container.devices {
                // A GPU that is shared by time is handed out as `nvidia.com/gpu.shared`, with ids like `GPU-...::3`.
                let resource = devices.resource.trim_end_matches(".shared");
                for id in devices.ids.iter().filter_map(|id| id.split("::").next()) {
                    holders.0.entry((resource.to_owned(), id.to_owned())).or_default().push(holder.clone());
                }
            }
        }
        holders
    }
}

impl Holders {
    pub async fn ask(host: &Host) -> anyhow::Result<Self> {
        let socket = host.path(SOCKET);
        let call = async {
            let mut client = Grpc::new(Endpoint::from_shared(format!("unix://{}", socket.display()))?.connect().await?);
            client.ready().await?;
            let method = PathAndQuery::from_static("/v1.PodResourcesLister/List");
            let codec = tonic_prost::ProstCodec::<(), ListResponse>::default();
            anyhow::Ok(client.unary(tonic::Request::new(()), method, codec).await?.into_inner().into())
        };
        let outcome = tokio::time::timeout(TIMEOUT, call).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        outcome.with_context(|| format!("cannot ask the kubelet at {}", socket.display()))
    }

    pub fn attribute(&self, device: &mut Device) {
        for (resource, id) in &device.claims {
            device.holders.extend(self.0.get(&((*resource).to_owned(), id.clone())).into_iter().flatten().cloned());
        }
    }
}
