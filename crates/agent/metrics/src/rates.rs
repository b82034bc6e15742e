//! Turns cumulative counters into rates and deltas, without spikes.
//!
//! A counter is identified by what it counts, such as one container or one interface of one pod,
//! and never by a name that a successor could inherit. Totals are sums of rates and not of
//! counters, so a container that starts or ends does not move a total by its whole history.

use std::hash::{DefaultHasher, Hash, Hasher};

use rustc_hash::FxHashMap;

/// A counter's previous sample.
struct PreviousSample {
    value: f64,
    seconds: f64,
    rate: Option<f64>,
    /// Whether the counter has been read since the last eviction.
    seen: bool,
}

/// Remembers the previous sample of each counter, by the hash of the counter's identity.
#[derive(Default)]
pub struct CounterHistory(FxHashMap<u64, PreviousSample>);

/// Hashes whatever identifies a counter.
pub fn key(identity: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    identity.hash(&mut hasher);
    hasher.finish()
}

impl CounterHistory {
    /// Returns the counter's growth per second. There is none for a counter's first sample, or when
    /// the counter or the clock has gone back.
    pub fn rate(&mut self, identity: impl Hash, value: f64, seconds: f64) -> Option<f64> {
        let key = key(identity);
        // The kubelet answers from its cache, and so may repeat a sample.
        if let Some(last) = self.0.get_mut(&key).filter(|last| last.seconds == seconds) {
            last.seen = true;
            return last.rate;
        }
        let last = self
            .0
            .get(&key)
            .filter(|last| value >= last.value && seconds > last.seconds);
        let rate = last.map(|last| (value - last.value) / (seconds - last.seconds));
        self.0.insert(
            key,
            PreviousSample {
                value,
                seconds,
                rate,
                seen: true,
            },
        );
        rate
    }

    /// Returns the counter's growth since its previous sample. A counter that has gone back is
    /// taken to have restarted from zero.
    pub fn increase(&mut self, identity: impl Hash, value: f64) -> Option<f64> {
        let last = self.0.insert(
            key(identity),
            PreviousSample {
                value,
                seconds: 0.0,
                rate: None,
                seen: true,
            },
        )?;
        Some(if value >= last.value {
            value - last.value
        } else {
            value
        })
    }

    /// Forgets the counters that have not been read since the last call.
    pub fn evict_unseen(&mut self) {
        self.0.retain(|_, last| std::mem::take(&mut last.seen));
    }
}
