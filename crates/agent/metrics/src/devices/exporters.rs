//! Finds the exporters among this node's pods, and scrapes them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use joiner_agent_base::config::metrics::Url;
use joiner_agent_base::exposition::{Parser, Sample, read_page};
use joiner_agent_base::pod::LocalPod;
use joiner_k8s_client::pod::ContainerState;

use crate::{direct_client, socket_address};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_PAGE_BYTES: u64 = 8 << 20;

#[derive(Clone, Copy)]
pub struct Profile {
    /// Part of the name of the DaemonSet, the container or the image.
    pub mark: &'static str,
    /// Unless the container has a port called `metrics`.
    pub port: Option<u16>,
}

pub const DCGM: Profile = Profile { mark: "dcgm-exporter", port: Some(9400) };
pub const NEURON: Profile = Profile { mark: "neuron-monitor", port: Some(8000) };

pub struct Exporter {
    urls: Vec<String>,
}

impl Exporter {
    pub fn at(url: &Url) -> Self {
        Self { urls: vec![url.0.to_string()] }
    }

    /// Only a DaemonSet's pod counts, so that a workload which merely has such a name does not speak for the node.
    pub fn find(profile: Profile, pods: &[Arc<LocalPod>]) -> Option<Self> {
        pods.iter().filter(|pod| !pod.ip.is_empty()).find_map(|pod| {
            let owner = pod.owner.as_ref().filter(|owner| owner.kind == "DaemonSet")?;
            let has_image = |name: &String| pod.images.get(name).is_some_and(|one| one.image.contains(profile.mark));
            let running =
                pod.long_running_containers().filter(|container| container.state == Some(ContainerState::Running));
            let marked = running.filter(|one| {
                owner.name.contains(profile.mark) || one.name.contains(profile.mark) || has_image(&one.name)
            });
            let marked: Vec<_> = marked.collect();
            let named = marked.iter().flat_map(|container| &container.ports).find(|port| port.name == "metrics");
            let port = named.map(|port| port.number).or(profile.port).filter(|_| !marked.is_empty())?;
            // Under the CloudWatch operator they speak TLS, and under their makers' charts they do not.
            let urls = ["http", "https"].map(|scheme| format!("{scheme}://{}/metrics", socket_address(&pod.ip, port)));
            Some(Self { urls: urls.into() })
        })
    }

    /// The certificate is not checked: the exporter is on this node, and is sent nothing.
    pub async fn scrape(&self, mut visit: impl FnMut(Sample)) -> anyhow::Result<()> {
        let client = direct_client().tls_danger_accept_invalid_certs(true).timeout(TIMEOUT).build()?;
        let mut first_error = None;
        for url in &self.urls {
            let mut has_begun = false;
            let visit = |sample: Sample| {
                has_begun = true;
                visit(sample);
            };
            let outcome = read_page(client.get(url), &mut Parser::default(), MAX_PAGE_BYTES, visit).await;
            let outcome = outcome.with_context(|| format!("cannot scrape {url}"));
            if outcome.is_ok() || has_begun {
                return outcome;
            }
            first_error = first_error.or(outcome.err());
        }
        first_error.map_or(Ok(()), Err)
    }
}
