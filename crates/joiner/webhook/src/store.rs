//! A watched collection, as a snapshot that readers take without waiting.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;

use futures::StreamExt;
use joiner_k8s_client::{Change, Client, Collection};
use serde_json::Value;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::fields::text;

/// By namespace and name.
pub type Objects<T> = BTreeMap<(String, String), T>;

/// The watch ends when this is dropped.
pub struct Store<T> {
    /// `None` until the first listing has ended.
    current: watch::Receiver<Option<Arc<Objects<T>>>>,
    _watch: AbortOnDropHandle<()>,
}

impl<T: Clone + Send + Sync + 'static> Store<T> {
    /// A kind that the server does not know, as when its CRD is absent, has no objects.
    pub fn watch(client: &Client, kind: &'static str, collection: Collection, reduce: fn(Value) -> T) -> Self {
        let (publish, current) = watch::channel(None);
        let changes = joiner_k8s_client::watch(client.clone(), collection);
        let follow = async move {
            let mut changes = pin!(changes);
            let mut listing = None;
            let mut last_error = None;
            while let Some(change) = changes.next().await {
                match change {
                    Change::ListStarted => listing = Some(Objects::new()),
                    Change::ListDone => drop(publish.send_replace(listing.take().map(Arc::new))),
                    Change::Applied(object) => match &mut listing {
                        Some(listed) => drop(listed.insert(key(&object), reduce(object))),
                        None => edit(&publish, |all| drop(all.insert(key(&object), reduce(object)))),
                    },
                    Change::Deleted(object) => edit(&publish, |all| drop(all.remove(&key(&object)))),
                    Change::Failed(error) => {
                        if error.is_not_served() && publish.borrow().as_ref().is_none_or(|all| !all.is_empty()) {
                            publish.send_replace(Some(Arc::default()));
                        }
                        if last_error.replace(error.clone()).as_ref() != Some(&error) {
                            tracing::warn!(kind, %error, "cannot watch");
                        }
                    }
                }
            }
        };
        Self { current, _watch: AbortOnDropHandle::new(tokio::spawn(follow)) }
    }

    pub fn get(&self) -> Option<Arc<Objects<T>>> {
        self.current.borrow().clone()
    }

    pub async fn wait_until(&self, mut holds: impl FnMut(&Objects<T>) -> bool) {
        let _ = self.current.clone().wait_for(|all| all.as_deref().is_some_and(&mut holds)).await;
    }

    /// Ends at the first change since the last call.
    pub async fn changed(&mut self) {
        if self.current.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

fn edit<T: Clone>(publish: &watch::Sender<Option<Arc<Objects<T>>>>, change: impl FnOnce(&mut Objects<T>)) {
    publish.send_modify(|all| change(Arc::make_mut(all.get_or_insert_default())));
}

pub fn key(object: &Value) -> (String, String) {
    let metadata = &object["metadata"];
    (text(&metadata["namespace"]).into(), text(&metadata["name"]).into())
}

pub fn in_namespace<'a, T>(
    all: &'a Objects<T>,
    namespace: &'a str,
) -> impl Iterator<Item = (&'a (String, String), &'a T)> {
    let from = all.range((namespace.to_owned(), String::new())..);
    from.take_while(move |((own, _), _)| own == namespace)
}
