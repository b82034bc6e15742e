//! A small cluster, described in the judge's own types.
//!
//! Joiner and kube-scheduler each read it as Kubernetes objects. The search reads these types, so it
//! shares no mistake with Joiner's model or with the code that reads manifests.

use std::collections::BTreeMap;

use joiner_model::{Labels, Resources, keys};
use serde::{Deserialize, Serialize};

/// The namespaces of all cases. Each has the label `tier` with its own name as the value.
pub const NAMESPACES: [&str; 2] = ["front", "back"];
pub const ZONES: [&str; 3] = ["us-east-1a", "us-east-1b", "us-east-1c"];
/// A label that a NodePool may leave open.
pub const RACK: &str = "example.com/rack";
pub const TOPOLOGY_KEYS: [&str; 4] = [keys::HOSTNAME, keys::ZONE, keys::CAPACITY_TYPE, RACK];
/// The key of a requirement that is written as `matchFields`.
pub const NODE_NAME: &str = keys::NODE_NAME;
pub const EBS_ZONE: &str = "topology.ebs.csi.aws.com/zone";
pub const BETA_ZONE: &str = "failure-domain.beta.kubernetes.io/zone";
/// A CSI driver that publishes CSIStorageCapacity objects.
pub const TRACKED_DRIVER: &str = "tracked.example.com";
pub const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";
/// This and the next are each the name of a DeviceClass and of its driver.
pub const NVIDIA_DEVICES: &str = "gpu.nvidia.com";
pub const FOREIGN_DEVICES: &str = "fpga.example.com";

/// One cluster. Objects refer to each other by name.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Case {
    /// Every object's name starts with this, so that many cases can share a control plane.
    pub name: String,
    /// It has rules for several filter plugins.
    pub is_mixed: bool,
    /// The new nodes arrive while the leaving ones still have their pods.
    pub drains_late: bool,
    pub pools: Vec<Pool>,
    pub nodes: Vec<Node>,
    /// The templates of the DaemonSets. Their pods run on every node that suits them.
    pub daemons: Vec<Pod>,
    pub pods: Vec<Pod>,
    pub claims: Vec<Claim>,
    pub volumes: Vec<Volume>,
    pub classes: Vec<StorageClass>,
}

impl Case {
    pub fn pending(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(|pod| pod.node.is_none())
    }

    pub fn claim(&self, name: &str) -> Option<&Claim> {
        self.claims.iter().find(|claim| claim.name == name)
    }

    pub fn volume_of(&self, claim: &Claim) -> Option<&Volume> {
        let name = claim.volume.as_ref()?;
        self.volumes.iter().find(|volume| volume.name == *name)
    }

    pub fn class_of(&self, claim: &Claim) -> Option<&StorageClass> {
        self.classes.iter().find(|class| class.name == claim.class)
    }

    /// Returns the claims of a pod that exist.
    pub fn claims_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Claim> {
        pod.claims.iter().filter_map(|name| self.claim(name))
    }

    pub fn daemons_on<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Pod> {
        let runs = |daemon: &&Pod| daemon.selects(node) && daemon.tolerates_taints(node);
        self.daemons.iter().filter(runs)
    }
}

/// A NodePool.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Pool {
    pub name: String,
    pub weight: u32,
    pub labels: Labels,
    pub requirements: Vec<Requirement>,
    /// If there are any, the pool leaves the label [`RACK`] open to these values.
    pub racks: Vec<String>,
    pub taints: Vec<Taint>,
    pub node_limit: Option<usize>,
    pub cpu_limit: Option<i64>,
}

/// A Node with its CSINode and its ResourceSlices.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub cordoned: bool,
    /// It is being deleted, so its pods need other nodes.
    pub leaving: bool,
    /// It is one that a plan or the search buys.
    pub is_new: bool,
    /// Its capacity in whole CPUs, which counts towards its pool's limit.
    pub cpus: i64,
    pub allocatable: Amounts,
    pub ebs_limit: usize,
    /// How many devices each driver offers to resource claims.
    pub devices: BTreeMap<String, usize>,
}

impl Node {
    pub fn label(&self, key: &str) -> Option<&str> {
        match key {
            NODE_NAME => Some(&self.name),
            _ => self.labels.get(key).map(String::as_str),
        }
    }

    pub fn takes_pods(&self) -> bool {
        !self.cordoned && !self.leaving
    }

    pub fn meets(&self, term: &[Requirement]) -> bool {
        term.iter().all(|it| it.accepts(self.label(&it.key)))
    }

    /// Returns whether the node meets one of the terms, or there are none. An empty term meets no
    /// node.
    pub fn meets_any(&self, terms: &[Vec<Requirement>]) -> bool {
        terms.is_empty()
            || terms
                .iter()
                .any(|term| !term.is_empty() && self.meets(term))
    }

    /// Adds the other names that the cloud controller and the EBS driver give the zone.
    pub fn with_zone_aliases(mut self) -> Self {
        if let Some(zone) = self.labels.get(keys::ZONE).cloned() {
            self.labels
                .extend([EBS_ZONE, BETA_ZONE].map(|key| (key.to_owned(), zone.clone())));
        }
        self
    }
}

/// Millicores, bytes of memory, NVIDIA GPUs and pods.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Amounts(pub [i64; 4]);

impl Amounts {
    pub const NAMES: [&str; 4] = [keys::CPU, keys::MEMORY, keys::NVIDIA_GPU, keys::PODS];

    pub fn of(resources: &Resources) -> Self {
        Self(Self::NAMES.map(|name| resources.get(name)))
    }
}

/// A requirement of a node selector or a label selector, with the API's fields.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
    pub values: Vec<String>,
}

/// The operator of a [`Requirement`].
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
}

impl Requirement {
    pub fn new(key: &str, operator: Operator, values: &[&str]) -> Self {
        Self {
            key: key.to_owned(),
            operator,
            values: values.iter().map(|value| (*value).to_owned()).collect(),
        }
    }

    pub fn accepts(&self, value: Option<&str>) -> bool {
        let is_listed = || {
            self.values
                .iter()
                .any(|listed| Some(listed.as_str()) == value)
        };
        let order = || {
            Some(
                value?
                    .parse::<i64>()
                    .ok()?
                    .cmp(&self.values.first()?.parse().ok()?),
            )
        };
        match self.operator {
            Operator::In => is_listed(),
            Operator::NotIn => !is_listed(),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::Gt => order().is_some_and(|order| order.is_gt()),
            Operator::Lt => order().is_some_and(|order| order.is_lt()),
        }
    }
}

/// A taint, with the API's fields.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

/// A toleration. A field that is `None` matches everything.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Toleration {
    pub key: Option<String>,
    pub value: Option<String>,
    pub effect: Option<String>,
}

/// A pod, which is pending unless it has a node.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Pod {
    pub name: String,
    pub node: Option<String>,
    pub terminating: bool,
    /// The labels of the leaving node that it was evicted from.
    pub origin: Option<Labels>,
    pub claims: Vec<String>,
    #[serde(flatten)]
    pub template: Template,
}

/// What the replicas of a workload have in common.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Template {
    pub namespace: String,
    pub labels: Labels,
    /// The total that kube-scheduler reserves, however it is written.
    pub requests: Amounts,
    pub request_style: Option<RequestStyle>,
    pub priority_class: Option<String>,
    pub node_selector: Labels,
    pub node_terms: Vec<Vec<Requirement>>,
    pub preferred_node_term: Vec<Requirement>,
    pub tolerations: Vec<Toleration>,
    pub ports: Vec<Port>,
    pub host_network: bool,
    pub spreads: Vec<Spread>,
    pub affinity: Vec<PodTerm>,
    pub anti_affinity: Vec<PodTerm>,
    pub disk: Option<InlineDisk>,
    /// The DeviceClass and the count that each pod's own ResourceClaim asks for.
    pub devices: Option<(String, usize)>,
}

/// A way to write a pod's requests, other than as those of its one container.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum RequestStyle {
    LimitsOnly,
    InitContainer,
    Sidecar,
    PodLevel,
    Overhead,
}

impl Pod {
    pub fn selects(&self, node: &Node) -> bool {
        let Template {
            node_selector,
            node_terms,
            ..
        } = &self.template;
        node_selector
            .iter()
            .all(|(key, value)| node.labels.get(key) == Some(value))
            && node.meets_any(node_terms)
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        let allows =
            |wanted: &Option<String>, actual| wanted.as_ref().is_none_or(|it| it == actual);
        self.template.tolerations.iter().any(|it| {
            allows(&it.key, &taint.key)
                && allows(&it.value, &taint.value)
                && allows(&it.effect, &taint.effect)
        })
    }

    pub fn tolerates_taints(&self, node: &Node) -> bool {
        node.taints
            .iter()
            .all(|taint| taint.effect == "PreferNoSchedule" || self.tolerates(taint))
    }

    pub fn required_spreads(&self) -> impl Iterator<Item = &Spread> + Clone {
        self.template
            .spreads
            .iter()
            .filter(|spread| !spread.preferred)
    }

    pub fn required_affinity(&self) -> impl Iterator<Item = &PodTerm> + Clone {
        self.template.affinity.iter().filter(|term| !term.preferred)
    }

    /// Returns whether the pod has a required affinity, and `other` satisfies all of its terms.
    pub fn follows(&self, other: &Self) -> bool {
        self.required_affinity().next().is_some()
            && self.required_affinity().all(|it| it.matches(self, other))
    }

    pub fn required_anti_affinity(&self) -> impl Iterator<Item = &PodTerm> + Clone {
        self.template
            .anti_affinity
            .iter()
            .filter(|term| !term.preferred)
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.template.labels.get(key).map(String::as_str)
    }
}

/// A host port. The address `0.0.0.0` stands for all.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Port {
    pub number: u16,
    pub protocol: String,
    pub address: String,
}

/// A label selector for pods, with its `matchLabelKeys` and `mismatchLabelKeys`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PodSelector {
    pub requirements: Vec<Requirement>,
    pub same: Vec<String>,
    pub different: Vec<String>,
}

impl PodSelector {
    /// `owner` is the pod that carries the selector.
    pub fn matches(&self, owner: &Pod, pod: &Pod) -> bool {
        let is_same = |key: &String| owner.label(key).map(|own| pod.label(key) == Some(own));
        self.requirements
            .iter()
            .all(|it| it.accepts(pod.label(&it.key)))
            && self.same.iter().all(|key| is_same(key) != Some(false))
            && self.different.iter().all(|key| is_same(key) != Some(true))
    }
}

/// A topology spread constraint.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    pub key: String,
    pub selector: PodSelector,
    pub max_skew: usize,
    pub min_domains: Option<usize>,
    pub ignores_affinity: bool,
    pub honors_taints: bool,
    pub preferred: bool,
}

impl Spread {
    /// Returns whether a pod counts for `owner`'s constraint. None counts for an empty selector.
    pub fn counts(&self, owner: &Pod, pod: &Pod) -> bool {
        let PodSelector {
            requirements, same, ..
        } = &self.selector;
        let is_empty = requirements.is_empty() && same.iter().all(|key| owner.label(key).is_none());
        !is_empty
            && !pod.terminating
            && pod.template.namespace == owner.template.namespace
            && self.selector.matches(owner, pod)
    }
}

/// A term of pod affinity or anti-affinity.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PodTerm {
    pub key: String,
    pub selector: PodSelector,
    pub namespaces: Vec<String>,
    /// The requirements of a namespace selector, all on the label `tier`.
    pub namespace_selector: Option<Vec<Requirement>>,
    pub preferred: bool,
}

impl PodTerm {
    /// `owner` is the pod that carries the term.
    pub fn matches(&self, owner: &Pod, pod: &Pod) -> bool {
        let namespace = &pod.template.namespace;
        let in_scope = match &self.namespace_selector {
            None if self.namespaces.is_empty() => *namespace == owner.template.namespace,
            None => false,
            Some(selector) => selector.iter().all(|it| it.accepts(Some(namespace))),
        };
        (in_scope || self.namespaces.contains(namespace)) && self.selector.matches(owner, pod)
    }
}

/// A disk that a pod names itself, with no claim.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum InlineDisk {
    Ebs { id: String },
    Iscsi { id: String, read_only: bool },
}

/// A PersistentVolumeClaim.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Claim {
    pub name: String,
    pub namespace: String,
    pub access_mode: String,
    pub gibibytes: u32,
    pub class: String,
    pub volume: Option<String>,
    /// It names its volume, but the volume controller has yet to confirm that.
    pub unconfirmed: bool,
    pub deleting: bool,
}

/// A PersistentVolume. It is free unless a claim names it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Volume {
    pub name: String,
    pub class: String,
    pub source: VolumeSource,
    pub gibibytes: u32,
    pub node_terms: Vec<Vec<Requirement>>,
    /// These may name its zones, joined by `__`.
    pub labels: Labels,
}

/// What holds a [`Volume`]'s data.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum VolumeSource {
    #[default]
    Ebs,
    Local,
    Nfs,
}

/// A StorageClass with its CSIStorageCapacity objects.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct StorageClass {
    pub name: String,
    pub provisioner: String,
    pub binds_immediately: bool,
    /// Its `allowedTopologies`. With none, every node is allowed.
    pub zones: Vec<String>,
    /// The gibibytes that [`TRACKED_DRIVER`] has left in each zone.
    pub capacities: BTreeMap<String, u32>,
}
