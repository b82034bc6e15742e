//! Labels that a NodePool leaves open, such as the requirement `capacity-spread In [1, 2, 3]`.
//!
//! No instance type decides such a label, so the plan picks its value for each new node.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use joiner_model::{Labels, NodePool, Operator, PodSpec, Requirement, Selector, keys};

/// Each combination of values multiplies a pool's offers, so their number is capped.
const MOST_COMBINATIONS: usize = 256;

/// The custom label keys that pods or DaemonSets select or spread by, with the values that they
/// name.
#[derive(Default)]
pub struct RequestedLabels<'a>(BTreeMap<&'a str, BTreeSet<String>>);

impl<'a> RequestedLabels<'a> {
    pub fn note_spec(&mut self, spec: &'a PodSpec) {
        node_selectors(spec).for_each(|term| self.note_selector(term));
        for key in topology_keys(spec).filter(|key| !keys::is_set_by_instance(key)) {
            self.0.entry(key).or_default();
        }
    }

    pub fn note_selector(&mut self, selector: &'a Selector) {
        for requirement in selector
            .0
            .iter()
            .filter(|requirement| !keys::is_set_by_instance(&requirement.key))
        {
            self.0
                .entry(&requirement.key)
                .or_default()
                .extend(likely_values(requirement));
        }
    }

    /// Returns every combination of values for the pool's open labels that could matter to a pod.
    /// An empty list means that the pool's requirements contradict each other.
    pub fn choices(&self, pool: &NodePool) -> Vec<Labels> {
        let open = pool
            .template
            .requirements
            .iter()
            .map(|requirement| requirement.key.as_str());
        let open = open.filter(|key| {
            !keys::is_set_by_instance(key) && !pool.template.labels.contains_key(*key)
        });
        let mut choices = vec![Labels::new()];
        for key in open.unique() {
            let values = self.values(pool, key);
            let extended = choices
                .iter()
                .cartesian_product(&values)
                .map(|(choice, value)| {
                    choice
                        .clone()
                        .into_iter()
                        .chain(value.clone().map(|value| (key.to_owned(), value)))
                        .collect()
                });
            choices = extended.take(MOST_COMBINATIONS).collect();
        }
        choices
    }

    /// Returns the values worth trying for one key. `None` means that the node does not get the
    /// label.
    fn values(&self, pool: &NodePool, key: &str) -> Vec<Option<String>> {
        let rules: Vec<_> = pool
            .template
            .requirements
            .iter()
            .filter(|requirement| requirement.key == key)
            .collect();
        let wanted = self.0.get(key);
        let named = rules
            .iter()
            .flat_map(|rule| likely_values(rule))
            .chain(wanted.into_iter().flatten().cloned());
        let allowed =
            |value: &Option<String>| rules.iter().all(|rule| rule.accepts(value.as_deref()));
        let mut values: Vec<_> = [None]
            .into_iter()
            .chain(named.map(Some))
            .unique()
            .filter(allowed)
            .collect();
        if values.is_empty() {
            values.extend(Some(Some("true".to_owned())).filter(allowed));
        }
        if wanted.is_none() {
            values.truncate(1);
        }
        values
    }
}

/// Returns all node selector terms of a pod, both required and preferred.
pub fn node_selectors(spec: &PodSpec) -> impl Iterator<Item = &Selector> {
    let preferred = spec
        .preferred_node_terms
        .iter()
        .map(|preference| &preference.term);
    spec.node_terms
        .iter()
        .chain(preferred)
        .chain([&spec.node_selector])
}

/// Returns the topology key of each of a pod's affinities, anti-affinities and spreads.
pub fn topology_keys(spec: &PodSpec) -> impl Iterator<Item = &String> {
    let preferred = spec
        .preferred_affinity
        .iter()
        .chain(&spec.preferred_anti_affinity)
        .map(|preference| &preference.term);
    let terms = spec
        .affinity
        .iter()
        .chain(&spec.anti_affinity)
        .chain(preferred);
    terms
        .map(|term| &term.topology_key)
        .chain(spec.spread.iter().map(|rule| &rule.topology_key))
}

/// Returns values that meet the requirement, as far as they can be derived from those that it
/// names.
fn likely_values(requirement: &Requirement) -> Vec<String> {
    let hostname_affinity = |step: i64| {
        let bounds = requirement
            .values
            .iter()
            .filter_map(|bound| bound.parse::<i64>().ok()?.checked_add(step));
        bounds
            .filter(|value| *value >= 0)
            .map(|value| value.to_string())
            .collect()
    };
    match requirement.operator {
        Operator::In | Operator::Gte | Operator::Lte => requirement.values.clone(),
        Operator::Gt => hostname_affinity(1),
        Operator::Lt => hostname_affinity(-1),
        Operator::NotIn | Operator::Exists | Operator::DoesNotExist => Vec::new(),
    }
}
