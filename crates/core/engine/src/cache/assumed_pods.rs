//! Bindings and deletions that a pod's watch has not shown yet. kube-scheduler calls such a pod
//! "assumed".

use std::sync::Arc;

use joiner_model::{Object, ObjectKey, Pod, Timestamp};
use rustc_hash::FxHashMap;

use super::index::Index;

/// What the engine has done to pods, kept until their watch catches up.
#[derive(Debug, Default)]
pub(super) struct AssumedPods(FxHashMap<ObjectKey, Assumption>);

#[derive(Debug, Default)]
struct Assumption {
    uid: String,
    node: Option<String>,
    deleted: Option<Timestamp>,
}

impl AssumedPods {
    pub fn bind(&mut self, index: &mut Index, key: &ObjectKey, node: Option<&str>) {
        if node.is_some()
            || self
                .0
                .get(key)
                .is_some_and(|assumed| assumed.node.is_some())
        {
            self.assume(index, key, |assumed, pod| {
                assumed.node = node.map(str::to_owned);
                pod.node_name.clone_from(&assumed.node);
            });
        }
    }

    pub fn delete(&mut self, index: &mut Index, key: &ObjectKey, end: Timestamp) {
        if index
            .pod(&key.namespace, &key.name)
            .is_some_and(|pod| pod.deleted.is_none())
        {
            self.assume(index, key, |assumed, pod| {
                assumed.deleted = Some(end);
                pod.deleted = Some(end);
            });
        }
    }

    fn assume(
        &mut self,
        index: &mut Index,
        key: &ObjectKey,
        change: impl FnOnce(&mut Assumption, &mut Pod),
    ) {
        if let Some(mut pod) = index.pod(&key.namespace, &key.name).cloned() {
            let assumed = self.0.entry(key.clone()).or_default();
            assumed.uid.clone_from(&pod.uid);
            change(assumed, Arc::make_mut(&mut pod));
            index.apply(Object::Pod(pod));
        }
    }

    /// Applies the assumptions to a pod from the watch, and drops those that the pod has caught up
    /// with.
    pub fn apply_to(&mut self, key: &ObjectKey, pod: &mut Arc<Pod>) {
        let Some(mut assumed) = self.0.remove(key).filter(|assumed| assumed.uid == pod.uid) else {
            return;
        };
        if pod.node_name.is_some() {
            assumed.node = None;
        }
        if pod.deleted.is_some() {
            assumed.deleted = None;
        }
        if assumed.node.is_some() || assumed.deleted.is_some() {
            let pod = Arc::make_mut(pod);
            pod.node_name = pod.node_name.take().or(assumed.node.clone());
            pod.deleted = pod.deleted.or(assumed.deleted);
            self.0.insert(key.clone(), assumed);
        }
    }

    pub fn forget(&mut self, key: &ObjectKey) {
        self.0.remove(key);
    }
}
