//! The existing and new nodes that can give a pod what one of its claims asks for.

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::rc::Rc;

use joiner_model::{Selector, StateNode};
use rustc_hash::FxHashMap;

use crate::problem::targets::{PlacementTargets, TargetSet};

/// Where a claim lets a pod run. It can name every node of the cluster, so it is compared by
/// identity, and whoever makes one hands it to all pods that are alike.
#[derive(Debug, Clone)]
pub struct Reach<'a>(Rc<Extent<'a>>);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Extent<'a> {
    /// A new node must match one of these.
    new_nodes: Vec<Selector>,
    existing: Existing<'a>,
    why: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Existing<'a> {
    /// The same terms hold as for a new node.
    Matching,
    Only(BTreeSet<&'a str>),
    AllBut(BTreeSet<&'a str>),
}

impl<'a> Reach<'a> {
    /// Makes the reach of these existing nodes, and of the new ones that match one of the terms.
    pub(super) fn new(existing: BTreeSet<&'a str>, new_nodes: Vec<Selector>, why: String) -> Self {
        Self(Rc::new(Extent {
            new_nodes,
            existing: Existing::Only(existing),
            why,
        }))
    }

    pub fn targets(&self, targets: &PlacementTargets) -> TargetSet {
        let mut set = targets.none();
        for term in &self.0.new_nodes {
            set.union_with(&targets.selected_by(term));
        }
        let (names, listed) = match &self.0.existing {
            Existing::Matching => return set,
            Existing::Only(names) => (names, true),
            Existing::AllBut(names) => (names, false),
        };
        for (node, target) in targets.state_nodes.iter().zip(targets.offers.len()..) {
            set.set(target, names.contains(node.name.as_str()) == listed);
        }
        set
    }

    /// Says why a NodePool is of no help if none of its offers is within reach.
    pub fn why(&self) -> &str {
        &self.0.why
    }
}

impl PartialEq for Reach<'_> {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Reach<'_> {}

impl Hash for Reach<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Rc::as_ptr(&self.0).hash(state);
    }
}

/// Makes small reaches, and returns the same one for the same arguments.
#[derive(Default)]
pub(super) struct Reaches<'a>(FxHashMap<Extent<'a>, Reach<'a>>);

impl<'a> Reaches<'a> {
    fn share(
        &mut self,
        new_nodes: Vec<Selector>,
        existing: Existing<'a>,
        why: String,
    ) -> Reach<'a> {
        let entry = self.0.entry(Extent {
            new_nodes,
            existing,
            why,
        });
        entry
            .or_insert_with_key(|extent| Reach(Rc::new(extent.clone())))
            .clone()
    }

    /// Returns the reach of the existing nodes with these names, and of no new one.
    pub fn only(&mut self, names: impl IntoIterator<Item = &'a str>, why: String) -> Reach<'a> {
        self.share(Vec::new(), Existing::Only(names.into_iter().collect()), why)
    }

    /// Returns the reach of the existing and new nodes that match one of the terms.
    pub fn matching(&mut self, terms: Vec<Selector>, why: String) -> Reach<'a> {
        self.share(terms, Existing::Matching, why)
    }

    /// Returns the reach of all nodes but these, or `None` if that leaves none out.
    pub fn avoiding(&mut self, nodes: impl Iterator<Item = &'a StateNode>) -> Option<Reach<'a>> {
        let names: BTreeSet<_> = nodes.map(|node| node.name.as_str()).collect();
        let any_node = vec![Selector::default()];
        (!names.is_empty()).then(|| self.share(any_node, Existing::AllBut(names), String::new()))
    }
}
