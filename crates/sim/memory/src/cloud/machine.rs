//! A simulated instance, and the Node that its kubelet reports.

use std::collections::BTreeMap;

use joiner_model::cloud::{Instance, InstanceState, instance_id};
use joiner_model::{
    CapacityType, Condition, Conditions, Effect, InstanceType, Labels, Node, NodeClaim, Resources,
    Taint, Timestamp, keys,
};
use serde::{Deserialize, Serialize};

/// The labels that the kubelet and the cloud controller set by themselves.
const OWN_LABELS: [&str; 5] = [
    keys::ARCH,
    keys::OS,
    keys::INSTANCE_TYPE,
    keys::REGION,
    keys::WINDOWS_BUILD,
];

/// How far a machine has come in joining the cluster.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum BootStage {
    #[default]
    Booting,
    /// Its Node exists, and is not Ready.
    Joined,
    Ready,
    /// Its devices show, and the daemons that own its startup taints have removed them.
    Settled,
    /// It is stopped, shutting down or terminated.
    Off,
}

/// A simulated EC2 instance together with its kubelet.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Machine {
    pub instance: Instance,
    /// The price in USD an hour.
    pub price: f64,
    pub stage: BootStage,
    pub node_name: String,
    pub kubelet: KubeletRegistration,
    /// Whether a spot interruption terminated it.
    pub reclaimed: bool,
    pub(super) since: Timestamp,
    pub(super) token: String,
    pub(super) visible_from: Timestamp,
    pub(crate) billed_from: Option<Timestamp>,
}

/// What the user data and the hardware give a kubelet.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KubeletRegistration {
    pub labels: Labels,
    /// The taints that it registers with, including the startup taints.
    pub taints: Vec<Taint>,
    pub startup_taints: Vec<Taint>,
    pub capacity: BTreeMap<String, i64>,
    pub allocatable: BTreeMap<String, i64>,
    pub volume_limits: BTreeMap<String, u32>,
}

impl KubeletRegistration {
    pub(super) fn new(claim: &NodeClaim, hardware: &InstanceType) -> Self {
        let given = claim.labels.iter().filter(|(key, _)| !is_restricted(key));
        let own = hardware
            .labels
            .iter()
            .filter(|(key, _)| OWN_LABELS.contains(&key.as_str()));
        let mut labels: Labels = given
            .chain(own)
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect();
        labels.insert(keys::DO_NOT_SYNC_TAINTS.into(), "true".into());
        let unregistered = Taint::new(keys::UNREGISTERED_TAINT, Effect::NoExecute);
        let template = &claim.template;
        Self {
            labels,
            taints: template
                .taints
                .iter()
                .chain(&template.startup_taints)
                .cloned()
                .chain([unregistered])
                .collect(),
            startup_taints: template.startup_taints.clone(),
            capacity: amounts(&hardware.capacity),
            allocatable: amounts(&hardware.allocatable),
            volume_limits: hardware.volume_limits.clone(),
        }
    }
}

/// A kubelet may not give itself labels in Kubernetes' own domains.
fn is_restricted(key: &str) -> bool {
    key.split_once('/')
        .is_some_and(|(domain, _)| domain.ends_with("kubernetes.io") || domain.ends_with("k8s.io"))
}

fn amounts(resources: &Resources) -> BTreeMap<String, i64> {
    resources
        .iter()
        .map(|(name, amount)| (name.to_owned(), amount))
        .collect()
}

impl Machine {
    /// Makes up the machine of a Node that exists already. It is paid for from `now` on.
    pub fn behind(node: &Node, price: f64, now: Timestamp) -> Self {
        let label = |key: &str| node.labels.get(key).cloned();
        let tags =
            [keys::NODE_POOL, keys::NODE_CLASS].map(|key| Some((key.to_owned(), label(key)?)));
        let instance = Instance {
            id: node
                .provider_id
                .as_deref()
                .and_then(instance_id)
                .unwrap_or(&node.name)
                .to_owned(),
            state: InstanceState::Running,
            instance_type: label(keys::INSTANCE_TYPE).unwrap_or_default(),
            zone: label(keys::ZONE).unwrap_or_default(),
            capacity_type: CapacityType::from_labels(&node.labels).unwrap_or_default(),
            reservation_id: label(keys::RESERVATION_ID),
            launched: node.created,
            tags: tags.into_iter().flatten().collect(),
            ..Instance::default()
        };
        let kubelet = KubeletRegistration {
            labels: node.labels.clone(),
            capacity: amounts(&node.capacity),
            allocatable: amounts(&node.allocatable),
            ..KubeletRegistration::default()
        };
        let stage = BootStage::Settled;
        let node_name = node.name.clone();
        Self {
            instance,
            price,
            stage,
            node_name,
            kubelet,
            since: now,
            billed_from: Some(now),
            ..Self::default()
        }
    }

    /// Returns the Node as the kubelet would report it at this stage.
    pub fn node(&self) -> Option<Node> {
        if matches!(self.stage, BootStage::Booting | BootStage::Off) {
            return None;
        }
        let ready = self.stage >= BootStage::Ready;
        let settled = self.stage == BootStage::Settled;
        // Extended resources have a domain, and wait for their device plugin.
        let shown = |amounts: &BTreeMap<String, i64>| -> Resources {
            amounts
                .iter()
                .filter(|(name, _)| settled || !name.contains('/'))
                .map(|(name, n)| (name, *n))
                .collect()
        };
        let lifted = |taint: &&Taint| settled && self.kubelet.startup_taints.contains(taint);
        let condition = Condition {
            kind: "Ready".into(),
            status: Some(ready),
            reason: if ready {
                "KubeletReady"
            } else {
                "KubeletNotReady"
            }
            .into(),
            since: self.since,
            ..Condition::default()
        };
        Some(Node {
            name: self.node_name.clone(),
            labels: self.kubelet.labels.clone(),
            provider_id: Some(self.instance.provider_id()),
            taints: self
                .kubelet
                .taints
                .iter()
                .filter(|taint| !lifted(taint))
                .cloned()
                .collect(),
            capacity: shown(&self.kubelet.capacity),
            allocatable: shown(&self.kubelet.allocatable),
            conditions: Conditions(vec![condition]),
            ..Node::default()
        })
    }
}
