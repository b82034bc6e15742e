//! One side of a diff, and the variants of it that the effect is worked out on: after its workloads
//! have rolled out, without its nodes, or with planned nodes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use joiner_engine::Index;
use joiner_model::{
    Catalog, ClaimStatus, Condition, ConditionType, Conditions, DaemonSet, Node, NodeClaim, Object,
    ObjectKey, Owner, Phase, PlannedNode, Pod, Requirement, Settings, Timestamp, Workload, keys,
};

/// The objects, settings and catalogue of a cluster, before or after the change.
#[derive(Debug, Clone)]
pub struct DiffSide {
    pub catalog: Arc<Catalog>,
    pub settings: Arc<Settings>,
    pub objects: Vec<Object>,
}

impl DiffSide {
    pub(super) fn index(&self) -> Index {
        Index::of(
            self.catalog.clone(),
            self.settings.clone(),
            self.objects.iter().cloned(),
        )
    }

    pub(super) fn with(&self, objects: impl IntoIterator<Item = Object>) -> Self {
        Self {
            catalog: self.catalog.clone(),
            settings: self.settings.clone(),
            objects: objects.into_iter().collect(),
        }
    }

    /// Returns this side without the nodes of its NodePools, so that their pods are planned from
    /// scratch.
    pub(super) fn without_nodes(&self) -> Self {
        let index = self.index();
        let is_pooled = |name: &str| {
            index
                .node(name)
                .is_some_and(|node| index.claim_of(node).is_some())
        };
        self.with(self.objects.iter().filter_map(|object| match object {
            Object::NodeClaim(_) => None,
            Object::Node(node) if is_pooled(&node.name) => None,
            Object::Pod(pod) if pod.node_name.as_deref().is_some_and(is_pooled) => {
                if pod.is_movable() {
                    Some(Object::Pod(Arc::new(unbound(pod))))
                } else {
                    None
                }
            }
            other => Some(other.clone()),
        }))
    }

    /// Returns this side with its pods as they would be once its workloads have rolled out from
    /// those of `before`.
    pub(super) fn rolled_out(&self, before: &Index) -> Self {
        let after = self.index();
        let mut counts = HashMap::<_, u32>::new();
        self.with(self.objects.iter().filter_map(|object| {
            let Object::Pod(pod) = object else {
                return Some(object.clone());
            };
            if !pod.is_movable() {
                return Some(object.clone());
            }
            let Some(old) = workload_of(before, pod) else {
                return Some(object.clone());
            };
            let new = after.workload(&old.namespace, &owner(old))?;
            let count = counts.entry(Arc::as_ptr(new)).or_default();
            *count += 1;
            if new.replicas < old.replicas && *count > new.replicas {
                return None;
            }
            let renewed = || {
                Object::Pod(Arc::new(Pod {
                    spec: new.template.clone(),
                    ..unbound(pod)
                }))
            };
            Some(if new.template == old.template {
                object.clone()
            } else {
                renewed()
            })
        }))
    }

    /// Returns this side with the planned nodes running, and their pods bound to them.
    pub(super) fn launched(&self, nodes: &[PlannedNode], now: Timestamp) -> Self {
        let index = self.index();
        let placed: HashSet<_> = nodes
            .iter()
            .flat_map(|node| &node.pods)
            .map(|pod| ObjectKey::pod(pod))
            .collect();
        // A PodDisruptionBudget in a manifest has no status, and would seem to allow no eviction.
        let kept = self.objects.iter().filter(|it| {
            !matches!(it, Object::PodDisruptionBudget(_)) && !placed.contains(&it.key())
        });
        self.with(
            kept.cloned().chain(
                nodes
                    .iter()
                    .filter_map(|node| objects_of(&index, node, now))
                    .flatten(),
            ),
        )
    }
}

fn unbound(pod: &Pod) -> Pod {
    Pod {
        node_name: None,
        phase: Phase::Pending,
        ready: false,
        started: None,
        ..pod.clone()
    }
}

fn owner(workload: &Workload) -> Owner {
    Owner {
        kind: workload.kind.clone(),
        name: workload.name.clone(),
    }
}

/// Returns a pod's Deployment if it has one, or else its own controller. A dump may lack the
/// ReplicaSet between them.
pub(super) fn workload_of<'a>(index: &'a Index, pod: &Pod) -> Option<&'a Arc<Workload>> {
    let own = pod.owner.as_ref()?;
    let Some(direct) = index.workload(&pod.namespace, own) else {
        if own.kind != "ReplicaSet" {
            return None;
        }
        let name = own.name.rsplit_once('-')?.0.to_owned();
        return index.workload(
            &pod.namespace,
            &Owner {
                kind: "Deployment".to_owned(),
                name,
            },
        );
    };
    direct
        .owner
        .as_ref()
        .and_then(|owner| index.workload(&pod.namespace, owner))
        .or(Some(direct))
}

/// Returns the Node that a planned node would register as.
pub(super) fn node_of(index: &Index, planned: &PlannedNode) -> Option<Node> {
    let pool = index.pool(&planned.pool)?;
    let types = index.supply_of(pool).types;
    let instance_type = types.iter().find(|it| it.name == planned.instance_type)?;
    let mut labels = planned.labels(pool, instance_type);
    labels.insert(keys::INITIALIZED.to_owned(), "true".to_owned());
    Some(Node {
        name: planned.name.clone(),
        labels,
        annotations: pool.template.annotations.clone(),
        provider_id: Some(format!(
            "aws:///{}/i-{}",
            planned.offering.zone, planned.name
        )),
        taints: pool.template.taints.clone(),
        capacity: instance_type.capacity.clone(),
        allocatable: planned.allocatable.clone(),
        conditions: all_true(&[ConditionType::Ready]),
        ..Node::default()
    })
}

fn all_true(kinds: &[ConditionType]) -> Conditions {
    let holds = |kind: &ConditionType| Condition {
        kind: kind.to_string(),
        status: Some(true),
        ..Condition::default()
    };
    Conditions(kinds.iter().map(holds).collect())
}

/// Returns the NodeClaim, the Node and the bound pods of a planned node.
fn objects_of(index: &Index, planned: &PlannedNode, now: Timestamp) -> Option<Vec<Object>> {
    let node = node_of(index, planned)?;
    let template = &index.pool(&planned.pool)?.template;
    let status = ClaimStatus {
        node_name: Some(node.name.clone()),
        provider_id: node.provider_id.clone(),
        image_id: index
            .class(&template.node_class)?
            .status
            .image_for(&node.labels)
            .map(|image| image.id.clone()),
        conditions: all_true(&[
            ConditionType::Launched,
            ConditionType::Registered,
            ConditionType::Initialized,
        ]),
        ..ClaimStatus::default()
    };
    let name = node.name.clone();
    let labels = node.labels.clone();
    let claim = NodeClaim {
        name,
        labels,
        created: now,
        template: template.clone(),
        status,
        ..NodeClaim::default()
    };
    let daemons = index
        .daemon_sets()
        .filter(|set| runs_on(set, &node))
        .map(|set| daemon_pod(set, &node));
    let own = planned
        .pods
        .iter()
        .filter(|pod| index.pod(&pod.namespace, &pod.name).is_some());
    let pods = own.map(|pod| Pod::clone(pod)).chain(daemons).map(|pod| {
        Object::Pod(Arc::new(Pod {
            node_name: Some(node.name.clone()),
            phase: Phase::Running,
            ready: true,
            ..pod
        }))
    });
    Some(
        [
            Object::NodeClaim(Arc::new(claim)),
            Object::Node(Arc::new(node.clone())),
        ]
        .into_iter()
        .chain(pods)
        .collect(),
    )
}

pub(super) fn runs_on(set: &DaemonSet, node: &Node) -> bool {
    joiner_engine::daemon_runs_on(set, &node.labels, &node.taints)
}

/// Returns a DaemonSet's pod for this node. It is pinned to the node, as the DaemonSet controller
/// does it, but not bound yet.
pub(super) fn daemon_pod(set: &DaemonSet, node: &Node) -> Pod {
    let mut spec = set.spec.clone();
    Arc::make_mut(&mut spec)
        .node_selector
        .0
        .push(Requirement::equals(keys::HOSTNAME, &node.name));
    Pod {
        namespace: set.namespace.clone(),
        name: format!("{}-{}", set.name, node.name),
        spec,
        owner: Some(Arc::new(Owner {
            kind: "DaemonSet".to_owned(),
            name: set.name.clone(),
        })),
        ..Pod::default()
    }
}
