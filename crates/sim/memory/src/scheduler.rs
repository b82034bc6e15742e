//! A stand-in for kube-scheduler with its default profile. It knows nothing of plans, and on
//! purpose shares no logic with the planner, so that a mistake in one shows up against the other.

mod claims;
mod filter;
mod free_room;
mod nominator;
mod queue;
mod score;
mod topology;

use std::cmp::Reverse;
use std::sync::Arc;

use fastrand::Rng;
pub use filter::{Filters, matches_node_affinity, tolerates};
pub use free_room::FreeRoom;
use joiner_model::{Devices, Kind, Object, ObjectKey, Pod, Storage, Timestamp};
pub use topology::is_wide;

use self::nominator::Nominator;
use self::queue::SchedulingQueue;
use crate::cluster::{NodeInfo, SimCluster, WatchEvent, as_pod};

/// The result of one attempt to schedule a pod.
pub enum ScheduleResult {
    /// The pod is to be bound to the node of this name.
    Bind(String),
    /// These pods of a lower priority are to be deleted from this node. The list is empty while the victims of an
    /// earlier attempt are still terminating.
    Preempt(String, Vec<ObjectKey>),
    Unschedulable,
}

/// The queue of unbound pods, with their back-off, and the choice of a node for each.
pub struct Scheduler {
    queue: SchedulingQueue,
    nominator: Nominator,
    /// Whether a write since the last look may have made room for any pod.
    room_changed: bool,
    /// Whether a bound pod has come or changed since the last look, which matters to affinity and
    /// spread.
    pods_moved: bool,
    /// Where the next search starts, in a cluster that is too large to search whole.
    next_node: usize,
    rng: Rng,
}

impl Scheduler {
    pub fn new(rng: Rng) -> Self {
        Self {
            queue: SchedulingQueue::default(),
            nominator: Nominator::default(),
            room_changed: false,
            pods_moved: false,
            next_node: 0,
            rng,
        }
    }

    pub fn observe(&mut self, change: &WatchEvent) {
        match (&change.old, &change.new) {
            _ if change.key.kind == Kind::Pod => self.observe_pod(change),
            (Some(Object::Node(old)), Some(Object::Node(new))) => {
                self.room_changed |= (&old.labels, &old.taints, old.cordoned, &old.allocatable)
                    != (&new.labels, &new.taints, new.cordoned, &new.allocatable);
            }
            _ => {
                let kind = change.key.kind;
                self.room_changed |= matches!(kind, Kind::Node | Kind::CsiNode | Kind::Namespace)
                    || Storage::holds(kind)
                    || Devices::holds(kind);
            }
        }
    }

    fn observe_pod(&mut self, change: &WatchEvent) {
        let [old, new] = [&change.old, &change.new].map(|object| object.as_ref().and_then(as_pod));
        let holds_room = |pod: Option<&Arc<Pod>>| {
            pod.is_some_and(|pod| pod.node_name.is_some() && !pod.is_finished())
        };
        self.room_changed |= holds_room(old) && !holds_room(new);
        self.pods_moved |= holds_room(new)
            && old.is_none_or(|old| old.node_name.is_none() || old.deleted.is_none());
        let queued =
            new.filter(|pod| pod.node_name.is_none() && !pod.is_finished() && !pod.spec.gated);
        let nomination = queued.and_then(|pod| Some((pod.nominated_node.as_deref()?, &**pod)));
        self.room_changed |= self.nominator.set(&change.key, nomination);
        match queued {
            Some(pod) => self.queue.insert(&change.key, pod),
            None => self.queue.remove(&change.key),
        }
    }

    /// Returns the pods to try now, highest priority first, and starts their next back-off.
    pub fn due(&mut self, now: Timestamp) -> Vec<Arc<Pod>> {
        let room_changed = std::mem::take(&mut self.room_changed);
        let pods_moved = std::mem::take(&mut self.pods_moved);
        if room_changed || pods_moved {
            self.queue.wake(room_changed);
        }
        let mut due = self.queue.take_due(now);
        // The order among equals depends on timing in a real cluster.
        self.rng.shuffle(&mut due);
        due.sort_by_key(|pod| (Reverse(pod.spec.priority), pod.created));
        due
    }

    pub fn next_retry(&self) -> Option<Timestamp> {
        self.queue.next_retry()
    }

    /// Makes one attempt. A nomination holds from then on, without waiting for its watch event.
    pub fn decide(&mut self, cluster: &SimCluster, pod: &Pod) -> ScheduleResult {
        let key = ObjectKey::pod(pod);
        self.nominator.set(&key, None);
        let result = self.schedule(cluster, pod);
        let nominated = match &result {
            ScheduleResult::Preempt(node, _) => Some(node),
            ScheduleResult::Bind(_) | ScheduleResult::Unschedulable => None,
        };
        self.nominator
            .set(&key, nominated.map(|node| (node.as_str(), pod)));
        self.room_changed |=
            pod.nominated_node.is_some() && pod.nominated_node.as_ref() != nominated;
        result
    }

    /// Filters the nodes, scores those that pass, and falls back on preemption.
    fn schedule(&mut self, cluster: &SimCluster, pod: &Pod) -> ScheduleResult {
        let Some(filters) = Filters::new(cluster, pod) else {
            return ScheduleResult::Unschedulable;
        };
        let may_preempt = !pod.never_preempts
            && (cluster.lowest_priority).is_some_and(|lowest| lowest < pod.spec.priority);
        let reachable = || match filters.pinned_to() {
            Some(info) => vec![info],
            None => cluster.node_infos().collect(),
        };
        let wanted = nodes_to_score(cluster.node_infos.len());
        // In a large cluster, a search that would visit every node skips those without room.
        let with_room = (filters.pinned_to().is_none() && cluster.node_infos.len() > wanted)
            .then(|| cluster.free_room.fewer_than(wanted, &pod.spec))
            .flatten();
        let mut node_infos = with_room.map_or_else(reachable, |names| {
            let infos = names.into_iter().map(|name| &cluster.node_infos[name]);
            infos.collect()
        });
        let start = self.next_node % node_infos.len().max(1);
        node_infos.rotate_left(start);
        let searched = node_infos.iter().copied().inspect(|_| self.next_node += 1);
        let feasible: Vec<_> = searched
            .filter(|info| filters.pass(info, &self.nominator.requested(info, pod)))
            .take(wanted)
            .collect();
        match score::best(cluster, pod, &feasible, &mut self.rng) {
            Some(info) => ScheduleResult::Bind(info.node.name.clone()),
            None if !may_preempt => ScheduleResult::Unschedulable,
            None => preemption(cluster, pod, &filters, &self.nominator, &reachable())
                .unwrap_or(ScheduleResult::Unschedulable),
        }
    }
}

/// Returns how many feasible nodes are scored, by kube-scheduler's default
/// `percentageOfNodesToScore`.
fn nodes_to_score(nodes: usize) -> usize {
    (nodes * 50usize.saturating_sub(nodes / 125).max(5) / 100).max(100)
}

/// Chooses the least important pods whose deletion makes room. It helps only where resources are
/// all that is lacking.
fn preemption(
    cluster: &SimCluster,
    pod: &Pod,
    filters: &Filters,
    nominator: &Nominator,
    node_infos: &[&NodeInfo],
) -> Option<ScheduleResult> {
    let victims_on = |info: &&NodeInfo| {
        let mut lower: Vec<_> = info
            .pods
            .values()
            .filter(|other| other.spec.priority < pod.spec.priority)
            .collect();
        if lower.is_empty()
            || !filters.pass_ignoring_resources(info)
            || !topology::affinity_outlasts_victims(cluster, pod, info)
        {
            return None;
        }
        lower.sort_by_key(|other| {
            (
                other.deleted.is_none(),
                other.spec.priority,
                Reverse(other.started),
            )
        });
        let mut requested = nominator.requested(info, pod).into_owned();
        let last = lower.iter().position(|other| {
            requested -= &other.spec.requests;
            filter::has_room(pod, info, &requested)
        })?;
        Some(
            lower[..=last]
                .iter()
                .filter(|other| other.deleted.is_none())
                .copied()
                .cloned()
                .collect::<Vec<_>>(),
        )
    };
    let harm = |victims: &Vec<Arc<Pod>>| {
        (
            victims.last().map(|highest| highest.spec.priority),
            victims.len(),
        )
    };
    let (node, victims) = node_infos
        .iter()
        .filter_map(|info| Some((&info.node.name, victims_on(info)?)))
        .min_by_key(|(_, victims)| harm(victims))?;
    let keys = victims.iter().map(|victim| ObjectKey::pod(victim));
    Some(ScheduleResult::Preempt(node.clone(), keys.collect()))
}
