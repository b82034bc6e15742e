//! Topology groups: the sets of pods that spreads, affinities and host ports count, and which of
//! them a pod belongs to.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::IpAddr;

use itertools::Itertools;
use joiner_model::{AffinityTerm, HostPort, Labels, Operator, PodSpec, Selector};
use rustc_hash::FxHashMap;

use crate::intern::Numbering;

/// Selects pods by namespace and labels, as an affinity term or a spread constraint does.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct PodQuery<'a> {
    selector: &'a Selector,
    own_namespace: Option<&'a str>,
    namespaces: &'a [String],
    namespace_selector: Option<&'a Selector>,
}

impl<'a> PodQuery<'a> {
    pub fn in_namespace(selector: &'a Selector, namespace: &'a str) -> Self {
        Self {
            selector,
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
            selector: &term.selector,
            own_namespace,
            namespaces: &term.namespaces,
            namespace_selector,
        }
    }

    fn matches(
        &self,
        namespace: &str,
        labels: &Labels,
        namespaces: &BTreeMap<String, Labels>,
    ) -> bool {
        let selects_namespace = |selector: &Selector| {
            let mut labels = namespaces
                .get(namespace)
                .map_or_else(Cow::default, Cow::Borrowed);
            if !labels.contains_key(NAMESPACE_NAME) {
                labels
                    .to_mut()
                    .insert(NAMESPACE_NAME.to_owned(), namespace.to_owned());
            }
            selector.matches(&labels)
        };
        let in_scope = self.own_namespace == Some(namespace)
            || self.namespaces.iter().any(|listed| listed == namespace)
            || self.namespace_selector.is_some_and(selects_namespace);
        in_scope && self.selector.matches(labels)
    }
}

const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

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
    /// The pods that use a host port on one address. With no address, it is those that use the port
    /// on any.
    Port {
        protocol: &'a str,
        port: u16,
        address: Option<IpAddr>,
    },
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
            Self::Pods { topology_key, .. } => *topology_key,
            Self::Port { .. } => None,
        }
    }

    /// Describes the members for a message.
    pub fn selector(&self) -> String {
        match self {
            Self::Pods { queries, .. } => queries
                .iter()
                .map(|query| query.selector)
                .unique()
                .join(" and "),
            Self::Port { protocol, port, .. } => format!("host port {port}/{protocol}"),
        }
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

/// Finds the topology groups of a pod without trying every selector.
pub struct TopologyGroupIndex<'g, 'a> {
    groups: &'g Numbering<TopologyGroup<'a>>,
    namespaces: &'a BTreeMap<String, Labels>,
    /// Each group is filed under one label that all of its members must have.
    by_label: FxHashMap<(&'a str, &'a str), Vec<usize>>,
    /// The groups whose selectors require no particular label value.
    others: Vec<usize>,
}

impl<'g, 'a> TopologyGroupIndex<'g, 'a> {
    pub fn new(
        groups: &'g Numbering<TopologyGroup<'a>>,
        namespaces: &'a BTreeMap<String, Labels>,
    ) -> Self {
        let mut index = Self {
            groups,
            namespaces,
            by_label: FxHashMap::default(),
            others: Vec::new(),
        };
        for (number, group) in groups.values().iter().enumerate() {
            let TopologyGroup::Pods { queries, .. } = group else {
                continue;
            };
            let required_labels = queries
                .iter()
                .flat_map(|query| &query.selector.0)
                .filter(|rule| rule.operator == Operator::In);
            // Selectors often share a label, such as a Helm release's name, so the group is filed
            // under the label with the fewest groups so far.
            let filed = |key, value| index.by_label.get(&(key, value)).map_or(0, Vec::len);
            match required_labels.min_by_key(|rule| {
                rule.values
                    .iter()
                    .map(|value| filed(&rule.key, value))
                    .sum::<usize>()
            }) {
                Some(rule) => {
                    rule.values.iter().for_each(|value| {
                        index
                            .by_label
                            .entry((&rule.key, value))
                            .or_default()
                            .push(number)
                    });
                }
                None => index.others.push(number),
            }
        }
        index
    }

    /// Returns the groups that a pod belongs to, in ascending order.
    pub fn groups_of(&self, namespace: &str, spec: &'a PodSpec) -> Vec<usize> {
        if self.groups.values().is_empty() {
            return Vec::new();
        }
        let listed = spec
            .labels
            .iter()
            .filter_map(|(key, value)| self.by_label.get(&(key, value)))
            .flatten();
        let by_labels = listed.chain(&self.others).copied().filter(|group| {
            matches!(&self.groups[*group], TopologyGroup::Pods { queries, .. }
                if queries.iter().all(|query| query.matches(namespace, &spec.labels, self.namespaces)))
        });
        let ports = spec.host_ports.iter().flat_map(|port| {
            [
                TopologyGroup::of_port(port, None),
                TopologyGroup::of_port(port, port.address),
            ]
        });
        let mut found: Vec<_> = by_labels
            .chain(ports.filter_map(|port| self.groups.find(&port)))
            .collect();
        found.sort_unstable();
        found.dedup();
        found
    }
}
