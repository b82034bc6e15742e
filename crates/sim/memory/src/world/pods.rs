//! A pod's life: created, bound, started, ended.

use joiner_model::{
    Kind, Object, ObjectKey, Phase, Pod, Requirement, Selector, SignedDuration, Volume, VolumeAttachment, VolumeClaim,
    keys,
};

use super::Sim;
use crate::cluster::is_ready;
use crate::scheduler::{Filters, Verdict};
use crate::time::later;
use crate::workloads::Order;

const DETACH: SignedDuration = SignedDuration::from_secs(8);
/// The characters of Kubernetes' made-up names.
const NAME_ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";

impl Sim {
    /// Whether any controller had something to do.
    pub(super) fn run_workloads(&mut self) -> bool {
        let mut orders = self.workloads.reconcile(&self.cluster);
        orders.extend(self.daemons.reconcile(&self.cluster));
        orders.extend(self.budgets.reconcile(&self.workloads));
        let busy = !orders.is_empty();
        for order in orders {
            match order {
                Order::Create(pod) => self.create_pod(pod),
                Order::Delete(key) => self.delete_pod(&key, None),
                Order::Put(object) => drop(self.cluster.put(object)),
            }
        }
        busy
    }

    /// Whether any pod was tried.
    pub(super) fn run_scheduler(&mut self) -> bool {
        let due = self.scheduler.due(self.now);
        for pod in &due {
            let victims = match self.scheduler.decide(&self.cluster, pod) {
                Verdict::Bind(node) => {
                    self.bind(pod, &node);
                    continue;
                }
                Verdict::Preempt(victims) => Some(victims),
                Verdict::Unschedulable => None,
            };
            let nominated = victims.is_some();
            victims.iter().flatten().for_each(|victim| self.delete_pod(victim, None));
            self.cluster.edit_pod(&ObjectKey::pod(pod), |pod| (pod.unschedulable, pod.nominated) = (true, nominated));
        }
        !due.is_empty()
    }

    fn create_pod(&mut self, mut pod: Pod) {
        if let Some(owner) = pod.owner.as_ref().filter(|_| pod.name.is_empty()) {
            while pod.name.is_empty() || self.cluster.get(&ObjectKey::pod(&pod)).is_some() {
                let suffix = (0..5).filter_map(|_| self.rng.choice(NAME_ALPHABET)).map(|letter| char::from(*letter));
                pod.name = format!("{}-{}", owner.name, suffix.collect::<String>());
            }
        }
        self.create_claims(&mut pod);
        pod.uid = self.new_uid();
        pod.created = self.now;
        self.cluster.put(Object::Pod(pod.into()));
    }

    /// Gives a new pod its siblings' claims, and its own copy of each one that is named for its pod.
    fn create_claims(&mut self, pod: &mut Pod) {
        let Some((sample, claims)) = self.workloads.set_of(pod).map(|set| set.claims.clone()) else { return };
        for model in claims {
            let is_own = model.starts_with(&format!("{sample}-")) || model.ends_with(&format!("-{sample}"));
            let name = if is_own { model.replacen(&sample, &pod.name, 1) } else { model.clone() };
            let find = |name: &String| self.cluster.storage.claims.get(&format!("{}/{name}", pod.namespace));
            if let (None, Some(model)) = (find(&name), find(&model)) {
                let claim = VolumeClaim { class_name: model.class_name.clone(), ..VolumeClaim::default() };
                self.cluster.put(Object::VolumeClaim { namespace: pod.namespace.clone(), name: name.clone(), claim });
            }
            pod.volume_claims.push(name);
        }
    }

    pub(super) fn bind(&mut self, pod: &Pod, node: &str) {
        let key = ObjectKey::pod(pod);
        let seat = self.cluster.seats.get(node);
        let admitted = seat.zip(Filters::new(&self.cluster, pod)).is_some_and(|(seat, it)| it.kubelet_admits(seat));
        self.cluster.edit_pod(&key, |pod| {
            pod.node_name = Some(node.to_owned());
            pod.unschedulable = false;
            pod.nominated = false;
            pod.phase = if admitted { Phase::Pending } else { Phase::Failed };
        });
        if !admitted {
            return self.cluster.remove(&key);
        }
        pod.volume_claims.iter().for_each(|claim| self.attach(&pod.namespace, claim, node));
        self.start_later(pod);
    }

    /// Makes the volume if the claim has none yet, in the node's zone.
    fn attach(&mut self, namespace: &str, claim_name: &str, node: &str) {
        let storage = &self.cluster.storage;
        let Some((mount, claim)) =
            storage.mount(namespace, claim_name).ok().zip(storage.claims.get(&format!("{namespace}/{claim_name}")))
        else {
            return;
        };
        let driver = mount.volume.driver.clone();
        let mut claim = claim.clone();
        let bound = mount.bound;
        let volume_name = claim.volume_name.get_or_insert_with(|| format!("pvc-{namespace}-{claim_name}")).clone();
        if !bound {
            let zone = self.cluster.node(node).and_then(|node| node.labels.get(keys::ZONE));
            let node_terms =
                zone.map(|zone| Selector(vec![Requirement::equals(keys::ZONE, zone)])).into_iter().collect();
            self.cluster.put(Object::Volume { name: volume_name.clone(), volume: Volume { driver, node_terms } });
            self.cluster.put(Object::VolumeClaim { namespace: namespace.into(), name: claim_name.into(), claim });
        }
        let name = format!("{volume_name}-{node}");
        let attachment = VolumeAttachment { name, node_name: node.to_owned(), volume_name: Some(volume_name) };
        self.cluster.put(Object::VolumeAttachment(attachment));
    }

    /// Detaches the volumes that no pod on the node uses any more.
    pub(super) fn detach_later(&mut self, node: String) {
        self.after(DETACH, move |sim| {
            let claims = sim.cluster.pods_on(&node).flat_map(|pod| {
                pod.volume_claims.iter().filter_map(|name| sim.cluster.storage.claims.get(&format!("{}/{name}", pod.namespace)))
            });
            let used: Vec<_> = claims.map(|claim| &claim.volume_name).collect();
            let unused = sim.cluster.list(Kind::VolumeAttachment).filter(|object| {
                matches!(object, Object::VolumeAttachment(it) if it.node_name == node && !used.contains(&&it.volume_name))
            });
            unused.map(Object::key).collect::<Vec<_>>().iter().for_each(|key| sim.cluster.remove(key));
        });
    }

    /// Has the kubelet do something to this very pod later, if both are still there.
    fn on_pod(&mut self, delay: SignedDuration, pod: &Pod, act: impl FnOnce(&mut Self, &Pod) + 'static) {
        let key = ObjectKey::pod(pod);
        let uid = pod.uid.clone();
        self.after(delay, move |sim| {
            let pod = sim.cluster.pod(&key).filter(|pod| pod.uid == uid).cloned();
            if let Some(pod) = pod.filter(|pod| pod.node_name.as_ref().is_some_and(|node| sim.kubelets.is_alive(node)))
            {
                act(sim, &pod);
            }
        });
    }

    pub(super) fn start_later(&mut self, pod: &Pod) {
        self.on_pod(self.delays.pod_start, pod, |sim, pod| {
            let node_is_ready =
                pod.node_name.as_ref().and_then(|name| sim.cluster.node(name)).is_some_and(|it| is_ready(it));
            if !node_is_ready || pod.deleted.is_some() || pod.phase != Phase::Pending {
                return;
            }
            let started = Some(sim.now);
            sim.cluster.edit_pod(&ObjectKey::pod(pod), |it| {
                (it.phase, it.ready, it.started) = (Phase::Running, true, started)
            });
            if let Some(run_time) = sim.workloads.set_of(pod).and_then(|set| set.run_time) {
                sim.on_pod(run_time, pod, Self::finish_pod);
            }
        });
    }

    fn finish_pod(&mut self, pod: &Pod) {
        if pod.deleted.is_none() {
            let key = ObjectKey::pod(pod);
            self.cluster.edit_pod(&key, |pod| (pod.phase, pod.ready) = (Phase::Succeeded, false));
            self.cluster.remove(&key);
        }
    }

    /// Deletes gracefully. A second deletion can only shorten the wait.
    pub(super) fn delete_pod(&mut self, key: &ObjectKey, grace: Option<SignedDuration>) {
        let Some(pod) = self.cluster.pod(key).cloned() else { return };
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
        self.on_pod(grace.min(self.delays.pod_stop), pod, |sim, pod| sim.cluster.remove(&ObjectKey::pod(pod)));
    }
}
