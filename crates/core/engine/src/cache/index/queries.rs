//! Looking objects up. Every list comes in the order of its objects' names.

use std::sync::Arc;

use joiner_model::cloud::Instance;
use joiner_model::{
    DaemonSet, Kind, Node, NodeClaim, NodeClass, NodePool, Object, ObjectKey, Owner, Pod,
    PodDisruptionBudget, Settings, Storage, VolumeAttachment, Workload,
};

use super::{Index, StateNodeId};

impl Index {
    pub fn settings(&self) -> &Arc<Settings> {
        &self.settings
    }

    /// Returns a number that grows whenever a record changes.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn get(&self, key: &ObjectKey) -> Option<Object> {
        match key.kind {
            Kind::Pod => self
                .pod(&key.namespace, &key.name)
                .cloned()
                .map(Object::Pod),
            Kind::Node => self.node(&key.name).cloned().map(Object::Node),
            Kind::NodeClaim => self.claim(&key.name).cloned().map(Object::NodeClaim),
            Kind::NodePool => self.pool(&key.name).cloned().map(Object::NodePool),
            Kind::NodeClass => self.class(&key.name).cloned().map(Object::NodeClass),
            _ => self.objects.get(key).cloned(),
        }
    }

    pub(crate) fn keys(&self, kind: Kind) -> Vec<ObjectKey> {
        let key = |name: &String| ObjectKey::global(kind, name);
        let mut keys: Vec<_> = match kind {
            Kind::Pod => self.pods.all().map(|pod| ObjectKey::pod(pod)).collect(),
            Kind::Node => self.nodes().map(|node| key(&node.name)).collect(),
            Kind::NodeClaim => self.claims().map(|claim| key(&claim.name)).collect(),
            Kind::NodePool => self.pools.keys().map(key).collect(),
            Kind::NodeClass => self.classes.keys().map(key).collect(),
            _ => self.objects(kind).map(Object::key).collect(),
        };
        keys.sort_unstable();
        keys
    }

    /// Lists the objects of any kind but Pod, Node, NodeClaim, NodePool and EC2NodeClass.
    pub fn objects(&self, kind: Kind) -> impl Iterator<Item = &Object> {
        self.objects.of_kind(kind)
    }

    pub fn pod(&self, namespace: &str, name: &str) -> Option<&Arc<Pod>> {
        self.pods.get(&format!("{namespace}/{name}"))
    }

    pub(crate) fn all_pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.all()
    }

    /// Lists the pods that are bound to a node, including those that have finished.
    pub fn pods_on(&self, node: &str) -> impl Iterator<Item = &Arc<Pod>> + use<'_> {
        self.pods
            .on_node(node)
            .into_iter()
            .flat_map(|pods| pods.values())
    }

    pub fn unbound(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.unbound().values()
    }

    /// Lists the pods that need a plan. They are unschedulable or on a node that is being drained,
    /// and not nominated.
    pub fn waiting(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.waiting.values()
    }

    /// Returns whether a pod that is to move to this node could preempt another. Its successor would
    /// do that at once if it found the node closed, long before Joiner could bind it.
    pub(crate) fn awaits_preemptor(&self, id: &StateNodeId) -> bool {
        let lowest = self.pods.lowest_priority().unwrap_or(i32::MAX);
        self.nominated_pods(id)
            .any(|pod| pod.node_name.is_some() && !pod.never_preempts && pod.spec.priority > lowest)
    }

    pub fn node(&self, name: &str) -> Option<&Arc<Node>> {
        self.nodes.node_entry(name).map(|entry| &entry.node)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.nodes.node_entries().map(|entry| &entry.node)
    }

    pub fn claim(&self, name: &str) -> Option<&Arc<NodeClaim>> {
        self.nodes.claim_entry(name).map(|entry| &entry.claim)
    }

    pub fn claims(&self) -> impl Iterator<Item = &Arc<NodeClaim>> {
        self.nodes.claim_entries().map(|entry| &entry.claim)
    }

    pub fn node_of(&self, claim: &NodeClaim) -> Option<&Arc<Node>> {
        self.nodes.node_of(claim)
    }

    pub fn claim_of(&self, node: &Node) -> Option<&Arc<NodeClaim>> {
        self.nodes.claim_of(node)
    }

    pub fn node_by_instance(&self, id: &str) -> Option<&Arc<Node>> {
        self.nodes.node_by_instance(id)
    }

    pub fn claim_by_instance(&self, id: &str) -> Option<&Arc<NodeClaim>> {
        self.nodes.claim_by_instance(id)
    }

    /// Returns the instance as it was launched or last listed. It is unknown for the first moments
    /// after a start.
    pub fn instance_of(&self, claim: &NodeClaim) -> Option<&Instance> {
        self.nodes.instance_of(claim)
    }

    pub fn claim_and_node(
        &self,
        id: &StateNodeId,
    ) -> (Option<&Arc<NodeClaim>>, Option<&Arc<Node>>) {
        match id {
            StateNodeId::Claim(name) => (
                self.claim(name),
                self.claim(name).and_then(|claim| self.node_of(claim)),
            ),
            StateNodeId::Node(name) => (
                self.node(name).and_then(|node| self.claim_of(node)),
                self.node(name),
            ),
        }
    }

    /// Returns the state node that has a Node or, failing that, a NodeClaim of this name.
    pub fn state_node_id(&self, name: &str) -> Option<StateNodeId> {
        let Some(node) = self.node(name) else {
            return self
                .claim(name)
                .map(|claim| StateNodeId::Claim(claim.name.clone()));
        };
        Some(match self.claim_of(node) {
            Some(claim) => StateNodeId::Claim(claim.name.clone()),
            None => StateNodeId::Node(node.name.clone()),
        })
    }

    pub fn pool(&self, name: &str) -> Option<&Arc<NodePool>> {
        self.pools.get(name)
    }

    pub fn pools(&self) -> impl Iterator<Item = &Arc<NodePool>> {
        self.pools.values()
    }

    pub fn class(&self, name: &str) -> Option<&Arc<NodeClass>> {
        self.classes.get(name)
    }

    pub fn classes(&self) -> impl Iterator<Item = &Arc<NodeClass>> {
        self.classes.values()
    }

    pub fn daemon_sets(&self) -> impl Iterator<Item = &DaemonSet> {
        self.objects(Kind::DaemonSet)
            .filter_map(|object| match object {
                Object::DaemonSet(set) => Some(set),
                _ => None,
            })
    }

    pub fn workload(&self, namespace: &str, owner: &Owner) -> Option<&Arc<Workload>> {
        match self.objects.get(&ObjectKey::new(
            Kind::of_workload(&owner.kind)?,
            namespace,
            &owner.name,
        ))? {
            Object::Workload(workload) => Some(workload),
            _ => None,
        }
    }

    /// Lists the PodDisruptionBudgets that cover a pod.
    pub fn pdbs_of<'a>(
        &'a self,
        pod: &'a Pod,
    ) -> impl Iterator<Item = &'a Arc<PodDisruptionBudget>> {
        self.objects
            .in_namespace(Kind::PodDisruptionBudget, &pod.namespace)
            .filter_map(|object| match object {
                Object::PodDisruptionBudget(pdb) if pdb.selector.matches(&pod.spec.labels) => {
                    Some(pdb)
                }
                _ => None,
            })
    }

    pub fn storage(&self) -> &Storage {
        self.objects.storage()
    }

    pub fn attachments_on(&self, node: &str) -> impl Iterator<Item = &VolumeAttachment> + use<'_> {
        self.objects.attachments_on(node)
    }
}
