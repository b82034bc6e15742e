//! Placement targets: everywhere that a pod could run, and the bit sets of those that selectors and
//! tolerations allow.
//!
//! A target is an offer or an existing node. Targets are numbered with the offers first.

use std::cell::RefCell;
use std::rc::Rc;

use fixedbitset::FixedBitSet;
use joiner_model::{Effect, Operator, PodSpec, Requirement, Selector, StateNode, Taint, keys};
use rustc_hash::{FxHashMap, FxHashSet};

use super::folded_labels::FoldedLabels;
use super::offers::{Offer, is_of_offering};
use crate::intern::Numbering;

/// A set of targets, with one bit for each.
pub type TargetSet = FixedBitSet;

/// A label key, invalid in Kubernetes, that has the same value on every target.
pub const WHOLE_CLUSTER: &str = "*";

/// The value of one label on every target.
pub struct LabelColumn {
    pub values: Numbering<String>,
    /// For each target, the index of its value, or `None` if it lacks the label.
    pub of_target: Vec<Option<usize>>,
    /// For each value, the targets that have it, in ascending order.
    targets_with: Vec<Vec<usize>>,
}

/// The offers and the existing nodes, with caches for matching labels against all of them at once.
pub struct PlacementTargets<'a> {
    pub offers: Vec<Offer<'a>>,
    pub state_nodes: Vec<&'a StateNode>,
    /// The offers of each pool of the snapshot: reservations first, and then the cheapest.
    pub offers_of_pool: Vec<Vec<usize>>,
    pub folded: FoldedLabels<'a>,
    untainted: TargetSet,
    /// Each distinct list of taints, with the targets that have it.
    tainted: Vec<(&'a [Taint], TargetSet)>,
    columns: RefCell<FxHashMap<String, Rc<LabelColumn>>>,
    matches: RefCell<FxHashMap<Requirement, TargetSet>>,
}

impl<'a> PlacementTargets<'a> {
    pub fn new(
        pools: usize,
        offers: Vec<Offer<'a>>,
        state_nodes: Vec<&'a StateNode>,
        folded: FoldedLabels<'a>,
    ) -> Self {
        let mut offers_of_pool = vec![Vec::new(); pools];
        for (index, offer) in offers.iter().enumerate() {
            offers_of_pool[offer.pool_index].push(index);
        }
        for own in &mut offers_of_pool {
            own.sort_by_key(|offer| !offers[*offer].is_reserved());
        }
        let count = offers.len() + state_nodes.len();
        let mut untainted = TargetSet::with_capacity(count);
        let of_offers = offers.iter().map(|offer| &offer.pool.template.taints);
        let mut tainted = FxHashMap::default();
        for (target, taints) in of_offers
            .chain(state_nodes.iter().map(|state_node| &state_node.taints))
            .enumerate()
        {
            if taints.is_empty() {
                untainted.insert(target);
            } else {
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
            offers_of_pool,
            folded,
            untainted,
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
                .or(keys::names_node(key).then_some(&state_node.name))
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
        if key == WHOLE_CLUSTER {
            of_target.fill(Some(seen.intern(WHOLE_CLUSTER)));
        }
        let mut values = Numbering::default();
        for value in seen.values() {
            values.intern((*value).to_owned());
        }
        let mut targets_with = vec![Vec::new(); values.values().len()];
        for (target, value) in of_target.iter().enumerate() {
            if let Some(value) = value {
                targets_with[*value].push(target);
            }
        }
        let column = Rc::new(LabelColumn {
            values,
            of_target,
            targets_with,
        });
        self.columns
            .borrow_mut()
            .insert(key.to_owned(), Rc::clone(&column));
        column
    }

    /// Returns the targets that meet a requirement. An offer with a stand-in for a listed value
    /// does.
    pub fn meeting(&self, requirement: &Requirement) -> TargetSet {
        if let Some(set) = self.matches.borrow().get(requirement) {
            return set.clone();
        }
        let column = self.column(&requirement.key);
        let having = |value: &str| {
            let found = column.values.find(&value.to_owned());
            found.map_or(&[][..], |value| &column.targets_with[value][..])
        };
        let mut set = self.none();
        match requirement.operator {
            Operator::In | Operator::NotIn => {
                let folded = self.folded.get(&requirement.key);
                let folded = folded.filter(|_| requirement.operator == Operator::In);
                let is_offer = |target: &usize| *target < self.offers.len();
                let mut offered = FxHashSet::default();
                for value in &requirement.values {
                    let own = having(value);
                    set.extend(own[own.partition_point(is_offer)..].iter().copied());
                    offered.insert(folded.map_or(value.as_str(), |label| label.stand_in(value)));
                }
                for value in offered {
                    set.extend(having(value).iter().copied().take_while(is_offer));
                }
                if requirement.operator == Operator::NotIn {
                    set.toggle_range(..);
                }
            }
            _ => {
                // Only the values that fare otherwise than a missing label are visited.
                let without = requirement.accepts(None);
                for (value, targets) in column.values.values().iter().zip(&column.targets_with) {
                    if requirement.accepts(Some(value)) != without {
                        set.extend(targets.iter().copied());
                    }
                }
                if without {
                    set.toggle_range(..);
                }
            }
        }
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
        let mut set = self.untainted.clone();
        for (_, targets) in self
            .tainted
            .iter()
            .filter(|(taints, _)| !taints.iter().any(repels))
        {
            set.union_with(targets);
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
