//! Watches the cluster and AWS from outside the controller, and notes every broken promise.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures::StreamExt;
use joiner_k8s_client::{Change, Client, Collection};
use joiner_model::keys;
use joiner_testbed::aws::StrictAws;
use joiner_testbed::objects::name;
use serde_json::Value;
use tokio::runtime::Runtime;

use super::workload::{GUARDED, GUARDED_REPLICAS, NODE_BUDGET};

#[derive(Debug, Default)]
pub struct Findings {
    pub violations: BTreeSet<String>,
    /// Nodes that got a spot warning, which no budget holds back.
    pub interrupted: BTreeSet<String>,
    /// The terminations at which the node's pods were looked at.
    pub checked_terminations: usize,
    pub most_disrupted: usize,
}

#[derive(Clone, Default)]
pub struct Audit(Arc<Mutex<Findings>>);

type Objects = BTreeMap<String, Value>;

fn pods() -> Collection {
    Collection::new("", "v1", "Pod", "pods")
}

fn is_staying(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_null() && pod["metadata"]["ownerReferences"][0]["kind"] != "DaemonSet"
}

pub fn is_disrupted(node: &Value) -> bool {
    node["spec"]["taints"].as_array().into_iter().flatten().any(|taint| taint["key"] == keys::DISRUPTED_TAINT)
}

impl Audit {
    pub fn lock(&self) -> MutexGuard<'_, Findings> {
        self.0.lock().expect("no check panics")
    }

    pub fn require(&self, holds: bool, otherwise: impl FnOnce() -> String) {
        self.lock().violations.extend((!holds).then(otherwise));
    }

    /// The guarded pods must be running.
    pub fn start(&self, client: Client, aws: &StrictAws, runtime: &Runtime) {
        let nodes = Collection::new("", "v1", "Node", "nodes");
        runtime.spawn(self.clone().follow(client.clone(), nodes, check_node_budget));
        let guarded = pods().with_labels(&format!("app={GUARDED}"));
        runtime.spawn(self.clone().follow(client.clone(), guarded, check_pod_budget));
        let audit = self.clone();
        let runtime = runtime.handle().clone();
        aws.intercept(move |request| {
            for id in request.params.values("InstanceId").into_iter().filter(|_| request.name() == "TerminateInstances")
            {
                runtime.block_on(audit.check_drained(&client, id));
            }
            None
        });
    }

    /// Checks after every single change, so that no moment escapes.
    async fn follow(self, client: Client, collection: Collection, check: fn(&mut Findings, &Objects)) {
        let mut changes = pin!(joiner_k8s_client::watch(client, collection));
        let mut objects = Objects::new();
        let mut whole = false;
        while let Some(change) = changes.next().await {
            match change {
                Change::Applied(object) => drop(objects.insert(name(&object).to_owned(), object)),
                Change::Deleted(object) => drop(objects.remove(name(&object))),
                Change::ListStarted => (objects, whole) = (Objects::new(), false),
                Change::ListDone => whole = true,
                Change::Failed(_) => {}
            }
            if whole {
                check(&mut self.lock(), &objects);
            }
        }
    }

    /// A stand-in kubelet's Node is named after its instance. While the API server is away, nothing can be told.
    async fn check_drained(&self, client: &Client, instance: &str) {
        let on_node = pods().with_fields(&format!("spec.nodeName={instance}"));
        let mut left = Vec::new();
        let listing = joiner_k8s_client::list(client, &on_node, |pod| {
            left.extend(is_staying(&pod).then(|| name(&pod).to_owned()))
        });
        if let Ok(Ok(())) = tokio::time::timeout(Duration::from_secs(5), listing).await {
            self.lock().checked_terminations += 1;
            self.require(left.is_empty(), || format!("{instance} was terminated with {left:?} on it"));
        }
    }
}

fn check_node_budget(findings: &mut Findings, nodes: &Objects) {
    let counts = |node: &&Value| {
        is_disrupted(node)
            && node["metadata"]["labels"][keys::INITIALIZED] == "true"
            && !findings.interrupted.contains(name(node))
    };
    let disrupted: Vec<_> = nodes.values().filter(counts).map(name).collect();
    findings.most_disrupted = findings.most_disrupted.max(disrupted.len());
    if disrupted.len() > NODE_BUDGET {
        findings.violations.insert(format!("{disrupted:?} were disrupted at once, with a budget of {NODE_BUDGET}"));
    }
}

fn check_pod_budget(findings: &mut Findings, pods: &Objects) {
    let running = pods.values().filter(|pod| is_staying(pod) && pod["status"]["phase"] == "Running").count();
    if running + 1 < GUARDED_REPLICAS {
        findings.violations.insert(format!("{running} of {GUARDED_REPLICAS} pods ran, where one may be unavailable"));
    }
}
