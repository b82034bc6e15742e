//! The counts of each topology spread, kept from one binding to the next, so that a binding does not
//! cost a look at every node and replica.

use joiner_model::{Pod, Selector, Spread, Toleration};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::domains::SpreadEligibility;
use crate::node_view::NodeView;
use crate::pod_index::{PodIndex, Presence};

/// A topology key, with all of a pod that decides which nodes are eligible.
#[derive(PartialEq, Eq, Hash)]
struct Scope {
    key: String,
    required_keys: Vec<String>,
    selection: Option<(Selector, Vec<Selector>)>,
    tolerations: Option<Vec<Toleration>>,
}

impl Scope {
    fn of(pod: &Pod, spread: &Spread) -> Self {
        let spec = &pod.spec;
        let required = spec.spread.iter().filter(|spread| spread.required);
        Self {
            key: spread.topology_key.clone(),
            required_keys: required.map(|other| other.topology_key.clone()).collect(),
            selection: (spread.honor_node_affinity)
                .then(|| (spec.node_selector.clone(), spec.node_terms.clone())),
            tolerations: spread.honor_taints.then(|| spec.tolerations.clone()),
        }
    }
}

/// The pods that one selector matches in each domain that has any.
#[derive(Default)]
struct Tally<'a> {
    by_domain: FxHashMap<&'a str, u32>,
    pods: usize,
    /// This many of the bindings are counted.
    bindings: usize,
}

/// The number of eligible domains of a scope, and its tallies by namespace and selector.
type ScopeCounts<'a> = (usize, FxHashMap<(String, Selector), Tally<'a>>);

/// The counts of the spreads that have been asked about.
#[derive(Default)]
pub(super) struct SpreadCounts<'a> {
    scopes: FxHashMap<Scope, ScopeCounts<'a>>,
    /// The pods bound so far, each with the position of its node.
    bindings: Vec<(usize, &'a Pod)>,
}

impl<'a> SpreadCounts<'a> {
    pub fn note_binding(&mut self, position: usize, pod: &'a Pod) {
        self.bindings.push((position, pod));
    }

    /// Returns the skew that the pod would make on a node, or `None` if the node has no domain.
    pub fn skew(
        &mut self,
        index: &PodIndex<'a>,
        node: NodeView<'a>,
        pod: &Pod,
        spread: &Spread,
    ) -> Option<u32> {
        let eligibility = SpreadEligibility::new(&pod.spec, spread);
        let domain_at = |position: usize| {
            let node = index.nodes[position];
            node.domain(&spread.topology_key)
                .filter(|_| eligibility.admits(node))
        };
        let (domains, tallies) = self
            .scopes
            .entry(Scope::of(pod, spread))
            .or_insert_with(|| {
                let domains: FxHashSet<_> = (0..index.nodes.len()).filter_map(domain_at).collect();
                (domains.len(), FxHashMap::default())
            });
        let selector = &spread.selector;
        let tally = (tallies.entry((pod.namespace.clone(), selector.clone()))).or_default();
        let since = &self.bindings[tally.bindings..];
        // Counting afresh is cheaper where many other pods have been bound meanwhile.
        let added: Vec<_> = if since.len() >= tally.pods {
            *tally = Tally::default();
            (index.entries(&index.select(&pod.namespace, selector)))
                .filter(|entry| entry.presence == Presence::Running)
                .map(|entry| (entry.position, entry.count))
                .collect()
        } else {
            (since.iter())
                .filter(|(_, bound)| {
                    bound.namespace == pod.namespace && selector.matches(&bound.spec.labels)
                })
                .map(|(position, _)| (*position, 1))
                .collect()
        };
        tally.bindings = self.bindings.len();
        for (position, count) in added {
            tally.pods += count as usize;
            if let Some(domain) = domain_at(position) {
                *tally.by_domain.entry(domain).or_default() += count;
            }
        }

        let counts = &tally.by_domain;
        let floor = if *domains >= spread.min_domains as usize && counts.len() == *domains {
            counts.values().copied().min().unwrap_or(0)
        } else {
            0
        };
        let here = counts.get(node.domain(&spread.topology_key)?).copied();
        let itself = u32::from(selector.matches(&pod.spec.labels));
        Some((here.unwrap_or(0) + itself).saturating_sub(floor))
    }
}
