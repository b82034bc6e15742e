//! What users and the outside world do to a cluster.

use std::sync::Arc;

use joiner_model::interruption::NoticeKind;
use joiner_model::{
    Kind, Node, Object, ObjectKey, Pod, PodSpec, Settings, SignedDuration, Workload,
};

use super::Sim;
use crate::workloads::{WorkloadKey, WorkloadState, workload_key};

impl Sim {
    /// Changes the flags of the next controller to start.
    pub fn configure(&mut self, edit: impl FnOnce(&mut Settings)) {
        edit(Arc::make_mut(&mut self.config.settings));
    }

    /// Creates or updates an object as `kubectl apply` does: a stored pool or class keeps its
    /// status and metadata.
    pub fn apply(&mut self, object: impl Into<Object>) {
        let mut object = object.into();
        let stored = self.cluster.get(&object.key()).cloned();
        let uid = self.new_uid();
        let fresh = |held: &mut String| {
            if held.is_empty() {
                held.clone_from(&uid);
            }
        };
        match (&mut object, stored) {
            (Object::NodePool(pool), Some(Object::NodePool(old))) => {
                let pool = Arc::make_mut(pool);
                pool.uid = old.uid.clone();
                pool.generation = old.generation + 1;
                pool.status = old.status.clone();
                pool.annotations = old
                    .annotations
                    .clone()
                    .into_iter()
                    .chain(pool.annotations.clone())
                    .collect();
            }
            (Object::NodeClass(class), Some(Object::NodeClass(old))) => {
                let mut merged = (*old).clone();
                let new = Arc::make_mut(class);
                merged.generation += i64::from(merged.spec != new.spec);
                merged.spec = new.spec.clone();
                merged.annotations.append(&mut new.annotations);
                *new = merged;
            }
            (Object::NodePool(pool), _) => {
                let pool = Arc::make_mut(pool);
                pool.generation = pool.generation.max(1);
                fresh(&mut pool.uid);
            }
            (Object::NodeClass(class), _) => {
                let class = Arc::make_mut(class);
                class.generation = class.generation.max(1);
                fresh(&mut class.uid);
                self.cloud.assume(class);
            }
            (Object::Node(node), _) => fresh(&mut Arc::make_mut(node).uid),
            (Object::NodeClaim(claim), _) => fresh(&mut Arc::make_mut(claim).uid),
            (Object::Pod(pod), None) => {
                let pod = Arc::make_mut(pod);
                fresh(&mut pod.uid);
                self.admit(pod);
            }
            _ => {}
        }
        self.cluster.put(object);
        self.dispatch_changes();
    }

    /// Deletes an object as `kubectl delete --wait=false` does.
    pub fn delete(&mut self, key: &ObjectKey) {
        match key.kind {
            Kind::Pod => self.delete_pod(key, None),
            _ => {
                self.cluster.delete(self.now, key);
            }
        }
        self.dispatch_changes();
    }

    pub fn edit_node(&mut self, name: &str, edit: impl FnOnce(&mut Node)) {
        self.cluster.edit_node(name, edit);
        self.dispatch_changes();
    }

    pub fn edit_pod(&mut self, key: &ObjectKey, edit: impl FnOnce(&mut Pod)) {
        self.cluster.edit_pod(key, edit);
        self.dispatch_changes();
    }

    /// Finds the workloads that `name` or `namespace/name` stands for.
    pub(crate) fn find_workloads(&self, name: &str) -> Vec<WorkloadKey> {
        let (namespace, name) = name
            .split_once('/')
            .map_or((None, name), |(namespace, name)| (Some(namespace), name));
        let named = |(space, owner): &&WorkloadKey| {
            owner.name == name && namespace.is_none_or(|wanted| wanted == space)
        };
        self.workloads.sets.keys().filter(named).cloned().collect()
    }

    fn edit_workloads(&mut self, name: &str, edit: impl Fn(&mut WorkloadState)) {
        for key in self.find_workloads(name) {
            self.workloads.edit(&key, &edit);
        }
    }

    /// Sets a workload's replicas. Like the other methods for workloads, it takes `name` or
    /// `namespace/name`.
    pub fn scale(&mut self, workload: &str, replicas: u32) {
        self.edit_workloads(workload, |set| set.replicas = replicas);
    }

    /// Replaces a workload's pods by those of an edited template, even if the edit changes nothing.
    pub fn roll_out(&mut self, workload: &str, edit: impl Fn(&mut PodSpec)) {
        self.edit_workloads(workload, |set| set.roll(&edit));
    }

    /// Scales a pod's workload down by one, and deletes that particular pod.
    pub fn scale_away(&mut self, key: &ObjectKey) {
        if let Some(set) = self
            .cluster
            .pod(key)
            .and_then(|pod| self.workloads.key_of(pod))
        {
            self.workloads
                .edit(&set, |set| set.replicas = set.replicas.saturating_sub(1));
        }
        self.delete(key);
    }

    /// Starts a Job whose pods each run for `run_time`, and start over if they are evicted.
    pub fn run_job(&mut self, job: impl Into<Workload>, run_time: SignedDuration) {
        let job = Workload {
            kind: "Job".into(),
            ..job.into()
        };
        let key = workload_key(&job);
        self.apply(Object::Workload(job.into()));
        self.workloads
            .edit(&key, |set| set.run_time = Some(run_time));
    }

    /// Has the cloud send an interruption notice for a node's instance, and later do what the
    /// notice says.
    pub fn announce(&mut self, node: &str, kind: NoticeKind) {
        let machine = self
            .cloud
            .machines()
            .find(|machine| machine.node_name == node);
        if let Some(id) = machine.map(|machine| machine.instance.id.clone()) {
            self.announce_instance(&id, kind);
        }
    }

    pub fn announce_instance(&mut self, id: &str, kind: NoticeKind) {
        self.audit.note(id, &kind);
        self.log
            .note_outside(self.now, || format!("{id}: {kind:?}"));
        self.cloud.announce(self.now, id, kind);
    }
}
