//! The rules between nodes, judged on the state that a plan leaves.

mod affinity;
mod spread;

use std::hash::Hash;

use joiner_model::{AffinityTerm, PodSpec, Snapshot};
use rustc_hash::FxHashMap;

use crate::census::{Census, Seat, Standing};
use crate::{Fault, Rule};

/// The topology keys of a pod's required rules.
pub(crate) fn keys_of(spec: &PodSpec) -> impl Iterator<Item = &str> {
    needed_keys(spec).chain(spec.anti_affinity.iter().map(|term| term.topology_key.as_str()))
}

/// Those that its node must have. Anti-affinity is met where its key is missing.
pub(crate) fn needed_keys(spec: &PodSpec) -> impl Iterator<Item = &str> {
    let spreads = spec.spread.iter().filter(|spread| spread.required).map(|spread| spread.topology_key.as_str());
    spreads.chain(spec.affinity.iter().map(|term| term.topology_key.as_str()))
}

pub(crate) fn check<'a>(snapshot: &'a Snapshot, census: &Census<'a>, faults: &mut Vec<Fault>) {
    for cohort in census.cohorts.iter().filter(|cohort| cohort.has_new) {
        for key in needed_keys(cohort.spec) {
            let astray =
                cohort.seats.iter().filter(|seat| seat.standing == Standing::New && census.domain(seat, key).is_none());
            faults.extend(astray.map(|seat| fault(census, seat, Rule::NoDomain(key.to_owned()))));
        }
    }
    let terms = census.repelling.iter().flat_map(|&id| {
        let cohort = &census.cohorts[id];
        cohort.spec.anti_affinity.iter().map(move |term| ((cohort.namespace, term), id))
    });
    for ((home, term), owners) in grouped(terms) {
        check_anti_affinity(census, home, term, &owners, faults);
    }
    affinity::check(census, faults);
    spread::check(snapshot, census, faults);
}

fn check_anti_affinity(census: &Census, home: &str, term: &AffinityTerm, owners: &[usize], faults: &mut Vec<Fault>) {
    let terms = std::slice::from_ref(term);
    let key = &term.topology_key;
    let matching = census.select_by_terms(home, terms);
    if !owners.iter().chain(&matching).any(|id| census.cohorts[*id].has_new) {
        return;
    }
    // For each domain: how many pods match, and a new one among them.
    let mut found: FxHashMap<&str, (u32, Option<&Seat>)> = FxHashMap::default();
    for seat in census.seats(&matching) {
        if let Some(domain) = census.domain(seat, key) {
            let (count, newcomer) = found.entry(domain).or_default();
            *count += seat.count;
            *newcomer = newcomer.or((seat.standing == Standing::New).then_some(seat));
        }
    }
    for cohort in owners.iter().map(|id| &census.cohorts[*id]) {
        let itself = u32::from(census.all_select(home, terms, home, cohort.spec));
        for seat in &cohort.seats {
            let Some(&(count, newcomer)) = census.domain(seat, key).and_then(|domain| found.get(domain)) else {
                continue;
            };
            let culprit = if seat.standing == Standing::New { (count > itself).then_some(seat) } else { newcomer };
            faults.extend(culprit.map(|seat| fault(census, seat, Rule::AntiAffinity(key.clone()))));
        }
    }
}

fn fault(census: &Census, seat: &Seat, rule: Rule) -> Fault {
    Fault { node: Some(census.places[seat.place].name.to_owned()), pod: seat.pod.map(|pod| pod.id()), rule }
}

/// Each distinct rule with the cohorts that carry it, in the order of their first appearance.
fn grouped<R: Clone + Eq + Hash>(carried: impl Iterator<Item = (R, usize)>) -> Vec<(R, Vec<usize>)> {
    let mut positions = FxHashMap::default();
    let mut groups: Vec<(R, Vec<usize>)> = Vec::new();
    for (rule, cohort) in carried {
        let position = *positions.entry(rule.clone()).or_insert(groups.len());
        match groups.get_mut(position) {
            Some((_, cohorts)) if cohorts.last() == Some(&cohort) => {}
            Some((_, cohorts)) => cohorts.push(cohort),
            None => groups.push((rule, vec![cohort])),
        }
    }
    groups
}
