//! The few types that a cheapest plan needs. Most of a small plan's work is reading the market, and a pass makes many.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::{InstanceType, NodePool, Offering, PodSpec, PoolSupply, Selector, Snapshot, keys};

use crate::problem::{self, Offer};

/// Of each pool, the offerings that no other beats for the pods of a snapshot.
#[derive(Debug, Clone, Default)]
pub(super) struct Shortlist {
    concerns: Concerns,
    /// By pool.
    narrowed: BTreeMap<String, PoolSupply>,
}

/// All by which pods can tell one type from another, beside CPU, memory, storage and pod slots.
#[derive(Debug, Clone, Default, PartialEq)]
struct Concerns {
    labels: BTreeSet<String>,
    resources: BTreeSet<String>,
    volumes: bool,
}

fn note(known: &mut BTreeSet<String>, name: &str) {
    if !known.contains(name) {
        known.insert(name.to_owned());
    }
}

impl Concerns {
    fn note_selector(&mut self, selector: &Selector) {
        selector.0.iter().for_each(|requirement| note(&mut self.labels, &requirement.key));
    }

    fn note_spec(&mut self, spec: &PodSpec) {
        problem::node_selectors(spec).for_each(|term| self.note_selector(term));
        problem::topology_keys(spec).for_each(|key| note(&mut self.labels, key));
        spec.requests.extended.keys().for_each(|name| note(&mut self.resources, name));
    }

    fn add(&mut self, snapshot: &Snapshot) {
        // The planner keeps pods that name no system off Windows.
        note(&mut self.labels, keys::OS);
        snapshot.daemon_sets.iter().for_each(|set| self.note_spec(&set.spec));
        for pod in snapshot.state_nodes.iter().flat_map(|state_node| &state_node.pods).filter(|pod| pod.is_movable()) {
            self.note_spec(&pod.spec);
            for mount in pod.volume_claims.iter().filter_map(|claim| snapshot.storage.mount(&pod.namespace, claim).ok())
            {
                self.volumes = true;
                mount.volume.node_terms.iter().for_each(|term| self.note_selector(term));
            }
        }
    }

    /// Whether `machine` holds whatever `other` does, and has no surcharge for it.
    fn covers(&self, machine: &InstanceType, other: &InstanceType) -> bool {
        let room = &machine.allocatable;
        let less = &other.allocatable;
        let attaches = |(driver, limit)| other.volume_limits.get(driver).is_some_and(|fewer| fewer <= limit);
        room.cpu >= less.cpu
            && room.memory >= less.memory
            && room.pods >= less.pods
            && room.ephemeral_storage >= less.ephemeral_storage
            && machine.burst.is_none()
            && self.resources.iter().all(|name| room.get(name) >= less.get(name))
            && (!self.volumes || machine.volume_limits.iter().all(attaches))
    }
}

impl Shortlist {
    /// Pools, prices and bars must be those of earlier calls. Concerns only grow, so it is seldom made again.
    pub fn refresh(&mut self, snapshot: &Snapshot) {
        let before = self.concerns.clone();
        self.concerns.add(snapshot);
        if self.concerns == before {
            return;
        }
        // A commitment makes a dear type cheap, and `minValues` needs the dearer ones.
        let is_plain = |supply: &&PoolSupply| {
            snapshot.settings.commitments.is_empty()
                && supply.pool.template.requirements.iter().all(|requirement| requirement.min_values.is_none())
        };
        let offers = problem::all_offers(snapshot);
        let narrowed = |supply: &PoolSupply| {
            let of_pool = offers.iter().filter(|offer| offer.pool.name == supply.pool.name);
            let types = Some(unbeaten(of_pool, &self.concerns)).filter(|types| !types.is_empty())?.into();
            // The types that are left meet these, so no plan need check them again.
            let is_of_type = |key: &str| keys::is_set_by_machine(key) && !problem::is_of_offering(key);
            let mut pool = NodePool::clone(&supply.pool);
            pool.template.requirements.retain(|requirement| !is_of_type(&requirement.key));
            Some((pool.name.clone(), PoolSupply { pool: pool.into(), types, blocked: supply.blocked.clone() }))
        };
        self.narrowed = snapshot.pools.iter().filter(is_plain).filter_map(narrowed).collect();
    }

    pub fn narrow(&self, supply: &PoolSupply) -> PoolSupply {
        self.narrowed.get(&supply.pool.name).unwrap_or(supply).clone()
    }
}

/// `offers` come cheapest first.
fn unbeaten<'a>(offers: impl Iterator<Item = &'a Offer<'a>>, concerns: &Concerns) -> Vec<InstanceType> {
    let minds_zones = [keys::ZONE, keys::ZONE_ID].iter().any(|key| concerns.labels.contains(*key));
    let mut fronts: BTreeMap<_, Vec<&InstanceType>> = BTreeMap::new();
    let mut kept: BTreeMap<&str, (&InstanceType, Vec<Offering>)> = BTreeMap::new();
    for &Offer { machine, offering, available, .. } in offers {
        let labels: Vec<_> = concerns.labels.iter().map(|key| machine.labels.get(key)).collect();
        let zone = minds_zones.then_some(&offering.zone);
        let front = fronts.entry((zone, offering.capacity_type, labels)).or_default();
        if front.iter().any(|cheaper| concerns.covers(cheaper, machine)) {
            continue;
        }
        front.extend((available && offering.reservation.is_none()).then_some(machine));
        kept.entry(&machine.name).or_insert((machine, Vec::new())).1.push(offering.clone());
    }
    kept.into_values().map(|(machine, offerings)| InstanceType { offerings, ..machine.clone() }).collect()
}
