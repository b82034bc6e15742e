//! The order in which a pod gives up its preferences. Each rung treats those that are left as required.

use std::cmp::Reverse;

use itertools::Itertools;
use joiner_model::{AffinityTerm, PodSpec, Selector, Spread, Weighted};

/// Required node terms are tried in their order, as Karpenter does; those past this many are tried together.
const TERMS_TRIED_IN_TURN: usize = 8;

#[derive(Debug, Clone, Default)]
pub struct Rung<'a> {
    /// A new node must meet one of these. `None` leaves it to the pod's required terms.
    pub node_term: Option<&'a Selector>,
    pub node_preferences: Vec<&'a Selector>,
    pub affinity: Vec<&'a AffinityTerm>,
    pub anti_affinity: Vec<&'a AffinityTerm>,
    pub spread: Vec<&'a Spread>,
    /// It accepts `PreferNoSchedule` taints and Windows nodes, and disregards other pods' preferences.
    pub last_resort: bool,
}

fn heaviest_first<T>(preferences: &[Weighted<T>]) -> Vec<&T> {
    preferences
        .iter()
        .sorted_by_key(|preference| Reverse(preference.weight))
        .map(|preference| &preference.term)
        .collect()
}

/// The last rung holds nothing but required rules.
pub fn ladder(spec: &PodSpec, ignore_preferences: bool, needs_last_resort: bool) -> Vec<Rung<'_>> {
    let mut levels = if ignore_preferences { vec![Rung::default()] } else { preference_levels(spec) };
    if needs_last_resort {
        levels.push(Rung { last_resort: true, ..Rung::default() });
    }
    if spec.node_terms.len() < 2 {
        return levels;
    }
    let in_turn = spec.node_terms[..spec.node_terms.len() - 1].iter().take(TERMS_TRIED_IN_TURN).map(Some);
    let node_terms = in_turn.chain([None]).collect_vec();
    levels.into_iter().cartesian_product(node_terms).map(|(level, node_term)| Rung { node_term, ..level }).collect()
}

fn preference_levels(spec: &PodSpec) -> Vec<Rung<'_>> {
    let node_preferences = heaviest_first(&spec.preferred_node_terms);
    let mut rung = Rung {
        node_preferences: node_preferences.clone(),
        affinity: heaviest_first(&spec.preferred_affinity),
        anti_affinity: heaviest_first(&spec.preferred_anti_affinity),
        spread: spec.spread.iter().filter(|spread| !spread.required).collect(),
        ..Rung::default()
    };
    let mut levels = vec![rung.clone()];
    // Node preferences often exclude each other, so after one try at all of them they count one at a time.
    if node_preferences.len() > 1 {
        rung.node_preferences.truncate(1);
        levels.push(rung.clone());
    }
    while !rung.affinity.is_empty() {
        rung.affinity.remove(0);
        levels.push(rung.clone());
    }
    while !rung.anti_affinity.is_empty() {
        rung.anti_affinity.remove(0);
        levels.push(rung.clone());
    }
    for next in 1..=node_preferences.len() {
        rung.node_preferences = node_preferences.get(next).copied().into_iter().collect();
        levels.push(rung.clone());
    }
    while !rung.spread.is_empty() {
        rung.spread.remove(0);
        levels.push(rung.clone());
    }
    levels
}
