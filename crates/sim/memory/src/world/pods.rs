//! The life of a pod in the simulator: it is created, scheduled, started and deleted.

use joiner_model::{Object, ObjectKey, Phase, Pod, SignedDuration};

use super::Sim;
use crate::cluster::is_ready;
use crate::scheduler::{Filters, ScheduleResult};
use crate::time::later;
use crate::workloads::ApiWrite;

/// The characters that Kubernetes uses for `generateName`.
const NAME_ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";

impl Sim {
    /// Runs Kubernetes' workload controllers. Returns whether any had something to do.
    pub(super) fn run_workloads(&mut self) -> bool {
        let mut writes = self.workloads.reconcile(&self.cluster);
        writes.extend(self.daemons.reconcile(&self.cluster));
        writes.extend(self.budgets.reconcile(&self.workloads));
        let busy = !writes.is_empty();
        for write in writes {
            match write {
                ApiWrite::Create(pod) => self.create_pod(pod),
                ApiWrite::Delete(key) => self.delete_pod(&key, None),
                ApiWrite::Put(object) => {
                    self.cluster.put(object);
                }
            }
        }
        busy
    }

    /// Schedules the pods that are due. Returns whether there were any.
    pub(super) fn run_scheduler(&mut self) -> bool {
        let due = self.scheduler.due(self.now);
        for pod in &due {
            let (nominated, victims) = match self.scheduler.decide(&self.cluster, pod) {
                ScheduleResult::Bind(node) => {
                    self.bind(pod, &node);
                    continue;
                }
                ScheduleResult::Preempt(node, victims) => (Some(node), victims),
                ScheduleResult::Unschedulable => (None, Vec::new()),
            };
            victims
                .iter()
                .for_each(|victim| self.delete_pod(victim, None));
            self.cluster.edit_pod(&ObjectKey::pod(pod), |pod| {
                pod.unschedulable = true;
                pod.nominated_node = nominated;
            });
        }
        !due.is_empty()
    }

    fn create_pod(&mut self, mut pod: Pod) {
        if pod.name.is_empty()
            && let Some(owner) = &pod.owner
        {
            while pod.name.is_empty() || self.cluster.get(&ObjectKey::pod(&pod)).is_some() {
                let suffix = (0..5)
                    .filter_map(|_| self.rng.choice(NAME_ALPHABET))
                    .map(|letter| char::from(*letter));
                pod.name = format!("{}-{}", owner.name, suffix.collect::<String>());
            }
        }
        self.create_claims(&mut pod);
        self.surprises.admit(&mut pod);
        pod.uid = self.new_uid();
        pod.created = self.now;
        self.cluster.put(Object::Pod(pod.into()));
    }

    pub(super) fn bind(&mut self, pod: &Pod, node: &str) {
        let key = ObjectKey::pod(pod);
        let info = self.cluster.node_infos.get(node);
        let admitted = info
            .zip(Filters::new(&self.cluster, pod))
            .is_some_and(|(info, it)| it.kubelet_admits(info));
        if admitted {
            self.attach_volumes(pod, node);
        }
        self.cluster.edit_pod(&key, |pod| {
            pod.node_name = Some(node.to_owned());
            pod.unschedulable = false;
            pod.nominated_node = None;
            pod.phase = if admitted {
                Phase::Pending
            } else {
                Phase::Failed
            };
        });
        if !admitted {
            return self.cluster.remove(&key);
        }
        self.start_later(pod);
    }

    /// Has the kubelet act on a pod after `delay`, if the kubelet is still alive and the pod still
    /// has the same UID.
    fn on_pod(
        &mut self,
        delay: SignedDuration,
        pod: &Pod,
        act: impl FnOnce(&mut Self, &Pod) + 'static,
    ) {
        let key = ObjectKey::pod(pod);
        let uid = pod.uid.clone();
        self.after(delay, move |sim| {
            let pod = sim.cluster.pod(&key).filter(|pod| pod.uid == uid).cloned();
            if let Some(pod) = pod.filter(|pod| {
                pod.node_name
                    .as_ref()
                    .is_some_and(|node| sim.kubelets.is_alive(node))
            }) {
                act(sim, &pod);
            }
        });
    }

    pub(super) fn start_later(&mut self, pod: &Pod) {
        self.on_pod(self.delays.pod_start, pod, |sim, pod| {
            let node_is_ready = pod
                .node_name
                .as_ref()
                .and_then(|name| sim.cluster.node(name))
                .is_some_and(|it| is_ready(it));
            if !node_is_ready || pod.deleted.is_some() || pod.phase != Phase::Pending {
                return;
            }
            let started = Some(sim.now);
            sim.cluster.edit_pod(&ObjectKey::pod(pod), |it| {
                it.phase = Phase::Running;
                it.ready = true;
                it.started = started;
            });
            if let Some(run_time) = sim.workloads.workload_of(pod).and_then(|set| set.run_time) {
                sim.on_pod(run_time, pod, Self::finish_pod);
            }
        });
    }

    fn finish_pod(&mut self, pod: &Pod) {
        if pod.deleted.is_none() {
            let key = ObjectKey::pod(pod);
            self.cluster.edit_pod(&key, |pod| {
                pod.phase = Phase::Succeeded;
                pod.ready = false;
            });
            self.cluster.remove(&key);
        }
    }

    /// Deletes a pod gracefully. A second deletion can only shorten the wait.
    pub(super) fn delete_pod(&mut self, key: &ObjectKey, grace: Option<SignedDuration>) {
        let Some(pod) = self.cluster.pod(key).cloned() else {
            return;
        };
        let grace = grace.unwrap_or(pod.spec.termination_grace);
        if pod.node_name.is_none() || pod.is_finished() || !grace.is_positive() {
            return self.cluster.remove(key);
        }
        let end = later(self.now, grace);
        if pod.deleted.is_none_or(|deleted| end < deleted) {
            self.cluster.edit_pod(key, |pod| pod.deleted = Some(end));
            self.stop_later(&pod, grace);
        }
    }

    pub(super) fn stop_later(&mut self, pod: &Pod, grace: SignedDuration) {
        self.on_pod(grace.min(self.delays.pod_stop), pod, |sim, pod| {
            sim.cluster.remove(&ObjectKey::pod(pod))
        });
    }
}
