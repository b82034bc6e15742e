//! Topology groups: the sets of pods that spreads, affinities and host ports count, and which of
//! them a pod belongs to.

use std::collections::BTreeMap;
use std::net::IpAddr;

use itertools::Itertools;
use joiner_model::{AffinityTerm, HostPort, Labels, Operator, PodSpec, Requirement, Selector};
use rustc_hash::FxHashMap;

use super::claims::Shared;
use crate::intern::Numbering;

/// Selects pods by namespace and labels, as an affinity term or a spread constraint does.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct PodQuery<'a> {
    selector: Vec<&'a Requirement>,
    own_namespace: Option<&'a str>,
    namespaces: &'a [String],
    namespace_selector: Option<Vec<&'a Requirement>>,
}

impl<'a> PodQuery<'a> {
    pub fn in_namespace(selector: &'a Selector, namespace: &'a str) -> Self {
        Self {
            selector: selector.0.iter().collect(),
            own_namespace: Some(namespace),
            namespaces: &[],
            namespace_selector: None,
        }
    }

    pub fn of_term(term: &'a AffinityTerm, namespace: &'a str) -> Self {
        let namespace_selector = term.namespace_selector.as_ref();
        let own_namespace =
            (term.namespaces.is_empty() && namespace_selector.is_none()).then_some(namespace);
        Self {
            selector: term.selector.0.iter().collect(),
            own_namespace,
            namespaces: &term.namespaces,
            namespace_selector: namespace_selector.map(|selector| selector.0.iter().collect()),
        }
    }

    /// Returns the query without its `NotIn` and `DoesNotExist` requirements, if it has any.
    pub fn widened(&self) -> Option<Self> {
        let mut wide = self.clone();
        wide.selector.retain(|rule| !is_negative(rule));
        if let Some(rules) = &mut wide.namespace_selector {
            rules.retain(|rule| !is_negative(rule));
        }
        (wide != *self).then_some(wide)
    }

    fn matches(&self, namespace: &Namespace, labels: &Labels) -> bool {
        let accepts = |rule: &&Requirement| rule.accepts(namespace.label(&rule.key));
        let in_scope = self.own_namespace == Some(namespace.name)
            || self.namespaces.iter().any(|name| name == namespace.name)
            || (self.namespace_selector.as_ref()).is_some_and(|rules| rules.iter().all(accepts));
        in_scope && self.selector.iter().all(|rule| rule.matches(labels))
    }

    /// Returns the marks of which a matching pod's namespace has at least one.
    fn namespace_marks(&self) -> Vec<Mark<'a>> {
        let listed = self.namespaces.iter().map(String::as_str);
        let named = listed.chain(self.own_namespace);
        let mut marks = named
            .map(|name| Mark::Value(NAMESPACE_NAME, name))
            .collect_vec();
        if let Some(rules) = &self.namespace_selector {
            let listing = rules.iter().find(|rule| rule.operator == Operator::In);
            marks.extend(listing.map_or(vec![Mark::Any], |rule| Mark::named_by(rule)));
        }
        marks
    }
}

fn is_negative(rule: &Requirement) -> bool {
    matches!(rule.operator, Operator::NotIn | Operator::DoesNotExist)
}

const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

/// A pod's namespace, with its labels if they are known.
struct Namespace<'n> {
    name: &'n str,
    labels: Option<&'n Labels>,
}

impl<'n> Namespace<'n> {
    fn label(&self, key: &str) -> Option<&'n str> {
        if key == NAMESPACE_NAME {
            return Some(self.name);
        }
        self.labels?.get(key).map(String::as_str)
    }
}

/// A set of pods that some topology rule counts.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum TopologyGroup<'a> {
    /// The pods that label selectors match.
    Pods {
        /// A member matches all of these.
        queries: Vec<PodQuery<'a>>,
        /// The index of the topology key that members are counted by. `None` stands for the
        /// hostname.
        topology_key: Option<usize>,
        /// The group belongs to a spread, and so does not count terminating pods.
        for_spread: bool,
    },
    /// The pods of a wide group that an anti-affinity spares by `NotIn` or `DoesNotExist`. A rule on
    /// this group is against the wide group's other members.
    ///
    /// Where each of many teams avoids all others, a pod is thus in two groups, and not in one for
    /// each other team.
    Exempt {
        /// The group of the [widened](PodQuery::widened) query.
        wide: usize,
        /// No member matches this.
        query: PodQuery<'a>,
        topology_key: Option<usize>,
    },
    /// The pods that use a host port on one address. With no address, it is those that use the port
    /// on any.
    Port {
        protocol: &'a str,
        port: u16,
        address: Option<IpAddr>,
    },
    /// The pending pods that use one claim, disk or kind of device.
    Claim {
        shared: Shared<'a>,
        topology_key: Option<usize>,
    },
    /// The pending pods on nodes that are to get certain DaemonSet pods, for which they stand. The
    /// topology key counts only those nodes.
    Daemon { topology_key: usize },
}

impl<'a> TopologyGroup<'a> {
    pub fn of_port(port: &'a HostPort, address: Option<IpAddr>) -> Self {
        Self::Port {
            protocol: &port.protocol,
            port: port.port,
            address,
        }
    }

    pub fn topology_key(&self) -> Option<usize> {
        match self {
            Self::Pods { topology_key, .. } | Self::Exempt { topology_key, .. } => *topology_key,
            Self::Port { .. } => None,
            Self::Claim { topology_key, .. } => *topology_key,
            Self::Daemon { topology_key } => Some(*topology_key),
        }
    }

    /// Returns the group that the members are exempted from, if this is such a group.
    pub fn wide(&self) -> Option<usize> {
        match self {
            Self::Exempt { wide, .. } => Some(*wide),
            _ => None,
        }
    }

    /// Describes the pods that a rule on the group is about, for a message.
    pub fn selector(&self) -> String {
        match self {
            Self::Pods { queries, .. } => queries
                .iter()
                .flat_map(|query| &query.selector)
                .unique()
                .join(" and "),
            Self::Exempt { query, .. } => query.selector.iter().join(" and "),
            Self::Port { protocol, port, .. } => format!("host port {port}/{protocol}"),
            Self::Claim { shared, .. } => shared.to_string(),
            Self::Daemon { .. } => "a DaemonSet".to_owned(),
        }
    }

    pub fn is_for_claim(&self) -> bool {
        matches!(self, Self::Claim { .. })
    }

    pub fn is_for_daemon(&self) -> bool {
        matches!(self, Self::Daemon { .. })
    }

    pub fn is_for_spread(&self) -> bool {
        matches!(
            self,
            Self::Pods {
                for_spread: true,
                ..
            }
        )
    }
}

/// Something about the labels of a pod or a namespace that can be looked up.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Mark<'m> {
    Any,
    Key(&'m str),
    Value(&'m str, &'m str),
}

impl<'m> Mark<'m> {
    /// Returns the marks of which labels have one if they meet a positive requirement, or fail a
    /// negative one.
    fn named_by(rule: &'m Requirement) -> Vec<Self> {
        match rule.operator {
            Operator::In | Operator::NotIn => (rule.values.iter())
                .map(|value| Self::Value(&rule.key, value))
                .collect(),
            _ => vec![Self::Key(&rule.key)],
        }
    }

    fn all_of(labels: Option<&'m Labels>) -> impl Iterator<Item = Self> {
        let labels = labels.into_iter().flatten();
        labels
            .flat_map(|(key, value)| [Self::Key(key), Self::Value(key, value)])
            .chain([Self::Any])
    }
}

/// Finds the topology groups of a pod without trying every selector.
pub struct TopologyGroupIndex<'g, 'a> {
    groups: &'g Numbering<TopologyGroup<'a>>,
    namespaces: &'a BTreeMap<String, Labels>,
    /// The groups by a mark of the namespace and then a mark of the pod. Each member of a group has
    /// one of the pairs that the group is filed under.
    filed: FxHashMap<Mark<'a>, FxHashMap<Mark<'a>, Vec<usize>>>,
}

impl<'g, 'a> TopologyGroupIndex<'g, 'a> {
    pub fn new(
        groups: &'g Numbering<TopologyGroup<'a>>,
        namespaces: &'a BTreeMap<String, Labels>,
    ) -> Self {
        let mut index = Self {
            groups,
            namespaces,
            filed: FxHashMap::default(),
        };
        for (number, group) in groups.values().iter().enumerate() {
            match group {
                TopologyGroup::Pods { queries, .. } => index.file_matching(number, queries),
                TopologyGroup::Exempt { query, .. } => index.file_exempt(number, query),
                TopologyGroup::Port { .. }
                | TopologyGroup::Claim { .. }
                | TopologyGroup::Daemon { .. } => {}
            }
        }
        index
    }

    fn file_matching(&mut self, group: usize, queries: &[PodQuery<'a>]) {
        let of_namespace = queries
            .first()
            .map_or(vec![Mark::Any], PodQuery::namespace_marks);
        let required = queries
            .iter()
            .flat_map(|query| &query.selector)
            .filter(|rule| !is_negative(rule));
        // Selectors often share a label, such as a Helm release's name, so the group is filed under
        // the label with the fewest groups so far.
        let crowd = |marks: &[Mark<'a>]| -> usize {
            let scopes = of_namespace.iter().filter_map(|mark| self.filed.get(mark));
            scopes
                .flat_map(|scope| marks.iter().filter_map(move |mark| scope.get(mark)))
                .map(Vec::len)
                .sum()
        };
        let of_pod = required
            .map(|rule| Mark::named_by(rule))
            .min_by_key(|marks| crowd(marks));
        self.file(group, &of_namespace, &of_pod.unwrap_or(vec![Mark::Any]));
    }

    fn file_exempt(&mut self, group: usize, query: &PodQuery<'a>) {
        let spared = |rules: &[&'a Requirement]| {
            let negative = rules.iter().filter(|rule| is_negative(rule));
            negative.flat_map(|rule| Mark::named_by(rule)).collect_vec()
        };
        self.file(group, &query.namespace_marks(), &spared(&query.selector));
        if let Some(rules) = &query.namespace_selector {
            self.file(group, &spared(rules), &[Mark::Any]);
        }
    }

    fn file(&mut self, group: usize, of_namespace: &[Mark<'a>], of_pod: &[Mark<'a>]) {
        for (of_namespace, of_pod) in of_namespace.iter().cartesian_product(of_pod) {
            let scope = self.filed.entry(*of_namespace).or_default();
            scope.entry(*of_pod).or_default().push(group);
        }
    }

    fn contains(&self, group: usize, namespace: &Namespace, labels: &Labels) -> bool {
        match &self.groups[group] {
            TopologyGroup::Pods { queries, .. } => {
                queries.iter().all(|query| query.matches(namespace, labels))
            }
            TopologyGroup::Exempt { wide, query, .. } => {
                self.contains(*wide, namespace, labels) && !query.matches(namespace, labels)
            }
            TopologyGroup::Port { .. }
            | TopologyGroup::Claim { .. }
            | TopologyGroup::Daemon { .. } => false,
        }
    }

    /// Returns the groups that a pod belongs to, in ascending order.
    pub fn groups_of(&self, namespace: &str, spec: &'a PodSpec) -> Vec<usize> {
        if self.groups.values().is_empty() {
            return Vec::new();
        }
        let namespace = Namespace {
            name: namespace,
            labels: self.namespaces.get(namespace),
        };
        let of_name = [
            Mark::Key(NAMESPACE_NAME),
            Mark::Value(NAMESPACE_NAME, namespace.name),
        ];
        let scopes = Mark::all_of(namespace.labels)
            .chain(of_name)
            .filter_map(|mark| self.filed.get(&mark));
        let mut found = Vec::new();
        for scope in scopes {
            let listed = Mark::all_of(Some(&spec.labels)).filter_map(|mark| scope.get(&mark));
            found.extend(listed.flatten().copied());
        }
        found.retain(|group| self.contains(*group, &namespace, &spec.labels));
        let ports = spec.host_ports.iter().flat_map(|port| {
            [
                TopologyGroup::of_port(port, None),
                TopologyGroup::of_port(port, port.address),
            ]
        });
        found.extend(ports.filter_map(|port| self.groups.find(&port)));
        found.sort_unstable();
        found.dedup();
        found
    }
}
