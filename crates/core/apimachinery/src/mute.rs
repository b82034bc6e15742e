//! Keeps a lasting problem from flooding the log or the cluster's Events.
//!
//! [`Mute`] lets a message repeat after a while. [`LogOnce`] never does, and so needs no time.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::time::{Duration, Instant};

use jiff::Timestamp;

/// A reading of some clock. The engine goes by the time that it is given, and other code by the
/// monotonic clock.
pub trait Moment: Copy + Ord {
    /// Returns the moment that comes `period` later.
    fn after(self, period: Duration) -> Self;
}

impl Moment for Instant {
    fn after(self, period: Duration) -> Self {
        self + period
    }
}

impl Moment for Timestamp {
    fn after(self, period: Duration) -> Self {
        self.checked_add(period).unwrap_or(Self::MAX)
    }
}

/// Lets the message for each key through at most once in a period.
#[derive(Debug, Clone)]
pub struct Mute<K, T = Instant> {
    muted_until: HashMap<K, T>,
    next_cleanup: Option<T>,
}

impl<K, T> Default for Mute<K, T> {
    fn default() -> Self {
        Self {
            muted_until: HashMap::new(),
            next_cleanup: None,
        }
    }
}

impl<K: Eq + Hash, T: Moment> Mute<K, T> {
    /// Says whether the message for `key` may go out. If so, the key is muted for `period` from
    /// `now`.
    pub fn allows(&mut self, key: K, now: T, period: Duration) -> bool {
        if self.next_cleanup.is_none_or(|due| due <= now) {
            self.muted_until.retain(|_, until| *until > now);
            self.next_cleanup = Some(now.after(period));
        }
        if self.muted_until.get(&key).is_some_and(|until| *until > now) {
            return false;
        }
        self.muted_until.insert(key, now.after(period));
        true
    }
}

/// Lets the message for each key through once. To bound its memory, it forgets all keys when it
/// would hold more than `CAPACITY`.
#[derive(Debug, Clone)]
pub struct LogOnce<K, const CAPACITY: usize = 10_000> {
    seen: HashSet<K>,
}

/// Lets a message through unless it repeats the one before, which suits a loop that retries.
pub type LogOnChange<K> = LogOnce<K, 1>;

impl<K, const CAPACITY: usize> Default for LogOnce<K, CAPACITY> {
    fn default() -> Self {
        Self {
            seen: HashSet::new(),
        }
    }
}

impl<K: Eq + Hash, const CAPACITY: usize> LogOnce<K, CAPACITY> {
    /// Says whether the message for `key` may go out. If so, the key is muted.
    pub fn allows<Q>(&mut self, key: &Q) -> bool
    where
        K: std::borrow::Borrow<Q>,
        Q: Eq + Hash + ToOwned<Owned = K> + ?Sized,
    {
        if self.seen.contains(key) {
            return false;
        }
        if self.seen.len() >= CAPACITY {
            self.seen.clear();
        }
        self.seen.insert(key.to_owned())
    }

    /// Forgets all keys, so that a problem that returns after a success is logged again.
    pub fn clear(&mut self) {
        self.seen.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_is_muted_for_a_whole_period_and_then_forgotten() {
        let mut mute = Mute::default();
        let calls = [
            ("a", 0),
            ("b", 59),
            ("a", 59),
            ("a", 60),
            ("b", 61),
            ("b", 119),
            ("c", 600),
        ];
        let allowed = calls.map(|(key, second)| {
            mute.allows(
                key,
                Timestamp::from_second(second).unwrap(),
                Duration::from_secs(60),
            )
        });
        assert_eq!(allowed, [true, true, false, true, false, true, true]);
        assert_eq!(mute.muted_until.len(), 1);
    }

    #[test]
    fn a_key_passes_again_only_once_it_is_forgotten() {
        let keys = ["a", "a", "b", "a"];
        let mut once = LogOnce::<String>::default();
        assert_eq!(keys.map(|key| once.allows(key)), [true, false, true, false]);
        let mut on_change = LogOnChange::<String>::default();
        assert_eq!(
            keys.map(|key| on_change.allows(key)),
            [true, false, true, true]
        );
        on_change.clear();
        assert!(on_change.allows("a"));
    }
}
