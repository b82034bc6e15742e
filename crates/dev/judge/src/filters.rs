//! kube-scheduler's filter plugins, stated plainly and with no care for speed.
//!
//! The search needs them, because it cannot ask the real scheduler a million times. They are not
//! taken on trust: each answer that the real scheduler gives is compared with theirs.

mod storage;
mod topology;

use joiner_model::keys;

use crate::case::{Case, Node, Pod, Port, Taint};

/// A filter plugin of kube-scheduler 1.34, under its own name. `NodeName` is left out, because it
/// only judges pods that have a node already, which never reach the scheduler.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Plugin {
    NodeUnschedulable,
    TaintToleration,
    NodeAffinity,
    NodePorts,
    NodeResourcesFit,
    VolumeRestrictions,
    NodeVolumeLimits,
    VolumeBinding,
    VolumeZone,
    PodTopologySpread,
    InterPodAffinity,
    DynamicResources,
}

impl Plugin {
    pub const ALL: [Self; 12] = [
        Self::NodeUnschedulable,
        Self::TaintToleration,
        Self::NodeAffinity,
        Self::NodePorts,
        Self::NodeResourcesFit,
        Self::VolumeRestrictions,
        Self::NodeVolumeLimits,
        Self::VolumeBinding,
        Self::VolumeZone,
        Self::PodTopologySpread,
        Self::InterPodAffinity,
        Self::DynamicResources,
    ];
}

/// The nodes of a case and the pods that are on them so far. Nodes are known by their position.
#[derive(Clone)]
pub struct Cluster<'a> {
    pub case: &'a Case,
    pub nodes: Vec<&'a Node>,
    pub pods: Vec<(&'a Pod, usize)>,
    /// Nodes that do not exist, but whose topology domains a spread counts as empty ones.
    pub launchable: &'a [Node],
    /// Spreads do not count the DaemonSet pods of new nodes, as in a plan.
    pub spares_new_daemons: bool,
}

impl<'a> Cluster<'a> {
    pub fn new(case: &'a Case) -> Self {
        let mut cluster = Self {
            case,
            nodes: Vec::new(),
            pods: Vec::new(),
            launchable: &[],
            spares_new_daemons: false,
        };
        case.nodes.iter().for_each(|node| cluster.add_node(node));
        for pod in &case.pods {
            let position = pod.node.as_ref().and_then(|node| cluster.position(node));
            cluster
                .pods
                .extend(position.map(|position| (pod, position)));
        }
        cluster
    }

    /// Adds a node with its DaemonSet pods.
    pub fn add_node(&mut self, node: &'a Node) {
        let position = self.nodes.len();
        self.nodes.push(node);
        self.pods
            .extend(self.case.daemons_on(node).map(|daemon| (daemon, position)));
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.nodes.iter().position(|node| node.name == name)
    }

    fn pods_on(&self, node: usize) -> impl Iterator<Item = &'a Pod> + Clone {
        self.pods
            .iter()
            .filter(move |(_, there)| *there == node)
            .map(|(pod, _)| *pod)
    }

    /// Returns the plugins that would keep a pod off a node.
    pub fn refusals(&self, pod: &Pod, node: usize) -> Vec<Plugin> {
        Plugin::ALL
            .into_iter()
            .filter(|plugin| !self.passes(*plugin, pod, node))
            .collect()
    }

    pub fn passes(&self, plugin: Plugin, pod: &Pod, position: usize) -> bool {
        let node = self.nodes[position];
        match plugin {
            Plugin::NodeUnschedulable => !node.cordoned || pod.tolerates(&cordon_taint()),
            Plugin::TaintToleration => pod.tolerates_taints(node),
            Plugin::NodeAffinity => pod.selects(node),
            Plugin::NodePorts => self.has_free_ports(pod, position),
            Plugin::NodeResourcesFit => self.has_room(pod, position),
            Plugin::VolumeRestrictions => self.has_no_volume_conflict(pod, position),
            Plugin::NodeVolumeLimits => self.can_attach(pod, position),
            Plugin::VolumeBinding => self.can_bind_claims(pod, position),
            Plugin::VolumeZone => self.is_in_volume_zones(pod, node),
            Plugin::PodTopologySpread => self.meets_spreads(pod, node),
            Plugin::InterPodAffinity => {
                self.meets_affinity(pod, node) && self.meets_anti_affinity(pod, node)
            }
            Plugin::DynamicResources => self.has_free_devices(pod, position),
        }
    }

    fn has_free_ports(&self, pod: &Pod, node: usize) -> bool {
        let clash = |a: &Port, b: &Port| {
            (a.number, &a.protocol) == (b.number, &b.protocol)
                && (a.address == b.address || a.address == "0.0.0.0" || b.address == "0.0.0.0")
        };
        let mut used = self.pods_on(node).flat_map(|other| &other.template.ports);
        !used.any(|used| pod.template.ports.iter().any(|port| clash(port, used)))
    }

    fn has_room(&self, pod: &Pod, node: usize) -> bool {
        let allocatable = self.nodes[node].allocatable.0;
        pod.template
            .requests
            .0
            .iter()
            .enumerate()
            .all(|(resource, &wanted)| {
                let used: i64 = self
                    .pods_on(node)
                    .map(|other| other.template.requests.0[resource])
                    .sum();
                wanted == 0 || used + wanted <= allocatable[resource]
            })
    }

    fn has_free_devices(&self, pod: &Pod, node: usize) -> bool {
        pod.template.devices.as_ref().is_none_or(|(class, wanted)| {
            let claims = self
                .pods_on(node)
                .filter_map(|other| other.template.devices.as_ref());
            let used: usize = claims
                .filter(|(own, _)| own == class)
                .map(|(_, count)| count)
                .sum();
            self.nodes[node]
                .devices
                .get(class)
                .is_some_and(|count| used + wanted <= *count)
        })
    }
}

/// Returns the taint that stands for a cordon.
pub fn cordon_taint() -> Taint {
    Taint {
        key: keys::UNSCHEDULABLE_TAINT.to_owned(),
        value: String::new(),
        effect: "NoSchedule".to_owned(),
    }
}
