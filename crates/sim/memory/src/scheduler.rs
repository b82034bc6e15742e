//! kube-scheduler with its default profile. It knows nothing of plans, and shares no logic with the planner.

mod filter;
mod score;
mod topology;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
pub use filter::{Filters, suits, tolerates};
use joiner_model::{Kind, Object, ObjectKey, Pod, SignedDuration, Timestamp};

use crate::cluster::{Change, Cluster, Seat, as_pod};
use crate::time::later;

const MAX_BACKOFF_SECONDS: i64 = 10;

pub enum Verdict {
    Bind(String),
    /// Pods of a lower priority to delete. None if those chosen earlier are still ending.
    Preempt(Vec<ObjectKey>),
    Unschedulable,
}

struct Entry {
    pod: Arc<Pod>,
    attempts: u32,
    backoff_until: Timestamp,
    /// It is new, or something has happened since its last attempt that may help it.
    hopeful: bool,
}

pub struct Scheduler {
    queue: BTreeMap<ObjectKey, Entry>,
    /// No hopeful pod is due before then.
    next_retry: Option<Timestamp>,
    room_changed: bool,
    pods_moved: bool,
    /// Where the next search starts, in a cluster too large to search whole.
    next_node: usize,
    rng: Rng,
}

impl Scheduler {
    pub fn new(rng: Rng) -> Self {
        Self { queue: BTreeMap::new(), next_retry: None, room_changed: false, pods_moved: false, next_node: 0, rng }
    }

    pub fn observe(&mut self, change: &Change) {
        match (&change.old, &change.new) {
            _ if change.key.kind == Kind::Pod => self.observe_pod(change),
            (Some(Object::Node(old)), Some(Object::Node(new))) => {
                self.room_changed |= (&old.labels, &old.taints, old.cordoned, &old.allocatable)
                    != (&new.labels, &new.taints, new.cordoned, &new.allocatable);
            }
            _ => {
                use Kind::{CsiNode, Namespace, Node, StorageClass, Volume, VolumeClaim};
                self.room_changed |=
                    matches!(change.key.kind, Node | CsiNode | Namespace | StorageClass | Volume | VolumeClaim);
            }
        }
    }

    fn observe_pod(&mut self, change: &Change) {
        let [old, new] = [&change.old, &change.new].map(|object| object.as_ref().and_then(as_pod));
        let holds_room = |pod: Option<&Arc<Pod>>| pod.is_some_and(|pod| pod.node_name.is_some() && !pod.is_finished());
        self.room_changed |= holds_room(old) && !holds_room(new);
        self.pods_moved |= holds_room(new) && old.is_none_or(|old| old.node_name.is_none() || old.deleted.is_none());
        match new.filter(|pod| pod.node_name.is_none() && !pod.is_finished() && !pod.spec.gated) {
            Some(pod) => {
                let fresh = || Entry { pod: pod.clone(), attempts: 0, backoff_until: Timestamp::MIN, hopeful: true };
                self.queue.entry(change.key.clone()).or_insert_with(fresh).pod = pod.clone();
                self.next_retry = Some(Timestamp::MIN);
            }
            None => drop(self.queue.remove(&change.key)),
        }
    }

    /// The pods to try now, in order.
    pub fn due(&mut self, now: Timestamp) -> Vec<Arc<Pod>> {
        let room_changed = std::mem::take(&mut self.room_changed);
        let pods_moved = std::mem::take(&mut self.pods_moved);
        let mut due = Vec::new();
        if !room_changed && !pods_moved && self.next_retry.is_none_or(|next| next > now) {
            return due;
        }
        for entry in self.queue.values_mut() {
            let spec = &entry.pod.spec;
            entry.hopeful |= room_changed || (pods_moved && spec.affinity.len() + spec.spread.len() > 0);
            // The room that a pod has made by preemption is kept for it.
            if entry.hopeful && (entry.backoff_until <= now || entry.pod.nominated) {
                let backoff = (1 << entry.attempts.min(4)).min(MAX_BACKOFF_SECONDS);
                entry.backoff_until = later(now, SignedDuration::from_secs(backoff));
                entry.hopeful = false;
                entry.attempts = entry.attempts.saturating_add(1);
                due.push(entry.pod.clone());
            }
        }
        self.next_retry = self.queue.values().filter(|entry| entry.hopeful).map(|entry| entry.backoff_until).min();
        // The order among equals depends on timing in a real cluster.
        self.rng.shuffle(&mut due);
        due.sort_by_key(|pod| (Reverse(pod.spec.priority), pod.created));
        due
    }

    pub fn next_retry(&self) -> Option<Timestamp> {
        self.next_retry
    }

    pub fn decide(&mut self, cluster: &Cluster, pod: &Pod) -> Verdict {
        let Some(filters) = Filters::new(cluster, pod) else { return Verdict::Unschedulable };
        let mut seats: Vec<_> = match filters.pinned_to() {
            Some(seat) => vec![seat],
            None => cluster.seats().collect(),
        };
        let start = self.next_node % seats.len().max(1);
        let wanted = nodes_to_score(seats.len());
        seats.rotate_left(start);
        let searched = seats.iter().copied().inspect(|_| self.next_node += 1);
        let feasible: Vec<_> = searched.filter(|seat| filters.pass(seat)).take(wanted).collect();
        match score::best(cluster, pod, &feasible, &mut self.rng) {
            Some(seat) => Verdict::Bind(seat.node.name.clone()),
            None if cluster.lowest_priority >= Some(pod.spec.priority) => Verdict::Unschedulable,
            None => preemption(pod, &filters, &seats).map_or(Verdict::Unschedulable, Verdict::Preempt),
        }
    }
}

/// kube-scheduler's default `percentageOfNodesToScore`.
fn nodes_to_score(nodes: usize) -> usize {
    (nodes * 50usize.saturating_sub(nodes / 125).max(5) / 100).max(100)
}

/// The least important pods whose going makes room. Only a want of resources is mended this way.
fn preemption(pod: &Pod, filters: &Filters, seats: &[&Seat]) -> Option<Vec<ObjectKey>> {
    let victims_on = |seat: &&Seat| {
        let mut lesser: Vec<_> = seat.pods.values().filter(|other| other.spec.priority < pod.spec.priority).collect();
        if lesser.is_empty() || !filters.pass_but_for_room(seat) {
            return None;
        }
        lesser.sort_by_key(|other| (other.deleted.is_none(), other.spec.priority, Reverse(other.started)));
        let mut requested = seat.requested.clone();
        let last = lesser.iter().position(|other| {
            requested -= &other.spec.requests;
            filter::has_room(pod, seat, &requested)
        })?;
        Some(lesser[..=last].iter().filter(|other| other.deleted.is_none()).copied().cloned().collect::<Vec<_>>())
    };
    let harm = |victims: &Vec<Arc<Pod>>| (victims.last().map(|highest| highest.spec.priority), victims.len());
    Some(seats.iter().filter_map(victims_on).min_by_key(harm)?.iter().map(|victim| ObjectKey::pod(victim)).collect())
}
