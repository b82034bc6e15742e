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
            let mut listing = None;
            while let Some(change) = changes.next().await {
                if let Change::Failed(error) = &change
                    && errors.allows(error)
                {
                    tracing::warn!(kind, %error, "cannot watch");
                }
                publish.send_if_modified(|store| apply(store, &mut listing, change, reduce));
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

/// Applies a change, and says whether to wake the readers. A list is collected in `listing` and
/// published at its end, so that no pod is admitted against a mix of new and deleted objects.
fn apply<T: Clone>(
    store: &mut Arc<Store<T>>,
    listing: &mut Option<Store<T>>,
    change: Change,
    reduce: fn(Value) -> T,
) -> bool {
    match change {
        // A kind that the server does not know, as when its CRD is absent, has no objects.
        Change::Failed(error)
            if error.is_not_served() && !(store.has_synced() && store.is_empty()) =>
        {
            *store = Arc::new(Store::from_iter([]));
            return true;
        }
        Change::Failed(_) => return false,
        Change::ListStarted => *listing = Some(Store::default()),
        _ => {}
    }
    let Some(listed) = listing else {
        Arc::make_mut(store).apply(change, reduce);
        return true;
    };
    listed.apply(change, reduce);
    match listing.take_if(|listed| !listed.is_listing()) {
        Some(whole) => {
            *store = Arc::new(whole);
            true
        }
        None => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn readers_see_the_old_objects_until_a_relist_has_ended() {
        let mut store = Arc::default();
        let mut listing = None;
        let mut names_after = |change| {
            apply(&mut store, &mut listing, change, |_| ());
            let names = store.iter().map(|((_, name), ())| name.as_str());
            names.collect::<Vec<_>>().join(" ")
        };
        let applied = |name| Change::Applied(json!({"metadata": {"name": name}}));
        assert_eq!(names_after(Change::ListStarted), "");
        assert_eq!(names_after(applied("old")), "");
        assert_eq!(names_after(Change::ListDone), "old");
        assert_eq!(names_after(Change::ListStarted), "old");
        assert_eq!(names_after(applied("new")), "old");
        assert_eq!(names_after(Change::ListDone), "new");
        assert_eq!(names_after(applied("watched")), "new watched");
    }
}
