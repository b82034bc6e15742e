//! Preference relaxation: the order in which a pod that finds no node gives up its preferences.
//!
//! The order follows Karpenter's. Each level treats the preferences that are left as required.

use std::cmp::Reverse;

use itertools::Itertools;
use joiner_model::{AffinityTerm, PodSpec, Selector, Spread, Weighted};

/// Required node affinity terms are tried in their order, as in Karpenter. Terms beyond this many
/// are tried together.
const TERMS_TRIED_IN_TURN: usize = 8;

/// The preferences that a pod still holds to at one step of relaxation.
#[derive(Debug, Clone, Default)]
pub struct RelaxationLevel<'a> {
    /// The one required node affinity term that a new node must meet. With `None`, any of the pod's
    /// terms will do.
    pub node_term: Option<&'a Selector>,
    pub node_preferences: Vec<&'a Selector>,
    pub affinity: Vec<&'a AffinityTerm>,
    pub anti_affinity: Vec<&'a AffinityTerm>,
    /// The `ScheduleAnyway` topology spread constraints.
    pub spread: Vec<&'a Spread>,
    /// The pod accepts `PreferNoSchedule` taints and Windows nodes, and disregards other pods'
    /// preferences.
    pub last_resort: bool,
}

fn heaviest_first<T>(preferences: &[Weighted<T>]) -> Vec<&T> {
    preferences
        .iter()
        .sorted_by_key(|preference| Reverse(preference.weight))
        .map(|preference| &preference.term)
        .collect()
}

/// Returns a pod's levels, from the strictest to the last, which holds only its required rules.
pub fn relaxation_levels(
    spec: &PodSpec,
    ignore_preferences: bool,
    needs_last_resort: bool,
) -> Vec<RelaxationLevel<'_>> {
    let mut levels = if ignore_preferences {
        vec![RelaxationLevel::default()]
    } else {
        preference_levels(spec)
    };
    if needs_last_resort {
        levels.push(RelaxationLevel {
            last_resort: true,
            ..RelaxationLevel::default()
        });
    }
    if spec.node_terms.len() < 2 {
        return levels;
    }
    let in_turn = spec.node_terms[..spec.node_terms.len() - 1]
        .iter()
        .take(TERMS_TRIED_IN_TURN)
        .map(Some);
    let node_terms = in_turn.chain([None]).collect_vec();
    levels
        .into_iter()
        .cartesian_product(node_terms)
        .map(|(level, node_term)| RelaxationLevel { node_term, ..level })
        .collect()
}

fn preference_levels(spec: &PodSpec) -> Vec<RelaxationLevel<'_>> {
    let node_preferences = heaviest_first(&spec.preferred_node_terms);
    let mut current = RelaxationLevel {
        node_preferences: node_preferences.clone(),
        affinity: heaviest_first(&spec.preferred_affinity),
        anti_affinity: heaviest_first(&spec.preferred_anti_affinity),
        spread: spec
            .spread
            .iter()
            .filter(|spread| !spread.required)
            .collect(),
        ..RelaxationLevel::default()
    };
    let mut levels = vec![current.clone()];
    // Preferred node terms often exclude each other, so after one try with all of them they are
    // tried one at a time.
    if node_preferences.len() > 1 {
        current.node_preferences.truncate(1);
        levels.push(current.clone());
    }
    while !current.affinity.is_empty() {
        current.affinity.remove(0);
        levels.push(current.clone());
    }
    while !current.anti_affinity.is_empty() {
        current.anti_affinity.remove(0);
        levels.push(current.clone());
    }
    for next in 1..=node_preferences.len() {
        current.node_preferences = node_preferences.get(next).copied().into_iter().collect();
        levels.push(current.clone());
    }
    while !current.spread.is_empty() {
        current.spread.remove(0);
        levels.push(current.clone());
    }
    levels
}
