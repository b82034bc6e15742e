//! Objects that are to be reconciled again at a later time, like controller-runtime's
//! `RequeueAfter`.

use std::collections::BTreeSet;

use joiner_model::{ObjectKey, Timestamp};
use rustc_hash::FxHashMap;

/// The timers of all objects. An object has at most one, which is the earliest that anyone has
/// asked for.
#[derive(Debug, Default)]
pub(crate) struct Timers {
    now: Timestamp,
    by_time: BTreeSet<(Timestamp, ObjectKey)>,
    by_key: FxHashMap<ObjectKey, Timestamp>,
}

impl Timers {
    pub fn set_time(&mut self, now: Timestamp) {
        self.now = now;
    }

    /// Lists the object among the changes at `time`, unless it has an earlier timer. A reconciler
    /// that is woken too early must therefore ask for its own time again.
    pub fn requeue_at(&mut self, key: ObjectKey, time: Timestamp) {
        if time <= self.now || self.by_key.get(&key).is_some_and(|set| *set <= time) {
            return;
        }
        self.cancel(&key);
        self.by_key.insert(key.clone(), time);
        self.by_time.insert((time, key));
    }

    /// Returns whether `time` has come. If it has not, the object is requeued for then.
    pub fn is_due(&mut self, key: &ObjectKey, time: Timestamp) -> bool {
        self.requeue_at(key.clone(), time);
        time <= self.now
    }

    pub fn cancel(&mut self, key: &ObjectKey) {
        if let Some(time) = self.by_key.remove(key) {
            self.by_time.remove(&(time, key.clone()));
        }
    }

    /// Removes the earliest timer if it has expired, and returns its object.
    pub fn pop_due(&mut self) -> Option<ObjectKey> {
        let (_, key) = self
            .by_time
            .first()
            .filter(|(time, _)| *time <= self.now)?
            .clone();
        self.cancel(&key);
        Some(key)
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        self.by_time.first().map(|(time, _)| *time)
    }
}
