//! Compact records of the cluster, which are updated for each event and never rebuilt.
//!
//! A NodeClaim and its Node are joined by their instance's id. Together, or either alone, they are
//! a state node, as in Karpenter. A pod that needs room may be nominated for a state node. State
//! nodes and instance types are worked out when a snapshot asks for them, and are kept until
//! something that they depend on changes.
//!
//! [`Index`] is made of small indexes, each of which keeps its own maps consistent: `pods`,
//! `nodes`, `objects`, `nominations`, `launches`, `instance_types` and `unavailable_offerings`. The other
//! modules hold what needs several of them.

mod changes;
mod daemon_sets;
mod instance_types;
mod launch_candidates;
mod launches;
mod node_pools;
mod nodes;
mod nominate;
mod nominations;
mod objects;
mod pod_shape;
mod pods;
mod queries;
mod reservations;
mod snapshot;
mod state_nodes;
mod unavailable_offerings;
mod waiting;

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::cloud::Instance;
use joiner_model::{
    Catalog, Devices, Kind, Node, NodeClaim, NodeClass, NodePool, Object, ObjectKey, Settings,
    Storage, keys,
};

pub(crate) use self::changes::Changes;
pub use self::daemon_sets::daemon_runs_on;
pub(crate) use self::daemon_sets::{awaits_daemon, blocks_daemon, needs_landing};
use self::instance_types::InstanceTypeIndex;
pub(crate) use self::instance_types::InstanceTypes;
use self::launches::LaunchIndex;
pub(crate) use self::launches::{
    FutileLaunch, Trial, WorkloadKey, awaits_taint, has_missed_initialization, has_served,
    restore_preferences,
};
pub(crate) use self::node_pools::pool_usage;
pub use self::node_pools::preflight_subject;
use self::nodes::NodeIndex;
pub use self::nodes::{StateNodeId, is_initialized, is_landing, is_ready};
pub(crate) use self::nodes::{has_landing_cordon, has_lasting_cordon};
pub(crate) use self::nodes::{is_foreign, is_tainted};
use self::nominations::NominationIndex;
use self::objects::ObjectIndex;
pub(crate) use self::pod_shape::PodShape;
use self::pods::PodIndex;
use self::reservations::ReservationIndex;
use self::unavailable_offerings::UnavailableOfferingCache;
pub(crate) use self::unavailable_offerings::{in_shifted_zone, zone_offering};

/// Everything that the engine knows about the cluster. Commands that work offline build one from
/// files.
#[derive(Debug, Default)]
pub struct Index {
    settings: Arc<Settings>,
    /// These settings come from flags, and hold while there is no settings ConfigMap.
    flag_settings: Arc<Settings>,
    binding_denied: bool,
    /// An EC2NodeClass launches nothing until its status says that it can.
    needs_class_status: bool,
    revision: u64,
    changes: Changes,

    pods: PodIndex,
    nodes: NodeIndex,
    objects: ObjectIndex,
    pub(crate) nominations: NominationIndex,
    pub(crate) launches: LaunchIndex,
    pools: BTreeMap<String, Arc<NodePool>>,
    /// This says why plans leave out each NodePool whose last NodeClaim was not stored.
    refused_pools: BTreeMap<String, String>,
    classes: BTreeMap<String, Arc<NodeClass>>,
    instance_types: InstanceTypeIndex,
    reservations: ReservationIndex,
    unavailable_offerings: UnavailableOfferingCache,
    /// This has the id of each EC2NodeClass's placement group, for which its status has no field.
    placement_groups: BTreeMap<String, String>,
}

impl Index {
    pub fn new(catalog: Arc<Catalog>, settings: Arc<Settings>) -> Self {
        let instance_types = InstanceTypeIndex::new(catalog);
        Self {
            flag_settings: settings.clone(),
            settings,
            instance_types,
            ..Self::default()
        }
    }

    /// Indexes a cluster as it stands. Booting nodes keep the pods that they were launched for.
    pub fn of(
        catalog: Arc<Catalog>,
        settings: Arc<Settings>,
        objects: impl IntoIterator<Item = Object>,
    ) -> Self {
        let mut index = Self::new(catalog, settings);
        for object in objects {
            index.apply(object);
        }
        let booting = index
            .claims()
            .filter(|claim| !index.is_open_to_scheduler(&StateNodeId::Claim(claim.name.clone())));
        for claim in booting.cloned().collect::<Vec<_>>() {
            index.restore_nominations(&claim);
        }
        index.fill_vacant_nominations();
        index
    }

    /// Adds an object, or replaces the one of the same name.
    pub fn apply(&mut self, object: Object) {
        match object {
            Object::Pod(pod) => self.apply_pod(pod),
            Object::Node(node) => self.set_node(&node.name.clone(), Some(node)),
            Object::NodeClaim(claim) => self.set_claim(&claim.name.clone(), Some(claim)),
            Object::NodePool(pool) => self.set_pool(&pool.name.clone(), Some(pool)),
            Object::NodeClass(class) => self.set_class(&class.name.clone(), Some(class)),
            other => self.set_other(other.key(), Some(other)),
        }
    }

    pub fn remove(&mut self, key: &ObjectKey) {
        match key.kind {
            Kind::Pod => self.remove_pod(&format!("{}/{}", key.namespace, key.name)),
            Kind::Node => self.set_node(&key.name, None),
            Kind::NodeClaim => self.set_claim(&key.name, None),
            Kind::NodePool => self.set_pool(&key.name, None),
            Kind::NodeClass => self.set_class(&key.name, None),
            _ => self.set_other(key.clone(), None),
        }
    }

    fn set_node(&mut self, name: &str, node: Option<Arc<Node>>) {
        if self.node(name) == node.as_ref()
            || node
                .as_ref()
                .is_some_and(|node| self.nodes.absorb_heartbeat(node))
        {
            return;
        }
        let id = StateNodeId::Node(name.to_owned());
        // The node may be joined to one NodeClaim before the update and to another after it, and
        // both have changed.
        self.state_node_changed(&id);
        let old = self.nodes.set_node(name, node.clone());
        if old.as_ref().map(|node| &node.capacity) != node.as_ref().map(|node| &node.capacity) {
            let pools = old
                .iter()
                .chain(&node)
                .filter_map(|node| node.labels.get(keys::NODE_POOL));
            self.changes.usage.extend(pools.cloned());
        }
        if node.is_some() {
            self.state_node_changed(&id);
            self.update_departure(name);
            self.learn_capacity_from(name);
        } else {
            self.release_nominations(&id);
            self.review_pods_on(name);
            self.changes.supply = true;
        }
    }

    fn set_claim(&mut self, name: &str, claim: Option<Arc<NodeClaim>>) {
        if self.claim(name) == claim.as_ref() {
            return;
        }
        let id = StateNodeId::Claim(name.to_owned());
        self.state_node_changed(&id);
        let old = self.nodes.set_claim(name, claim.clone());
        if old.as_ref().map(|claim| &claim.status.capacity)
            != claim.as_ref().map(|claim| &claim.status.capacity)
        {
            self.changes.usage.extend(
                old.iter()
                    .chain(&claim)
                    .filter_map(|claim| claim.pool())
                    .map(str::to_owned),
            );
        }
        if let Some(claim) = &claim {
            self.state_node_changed(&id);
            self.learn_absent_pod_enis(claim);
        } else {
            self.changes.supply = true;
        }
        if claim.as_ref().is_none_or(|claim| claim.deleted.is_some()) {
            self.release_nominations(&id);
        }
        if let Some(node) = claim
            .or(old)
            .and_then(|claim| self.node_of(&claim).cloned())
        {
            self.update_departure(&node.name);
        }
    }

    fn set_other(&mut self, key: ObjectKey, object: Option<Object>) {
        if self.objects.get(&key) == object.as_ref() {
            return;
        }
        let old = self.objects.set(&key, object.clone());
        self.revision += 1;
        if let Some(Object::VolumeAttachment(attachment)) = &old {
            // The node's termination may be waiting for this volume to detach.
            self.requeue(&ObjectKey::node(&attachment.node_name));
        }
        match (key.kind, object) {
            (Kind::CsiNode, _) => self.state_node_changed(&StateNodeId::Node(key.name.clone())),
            (Kind::NodeOverlay, _) => self.invalidate_instance_types(),
            (_, Some(Object::Settings(settings))) => self.set_settings(settings),
            (Kind::Settings, _) => self.set_settings(self.flag_settings.clone()),
            (Kind::DaemonSet | Kind::Namespace, _) => self.changes.supply = true,
            (kind, _) if Storage::holds(kind) || Devices::holds(kind) => {
                self.changes.supply = true;
            }
            _ => {}
        }
        self.changes.others.insert(key);
    }

    fn set_settings(&mut self, mut settings: Arc<Settings>) {
        if self.binding_denied {
            Arc::make_mut(&mut settings).bind_pods = false;
        }
        self.settings = settings;
        self.invalidate_instance_types();
    }

    /// Turns binding off for good, whatever the settings say, because RBAC does not allow it.
    pub(crate) fn deny_binding(&mut self) {
        self.binding_denied = true;
        self.set_settings(self.settings.clone());
    }

    pub(crate) fn require_class_status(&mut self) {
        self.needs_class_status = true;
    }

    /// Keeps what the cloud says about a NodeClaim's instance.
    pub(crate) fn set_instance(&mut self, instance: Instance) {
        if let Some(claim) = self.nodes.set_instance(instance) {
            self.revision += 1;
            self.changes.claims.insert(claim);
        }
    }
}
