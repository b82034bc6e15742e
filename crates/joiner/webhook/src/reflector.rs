//! Keeps a [`Store`] in step with a watch, and hands out snapshots of it that readers take without
//! waiting.

use std::pin::pin;
use std::sync::Arc;

use futures::StreamExt;
use joiner_k8s_client::{Change, Client, Collection, LogOnChange, Store};
use serde_json::Value;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

/// A background watch of one collection. The watch ends when this is dropped.
pub struct Reflector<T> {
    current: watch::Receiver<Arc<Store<T>>>,
    _watch: AbortOnDropHandle<()>,
}

impl<T: Clone + Send + Sync + 'static> Reflector<T> {
    /// Starts the watch. `reduce` makes the record that is kept of an object.
    pub fn watch(
        client: &Client,
        kind: &'static str,
        collection: Collection,
        reduce: fn(Value) -> T,
    ) -> Self {
        let (publish, current) = watch::channel(Arc::default());
        let changes = joiner_k8s_client::watch(client.clone(), collection);
        let follow = async move {
            let mut changes = pin!(changes);
            let mut errors = LogOnChange::default();
            while let Some(change) = changes.next().await {
                if let Change::Failed(error) = &change
                    && errors.allows(error)
                {
                    tracing::warn!(kind, %error, "cannot watch");
                }
                publish.send_if_modified(|store| apply(store, change, reduce));
            }
        };
        Self {
            current,
            _watch: AbortOnDropHandle::new(tokio::spawn(follow)),
        }
    }

    /// Returns the objects, or `None` until the first list has ended.
    pub fn get(&self) -> Option<Arc<Store<T>>> {
        Some(self.current.borrow().clone()).filter(|store| store.has_synced())
    }

    /// Waits until the first list has ended and the objects meet a condition.
    pub async fn wait_until(&self, mut holds: impl FnMut(&Store<T>) -> bool) {
        let _ = self
            .current
            .clone()
            .wait_for(|store| store.has_synced() && holds(store))
            .await;
    }

    /// Waits until the objects have changed since the last call.
    pub async fn changed(&mut self) {
        if self.current.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

/// Applies a change, and says whether to wake the readers. A list wakes them once, at its end.
fn apply<T: Clone>(store: &mut Arc<Store<T>>, change: Change, reduce: fn(Value) -> T) -> bool {
    match change {
        // A kind that the server does not know, as when its CRD is absent, has no objects.
        Change::Failed(error)
            if error.is_not_served() && !(store.has_synced() && store.is_empty()) =>
        {
            *store = Arc::new(Store::from_iter([]));
            true
        }
        Change::Failed(_) => false,
        change => {
            Arc::make_mut(store).apply(change, reduce);
            !store.is_listing()
        }
    }
}
