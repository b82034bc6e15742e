//! Limits the number of series of each service, and with it the bill.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use joiner_agent_base::config::signal_rules::Dimension;
use lru::LruCache;
use xxhash_rust::xxh3::Xxh3DefaultBuilder;

use super::dimensions::Dimensions;

/// This is far more services than a node has pods.
const MAX_SERVICES: NonZeroUsize = NonZeroUsize::new(512).unwrap();

/// Admits a fixed number of series for each service. A series loses its place when it has had no
/// data for a whole rotation.
pub struct CardinalityLimiter {
    threshold: usize,
    rotation: Duration,
    rotated: Instant,
    /// This has the admitted series of each service, and whether each has had data since the last
    /// rotation.
    services: LruCache<u64, HashMap<u64, bool>>,
}

impl CardinalityLimiter {
    pub fn new(threshold: usize, rotation: Duration, now: Instant) -> Self {
        Self {
            threshold,
            rotation,
            rotated: now,
            services: LruCache::new(MAX_SERVICES),
        }
    }

    /// Folds a series for which its service has no room into `AllOtherOperations`, and returns
    /// whether it did.
    pub fn fold(&mut self, dimensions: &mut Dimensions, now: Instant) -> bool {
        if now - self.rotated >= self.rotation {
            self.rotated = now;
            self.services
                .iter_mut()
                .for_each(|(_, series)| series.retain(|_, seen| std::mem::take(seen)));
        }
        let service = Xxh3DefaultBuilder.hash_one(dimensions.get(Dimension::Service));
        let admitted = self.services.get_or_insert_mut(service, HashMap::new);
        let series = Xxh3DefaultBuilder.hash_one(&*dimensions);
        if admitted.len() < self.threshold || admitted.contains_key(&series) {
            admitted.insert(series, true);
            return false;
        }
        dimensions.set(Dimension::Operation, "AllOtherOperations");
        if dimensions.get(Dimension::RemoteService).is_some() {
            dimensions.set(Dimension::RemoteOperation, "AllOtherRemoteOperations");
            dimensions.set(Dimension::RemoteEnvironment, "-");
            dimensions.set(Dimension::RemoteResourceIdentifier, "-");
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_series_keeps_its_place_until_it_is_silent_for_a_whole_rotation() {
        let start = Instant::now();
        let hour = Duration::from_secs(3600);
        let mut limiter = CardinalityLimiter::new(2, hour, start);
        let mut operation = |service, operation, hours| {
            let mut dimensions = Dimensions::default();
            dimensions.set(Dimension::Service, service);
            dimensions.set(Dimension::Operation, operation);
            limiter.fold(&mut dimensions, start + hour * hours);
            dimensions.get(Dimension::Operation).unwrap().to_owned()
        };
        assert_eq!(
            ["a", "b", "c", "a"].map(|name| operation("cart", name, 0)),
            ["a", "b", "AllOtherOperations", "a"]
        );
        assert_eq!(operation("other", "c", 0), "c");
        assert_eq!(
            ["c", "a"].map(|name| operation("cart", name, 1)),
            ["AllOtherOperations", "a"]
        );
        assert_eq!(
            ["c", "b", "a"].map(|name| operation("cart", name, 2)),
            ["c", "AllOtherOperations", "a"]
        );
    }
}
