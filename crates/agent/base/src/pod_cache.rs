//! The details of this node's pods, from the API server or the kubelet.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::{Stream, StreamExt};
use joiner_k8s_client::{Change, Client, Collection, Store, in_time};
use serde::Deserialize;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::pod::LocalPod;
use crate::status::AgentStatus;
use crate::sync::lock;

const TOPIC: &str = "pod details";
/// A watch that resumes says nothing until a pod changes. One that is still failing says so sooner than this.
const RESUMED_AFTER: Duration = Duration::from_secs(120);
const KUBELET_POLL: Duration = Duration::from_secs(30);
const KUBELET_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct PodCache {
    known: Arc<Mutex<Known>>,
    asked: Arc<Notify>,
}

#[derive(Default)]
struct Known {
    pods: Store<Arc<LocalPod>>,
    current: bool,
}

impl PodCache {
    /// A StatefulSet reuses names, so the uid must agree where it is known.
    pub fn find(&self, namespace: &str, name: &str, uid: Option<&str>) -> Option<Arc<LocalPod>> {
        let pod = lock(&self.known).pods.get(&(namespace.to_owned(), name.to_owned())).cloned();
        pod.filter(|pod| uid.is_none_or(|uid| uid == pod.uid || uid == pod.node_uid))
    }

    /// In order of namespace and name.
    pub fn all(&self) -> Vec<Arc<LocalPod>> {
        lock(&self.known).pods.values().cloned().collect()
    }

    /// The pod that has this address to itself.
    pub fn by_ip(&self, ip: &str) -> Option<Arc<LocalPod>> {
        let owns = |pod: &&Arc<LocalPod>| pod.ip == ip && !pod.host_network && !pod.is_terminal();
        lock(&self.known).pods.values().find(owns).cloned()
    }

    /// Whether a pod that is not found can be taken not to exist.
    pub fn is_current(&self) -> bool {
        lock(&self.known).current
    }

    /// Has the kubelet asked sooner.
    pub fn ask(&self) {
        self.asked.notify_one();
    }

    pub async fn watch(self, client: Client, node: String, status: Arc<AgentStatus>) {
        let pods = Collection::new("", "v1", "Pod", "pods").with_fields(&format!("spec.nodeName={node}"));
        self.follow(joiner_k8s_client::watch(client, pods), RESUMED_AFTER, &status).await;
    }

    async fn follow(&self, changes: impl Stream<Item = Change>, resumed_after: Duration, status: &AgentStatus) {
        let mut changes = pin!(changes);

        loop {
            let change = timeout(resumed_after, changes.next()).await;
            let mut known = lock(&self.known);
            known.current = false;
            match change {
                Err(_silence) => {}
                Ok(None) => return,
                Ok(Some(Change::Failed(error))) => {
                    status.report_problem(
                        TOPIC,
                        format_args!("cannot watch this node's pods; records lack their details: {error}"),
                    );
                    continue;
                }
                Ok(Some(change)) => {
                    known.pods.apply(change, |pod| Arc::new(LocalPod::read(&pod)));
                }
            }
            if !known.pods.is_listing() {
                known.current = true;
                status.resolve_problem(TOPIC);
            }
        }
    }

    /// `kubelet` is a client whose server is the kubelet.
    pub async fn poll(self, kubelet: Client, status: Arc<AgentStatus>) {
        #[derive(Deserialize)]
        struct List {
            items: Option<Vec<LocalPod>>,
        }
        loop {
            let request = http::Request::get("/pods").body(Vec::new()).expect("the path is valid");
            match in_time(kubelet.request::<List>(request)).await {
                Ok(List { items }) => {
                    let pods = items.into_iter().flatten().map(|pod| (key(&pod), Arc::new(pod))).collect();
                    *lock(&self.known) = Known { pods, current: true };
                    status.resolve_problem(TOPIC);
                }
                Err(error) => {
                    lock(&self.known).current = false;
                    status.report_problem(
                        TOPIC,
                        format_args!("cannot ask the kubelet for its pods; records lack their details: {error}"),
                    );
                }
            }
            sleep(KUBELET_PAUSE).await;
            let _ = timeout(KUBELET_POLL, self.asked.notified()).await;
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
            assert_eq!((pods.is_current(), status.problems().is_empty()), (recovers, recovers));
        }
    }
}
