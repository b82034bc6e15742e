//! Counts the whole devices that resource claims can get on each node.
//!
//! A node has the devices that its ResourceSlices list. Until it has a slice, it is expected to
//! list those of its instance type, so that a driver that is slow to start buys no second node.

use std::collections::BTreeMap;

use itertools::Itertools;
use joiner_model::{Accelerator, DeviceCount, DeviceRequest, NodePhase, Pod, Snapshot, StateNode};
use rustc_hash::{FxHashMap, FxHashSet};

use super::nodes::{Nodes, label, pods_on};
use super::reach::{Reach, Reaches};
use super::{ClaimNeeds, Claimant, PendingClaims, Shared, Tie, TieScope};
use crate::problem::topology::RuleKind;
use crate::resources::{Counter, NewNodeAmount};

/// The devices of each kind that a pending pod claims.
pub struct DeviceSupply<'n, 'a> {
    snapshot: &'a Snapshot,
    nodes: &'n Nodes<'a>,
    kinds: BTreeMap<Accelerator, KindSupply<'a>>,
}

struct KindSupply<'a> {
    /// The index of the counter of free devices.
    counter: usize,
    /// Whether some pending pod cannot share a node with the others that claim these devices.
    is_contested: bool,
    /// It leaves out the nodes on which a device is in use.
    idle_nodes: Option<Reach<'a>>,
    /// It leaves out the running nodes whose driver has not listed their devices.
    proven_nodes: Option<Reach<'a>>,
}

fn uses_plugin(pod: &Pod, kind: Accelerator) -> bool {
    pod.spec.requests.extended.contains_key(kind.resource())
}

impl<'n, 'a> DeviceSupply<'n, 'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        nodes: &'n Nodes<'a>,
        claimants: &[Claimant<'a>],
        counters: &mut Vec<Counter<'a>>,
    ) -> Self {
        let requests = claimants.iter().flat_map(|claimant| &claimant.devices);
        let wanted = requests
            .flat_map(|(_, request)| &request.counts)
            .collect_vec();
        let mut kinds = BTreeMap::new();
        for kind in wanted.iter().map(|(kind, _)| *kind).unique() {
            let mut listed: FxHashMap<&str, u32> = FxHashMap::default();
            for slice in snapshot
                .devices
                .slices
                .values()
                .filter(|it| it.accelerator == kind)
            {
                let count = listed.entry(&slice.node_name).or_default();
                *count = count.saturating_add(slice.devices);
            }
            let mut by_node = FxHashMap::default();
            let (mut busy, mut unproven) = (Vec::new(), Vec::new());
            for node in nodes.iter() {
                let installed = kind.installed(|key| label(node, key));
                let total = match listed.get(node.name.as_str()) {
                    // A driver that is replacing its slices has both generations for a moment.
                    Some(count) if installed > 0 => installed.min(*count),
                    Some(count) => *count,
                    None if node.state == NodePhase::Booting => installed,
                    // A device plugin has this node's devices.
                    None if installed == 0 || node.allocatable.get(kind.resource()) > 0 => 0,
                    None => {
                        unproven.push(node);
                        installed
                    }
                };
                if total > 0 {
                    let used = devices_in_use(snapshot, node, kind);
                    busy.extend((used > 0 || total < installed).then_some(node));
                    by_node.insert(node.name.as_str(), total.saturating_sub(used));
                }
            }
            let mut reaches = Reaches::default();
            let supply = KindSupply {
                counter: counters.len(),
                is_contested: wanted.contains(&&(kind, DeviceCount::All))
                    || snapshot.pending.iter().any(|pod| uses_plugin(pod, kind)),
                idle_nodes: reaches.avoiding(busy.into_iter()),
                proven_nodes: reaches.avoiding(unproven.into_iter()),
            };
            kinds.insert(kind, supply);
            counters.push(Counter {
                name: Shared::Devices(kind.driver()).to_string(),
                on_new_node: NewNodeAmount::Installed(kind),
                by_node,
                on_other_nodes: 0,
            });
        }
        Self {
            snapshot,
            nodes,
            kinds,
        }
    }

    /// Adds to a pod's needs those of one resource claim.
    pub fn add(
        &self,
        pod: &Pod,
        request: &DeviceRequest,
        reaches: &mut Reaches<'a>,
        needs: &mut ClaimNeeds<'a>,
    ) {
        if !request.node_selector.0.is_empty() {
            let why = format!("the pod's resource claim needs {}", request.node_selector);
            needs
                .reaches
                .push(reaches.matching(vec![request.node_selector.clone()], why));
        }
        for &(kind, count) in &request.counts {
            let supply = &self.kinds[&kind];
            let (least, rule) = match count {
                DeviceCount::Exactly(count) => (count, None),
                DeviceCount::All => (1, Some(RuleKind::AntiAffinity)),
            };
            let taken = needs.counters.entry(supply.counter).or_default();
            *taken = taken.saturating_add(least);
            if count == DeviceCount::All {
                needs.reaches.extend(supply.idle_nodes.clone());
            }
            // A pod that runs is not moved in the hope that a driver will start.
            if pod.node_name.is_some() {
                needs.reaches.extend(supply.proven_nodes.clone());
            }
            if supply.is_contested {
                needs.ties.push(tie(kind, true, rule));
            }
        }
    }

    /// Keeps the pods that get devices from a device plugin off the new nodes of pods that claim
    /// them. A new node seems to offer each device both ways.
    pub fn part_from_plugin_pods(
        &self,
        reaches: &mut Reaches<'a>,
        pending: &mut PendingClaims<'a>,
    ) {
        let claims = |pod: &Pod| !pod.resource_claims.is_empty();
        for kind in Accelerator::ALL {
            let all = self.snapshot.pending.iter();
            let plugin_pods = all
                .positions(|pod| uses_plugin(pod, kind) && !claims(pod))
                .collect_vec();
            if plugin_pods.is_empty() {
                continue;
            }
            let booting = self
                .nodes
                .iter()
                .filter(|node| node.state == NodePhase::Booting);
            let unclaimed = reaches.avoiding(booting.filter(|node| pods_on(node).any(claims)));
            let apart = (self.kinds.contains_key(&kind))
                .then(|| tie(kind, false, Some(RuleKind::AntiAffinity)));
            for pod in plugin_pods {
                if let Some(needs) = pending.needs_mut(pod) {
                    needs.reaches.extend(unclaimed.clone());
                    needs.ties.extend(apart);
                }
            }
        }
    }
}

fn tie(kind: Accelerator, is_member: bool, rule: Option<RuleKind>) -> Tie<'static> {
    Tie {
        shared: Shared::Devices(kind.driver()),
        scope: TieScope::Node,
        is_member,
        rule,
    }
}

/// Counts the devices that a node's pods have or are about to get. A claim that cannot be counted
/// may have them all.
fn devices_in_use(snapshot: &Snapshot, node: &StateNode, kind: Accelerator) -> u32 {
    let mut seen = FxHashSet::default();
    let mut used: u32 = 0;
    for pod in pods_on(node) {
        let by_plugin = pod.spec.requests.get(kind.resource());
        used = used.saturating_add(u32::try_from(by_plugin).unwrap_or(u32::MAX));
        for entry in &pod.resource_claims {
            if entry
                .shareable()
                .is_some_and(|name| !seen.insert((&pod.namespace, name)))
            {
                continue;
            }
            let claim = snapshot.devices.current(&pod.namespace, entry);
            let count = match claim.map(|claim| (&claim.allocated, &claim.request)) {
                Some((Some(allocated), _)) => allocated.get(&kind).copied().unwrap_or(0),
                Some((None, Ok(request))) => (request.counts.iter())
                    .filter(|(own, _)| *own == kind)
                    .map(|(_, count)| match count {
                        DeviceCount::Exactly(count) => *count,
                        DeviceCount::All => u32::MAX,
                    })
                    .fold(0, u32::saturating_add),
                _ => u32::MAX,
            };
            used = used.saturating_add(count);
        }
    }
    used
}
