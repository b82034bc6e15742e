//! What the priority cutoff means for pods and DaemonSets.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::sync::Arc;

use crate::{Pod, PodSpec, Settings, Snapshot};

impl Settings {
    /// Whether such a pod gets no new node. A DaemonSet of such pods is a *placeholder*, which holds
    /// room only until a pod preempts it.
    pub fn is_below_cutoff(&self, spec: &PodSpec) -> bool {
        self.priority_cutoff
            .is_some_and(|cutoff| spec.priority < cutoff)
    }
}

/// Tells the pods for which kube-scheduler would preempt the pod of any placeholder DaemonSet.
pub struct Preemptors<'a> {
    snapshot: &'a Snapshot,
    /// One pod of each kind, lowest priority first. Only a pod with an affinity needs it.
    by_priority: OnceCell<Vec<&'a Pod>>,
}

impl<'a> Preemptors<'a> {
    pub fn of(snapshot: &'a Snapshot) -> Self {
        Self {
            snapshot,
            by_priority: OnceCell::new(),
        }
    }

    pub fn includes(&self, pod: &Pod) -> bool {
        let settings = &self.snapshot.settings;
        settings.priority_cutoff.is_some()
            && !settings.is_below_cutoff(&pod.spec)
            && !pod.never_preempts
            && !self.may_need_a_lower_pod(pod)
    }

    /// kube-scheduler preempts on a node only if the pod could run there with every pod of a lower
    /// priority gone, and an affinity for one of those rules that out.
    fn may_need_a_lower_pod(&self, pod: &Pod) -> bool {
        !pod.spec.affinity.is_empty()
            && (self.by_priority().iter())
                .take_while(|other| other.spec.priority < pod.spec.priority)
                .any(|other| pod.may_need(other))
    }

    fn by_priority(&self) -> &[&'a Pod] {
        self.by_priority.get_or_init(|| {
            let running = self.snapshot.state_nodes.iter().flat_map(|node| &node.pods);
            let mut seen = HashSet::new();
            let mut pods: Vec<_> = (running.chain(&self.snapshot.pending))
                .map(Arc::as_ref)
                .filter(|pod| !pod.is_finished())
                .filter(|pod| seen.insert((Arc::as_ptr(&pod.spec), &pod.namespace)))
                .collect();
            pods.sort_by_key(|pod| pod.spec.priority);
            pods
        })
    }
}

impl Pod {
    /// Whether `other` may be what satisfies this pod's required affinity. A namespace selector is
    /// taken to select every namespace.
    pub fn may_need(&self, other: &Pod) -> bool {
        !self.spec.affinity.is_empty()
            && self.spec.affinity.iter().all(|term| {
                let in_scope = term.namespace_selector.is_some()
                    || term.namespaces.contains(&other.namespace)
                    || (term.namespaces.is_empty() && self.namespace == other.namespace);
                in_scope && term.selector.matches(&other.spec.labels)
            })
    }
}
