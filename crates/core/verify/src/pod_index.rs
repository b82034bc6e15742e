//! An index of which pods are on which nodes, so that a selector visits little more than the pods
//! that it matches.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{AffinityTerm, DaemonSet, Labels, Operator, Pod, PodSpec, Selector};
use rustc_hash::{FxHashMap, FxHashSet};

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
    /// For each planned pod that still runs on a leaving node, that node.
    pub origins: Vec<NodeView<'a>>,
}

/// Some replica groups, by their labels.
#[derive(Default)]
struct LabelIndex<'a> {
    replica_groups: Vec<usize>,
    by_key: FxHashMap<&'a str, Vec<usize>>,
    by_label: FxHashMap<(&'a str, &'a str), Vec<usize>>,
}

impl<'a> LabelIndex<'a> {
    fn insert(&mut self, id: usize, labels: &'a Labels) {
        self.replica_groups.push(id);
        for (key, value) in labels {
            self.by_key.entry(key).or_default().push(id);
            self.by_label.entry((key, value)).or_default().push(id);
        }
    }

    /// Returns lists that hold every replica group that the selector matches, and few others.
    fn candidates<'s>(&'s self, selector: &'s Selector) -> Vec<&'s Vec<usize>> {
        let listed = selector.0.iter().filter_map(|requirement| {
            let key = requirement.key.as_str();
            let with_value = |value: &'s String| self.by_label.get(&(key, value.as_str()));
            match requirement.operator {
                Operator::In => Some(requirement.values.iter().filter_map(with_value).collect()),
                Operator::Exists => Some(Vec::from_iter(self.by_key.get(key))),
                _ => None,
            }
        });
        listed
            .min_by_key(|lists| total_length(lists))
            .unwrap_or_else(|| vec![&self.replica_groups])
    }
}

fn total_length(lists: &[&Vec<usize>]) -> usize {
    lists.iter().map(|list| list.len()).sum()
}

/// The replica groups that have pods in each domain of one topology key.
type Residents<'a> = FxHashMap<&'a str, Vec<usize>>;

fn add_resident<'a>(residents: &mut Residents<'a>, domain: &'a str, id: usize) {
    let of_domain = residents.entry(domain).or_default();
    if of_domain.last() != Some(&id) {
        of_domain.push(id);
    }
}

/// The nodes, and their pods by replica group, namespace and label.
pub(crate) struct PodIndex<'a> {
    pub nodes: Vec<NodeView<'a>>,
    pub replica_groups: Vec<ReplicaGroup<'a>>,
    /// The replica groups that have required anti-affinity.
    pub with_anti_affinity: Vec<usize>,
    /// The nodes that are leaving, by name.
    pub leaving: FxHashMap<&'a str, NodeView<'a>>,
    by_spec: FxHashMap<(&'a str, *const PodSpec), usize>,
    namespaces: FxHashMap<&'a str, LabelIndex<'a>>,
    all_namespaces: LabelIndex<'a>,
    /// These are kept for the topology key of each anti-affinity in the index.
    residents: FxHashMap<String, Residents<'a>>,
    namespace_labels: &'a BTreeMap<String, Labels>,
}

impl<'a> PodIndex<'a> {
    pub fn new(namespace_labels: &'a BTreeMap<String, Labels>) -> Self {
        Self {
            nodes: Vec::new(),
            replica_groups: Vec::new(),
            with_anti_affinity: Vec::new(),
            leaving: FxHashMap::default(),
            by_spec: FxHashMap::default(),
            namespaces: FxHashMap::default(),
            all_namespaces: LabelIndex::default(),
            residents: FxHashMap::default(),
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
                origins: Vec::new(),
            });
            if !spec.anti_affinity.is_empty() {
                self.with_anti_affinity.push(id);
            }
            for term in &spec.anti_affinity {
                self.track(&term.topology_key);
            }
            let in_namespace = self.namespaces.entry(namespace).or_default();
            in_namespace.insert(id, &spec.labels);
            self.all_namespaces.insert(id, &spec.labels);
        }
        for (key, residents) in &mut self.residents {
            if let Some(domain) = self.nodes[entry.position].domain(key) {
                add_resident(residents, domain, id);
            }
        }
        let replica_group = &mut self.replica_groups[id];
        if entry.presence == Presence::Planned {
            replica_group.has_planned = true;
            let origin = entry.pod.and_then(|pod| pod.node_name.as_deref());
            (replica_group.origins).extend(origin.and_then(|name| self.leaving.get(name)));
        }
        match replica_group.entries.last_mut() {
            Some(last) if last.position == entry.position && last.presence == entry.presence => {
                last.count += 1
            }
            _ => replica_group.entries.push(entry),
        }
    }

    pub fn domain(&self, entry: &PodsOnNode, key: &str) -> Option<&'a str> {
        self.nodes[entry.position].domain(key)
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
        let candidates = in_namespace.candidates(selector);
        let candidates = candidates.into_iter().flatten().copied();
        let mut matching: Vec<_> = candidates
            .filter(|id| selector.matches(&self.replica_groups[*id].spec.labels))
            .collect();
        matching.sort_unstable();
        matching.dedup();
        matching
    }

    /// Returns lists that hold every replica group that a term of a pod in `own_namespace` matches.
    fn candidates<'s>(
        &'s self,
        own_namespace: &str,
        term: &'s AffinityTerm,
    ) -> Vec<&'s Vec<usize>> {
        if term.namespace_selector.is_some() {
            return self.all_namespaces.candidates(&term.selector);
        }
        let own = term.namespaces.is_empty().then_some(own_namespace);
        (term.namespaces.iter().map(String::as_str).chain(own))
            .filter_map(|namespace| self.namespaces.get(namespace))
            .flat_map(|in_namespace| in_namespace.candidates(&term.selector))
            .collect()
    }

    /// Returns the replica groups that match all of the terms of a pod in `own_namespace`.
    pub fn select_by_terms(&self, own_namespace: &str, terms: &[AffinityTerm]) -> Vec<usize> {
        let Some(first) = terms.first() else {
            return Vec::new();
        };
        self.matching(&self.candidates(own_namespace, first), own_namespace, terms)
    }

    /// Returns replica groups that match a term, among them all that have a pod in one of `domains`.
    ///
    /// A term that matches most of the cluster, as by `NotIn`, costs only a look at those domains.
    pub fn select_in_domains(
        &self,
        own_namespace: &str,
        term: &AffinityTerm,
        domains: impl IntoIterator<Item = &'a str>,
    ) -> Vec<usize> {
        let by_labels = self.candidates(own_namespace, term);
        let by_domains = self.residents.get(&term.topology_key).map(|residents| {
            let domains: FxHashSet<_> = domains.into_iter().collect();
            Vec::from_iter(domains.iter().filter_map(|domain| residents.get(domain)))
        });
        let fewer = by_domains.filter(|lists| total_length(lists) < total_length(&by_labels));
        let terms = std::slice::from_ref(term);
        self.matching(&fewer.unwrap_or(by_labels), own_namespace, terms)
    }

    /// Returns the replica groups with anti-affinity that may have a pod in a domain of `node` for
    /// the topology key of one of their terms.
    pub fn with_anti_affinity_near(&self, node: NodeView<'a>) -> Vec<usize> {
        let near = (self.residents.iter())
            .filter_map(|(key, residents)| residents.get(node.domain(key)?))
            .collect::<Vec<_>>();
        if total_length(&near) >= self.with_anti_affinity.len() {
            return self.with_anti_affinity.clone();
        }
        let mut near: Vec<_> = near.into_iter().flatten().copied().collect();
        near.sort_unstable();
        near.dedup();
        near
    }

    fn matching(
        &self,
        candidates: &[&Vec<usize>],
        own_namespace: &str,
        terms: &[AffinityTerm],
    ) -> Vec<usize> {
        let mut matching: Vec<_> = candidates.iter().copied().flatten().copied().collect();
        matching.sort_unstable();
        matching.dedup();
        matching.retain(|id| {
            let found = &self.replica_groups[*id];
            self.all_select(own_namespace, terms, found.namespace, found.spec)
        });
        matching
    }

    /// Starts to keep the residents of a topology key's domains.
    fn track(&mut self, key: &str) {
        if self.residents.contains_key(key) {
            return;
        }
        let mut residents = Residents::default();
        for (id, replica_group) in self.replica_groups.iter().enumerate() {
            let entries = replica_group.entries.iter();
            for domain in entries.filter_map(|entry| self.nodes[entry.position].domain(key)) {
                add_resident(&mut residents, domain, id);
            }
        }
        self.residents.insert(key.to_owned(), residents);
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
