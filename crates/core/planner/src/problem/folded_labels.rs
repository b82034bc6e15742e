//! Folds the many values of an open label into a few, so that they do not multiply the offers.
//!
//! With a value for each tenant, nothing tells the values apart but that each tenant's pods need
//! their own. Values that every pool and every other requirement treats alike get one *stand-in*,
//! and only stand-ins have offers. A pod's own `In` requirement becomes [`NeededValues`], which keep
//! it off the new nodes of other tenants, and give its node the real value at the end.

use std::cell::RefCell;

use itertools::Itertools;
use joiner_model::{Labels, Operator, PodSpec, Requirement, Selector, Snapshot};
use rustc_hash::{FxHashMap, FxHashSet};

use super::open_labels::{RequestedLabels, open_keys};
use super::replica_groups::ReplicaGroup;
use super::topology_groups::{PodQuery, TopologyGroup, TopologyGroupIndex};
use crate::intern::Numbering;

/// A label with up to this many values is not folded, since the packer then weighs all of its pods
/// together. Nor are as few lists of several values, whose pods can then share nodes with others.
const FEW: usize = 16;

/// The values, of one folded label, of which a pod's node must have one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct NeededValues {
    /// The label's index among the folded ones.
    pub label: usize,
    /// The index of the list of values. Pods with different lists do not share a new node.
    pub values: usize,
}

/// One open label whose values are folded.
pub struct FoldedLabel<'a> {
    key: &'a str,
    stand_ins: FxHashMap<String, String>,
    /// The `In` requirements that tell no stand-ins apart, and so become [`NeededValues`].
    needs: FxHashSet<&'a Requirement>,
}

/// All folded labels of a problem.
#[derive(Default)]
pub struct FoldedLabels<'a> {
    labels: Vec<FoldedLabel<'a>>,
    lists: RefCell<Numbering<Vec<&'a str>>>,
}

impl FoldedLabel<'_> {
    /// Returns the value that offers have in the place of this one.
    pub fn stand_in<'v>(&'v self, value: &'v str) -> &'v str {
        self.stand_ins.get(value).map_or(value, String::as_str)
    }
}

impl<'a> FoldedLabels<'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        replica_groups: &[ReplicaGroup<'a>],
        requested: &RequestedLabels<'a>,
    ) -> Self {
        let pools = snapshot.pools.iter().map(|supply| &*supply.pool);
        let labels = pools
            .flat_map(open_keys)
            .unique()
            .filter(|key| requested.named_values(key).count() > FEW)
            .filter(|key| {
                !requested.is_topology_key(key) && !keeps_running_pods_apart(snapshot, key)
            })
            .map(|key| fold(snapshot, replica_groups, requested, key));
        Self {
            labels: labels.collect(),
            lists: RefCell::default(),
        }
    }

    pub fn get(&self, key: &str) -> Option<&FoldedLabel<'a>> {
        self.labels.iter().find(|label| label.key == key)
    }

    /// Returns whether an offer with this value, which may be a stand-in, can meet a requirement.
    pub fn accepts(&self, rule: &Requirement, value: Option<&str>) -> bool {
        match self.get(&rule.key) {
            Some(label) if rule.operator == Operator::In => {
                (rule.values.iter()).any(|listed| Some(label.stand_in(listed)) == value)
            }
            _ => rule.accepts(value),
        }
    }

    /// Returns what a pod with these preferences needs of each folded label, and the same as a
    /// requirement.
    pub fn needed_by(
        &self,
        spec: &'a PodSpec,
        preferences: &[&'a Selector],
    ) -> Vec<(NeededValues, Requirement)> {
        let needed = |(index, label): (usize, &FoldedLabel<'a>)| {
            let preferred = preferences.iter().flat_map(|term| &term.0);
            let mut needs = always_required(spec)
                .chain(preferred)
                .filter(|rule| label.needs.contains(rule));
            let mut values = needs
                .next()?
                .values
                .iter()
                .map(String::as_str)
                .collect_vec();
            needs.for_each(|rule| values.retain(|value| rule.accepts(Some(value))));
            values.sort_unstable();
            let rule = Requirement::new(label.key, Operator::In, values.iter().copied());
            let needed = NeededValues {
                label: index,
                values: self.lists.borrow_mut().intern(values),
            };
            Some((needed, rule))
        };
        self.labels.iter().enumerate().filter_map(needed).collect()
    }

    /// Returns an offer's chosen labels with each stand-in replaced by the value that the node's
    /// pods need.
    pub fn unfold(&self, chosen: &Labels, needed: &[NeededValues]) -> Labels {
        let mut labels = chosen.clone();
        for needed in needed {
            let label = &self.labels[needed.label];
            if let Some(value) = labels.get_mut(label.key)
                && let Some(own) = (self.lists.borrow()[needed.values].iter())
                    .find(|own| label.stand_in(own) == value.as_str())
            {
                *value = (*own).to_owned();
            }
        }
        labels
    }

    /// Returns the values that a node of an offer with this label could really have.
    pub fn values_of<'v>(&'v self, key: &str, stand_in: &'v str) -> Vec<&'v str> {
        let all = self.get(key).into_iter().flat_map(|label| &label.stand_ins);
        let others = all.filter(|(_, own)| *own == stand_in);
        others
            .map(|(value, _)| value.as_str())
            .chain([stand_in])
            .collect()
    }
}

/// Returns the requirements that hold on a pod's node whichever of its terms is met.
fn always_required(spec: &PodSpec) -> impl Iterator<Item = &Requirement> {
    let of_first = spec.node_terms.iter().take(1).flat_map(|term| &term.0);
    let in_all = of_first.filter(|rule| spec.node_terms.iter().all(|term| term.0.contains(rule)));
    spec.node_selector.0.iter().chain(in_all)
}

fn keeps_running_pods_apart(snapshot: &Snapshot, key: &str) -> bool {
    let running = snapshot.state_nodes.iter().flat_map(|node| &node.pods);
    running
        .flat_map(|pod| &pod.spec.anti_affinity)
        .any(|term| term.topology_key == key)
}

fn fold<'a>(
    snapshot: &'a Snapshot,
    replica_groups: &[ReplicaGroup<'a>],
    requested: &RequestedLabels<'a>,
    key: &'a str,
) -> FoldedLabel<'a> {
    let templates = || snapshot.pools.iter().map(|supply| &supply.pool.template);
    let of_others = requested.other_selectors().flat_map(|term| &term.0);
    // A stand-in meets each of these requirements if and only if all of its values do.
    let mut telling: FxHashSet<&Requirement> = templates()
        .flat_map(|template| &template.requirements)
        .chain(of_others)
        .filter(|rule| rule.key == key)
        .collect();
    let mut needs = FxHashSet::default();
    let counts_others = spreads_count_others(snapshot, replica_groups);
    for (replica_group, counts_others) in replica_groups.iter().zip(counts_others) {
        let spec = replica_group.spec;
        let of_terms = spec.node_terms.iter().flat_map(|term| &term.0);
        let optional = of_terms.filter(|rule| !always_required(spec).contains(rule));
        telling.extend(optional.filter(|rule| rule.key == key));
        let all = spec.node_selectors().flat_map(|term| &term.0);
        for rule in all.filter(|rule| rule.key == key) {
            if rule.operator == Operator::In && !counts_others {
                needs.insert(rule);
            } else {
                telling.insert(rule);
            }
        }
    }
    let lists = || needs.iter().copied().filter(|rule| rule.values.len() > 1);
    if lists().count() <= FEW {
        telling.extend(lists());
    }
    needs.retain(|rule| !telling.contains(rule));

    let mut listed_by: FxHashMap<&str, Vec<usize>> = FxHashMap::default();
    let mut bounds = Vec::new();
    for (index, rule) in telling.iter().enumerate() {
        match rule.operator {
            Operator::In | Operator::NotIn => (rule.values.iter())
                .for_each(|value| listed_by.entry(value).or_default().push(index)),
            _ => bounds.push(rule),
        }
    }
    // The offers of a pool that sets the label itself have that very value.
    let fixed: FxHashSet<_> = templates()
        .filter_map(|template| template.labels.get(key))
        .collect();
    let mut firsts = FxHashMap::default();
    let stand_ins = requested.named_values(key).map(|value| {
        let within = bounds.iter().map(|rule| rule.accepts(Some(value)));
        let traits = (
            listed_by.get(value.as_str()),
            within.collect_vec(),
            fixed.get(value),
        );
        (
            value.clone(),
            (*firsts.entry(traits).or_insert(value)).clone(),
        )
    });
    FoldedLabel {
        key,
        stand_ins: stand_ins.collect(),
        needs,
    }
}

/// Returns for each replica group whether its spreads count pending pods that select other nodes.
///
/// Such a pod counts only on a node with the spread's own value, which a stand-in would hide.
fn spreads_count_others<'a>(
    snapshot: &'a Snapshot,
    replica_groups: &[ReplicaGroup<'a>],
) -> Vec<bool> {
    let mut groups = Numbering::default();
    let spreads_of = |replica_group: &ReplicaGroup<'a>| {
        let spreads = replica_group.spec.spread.iter();
        let scoped = spreads.filter(|spread| spread.required && spread.honor_node_affinity);
        let namespace = &replica_group.sample.namespace;
        let numbers = scoped.map(|spread| {
            groups.intern(TopologyGroup::Pods {
                queries: vec![PodQuery::in_namespace(&spread.selector, namespace)],
                topology_key: None,
                for_spread: true,
            })
        });
        numbers.collect_vec()
    };
    let spreads = replica_groups.iter().map(spreads_of).collect_vec();
    let selection = |spec: &'a PodSpec| (&spec.node_selector, &spec.node_terms);
    let mut selections = vec![FxHashSet::default(); groups.values().len()];
    let index = TopologyGroupIndex::new(&groups, &snapshot.namespaces);
    for member in replica_groups {
        for group in index.groups_of(&member.sample.namespace, member.spec) {
            selections[group].insert(selection(member.spec));
        }
    }
    let counts_others = |(owner, spreads): (&ReplicaGroup<'a>, Vec<usize>)| {
        let mut counted = spreads.iter().flat_map(|group| &selections[*group]);
        counted.any(|other| *other != selection(owner.spec))
    };
    replica_groups
        .iter()
        .zip(spreads)
        .map(counts_others)
        .collect()
}
