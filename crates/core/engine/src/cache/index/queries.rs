//! Reading the index. Everything comes in the order of its names.

use std::sync::Arc;

use joiner_model::cloud::Instance;
use joiner_model::{
    DaemonSet, Kind, Node, NodeClaim, NodeClass, NodePool, Object, ObjectKey, Owner, Pod, PodDisruptionBudget,
    Settings, Storage, VolumeAttachment, Workload,
};

use super::{Index, StateNodeId, instance_key};

impl Index {
    pub fn settings(&self) -> &Arc<Settings> {
        &self.settings
    }

    /// Grows whenever a record changes.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn get(&self, key: &ObjectKey) -> Option<Object> {
        match key.kind {
            Kind::Pod => self.pod(&key.namespace, &key.name).cloned().map(Object::Pod),
            Kind::Node => self.node(&key.name).cloned().map(Object::Node),
            Kind::NodeClaim => self.claim(&key.name).cloned().map(Object::NodeClaim),
            Kind::NodePool => self.pool(&key.name).cloned().map(Object::NodePool),
            Kind::NodeClass => self.class(&key.name).cloned().map(Object::NodeClass),
            _ => self.others.get(key).cloned(),
        }
    }

    pub(crate) fn keys(&self, kind: Kind) -> Vec<ObjectKey> {
        let key = |name: &String| ObjectKey::global(kind, name);
        let mut keys: Vec<_> = match kind {
            Kind::Pod => self.pods.values().map(|pod| ObjectKey::pod(pod)).collect(),
            Kind::Node => self.nodes.keys().map(key).collect(),
            Kind::NodeClaim => self.claims.keys().map(key).collect(),
            Kind::NodePool => self.pools.keys().map(key).collect(),
            Kind::NodeClass => self.classes.keys().map(key).collect(),
            _ => self.objects(kind).map(Object::key).collect(),
        };
        keys.sort_unstable();
        keys
    }

    /// Those of any kind but pods, nodes, claims, pools and classes.
    pub fn objects(&self, kind: Kind) -> impl Iterator<Item = &Object> {
        let from_first = self.others.range(ObjectKey::global(kind, "")..);
        from_first.take_while(move |(key, _)| key.kind == kind).map(|(_, object)| object)
    }

    pub fn pod(&self, namespace: &str, name: &str) -> Option<&Arc<Pod>> {
        self.pods.get(format!("{namespace}/{name}").as_str())
    }

    /// Finished ones too.
    pub fn pods_on(&self, node: &str) -> impl Iterator<Item = &Arc<Pod>> + use<'_> {
        self.pods_by_node.get(node).into_iter().flat_map(|pods| pods.values())
    }

    pub fn unbound(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.unbound.values()
    }

    /// The pods that need a plan: unschedulable, or on a node that is being emptied, and promised to no machine.
    pub fn waiting(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.waiting.values()
    }

    pub fn node(&self, name: &str) -> Option<&Arc<Node>> {
        self.nodes.get(name).map(|entry| &entry.node)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.nodes.values().map(|entry| &entry.node)
    }

    pub fn claim(&self, name: &str) -> Option<&Arc<NodeClaim>> {
        self.claims.get(name).map(|entry| &entry.claim)
    }

    pub fn claims(&self) -> impl Iterator<Item = &Arc<NodeClaim>> {
        self.claims.values().map(|entry| &entry.claim)
    }

    pub fn node_of(&self, claim: &NodeClaim) -> Option<&Arc<Node>> {
        self.node_by_instance(instance_key(claim.status.provider_id.as_ref())?)
    }

    pub fn claim_of(&self, node: &Node) -> Option<&Arc<NodeClaim>> {
        self.claim_by_instance(instance_key(node.provider_id.as_ref())?)
    }

    pub fn node_by_instance(&self, id: &str) -> Option<&Arc<Node>> {
        self.node(self.node_by_instance.get(id)?)
    }

    pub fn claim_by_instance(&self, id: &str) -> Option<&Arc<NodeClaim>> {
        self.claim(self.claim_by_instance.get(id)?)
    }

    /// As it was launched or last listed. Unknown for the first moments after a start.
    pub fn instance_of(&self, claim: &NodeClaim) -> Option<&Instance> {
        self.instances.get(instance_key(claim.status.provider_id.as_ref())?)
    }

    pub fn claim_and_node(&self, id: &StateNodeId) -> (Option<&Arc<NodeClaim>>, Option<&Arc<Node>>) {
        match id {
            StateNodeId::Claim(name) => (self.claim(name), self.claim(name).and_then(|claim| self.node_of(claim))),
            StateNodeId::Node(name) => (self.node(name).and_then(|node| self.claim_of(node)), self.node(name)),
        }
    }

    /// The machine that a host's name stands for: a node's, or a claim's.
    pub fn state_node_id(&self, state_node: &str) -> Option<StateNodeId> {
        match self.node(state_node) {
            Some(node) => Some(match self.claim_of(node) {
                Some(claim) => StateNodeId::Claim(claim.name.clone()),
                None => StateNodeId::Node(node.name.clone()),
            }),
            None => self.claim(state_node).map(|claim| StateNodeId::Claim(claim.name.clone())),
        }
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
        self.objects(Kind::DaemonSet).filter_map(|object| match object {
            Object::DaemonSet(set) => Some(set),
            _ => None,
        })
    }

    pub fn workload(&self, namespace: &str, owner: &Owner) -> Option<&Arc<Workload>> {
        match self.others.get(&ObjectKey::new(Kind::of_workload(&owner.kind)?, namespace, &owner.name))? {
            Object::Workload(workload) => Some(workload),
            _ => None,
        }
    }

    /// The PodDisruptionBudgets that cover a pod.
    pub fn pdbs_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Arc<PodDisruptionBudget>> {
        let from_first = self.others.range(ObjectKey::new(Kind::PodDisruptionBudget, &pod.namespace, "")..);
        let in_namespace = from_first.map_while(|(_, object)| match object {
            Object::PodDisruptionBudget(budget) if budget.namespace == pod.namespace => Some(budget),
            _ => None,
        });
        in_namespace.filter(|budget| budget.selector.matches(&pod.spec.labels))
    }

    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    pub fn attachments_on(&self, node: &str) -> impl Iterator<Item = &VolumeAttachment> + use<'_> {
        self.attachments_by_node.get(node).into_iter().flat_map(|attachments| attachments.values())
    }
}
