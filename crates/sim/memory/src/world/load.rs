//! Starts a simulation from a cluster that exists already.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::interruption::NoticeKind;
use joiner_model::{
    CapacityType, Catalog, ClaimStatus, Condition, Conditions, Kind, Labels, Node, NodeClaim,
    NodeTemplate, Object, Phase, Pod, Timestamp, keys,
};

use super::Sim;
use super::stored_deadline::waiting_hooks;
use crate::Machine;
use crate::cluster::as_pod;
use crate::workloads::workload_key;

/// Returns the latest time that these objects mention, which is about when they were dumped.
pub fn dumped_at(objects: &[Object]) -> Option<Timestamp> {
    let times = objects.iter().flat_map(|object| match object {
        Object::Pod(pod) => vec![pod.created, pod.started.unwrap_or_default()],
        Object::Node(node) => node
            .conditions
            .0
            .iter()
            .map(|it| it.since)
            .chain([node.created])
            .collect(),
        Object::NodeClaim(claim) => vec![claim.created],
        _ => Vec::new(),
    });
    times.max().filter(|latest| *latest > Timestamp::UNIX_EPOCH)
}

fn price(catalog: &Catalog, labels: &Labels) -> Option<f64> {
    let name = labels.get(keys::INSTANCE_TYPE)?;
    let kind = catalog.types.iter().find(|kind| kind.name == *name)?;
    let (on_demand, spot) = match labels.get(keys::OS).is_some_and(|os| os == "windows") {
        true => (
            kind.windows_on_demand.unwrap_or(kind.on_demand),
            &kind.windows_spot,
        ),
        false => (kind.on_demand, &kind.spot),
    };
    Some(
        match CapacityType::from_labels(labels).unwrap_or_default() {
            CapacityType::Reserved => 0.0,
            CapacityType::Spot => labels
                .get(keys::ZONE)
                .and_then(|zone| spot.get(zone))
                .copied()
                .unwrap_or(on_demand),
            CapacityType::OnDemand => on_demand,
        },
    )
}

impl Sim {
    /// Adds a dump, or manifests whose workloads have their pods with them. Each Node gets a
    /// running instance, and a Node of a NodePool gets a NodeClaim if it has none.
    pub fn load(&mut self, objects: Vec<Object>) {
        let (pods, mut rest): (Vec<_>, Vec<_>) = objects
            .into_iter()
            .partition(|object| as_pod(object).is_some());
        // Nodes go in after the objects that they refer to, and CSINodes after their Nodes.
        rest.sort_by_cached_key(|object| {
            [Kind::Node, Kind::CsiNode]
                .iter()
                .position(|it| *it == object.key().kind)
        });
        let mut claims = BTreeMap::new();
        let mut workloads = Vec::new();
        for object in rest {
            self.audit.note_stored_deadline(&object);
            match &object {
                Object::NodeClaim(claim) => {
                    claims.extend(claim.status.provider_id.clone().zip(Some(claim.clone())))
                }
                Object::Workload(workload) => workloads.push(workload_key(workload)),
                Object::Node(node) => {
                    let claim = node
                        .provider_id
                        .as_ref()
                        .and_then(|id| claims.get(id))
                        .cloned();
                    self.load_node((**node).clone(), claim);
                    continue;
                }
                _ => {}
            }
            self.apply(object);
        }
        let unfinished = || {
            pods.iter()
                .filter_map(as_pod)
                .filter(|pod| !pod.is_finished())
        };
        self.workloads.adopt(unfinished(), workloads.into_iter());
        unfinished().for_each(|pod| self.apply(Object::Pod(pod.clone())));
    }

    /// Fits a loaded pod to this cluster: it becomes Pending if its node is missing, and otherwise
    /// goes on starting or terminating.
    pub(super) fn admit(&mut self, pod: &mut Pod) {
        if pod.created == Timestamp::UNIX_EPOCH {
            pod.created = self.now;
        }
        if pod
            .node_name
            .as_ref()
            .is_none_or(|node| self.cluster.node(node).is_none())
        {
            pod.node_name = None;
            pod.phase = Phase::Pending;
            pod.ready = false;
            pod.started = None;
        } else if let Some(deleted) = pod.deleted {
            self.stop_later(pod, deleted.duration_since(self.now));
        } else if pod.phase == Phase::Pending {
            self.start_later(pod);
        }
    }

    /// Adds one running node with its instance. A node of a NodePool gets a NodeClaim if `claim` is
    /// `None`.
    pub fn load_node(&mut self, mut node: Node, claim: Option<Arc<NodeClaim>>) {
        if node.created == Timestamp::UNIX_EPOCH {
            node.created = self.now;
        }
        if node.conditions.get("Ready").is_none() {
            node.conditions
                .0
                .extend(true_conditions(&["Ready"], node.created).0);
        }
        let claim = claim.or_else(|| self.claim_for(&mut node));
        let mut machine = Machine::behind(
            &node,
            price(&self.cloud.catalog, &node.labels).unwrap_or(0.0),
            self.now,
        );
        match &claim {
            Some(claim) => self.fill_in_from_class(&mut machine, claim),
            // With the tag and no NodeClaim, garbage collection would take the instance for a leak.
            None => {
                machine.instance.tags.remove(keys::NODE_POOL);
            }
        }
        self.kubelets.assume_settled(&node.name);
        let id = machine.instance.id.clone();
        self.cloud.add_machine(machine);
        // A hook that the cloud did not know would count as over, and end the drain at once.
        for hook in waiting_hooks(&node.annotations) {
            (self.cloud).announce(self.now, &id, NoticeKind::GroupTerminating(hook));
        }
        self.apply(Object::Node(node.into()));
    }

    /// Gives the instance what its EC2NodeClass would have launched it with, so that nothing
    /// unknown counts as drift.
    fn fill_in_from_class(&self, machine: &mut Machine, claim: &NodeClaim) {
        let instance = &mut machine.instance;
        instance
            .tags
            .insert(joiner_model::cloud::CLAIM_TAG.into(), claim.name.clone());
        let Some(resolved) = self
            .cluster
            .class(&claim.template.node_class)
            .map(|it| self.cloud.resolve(it))
        else {
            return;
        };
        let status = resolved.status;
        let image = status
            .image_for(&claim.labels)
            .map(|image| image.id.clone());
        instance.image_id = claim.status.image_id.clone().or(image).unwrap_or_default();
        instance.subnet_id = status
            .subnets
            .into_iter()
            .find(|it| it.zone == instance.zone)
            .unwrap_or_default()
            .id;
        instance.security_group_ids = status
            .security_groups
            .into_iter()
            .map(|group| group.id)
            .collect();
        instance.instance_profile = status.instance_profile;
        instance.placement_group_id = resolved.placement_group_id;
    }

    /// Makes up and stores the NodeClaim that the node's pool would have had for it.
    fn claim_for(&mut self, node: &mut Node) -> Option<Arc<NodeClaim>> {
        let pool = self
            .cluster
            .pool(node.labels.get(keys::NODE_POOL)?)?
            .clone();
        let serial = self.cluster.next_version();
        let zone = node.labels.get(keys::ZONE).map_or("", String::as_str);
        let made_up = format!("aws:///{zone}/i-1{serial:016x}");
        node.provider_id = node
            .provider_id
            .take()
            .filter(|id| joiner_model::cloud::instance_id(id).is_some())
            .or(Some(made_up));
        node.labels.extend(
            self.labels_of_type(node, &pool.template.node_class)
                .into_iter()
                .filter(|(key, _)| !node.labels.contains_key(key))
                .collect::<Vec<_>>(),
        );
        let labels = node
            .labels
            .clone()
            .into_iter()
            .filter(|(key, _)| key != keys::HOSTNAME)
            .collect();
        node.labels
            .extend([keys::REGISTERED, keys::INITIALIZED].map(|key| (key.into(), "true".into())));
        node.finalizer = true;
        let claim = Arc::new(NodeClaim {
            name: format!("{}-{serial}", pool.name),
            generation: 1,
            labels,
            created: node.created,
            finalizer: true,
            pool_uid: Some(pool.uid.clone()),
            template: NodeTemplate {
                labels: Labels::new(),
                annotations: Labels::new(),
                ..pool.template.clone()
            },
            status: ClaimStatus {
                node_name: Some(node.name.clone()),
                provider_id: node.provider_id.clone(),
                capacity: node.capacity.clone(),
                allocatable: node.allocatable.clone(),
                conditions: true_conditions(
                    &["Launched", "Registered", "Initialized", "Ready"],
                    node.created,
                ),
                ..ClaimStatus::default()
            },
            ..NodeClaim::default()
        });
        self.apply(Object::NodeClaim(claim.clone()));
        Some(claim)
    }

    /// Returns the labels that registration would have given a node of this type and class.
    fn labels_of_type(&self, node: &Node, class: &str) -> Labels {
        let known = self
            .cluster
            .class(class)
            .zip(node.labels.get(keys::INSTANCE_TYPE));
        let mut labels = known
            .and_then(|(class, name)| self.cloud.machine_type(class, name))
            .unwrap_or_default()
            .labels;
        labels.insert(keys::NODE_CLASS.into(), class.into());
        labels.insert(
            keys::CAPACITY_TYPE.into(),
            CapacityType::OnDemand.to_string(),
        );
        labels
    }
}

/// Builds conditions of these types that are all true.
fn true_conditions(kinds: &[&str], since: Timestamp) -> Conditions {
    let condition = |kind: &&str| Condition {
        kind: (*kind).into(),
        reason: (*kind).into(),
        status: Some(true),
        since,
        observed_generation: 1,
        ..Condition::default()
    };
    Conditions(kinds.iter().map(condition).collect())
}
