//! Narrows each pool to the few instance types that a cheapest plan can need.
//!
//! Most of a small plan's work is listing the offers, and a consolidation pass makes many plans.
//! The packer also drops dominated offers, but only for the pods of one batch and after listing
//! them all. This list has to hold for any pods of the cluster, so it compares instance types by
//! every label and resource that a pod could care about.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::{
    Accelerator, CapacityType, InstanceType, NodePool, Offering, PodSpec, PoolSupply, Selector,
    Snapshot, keys,
};

use crate::problem::{self, Offer};

/// To keep a pool's spot shares, a plan may need this many types for the same pods in each zone.
const SPOT_CHOICES: usize = 3;

/// For each pool, the offerings that no cheaper one dominates for the pods of a snapshot.
#[derive(Debug, Clone, Default)]
pub(super) struct Shortlist {
    criteria: PodCriteria,
    /// The narrowed pools by name. A pool that cannot be narrowed is not listed.
    narrowed: BTreeMap<String, PoolSupply>,
}

/// Everything by which pods can tell one instance type from another, apart from CPU, memory,
/// storage and pod slots.
#[derive(Debug, Clone, Default, PartialEq)]
struct PodCriteria {
    labels: BTreeSet<String>,
    resources: BTreeSet<String>,
    volumes: bool,
}

fn note(known: &mut BTreeSet<String>, name: &str) {
    if !known.contains(name) {
        known.insert(name.to_owned());
    }
}

impl PodCriteria {
    fn note_selector(&mut self, selector: &Selector) {
        selector
            .0
            .iter()
            .for_each(|requirement| note(&mut self.labels, &requirement.key));
    }

    fn note_spec(&mut self, spec: &PodSpec) {
        spec.node_selectors()
            .for_each(|term| self.note_selector(term));
        spec.topology_keys()
            .for_each(|key| note(&mut self.labels, key));
        spec.requests
            .extended
            .keys()
            .for_each(|name| note(&mut self.resources, name));
    }

    fn add(&mut self, snapshot: &Snapshot) {
        // The planner keeps pods that name no operating system off Windows, so this label always
        // matters.
        note(&mut self.labels, keys::OS);
        snapshot
            .daemon_sets
            .iter()
            .for_each(|set| self.note_spec(&set.spec));
        for pod in snapshot
            .state_nodes
            .iter()
            .flat_map(|state_node| &state_node.pods)
            .filter(|pod| pod.is_movable())
        {
            self.note_spec(&pod.spec);
            for entry in &pod.resource_claims {
                for key in Accelerator::LABELS {
                    note(&mut self.labels, key);
                }
                if let Ok(request) = snapshot.devices.next_request(pod, entry) {
                    self.note_selector(&request.node_selector);
                }
            }
            self.volumes |= !pod.inline_disks.is_empty();
            for mount in pod
                .volume_claims
                .iter()
                .filter_map(|claim| snapshot.storage.next_mount(pod, claim).ok())
            {
                self.volumes = true;
                if mount.needs_free_volume() || snapshot.storage.needs_capacity(&mount) {
                    note(&mut self.labels, keys::LOCAL_NVME);
                    note(&mut self.labels, keys::ZONE);
                }
                mount
                    .volume
                    .node_terms
                    .iter()
                    .for_each(|term| self.note_selector(term));
            }
        }
    }

    /// Returns whether `instance_type` holds whatever `other` does, and has no burst surcharge for
    /// it.
    fn dominates(&self, instance_type: &InstanceType, other: &InstanceType) -> bool {
        let room = &instance_type.allocatable;
        let less = &other.allocatable;
        let attaches = |(driver, limit)| {
            other
                .volume_limits
                .get(driver)
                .is_some_and(|fewer| fewer <= limit)
        };
        room.cpu >= less.cpu
            && room.memory >= less.memory
            && room.pods >= less.pods
            && room.ephemeral_storage >= less.ephemeral_storage
            && instance_type.burst.is_none()
            && self
                .resources
                .iter()
                .all(|name| room.get(name) >= less.get(name))
            && (!self.volumes || instance_type.volume_limits.iter().all(attaches))
    }
}

impl Shortlist {
    /// Brings the list up to date with the snapshot's pods. Pools, prices and unavailable offerings
    /// must be the same as in earlier calls. The criteria only grow, so the list is seldom rebuilt.
    pub fn refresh(&mut self, snapshot: &Snapshot) {
        let before = self.criteria.clone();
        self.criteria.add(snapshot);
        if self.criteria == before {
            return;
        }
        // A commitment makes an expensive type cheap, and `minValues` needs the more expensive
        // types, so neither allows narrowing.
        let is_plain = |supply: &&PoolSupply| {
            snapshot.settings.commitments.is_empty()
                && supply
                    .pool
                    .template
                    .requirements
                    .iter()
                    .all(|requirement| requirement.min_values.is_none())
        };
        let offers = problem::all_offers(snapshot);
        let narrowed = |supply: &PoolSupply| {
            let of_pool = offers
                .iter()
                .filter(|offer| offer.pool.name == supply.pool.name);
            let types = Some(undominated(of_pool, &self.criteria))
                .filter(|types| !types.is_empty())?
                .into();
            // The remaining types all meet these requirements, so no plan needs to check them
            // again. The tenancy is the plan's to choose.
            let is_of_type = |key: &str| {
                keys::is_set_by_instance(key)
                    && !problem::is_of_offering(key)
                    && key != keys::TENANCY
            };
            let mut pool = NodePool::clone(&supply.pool);
            pool.template
                .requirements
                .retain(|requirement| !is_of_type(&requirement.key));
            Some((
                pool.name.clone(),
                PoolSupply {
                    pool: pool.into(),
                    types,
                    blocked: supply.blocked.clone(),
                },
            ))
        };
        self.narrowed = snapshot
            .pools
            .iter()
            .filter(is_plain)
            .filter_map(narrowed)
            .collect();
    }

    pub fn narrow(&self, supply: &PoolSupply) -> PoolSupply {
        self.narrowed
            .get(&supply.pool.name)
            .unwrap_or(supply)
            .clone()
    }
}

/// Returns the instance types with their offerings that no cheaper offer dominates. `offers` must
/// come cheapest first.
fn undominated<'a>(
    offers: impl Iterator<Item = &'a Offer<'a>>,
    criteria: &PodCriteria,
) -> Vec<InstanceType> {
    let minds_zones = [keys::ZONE, keys::ZONE_ID]
        .iter()
        .any(|key| criteria.labels.contains(*key));
    let mut fronts: BTreeMap<_, Vec<&InstanceType>> = BTreeMap::new();
    let mut kept: BTreeMap<&str, (&InstanceType, Vec<Offering>)> = BTreeMap::new();
    for &Offer {
        instance_type,
        offering,
        available,
        ..
    } in offers
    {
        let labels: Vec<_> = criteria
            .labels
            .iter()
            .map(|key| instance_type.labels.get(key))
            .collect();
        let is_spot = offering.capacity_type == CapacityType::Spot;
        let zone = (minds_zones || is_spot).then_some(&offering.zone);
        let front = fronts
            .entry((zone, offering.capacity_type, labels))
            .or_default();
        let enough = if is_spot { SPOT_CHOICES } else { 1 };
        let dominating = front
            .iter()
            .filter(|cheaper| criteria.dominates(cheaper, instance_type));
        if dominating.take(enough).count() == enough {
            continue;
        }
        if available && offering.reservation.is_none() {
            front.push(instance_type);
        }
        kept.entry(&instance_type.name)
            .or_insert((instance_type, Vec::new()))
            .1
            .push(offering.clone());
    }
    kept.into_values()
        .map(|(instance_type, offerings)| InstanceType {
            offerings,
            ..instance_type.clone()
        })
        .collect()
}
