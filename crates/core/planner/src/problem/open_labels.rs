//! Labels that a pool leaves open, such as `capacity-spread In [1, 2, 3]`: the plan picks their values.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use joiner_model::{Labels, NodePool, Operator, PodSpec, Requirement, Selector, keys};

/// Each combination multiplies a pool's offers.
const MOST_COMBINATIONS: usize = 256;

/// The keys of such labels that pods or DaemonSets care about, and the values that they name.
#[derive(Default)]
pub struct Interest<'a>(BTreeMap<&'a str, BTreeSet<String>>);

impl<'a> Interest<'a> {
    pub fn note_spec(&mut self, spec: &'a PodSpec) {
        node_selectors(spec).for_each(|term| self.note_selector(term));
        for key in topology_keys(spec).filter(|key| !keys::is_set_by_machine(key)) {
            self.0.entry(key).or_default();
        }
    }

    pub fn note_selector(&mut self, selector: &'a Selector) {
        for requirement in selector.0.iter().filter(|requirement| !keys::is_set_by_machine(&requirement.key)) {
            self.0.entry(&requirement.key).or_default().extend(likely_values(requirement));
        }
    }

    /// Every choice of values that could make a difference. With none, the pool contradicts itself.
    pub fn choices(&self, pool: &NodePool) -> Vec<Labels> {
        let open = pool.template.requirements.iter().map(|requirement| requirement.key.as_str());
        let open = open.filter(|key| !keys::is_set_by_machine(key) && !pool.template.labels.contains_key(*key));
        let mut choices = vec![Labels::new()];
        for key in open.unique() {
            let values = self.values(pool, key);
            let extended = choices.iter().cartesian_product(&values).map(|(choice, value)| {
                choice.clone().into_iter().chain(value.clone().map(|value| (key.to_owned(), value))).collect()
            });
            choices = extended.take(MOST_COMBINATIONS).collect();
        }
        choices
    }

    /// `None` leaves the label off.
    fn values(&self, pool: &NodePool, key: &str) -> Vec<Option<String>> {
        let rules: Vec<_> = pool.template.requirements.iter().filter(|requirement| requirement.key == key).collect();
        let wanted = self.0.get(key);
        let named = rules.iter().flat_map(|rule| likely_values(rule)).chain(wanted.into_iter().flatten().cloned());
        let allowed = |value: &Option<String>| rules.iter().all(|rule| rule.accepts(value.as_deref()));
        let mut values: Vec<_> = [None].into_iter().chain(named.map(Some)).unique().filter(allowed).collect();
        if values.is_empty() {
            values.extend(Some(Some("true".to_owned())).filter(allowed));
        }
        if wanted.is_none() {
            values.truncate(1);
        }
        values
    }
}

/// Required and preferred ones alike.
pub fn node_selectors(spec: &PodSpec) -> impl Iterator<Item = &Selector> {
    let preferred = spec.preferred_node_terms.iter().map(|preference| &preference.term);
    spec.node_terms.iter().chain(preferred).chain([&spec.node_selector])
}

/// Of every affinity, anti-affinity and spread.
pub fn topology_keys(spec: &PodSpec) -> impl Iterator<Item = &String> {
    let preferred = spec.preferred_affinity.iter().chain(&spec.preferred_anti_affinity).map(|wish| &wish.term);
    let terms = spec.affinity.iter().chain(&spec.anti_affinity).chain(preferred);
    terms.map(|term| &term.topology_key).chain(spec.spread.iter().map(|rule| &rule.topology_key))
}

/// Values that meet the requirement, as far as it names any.
fn likely_values(requirement: &Requirement) -> Vec<String> {
    let beside = |step: i64| {
        let bounds = requirement.values.iter().filter_map(|bound| bound.parse::<i64>().ok()?.checked_add(step));
        bounds.filter(|value| *value >= 0).map(|value| value.to_string()).collect()
    };
    match requirement.operator {
        Operator::In | Operator::Gte | Operator::Lte => requirement.values.clone(),
        Operator::Gt => beside(1),
        Operator::Lt => beside(-1),
        Operator::NotIn | Operator::Exists | Operator::DoesNotExist => Vec::new(),
    }
}
