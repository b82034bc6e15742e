//! Limits the number of series of each service, and with it the bill.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use joiner_agent_base::config::signal_rules::Dimension;
use lru::LruCache;
use xxhash_rust::xxh3::Xxh3DefaultBuilder;

use super::dimensions::Dimensions;

/// This is far more services than a node has pods.
const MAX_SERVICES: NonZeroUsize = NonZeroUsize::new(512).unwrap();

/// Admits a fixed number of series for each service, and as many names of its dependencies. Each
/// loses its place when it has had no data for a whole rotation.
pub struct CardinalityLimiter {
    threshold: usize,
    rotation: Duration,
    rotated: Instant,
    services: LruCache<u64, ServiceRoom>,
}

#[derive(Default)]
struct ServiceRoom {
    series: Admitted,
    /// A folded series keeps the name of its dependency, so those names need a limit of their own.
    dependencies: Admitted,
}

/// The hashes of what has a place, and whether each has had data since the last rotation.
#[derive(Default)]
struct Admitted(HashMap<u64, bool>);

impl Admitted {
    fn admit(&mut self, value: impl Hash, threshold: usize) -> bool {
        let hash = Xxh3DefaultBuilder.hash_one(value);
        let fits = self.0.len() < threshold || self.0.contains_key(&hash);
        if fits {
            self.0.insert(hash, true);
        }
        fits
    }

    fn rotate(&mut self) {
        self.0.retain(|_, seen| std::mem::take(seen));
    }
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
            for (_, room) in self.services.iter_mut() {
                room.series.rotate();
                room.dependencies.rotate();
            }
        }
        let service = Xxh3DefaultBuilder.hash_one(dimensions.get(Dimension::Service));
        let room = self
            .services
            .get_or_insert_mut(service, ServiceRoom::default);
        let resource_type = dimensions.get(Dimension::RemoteResourceType);
        let has_resource_type = resource_type.is_some();
        let keeps_dependency = dimensions.get(Dimension::RemoteService).is_none_or(|name| {
            room.dependencies
                .admit((name, resource_type), self.threshold)
        });
        if room.series.admit(&*dimensions, self.threshold) {
            return false;
        }
        dimensions.set(Dimension::Operation, "AllOtherOperations");
        if dimensions.get(Dimension::RemoteService).is_some() {
            dimensions.set(Dimension::RemoteOperation, "AllOtherRemoteOperations");
            dimensions.set(Dimension::RemoteEnvironment, "-");
            dimensions.set(Dimension::RemoteResourceIdentifier, "-");
        }
        if !keeps_dependency {
            dimensions.set(Dimension::RemoteService, "AllOtherRemoteServices");
            if has_resource_type {
                dimensions.set(Dimension::RemoteResourceType, "-");
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ever_new_dependencies_fold_into_one_and_a_known_one_keeps_its_name() {
        let start = Instant::now();
        let hour = Duration::from_secs(3600);
        let mut limiter = CardinalityLimiter::new(3, hour, start);
        let mut dependency = |name: String, operation: &'static str, hours| {
            let mut dimensions = Dimensions::default();
            dimensions.set(Dimension::Operation, operation);
            dimensions.set(Dimension::RemoteService, name);
            limiter.fold(&mut dimensions, start + hour * hours);
            dimensions.get(Dimension::RemoteService).unwrap().to_owned()
        };
        let mut names: Vec<_> = (0..1000)
            .map(|number| dependency(format!("host-{number}"), "GET /", 0))
            .collect();
        names.dedup();
        assert_eq!(
            names,
            ["host-0", "host-1", "host-2", "AllOtherRemoteServices"]
        );
        assert_eq!(dependency("host-1".into(), "PUT /", 0), "host-1");
        assert_eq!(
            dependency("new".into(), "GET /", 1),
            "AllOtherRemoteServices"
        );
        assert_eq!(dependency("new".into(), "GET /", 2), "new");
    }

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
