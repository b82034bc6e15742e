//! Placement targets: everywhere that a pod could run, and the bit sets of those that selectors and
//! tolerations allow.
//!
//! A target is an offer or an existing node. Targets are numbered with the offers first.

use std::cell::RefCell;
use std::rc::Rc;

use fixedbitset::FixedBitSet;
use joiner_model::{Effect, Operator, PodSpec, Requirement, Selector, StateNode, Taint, keys};
use rustc_hash::FxHashMap;

use super::offers::{Offer, is_of_offering};
use crate::intern::Numbering;

/// A set of targets, with one bit for each.
pub type TargetSet = FixedBitSet;

/// The value of one label on every target.
pub struct LabelColumn {
    pub values: Numbering<String>,
    /// For each target, the index of its value, or `None` if it lacks the label.
    pub of_target: Vec<Option<usize>>,
}

/// The offers and the existing nodes, with caches for matching labels against all of them at once.
pub struct PlacementTargets<'a> {
    pub offers: Vec<Offer<'a>>,
    pub state_nodes: Vec<&'a StateNode>,
    /// Each distinct list of taints, with the targets that have it.
    tainted: Vec<(&'a [Taint], TargetSet)>,
    columns: RefCell<FxHashMap<String, Rc<LabelColumn>>>,
    matches: RefCell<FxHashMap<Requirement, TargetSet>>,
}

impl<'a> PlacementTargets<'a> {
    pub fn new(offers: Vec<Offer<'a>>, state_nodes: Vec<&'a StateNode>) -> Self {
        let count = offers.len() + state_nodes.len();
        let of_offers = offers.iter().map(|offer| &offer.pool.template.taints);
        let mut tainted = FxHashMap::default();
        for (target, taints) in of_offers
            .chain(state_nodes.iter().map(|state_node| &state_node.taints))
            .enumerate()
        {
            if !taints.is_empty() {
                tainted
                    .entry(taints.as_slice())
                    .or_insert_with(|| TargetSet::with_capacity(count))
                    .insert(target);
            }
        }
        let tainted = tainted.into_iter().collect();
        Self {
            offers,
            state_nodes,
            tainted,
            columns: RefCell::default(),
            matches: RefCell::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.offers.len() + self.state_nodes.len()
    }

    pub fn none(&self) -> TargetSet {
        TargetSet::with_capacity(self.len())
    }

    pub fn all(&self) -> TargetSet {
        let mut all = self.none();
        all.insert_range(..);
        all
    }

    pub fn filter(&self, keep: impl Fn(usize) -> bool) -> TargetSet {
        let mut set = self.none();
        set.extend((0..self.len()).filter(|target| keep(*target)));
        set
    }

    /// Returns the offers in a set of targets, cheapest first.
    pub fn offers_in<'s>(&self, set: &'s TargetSet) -> impl Iterator<Item = usize> + use<'s> {
        let count = self.offers.len();
        set.ones().take_while(move |target| *target < count)
    }

    /// Removes from `set` the offers that are not in `allowed`, and leaves its existing nodes
    /// alone.
    pub fn restrict_offers(&self, set: &mut TargetSet, mut allowed: TargetSet) {
        allowed.insert_range(self.offers.len()..);
        set.intersect_with(&allowed);
    }

    pub fn column(&self, key: &str) -> Rc<LabelColumn> {
        if let Some(column) = self.columns.borrow().get(key) {
            return Rc::clone(column);
        }
        let of_state_nodes = self.state_nodes.iter().map(|state_node| {
            state_node
                .labels
                .get(key)
                .map(String::as_str)
                .or((key == keys::HOSTNAME).then_some(&state_node.name))
        });
        let mut seen = Numbering::default();
        let mut of_target = Vec::with_capacity(self.len());
        let by_type = !is_of_offering(key);
        for (target, offer) in self.offers.iter().enumerate() {
            let same_type = target
                .checked_sub(1)
                .filter(|before| by_type && offer.has_same_type_as(&self.offers[*before]));
            of_target.push(same_type.map_or_else(
                || offer.label(key).map(|value| seen.intern(value)),
                |same_type| of_target[same_type],
            ));
        }
        of_target.extend(of_state_nodes.map(|value| value.map(|value| seen.intern(value))));
        let mut values = Numbering::default();
        for value in seen.values() {
            values.intern((*value).to_owned());
        }
        let column = Rc::new(LabelColumn { values, of_target });
        self.columns
            .borrow_mut()
            .insert(key.to_owned(), Rc::clone(&column));
        column
    }

    /// Returns the targets that meet a requirement.
    pub fn meeting(&self, requirement: &Requirement) -> TargetSet {
        if let Some(set) = self.matches.borrow().get(requirement) {
            return set.clone();
        }
        let column = self.column(&requirement.key);
        let mut accepted = FixedBitSet::with_capacity(column.values.values().len());
        if requirement.operator == Operator::In {
            accepted.extend(
                requirement
                    .values
                    .iter()
                    .filter_map(|value| column.values.find(value)),
            );
        } else {
            accepted.extend(
                (0..accepted.len())
                    .filter(|value| requirement.accepts(Some(&column.values[*value]))),
            );
        }
        let without = requirement.accepts(None);
        let set = self.filter(|target| {
            column.of_target[target].map_or(without, |value| accepted.contains(value))
        });
        self.matches
            .borrow_mut()
            .insert(requirement.clone(), set.clone());
        set
    }

    pub fn selected_by(&self, selector: &Selector) -> TargetSet {
        let mut set = self.all();
        selector
            .0
            .iter()
            .for_each(|requirement| set.intersect_with(&self.meeting(requirement)));
        set
    }

    /// Returns the targets that match any of the terms, or every target if there is no term.
    pub fn selected_by_any(&self, terms: &[Selector]) -> TargetSet {
        let each = terms.iter().map(|term| self.selected_by(term));
        each.reduce(|union, set| &union | &set)
            .unwrap_or_else(|| self.all())
    }

    pub fn labelled(&self, key: &str) -> TargetSet {
        self.meeting(&Requirement {
            key: key.to_owned(),
            operator: Operator::Exists,
            ..Requirement::default()
        })
    }

    /// Returns the targets that the pod's node selector and required node affinity allow.
    pub fn wanted_by(&self, spec: &PodSpec) -> TargetSet {
        &self.selected_by(&spec.node_selector) & &self.selected_by_any(&spec.node_terms)
    }

    /// Returns the targets whose taints the pod tolerates. `PreferNoSchedule` taints count only
    /// with `heed_preferences`.
    pub fn tolerated_by(&self, spec: &PodSpec, heed_preferences: bool) -> TargetSet {
        let repels = |taint: &Taint| {
            (heed_preferences || taint.effect != Effect::PreferNoSchedule) && !spec.tolerates(taint)
        };
        let mut set = self.all();
        for (_, targets) in self
            .tainted
            .iter()
            .filter(|(taints, _)| taints.iter().any(repels))
        {
            set.difference_with(targets);
        }
        set
    }

    pub fn has_preference_taints(&self) -> bool {
        self.tainted
            .iter()
            .flat_map(|(taints, _)| *taints)
            .any(|taint| taint.effect == Effect::PreferNoSchedule)
    }
}
