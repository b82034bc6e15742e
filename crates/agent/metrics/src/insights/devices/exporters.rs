//! Finds the Prometheus exporters of devices among this node's pods, and scrapes them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use joiner_agent_base::config::metrics::Url;
use joiner_agent_base::exposition::{Parser, Sample, read_page};
use joiner_agent_base::pod::LocalPod;
use joiner_k8s_client::pod::ContainerState;

use crate::http::{in_cluster_client, socket_address};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_PAGE_BYTES: u64 = 8 << 20;

/// Says how to recognize one kind of exporter among a node's pods.
#[derive(Clone, Copy)]
pub struct ExporterSignature {
    /// The name of the DaemonSet, the container or the image contains this text.
    pub name_part: &'static str,
    /// The port to scrape, unless the container has a port called `metrics`.
    pub port: Option<u16>,
}

pub const DCGM: ExporterSignature = ExporterSignature {
    name_part: "dcgm-exporter",
    port: Some(9400),
};
pub const NEURON: ExporterSignature = ExporterSignature {
    name_part: "neuron-monitor",
    port: Some(8000),
};

/// An exporter on this node, with the URLs to try in order.
pub struct DeviceExporter {
    urls: Vec<String>,
}

impl DeviceExporter {
    /// Uses the exporter at a URL from the configuration.
    pub fn at(url: &Url) -> Self {
        Self {
            urls: vec![url.0.to_string()],
        }
    }

    /// Looks for the exporter among the pods. Only a DaemonSet's pod counts, so that an application
    /// with a similar name cannot supply the node's metrics.
    pub fn find(signature: ExporterSignature, pods: &[Arc<LocalPod>]) -> Option<Self> {
        pods.iter()
            .filter(|pod| !pod.ip.is_empty())
            .find_map(|pod| {
                let owner = pod
                    .owner
                    .as_ref()
                    .filter(|owner| owner.kind == "DaemonSet")?;
                let has_image = |name: &String| {
                    pod.images
                        .get(name)
                        .is_some_and(|one| one.image.contains(signature.name_part))
                };
                let running = pod
                    .long_running_containers()
                    .filter(|container| container.state == Some(ContainerState::Running));
                let marked = running.filter(|one| {
                    owner.name.contains(signature.name_part)
                        || one.name.contains(signature.name_part)
                        || has_image(&one.name)
                });
                let marked: Vec<_> = marked.collect();
                if marked.is_empty() {
                    return None;
                }
                let named = marked
                    .iter()
                    .flat_map(|container| &container.ports)
                    .find(|port| port.name == "metrics");
                let port = named.map(|port| port.number).or(signature.port)?;
                // Exporters use TLS under the CloudWatch operator, and plain HTTP under their
                // makers' charts.
                let urls = ["http", "https"]
                    .map(|scheme| format!("{scheme}://{}/metrics", socket_address(&pod.ip, port)));
                Some(Self { urls: urls.into() })
            })
    }

    /// Passes each sample to `visit`. The certificate is not checked, because the exporter is on
    /// this node and is sent no secret.
    pub async fn scrape(&self, mut visit: impl FnMut(Sample)) -> anyhow::Result<()> {
        let client = in_cluster_client()
            .tls_danger_accept_invalid_certs(true)
            .timeout(TIMEOUT)
            .build()?;
        let mut first_error = None;
        for url in &self.urls {
            let mut has_begun = false;
            let visit = |sample: Sample| {
                has_begun = true;
                visit(sample);
            };
            let outcome = read_page(
                client.get(url),
                &mut Parser::default(),
                MAX_PAGE_BYTES,
                visit,
            )
            .await;
            let outcome = outcome.with_context(|| format!("cannot scrape {url}"));
            if outcome.is_ok() || has_begun {
                return outcome;
            }
            first_error = first_error.or(outcome.err());
        }
        first_error.map_or(Ok(()), Err)
    }
}
