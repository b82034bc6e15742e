//! Discovers a job's targets on this node, and says which agent scrapes which. Each node scrapes its
//! own pods, so no agent's work grows with the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use joiner_agent_base::pod::{Container, ContainerRole, LocalPod, Port};
use joiner_k8s_client::json::{self, items, text};
use serde_json::Value;

use super::config::{DiscoveryRole, ScrapeConfig};
use super::relabel::{self, Labels, set};
use crate::http::{base_url, socket_address};
use crate::kubernetes::PodServices;

pub(super) const META: &str = "__meta_kubernetes_";
const KUBELET_PORT: u64 = 10250;

/// A URL to scrape, and the labels that its samples get.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ScrapeTarget {
    pub url: reqwest::Url,
    pub labels: Labels,
}

/// The share of a job's targets that one agent scrapes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Scope {
    /// A node's agent with no cluster agent takes its node's targets, and every static one.
    #[default]
    Alone,
    /// A node's agent takes its node's targets, and the static ones on its loopback.
    Node,
    /// The cluster agent takes the other static targets, and those that are on no node.
    Cluster,
}

impl Scope {
    /// Returns this scope's share of the job's `static_configs`.
    pub fn static_targets(self, job: &ScrapeConfig) -> impl Iterator<Item = ScrapeTarget> {
        static_targets(job).filter(move |target| match self {
            Self::Alone => true,
            Self::Node => is_loopback(&target.url),
            Self::Cluster => !is_loopback(&target.url),
        })
    }

    /// Says whether the job can ever have a target in this scope.
    pub fn has_part_in(self, job: &ScrapeConfig) -> bool {
        let discovers = |role: DiscoveryRole| match self {
            Self::Alone | Self::Node => role.is_on_nodes(),
            Self::Cluster => role.is_off_nodes(),
        };
        job.roles().any(discovers) || self.static_targets(job).next().is_some()
    }
}

/// Says whether the URL leads to another program on each machine that follows it.
fn is_loopback(url: &reqwest::Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || address.is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified())
}

/// Returns the targets of `static_configs` that relabelling keeps.
pub(super) fn static_targets(job: &ScrapeConfig) -> impl Iterator<Item = ScrapeTarget> {
    let stated = job.static_configs.iter().flat_map(|group| {
        group.targets.iter().map(|address| {
            let mut labels = group.labels.clone();
            set(&mut labels, "__address__", address);
            labels
        })
    });
    stated.filter_map(|labels| finish(job, labels))
}

/// The Kubernetes objects from which targets are discovered.
#[derive(Default)]
pub struct TargetDiscovery {
    pub scope: Scope,
    pub node_name: String,
    pub node: Value,
    pub pods: Vec<Arc<LocalPod>>,
    pub memberships: PodServices,
    /// The Services that select this node's pods, by namespace and name.
    pub services: BTreeMap<(String, String), Value>,
}

/// Sets the label `__meta_kubernetes_PREFIX_KEY` for each pair.
pub(super) fn meta<'a>(
    labels: &mut Labels,
    prefix: &str,
    values: impl IntoIterator<Item = (&'a str, &'a str)>,
) {
    values
        .into_iter()
        .for_each(|(key, value)| set(labels, &format!("{META}{prefix}_{key}"), value));
}

/// Sets the two meta labels that Prometheus derives from each of an object's labels or annotations.
fn meta_for_map<'a>(
    labels: &mut Labels,
    prefix: &str,
    entries: impl IntoIterator<Item = (&'a str, &'a str)>,
) {
    for (key, value) in entries {
        let key = key.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        meta(labels, prefix, [(key.as_str(), value)]);
        meta(
            labels,
            &format!("{prefix}present"),
            [(key.as_str(), "true")],
        );
    }
}

/// Sets the meta labels for an object's name, labels and annotations.
pub(super) fn meta_for_object(labels: &mut Labels, kind: &str, object: &Value) {
    meta(labels, kind, [("name", json::name(object))]);
    for (prefix, key) in [("label", "labels"), ("annotation", "annotations")] {
        let pairs =
            json::entries(&object["metadata"][key]).map(|(key, value)| (key.as_str(), text(value)));
        meta_for_map(labels, &format!("{kind}_{prefix}"), pairs);
    }
}

impl TargetDiscovery {
    pub fn targets(&self, job: &ScrapeConfig) -> BTreeSet<ScrapeTarget> {
        let mut targets: BTreeSet<_> = self.scope.static_targets(job).collect();
        for discovery in &job.kubernetes_sd_configs {
            let wanted = |pod: &&Arc<LocalPod>| discovery.namespaces.include(&pod.namespace);
            let pods = self
                .pods
                .iter()
                .filter(wanted)
                .filter(|pod| !pod.ip.is_empty() && !pod.is_terminal());
            let found: Box<dyn Iterator<Item = Labels>> = match discovery.role {
                DiscoveryRole::Pod => Box::new(pods.flat_map(|pod| self.of_pod(pod))),
                DiscoveryRole::Endpoints => {
                    Box::new(pods.flat_map(|pod| self.of_endpoints(pod, "endpoint", "endpoints")))
                }
                DiscoveryRole::EndpointSlice => Box::new(
                    pods.flat_map(|pod| self.of_endpoints(pod, "endpointslice", "endpointslice")),
                ),
                DiscoveryRole::Node => Box::new(self.of_node().into_iter()),
                DiscoveryRole::Service | DiscoveryRole::Ingress => continue,
            };
            targets.extend(found.filter_map(|labels| finish(job, labels)));
        }
        targets
    }

    fn pod_labels(
        &self,
        pod: &LocalPod,
        container: Option<&Container>,
        port: Option<&Port>,
    ) -> Labels {
        let mut labels = Labels::new();
        set(
            &mut labels,
            "__address__",
            &port.map_or(pod.ip.clone(), |port| socket_address(&pod.ip, port.number)),
        );
        set(&mut labels, &format!("{META}namespace"), &pod.namespace);
        let ready = pod.ready.to_string();
        meta(
            &mut labels,
            "pod",
            [
                ("name", &pod.name),
                ("ip", &pod.ip),
                ("uid", &pod.uid),
                ("phase", &pod.phase),
                ("ready", &ready),
                ("node_name", &self.node_name),
            ]
            .map(|(key, value)| (key, value.as_str())),
        );
        if let Some(controller) = &pod.controller {
            meta(
                &mut labels,
                "pod_controller",
                [("kind", &*controller.kind), ("name", &controller.name)],
            );
        }
        meta_for_map(
            &mut labels,
            "pod_label",
            pod.labels
                .iter()
                .map(|(key, value)| (key.as_str(), value.as_str())),
        );
        meta_for_map(
            &mut labels,
            "pod_annotation",
            pod.annotations
                .iter()
                .map(|(key, value)| (&**key, &**value)),
        );
        if let Some(container) = container {
            let image = pod
                .images
                .get(&container.name)
                .map_or("", |image| &image.image);
            let init = (container.role != ContainerRole::Main).to_string();
            meta(
                &mut labels,
                "pod_container",
                [
                    ("name", &*container.name),
                    ("image", image),
                    ("init", &init),
                ],
            );
        }
        if let Some(Port {
            name,
            number,
            protocol,
        }) = port
        {
            meta(
                &mut labels,
                "pod_container_port",
                [
                    ("name", &**name),
                    ("number", &number.to_string()),
                    ("protocol", protocol),
                ],
            );
        }
        labels
    }

    /// Returns a label set for each container port, and one for each container that has no port.
    fn of_pod(&self, pod: &LocalPod) -> Vec<Labels> {
        let mut found = Vec::new();
        for container in pod.long_running_containers() {
            if container.ports.is_empty() {
                found.push(self.pod_labels(pod, Some(container), None));
            }
            found.extend(
                container
                    .ports
                    .iter()
                    .map(|port| self.pod_labels(pod, Some(container), Some(port))),
            );
        }
        found
    }

    /// Returns a label set for each port of each Service that selects the pod.
    fn of_endpoints(&self, pod: &LocalPod, prefix: &str, kind: &str) -> Vec<Labels> {
        let service = |name: &String| self.services.get(&(pod.namespace.clone(), name.clone()));
        let services = self.memberships.of(pod).iter().filter_map(service);
        let endpoint = |(service, port): (&Value, &Value)| {
            let wanted = port.get("targetPort").unwrap_or(&port["port"]);
            let mut declared = pod
                .long_running_containers()
                .flat_map(|one| one.ports.iter().map(move |port| (one, port)));
            let declared =
                declared.find(|(_, port)| *wanted == port.number || *wanted == port.name);
            let number = declared
                .map(|(_, port)| port.number.into())
                .or(wanted.as_u64())?;
            let mut labels = self.pod_labels(
                pod,
                declared.map(|(one, _)| one),
                declared.map(|(_, port)| port),
            );
            set(&mut labels, "__address__", &socket_address(&pod.ip, number));
            meta_for_object(&mut labels, "service", service);
            // Endpoints have their Service's name and labels.
            meta_for_object(&mut labels, kind, service);
            meta(
                &mut labels,
                prefix,
                [
                    ("port_name", text(&port["name"])),
                    ("port_protocol", text(&port["protocol"])),
                ],
            );
            meta(
                &mut labels,
                prefix,
                [
                    ("address_target_kind", "Pod"),
                    ("address_target_name", &pod.name),
                ],
            );
            meta(
                &mut labels,
                prefix,
                [("ready", "true"), ("node_name", &self.node_name)],
            );
            Some(labels)
        };
        services
            .flat_map(|service| items(&service["spec"]["ports"]).map(move |port| (service, port)))
            .filter_map(endpoint)
            .collect()
    }

    fn of_node(&self) -> Option<Labels> {
        let status = &self.node["status"];
        let mut labels = Labels::new();
        let address =
            items(&status["addresses"]).find(|address| address["type"] == "InternalIP")?;
        let port = status["daemonEndpoints"]["kubeletEndpoint"]["Port"]
            .as_u64()
            .filter(|port| *port > 0);
        set(
            &mut labels,
            "__address__",
            &socket_address(text(&address["address"]), port.unwrap_or(KUBELET_PORT)),
        );
        set(&mut labels, "instance", &self.node_name);
        meta_for_object(&mut labels, "node", &self.node);
        meta(
            &mut labels,
            "node_address",
            items(&status["addresses"]).map(|one| (text(&one["type"]), text(&one["address"]))),
        );
        Some(labels)
    }
}

/// Adds the job's defaults to a discovered label set, relabels it, and builds the target's URL.
/// Returns `None` if a rule drops the target or its address is unusable.
pub(super) fn finish(job: &ScrapeConfig, mut labels: Labels) -> Option<ScrapeTarget> {
    let first_values = job
        .params
        .iter()
        .filter_map(|(key, values)| Some((format!("__param_{key}"), values.first()?.as_str())));
    let defaults = [
        ("job", job.job_name.as_str()),
        ("__scheme__", job.scheme.as_deref().unwrap_or("http")),
        (
            "__metrics_path__",
            job.metrics_path.as_deref().unwrap_or("/metrics"),
        ),
    ];
    for (key, value) in defaults
        .map(|(key, value)| (key.to_owned(), value))
        .into_iter()
        .chain(first_values)
    {
        labels.entry(key).or_insert_with(|| value.to_owned());
    }
    if !relabel::apply(&job.relabel_configs, &mut labels) {
        return None;
    }
    let address = labels.get("__address__")?.clone();
    let mut url = base_url(labels.get("__scheme__")?, &address)?;
    url.set_path(labels.get("__metrics_path__").map_or("", String::as_str));
    for (key, value) in labels
        .iter()
        .filter_map(|(key, value)| Some((key.strip_prefix("__param_")?, value)))
    {
        let further = job.params.get(key).into_iter().flatten().skip(1);
        url.query_pairs_mut()
            .extend_pairs([value].into_iter().chain(further).map(|value| (key, value)));
    }
    labels.retain(|key, _| !key.starts_with("__"));
    labels.entry("instance".to_owned()).or_insert(address);
    Some(ScrapeTarget { url, labels })
}
