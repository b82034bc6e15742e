//! Where pods reach the old stack: its Services and its ports on the node. The chart keeps the
//! Services, and a pod that names anything else of them is a blocker.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use joiner_apimachinery::json::{entries, owner};
use regex::{Captures, Regex};
use serde_json::{Value, json};

use super::Severity::{Blocker, Note};
use super::chart::{ChartValues, OWN_SERVICES};
use super::container::{ConfigMaps, Container, Variable, describe, pod_spec};
use super::release::is_joiners;
use super::stack::{CLOUDWATCH_AGENT, OldStack, Program, XRAY_DAEMON};
use super::telemetry::{Port, Telemetry};
use super::{
    MigrationFinding, items, kind, list_first_few, name, namespace_or_default, of_kind, text,
};

const WORKLOAD_KINDS: [&str; 8] = [
    "CronJob",
    "DaemonSet",
    "Deployment",
    "Job",
    "Pod",
    "ReplicaSet",
    "ReplicationController",
    "StatefulSet",
];
/// Client libraries add these ports to a variable that holds only a host, going by its name.
const USUAL_PORTS: [(&str, u16); 5] = [
    ("STATSD", 8125),
    ("XRAY", 2000),
    ("EMF", 25888),
    ("OTLP", 4317),
    ("FLUENT", 24224),
];

/// A variable or a host's name, and perhaps a port.
static ADDRESS: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?:\$[({]?(?<variable>[A-Za-z_][A-Za-z0-9_]*)[)}]?\]?|(?<host>[A-Za-z0-9][A-Za-z0-9.-]*))(?::(?<port>[0-9]{1,5}))?";
    Regex::new(pattern).expect("the pattern is valid")
});

/// Whether this is a workload whose pods no other object of the input describes.
pub(super) fn is_top_workload(object: &Value) -> bool {
    let is_workload = |it: &Value| WORKLOAD_KINDS.contains(&kind(it));
    is_workload(object) && !owner(object).is_some_and(is_workload)
}

/// A Service that selects the pods of an old program.
struct OldService<'a> {
    object: &'a Value,
    namespace: String,
    is_for_windows: bool,
    /// Each port that clients use, with the pod's port behind it.
    ports: Vec<(u16, Port)>,
}

/// Returns a Service's namespace. A rendered chart may leave it out, and then it is the one that
/// the Service's clients name.
fn service_namespace(service: &Value, objects: &[Value]) -> String {
    let named_by_clients = || {
        let name = regex::escape(name(service));
        let pattern = format!(r"(?:^|[^a-z0-9.-]){name}\.([a-z0-9-]+)(?:\.svc|:[0-9])");
        let pattern = Regex::new(&pattern).ok()?;
        let is_read = |it: &&Value| is_top_workload(it) || kind(it) == "ConfigMap";
        let mut texts = objects.iter().filter(is_read).map(Value::to_string);
        texts.find_map(|text| Some(pattern.captures(&text)?[1].to_owned()))
    };
    let stated = service["metadata"]["namespace"].as_str().map(str::to_owned);
    stated
        .or_else(named_by_clients)
        .unwrap_or_else(|| namespace_or_default(service).to_owned())
}

fn number(port: &Value) -> Option<u16> {
    port.as_u64()?.try_into().ok()
}

fn protocol(port: &Value) -> &'static str {
    if port["protocol"] == "UDP" {
        "UDP"
    } else {
        "TCP"
    }
}

impl<'a> OldService<'a> {
    fn of(object: &'a Value, programs: &[Program], objects: &[Value]) -> Option<Self> {
        let selector = || entries(&object["spec"]["selector"]);
        selector().next()?;
        let Container { pod, .. } = programs.iter().map(|it| &it.container).find(|it| {
            let labels = &it.object["spec"]["template"]["metadata"]["labels"];
            namespace_or_default(it.object) == namespace_or_default(object)
                && selector().all(|(key, value)| labels[key] == *value)
        })?;
        let forward = |port: &Value| {
            let target = match &port["targetPort"] {
                Value::Null => &port["port"],
                Value::String(wanted) => {
                    let containers = items(&pod["containers"]);
                    let mut declared = containers.flat_map(|it| items(&it["ports"]));
                    &declared.find(|it| it["name"] == **wanted)?["containerPort"]
                }
                target => target,
            };
            // A headless Service only names the pods, so its clients use the pods' own ports.
            let is_headless = object["spec"]["clusterIP"] == "None";
            let used = if is_headless { target } else { &port["port"] };
            Some((number(used)?, (number(target)?, protocol(port))))
        };
        Some(Self {
            object,
            namespace: service_namespace(object, objects),
            is_for_windows: pod["nodeSelector"]["kubernetes.io/os"] == "windows",
            ports: items(&object["spec"]["ports"])
                .filter_map(forward)
                .collect(),
        })
    }

    fn is_one_of_the_charts(&self, values: &ChartValues) -> bool {
        self.namespace == text(&values.agent()["namespace"])
            && OWN_SERVICES.contains(&name(self.object))
    }

    /// Returns the entry of `agent.services` that keeps the ports on which the agent will listen.
    fn entry(&self, listening: &BTreeSet<Port>, values: &ChartValues) -> Option<Value> {
        let kept = || self.ports.iter().filter(|(_, to)| listening.contains(to));
        let is_plain = kept().all(|(port, (target, _))| port == target);
        if kept().next().is_none() || is_plain && self.is_one_of_the_charts(values) {
            return None;
        }
        let ports = kept().map(|(port, (target, protocol))| {
            json!({"port": port, "targetPort": target, "protocol": protocol})
        });
        let mut entry = json!({
            "name": name(self.object),
            "namespace": self.namespace,
            "ports": Value::from_iter(ports),
        });
        let spec = &self.object["spec"];
        if spec["clusterIP"] == "None" {
            entry["headless"] = true.into();
        } else if spec["internalTrafficPolicy"] == "Local" {
            entry["internalTrafficPolicy"] = "Local".into();
        }
        if self.is_for_windows {
            entry["os"] = "windows".into();
        }
        Some(entry)
    }

    /// Whether its name will lead to a listener of the agent, on this port or on any.
    fn will_answer(&self, wanted: Option<u16>, new: &Telemetry) -> bool {
        let listens = |target: u16| new.ports().iter().any(|(port, _)| *port == target);
        let is_wanted = |port: u16| wanted.is_none_or(|wanted| wanted == port);
        let mut entries = items(&new.values.agent()["services"]);
        let entry = entries.find(|it| {
            let namespace = it["namespace"].as_str();
            it["name"] == name(self.object)
                && namespace.unwrap_or(text(&new.values.agent()["namespace"])) == self.namespace
        });
        match entry.map(|entry| &entry["ports"]) {
            Some(Value::Array(ports)) if !ports.is_empty() => ports.iter().any(|it| {
                let target = number(&it["targetPort"]).or(number(&it["port"]));
                number(&it["port"]).is_some_and(is_wanted) && target.is_some_and(listens)
            }),
            None if !self.is_one_of_the_charts(&new.values) => false,
            _ => new.ports().iter().any(|(port, _)| is_wanted(*port)),
        }
    }
}

/// The Services and node ports of the old stack.
pub(super) struct OldAddresses<'a> {
    services: Vec<OldService<'a>>,
    node_ports: BTreeSet<u16>,
    programs: BTreeSet<String>,
}

/// Returns the ports on which a program answers at the node's address.
fn node_ports(program: &Program) -> BTreeSet<u16> {
    let Container { pod, spec, .. } = program.container;
    let is_understood = [CLOUDWATCH_AGENT, XRAY_DAEMON].contains(&program.id);
    let listening = Telemetry::of_share(&program.config, &Value::Null, "any")
        .filter(|_| is_understood)
        .map(|it| BTreeSet::from_iter(it.ports().into_iter().map(|(port, _)| port)));
    let on_host = pod["hostNetwork"] == true;
    let published = items(&spec["ports"]).filter_map(|port| {
        let inner = number(&port["containerPort"])?;
        let is_open = listening.as_ref().is_none_or(|it| it.contains(&inner));
        let outer = number(&port["hostPort"]).or(on_host.then_some(inner));
        outer.filter(|_| is_open)
    });
    let mut ports: BTreeSet<_> = published.collect();
    if on_host {
        // Of a configuration that was not read, any usual port may be open.
        let usual = || USUAL_PORTS.map(|(_, port)| port).into();
        let is_agent = program.id == CLOUDWATCH_AGENT;
        ports.extend(listening.or(is_agent.then(usual)).unwrap_or_default());
    }
    ports
}

/// Something of the old stack that a pod names.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Address {
    NodePort(u16),
    /// A Service's index, and a port of it.
    Service(usize, Option<u16>),
    ClusterIp(usize),
}

impl<'a> OldAddresses<'a> {
    pub fn find(stack: &OldStack, objects: &'a [Value]) -> Self {
        let programs = &stack.programs;
        let services =
            of_kind(objects, "Service").filter_map(|it| OldService::of(it, programs, objects));
        Self {
            services: services.collect(),
            node_ports: programs.iter().flat_map(node_ports).collect(),
            programs: programs.iter().map(|it| it.container.workload()).collect(),
        }
    }

    pub fn has_port(&self, wanted: u16) -> bool {
        let mut forwarded = self.services.iter().flat_map(|service| &service.ports);
        self.node_ports.contains(&wanted) || forwarded.any(|(_, (port, _))| *port == wanted)
    }

    /// Returns the entries of `agent.services` that keep the old names for a configuration.
    pub fn kept_services(&self, new: &Telemetry) -> Vec<Value> {
        let listening = new.ports();
        let entry = |service: &OldService| service.entry(&listening, &new.values);
        self.services.iter().filter_map(entry).collect()
    }

    /// Reports each address that pods name, and whether the agent will answer there.
    pub fn findings(
        &self,
        objects: &[Value],
        config_maps: &ConfigMaps,
        new: &Telemetry,
    ) -> Vec<MigrationFinding> {
        if self.services.is_empty() && self.node_ports.is_empty() {
            return Vec::new();
        }
        let mut clients = BTreeMap::<_, BTreeSet<_>>::new();
        for workload in objects.iter().filter(|it| is_top_workload(it)) {
            let name = describe(workload);
            // A chart's test pod goes away with the program that it probes.
            let is_test =
                text(&workload["metadata"]["annotations"]["helm.sh/hook"]).starts_with("test");
            if is_test || is_joiners(workload) || self.programs.contains(&name) {
                continue;
            }
            let pod = pod_spec(workload);
            for spec in items(&pod["initContainers"]).chain(items(&pod["containers"])) {
                let container = Container::new(workload, spec, config_maps);
                for (address, place) in self.named_by(&container) {
                    let client = format!("{name} ({place})");
                    clients.entry(address).or_default().insert(client);
                }
            }
        }
        let finding = |(address, clients)| self.finding(&address, &Vec::from_iter(clients), new);
        clients.into_iter().map(finding).collect()
    }

    /// Returns the addresses that a container names, each with the variable that does so.
    fn named_by(&self, container: &Container) -> Vec<(Address, String)> {
        let mut found = Vec::new();
        for (name, variable) in container.variables() {
            let usual = usual_port(container, name);
            let addresses: Vec<_> = match variable {
                Variable::Text(value) => {
                    let is_whole = |it: &Captures| it[0].len() == value.len();
                    let resolve =
                        |it| self.resolve(container, &it, usual.filter(|_| is_whole(&it)));
                    ADDRESS.captures_iter(value).filter_map(resolve).collect()
                }
                _ if is_node(variable) => Vec::from_iter(self.node_port(usual)),
                _ => continue,
            };
            found.extend(addresses.into_iter().map(|it| (it, name.clone())));
        }
        for word in container.command_line() {
            let resolve = |it| self.resolve(container, &it, None);
            let addresses = ADDRESS.captures_iter(&word).filter_map(resolve);
            found.extend(addresses.map(|it| (it, "its command".to_owned())));
        }
        found
    }

    fn node_port(&self, port: Option<u16>) -> Option<Address> {
        port.filter(|port| self.node_ports.contains(port))
            .map(Address::NodePort)
    }

    fn resolve(
        &self,
        container: &Container,
        found: &Captures,
        usual: Option<u16>,
    ) -> Option<Address> {
        let stated = found.name("port").and_then(|it| it.as_str().parse().ok());
        let port = stated.or(usual);
        let Some(host) = found.name("host").map(|it| it.as_str()) else {
            let variable = container.variables().get(&found["variable"])?;
            return self.node_port(port.filter(|_| is_node(variable)));
        };
        if ["localhost", "127.0.0.1"].contains(&host) {
            return self.node_port(port.filter(|_| container.pod["hostNetwork"] == true));
        }
        let labels: Vec<_> = host.trim_end_matches('.').splitn(4, '.').collect();
        let (wanted, namespace) = match labels[..] {
            // Without a port, a bare name may be any word.
            [name] if port.is_some() => (name, namespace_or_default(container.object)),
            [name, namespace] | [name, namespace, "svc", ..] => (name, namespace),
            _ => ("", ""),
        };
        let mut services = self.services.iter().enumerate();
        services.find_map(|(index, service)| {
            let object = service.object;
            if host != "None" && object["spec"]["clusterIP"] == host {
                return Some(Address::ClusterIp(index));
            }
            let is_served = |port: &u16| service.ports.iter().any(|(own, _)| own == port);
            let port = stated.or(usual.filter(is_served));
            let is_it = (name(object), &*service.namespace) == (wanted, namespace);
            is_it.then_some(Address::Service(index, port))
        })
    }

    fn finding(&self, address: &Address, clients: &[String], new: &Telemetry) -> MigrationFinding {
        let service = |index: usize| {
            let service = &self.services[index];
            format!("Service {}/{}", service.namespace, name(service.object))
        };
        let (place, will_answer, step) = match *address {
            Address::NodePort(port) => (
                format!("the node's port {port}"),
                new.values.agent()["hostNetwork"] == true
                    && new.ports().iter().any(|(own, _)| *own == port),
                "have agent.config listen on that port, or change the pods",
            ),
            Address::Service(index, port) => (
                match port {
                    Some(port) => format!("port {port} of {}", service(index)),
                    None => service(index),
                },
                self.services[index].will_answer(port, new),
                "have agent.config listen there and agent.services keep the name, or change the \
                 pods",
            ),
            Address::ClusterIp(index) => (
                format!("the cluster IP of {}", service(index)),
                false,
                "give the pods the Service's name instead",
            ),
        };
        if will_answer {
            let clients = list_first_few(clients);
            let message = format!("the agent will answer at {place}, which is named by {clients}");
            return MigrationFinding::new(Note, "kept-address", message);
        }
        let clients = clients.join(", ");
        let message = format!("nothing would answer at {place}, which is named by {clients}");
        MigrationFinding::new(Blocker, "lost-address", message).with_step(step)
    }
}

fn is_node(variable: &Variable) -> bool {
    matches!(variable, Variable::Field(path) if ["status.hostIP", "spec.nodeName"].contains(&&**path))
}

/// Returns the port that goes with a variable such as `STATSD_HOST`: that of `STATSD_PORT`, or the
/// protocol's usual one.
fn usual_port(container: &Container, name: &str) -> Option<u16> {
    let sibling = name.strip_suffix("HOST").map(|stem| format!("{stem}PORT"));
    if let Some(Variable::Text(port)) = sibling.and_then(|it| container.variables().get(&it)) {
        return port.parse().ok();
    }
    let name = name.to_uppercase();
    let is_address = ["HOST", "ADDR", "ENDPOINT", "SERVER", "_IP", "URL"]
        .iter()
        .any(|part| name.contains(part));
    let usual = USUAL_PORTS.iter().find(|(part, _)| name.contains(part));
    usual.filter(|_| is_address).map(|(_, port)| *port)
}
