//! Makes the stand-in kubelets' calls to the API server.

use std::time::Duration;

use joiner_k8s_client::{Client, Collection, Error, LogOnChange, Throttle, in_time, json};
use kube::api::{DeleteParams, GetParams, Patch, PatchParams, PostParams};
use serde_json::Value;

const RETRY: Duration = Duration::from_secs(1);
const RATE: std::num::NonZeroU32 = std::num::NonZeroU32::new(500).unwrap();

/// A rate-limited client that reads and writes plain JSON.
pub struct Api {
    pub client: Client,
    throttle: Throttle,
}

pub fn nodes() -> Collection {
    Collection::new("", "v1", "Node", "nodes")
}

pub fn pods() -> Collection {
    Collection::new("", "v1", "Pod", "pods")
}

impl Api {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            throttle: Throttle::new(RATE, RATE),
        }
    }

    async fn send(
        &self,
        request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Result<Value, Error> {
        let request = request.map_err(kube::Error::BuildRequest)?;
        // Calls about pods yield to all others, since a node whose heartbeat waits behind a
        // thousand pods would be taken for dead.
        let _permit = self
            .throttle
            .admit(!request.uri().path().contains("/pods/"))
            .await;
        in_time(self.client.request(request)).await
    }

    /// Creates the object unless it exists, and returns it as stored.
    pub async fn ensure(&self, collection: &Collection, object: &Value) -> Result<Value, Error> {
        let requests = collection.requests();
        match self
            .send(requests.create(&PostParams::default(), object.to_string().into()))
            .await
        {
            Err(error) if error.code() == Some(409) => {
                self.send(requests.get(json::name(object), &GetParams::default()))
                    .await
            }
            other => other,
        }
    }

    pub async fn patch(
        &self,
        collection: &Collection,
        name: &str,
        patch: &Value,
    ) -> Result<Value, Error> {
        self.send(collection.requests().patch(
            name,
            &PatchParams::default(),
            &Patch::Strategic(patch),
        ))
        .await
    }

    pub async fn patch_status(
        &self,
        collection: &Collection,
        name: &str,
        patch: &Value,
    ) -> Result<Value, Error> {
        let patch = Patch::Strategic(patch);
        self.send(collection.requests().patch_subresource(
            "status",
            name,
            &PatchParams::default(),
            &patch,
        ))
        .await
    }

    pub async fn delete(
        &self,
        collection: &Collection,
        name: &str,
        params: &DeleteParams,
    ) -> Result<Value, Error> {
        self.send(collection.requests().delete(name, params)).await
    }
}

/// Repeats `attempt` until it succeeds. Returns `None` if the object is gone.
pub async fn retry<T, F: Future<Output = Result<T, Error>>>(
    name: &str,
    attempt: impl Fn() -> F,
) -> Option<T> {
    let mut errors = LogOnChange::default();
    loop {
        match attempt().await {
            Ok(value) => return Some(value),
            Err(error) if error.code() == Some(404) => return None,
            Err(error) if error.code() == Some(409) || !errors.allows(&error) => {}
            Err(error) => tracing::warn!(name, %error, "a stand-in kubelet's call failed"),
        }
        tokio::time::sleep(RETRY).await;
    }
}
