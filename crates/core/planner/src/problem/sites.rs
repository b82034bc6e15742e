//! Every place where a pod could run, and bit sets over them: the offers first, then the hosts.

use std::cell::RefCell;
use std::rc::Rc;

use fixedbitset::FixedBitSet;
use joiner_model::{Effect, Operator, PodSpec, Requirement, Selector, StateNode, Taint, keys};
use rustc_hash::FxHashMap;

use super::market::{Offer, is_of_offering};
use crate::intern::Interner;

pub type SiteSet = FixedBitSet;

/// One label's value on every site.
pub struct Column {
    pub values: Interner<String>,
    pub of_site: Vec<Option<usize>>,
}

pub struct Sites<'a> {
    pub offers: Vec<Offer<'a>>,
    pub state_nodes: Vec<&'a StateNode>,
    tainted: Vec<(&'a [Taint], SiteSet)>,
    columns: RefCell<FxHashMap<String, Rc<Column>>>,
    matches: RefCell<FxHashMap<Requirement, SiteSet>>,
}

impl<'a> Sites<'a> {
    pub fn new(offers: Vec<Offer<'a>>, state_nodes: Vec<&'a StateNode>) -> Self {
        let count = offers.len() + state_nodes.len();
        let of_offers = offers.iter().map(|offer| &offer.pool.template.taints);
        let mut tainted = FxHashMap::default();
        for (site, taints) in of_offers.chain(state_nodes.iter().map(|state_node| &state_node.taints)).enumerate() {
            if !taints.is_empty() {
                tainted.entry(taints.as_slice()).or_insert_with(|| SiteSet::with_capacity(count)).insert(site);
            }
        }
        let tainted = tainted.into_iter().collect();
        Self { offers, state_nodes, tainted, columns: RefCell::default(), matches: RefCell::default() }
    }

    pub fn len(&self) -> usize {
        self.offers.len() + self.state_nodes.len()
    }

    pub fn none(&self) -> SiteSet {
        SiteSet::with_capacity(self.len())
    }

    pub fn all(&self) -> SiteSet {
        let mut all = self.none();
        all.insert_range(..);
        all
    }

    pub fn filter(&self, keep: impl Fn(usize) -> bool) -> SiteSet {
        let mut set = self.none();
        set.extend((0..self.len()).filter(|site| keep(*site)));
        set
    }

    /// The offers among a set of sites, cheapest first.
    pub fn offers_in<'s>(&self, set: &'s SiteSet) -> impl Iterator<Item = usize> + use<'s> {
        let count = self.offers.len();
        set.ones().take_while(move |site| *site < count)
    }

    /// Narrows a set's offers down, and leaves its hosts alone.
    pub fn restrict_offers(&self, set: &mut SiteSet, mut allowed: SiteSet) {
        allowed.insert_range(self.offers.len()..);
        set.intersect_with(&allowed);
    }

    pub fn column(&self, key: &str) -> Rc<Column> {
        if let Some(column) = self.columns.borrow().get(key) {
            return Rc::clone(column);
        }
        let of_state_nodes = self.state_nodes.iter().map(|state_node| {
            state_node.labels.get(key).map(String::as_str).or((key == keys::HOSTNAME).then_some(&state_node.name))
        });
        let mut seen = Interner::default();
        let mut of_site = Vec::with_capacity(self.len());
        let by_type = !is_of_offering(key);
        for (site, offer) in self.offers.iter().enumerate() {
            let twin = site.checked_sub(1).filter(|before| by_type && offer.is_twin_of(&self.offers[*before]));
            of_site.push(twin.map_or_else(|| offer.label(key).map(|value| seen.intern(value)), |twin| of_site[twin]));
        }
        of_site.extend(of_state_nodes.map(|value| value.map(|value| seen.intern(value))));
        let mut values = Interner::default();
        for value in seen.values() {
            values.intern((*value).to_owned());
        }
        let column = Rc::new(Column { values, of_site });
        self.columns.borrow_mut().insert(key.to_owned(), Rc::clone(&column));
        column
    }

    pub fn meeting(&self, requirement: &Requirement) -> SiteSet {
        if let Some(set) = self.matches.borrow().get(requirement) {
            return set.clone();
        }
        let column = self.column(&requirement.key);
        let mut accepted = FixedBitSet::with_capacity(column.values.values().len());
        if requirement.operator == Operator::In {
            accepted.extend(requirement.values.iter().filter_map(|value| column.values.find(value)));
        } else {
            accepted.extend((0..accepted.len()).filter(|value| requirement.accepts(Some(&column.values[*value]))));
        }
        let without = requirement.accepts(None);
        let set = self.filter(|site| column.of_site[site].map_or(without, |value| accepted.contains(value)));
        self.matches.borrow_mut().insert(requirement.clone(), set.clone());
        set
    }

    pub fn selected_by(&self, selector: &Selector) -> SiteSet {
        let mut set = self.all();
        selector.0.iter().for_each(|requirement| set.intersect_with(&self.meeting(requirement)));
        set
    }

    /// With no term at all, every site.
    pub fn selected_by_any(&self, terms: &[Selector]) -> SiteSet {
        let each = terms.iter().map(|term| self.selected_by(term));
        each.reduce(|union, set| &union | &set).unwrap_or_else(|| self.all())
    }

    pub fn labelled(&self, key: &str) -> SiteSet {
        self.meeting(&Requirement { key: key.to_owned(), operator: Operator::Exists, ..Requirement::default() })
    }

    /// Those that the pod's node selector and required node affinity allow.
    pub fn wanted_by(&self, spec: &PodSpec) -> SiteSet {
        &self.selected_by(&spec.node_selector) & &self.selected_by_any(&spec.node_terms)
    }

    pub fn tolerated_by(&self, spec: &PodSpec, heed_preferences: bool) -> SiteSet {
        let repels =
            |taint: &Taint| (heed_preferences || taint.effect != Effect::PreferNoSchedule) && !spec.tolerates(taint);
        let mut set = self.all();
        for (_, sites) in self.tainted.iter().filter(|(taints, _)| taints.iter().any(repels)) {
            set.difference_with(sites);
        }
        set
    }

    pub fn has_preference_taints(&self) -> bool {
        self.tainted.iter().flat_map(|(taints, _)| *taints).any(|taint| taint.effect == Effect::PreferNoSchedule)
    }
}
