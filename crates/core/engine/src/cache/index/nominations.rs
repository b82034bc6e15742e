//! The index of nominations: the room that plans have set aside for pods on state nodes.
//!
//! This file only keeps the maps consistent. The module `nominate` says when a nomination begins
//! and ends.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::Timestamp;
use rustc_hash::FxHashMap;

use super::pods::PodId;
use super::{PodShape, StateNodeId};

/// Every nomination, by node and by pod. One whose pod is gone is vacant, and waits for another pod
/// of its shape.
#[derive(Debug, Default)]
pub(crate) struct NominationIndex {
    by_node: BTreeMap<StateNodeId, NodeNominations>,
    by_pod: FxHashMap<PodId, Nomination>,
    nodes_with_vacancies: FxHashMap<PodShape, BTreeSet<StateNodeId>>,
    /// These pods are still bound to a node that is leaving, and hold a nomination for their
    /// replacements.
    predecessors: BTreeSet<(PodShape, PodId)>,
}

#[derive(Debug, Default)]
struct NodeNominations {
    pods: BTreeSet<PodId>,
    vacant: BTreeMap<PodShape, u32>,
    /// On a node that is open to kube-scheduler, the nominations expire at this time.
    expiry: Option<Timestamp>,
}

/// The room that is set aside for one pod.
#[derive(Debug)]
pub(super) struct Nomination {
    pub node: StateNodeId,
    pub shape: PodShape,
    /// The pod was bound to another node when it was nominated, so the room is for the pod that
    /// will replace it.
    pub for_replacement: bool,
}

impl NominationIndex {
    pub fn contains_node(&self, node: &StateNodeId) -> bool {
        self.by_node.contains_key(node)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &StateNodeId> {
        self.by_node.keys()
    }

    pub fn has_vacancy(&self, node: &StateNodeId) -> bool {
        self.by_node
            .get(node)
            .is_some_and(|nominations| !nominations.vacant.is_empty())
    }

    pub fn expiry(&self, node: &StateNodeId) -> Option<Timestamp> {
        self.by_node.get(node)?.expiry
    }

    pub fn set_expiry(&mut self, node: &StateNodeId, expiry: Option<Timestamp>) {
        if let Some(nominations) = self.by_node.get_mut(node) {
            nominations.expiry = expiry;
        }
    }

    pub(super) fn get(&self, pod: &str) -> Option<&Nomination> {
        self.by_pod.get(pod)
    }

    pub(super) fn pods_for(&self, node: &StateNodeId) -> impl Iterator<Item = &PodId> + use<'_> {
        self.by_node
            .get(node)
            .into_iter()
            .flat_map(|nominations| &nominations.pods)
    }

    pub(super) fn any_vacant(&self) -> bool {
        !self.nodes_with_vacancies.is_empty()
    }

    pub(super) fn any_predecessor(&self) -> bool {
        !self.predecessors.is_empty()
    }

    pub(super) fn nodes_with_vacancy(&self, shape: PodShape) -> impl Iterator<Item = &StateNodeId> {
        self.nodes_with_vacancies.get(&shape).into_iter().flatten()
    }

    pub(super) fn predecessors(&self, shape: PodShape) -> impl Iterator<Item = &PodId> {
        let from_first = self.predecessors.range((shape, PodId::default())..);
        from_first
            .take_while(move |(other, _)| *other == shape)
            .map(|(_, pod)| pod)
    }

    pub(super) fn insert(&mut self, pod: &PodId, nomination: Nomination) {
        self.by_node
            .entry(nomination.node.clone())
            .or_default()
            .pods
            .insert(pod.clone());
        if nomination.for_replacement {
            self.predecessors.insert((nomination.shape, pod.clone()));
        }
        self.by_pod.insert(pod.clone(), nomination);
    }

    pub(super) fn remove(&mut self, pod: &PodId) -> Option<Nomination> {
        let nomination = self.by_pod.remove(pod)?;
        self.predecessors.remove(&(nomination.shape, pod.clone()));
        self.by_node.get_mut(&nomination.node)?.pods.remove(pod);
        Some(nomination)
    }

    /// Changes how many vacant nominations of one shape a node has.
    pub(super) fn update_vacant(
        &mut self,
        node: &StateNodeId,
        shape: PodShape,
        change: impl FnOnce(u32) -> u32,
    ) {
        let vacant = &mut self.by_node.entry(node.clone()).or_default().vacant;
        let nodes = self.nodes_with_vacancies.entry(shape).or_default();
        let count = change(vacant.remove(&shape).unwrap_or(0));
        if count > 0 {
            vacant.insert(shape, count);
            nodes.insert(node.clone());
        } else {
            nodes.remove(node);
        }
        if nodes.is_empty() {
            self.nodes_with_vacancies.remove(&shape);
        }
    }

    pub(super) fn clear_vacant(&mut self, node: &StateNodeId) {
        let Some(nominations) = self.by_node.get(node) else {
            return;
        };
        for shape in nominations.vacant.keys().copied().collect::<Vec<_>>() {
            self.update_vacant(node, shape, |_| 0);
        }
    }

    pub(super) fn remove_node_if_empty(&mut self, node: &StateNodeId) {
        if self
            .by_node
            .get(node)
            .is_some_and(|found| found.pods.is_empty() && found.vacant.is_empty())
        {
            self.by_node.remove(node);
        }
    }
}
