//! What the priority cutoff means for pods and DaemonSets.

use crate::{Pod, PodSpec, Settings};

impl Settings {
    /// Whether such a pod gets no new node. A DaemonSet of such pods is a *placeholder*, which holds
    /// room only until a pod preempts it.
    pub fn is_below_cutoff(&self, spec: &PodSpec) -> bool {
        self.priority_cutoff
            .is_some_and(|cutoff| spec.priority < cutoff)
    }

    /// Whether kube-scheduler would preempt the pod of any placeholder DaemonSet for this pod.
    pub fn preempts_placeholders(&self, pod: &Pod) -> bool {
        self.priority_cutoff.is_some() && !self.is_below_cutoff(&pod.spec) && !pod.never_preempts
    }
}
