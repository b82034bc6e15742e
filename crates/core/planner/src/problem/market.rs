//! Everything that the pools' requirements allow, cheapest first.

use std::rc::Rc;

use joiner_model::{CapacityType, InstanceType, Labels, NodePool, Offering, PoolSupply, Requirement, Snapshot, keys};

use super::open_labels::Interest;
use crate::intern::Interner;

/// Added to each node's cost so that, at equal cost, fewer nodes win.
const NODE_TIE_BREAK: f64 = 1e-11;

const OFFERING_KEYS: [&str; 6] = [
    keys::ZONE,
    keys::ZONE_ID,
    keys::CAPACITY_TYPE,
    keys::RESERVATION_ID,
    keys::RESERVATION_TYPE,
    keys::RESERVATION_INTERRUPTIBLE,
];

/// One node that could be launched.
pub struct Offer<'a> {
    pub pool: &'a NodePool,
    /// Its place in the snapshot.
    pub pool_index: usize,
    pub machine: &'a InstanceType,
    pub offering: &'a Offering,
    pub variant: Rc<Variant>,
    /// Offers of one family differ only in their type, so one NodeClaim can list them together.
    pub family: usize,
    /// The price, and the pool's cost for each node.
    pub cost: f64,
    /// Neither barred nor of a blocked pool.
    pub available: bool,
}

/// A pool's own labels, with a value picked for each open one.
pub struct Variant {
    pub chosen: Labels,
    labels: Labels,
}

impl Offer<'_> {
    pub fn label(&self, key: &str) -> Option<&str> {
        if key == keys::HOSTNAME {
            // A new node has a name, but none that a selector could know.
            return Some("(new node)");
        }
        label(&self.variant, self.machine, self.offering, key)
    }

    pub fn is_reserved(&self) -> bool {
        self.offering.capacity_type == CapacityType::Reserved
    }

    fn is_metal(&self) -> bool {
        self.machine.name.rsplit_once('.').is_some_and(|(_, size)| size.starts_with("metal"))
    }

    /// The same type of the same pool, so that only the labels of the offering differ.
    pub fn is_twin_of(&self, other: &Self) -> bool {
        std::ptr::eq(self.machine, other.machine) && Rc::ptr_eq(&self.variant, &other.variant)
    }

    /// Bare metal boots slowly, and an accelerator that nobody asked for is wasted.
    pub fn is_exotic(&self) -> bool {
        let has = |suffix| self.machine.labels.contains_key(&format!("{}{suffix}", keys::INSTANCE_PREFIX));
        self.is_metal() || has("gpu-name") || has("accelerator-name")
    }
}

fn label<'l>(variant: &'l Variant, machine: &'l InstanceType, offering: &'l Offering, key: &str) -> Option<&'l str> {
    if is_of_offering(key) {
        return offering_label(offering, key);
    }
    variant.labels.get(key).or_else(|| machine.labels.get(key)).map(String::as_str)
}

pub fn is_of_offering(key: &str) -> bool {
    OFFERING_KEYS.contains(&key)
}

fn offering_label<'l>(offering: &'l Offering, key: &str) -> Option<&'l str> {
    // Nearly every pool has requirements on these two, and they are asked of every offering.
    match key {
        keys::ZONE => Some(&offering.zone),
        keys::CAPACITY_TYPE => Some(offering.capacity_type.as_str()),
        _ => offering.labels().find(|(known, _)| *known == key).map(|(_, value)| value),
    }
}

fn variant(pool: &NodePool, chosen: Labels) -> Variant {
    let mut labels = pool.node_labels(&chosen);
    labels.retain(|key, _| key == keys::NODE_POOL || key == keys::NODE_CLASS || !keys::is_set_by_machine(key));
    Variant { chosen, labels }
}

/// A template label that the machine decides can only be had by buying such a machine.
fn requirements(pool: &NodePool) -> Vec<Requirement> {
    let labels = pool.template.labels.iter().filter(|(key, _)| keys::is_set_by_machine(key));
    pool.template
        .requirements
        .iter()
        .cloned()
        .chain(labels.map(|(key, value)| Requirement::equals(key, value)))
        .collect()
}

pub fn takes_new_pods(supply: &PoolSupply) -> bool {
    supply.pool.replicas.is_none() && supply.pool.deleted.is_none()
}

/// Of the types that are of no use, a pool keeps only enough to show that it can launch something.
pub fn offers<'a>(
    snapshot: &'a Snapshot,
    interest: &Interest,
    is_of_use: impl Fn(usize, &InstanceType) -> bool,
) -> Vec<Offer<'a>> {
    let mut offers = Vec::new();
    let mut families = Interner::default();
    for (pool_index, supply) in snapshot.pools.iter().enumerate().filter(|(_, supply)| takes_new_pods(supply)) {
        let pool = &*supply.pool;
        let before = offers.len();
        let (of_offering, of_type): (Vec<_>, Vec<_>) =
            requirements(pool).into_iter().partition(|requirement| is_of_offering(&requirement.key));
        for (variant_index, chosen) in interest.choices(pool).into_iter().enumerate() {
            let variant = Rc::new(variant(pool, chosen));
            let allows_type = |machine: &InstanceType| {
                let any = machine.offerings.first();
                any.is_some_and(|any| of_type.iter().all(|rule| rule.accepts(label(&variant, machine, any, &rule.key))))
            };
            let allows_offering =
                |offering: &&Offering| of_offering.iter().all(|rule| rule.accepts(offering_label(offering, &rule.key)));
            for machine in supply.types.iter() {
                if (offers.len() > before && !is_of_use(pool_index, machine)) || !allows_type(machine) {
                    continue;
                }
                for offering in machine.offerings.iter().filter(allows_offering) {
                    let reservation = offering.reservation.as_ref().map(|held| &held.id);
                    let family = (pool_index, variant_index, &offering.zone, offering.capacity_type, reservation);
                    let barred = snapshot
                        .unavailable_offerings
                        .iter()
                        .any(|unavailable| unavailable.covers(&pool.template.node_class, &machine.name, offering));
                    offers.push(Offer {
                        pool,
                        pool_index,
                        machine,
                        offering,
                        variant: Rc::clone(&variant),
                        family: families.intern(family),
                        cost: offering.price.max(0.0) + pool.settings.node_cost + NODE_TIE_BREAK,
                        available: supply.blocked.is_none() && !barred,
                    });
                }
            }
        }
    }
    // Among equals Karpenter takes the pool with the later name.
    let later_names =
        |supply: &PoolSupply| snapshot.pools.iter().filter(|other| other.pool.name > supply.pool.name).count();
    let later_names: Vec<_> = snapshot.pools.iter().map(later_names).collect();
    offers.sort_by_cached_key(|offer| {
        (offer.cost.to_bits(), offer.offering.capacity_type, offer.is_metal(), later_names[offer.pool_index])
    });
    offers
}

/// Why a pool has no offer: the requirement that does it alone, or else the one that takes the last away.
pub fn why_empty(supply: &PoolSupply) -> String {
    let pool = &*supply.pool;
    let choice = Interest::default().choices(pool).pop();
    let variant = variant(pool, choice.unwrap_or_default());
    let all: Vec<_> = (supply.types.iter())
        .flat_map(|machine| machine.offerings.iter().map(move |offering| (machine, offering)))
        .collect();
    if all.is_empty() {
        let no_types = || format!("node class {} offers no instance type", pool.template.node_class);
        return supply.blocked.clone().unwrap_or_else(no_types);
    }
    let meets = |rule: &Requirement, (machine, offering): &(&InstanceType, &Offering)| {
        rule.accepts(label(&variant, machine, offering, &rule.key))
    };
    let requirements = requirements(pool);
    if let Some(rule) = requirements.iter().find(|rule| !all.iter().any(|offer| meets(rule, offer))) {
        return format!("its requirement {rule} rules out every instance type");
    }
    let mut left = all;
    let last = requirements.iter().find(|rule| {
        left.retain(|offer| meets(rule, offer));
        left.is_empty()
    });
    last.map_or_else(
        || "its requirements contradict each other".to_owned(),
        |rule| format!("its requirement {rule} rules out every instance type that its earlier requirements allow"),
    )
}
