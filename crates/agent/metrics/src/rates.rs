//! From counters to rates and differences, without spikes.
//!
//! A counter is known by what it counts (one container, one interface of one pod), never by a name that a successor
//! could inherit. Sums are taken of rates, not of counters, so a part that comes or goes moves no total by its history.

use std::hash::{DefaultHasher, Hash, Hasher};

use rustc_hash::FxHashMap;

struct Last {
    value: f64,
    seconds: f64,
    rate: Option<f64>,
    seen: bool,
}

#[derive(Default)]
pub struct Rates(FxHashMap<u64, Last>);

pub fn key(identity: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    identity.hash(&mut hasher);
    hasher.finish()
}

impl Rates {
    /// By the second. There is none at first sight, or when the counter or the clock went back.
    pub fn rate(&mut self, identity: impl Hash, value: f64, seconds: f64) -> Option<f64> {
        let key = key(identity);
        // The kubelet answers from its cache, and so may repeat a sample.
        if let Some(last) = self.0.get_mut(&key).filter(|last| last.seconds == seconds) {
            last.seen = true;
            return last.rate;
        }
        let last = self.0.get(&key).filter(|last| value >= last.value && seconds > last.seconds);
        let rate = last.map(|last| (value - last.value) / (seconds - last.seconds));
        self.0.insert(key, Last { value, seconds, rate, seen: true });
        rate
    }

    /// Since the last sight. A counter that went back has started again from zero.
    pub fn increase(&mut self, identity: impl Hash, value: f64) -> Option<f64> {
        let last = self.0.insert(key(identity), Last { value, seconds: 0.0, rate: None, seen: true })?;
        Some(if value >= last.value { value - last.value } else { value })
    }

    /// Forgets the counters that were not seen since the last sweep.
    pub fn sweep(&mut self) {
        self.0.retain(|_, last| std::mem::take(&mut last.seen));
    }
}
