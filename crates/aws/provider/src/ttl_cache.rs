//! A cache whose entries expire, so that a lookup is not repeated for every call.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::OnceCell;

use crate::error::Result;
use crate::lock;

/// A cached value, with the time at which it was first asked for.
type Entry<V> = (Instant, Arc<OnceCell<V>>);

/// Values by key, each of which is fetched again after `lifetime`.
pub(crate) struct TtlCache<V> {
    lifetime: Duration,
    entries: Mutex<HashMap<String, Entry<V>>>,
}

impl<V: Clone> TtlCache<V> {
    pub fn new(lifetime: Duration) -> Self {
        Self {
            lifetime,
            entries: Mutex::default(),
        }
    }

    /// Returns the cached value or fetches it. Callers with the same key share one `fetch`. Errors
    /// are not cached.
    pub async fn get(&self, key: &str, fetch: impl Future<Output = Result<V>>) -> Result<V> {
        let cell = {
            let mut entries = lock(&self.entries);
            entries.retain(|_, (since, _)| since.elapsed() < self.lifetime);
            Arc::clone(
                &entries
                    .entry(key.to_owned())
                    .or_insert_with(|| (Instant::now(), Arc::default()))
                    .1,
            )
        };
        cell.get_or_try_init(|| fetch).await.cloned()
    }

    pub fn has(&self, key: &str) -> bool {
        lock(&self.entries)
            .get(key)
            .is_some_and(|(since, _)| since.elapsed() < self.lifetime)
    }

    pub fn clear(&self) {
        lock(&self.entries).clear();
    }

    pub fn forget(&self, key: &str) {
        lock(&self.entries).remove(key);
    }
}
