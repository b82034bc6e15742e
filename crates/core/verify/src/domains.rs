//! The eligible domains of a topology spread constraint, including those in which a NodePool could
//! launch a node.

use std::collections::BTreeSet;

use joiner_model::{
    Labels, NodePool, Operator, PodSpec, Requirement, Selector, Snapshot, Spread, Toleration,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::new_nodes::{is_open, unmet_by};
use crate::node_view::{LaunchOption, NodeView, untolerated};

/// Which nodes take part in a spread, by its `nodeAffinityPolicy` and `nodeTaintsPolicy`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct SpreadEligibility<'a> {
    /// A node must have the topology keys of all of the pod's required spreads.
    keys: Vec<&'a str>,
    selection: Option<(&'a Selector, &'a [Selector])>,
    tolerations: Option<&'a [Toleration]>,
}

impl<'a> SpreadEligibility<'a> {
    pub fn new(spec: &'a PodSpec, spread: &Spread) -> Self {
        Self {
            keys: spec
                .spread
                .iter()
                .filter(|spread| spread.required)
                .map(|spread| &*spread.topology_key)
                .collect(),
            selection: spread
                .honor_node_affinity
                .then_some((&spec.node_selector, &spec.node_terms)),
            tolerations: spread.honor_taints.then_some(&spec.tolerations),
        }
    }

    pub fn admits(&self, node: NodeView) -> bool {
        let selected = |(selector, terms)| {
            node.meets_any(std::slice::from_ref(selector)) && node.meets_any(terms)
        };
        self.keys.iter().all(|key| node.domain(key).is_some())
            && self.selection.is_none_or(selected)
            && self.tolerates(node)
    }

    fn tolerates(&self, node: NodeView) -> bool {
        self.tolerations
            .is_none_or(|tolerations| untolerated(node.taints(), tolerations).is_none())
    }

    /// Returns the alternative ways for a node to be selected. Each is a list of requirements that
    /// must all hold.
    fn ways(&self) -> Vec<Vec<&'a Requirement>> {
        match self.selection {
            None => vec![Vec::new()],
            Some((selector, [])) => vec![selector.0.iter().collect()],
            Some((selector, terms)) => terms
                .iter()
                .map(|term| selector.0.iter().chain(&term.0).collect())
                .collect(),
        }
    }
}

/// The nodes that the pools could launch, which make domains that have no node yet.
pub(crate) struct LaunchableNodes<'a> {
    launches: Vec<LaunchOption<'a>>,
    /// For a set of label keys, one launch for each pool and combination of their values.
    samples: FxHashMap<BTreeSet<&'a str>, Vec<LaunchOption<'a>>>,
}

impl<'a> LaunchableNodes<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        static UNCHOSEN: Labels = Labels::new();
        let mut launches = Vec::new();
        for supply in snapshot
            .pools
            .iter()
            .filter(|supply| supply.pool.replicas.is_none() && supply.pool.deleted.is_none())
            .filter(|supply| can_choose_labels(&supply.pool))
        {
            let pool = &*supply.pool;
            for instance_type in supply.types.iter() {
                let ruled_out = |requirement: &Requirement| {
                    instance_type
                        .labels
                        .get(&requirement.key)
                        .is_some_and(|value| !requirement.accepts(Some(value)))
                };
                if !pool.template.requirements.iter().any(ruled_out) {
                    let offered = instance_type.offerings.iter().map(|offering| LaunchOption {
                        pool,
                        instance_type,
                        offering,
                        chosen: &UNCHOSEN,
                    });
                    launches.extend(
                        offered.filter(|launch| {
                            unmet_by(*launch, |key| !is_open(pool, key)).is_none()
                        }),
                    );
                }
            }
        }
        Self {
            launches,
            samples: FxHashMap::default(),
        }
    }

    pub fn domains(
        &mut self,
        key: &'a str,
        eligibility: &SpreadEligibility<'a>,
    ) -> FxHashSet<&'a str> {
        let ways = eligibility.ways();
        let selected_by = ways
            .iter()
            .flatten()
            .map(|requirement| requirement.key.as_str());
        let keys: BTreeSet<_> = selected_by
            .chain(eligibility.keys.iter().copied())
            .collect();
        let samples = self.samples.entry(keys).or_insert_with_key(|keys| {
            let mut seen = FxHashSet::default();
            let values = |launch: &LaunchOption<'a>| {
                (
                    &launch.pool.name,
                    keys.iter().map(|key| launch.label(key)).collect::<Vec<_>>(),
                )
            };
            self.launches
                .iter()
                .filter(|launch| seen.insert(values(launch)))
                .copied()
                .collect()
        });
        let mut domains = FxHashSet::default();
        for launch in samples
            .iter()
            .filter(|launch| eligibility.tolerates(launch.named("")))
        {
            for way in &ways {
                let selected = way
                    .iter()
                    .all(|requirement| !values(*launch, &requirement.key, way).is_empty());
                let labelled = eligibility
                    .keys
                    .iter()
                    .all(|key| values(*launch, key, way).iter().any(Option::is_some));
                if selected && labelled {
                    domains.extend(values(*launch, key, way).into_iter().flatten());
                }
            }
        }
        domains
    }
}

/// Returns whether each label that a pool leaves open has a value, or may be left out, so that the
/// pool's requirements on it all hold.
fn can_choose_labels(pool: &NodePool) -> bool {
    let requirements = &pool.template.requirements;
    let mut open = requirements
        .iter()
        .map(|it| &it.key)
        .filter(|key| is_open(pool, key));
    open.all(|key| {
        let own = || requirements.iter().filter(|it| it.key == *key);
        let named = own().flat_map(|it| &it.values);
        // Any range that is not empty holds a bound or its neighbour, unless `NotIn` names them too.
        let numbers = named.clone().filter_map(|value| value.parse::<i64>().ok());
        let beside = numbers
            .flat_map(|it| [it.saturating_sub(1), it.saturating_add(1)])
            .filter(|it| *it >= 0);
        let values = named
            .cloned()
            .chain(beside.map(|it| it.to_string()))
            .chain(["true".to_owned()]);
        values
            .map(Some)
            .chain([None])
            .any(|value| own().all(|it| it.accepts(value.as_deref())))
    })
}

/// Returns the values that a new node could have for `key` while it meets `wanted`. `None` means
/// that it could lack the label.
fn values<'a>(
    launch: LaunchOption<'a>,
    key: &str,
    wanted: &[&'a Requirement],
) -> Vec<Option<&'a str>> {
    let mut possible = if is_open(launch.pool, key) {
        open_values(launch.pool, key, wanted)
    } else {
        vec![launch.named("").label(key)]
    };
    possible.retain(|value| {
        wanted
            .iter()
            .all(|requirement| requirement.key != key || requirement.accepts(*value))
    });
    possible
}

fn open_values<'a>(
    pool: &'a NodePool,
    key: &str,
    wanted: &[&'a Requirement],
) -> Vec<Option<&'a str>> {
    let own = || {
        pool.template
            .requirements
            .iter()
            .filter(|requirement| requirement.key == key)
    };
    let lists = own()
        .chain(wanted.iter().copied())
        .filter(|requirement| requirement.key == key && requirement.operator == Operator::In);
    let named = lists
        .flat_map(|requirement| &requirement.values)
        .map(|value| Some(value.as_str()));
    named
        .chain([None])
        .filter(|value| own().all(|requirement| requirement.accepts(*value)))
        .collect()
}
