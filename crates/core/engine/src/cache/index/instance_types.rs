//! The instance types that each EC2NodeClass can launch, worked out from the catalogue on demand
//! and then kept.
//!
//! The catalogue only estimates how much of an instance is allocatable, so real nodes correct it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use joiner_catalog::{DiscoveredCapacity, InstanceTypeInputs};
use joiner_model::{
    CapacityType, Catalog, ConditionType, InstanceType, Kind, NodeClaim, NodeClass, NodeOverlay,
    NodePool, Object, Resources, StateNode, keys,
};
use rustc_hash::FxHashMap;

use super::{Index, is_initialized, is_ready};

/// The key is an EC2NodeClass, a NodePool if a NodeOverlay treats NodePools differently, and whether
/// the tenancy is dedicated.
type TypesByClass = BTreeMap<(String, Option<String>, bool), Arc<InstanceTypes>>;

/// The catalogue, and what has been worked out from it.
#[derive(Debug, Default)]
pub(super) struct InstanceTypeIndex {
    catalog: Arc<Catalog>,
    observed: DiscoveredCapacity,
    /// This grows whenever a node corrects `observed`.
    observed_revision: u64,
    /// The strategy of each EC2NodeClass's placement group, for which its status has no field.
    placement_strategies: BTreeMap<String, String>,
    by_class: Mutex<TypesByClass>,
}

/// The instance types of one EC2NodeClass.
#[derive(Debug)]
pub struct InstanceTypes {
    pub list: Arc<Vec<InstanceType>>,
    positions: FxHashMap<String, usize>,
    observed_revision: u64,
}

/// Whether a caller needs the latest corrections from real nodes, which means working the types out
/// again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Capacities {
    Latest,
    MayBeStale,
}

impl InstanceTypes {
    pub fn get(&self, name: &str) -> Option<&InstanceType> {
        self.list.get(*self.positions.get(name)?)
    }
}

impl InstanceTypeIndex {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        Self {
            catalog,
            ..Self::default()
        }
    }

    pub fn forget_class(&mut self, name: &str) {
        self.observed.forget(name);
        self.placement_strategies.remove(name);
    }
}

impl Index {
    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.instance_types.catalog
    }

    pub(crate) fn set_catalog(&mut self, catalog: Arc<Catalog>) {
        if self.instance_types.catalog != catalog {
            self.instance_types.catalog = catalog;
            self.invalidate_instance_types();
        }
    }

    pub(crate) fn set_placement_strategy(&mut self, class: &str, strategy: Option<String>) {
        let strategies = &mut self.instance_types.placement_strategies;
        if strategies.get(class) != strategy.as_ref() {
            match strategy {
                Some(strategy) => strategies.insert(class.to_owned(), strategy),
                None => strategies.remove(class),
            };
            self.invalidate_instance_types();
        }
    }

    /// Forgets all that was worked out from the catalogue.
    pub(super) fn invalidate_instance_types(&mut self) {
        self.instance_types.by_class = Mutex::default();
        self.nodes.invalidate_all();
        self.supply_changed();
    }

    /// Learns from the nodes and stored sizes that were seen before their NodePool or EC2NodeClass
    /// was.
    pub(super) fn learn_capacities(&mut self) {
        self.recall_sizes();
        let unused = self
            .nodes
            .node_entries()
            .filter(|entry| !entry.capacity_learned);
        for name in unused
            .map(|entry| entry.node.name.clone())
            .collect::<Vec<_>>()
        {
            self.learn_capacity_from(&name);
        }
    }

    /// Lets a node's real capacity correct the estimate for its instance type. Each node is used
    /// once, and again when it reports its pod ENIs.
    pub(super) fn learn_capacity_from(&mut self, name: &str) {
        let Some(entry) = self
            .nodes
            .node_entry(name)
            .filter(|entry| !entry.capacity_learned)
        else {
            return;
        };
        let node = entry.node.clone();
        let of_pool = || {
            Some(
                &self
                    .pool(node.labels.get(keys::NODE_POOL)?)?
                    .template
                    .node_class,
            )
        };
        let class = node
            .labels
            .get(keys::NODE_CLASS)
            .or_else(of_pool)
            .and_then(|class| self.classes.get(class));
        let Some((class, instance_type)) = class.zip(node.labels.get(keys::INSTANCE_TYPE)) else {
            return;
        };
        if !is_initialized(&node) && !is_ready(&node) {
            return;
        }
        // A node that was launched from an older version of its EC2NodeClass says nothing about the
        // present one.
        let differs = |key| {
            node.annotations
                .get(key)
                .zip(class.annotations.get(key))
                .map(|(old, new)| old != new)
        };
        let drifted = differs(keys::CLASS_HASH) == Some(true)
            && differs(keys::CLASS_HASH_VERSION) != Some(true);
        if !drifted {
            let class = class.clone();
            self.record_capacity(&class, instance_type, &node.capacity, &node.allocatable);
        }
        if let Some(entry) = self.nodes.node_entry_mut(name) {
            entry.capacity_learned = true;
        }
    }

    pub(super) fn discovered(&self) -> &DiscoveredCapacity {
        &self.instance_types.observed
    }

    pub(super) fn record_capacity(
        &mut self,
        class: &NodeClass,
        instance_type: &str,
        capacity: &Resources,
        allocatable: &Resources,
    ) {
        let observed = &mut self.instance_types.observed;
        if observed.record(class, instance_type, capacity, allocatable) {
            self.instance_types.observed_revision += 1;
            self.supply_changed();
        }
    }

    /// Learns that an instance type has no pod ENIs, from a NodeClaim that is given up while its
    /// Ready node still lacks those that it was launched for. A node gets them some time after it
    /// is Ready, so their absence means nothing any earlier.
    pub(super) fn learn_absent_pod_enis(&mut self, claim: &NodeClaim) {
        let is_given_up =
            claim.deleted.is_some() || claim.status.conditions.is_false(ConditionType::Initialized);
        let waited_in_vain = is_given_up
            && claim.requests.get(keys::POD_ENI) > 0
            && self.node_of(claim).is_some_and(|node| {
                is_ready(node) && !is_initialized(node) && node.capacity.get(keys::POD_ENI) == 0
            });
        if waited_in_vain
            && let Some(class) = self.classes.get(&claim.template.node_class)
            && let Some(instance_type) = claim.labels.get(keys::INSTANCE_TYPE)
            && (self.instance_types.observed).record_no_pod_enis(class, instance_type)
        {
            self.instance_types.observed_revision += 1;
            self.supply_changed();
        }
    }

    pub(super) fn types_of_class(
        &self,
        class: &NodeClass,
        pool: Option<&NodePool>,
        capacities: Capacities,
    ) -> Arc<InstanceTypes> {
        let dedicated = pool.is_some_and(NodePool::is_dedicated);
        self.types_of_tenancy(class, pool, dedicated, capacities)
    }

    fn types_of_tenancy(
        &self,
        class: &NodeClass,
        pool: Option<&NodePool>,
        dedicated: bool,
        capacities: Capacities,
    ) -> Arc<InstanceTypes> {
        let InstanceTypeIndex {
            catalog,
            observed,
            observed_revision,
            placement_strategies,
            by_class,
        } = &self.instance_types;
        let overlays = self.overlays();
        let pool = if joiner_catalog::depends_on_pool(&overlays) {
            pool
        } else {
            None
        };
        let key = (
            class.name.clone(),
            pool.map(|pool| pool.name.clone()),
            dedicated,
        );
        let mut by_class = by_class.lock().unwrap_or_else(PoisonError::into_inner);
        let old = by_class.get(&key);
        if let Some(old) = old
            && (capacities == Capacities::MayBeStale || old.observed_revision == *observed_revision)
        {
            return old.clone();
        }
        let inputs = InstanceTypeInputs {
            settings: &self.settings,
            overlays: &overlays,
            observed,
            pool,
            dedicated,
            placement_strategy: placement_strategies.get(&class.name).map(String::as_str),
        };
        let list = joiner_catalog::instance_types(catalog, class, &inputs);
        let positions = list
            .iter()
            .enumerate()
            .map(|(position, found)| (found.name.clone(), position))
            .collect();
        // An unchanged list keeps its allocation, so that consolidation can tell by a pointer that
        // its memory holds.
        let list = match old {
            Some(old) if *old.list == list => old.list.clone(),
            _ => Arc::new(list),
        };
        let types = Arc::new(InstanceTypes {
            list,
            positions,
            observed_revision: *observed_revision,
        });
        by_class.insert(key, types.clone());
        types
    }

    /// Returns every instance type that the NodeClaim's EC2NodeClass can launch.
    pub fn types_of_claim(&self, claim: &NodeClaim) -> Option<Arc<InstanceTypes>> {
        let pool = claim.pool().and_then(|pool| self.pool(pool));
        Some(self.types_of_tenancy(
            self.class(&claim.template.node_class)?,
            pool.map(Arc::as_ref),
            claim.is_dedicated(),
            Capacities::Latest,
        ))
    }

    /// Looks up the volume limits of a state node's instance type, and the price of its offering.
    pub(super) fn volume_limits_and_price(
        &self,
        claim: Option<&NodeClaim>,
        state_node: &StateNode,
    ) -> Option<(BTreeMap<String, u32>, Option<f64>)> {
        let pool = state_node
            .pool
            .as_ref()
            .and_then(|pool| self.pool(pool))
            .map(Arc::as_ref);
        let template = claim
            .map(|claim| &claim.template)
            .or(pool.map(|pool| &pool.template))?;
        let types = self.types_of_class(
            self.class(&template.node_class)?,
            pool,
            Capacities::MayBeStale,
        );
        let instance_type = types.get(state_node.labels.get(keys::INSTANCE_TYPE)?)?;
        let capacity_type = CapacityType::from_labels(&state_node.labels).unwrap_or_default();
        let offering = instance_type.offerings.iter().find(|offering| {
            offering.capacity_type == capacity_type
                && Some(&offering.zone) == state_node.labels.get(keys::ZONE)
        });
        Some((
            instance_type.volume_limits.clone(),
            offering.map(|offering| offering.price),
        ))
    }

    /// Returns the NodeOverlays, or none while their feature gate is off.
    pub(crate) fn overlays(&self) -> Vec<NodeOverlay> {
        let in_force = self
            .objects(Kind::NodeOverlay)
            .filter_map(|object| match object {
                Object::NodeOverlay(overlay) if self.settings.gates.node_overlay => {
                    Some(NodeOverlay::clone(overlay))
                }
                _ => None,
            });
        in_force.collect()
    }

    /// Maps each NodeOverlay that conflicts with another in some NodePool to the name of that other
    /// one.
    pub(crate) fn overlay_conflicts(&self) -> BTreeMap<String, String> {
        let overlays = self.overlays();
        let with_class = self
            .pools()
            .filter_map(|pool| Some((pool, self.class(&pool.template.node_class)?)));
        let conflicts = with_class.flat_map(|(pool, class)| {
            let types = self.types_of_class(class, Some(pool), Capacities::MayBeStale);
            joiner_catalog::conflicts(&overlays, &class.name, Some(pool), &types.list)
        });
        conflicts.collect()
    }
}
