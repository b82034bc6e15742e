//! Answers that stay good for a while.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::OnceCell;

use crate::error::Result;
use crate::lock;

/// With the time at which it was first asked for.
type Entry<V> = (Instant, Arc<OnceCell<V>>);

pub(crate) struct Memo<V> {
    lifetime: Duration,
    entries: Mutex<HashMap<String, Entry<V>>>,
}

impl<V: Clone> Memo<V> {
    pub fn new(lifetime: Duration) -> Self {
        Self { lifetime, entries: Mutex::default() }
    }

    /// Callers with the same key share one `fetch`. Errors are not kept.
    pub async fn get(&self, key: &str, fetch: impl Future<Output = Result<V>>) -> Result<V> {
        let cell = {
            let mut entries = lock(&self.entries);
            entries.retain(|_, (since, _)| since.elapsed() < self.lifetime);
            Arc::clone(&entries.entry(key.to_owned()).or_insert_with(|| (Instant::now(), Arc::default())).1)
        };
        cell.get_or_try_init(|| fetch).await.cloned()
    }

    pub fn has(&self, key: &str) -> bool {
        lock(&self.entries).get(key).is_some_and(|(since, _)| since.elapsed() < self.lifetime)
    }

    pub fn forget(&self, key: &str) {
        lock(&self.entries).remove(key);
    }
}
