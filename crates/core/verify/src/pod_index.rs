//! An index of which pods are on which nodes, so that a selector visits little more than the pods
//! that it matches.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{AffinityTerm, DaemonSet, Labels, Operator, Pod, PodSpec, Selector, keys};
use rustc_hash::FxHashMap;

use crate::node_view::NodeView;

const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

/// How topology rules count a pod.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Presence {
    /// The pod was there before the plan, and every rule counts it.
    Running,
    /// The pod is terminating, or is a DaemonSet's pod that has yet to be created. Affinity and
    /// anti-affinity count it, but spreads do not.
    Uncounted,
    /// The plan puts the pod there.
    Planned,
}

impl Presence {
    pub fn of_running(pod: &Pod) -> Self {
        if pod.deleted.is_some() {
            Self::Uncounted
        } else {
            Self::Running
        }
    }
}

/// Some pods of one replica group on one node.
pub(crate) struct PodsOnNode<'a> {
    /// The node's position in [`PodIndex::nodes`].
    pub position: usize,
    pub presence: Presence,
    pub count: u32,
    /// The first of the pods. It is `None` for a DaemonSet's pod that has yet to be created.
    pub pod: Option<&'a Pod>,
}

/// Pods that share a namespace and a spec.
pub(crate) struct ReplicaGroup<'a> {
    pub namespace: &'a str,
    pub spec: &'a PodSpec,
    pub entries: Vec<PodsOnNode<'a>>,
    pub has_planned: bool,
}

/// The replica groups of one namespace.
#[derive(Default)]
struct NamespaceIndex<'a> {
    replica_groups: Vec<usize>,
    by_label: FxHashMap<(&'a str, &'a str), Vec<usize>>,
}

/// The nodes, and their pods by replica group, namespace and label.
pub(crate) struct PodIndex<'a> {
    pub nodes: Vec<NodeView<'a>>,
    pub replica_groups: Vec<ReplicaGroup<'a>>,
    /// The replica groups that have required anti-affinity.
    pub with_anti_affinity: Vec<usize>,
    by_spec: FxHashMap<(&'a str, *const PodSpec), usize>,
    namespaces: FxHashMap<&'a str, NamespaceIndex<'a>>,
    namespace_labels: &'a BTreeMap<String, Labels>,
}

impl<'a> PodIndex<'a> {
    pub fn new(namespace_labels: &'a BTreeMap<String, Labels>) -> Self {
        Self {
            nodes: Vec::new(),
            replica_groups: Vec::new(),
            with_anti_affinity: Vec::new(),
            by_spec: FxHashMap::default(),
            namespaces: FxHashMap::default(),
            namespace_labels,
        }
    }

    pub fn add_node(&mut self, node: NodeView<'a>) -> usize {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    pub fn add_pod(&mut self, position: usize, pod: &'a Pod, presence: Presence) {
        self.insert(
            &pod.namespace,
            &pod.spec,
            PodsOnNode {
                position,
                presence,
                count: 1,
                pod: Some(pod),
            },
        );
    }

    pub fn add_daemon(&mut self, position: usize, daemon: &'a DaemonSet) {
        self.insert(
            &daemon.namespace,
            &daemon.spec,
            PodsOnNode {
                position,
                presence: Presence::Uncounted,
                count: 1,
                pod: None,
            },
        );
    }

    fn insert(&mut self, namespace: &'a str, spec: &'a Arc<PodSpec>, entry: PodsOnNode<'a>) {
        let unused = self.replica_groups.len();
        let id = *self
            .by_spec
            .entry((namespace, Arc::as_ptr(spec)))
            .or_insert(unused);
        if id == unused {
            self.replica_groups.push(ReplicaGroup {
                namespace,
                spec,
                entries: Vec::new(),
                has_planned: false,
            });
            if !spec.anti_affinity.is_empty() {
                self.with_anti_affinity.push(id);
            }
            let in_namespace = self.namespaces.entry(namespace).or_default();
            in_namespace.replica_groups.push(id);
            spec.labels.iter().for_each(|(key, value)| {
                in_namespace
                    .by_label
                    .entry((key, value))
                    .or_default()
                    .push(id)
            });
        }
        let replica_group = &mut self.replica_groups[id];
        replica_group.has_planned |= entry.presence == Presence::Planned;
        match replica_group.entries.last_mut() {
            Some(last) if last.position == entry.position && last.presence == entry.presence => {
                last.count += 1
            }
            _ => replica_group.entries.push(entry),
        }
    }

    /// Returns the domain that the pods count in. A DaemonSet's future pod counts only on its own
    /// node, where it is the first to arrive.
    pub fn domain(&self, entry: &PodsOnNode, key: &str) -> Option<&'a str> {
        if entry.pod.is_some() || key == keys::HOSTNAME {
            self.nodes[entry.position].domain(key)
        } else {
            None
        }
    }

    pub fn entries<'s>(
        &'s self,
        replica_groups: &'s [usize],
    ) -> impl Iterator<Item = &'s PodsOnNode<'a>> {
        replica_groups
            .iter()
            .flat_map(|id| &self.replica_groups[*id].entries)
    }

    /// Returns the replica groups of a namespace that a selector matches.
    pub fn select(&self, namespace: &str, selector: &Selector) -> Vec<usize> {
        let Some(in_namespace) = self.namespaces.get(namespace) else {
            return Vec::new();
        };
        let listed = selector
            .0
            .iter()
            .filter(|requirement| requirement.operator == Operator::In)
            .map(|requirement| {
                let lists = requirement
                    .values
                    .iter()
                    .filter_map(|value| in_namespace.by_label.get(&(&*requirement.key, &**value)));
                lists.collect::<Vec<_>>()
            });
        let narrowest =
            listed.min_by_key(|lists| lists.iter().map(|list| list.len()).sum::<usize>());
        let candidates = narrowest
            .unwrap_or_else(|| vec![&in_namespace.replica_groups])
            .into_iter()
            .flatten()
            .copied();
        let mut matching: Vec<_> = candidates
            .filter(|id| selector.matches(&self.replica_groups[*id].spec.labels))
            .collect();
        matching.sort_unstable();
        matching.dedup();
        matching
    }

    /// Returns the replica groups that match all of the terms of a pod in `own_namespace`.
    pub fn select_by_terms(&self, own_namespace: &str, terms: &[AffinityTerm]) -> Vec<usize> {
        let Some((first, rest)) = terms.split_first() else {
            return Vec::new();
        };
        let mut matching = if first.namespaces.is_empty() && first.namespace_selector.is_none() {
            self.select(own_namespace, &first.selector)
        } else {
            let reached = self
                .namespaces
                .keys()
                .filter(|namespace| self.reaches(own_namespace, first, namespace));
            reached
                .flat_map(|namespace| self.select(namespace, &first.selector))
                .collect()
        };
        matching.retain(|id| {
            self.all_select(
                own_namespace,
                rest,
                self.replica_groups[*id].namespace,
                self.replica_groups[*id].spec,
            )
        });
        matching
    }

    /// Returns whether all of these terms of a pod in `own_namespace` match a pod in `namespace`.
    pub fn all_select(
        &self,
        own_namespace: &str,
        terms: &[AffinityTerm],
        namespace: &str,
        spec: &PodSpec,
    ) -> bool {
        terms.iter().all(|term| {
            self.reaches(own_namespace, term, namespace) && term.selector.matches(&spec.labels)
        })
    }

    fn reaches(&self, own_namespace: &str, term: &AffinityTerm, namespace: &str) -> bool {
        let label = |key: &str| match key {
            NAMESPACE_NAME => Some(namespace),
            _ => self
                .namespace_labels
                .get(namespace)?
                .get(key)
                .map(String::as_str),
        };
        let selected = match &term.namespace_selector {
            Some(selector) => selector
                .0
                .iter()
                .all(|requirement| requirement.accepts(label(&requirement.key))),
            None => term.namespaces.is_empty() && namespace == own_namespace,
        };
        selected || term.namespaces.iter().any(|listed| listed == namespace)
    }
}
