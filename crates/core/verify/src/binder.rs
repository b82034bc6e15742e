//! Whether a pod may be bound to a node at this moment, as kube-scheduler's filters would decide it.

use std::sync::Arc;

use joiner_model::{Pod, Snapshot, Spread};
use rustc_hash::FxHashMap;

use crate::census::{Census, Seat, Standing};
use crate::domains::Eligibility;
use crate::fit::{Load, Room};
use crate::place::Place;
use crate::{Fault, Rule, topology};

/// Judges bindings one after another, each with those before it in place.
///
/// Every host of the snapshot is taken for a Node, whatever its state, and nothing else is a domain. Pods that
/// are only promised to a host, and so have no node name, are not there yet.
pub struct Binder<'a> {
    snapshot: &'a Snapshot,
    /// Its places are the snapshot's hosts, in their order.
    census: Census<'a>,
    positions: FxHashMap<&'a str, usize>,
    rooms: FxHashMap<usize, Room<'a>>,
}

fn is_bound(pod: &Pod) -> bool {
    pod.node_name.is_some()
}

impl<'a> Binder<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let mut census = Census::new(&snapshot.namespaces);
        let mut positions = FxHashMap::default();
        for state_node in &snapshot.state_nodes {
            let place = census.add_place(Place::of(state_node));
            positions.insert(state_node.name.as_str(), place);
            for pod in state_node.pods.iter().filter(|pod| is_bound(pod)) {
                census.add_pod(place, pod, Standing::of_resident(pod));
            }
        }
        Self { snapshot, census, positions, rooms: FxHashMap::default() }
    }

    /// Counts the pod as bound, unless a rule forbids that.
    pub fn bind(&mut self, state_node: &str, pod: &'a Arc<Pod>) -> Result<(), Box<Fault>> {
        if let Some(fault) = self.faults(state_node, pod).into_iter().next() {
            return Err(Box::new(fault));
        }
        let position = self.positions[state_node];
        self.census.add_pod(position, pod, Standing::Settled);
        let storage = &self.snapshot.storage;
        self.room(position).take(storage, pod);
        Ok(())
    }

    /// Every rule that forbids the binding.
    pub fn faults(&mut self, state_node: &str, pod: &Pod) -> Vec<Fault> {
        let Some(&position) = self.positions.get(state_node) else {
            return vec![Fault::of_node(state_node, Rule::UnknownStateNode)];
        };
        let place = self.census.places[position];
        let mut faults = Vec::new();
        Load::new(&self.snapshot.storage, place, [pod], &mut faults).check(place, self.room(position), &mut faults);
        let missing = topology::needed_keys(&pod.spec).find(|key| place.domain(key).is_none());
        let required = pod.spec.spread.iter().filter(|spread| spread.required);
        let broken = (missing.map(|key| Rule::NoDomain(key.to_owned())).into_iter())
            .chain(required.filter_map(|spread| self.spread(place, pod, spread)))
            .chain(self.affinity(place, pod))
            .chain(self.anti_affinity(place, pod));
        faults.extend(broken.map(|rule| Fault::new(state_node, pod, rule)));
        faults
    }

    fn room(&mut self, position: usize) -> &mut Room<'a> {
        let snapshot = self.snapshot;
        self.rooms.entry(position).or_insert_with(|| Room::of(snapshot, &snapshot.state_nodes[position], is_bound))
    }

    fn spread(&self, place: Place, pod: &Pod, spread: &Spread) -> Option<Rule> {
        let key = &spread.topology_key;
        let eligibility = Eligibility::new(&pod.spec, spread);
        let eligible = self.census.places.iter().filter(|place| eligibility.admits(**place));
        let mut counts: FxHashMap<_, u32> = eligible.filter_map(|place| Some((place.domain(key)?, 0))).collect();
        for seat in self.census.seats(&self.census.select(&pod.namespace, &spread.selector)) {
            let there = self.census.places[seat.place];
            if seat.standing == Standing::Settled && eligibility.admits(there) {
                *counts.entry(there.domain(key)?).or_default() += seat.count;
            }
        }
        let floor = counts.values().copied().min().filter(|_| counts.len() >= spread.min_domains as usize).unwrap_or(0);
        let skew = counts.get(place.domain(key)?)? + u32::from(spread.selector.matches(&pod.spec.labels)) - floor;
        (skew > spread.max_skew).then(|| Rule::Spread { key: key.clone(), skew, allowed: spread.max_skew })
    }

    fn affinity(&self, place: Place, pod: &Pod) -> Option<Rule> {
        let census = &self.census;
        let terms = &pod.spec.affinity;
        let company = census.select_by_terms(&pod.namespace, terms);
        let in_a_domain = |seat: &Seat| terms.iter().any(|term| census.domain(seat, &term.topology_key).is_some());
        if !census.seats(&company).any(in_a_domain)
            && census.all_select(&pod.namespace, terms, &pod.namespace, &pod.spec)
        {
            return None;
        }
        let lonely = terms.iter().find(|term| !self.is_near(&company, place, &term.topology_key))?;
        Some(Rule::Affinity(lonely.topology_key.clone()))
    }

    fn anti_affinity(&self, place: Place, pod: &Pod) -> Option<Rule> {
        let census = &self.census;
        let own = pod.spec.anti_affinity.iter().find(|term| {
            self.is_near(&census.select_by_terms(&pod.namespace, std::slice::from_ref(term)), place, &term.topology_key)
        });
        let of_others = || {
            census.repelling.iter().find_map(|&id| {
                let cohort = &census.cohorts[id];
                cohort.spec.anti_affinity.iter().find(|term| {
                    census.all_select(cohort.namespace, std::slice::from_ref(term), &pod.namespace, &pod.spec)
                        && self.is_near(&[id], place, &term.topology_key)
                })
            })
        };
        own.or_else(of_others).map(|term| Rule::AntiAffinity(term.topology_key.clone()))
    }

    /// Whether a pod of these cohorts is in the same domain as `place`.
    fn is_near(&self, cohorts: &[usize], place: Place, key: &str) -> bool {
        let domain = place.domain(key);
        domain.is_some() && self.census.seats(cohorts).any(|seat| self.census.domain(seat, key) == domain)
    }
}
