//! Watches the cluster and AWS from outside the controller, and records every violation of a safety
//! rule.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures::StreamExt;
use joiner_k8s_client::json::{is_deleting, items, name};
use joiner_k8s_client::{Client, Collection, Store};
use joiner_model::keys;
use joiner_testbed::aws::StrictAws;
use serde_json::Value;
use tokio::runtime::Runtime;

use super::workload::{GUARDED, GUARDED_REPLICAS, NODE_BUDGET};

/// What the audit has seen so far.
#[derive(Debug, Default)]
pub struct Findings {
    pub violations: BTreeSet<String>,
    /// The nodes that got a spot interruption warning, which disruption budgets do not apply to.
    pub interrupted: BTreeSet<String>,
    /// The number of terminations at which the node's pods could be listed.
    pub checked_terminations: usize,
    pub most_disrupted: usize,
}

/// A shared handle to the findings.
#[derive(Clone, Default)]
pub struct Audit(Arc<Mutex<Findings>>);

fn pods() -> Collection {
    Collection::new("", "v1", "Pod", "pods")
}

fn is_staying(pod: &Value) -> bool {
    !is_deleting(pod) && pod["metadata"]["ownerReferences"][0]["kind"] != "DaemonSet"
}

pub fn is_disrupted(node: &Value) -> bool {
    items(&node["spec"]["taints"]).any(|taint| taint["key"] == keys::DISRUPTED_TAINT)
}

impl Audit {
    pub fn lock(&self) -> MutexGuard<'_, Findings> {
        self.0.lock().expect("no check panics")
    }

    pub fn require(&self, holds: bool, otherwise: impl FnOnce() -> String) {
        if !holds {
            self.lock().violations.insert(otherwise());
        }
    }

    /// Starts the checks. The pods under the PodDisruptionBudget must already be running.
    pub fn start(&self, client: Client, aws: &StrictAws, runtime: &Runtime) {
        let nodes = Collection::new("", "v1", "Node", "nodes");
        runtime.spawn(
            self.clone()
                .follow(client.clone(), nodes, check_node_budget),
        );
        let guarded = pods().with_labels(&format!("app={GUARDED}"));
        runtime.spawn(
            self.clone()
                .follow(client.clone(), guarded, check_pod_budget),
        );
        let audit = self.clone();
        let runtime = runtime.handle().clone();
        aws.intercept(move |request| {
            if request.name() == "TerminateInstances" {
                for id in request.params.values("InstanceId") {
                    runtime.block_on(audit.check_drained(&client, id));
                }
            }
            None
        });
    }

    /// Watches a collection and runs `check` after every single change, so that no brief violation
    /// is missed.
    async fn follow(
        self,
        client: Client,
        collection: Collection,
        check: fn(&mut Findings, &Store<Value>),
    ) {
        let mut changes = pin!(joiner_k8s_client::watch(client, collection));
        let mut objects = Store::default();
        while let Some(change) = changes.next().await {
            objects.apply(change, |object| object);
            if objects.has_synced() && !objects.is_listing() {
                check(&mut self.lock(), &objects);
            }
        }
    }

    /// Checks that an instance's node has no pods left. A stand-in kubelet names its Node after the
    /// instance. Nothing is checked while the API server is down.
    async fn check_drained(&self, client: &Client, instance: &str) {
        let on_node = pods().with_fields(&format!("spec.nodeName={instance}"));
        let mut left = Vec::new();
        let listing = joiner_k8s_client::list(client, &on_node, |pod| {
            if is_staying(&pod) {
                left.push(name(&pod).to_owned());
            }
        });
        if let Ok(Ok(())) = tokio::time::timeout(Duration::from_secs(5), listing).await {
            self.lock().checked_terminations += 1;
            self.require(left.is_empty(), || {
                format!("{instance} was terminated with {left:?} on it")
            });
        }
    }
}

fn check_node_budget(findings: &mut Findings, nodes: &Store<Value>) {
    let counts = |node: &&Value| {
        is_disrupted(node)
            && node["metadata"]["labels"][keys::INITIALIZED] == "true"
            && !findings.interrupted.contains(name(node))
    };
    let disrupted: Vec<_> = nodes.values().filter(counts).map(name).collect();
    findings.most_disrupted = findings.most_disrupted.max(disrupted.len());
    if disrupted.len() > NODE_BUDGET {
        findings.violations.insert(format!(
            "{disrupted:?} were disrupted at once, with a budget of {NODE_BUDGET}"
        ));
    }
}

fn check_pod_budget(findings: &mut Findings, pods: &Store<Value>) {
    let running = pods
        .values()
        .filter(|pod| is_staying(pod) && pod["status"]["phase"] == "Running")
        .count();
    if running + 1 < GUARDED_REPLICAS {
        findings.violations.insert(format!(
            "{running} of {GUARDED_REPLICAS} pods ran, where one may be unavailable"
        ));
    }
}
