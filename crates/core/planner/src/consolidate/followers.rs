//! Keeps consolidation and drift from stranding pods that must share a node.
//!
//! kube-scheduler binds an evicted leader's replacement to any open node with room for it alone,
//! whatever the plan says. If its followers do not fit there too, no new node can help them.

use std::cell::OnceCell;

use joiner_model::{Effect, NodePhase, Pod, Resources, Snapshot, StateNode, keys};

use super::KeepReason;

/// Returns whether `leader` may be what satisfies a pod's required affinity on the hostname.
pub fn may_follow(pod: &Pod, leader: &Pod) -> bool {
    is_follower(pod) && pod.may_need(leader)
}

fn is_follower(pod: &Pod) -> bool {
    (pod.spec.affinity.iter()).any(|term| term.topology_key == keys::HOSTNAME)
}

/// Tells the nodes whose followers an eviction could strand.
pub(super) struct StrandingCheck<'a> {
    snapshot: &'a Snapshot,
    /// The open nodes with what each has free. Most clusters have no followers, and never need it.
    open: OnceCell<Vec<(&'a StateNode, Resources)>>,
}

impl<'a> StrandingCheck<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        Self {
            snapshot,
            open: OnceCell::new(),
        }
    }

    /// Returns why a node must stay, if another node would take one of its leaders but not the
    /// followers.
    pub fn keep_reason(&self, state_node: &StateNode) -> Option<KeepReason> {
        let pods = || state_node.pods.iter().map(|pod| &**pod);
        let follows_daemon =
            |pod: &Pod| pods().any(|other| other.is_daemon() && may_follow(pod, other));
        let followers: Vec<_> = pods()
            .filter(|pod| is_follower(pod) && pod.is_movable() && !follows_daemon(pod))
            .collect();
        if followers.is_empty() {
            return None;
        }
        pods().filter(|pod| pod.is_movable()).find_map(|leader| {
            let bundle = bundle_of(leader, &followers);
            let follower = bundle.get(1)?;
            let requests: Resources = bundle.iter().map(|pod| &pod.spec.requests).sum();
            let (other, _) = self.open().iter().find(|(other, free)| {
                leader.spec.requests.fits_in(free)
                    && other.name != state_node.name
                    && admits(other, leader)
                    && !(requests.fits_in(free) && bundle.iter().all(|pod| admits(other, pod)))
            })?;
            Some(KeepReason::MayStrand {
                leader: leader.id(),
                follower: follower.id(),
                node: other.name.clone(),
            })
        })
    }

    fn open(&self) -> &[(&'a StateNode, Resources)] {
        self.open.get_or_init(|| {
            let with_free = |state_node: &'a StateNode| {
                let mut free = state_node.allocatable.clone();
                for pod in state_node.pods.iter().filter(|pod| !pod.is_finished()) {
                    free -= &pod.spec.requests;
                }
                (state_node, free)
            };
            let all = self.snapshot.state_nodes.iter().map(|node| &**node);
            all.filter(|state_node| state_node.state == NodePhase::Ready)
                .map(with_free)
                .collect()
        })
    }
}

/// Returns the leader, and then the followers that depend on it directly or through a chain.
fn bundle_of<'p>(leader: &'p Pod, followers: &[&'p Pod]) -> Vec<&'p Pod> {
    let mut bundle = vec![leader];
    let mut others = followers.to_vec();
    others.retain(|pod| !std::ptr::eq(*pod, leader));
    let mut next = 0;
    while let Some(&member) = bundle.get(next) {
        bundle.extend(others.extract_if(.., |pod| may_follow(pod, member)));
        next += 1;
    }
    bundle
}

/// Returns whether a node's labels and taints let the pod run there.
pub(super) fn admits(state_node: &StateNode, pod: &Pod) -> bool {
    let (spec, labels) = (&pod.spec, &state_node.labels);
    spec.node_selector.matches(labels)
        && (spec.node_terms.is_empty() || spec.node_terms.iter().any(|term| term.matches(labels)))
        && (state_node.taints.iter())
            .all(|taint| taint.effect == Effect::PreferNoSchedule || spec.tolerates(taint))
}
