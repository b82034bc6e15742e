//! A cache of this node's pods, kept current by a watch on the API server or by polling the
//! kubelet.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::{Stream, StreamExt};
use joiner_k8s_client::{Change, Client, Collection, Store, in_time};
use serde::Deserialize;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::config::ConfigFile;
use crate::pod::LocalPod;
use crate::status::AgentStatus;
use crate::sync::lock;

const TOPIC: &str = "pod details";
/// A watch that resumes is silent until a pod changes, while one that is still failing reports that
/// sooner than this. So a silence this long means that the watch works.
const RESUMED_AFTER: Duration = Duration::from_secs(120);
const SHORT_ANNOTATION_BYTES: usize = 128;
const KUBELET_POLL: Duration = Duration::from_secs(30);
const KUBELET_PAUSE: Duration = Duration::from_secs(1);

/// This node's pods. Clones share one cache.
#[derive(Clone, Default)]
pub struct PodCache {
    state: Arc<Mutex<CacheState>>,
    refresh_requested: Arc<Notify>,
    keeps_long_annotations: bool,
}

#[derive(Default)]
struct CacheState {
    pods: Store<Arc<LocalPod>>,
    current: bool,
    /// When the kubelet was asked for these pods. A watch has no such time.
    asked: Option<Instant>,
}

impl PodCache {
    /// An annotation may hold a whole manifest, so long ones are kept only if a route can ship
    /// them, or if they are under `prometheus.io/`.
    pub fn new(config: &ConfigFile) -> Self {
        Self {
            keeps_long_annotations: !config.joiner.logs.routes.is_empty(),
            ..Self::default()
        }
    }

    fn cached(&self, mut pod: LocalPod) -> Arc<LocalPod> {
        pod.annotations.retain(|(key, value)| {
            self.keeps_long_annotations
                || value.len() <= SHORT_ANNOTATION_BYTES
                || key.starts_with("prometheus.io/")
        });
        Arc::new(pod)
    }

    /// Finds a pod by name. A StatefulSet reuses names, so `uid` must match too if it is given.
    pub fn find(&self, namespace: &str, name: &str, uid: Option<&str>) -> Option<Arc<LocalPod>> {
        let pod = lock(&self.state)
            .pods
            .get(&(namespace.to_owned(), name.to_owned()))
            .cloned();
        pod.filter(|pod| uid.is_none_or(|uid| uid == pod.uid || uid == pod.node_uid))
    }

    /// Returns every pod, in order of namespace and name.
    pub fn all(&self) -> Vec<Arc<LocalPod>> {
        lock(&self.state).pods.values().cloned().collect()
    }

    /// Finds the running pod that has this address to itself, and so not one on the host's network.
    pub fn by_ip(&self, ip: &str) -> Option<Arc<LocalPod>> {
        let owns = |pod: &&Arc<LocalPod>| pod.ip == ip && !pod.host_network && !pod.is_terminal();
        lock(&self.state).pods.values().find(owns).cloned()
    }

    /// Says whether the cache is up to date, so that a pod that is not in it can be taken not to
    /// exist.
    pub fn is_current(&self) -> bool {
        lock(&self.state).current
    }

    /// Says whether the kubelet's last answer may lack a pod that had started by `time`.
    pub fn predates(&self, time: Instant) -> bool {
        lock(&self.state).asked.is_some_and(|asked| asked < time)
    }

    /// Asks for the kubelet to be polled without the usual wait.
    pub fn request_refresh(&self) {
        self.refresh_requested.notify_one();
    }

    /// Keeps the cache current from the API server, for ever.
    pub async fn watch(self, client: Client, node: String, status: Arc<AgentStatus>) {
        let pods =
            Collection::new("", "v1", "Pod", "pods").with_fields(&format!("spec.nodeName={node}"));
        self.follow(
            joiner_k8s_client::watch(client, pods),
            RESUMED_AFTER,
            &status,
        )
        .await;
    }

    async fn follow(
        &self,
        changes: impl Stream<Item = Change>,
        resumed_after: Duration,
        status: &AgentStatus,
    ) {
        let mut changes = pin!(changes);

        loop {
            let change = timeout(resumed_after, changes.next()).await;
            let mut state = lock(&self.state);
            state.current = false;
            match change {
                Err(_elapsed) => {}
                Ok(None) => return,
                Ok(Some(Change::Failed(error))) => {
                    status.report_problem(
                        TOPIC,
                        format_args!(
                            "cannot watch this node's pods; records lack their details: {error}"
                        ),
                    );
                    continue;
                }
                Ok(Some(change)) => {
                    state
                        .pods
                        .apply(change, |pod| self.cached(LocalPod::read(&pod)));
                }
            }
            if !state.pods.is_listing() {
                state.current = true;
                status.resolve_problem(TOPIC);
            }
        }
    }

    /// Keeps the cache current from the kubelet's `/pods`, for ever. `kubelet` is a client whose
    /// server is the kubelet.
    pub async fn poll(self, kubelet: Client, status: Arc<AgentStatus>) {
        #[derive(Deserialize)]
        struct List {
            items: Option<Vec<LocalPod>>,
        }
        loop {
            let request = http::Request::get("/pods")
                .body(Vec::new())
                .expect("the path is valid");
            let asked = Some(Instant::now());
            match in_time(kubelet.request::<List>(request)).await {
                Ok(List { items }) => {
                    let pods = items
                        .into_iter()
                        .flatten()
                        .map(|pod| (key(&pod), self.cached(pod)))
                        .collect();
                    *lock(&self.state) = CacheState {
                        pods,
                        current: true,
                        asked,
                    };
                    status.resolve_problem(TOPIC);
                }
                Err(error) => {
                    lock(&self.state).current = false;
                    status.report_problem(
                        TOPIC,
                        format_args!(
                            "cannot ask the kubelet for its pods; records lack their details: \
                             {error}"
                        ),
                    );
                }
            }
            sleep(KUBELET_PAUSE).await;
            let _ = timeout(KUBELET_POLL, self.refresh_requested.notified()).await;
        }
    }
}

fn key(pod: &LocalPod) -> (String, String) {
    (pod.namespace.clone(), pod.name.clone())
}

#[cfg(test)]
mod tests {
    use futures::stream;

    use super::*;

    #[tokio::test]
    async fn silence_ends_a_failure_of_the_watch_but_not_of_the_list() {
        let failed = || Change::Failed(joiner_k8s_client::Error::NoAnswer("away".into()));
        for (changes, recovers) in [
            (vec![Change::ListStarted, Change::ListDone, failed()], true),
            (vec![Change::ListStarted, failed()], false),
        ] {
            let pods = PodCache::default();
            let status = AgentStatus::default();
            let changes = stream::iter(changes).chain(stream::pending());
            let mut following = pin!(pods.follow(changes, Duration::from_millis(1), &status));
            assert!(futures::poll!(&mut following).is_pending());
            sleep(Duration::from_millis(5)).await;
            assert!(futures::poll!(&mut following).is_pending());
            assert_eq!(
                (pods.is_current(), status.problems().is_empty()),
                (recovers, recovers)
            );
        }
    }
}
