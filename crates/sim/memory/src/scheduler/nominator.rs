//! The pods that have preempted others and wait for them to go. Their room is kept from every pod
//! that does not outrank them, or the victims' successors would take it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{ObjectKey, Pod, PodSpec, Resources};

use crate::cluster::NodeInfo;

/// The nominated pods of each node, and the node of each such pod.
#[derive(Default)]
pub struct Nominator {
    by_node: BTreeMap<String, BTreeMap<ObjectKey, Arc<PodSpec>>>,
    by_pod: BTreeMap<ObjectKey, String>,
}

impl Nominator {
    /// Sets or ends a pod's nomination. Returns whether that frees room on a node.
    pub fn set(&mut self, key: &ObjectKey, nomination: Option<(&str, &Pod)>) -> bool {
        let old = self.by_pod.remove(key);
        if let Some(pods) = old.as_ref().and_then(|node| self.by_node.get_mut(node)) {
            pods.remove(key);
        }
        if let Some((node, pod)) = nomination {
            self.by_pod.insert(key.clone(), node.to_owned());
            let pods = self.by_node.entry(node.to_owned()).or_default();
            pods.insert(key.clone(), pod.spec.clone());
        }
        old.is_some_and(|old| nomination.is_none_or(|(node, _)| node != old))
    }

    /// Returns how much of a node is taken, as far as this pod is concerned.
    pub fn requested<'a>(&self, info: &'a NodeInfo, pod: &Pod) -> Cow<'a, Resources> {
        let mut requested = Cow::Borrowed(&info.requested);
        let nominated = self.by_node.get(&info.node.name).into_iter().flatten();
        for (_, other) in nominated.filter(|(_, other)| other.priority >= pod.spec.priority) {
            *requested.to_mut() += &other.requests;
        }
        requested
    }
}
