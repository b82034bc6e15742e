//! The rules for volumes and resource claims that one node alone cannot decide: who shares a claim,
//! and whether there are volumes and devices enough.

mod devices;
mod unbound;

use joiner_model::{NodePhase, PlannedNode, Pod, Sharing, Snapshot, StateNode, keys};
use rustc_hash::FxHashMap;

use crate::node_view::NodeView;
use crate::{PodsByNode, Rule, Violation};

/// A node that the plan puts pods with claims on.
struct Destination<'a> {
    node: NodeView<'a>,
    /// `Ok` for an existing node, and `Err` for a new one.
    origin: Result<&'a StateNode, &'a PlannedNode>,
    pods: Vec<&'a Pod>,
}

impl Destination<'_> {
    /// Whether drivers have yet to say what the node offers.
    fn is_fresh(&self) -> bool {
        !self.origin.is_ok_and(|node| !node.may_gain_storage())
    }
}

pub(crate) fn check<'a>(
    snapshot: &'a Snapshot,
    placed: &PodsByNode<'a>,
    bought: &[(NodeView<'a>, &'a PlannedNode)],
    violations: &mut Vec<Violation>,
) {
    let existing = staying(snapshot).filter_map(|node| {
        Some(Destination {
            node: NodeView::of(node),
            origin: Ok(node),
            pods: placed.get(node.name.as_str())?.clone(),
        })
    });
    let new = bought.iter().map(|(node, planned)| Destination {
        node: *node,
        origin: Err(*planned),
        pods: planned.pods.iter().map(|pod| &**pod).collect(),
    });
    let has_claims = |pod: &&Pod| !pod.volume_claims.is_empty() || pod.spec.resource_claims;
    let destinations: Vec<_> = (existing.chain(new))
        .filter(|destination| destination.pods.iter().any(has_claims))
        .collect();
    if !destinations.is_empty() {
        check_sharing(snapshot, &destinations, violations);
        unbound::check(snapshot, &destinations, violations);
        devices::check(snapshot, &destinations, violations);
    }
}

fn staying(snapshot: &Snapshot) -> impl Iterator<Item = &StateNode> {
    let all = snapshot.state_nodes.iter().map(|node| &**node);
    all.filter(|node| node.state != NodePhase::Leaving)
}

/// A claim that pods can share: whether it is for devices, its namespace and its name.
type ClaimId<'a> = (bool, &'a str, &'a str);

fn claims_of(pod: &Pod) -> impl Iterator<Item = ClaimId<'_>> {
    let volumes = pod.volume_claims.iter().map(|name| (false, name.as_str()));
    let devices = pod
        .resource_claims
        .iter()
        .filter_map(|it| Some((true, it.shareable()?)));
    (volumes.chain(devices)).map(|(is_device, name)| (is_device, pod.namespace.as_str(), name))
}

/// Checks each planned pod against those that have its claims already or, failing them, against the
/// first planned pod with the claim. A terminating pod is about to give its claims up.
fn check_sharing(
    snapshot: &Snapshot,
    destinations: &[Destination],
    violations: &mut Vec<Violation>,
) {
    let planned = || {
        let pods = destinations
            .iter()
            .flat_map(|it| it.pods.iter().map(|pod| (it.node, *pod)));
        pods.flat_map(|(node, pod)| claims_of(pod).map(move |claim| (node, pod, claim)))
    };
    let mut holders: FxHashMap<_, Vec<(NodeView, &Pod)>> =
        planned().map(|(.., claim)| (claim, Vec::new())).collect();
    for node in staying(snapshot) {
        for pod in node.pods.iter().filter(|pod| pod.deleted.is_none()) {
            for claim in claims_of(pod) {
                holders
                    .entry(claim)
                    .and_modify(|it| it.push((NodeView::of(node), pod)));
            }
        }
    }
    for (node, pod, claim @ (is_device, _, name)) in planned() {
        let holders = holders.entry(claim).or_default();
        if holders.is_empty() {
            holders.push((node, pod));
        }
        let sharing = if is_device {
            Sharing::OneNode
        } else {
            let mount = snapshot.storage.next_mount(pod, name);
            mount.map_or(Sharing::Anywhere, |mount| mount.sharing)
        };
        let allows = |(there, holder): &(NodeView, &Pod)| match sharing {
            Sharing::OnePod => holder.name == pod.name,
            Sharing::OneNode => there.name == node.name,
            Sharing::OneZone => {
                (there.label(keys::ZONE)).is_none_or(|zone| node.label(keys::ZONE) == Some(zone))
            }
            Sharing::Anywhere => true,
        };
        if !holders.iter().any(allows) {
            let rule = Rule::ClaimInUse {
                claim: name.to_owned(),
                pod: holders[0].1.name.clone(),
            };
            violations.push(Violation::new(node.name, pod, rule));
        }
    }
}
