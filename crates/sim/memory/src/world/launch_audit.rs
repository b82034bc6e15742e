//! Checks that the same pods never cost more than three futile launches in an hour.
//!
//! The controller is asked only which pods a new NodeClaim is for. Whether the launch helped is
//! judged by the true state of the cluster, and the count goes on through the controller's crashes.
//! Pods are counted by workload, so a pod that its owner recreates is still the same pod.

use std::collections::BTreeMap;

use joiner_engine::StateNodeId;
use joiner_model::cloud::instance_id;
use joiner_model::{NodeClaim, Object, ObjectKey, Pod, Resources, SignedDuration, Timestamp};

use super::Sim;
use crate::cluster::{WatchEvent, as_pod};
use crate::time::later;

const MAX_FUTILE_LAUNCHES: usize = 3;
const WINDOW: SignedDuration = SignedDuration::from_hours(1);
/// A node that is deleted this young, while a DaemonSet finds no room on it, has not helped either.
const YOUNG: SignedDuration = SignedDuration::from_mins(10);

/// A namespace, the name of an owner or of a bare pod, and the requests of its pods.
type PodKind = (String, String, Resources);

/// The launches for each kind of pod, and what became of them.
#[derive(Default)]
pub struct LaunchAudit {
    by_kind: BTreeMap<PodKind, Spending>,
    by_claim: BTreeMap<String, Outcome>,
    /// The node of each DaemonSet's pod that is unschedulable.
    stuck_daemons: BTreeMap<ObjectKey, String>,
}

/// The launches for one kind of pod.
#[derive(Default)]
struct Spending {
    /// Each launch has its time, its NodeClaim and the number of these pods that it is for.
    launches: Vec<(Timestamp, String, usize)>,
    /// This is the sum of those numbers.
    pods_launched_for: usize,
    /// The workload has had this many pods at once.
    most_pods: usize,
    last_bound: Option<Timestamp>,
}

/// What became of one NodeClaim.
#[derive(Default)]
struct Outcome {
    instance: Option<String>,
    had_pods: bool,
    crowded_out_a_daemon: bool,
}

fn kind_of(pod: &Pod) -> PodKind {
    let name = pod.owner.as_ref().map_or(&pod.name, |owner| &owner.name);
    (
        pod.namespace.clone(),
        name.clone(),
        pod.spec.requests.clone(),
    )
}

impl Sim {
    /// Checks a NodeClaim that the controller is about to create.
    pub(super) fn audit_launch(&mut self, claim: &NodeClaim) {
        let Some(engine) = self.engine() else { return };
        if self.launch_audit.by_claim.contains_key(&claim.name) {
            return;
        }
        let mut kinds = BTreeMap::<_, (usize, usize)>::new();
        for pod in engine
            .index()
            .nominated_pods(&StateNodeId::Claim(claim.name.clone()))
        {
            let siblings = self
                .workloads
                .workload_of(pod)
                .map_or(1, |set| set.pods.len());
            kinds.entry(kind_of(pod)).or_insert((0, siblings)).0 += 1;
        }
        let audit = &mut self.launch_audit;
        audit
            .by_claim
            .insert(claim.name.clone(), Outcome::default());
        let mut violations = Vec::new();
        for (kind, (pods, siblings)) in kinds {
            let spending = audit.by_kind.entry(kind.clone()).or_default();
            spending.most_pods = spending.most_pods.max(siblings).max(pods);
            let allowed = MAX_FUTILE_LAUNCHES * spending.most_pods;
            if spending.pods_launched_for + pods > allowed {
                let launches = &mut spending.launches;
                launches.retain(|(time, ..)| later(*time, WINDOW) > self.now);
                spending.pods_launched_for = launches.iter().map(|(.., pods)| pods).sum();
                let is_futile = |time: Timestamp, outcome: &Outcome| {
                    // EC2 does not charge for a young instance that it takes back.
                    let was_paid_for = (outcome.instance.as_ref())
                        .is_some_and(|id| !self.audit.is_interrupted(id));
                    let helped = outcome.had_pods || spending.last_bound >= Some(time);
                    was_paid_for && (!helped || outcome.crowded_out_a_daemon)
                };
                let futile: usize = launches
                    .iter()
                    .filter(|(time, claim, _)| is_futile(*time, &audit.by_claim[claim]))
                    .map(|(.., pods)| pods)
                    .sum();
                if futile + pods > allowed {
                    violations.push(format!(
                        "{} is launched for {}/{}, whose {} pods have had {futile} futile launches \
                         within the hour",
                        claim.name, kind.0, kind.1, spending.most_pods
                    ));
                }
            }
            spending.launches.push((self.now, claim.name.clone(), pods));
            spending.pods_launched_for += pods;
        }
        violations.into_iter().for_each(|text| self.violation(text));
    }

    /// Notes what a write says about the outcome of a launch.
    pub(super) fn follow_launches(&mut self, change: &WatchEvent) {
        let audit = &mut self.launch_audit;
        match (&change.old, &change.new) {
            // An edit may be the fix, which deserves a try at once.
            (Some(Object::NodePool(old)), Some(Object::NodePool(new)))
                if old.generation != new.generation =>
            {
                audit.by_kind.clear()
            }
            (Some(Object::NodeClass(old)), Some(Object::NodeClass(new)))
                if old.generation != new.generation =>
            {
                audit.by_kind.clear()
            }
            (Some(Object::NodeClaim(old)), Some(Object::NodeClaim(claim))) => {
                let Some(outcome) = audit.by_claim.get_mut(&claim.name) else {
                    return;
                };
                let instance = claim.status.provider_id.as_deref().and_then(instance_id);
                outcome.instance = instance.map(str::to_owned);
                if old.deleted.is_none()
                    && claim.deleted.is_some()
                    && self.now < later(claim.created, YOUNG)
                {
                    let mut nodes = audit.stuck_daemons.values();
                    outcome.crowded_out_a_daemon =
                        nodes.any(|node| Some(node) == claim.status.node_name.as_ref());
                }
            }
            (old, new) => {
                let [old, new] = [old, new].map(|object| object.as_ref().and_then(as_pod));
                if old.or(new).is_some_and(|pod| pod.is_daemon()) {
                    // A DaemonSet below the priority cutoff is there to be preempted.
                    let stuck = new.filter(|pod| {
                        pod.unschedulable
                            && pod.node_name.is_none()
                            && !self.config.settings.is_below_cutoff(&pod.spec)
                    });
                    match stuck.and_then(|pod| crate::workloads::daemon_target(pod)) {
                        Some(node) => audit.stuck_daemons.insert(change.key.clone(), node.clone()),
                        None => audit.stuck_daemons.remove(&change.key),
                    };
                } else if let Some((old, pod)) = old.zip(new)
                    && let (None, Some(node)) = (&old.node_name, &pod.node_name)
                {
                    if let Some(spending) = audit.by_kind.get_mut(&kind_of(pod)) {
                        spending.last_bound = Some(self.now);
                    }
                    let claim = (self.cluster.node(node)).and_then(|it| self.cluster.claim_of(it));
                    if let Some(outcome) = claim.and_then(|it| audit.by_claim.get_mut(&it.name)) {
                        outcome.had_pods = true;
                    }
                }
            }
        }
    }
}
