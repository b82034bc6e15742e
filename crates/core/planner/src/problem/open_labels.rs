//! Labels that a NodePool leaves open, such as the requirement `capacity-spread In [1, 2, 3]`.
//!
//! No instance type decides such a label, so the plan picks its value for each new node.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use joiner_model::{Labels, NodePool, Operator, PodSpec, Requirement, Selector, keys};

use super::folded_labels::FoldedLabels;

/// Each combination of values multiplies a pool's offers. Beyond this many, only those that some pod
/// asks for are added.
const ALL_COMBINATIONS: usize = 256;

/// The values worth trying for one open label. `None` means that the node does not get the label.
type Candidates<'k> = (&'k str, Vec<Option<String>>);

/// What the pending pods, their volumes and the DaemonSets ask of custom labels.
#[derive(Default)]
pub struct RequestedLabels<'a> {
    /// The keys that they select or spread by, with the values that they name.
    named: BTreeMap<&'a str, BTreeSet<String>>,
    /// The further values that pools name for those keys.
    of_pools: BTreeMap<String, BTreeSet<String>>,
    topology_keys: BTreeSet<&'a str>,
    pods: Vec<&'a PodSpec>,
    /// The node selector terms of volumes and DaemonSets.
    other_selectors: Vec<&'a Selector>,
    pub folded: FoldedLabels<'a>,
}

impl<'a> RequestedLabels<'a> {
    pub fn note_pod(&mut self, spec: &'a PodSpec) {
        self.pods.push(spec);
        spec.node_selectors()
            .for_each(|term| self.note_values(term));
        self.note_topology_keys(spec);
    }

    pub fn note_daemon(&mut self, spec: &'a PodSpec) {
        spec.node_selectors()
            .for_each(|term| self.note_selector(term));
        self.note_topology_keys(spec);
    }

    /// Notes a node selector term that is not a pending pod's own.
    pub fn note_selector(&mut self, selector: &'a Selector) {
        self.other_selectors.push(selector);
        self.note_values(selector);
    }

    fn note_topology_keys(&mut self, spec: &'a PodSpec) {
        for key in spec
            .topology_keys()
            .filter(|key| !keys::is_set_by_instance(key))
        {
            self.named.entry(key).or_default();
            self.topology_keys.insert(key);
        }
    }

    fn note_values(&mut self, selector: &'a Selector) {
        for requirement in selector
            .0
            .iter()
            .filter(|requirement| !keys::is_set_by_instance(&requirement.key))
        {
            self.named
                .entry(&requirement.key)
                .or_default()
                .extend(likely_values(requirement));
        }
    }

    /// Adds the values that a pool names for the requested keys. Call it after noting all requests.
    pub fn note_pool(&mut self, pool: &NodePool) {
        for requirement in &pool.template.requirements {
            if let Some(values) = self.named.get(requirement.key.as_str()) {
                let more = likely_values(requirement).into_iter();
                let more = more.filter(|value| !values.contains(value));
                (self.of_pools.entry(requirement.key.clone()).or_default()).extend(more);
            }
        }
    }

    /// Returns the values that requests and pools name for a requested key.
    pub fn named_values(&self, key: &str) -> impl Iterator<Item = &String> {
        let sets = [self.named.get(key), self.of_pools.get(key)];
        sets.into_iter().flatten().flatten()
    }

    pub fn is_topology_key(&self, key: &str) -> bool {
        self.topology_keys.contains(key)
    }

    pub fn other_selectors(&self) -> impl Iterator<Item = &'a Selector> {
        self.other_selectors.iter().copied()
    }

    /// Returns whether a pending pod asks for dedicated tenancy.
    pub fn wants_dedicated(&self) -> bool {
        let mut terms = self.pods.iter().flat_map(|spec| spec.node_selectors());
        terms.any(|term| term.0.iter().any(Requirement::rules_out_shared_tenancy))
    }

    /// Returns the combinations of values for the pool's open labels that could matter to a pod.
    /// An empty list means that the pool's requirements contradict each other.
    pub fn choices(&self, pool: &NodePool) -> Vec<Labels> {
        let candidates = open_keys(pool)
            .map(|key| (key, self.values(pool, key)))
            .collect_vec();
        let mut choices = combinations(&candidates);
        let count = (candidates.iter()).fold(1, |count: usize, (_, values)| {
            count.saturating_mul(values.len())
        });
        if choices.len() == count {
            return choices;
        }
        for spec in &self.pods {
            choices.extend(self.choices_for(spec, &candidates));
        }
        choices.into_iter().unique().collect()
    }

    /// Returns a combination for each term of a pod, with and without each preference. A label that
    /// the pod spreads by takes every value.
    fn choices_for(&self, spec: &PodSpec, candidates: &[Candidates]) -> Vec<Labels> {
        let terms = spec.node_terms.iter().map(Some).pad_using(1, |_| None);
        let preferred = spec.preferred_node_terms.iter();
        let preferred = preferred.map(|preference| Some(&preference.term));
        let mut choices = Vec::new();
        for (term, preference) in terms.cartesian_product(preferred.chain([None])) {
            let selectors = [Some(&spec.node_selector), term, preference];
            let rules = selectors.into_iter().flatten().flat_map(|term| &term.0);
            let narrowed = candidates.iter().map(|(key, values)| {
                let accepted = values.iter().filter(|value| {
                    let mut rules = rules.clone().filter(|rule| rule.key == *key);
                    rules.all(|rule| self.folded.accepts(rule, value.as_deref()))
                });
                let spreads = spec.topology_keys().any(|own| own == key);
                let most = if spreads { usize::MAX } else { 1 };
                (*key, accepted.take(most).cloned().collect())
            });
            choices.extend(combinations(&narrowed.collect_vec()));
        }
        choices
    }

    fn values(&self, pool: &NodePool, key: &str) -> Vec<Option<String>> {
        let rules: Vec<_> = pool
            .template
            .requirements
            .iter()
            .filter(|requirement| requirement.key == key)
            .collect();
        let wanted = self.named.get(key);
        let folded = self.folded.get(key);
        let named = rules
            .iter()
            .flat_map(|rule| likely_values(rule))
            .chain(wanted.into_iter().flatten().cloned())
            .map(|value| {
                folded
                    .map_or(&*value, |label| label.stand_in(&value))
                    .to_owned()
            });
        let allowed =
            |value: &Option<String>| rules.iter().all(|rule| rule.accepts(value.as_deref()));
        let most = if wanted.is_some() { usize::MAX } else { 1 };
        let mut values: Vec<_> = [None]
            .into_iter()
            .chain(named.map(Some))
            .unique()
            .filter(allowed)
            .take(most)
            .collect();
        if values.is_empty() {
            values.extend(Some(Some("true".to_owned())).filter(allowed));
        }
        values
    }
}

/// Returns the labels that a pool leaves open.
pub fn open_keys(pool: &NodePool) -> impl Iterator<Item = &str> {
    let required = pool.template.requirements.iter();
    required
        .map(|requirement| requirement.key.as_str())
        .filter(|key| !keys::is_set_by_instance(key) && !pool.template.labels.contains_key(*key))
        .unique()
}

/// Returns the first combinations of the values. These are all of them if they are few, or if only
/// one label has several values.
fn combinations(candidates: &[Candidates]) -> Vec<Labels> {
    let counts = candidates.iter().map(|(_, values)| values.len());
    let most = counts.fold(ALL_COMBINATIONS, usize::max);
    let mut choices = vec![Labels::new()];
    for (key, values) in candidates {
        let extended = choices
            .iter()
            .cartesian_product(values)
            .map(|(choice, value)| {
                choice
                    .clone()
                    .into_iter()
                    .chain(value.clone().map(|value| ((*key).to_owned(), value)))
                    .collect()
            });
        choices = extended.take(most).collect();
    }
    choices
}

/// Returns values that meet the requirement, as far as they can be derived from those that it
/// names.
fn likely_values(requirement: &Requirement) -> Vec<String> {
    let beside = |step: i64| {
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
        Operator::Gt => beside(1),
        Operator::Lt => beside(-1),
        Operator::NotIn | Operator::Exists | Operator::DoesNotExist => Vec::new(),
    }
}
