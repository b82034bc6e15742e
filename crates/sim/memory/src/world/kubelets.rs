//! Stand-ins for kubelets, the cloud controller manager, the node lifecycle controller and
//! Kubernetes' garbage collector.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::cloud::InstanceState;
use joiner_model::{
    Condition, Effect, Kind, Node, NodeClaim, Object, ObjectKey, Phase, SignedDuration, Taint, keys,
};

use super::Sim;
use crate::cluster::{WatchEvent, is_ready};
use crate::{BootStage, Machine};

const NOT_READY_TAINT: &str = "node.kubernetes.io/not-ready";
const UNREACHABLE_TAINT: &str = "node.kubernetes.io/unreachable";
/// How long a kubelet may be silent before its node is no longer Ready.
const MONITOR_GRACE: SignedDuration = SignedDuration::from_secs(50);
/// How long pods tolerate a node that is not Ready, by default.
const DEFAULT_TOLERATION: SignedDuration = SignedDuration::from_mins(5);

/// What the simulator remembers about each node's kubelet.
#[derive(Default)]
pub struct KubeletStates {
    /// The last boot stage that each node's kubelet has reported.
    reported: BTreeMap<String, BootStage>,
    /// The nodes whose kubelet has stopped answering.
    silent: BTreeSet<String>,
    /// The nodes whose instance is terminated.
    gone: BTreeSet<String>,
    /// The ids of the instances that are being paid for.
    billed: BTreeSet<String>,
}

impl KubeletStates {
    pub fn is_alive(&self, node: &str) -> bool {
        !self.silent.contains(node)
    }

    pub fn assume_settled(&mut self, node: &str) {
        self.reported.insert(node.to_owned(), BootStage::Settled);
    }
}

fn is_health_taint(taint: &Taint) -> bool {
    [NOT_READY_TAINT, UNREACHABLE_TAINT].contains(&taint.key.as_str())
}

impl Sim {
    /// Reports the instances that have changed to the API server. Returns whether there were any.
    pub(super) fn run_kubelets(&mut self) -> bool {
        let changed = self.cloud.advance(self.now);
        for machine in changed
            .iter()
            .filter_map(|id| self.cloud.machine(id))
            .cloned()
            .collect::<Vec<_>>()
        {
            let id = &machine.instance.id;
            self.log.cost_changed |= match machine.billed_from {
                Some(_) => self.kubelets.billed.insert(id.clone()),
                None => self.kubelets.billed.remove(id),
            };
            match machine.node() {
                Some(node) => self.report(&machine, node),
                None if machine.stage == BootStage::Off => self.power_off(&machine),
                None => {}
            }
        }
        !changed.is_empty()
    }

    fn report(&mut self, machine: &Machine, mut reported: Node) {
        let name = &machine.node_name;
        self.surprises.shrink(&mut reported);
        match self.kubelets.reported.insert(name.clone(), machine.stage) {
            None => {
                reported.uid = self.new_uid();
                reported.created = self.now;
                self.plan_surprises(&reported);
                self.cluster.put(Object::Node(reported.into()));
                let limits = machine.kubelet.volume_limits.clone();
                self.cluster.put(Object::CsiNode {
                    name: name.clone(),
                    limits,
                });
            }
            Some(stage) if stage == machine.stage || !self.kubelets.is_alive(name) => {}
            Some(_) => self.cluster.edit_node(name, |node| {
                node.capacity = reported.capacity;
                node.allocatable = reported.allocatable;
                reported
                    .conditions
                    .0
                    .into_iter()
                    .for_each(|condition| node.conditions.set(condition));
                let lifted = |taint: &Taint| {
                    machine.stage == BootStage::Settled
                        && machine.kubelet.startup_taints.contains(taint)
                };
                node.taints.retain(|taint| !lifted(taint));
            }),
        }
    }

    fn power_off(&mut self, machine: &Machine) {
        let name = &machine.node_name;
        if self.cluster.node(name).is_some() {
            if machine.instance.state == InstanceState::Terminated {
                self.kubelets.gone.insert(name.clone());
                self.delete_if_gone(name);
            }
            self.silence(name);
        }
    }

    /// Makes a node's kubelet stop answering, for good.
    pub fn silence(&mut self, node: &str) {
        if self.kubelets.silent.insert(node.to_owned()) {
            self.log
                .note_outside(self.now, || format!("the kubelet of {node} falls silent"));
            let node = node.to_owned();
            self.after(MONITOR_GRACE, move |sim| {
                sim.set_condition(&node, "Ready", None)
            });
        }
    }

    pub fn is_silent(&self, node: &str) -> bool {
        !self.kubelets.is_alive(node)
    }

    /// Sets a condition of a node, such as `Ready` or `KernelReady`. `None` is `Unknown`.
    pub fn set_condition(&mut self, node: &str, kind: &str, status: Option<bool>) {
        let condition = Condition {
            kind: kind.into(),
            status,
            since: self.now,
            ..Condition::default()
        };
        self.cluster
            .edit_node(node, |node| node.conditions.set(condition));
    }

    /// Deletes a Node that is not Ready and whose instance is terminated, as the cloud controller
    /// manager does.
    fn delete_if_gone(&mut self, name: &str) {
        if self.kubelets.gone.contains(name)
            && self.cluster.node(name).is_some_and(|node| !is_ready(node))
        {
            self.cluster.delete(self.now, &ObjectKey::node(name));
        }
    }

    /// Reacts to a write as Kubernetes' own controllers do.
    pub(super) fn run_builtin_controllers(&mut self, change: &WatchEvent) {
        match (&change.old, &change.new) {
            (Some(Object::Node(old)), Some(Object::Node(new))) => self.node_changed(Some(old), new),
            (None, Some(Object::Node(new))) => self.node_changed(None, new),
            (Some(Object::Node(node)), None) => {
                self.kubelets.gone.remove(&node.name);
                self.kubelets.silent.remove(&node.name);
                self.clean_up_local_volumes(node);
            }
            (Some(Object::Pod(pod)), None) if !pod.volume_claims.is_empty() => {
                if let Some(node) = &pod.node_name {
                    self.detach_later(node.clone());
                    self.release_ephemeral_volumes(pod);
                }
            }
            (Some(Object::NodeClaim(claim)), None) => self.collect_node_of(claim),
            (Some(Object::NodePool(pool)), None) => {
                let owned = self
                    .cluster
                    .claims()
                    .filter(|claim| claim.pool_uid.as_ref() == Some(&pool.uid));
                for key in owned
                    .map(|claim| ObjectKey::claim(&claim.name))
                    .collect::<Vec<_>>()
                {
                    self.cluster.delete(self.now, &key);
                }
            }
            _ => {}
        }
    }

    fn collect_node_of(&mut self, claim: &NodeClaim) {
        if let Some(node) = &claim.status.node_name {
            self.cluster
                .delete(self.now, &ObjectKey::global(Kind::Node, node));
        }
    }

    fn node_changed(&mut self, old: Option<&Node>, new: &Node) {
        self.cluster.edit_node(&new.name, sync_taints);
        let pods: Vec<_> = self.cluster.pods_on(&new.name).cloned().collect();
        let evicting =
            |taint: &&Taint| taint.effect == Effect::NoExecute && !is_health_taint(taint);
        for taint in new.taints.iter().filter(evicting) {
            pods.iter()
                .filter(|pod| !pod.spec.tolerates(taint))
                .for_each(|pod| self.delete_pod(&ObjectKey::pod(pod), None));
        }
        let ready = is_ready(new);
        if old.is_some_and(is_ready) == ready {
            return;
        }
        for pod in pods {
            self.cluster.edit_pod(&ObjectKey::pod(&pod), |pod| {
                pod.ready = ready && pod.phase == Phase::Running
            });
            self.start_later(&pod);
        }
        if ready && old.is_some() {
            self.discover_local_volumes_later(new);
        }
        if !ready {
            self.delete_if_gone(&new.name);
            let name = new.name.clone();
            self.after(DEFAULT_TOLERATION, move |sim| sim.evict_from_unready(&name));
        }
    }

    fn evict_from_unready(&mut self, name: &str) {
        let ready = self
            .cluster
            .node(name)
            .and_then(|node| node.conditions.get("Ready"));
        if ready.is_some_and(|it| {
            it.status != Some(true) && self.now.duration_since(it.since) >= DEFAULT_TOLERATION
        }) {
            let pods = self
                .cluster
                .pods_on(name)
                .filter(|pod| pod.is_movable())
                .map(|pod| ObjectKey::pod(pod));
            pods.collect::<Vec<_>>()
                .iter()
                .for_each(|key| self.delete_pod(key, None));
        }
    }
}

/// Gives a node the taints that follow from its readiness and its cordon.
fn sync_taints(node: &mut Node) {
    let unhealthy = match node
        .conditions
        .get("Ready")
        .map(|condition| condition.status)
    {
        Some(Some(false)) => Some(NOT_READY_TAINT),
        Some(None) => Some(UNREACHABLE_TAINT),
        _ => None,
    };
    let wanted = [
        unhealthy,
        node.cordoned.then_some(keys::UNSCHEDULABLE_TAINT),
    ];
    let is_synced =
        |taint: &Taint| is_health_taint(taint) || taint.key == keys::UNSCHEDULABLE_TAINT;
    node.taints
        .retain(|taint| !is_synced(taint) || wanted.contains(&Some(taint.key.as_str())));
    for key in wanted.into_iter().flatten() {
        if !node.taints.iter().any(|taint| taint.key == key) {
            node.taints.push(Taint::new(key, Effect::NoSchedule));
        }
    }
}
