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
    /// Each set of nodes that was tainted for disruption at one time.
    disrupted_together: BTreeSet<Vec<String>>,
    /// The nodes whose NodeClaims say that their launch was futile.
    futile: BTreeSet<String>,
    /// The nodes that have had a pod other than a DaemonSet's.
    used: BTreeSet<String>,
}

impl Findings {
    /// Checks the disruption budget, and returns the most nodes that counted against it at once.
    /// This waits for the end of the run, since the watches that it draws on are not in step.
    ///
    /// The replacement in a move that is called off is removed whatever the budget. It is exempt
    /// only if no pod was ever seen on it.
    pub fn judge_node_budget(&mut self) -> usize {
        let never_used = &self.futile - &self.used;
        let mut most = 0;
        for together in &self.disrupted_together {
            let (exempt, counted): (Vec<_>, Vec<_>) =
                together.iter().partition(|node| never_used.contains(*node));
            most = most.max(counted.len());
            if counted.len() > NODE_BUDGET {
                self.violations.insert(format!(
                    "{counted:?} were disrupted at once, with a budget of {NODE_BUDGET}"
                ));
            } else if together.len() > NODE_BUDGET {
                println!("{exempt:?} were removed unused, while {counted:?} were disrupted");
            }
        }
        most
    }
}

/// A shared handle to the findings.
#[derive(Clone, Default)]
pub struct Audit(Arc<Mutex<Findings>>);

fn pods() -> Collection {
    Collection::new("", "v1", "Pod", "pods")
}

fn is_daemon(pod: &Value) -> bool {
    pod["metadata"]["ownerReferences"][0]["kind"] == "DaemonSet"
}

fn is_staying(pod: &Value) -> bool {
    !is_deleting(pod) && !is_daemon(pod)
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
        let claims = Collection::new("karpenter.sh", "v1", "NodeClaim", "nodeclaims");
        let follow = |collection, check: fn(&mut Findings, &Store<Value>)| {
            runtime.spawn(self.clone().follow(client.clone(), collection, check));
        };
        follow(nodes, note_disrupted_nodes);
        follow(claims, note_futile_launches);
        follow(pods(), note_used_nodes);
        let guarded = pods().with_labels(&format!("app={GUARDED}"));
        follow(guarded, check_pod_budget);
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

fn note_disrupted_nodes(findings: &mut Findings, nodes: &Store<Value>) {
    let counts = |node: &&Value| {
        is_disrupted(node)
            && node["metadata"]["labels"][keys::INITIALIZED] == "true"
            && !findings.interrupted.contains(name(node))
    };
    let disrupted = nodes.values().filter(counts).map(name).map(str::to_owned);
    let together = disrupted.collect();
    findings.disrupted_together.insert(together);
}

fn note_futile_launches(findings: &mut Findings, claims: &Store<Value>) {
    let is_futile = |claim: &&Value| {
        items(&claim["status"]["conditions"])
            .any(|it| it["type"] == "PodsAccepted" && it["status"] == "False")
    };
    let futile = claims.values().filter(is_futile);
    let nodes = futile.filter_map(|claim| claim["status"]["nodeName"].as_str());
    findings.futile.extend(nodes.map(str::to_owned));
}

fn note_used_nodes(findings: &mut Findings, pods: &Store<Value>) {
    let own = pods.values().filter(|pod| !is_daemon(pod));
    let nodes = own.filter_map(|pod| pod["spec"]["nodeName"].as_str());
    findings.used.extend(nodes.map(str::to_owned));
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
