//! How other pods are kept off a landing node.
//!
//! A taint does it, because a cordon would hide a person's: `kubectl cordon` and `kubectl drain`
//! send nothing for a node that is cordoned already. But every DaemonSet tolerates a cordon, and
//! not every one the taint. So a cordon takes its place for the moment in which such a DaemonSet's
//! pod is created and bound.

use std::collections::BTreeMap;

use joiner_model::annotations::LANDING;
use joiner_model::{Effect, Node, ObjectKey, SignedDuration, Taint, Timestamp, keys};

use crate::cache::{
    Index, Landing, NodeEdit, StateNodeId, blocks_daemon, has_lasting_cordon, is_landing, is_ready,
    needs_landing,
};
use crate::context::Context;
use crate::outbox::Priority;
use crate::time::{later, seconds};

/// A Ready node is cordoned for at most this long. It is then opened, whatever it waits for.
const CORDON_LIMIT: SignedDuration = seconds(30);

/// The landing nodes, each with the time since which it is both cordoned and Ready.
#[derive(Debug, Default)]
pub(super) struct Holds(BTreeMap<String, Option<Timestamp>>);

impl Holds {
    /// Gives a landing node the hold that it needs now, or opens it. Returns whether it is landing.
    pub fn review(&mut self, cx: &mut Context, node: &Node, id: &StateNodeId) -> bool {
        let cordoned_since = self.0.remove(&node.name).flatten();
        if !is_landing(node) && !LANDING.is_present(&node.annotations) {
            return false;
        }
        let is_wanted = is_landing(node)
            && !has_lasting_cordon(node)
            && cx.cache.claim_of(node).is_some()
            && needs_landing(&cx.cache, id);
        let needs_cordon = is_wanted && blocks_daemon(&cx.cache, id, node);
        let cordoned_since =
            (needs_cordon && is_ready(node)).then(|| cordoned_since.unwrap_or(cx.now));
        let is_overdue = cordoned_since.is_some_and(|since| {
            (cx.timers).is_due(&ObjectKey::node(&node.name), later(since, CORDON_LIMIT))
        });
        if !is_wanted || is_overdue {
            release(cx, &node.name);
            return false;
        }
        let landing = if needs_cordon {
            Landing::Cordoned
        } else {
            Landing::Tainted
        };
        set(cx, &node.name, landing);
        self.0.insert(node.name.clone(), cordoned_since);
        true
    }

    /// Has every landing node reviewed again, as after a change to a DaemonSet.
    pub fn review_all(&self, cx: &mut Context) {
        for node in self.0.keys() {
            cx.cache.requeue(&ObjectKey::node(node));
        }
    }

    pub fn forget(&mut self, node: &str) {
        self.0.remove(node);
    }
}

/// Returns whether only the hold keeps one of a node's nominated pods off it: the node is Ready, and
/// the pod tolerates its other taints and needs no resource that it has yet to report.
pub(super) fn keeps_own_pod_waiting(index: &Index, node: &Node, id: &StateNodeId) -> bool {
    let is_obstacle = |taint: &&Taint| {
        taint.effect != Effect::PreferNoSchedule
            && ![keys::LANDING_TAINT, keys::UNSCHEDULABLE_TAINT].contains(&taint.key.as_str())
    };
    is_ready(node)
        && index.nominated_pods(id).any(|pod| {
            pod.node_name.is_none()
                && pod.spec.requests.fits_in(&node.allocatable)
                && (node.taints.iter().filter(is_obstacle)).all(|taint| pod.spec.tolerates(taint))
        })
}

/// Ends a node's landing. A cordon that someone else has set stays.
pub(super) fn release(cx: &mut Context, node: &str) {
    set(cx, node, Landing::Over);
}

fn set(cx: &mut Context, node: &str, landing: Landing) {
    let edit = NodeEdit {
        landing: Some(landing),
        ..NodeEdit::default()
    };
    cx.cache.edit_node(node, edit, Priority::Normal);
}
