//! The life of a pod in the simulator: it is created, scheduled, started and deleted.

use joiner_model::{
    Kind, Object, ObjectKey, Phase, Pod, Requirement, Selector, SignedDuration, Volume,
    VolumeAttachment, VolumeClaim, keys,
};

use super::Sim;
use crate::cluster::is_ready;
use crate::scheduler::{Filters, ScheduleResult};
use crate::time::later;
use crate::workloads::ApiWrite;

const DETACH: SignedDuration = SignedDuration::from_secs(8);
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
            let victims = match self.scheduler.decide(&self.cluster, pod) {
                ScheduleResult::Bind(node) => {
                    self.bind(pod, &node);
                    continue;
                }
                ScheduleResult::Preempt(victims) => Some(victims),
                ScheduleResult::Unschedulable => None,
            };
            let nominated = victims.is_some();
            victims
                .iter()
                .flatten()
                .for_each(|victim| self.delete_pod(victim, None));
            self.cluster.edit_pod(&ObjectKey::pod(pod), |pod| {
                pod.unschedulable = true;
                pod.nominated = nominated;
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
        pod.uid = self.new_uid();
        pod.created = self.now;
        self.cluster.put(Object::Pod(pod.into()));
    }

    /// Gives a new pod the PersistentVolumeClaims of its workload's sample pod. A claim that is
    /// named after the sample pod is copied, and any other is shared.
    fn create_claims(&mut self, pod: &mut Pod) {
        let Some((sample, claims)) = self
            .workloads
            .workload_of(pod)
            .map(|set| set.claims.clone())
        else {
            return;
        };
        for model in claims {
            let is_own =
                model.starts_with(&format!("{sample}-")) || model.ends_with(&format!("-{sample}"));
            let name = if is_own {
                model.replacen(&sample, &pod.name, 1)
            } else {
                model.clone()
            };
            let find = |name: &String| {
                self.cluster
                    .storage
                    .claims
                    .get(&format!("{}/{name}", pod.namespace))
            };
            if let (None, Some(model)) = (find(&name), find(&model)) {
                let claim = VolumeClaim {
                    class_name: model.class_name.clone(),
                    ..VolumeClaim::default()
                };
                self.cluster.put(Object::VolumeClaim {
                    namespace: pod.namespace.clone(),
                    name: name.clone(),
                    claim,
                });
            }
            pod.volume_claims.push(name);
        }
    }

    pub(super) fn bind(&mut self, pod: &Pod, node: &str) {
        let key = ObjectKey::pod(pod);
        let info = self.cluster.node_infos.get(node);
        let admitted = info
            .zip(Filters::new(&self.cluster, pod))
            .is_some_and(|(info, it)| it.kubelet_admits(info));
        self.cluster.edit_pod(&key, |pod| {
            pod.node_name = Some(node.to_owned());
            pod.unschedulable = false;
            pod.nominated = false;
            pod.phase = if admitted {
                Phase::Pending
            } else {
                Phase::Failed
            };
        });
        if !admitted {
            return self.cluster.remove(&key);
        }
        pod.volume_claims
            .iter()
            .for_each(|claim| self.attach(&pod.namespace, claim, node));
        self.start_later(pod);
    }

    /// Attaches a claim's volume to a node. An unbound claim first gets a volume in the node's
    /// zone.
    fn attach(&mut self, namespace: &str, claim_name: &str, node: &str) {
        let storage = &self.cluster.storage;
        let Some((mount, claim)) = storage
            .mount(namespace, claim_name)
            .ok()
            .zip(storage.claims.get(&format!("{namespace}/{claim_name}")))
        else {
            return;
        };
        let driver = mount.volume.driver.clone();
        let mut claim = claim.clone();
        let bound = mount.bound;
        let volume_name = claim
            .volume_name
            .get_or_insert_with(|| format!("pvc-{namespace}-{claim_name}"))
            .clone();
        if !bound {
            let zone = self
                .cluster
                .node(node)
                .and_then(|node| node.labels.get(keys::ZONE));
            let node_terms = zone
                .map(|zone| Selector(vec![Requirement::equals(keys::ZONE, zone)]))
                .into_iter()
                .collect();
            self.cluster.put(Object::Volume {
                name: volume_name.clone(),
                volume: Volume {
                    driver,
                    node_terms,
                    needs_scheduler: false,
                },
            });
            self.cluster.put(Object::VolumeClaim {
                namespace: namespace.into(),
                name: claim_name.into(),
                claim,
            });
        }
        let name = format!("{volume_name}-{node}");
        let attachment = VolumeAttachment {
            name,
            node_name: node.to_owned(),
            volume_name: Some(volume_name),
        };
        self.cluster.put(Object::VolumeAttachment(attachment));
    }

    /// Detaches the volumes that no pod on the node uses any more.
    pub(super) fn detach_later(&mut self, node: String) {
        self.after(DETACH, move |sim| {
            let cluster = &sim.cluster;
            let mut used = Vec::new();
            for pod in cluster.pods_on(&node) {
                let keys = pod
                    .volume_claims
                    .iter()
                    .map(|name| format!("{}/{name}", pod.namespace));
                used.extend(
                    keys.filter_map(|key| Some(&cluster.storage.claims.get(&key)?.volume_name)),
                );
            }
            let is_unused = |object: &&Object| match object {
                Object::VolumeAttachment(it) => {
                    it.node_name == node && !used.contains(&&it.volume_name)
                }
                _ => false,
            };
            let unused: Vec<_> = cluster
                .list(Kind::VolumeAttachment)
                .filter(is_unused)
                .map(Object::key)
                .collect();
            for key in unused {
                sim.cluster.remove(&key);
            }
        });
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
