//! The scheduling queue: the unbound pods, with their back-off and what they wait for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::{ObjectKey, Pod, SignedDuration, Timestamp};

use crate::time::later;

const MAX_BACKOFF_SECONDS: i64 = 10;

/// A pod in the scheduling queue.
struct QueuedPod {
    pod: Arc<Pod>,
    attempts: u32,
    backoff_until: Timestamp,
}

/// Each pod is in one of three sets, so that no step has to look at pods that it cannot wake.
#[derive(Default)]
pub struct SchedulingQueue {
    pods: BTreeMap<ObjectKey, QueuedPod>,
    /// The pods that are new or may fit by now, by the end of their back-off.
    active: BTreeSet<(Timestamp, ObjectKey)>,
    /// The pods that have failed, and that only new room can help.
    awaiting_room: BTreeSet<ObjectKey>,
    /// The pods that have failed, and whose affinity or spread another pod's arrival may help too.
    awaiting_pods: BTreeSet<ObjectKey>,
}

impl SchedulingQueue {
    pub fn insert(&mut self, key: &ObjectKey, pod: &Arc<Pod>) {
        if let Some(entry) = self.pods.get_mut(key) {
            entry.pod = pod.clone();
            return;
        }
        let entry = QueuedPod {
            pod: pod.clone(),
            attempts: 0,
            backoff_until: Timestamp::MIN,
        };
        self.active.insert((entry.backoff_until, key.clone()));
        self.pods.insert(key.clone(), entry);
    }

    pub fn remove(&mut self, key: &ObjectKey) {
        if let Some(entry) = self.pods.remove(key) {
            self.active.remove(&(entry.backoff_until, key.clone()));
            self.awaiting_room.remove(key);
            self.awaiting_pods.remove(key);
        }
    }

    /// Wakes the pods that a bound pod's arrival may help and, with `room_changed`, all others.
    pub fn wake(&mut self, room_changed: bool) {
        let mut woken = std::mem::take(&mut self.awaiting_pods);
        if room_changed {
            woken.extend(std::mem::take(&mut self.awaiting_room));
        }
        for key in woken {
            let Some(entry) = self.pods.get_mut(&key) else {
                continue;
            };
            // A pod that has preempted others skips its back-off, so that no other pod takes the
            // room.
            if entry.pod.nominated_node.is_some() {
                entry.backoff_until = Timestamp::MIN;
            }
            self.active.insert((entry.backoff_until, key));
        }
    }

    /// Returns the earliest time at which an active pod's back-off ends.
    pub fn next_retry(&self) -> Option<Timestamp> {
        self.active.first().map(|(time, _)| *time)
    }

    /// Returns the pods to try now in the order of their names, and starts their next back-off.
    pub fn take_due(&mut self, now: Timestamp) -> Vec<Arc<Pod>> {
        let mut keys = Vec::new();
        while self.next_retry().is_some_and(|time| time <= now) {
            keys.extend(self.active.pop_first().map(|(_, key)| key));
        }
        keys.sort_unstable();
        let attempt = |key: ObjectKey| {
            let entry = self.pods.get_mut(&key)?;
            let backoff = (1 << entry.attempts.min(4)).min(MAX_BACKOFF_SECONDS);
            entry.backoff_until = later(now, SignedDuration::from_secs(backoff));
            entry.attempts = entry.attempts.saturating_add(1);
            if entry.pod.spec.affinity.is_empty() && entry.pod.spec.spread.is_empty() {
                self.awaiting_room.insert(key);
            } else {
                self.awaiting_pods.insert(key);
            }
            Some(entry.pod.clone())
        };
        keys.into_iter().filter_map(attempt).collect()
    }
}
