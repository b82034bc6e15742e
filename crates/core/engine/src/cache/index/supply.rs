//! What pools and claims can launch just now.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use joiner_catalog::{Observed, Shaping};
use joiner_model::cloud::LaunchCandidate;
use joiner_model::preflight::Subject;
use joiner_model::{
    CapacityType, Catalog, InstanceType, Kind, Labels, NodeClaim, NodeClass, NodeOverlay, NodePool, Object, Offering,
    Operator, PoolSupply, Requirement, Resources, StateNode, Timestamp, UnavailableOffering, keys,
};
use rustc_hash::FxHashMap;

use super::{Index, is_initialized, is_ready};
use crate::names::{LAUNCHED, PLANNED_PODS, READY};

/// The most types that one launch offers to EC2.
const LAUNCH_TYPES: usize = 60;

/// By class, and by pool where overlays tell pools apart.
type TypeCache = BTreeMap<(String, Option<String>), Arc<Types>>;

#[derive(Debug, Default)]
pub(super) struct Supply {
    catalog: Arc<Catalog>,
    observed: Observed,
    /// Grows with `observed`.
    sightings: u64,
    types: Mutex<TypeCache>,
    /// By reservation: how many slots were free, and when the cloud was asked.
    free_slots: BTreeMap<String, (u32, Timestamp)>,
    /// Ids by class. A class's status has no field for it.
    placement_groups: BTreeMap<String, String>,
}

impl Supply {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        Self { catalog, ..Self::default() }
    }
}

#[derive(Debug)]
pub struct Types {
    pub list: Arc<Vec<InstanceType>>,
    positions: FxHashMap<String, usize>,
    sightings: u64,
}

impl Types {
    pub fn get(&self, name: &str) -> Option<&InstanceType> {
        self.list.get(*self.positions.get(name)?)
    }
}

impl Index {
    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.supply.catalog
    }

    pub(crate) fn set_catalog(&mut self, catalog: Arc<Catalog>) {
        if self.supply.catalog != catalog {
            self.supply.catalog = catalog;
            self.reshape();
        }
    }

    /// Forgets all that was worked out from the catalogue.
    pub(super) fn reshape(&mut self) {
        self.supply.types = Mutex::default();
        self.forget_state_nodes();
        self.supply_changed();
    }

    pub(crate) fn supply_changed(&mut self) {
        self.revision += 1;
        self.changes.supply = true;
    }

    pub(super) fn set_pool(&mut self, name: &str, pool: Option<Arc<NodePool>>) {
        let old = match &pool {
            Some(pool) => self.pools.insert(name.to_owned(), pool.clone()),
            None => self.pools.remove(name),
        };
        if old == pool {
            return;
        }
        self.changes.pools.insert(name.to_owned());
        match (old, pool) {
            (Some(old), Some(new)) if *old == (NodePool { status: old.status.clone(), ..NodePool::clone(&new) }) => {}
            (Some(old), Some(new)) if old.template == new.template => self.supply_changed(),
            _ => {
                self.reshape();
                self.observe_all();
            }
        }
    }

    pub(super) fn set_class(&mut self, name: &str, class: Option<Arc<NodeClass>>) {
        let old = match &class {
            Some(class) => self.classes.insert(name.to_owned(), class.clone()),
            None => self.classes.remove(name),
        };
        if old == class {
            return;
        }
        self.changes.classes.insert(name.to_owned());
        match (old, class) {
            (Some(old), Some(new)) if old.spec == new.spec && old.status == new.status => self.supply_changed(),
            (_, None) => {
                self.supply.observed.forget(name);
                self.supply.placement_groups.remove(name);
                self.reshape();
            }
            _ => {
                self.reshape();
                self.observe_all();
            }
        }
    }

    fn observe_all(&mut self) {
        let unseen = self.nodes.iter().filter(|(_, entry)| !entry.observed).map(|(name, _)| name.clone());
        unseen.collect::<Vec<_>>().iter().for_each(|name| self.observe(name));
    }

    /// Lets a node's real size correct the estimate for its type. Each node is heard once.
    pub(super) fn observe(&mut self, name: &str) {
        let Some(node) = self.nodes.get(name).filter(|entry| !entry.observed).map(|entry| entry.node.clone()) else {
            return;
        };
        let of_pool = || Some(&self.pool(node.labels.get(keys::NODE_POOL)?)?.template.node_class);
        let class = node.labels.get(keys::NODE_CLASS).or_else(of_pool).and_then(|class| self.classes.get(class));
        let (Some(class), Some(instance_type)) = (class, node.labels.get(keys::INSTANCE_TYPE)) else { return };
        if !is_initialized(&node) && !is_ready(&node) {
            return;
        }
        let differs = |key| node.annotations.get(key).zip(class.annotations.get(key)).map(|(old, new)| old != new);
        let outdated = differs(keys::CLASS_HASH) == Some(true) && differs(keys::CLASS_HASH_VERSION) != Some(true);
        if !outdated && self.supply.observed.record(class, instance_type, &node.capacity, &node.allocatable) {
            self.supply.sightings += 1;
            self.supply_changed();
        }
        self.nodes.entry(name.to_owned()).and_modify(|entry| entry.observed = true);
    }

    /// Unless `exact`, sizes may lack the latest sightings, which saves working them out again.
    fn shaped(&self, class: &NodeClass, pool: Option<&NodePool>, exact: bool) -> Arc<Types> {
        let overlays = self.overlays();
        let pool = pool.filter(|_| joiner_catalog::depends_on_pool(&overlays));
        let key = (class.name.clone(), pool.map(|pool| pool.name.clone()));
        let mut cache = self.supply.types.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(types) = cache.get(&key).filter(|types| !exact || types.sightings == self.supply.sightings) {
            return types.clone();
        }
        let shaping = Shaping { settings: &self.settings, overlays: &overlays, observed: &self.supply.observed, pool };
        let list = joiner_catalog::machine_types(&self.supply.catalog, class, &shaping);
        let positions = list.iter().enumerate().map(|(position, machine)| (machine.name.clone(), position)).collect();
        // Whoever remembers a result by its types can then tell at a glance that they are the same.
        let unchanged = cache.get(&key).map(|old| old.list.clone()).filter(|old| **old == list);
        let types = Arc::new(Types {
            list: unchanged.unwrap_or_else(|| Arc::new(list)),
            positions,
            sightings: self.supply.sightings,
        });
        cache.insert(key, types.clone());
        types
    }

    /// Each overlay that conflicts with another in some pool, with the name of that one.
    pub(crate) fn overlay_conflicts(&self) -> BTreeMap<String, String> {
        let overlays = self.overlays();
        let with_class = self.pools().filter_map(|pool| Some((pool, self.class(&pool.template.node_class)?)));
        let conflicts = with_class.flat_map(|(pool, class)| {
            joiner_catalog::conflicts(&overlays, &class.name, Some(pool), &self.shaped(class, Some(pool), false).list)
        });
        conflicts.collect()
    }

    pub(crate) fn overlays(&self) -> Vec<NodeOverlay> {
        let in_force = self.objects(Kind::NodeOverlay).filter_map(|object| match object {
            Object::NodeOverlay(overlay) if self.settings.gates.node_overlay => Some(NodeOverlay::clone(overlay)),
            _ => None,
        });
        in_force.collect()
    }

    /// All that the claim's node class can launch.
    pub fn types_of_claim(&self, claim: &NodeClaim) -> Option<Arc<Types>> {
        let pool = claim.pool().and_then(|pool| self.pool(pool));
        Some(self.shaped(self.class(&claim.template.node_class)?, pool.map(Arc::as_ref), true))
    }

    /// The volume limits of a host's type, and its price.
    pub(super) fn listing_of(
        &self,
        claim: Option<&NodeClaim>,
        state_node: &StateNode,
    ) -> Option<(BTreeMap<String, u32>, Option<f64>)> {
        let pool = state_node.pool.as_ref().and_then(|pool| self.pool(pool)).map(Arc::as_ref);
        let template = claim.map(|claim| &claim.template).or(pool.map(|pool| &pool.template))?;
        let types = self.shaped(self.class(&template.node_class)?, pool, false);
        let machine = types.get(state_node.labels.get(keys::INSTANCE_TYPE)?)?;
        let capacity_type = CapacityType::from_labels(&state_node.labels).unwrap_or_default();
        let offering = machine.offerings.iter().find(|offering| {
            offering.capacity_type == capacity_type && Some(&offering.zone) == state_node.labels.get(keys::ZONE)
        });
        Some((machine.volume_limits.clone(), offering.map(|offering| offering.price)))
    }

    /// Why a class can launch nothing, if that is so. Reads on from its name.
    pub fn class_problem(&self, name: &str) -> Option<String> {
        let Some(class) = self.class(name) else { return Some("does not exist".to_owned()) };
        match class.status.conditions.get(READY) {
            _ if class.deleted.is_some() => Some("is being deleted".to_owned()),
            Some(ready) if ready.status == Some(false) => Some(format!("is not ready: {}", ready.message)),
            Some(ready) if ready.status.is_some() && ready.observed_generation >= class.generation => None,
            _ => self.needs_class_status.then(|| "has not been resolved yet".to_owned()),
        }
    }

    pub fn supply_of(&self, pool: &Arc<NodePool>) -> PoolSupply {
        let name = &pool.template.node_class;
        let backed_off = || {
            let backoff = self.class(name)?.backoff()?;
            Some(format!("is backed off until {:.0}: its machines fail to join ({})", backoff.until?, backoff.cause))
        };
        let blocked = match pool.deleted {
            Some(_) => Some("it is being deleted".to_owned()),
            None => {
                self.class_problem(name).or_else(backed_off).map(|problem| format!("its EC2NodeClass {name} {problem}"))
            }
        };
        let types = self
            .class(name)
            .map(|class| self.with_free_slots(class, self.shaped(class, Some(pool), true).list.clone()));
        PoolSupply { pool: pool.clone(), types: types.unwrap_or_default(), blocked }
    }

    fn with_free_slots(&self, class: &NodeClass, mut types: Arc<Vec<InstanceType>>) -> Arc<Vec<InstanceType>> {
        if !class.status.capacity_reservations.is_empty() {
            let offerings = Arc::make_mut(&mut types).iter_mut().flat_map(|machine| &mut machine.offerings);
            for reservation in offerings.filter_map(|offering| offering.reservation.as_mut()) {
                reservation.free_slots = self.free_slots(&reservation.id);
            }
        }
        types
    }

    /// What the cloud last said, less the claims that it cannot have counted.
    fn free_slots(&self, id: &str) -> u32 {
        let Some((free, asked)) = self.supply.free_slots.get(id) else { return 0 };
        let uncounted = self.claims().filter(|claim| {
            let launched = claim.status.conditions.get(LAUNCHED).filter(|launched| launched.status == Some(true));
            match launched {
                // Conditions are stored to the second.
                Some(launched) => {
                    launched.since.as_second() >= asked.as_second()
                        && claim.labels.get(keys::RESERVATION_ID).is_some_and(|used| used == id)
                }
                None => {
                    claim.deleted.is_none() && listed(claim, keys::RESERVATION_ID).iter().any(|wanted| wanted == id)
                }
            }
        });
        free.saturating_sub(u32::try_from(uncounted.count()).unwrap_or(u32::MAX))
    }

    pub(crate) fn set_free_slots(&mut self, id: &str, free: u32, asked: Timestamp) {
        let before = self.free_slots(id);
        self.supply.free_slots.insert(id.to_owned(), (free, asked));
        if self.free_slots(id) != before {
            self.supply_changed();
        }
    }

    pub(crate) fn placement_group(&self, class: &str) -> Option<&String> {
        self.supply.placement_groups.get(class)
    }

    pub(crate) fn set_placement_group(&mut self, class: &str, id: Option<String>) {
        if self.placement_group(class) != id.as_ref() {
            self.supply.placement_groups.remove(class);
            self.supply.placement_groups.extend(id.map(|id| (class.to_owned(), id)));
            self.revision += 1;
        }
    }

    /// Whether the pool's requirements rule out all that its class can launch.
    pub(crate) fn offers_nothing(&self, pool: &Arc<NodePool>) -> bool {
        let supply = self.supply_of(pool);
        let template = &pool.template;
        let labels = Labels::from([(keys::NODE_CLASS.to_owned(), template.node_class.clone())]);
        let is_offered = |machine: &InstanceType| {
            machine.offerings.iter().any(|offering| allows(&template.requirements, &labels, machine, offering))
        };
        supply.blocked.is_none() && !supply.types.iter().any(is_offered)
    }

    pub(crate) fn mark_unavailable(&mut self, unavailable: UnavailableOffering, until: Timestamp) {
        let end = self.unavailable_offerings.entry(unavailable).or_insert(until);
        *end = until.max(*end);
        self.revision += 1;
    }

    pub(crate) fn mark_available(&mut self, offering: &UnavailableOffering) {
        self.mark_available_where(|unavailable, _| unavailable == offering);
    }

    pub(crate) fn mark_available_where(&mut self, lifts: impl Fn(&UnavailableOffering, Timestamp) -> bool) {
        let before = self.unavailable_offerings.len();
        self.unavailable_offerings.retain(|unavailable, until| !lifts(unavailable, *until));
        if self.unavailable_offerings.len() < before {
            self.supply_changed();
        }
    }

    pub fn unavailable_offerings(&self) -> &BTreeMap<UnavailableOffering, Timestamp> {
        &self.unavailable_offerings
    }

    /// What a claim can be launched as, best first, all of the most preferred capacity type.
    pub(crate) fn launch_candidates(
        &self,
        claim: &NodeClaim,
        note_unavailable_offerings: bool,
    ) -> Vec<LaunchCandidate> {
        let Some(types) = self.types_of_claim(claim) else { return Vec::new() };
        let open = |machine: &InstanceType, offering: &Offering| {
            let barred = || {
                self.unavailable_offerings
                    .keys()
                    .any(|unavailable| unavailable.covers(&claim.template.node_class, &machine.name, offering))
            };
            allows(&claim.template.requirements, &claim.labels, machine, offering)
                && !(note_unavailable_offerings && barred())
        };
        let mut machines: Vec<_> = match listed(claim, keys::INSTANCE_TYPE) {
            [] => types.list.iter().collect(),
            names => names.iter().filter_map(|name| types.get(name)).collect(),
        };
        machines.retain(|machine| claim.requests.fits_in(&machine.allocatable));
        let of_capacity_type = |wanted| {
            let offered = machines.iter().filter_map(|machine| {
                let offerings = machine.offerings.iter().filter(|o| o.capacity_type == wanted && open(machine, o));
                let mut offerings: Vec<_> = offerings.cloned().collect();
                offerings.sort_by(|a, b| a.price.total_cmp(&b.price));
                (!offerings.is_empty()).then_some((*machine, offerings))
            });
            Some(offered.collect::<Vec<_>>()).filter(|offered| !offered.is_empty())
        };
        let mut offered = CapacityType::ALL.into_iter().find_map(of_capacity_type).unwrap_or_default();
        // A claim of Joiner's own lists its types best first.
        if !claim.annotations.contains_key(PLANNED_PODS) {
            offered.sort_by(|(_, a), (_, b)| a[0].price.total_cmp(&b[0].price));
        }
        let candidate = |(machine, offerings): (&InstanceType, _)| LaunchCandidate {
            instance_type: machine.name.clone(),
            labels: machine.labels.clone(),
            capacity: machine.capacity.clone(),
            offerings,
        };
        offered.into_iter().take(LAUNCH_TYPES).map(candidate).collect()
    }
}

fn listed<'a>(claim: &'a NodeClaim, key: &str) -> &'a [String] {
    let is_list = |requirement: &&Requirement| requirement.key == key && requirement.operator == Operator::In;
    claim.template.requirements.iter().find(is_list).map_or(&[], |requirement| &requirement.values)
}

fn allows(requirements: &[Requirement], labels: &Labels, machine: &InstanceType, offering: &Offering) -> bool {
    requirements.iter().filter(|wanted| keys::is_set_by_machine(&wanted.key)).all(|wanted| {
        let of_offering = offering.labels().find(|(key, _)| *key == wanted.key).map(|(_, value)| value);
        let of_type = || machine.labels.get(&wanted.key).or(labels.get(&wanted.key)).map(String::as_str);
        let value = of_offering.or_else(of_type);
        // EC2 picks the partition, so no type or offering knows it.
        wanted.accepts(value) || (value.is_none() && wanted.key.starts_with("karpenter.k8s.aws/placement-group-"))
    })
}

/// Returns the entry that marks every offering of a zone unavailable.
pub(crate) fn zone_offering(zone: &str) -> UnavailableOffering {
    UnavailableOffering { zone: Some(zone.to_owned()), ..UnavailableOffering::default() }
}

/// Whether a machine with these labels should be left as it is, since its zone is impaired.
pub(crate) fn in_shifted_zone(index: &Index, labels: &Labels) -> bool {
    index.settings().interruption.zonal_shift
        && labels.get(keys::ZONE).is_some_and(|zone| index.unavailable_offerings().contains_key(&zone_offering(zone)))
}

/// What a preflight check needs to know of a class.
pub fn preflight_subject(index: &Index, class: &Arc<NodeClass>) -> Arc<Subject> {
    let pools: Vec<_> = index.pools().filter(|pool| pool.template.node_class == class.name).cloned().collect();
    let types = pools.first().map(|pool| index.supply_of(pool).types).unwrap_or_default();
    Arc::new(Subject { class: class.clone(), pools, types })
}

/// The capacity of each pool's machines, and their number under [`keys::NODES`].
pub(crate) fn pool_usage(index: &Index) -> BTreeMap<String, Resources> {
    let mut usage = BTreeMap::<String, Resources>::new();
    for (pool, claim) in index.claims().filter_map(|claim| Some((claim.pool()?, claim))) {
        let mut capacity = claim.status.capacity.clone();
        index
            .node_of(claim)
            .into_iter()
            .flat_map(|node| node.capacity.iter())
            .for_each(|(name, n)| capacity.set(name, n));
        capacity.set(keys::NODES, 1);
        *usage.entry(pool.to_owned()).or_default() += &capacity;
    }
    usage
}
