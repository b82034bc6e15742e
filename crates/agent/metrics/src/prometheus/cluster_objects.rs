//! Discovers the targets that are on no one node: Services, Ingresses, and endpoints that are not
//! pods, such as the API server's. Only the cluster agent watches these.

use std::pin::pin;
use std::sync::Mutex;

use futures::StreamExt;
use futures::future::join_all;
use joiner_agent_base::context::AgentContext;
use joiner_agent_base::sync::lock;
use joiner_k8s_client::json::{self, items, text};
use joiner_k8s_client::{Change, Client, Collection, Store};
use serde_json::{Value, json};

use super::config::{DiscoveryRole, ScrapeConfig};
use super::relabel::{Labels, set};
use super::targets::{META, ScrapeTarget, finish, meta, meta_for_object};
use crate::http::socket_address;

const SERVICE_LABEL: &str = "kubernetes.io/service-name";

/// The objects that the jobs' roles need. Each is kept as JSON text, which is a tenth the size of
/// its parsed form.
#[derive(Default)]
pub struct ClusterObjects {
    services: Store<Box<str>>,
    /// A slice whose endpoints are all pods has no text, because their nodes scrape those.
    slices: Store<Option<Box<str>>>,
    ingresses: Store<Box<str>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Service,
    EndpointSlice,
    Ingress,
}

impl Kind {
    const ALL: [Self; 3] = [Self::Service, Self::EndpointSlice, Self::Ingress];

    fn is_needed_by(self, role: DiscoveryRole) -> bool {
        match role {
            DiscoveryRole::Pod | DiscoveryRole::Node => false,
            DiscoveryRole::Service => self == Self::Service,
            DiscoveryRole::Ingress => self == Self::Ingress,
            DiscoveryRole::Endpoints | DiscoveryRole::EndpointSlice => self != Self::Ingress,
        }
    }

    /// Returns the API group, the kind and its plural.
    fn names(self) -> [&'static str; 3] {
        match self {
            Self::Service => ["", "Service", "services"],
            Self::EndpointSlice => ["discovery.k8s.io", "EndpointSlice", "endpointslices"],
            Self::Ingress => ["networking.k8s.io", "Ingress", "ingresses"],
        }
    }
}

/// Watches the kinds that `roles` need, starting from nothing, for as long as it is polled.
pub(super) async fn follow(
    context: &AgentContext,
    client: &Client,
    roles: &[DiscoveryRole],
    objects: &Mutex<ClusterObjects>,
) {
    *lock(objects) = ClusterObjects::default();
    let watch = |kind: Kind| async move {
        let [group, name, plural] = kind.names();
        let topic = format!("Prometheus discovery of {plural}");
        let collection = Collection::new(group, "v1", name, plural);
        let mut changes = pin!(joiner_k8s_client::watch(client.clone(), collection));
        while let Some(change) = changes.next().await {
            match &change {
                Change::Failed(error) => context
                    .status
                    .report_problem(&topic, format_args!("{topic} failed: {error}")),
                Change::ListStarted => {}
                _ => context.status.resolve_problem(&topic),
            }
            lock(objects).apply(kind, change);
            tokio::task::consume_budget().await;
        }
    };
    let needed = |kind: &Kind| roles.iter().any(|role| kind.is_needed_by(*role));
    join_all(Kind::ALL.into_iter().filter(needed).map(watch)).await;
}

/// Removes an object's large fields, which relabelling has no use for.
pub(super) fn without_large_fields(mut object: Value) -> Value {
    for place in [
        "/metadata/managedFields",
        "/metadata/annotations/kubectl.kubernetes.io~1last-applied-configuration",
    ] {
        if let Some(field) = object.pointer_mut(place) {
            *field = Value::Null;
        }
    }
    object
}

fn packed(object: Value) -> Box<str> {
    without_large_fields(object).to_string().into()
}

fn unpacked(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_default()
}

fn without_pods(mut slice: Value) -> Option<Box<str>> {
    let endpoints = slice.get_mut("endpoints")?.as_array_mut()?;
    endpoints.retain(|endpoint| endpoint["targetRef"]["kind"] != "Pod");
    (!endpoints.is_empty()).then(|| packed(slice))
}

impl ClusterObjects {
    fn apply(&mut self, kind: Kind, change: Change) {
        match kind {
            Kind::Service => drop(self.services.apply(change, packed)),
            Kind::EndpointSlice => drop(self.slices.apply(change, without_pods)),
            Kind::Ingress => drop(self.ingresses.apply(change, packed)),
        }
    }

    /// Says whether every kind that the job needs has been listed.
    pub fn has_synced(&self, job: &ScrapeConfig) -> bool {
        let synced = [
            self.services.has_synced(),
            self.slices.has_synced(),
            self.ingresses.has_synced(),
        ];
        let mut kinds = Kind::ALL.into_iter().zip(synced);
        kinds.all(|(kind, synced)| synced || !job.roles().any(|role| kind.is_needed_by(role)))
    }

    pub fn targets(&self, job: &ScrapeConfig) -> Vec<ScrapeTarget> {
        let mut targets = Vec::new();
        for discovery in &job.kubernetes_sd_configs {
            let mut add = |stored: (&(String, String), &str),
                           of: &dyn Fn(&Value) -> Vec<Labels>| {
                let ((namespace, _), object) = stored;
                if discovery.namespaces.include(namespace) {
                    targets.extend(of(&unpacked(object)).into_iter().filter_map(|mut labels| {
                        set(&mut labels, &format!("{META}namespace"), namespace);
                        finish(job, labels)
                    }));
                }
            };
            match discovery.role {
                DiscoveryRole::Pod | DiscoveryRole::Node => {}
                DiscoveryRole::Service => (self.services.iter())
                    .for_each(|(key, service)| add((key, service), &of_service)),
                DiscoveryRole::Ingress => (self.ingresses.iter())
                    .for_each(|(key, ingress)| add((key, ingress), &of_ingress)),
                role => {
                    for (key, slice) in self.slices.iter() {
                        if let Some(slice) = slice {
                            add((key, slice), &|slice| self.of_slice(slice, role));
                        }
                    }
                }
            }
        }
        targets
    }

    /// Returns a label set for each port of each endpoint.
    fn of_slice(&self, slice: &Value, role: DiscoveryRole) -> Vec<Labels> {
        let name = text(&slice["metadata"]["labels"][SERVICE_LABEL]);
        let key = (json::namespace(slice).to_owned(), name.to_owned());
        let service = self.services.get(&key).map(|service| unpacked(service));
        let mut common = Labels::new();
        if let Some(service) = &service {
            meta_for_object(&mut common, "service", service);
        }
        let (prefix, ready_key) = if role == DiscoveryRole::Endpoints {
            // Endpoints have their Service's name and labels.
            let labels = service.as_ref().map(|it| &it["metadata"]["labels"]);
            let endpoints = json!({"metadata": {"name": name, "labels": labels}});
            meta_for_object(&mut common, "endpoints", &endpoints);
            ("endpoint", "ready")
        } else {
            meta_for_object(&mut common, "endpointslice", slice);
            ("endpointslice", "endpoint_conditions_ready")
        };
        let mut found = Vec::new();
        for endpoint in items(&slice["endpoints"]) {
            for port in items(&slice["ports"]) {
                let mut labels = common.clone();
                let address = socket_address(text(&endpoint["addresses"][0]), &port["port"]);
                set(&mut labels, "__address__", &address);
                let ready = (endpoint["conditions"]["ready"] != false).to_string();
                let own = [
                    ("port_name", text(&port["name"])),
                    ("port_protocol", text(&port["protocol"])),
                    ("address_target_kind", text(&endpoint["targetRef"]["kind"])),
                    ("address_target_name", text(&endpoint["targetRef"]["name"])),
                    ("node_name", text(&endpoint["nodeName"])),
                    (ready_key, &ready),
                ];
                meta(&mut labels, prefix, own);
                found.push(labels);
            }
        }
        found
    }
}

/// Returns a label set for each port, whose address is the Service's name in cluster DNS.
fn of_service(service: &Value) -> Vec<Labels> {
    let spec = &service["spec"];
    let host = format!("{}.{}.svc", json::name(service), json::namespace(service));
    let of_port = |port: &Value| {
        let mut labels = Labels::new();
        let number = port["port"].to_string();
        set(&mut labels, "__address__", &socket_address(&host, &number));
        meta_for_object(&mut labels, "service", service);
        let own = [
            ("port_name", text(&port["name"])),
            ("port_number", &number),
            ("port_protocol", text(&port["protocol"])),
            ("type", text(&spec["type"])),
            ("cluster_ip", text(&spec["clusterIP"])),
            ("external_name", text(&spec["externalName"])),
            ("loadbalancer_ip", text(&spec["loadBalancerIP"])),
        ];
        meta(&mut labels, "service", own);
        labels
    };
    items(&spec["ports"]).map(of_port).collect()
}

/// Returns a label set for each path of each rule, whose address is the rule's host.
fn of_ingress(ingress: &Value) -> Vec<Labels> {
    let spec = &ingress["spec"];
    let mut found = Vec::new();
    for rule in items(&spec["rules"]) {
        let host = text(&rule["host"]);
        let wildcard = host.split_once('.').map(|(_, rest)| format!("*.{rest}"));
        let secure = items(&spec["tls"])
            .flat_map(|tls| items(&tls["hosts"]).map(text))
            .any(|name| name == host || Some(name) == wildcard.as_deref());
        let stated = items(&rule["http"]["paths"]).map(|path| text(&path["path"]));
        let mut paths: Vec<_> = stated.collect();
        if paths.is_empty() {
            paths.push("");
        }
        for path in paths {
            let mut labels = Labels::new();
            set(&mut labels, "__address__", host);
            meta_for_object(&mut labels, "ingress", ingress);
            let own = [
                ("host", host),
                ("scheme", if secure { "https" } else { "http" }),
                ("path", if path.is_empty() { "/" } else { path }),
                ("class_name", text(&spec["ingressClassName"])),
            ];
            meta(&mut labels, "ingress", own);
            found.push(labels);
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::prometheus::config::PrometheusConfig;

    const JOBS: &str = "
scrape_configs:
- job_name: api
  scheme: https
  kubernetes_sd_configs: [{role: endpoints}]
  relabel_configs:
  - action: keep
    source_labels: [__meta_kubernetes_service_name, __meta_kubernetes_endpoint_port_name]
    regex: kubernetes;https|cart;web
- job_name: services
  kubernetes_sd_configs: [{role: service, namespaces: {names: [shop]}}]
  relabel_configs: [{source_labels: [__meta_kubernetes_service_label_app], target_label: app}]
- job_name: ingresses
  kubernetes_sd_configs: [{role: ingress}]
  relabel_configs:
  - {source_labels: [__meta_kubernetes_ingress_scheme], target_label: __scheme__}
  - {source_labels: [__meta_kubernetes_ingress_path], target_label: __metrics_path__}
";

    #[test]
    fn services_ingresses_and_endpoints_that_are_no_pods_are_the_clusters() {
        let mut objects = ClusterObjects::default();
        let pod = json!({"kind": "Pod", "name": "cart-1"});
        for (namespace, name, port, address, target) in [
            ("default", "kubernetes", "https", "fd00::1", Value::Null),
            ("shop", "cart", "web", "10.0.0.2", pod),
        ] {
            let labels = json!({SERVICE_LABEL: name, "app": "a"});
            let metadata = json!({"namespace": namespace, "name": name, "labels": labels});
            let ports = json!([{"name": port, "port": 8443}]);
            let endpoints = json!([{"addresses": [address], "targetRef": target}]);
            let service = json!({"metadata": metadata, "spec": {"ports": ports}});
            let slice = json!({"metadata": metadata, "ports": ports, "endpoints": endpoints});
            objects.apply(Kind::Service, Change::Applied(service));
            objects.apply(Kind::EndpointSlice, Change::Applied(slice));
        }
        let rules = json!([
            {"host": "a.shop.test", "http": {"paths": [{"path": "/m"}]}},
            {"host": "b.test"},
        ]);
        let spec = json!({"tls": [{"hosts": ["*.shop.test"]}], "rules": rules});
        let ingress = json!({"metadata": {"namespace": "shop", "name": "front"}, "spec": spec});
        objects.apply(Kind::Ingress, Change::Applied(ingress));

        let (config, warnings) = PrometheusConfig::parse(JOBS).unwrap();
        let jobs = config.scrape_configs.iter();
        let targets: Vec<_> = jobs.flat_map(|job| objects.targets(job)).collect();
        assert_eq!(
            Vec::from_iter(targets.iter().map(|target| target.url.as_str())),
            [
                "https://[fd00::1]:8443/metrics",
                "http://cart.shop.svc:8443/metrics",
                "https://a.shop.test/m",
                "http://b.test/"
            ]
        );
        assert_eq!((&*targets[1].labels["app"], warnings.len()), ("a", 0));
    }
}
