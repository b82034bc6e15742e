//! Offers: every combination of NodePool, instance type and offering that the pools' requirements
//! allow.

use std::rc::Rc;

use itertools::Itertools;
use joiner_model::{
    CapacityType, InstanceType, Labels, NodePool, Offering, PoolSupply, Requirement, Snapshot, keys,
};

use super::open_labels::RequestedLabels;
use super::placeholders::offer_kinds;
use super::useful_types::{SmallTypes, UsefulTypes};
use crate::intern::Numbering;

/// This is added to the cost of each node so that, at equal cost, the plan with fewer nodes wins.
const NODE_TIE_BREAK: f64 = 1e-11;
/// The catalogue has no prices of Dedicated Instances, which are dearer. This is added to their cost,
/// so that they are bought only for the pods that ask for them.
const DEDICATED_TIE_BREAK: f64 = 1e-8;

/// The labels that the offering decides, as opposed to the instance type or the pool.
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
    /// The index of the pool in the snapshot.
    pub pool_index: usize,
    pub instance_type: &'a InstanceType,
    pub offering: &'a Offering,
    pub pool_labels: Rc<PoolLabels>,
    /// Offers of one claim group differ only in their instance type, so one NodeClaim can list them
    /// together.
    pub claim_group: usize,
    /// The offering's price plus the pool's `joiner.sh/node-cost`, in USD an hour.
    pub cost: f64,
    /// This is false if the offering is marked unavailable or its pool cannot launch.
    pub available: bool,
    /// This is false if its type is known to be too small for every pending pod.
    pub is_useful: bool,
    /// Its pods take the room of placeholder DaemonSets.
    pub preempts: bool,
}

/// The labels that a pool gives a node, with one value picked for each label that the pool leaves
/// open.
pub struct PoolLabels {
    /// The picked values alone.
    pub chosen: Labels,
    labels: Labels,
}

impl Offer<'_> {
    pub fn label(&self, key: &str) -> Option<&str> {
        if key == keys::HOSTNAME {
            // A new node will have a hostname, but not one that a selector could name.
            return Some("(new node)");
        }
        label(&self.pool_labels, self.instance_type, self.offering, key)
    }

    pub fn is_reserved(&self) -> bool {
        self.offering.capacity_type == CapacityType::Reserved
    }

    pub fn is_spot(&self) -> bool {
        self.offering.capacity_type == CapacityType::Spot
    }

    fn is_metal(&self) -> bool {
        self.instance_type
            .name
            .rsplit_once('.')
            .is_some_and(|(_, size)| size.starts_with("metal"))
    }

    /// Returns whether both have the same instance type and pool labels, so that only the offering
    /// differs.
    pub fn has_same_type_as(&self, other: &Self) -> bool {
        std::ptr::eq(self.instance_type, other.instance_type)
            && Rc::ptr_eq(&self.pool_labels, &other.pool_labels)
    }

    /// Returns whether the type should not be listed unasked: bare metal boots slowly, and an
    /// accelerator that no pod requests is wasted.
    pub fn is_exotic(&self) -> bool {
        let has = |suffix| {
            self.instance_type
                .labels
                .contains_key(&format!("{}{suffix}", keys::INSTANCE_PREFIX))
        };
        self.is_metal() || has("gpu-name") || has("accelerator-name")
    }
}

fn label<'l>(
    pool_labels: &'l PoolLabels,
    instance_type: &'l InstanceType,
    offering: &'l Offering,
    key: &str,
) -> Option<&'l str> {
    if is_of_offering(key) {
        return offering_label(offering, key);
    }
    pool_labels
        .labels
        .get(key)
        .or_else(|| instance_type.labels.get(key))
        .map(String::as_str)
}

pub fn is_of_offering(key: &str) -> bool {
    OFFERING_KEYS.contains(&key)
}

fn offering_label<'l>(offering: &'l Offering, key: &str) -> Option<&'l str> {
    // Nearly every pool has requirements on these two keys and every offering is asked for them, so
    // they skip the search.
    match key {
        keys::ZONE => Some(&offering.zone),
        keys::CAPACITY_TYPE => Some(offering.capacity_type.as_str()),
        _ => offering
            .labels()
            .find(|(known, _)| *known == key)
            .map(|(_, value)| value),
    }
}

fn pool_labels(pool: &NodePool, chosen: Labels) -> PoolLabels {
    let mut labels = pool.node_labels(&chosen);
    // The instance type and the offering decide their own labels, whatever the template says.
    labels.retain(|key, _| {
        key == keys::NODE_POOL || key == keys::NODE_CLASS || !keys::is_set_by_instance(key)
    });
    labels.extend(chosen.clone());
    labels.extend(keys::LIFECYCLE_LABELS.map(|(key, value)| (key.to_owned(), value.to_owned())));
    PoolLabels { chosen, labels }
}

/// Adds a copy of each choice of labels for a Dedicated Instance.
fn add_dedicated(choices: &mut Vec<Labels>) {
    for mut choice in choices.clone() {
        choice.insert(keys::TENANCY.to_owned(), "dedicated".to_owned());
        choices.push(choice);
    }
}

/// Returns the pool's requirements. A template label that the instance decides, such as its zone,
/// counts as one, because only buying such an instance gives a node that label.
fn requirements(pool: &NodePool) -> Vec<Requirement> {
    let labels = pool
        .template
        .labels
        .iter()
        .filter(|(key, _)| keys::is_set_by_instance(key));
    pool.template
        .requirements
        .iter()
        .cloned()
        .chain(labels.map(|(key, value)| Requirement::equals(key, value)))
        .collect()
}

/// Returns whether nodes may be bought from this pool for pending pods: it is neither static nor
/// being deleted.
pub fn takes_new_pods(supply: &PoolSupply) -> bool {
    supply.pool.replicas.is_none() && supply.pool.deleted.is_none()
}

/// Lists the offers of all pools, cheapest first.
///
/// Small types are left out only once the pool has an offer, which is enough to show that the pool
/// can launch something.
pub fn offers<'a>(
    snapshot: &'a Snapshot,
    requested_labels: &RequestedLabels,
    useful: Option<&UsefulTypes>,
    small_types: SmallTypes,
) -> Vec<Offer<'a>> {
    let mut offers = Vec::new();
    let mut claim_groups = Numbering::default();
    let kinds = offer_kinds(snapshot);
    let wants_dedicated = requested_labels.wants_dedicated();
    for (pool_index, supply) in snapshot
        .pools
        .iter()
        .enumerate()
        .filter(|(_, supply)| takes_new_pods(supply))
    {
        let pool = &*supply.pool;
        let before = offers.len();
        let (of_offering, of_type): (Vec<_>, Vec<_>) = requirements(pool)
            .into_iter()
            .partition(|requirement| is_of_offering(&requirement.key));
        let mut choices = requested_labels.choices(pool);
        if wants_dedicated && !pool.is_dedicated() {
            add_dedicated(&mut choices);
        }
        let choices = choices.into_iter();
        for (labels_index, (chosen, &preempts)) in choices.cartesian_product(kinds).enumerate() {
            let is_dedicated = chosen.contains_key(keys::TENANCY);
            let tie_break = NODE_TIE_BREAK
                + if is_dedicated {
                    DEDICATED_TIE_BREAK
                } else {
                    0.0
                };
            let pool_labels = Rc::new(pool_labels(pool, chosen));
            let allows_type = |instance_type: &InstanceType| {
                let any = instance_type.offerings.first();
                any.is_some_and(|any| {
                    of_type.iter().all(|rule| {
                        rule.accepts(label(&pool_labels, instance_type, any, &rule.key))
                    })
                })
            };
            let allows_offering = |offering: &&Offering| {
                of_offering
                    .iter()
                    .all(|rule| rule.accepts(offering_label(offering, &rule.key)))
            };
            for instance_type in supply.types.iter() {
                let is_useful = useful.is_none_or(|it| it.includes(pool_index, instance_type));
                if (!is_useful && small_types == SmallTypes::LeftOut && offers.len() > before)
                    || !allows_type(instance_type)
                    // Few burstable types are sold with dedicated tenancy.
                    || (is_dedicated && instance_type.burst.is_some())
                {
                    continue;
                }
                for offering in instance_type.offerings.iter().filter(allows_offering) {
                    let reservation = offering.reservation.as_ref().map(|held| &held.id);
                    let claim_group = (
                        pool_index,
                        labels_index,
                        is_useful,
                        &offering.zone,
                        offering.capacity_type,
                        reservation,
                    );
                    let is_unavailable = snapshot.unavailable_offerings.iter().any(|unavailable| {
                        unavailable.covers(&pool.template.node_class, &instance_type.name, offering)
                    });
                    offers.push(Offer {
                        pool,
                        pool_index,
                        instance_type,
                        offering,
                        pool_labels: Rc::clone(&pool_labels),
                        claim_group: claim_groups.intern(claim_group),
                        cost: offering.price.max(0.0) + pool.settings.node_cost + tie_break,
                        available: supply.blocked.is_none() && !is_unavailable,
                        is_useful,
                        preempts,
                    });
                }
            }
        }
    }
    // At equal cost Karpenter takes the pool with the later name, and so does this order.
    let later_names = |supply: &PoolSupply| {
        snapshot
            .pools
            .iter()
            .filter(|other| other.pool.name > supply.pool.name)
            .count()
    };
    let later_names: Vec<_> = snapshot.pools.iter().map(later_names).collect();
    offers.sort_by_cached_key(|offer| {
        (
            offer.cost.to_bits(),
            offer.offering.capacity_type,
            offer.is_metal(),
            later_names[offer.pool_index],
        )
    });
    offers
}

/// Explains why a pool has no offer. It names a requirement that rules out every instance type by
/// itself, or else the one that rules out the last.
pub fn why_empty(supply: &PoolSupply) -> String {
    let pool = &*supply.pool;
    let choice = RequestedLabels::default().choices(pool).pop();
    let pool_labels = pool_labels(pool, choice.unwrap_or_default());
    let all: Vec<_> = (supply.types.iter())
        .flat_map(|instance_type| {
            instance_type
                .offerings
                .iter()
                .map(move |offering| (instance_type, offering))
        })
        .collect();
    if all.is_empty() {
        let no_types = || {
            format!(
                "node class {} offers no instance type",
                pool.template.node_class
            )
        };
        return supply.blocked.clone().unwrap_or_else(no_types);
    }
    let meets = |rule: &Requirement, (instance_type, offering): &(&InstanceType, &Offering)| {
        rule.accepts(label(&pool_labels, instance_type, offering, &rule.key))
    };
    let requirements = requirements(pool);
    if let Some(rule) = requirements
        .iter()
        .find(|rule| !all.iter().any(|offer| meets(rule, offer)))
    {
        return format!("its requirement {rule} rules out every instance type");
    }
    let mut left = all;
    let last = requirements.iter().find(|rule| {
        left.retain(|offer| meets(rule, offer));
        left.is_empty()
    });
    last.map_or_else(
        || "its requirements contradict each other".to_owned(),
        |rule| {
            format!(
                "its requirement {rule} rules out every instance type that its earlier \
                 requirements allow"
            )
        },
    )
}
