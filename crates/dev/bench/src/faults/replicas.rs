//! Two controllers, each started again when it ends, as a Deployment would have it.

use joiner_testbed::aws::CLUSTER;
use joiner_testbed::{Cluster, Controller, eventually};
use serde_json::json;

use super::QUEUE;
use super::audit::Audit;

/// The status with which a leader ends when it has lost its Lease.
pub const LEASE_LOST: i32 = 3;

pub struct Replicas {
    pub slots: [Option<Controller>; 2],
    kubeconfigs: [String; 2],
    endpoint: String,
    audit: Audit,
    pub starts: usize,
}

fn account(slot: usize) -> String {
    format!("replica-{slot}")
}

impl Replicas {
    pub fn new(cluster: &Cluster, endpoint: &str, audit: Audit) -> Self {
        let kubeconfigs = [0, 1].map(|slot| {
            let everything = json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]);
            count_writes_apart(cluster, &account(slot));
            cluster.account(&account(slot), everything).display().to_string()
        });
        Self { slots: [None, None], kubeconfigs, endpoint: endpoint.to_owned(), audit, starts: 0 }
    }

    /// Starts those that are not running. The API server must be up.
    pub fn tend(&mut self, cluster: &Cluster) {
        for slot in 0..self.slots.len() {
            if let Some(status) = self.slots[slot].as_mut().and_then(|replica| replica.exit_status()) {
                self.audit.require(status.code() == Some(LEASE_LOST), || format!("a controller ended with {status}"));
                self.kill(slot);
            }
            if self.slots[slot].is_none() {
                let flags = [&format!("--cluster-name={CLUSTER}"), &format!("--interruption-queue={QUEUE}")];
                let variables = [("AWS_ENDPOINT_URL", &*self.endpoint), ("KUBECONFIG", &self.kubeconfigs[slot])];
                self.slots[slot] = Some(cluster.controller(&flags.map(String::as_str), &variables));
                self.starts += 1;
            }
        }
    }

    /// Also looks through its log.
    pub fn kill(&mut self, slot: usize) {
        let log = self.slots[slot].take().map(|replica| replica.log()).unwrap_or_default();
        let confesses =
            |line: &&str| ["panicked", "fault in Joiner", "a plan broke"].iter().any(|words| line.contains(words));
        self.audit.lock().violations.extend(log.lines().filter(confesses).map(str::to_owned));
    }

    /// Whether the replica has started its engine, which only a leader does.
    pub fn has_led(&self, slot: usize) -> bool {
        self.slots[slot].as_ref().is_some_and(|replica| replica.log().contains(r#""message":"started""#))
    }

    /// Waits until one leads.
    pub fn leader(&mut self, cluster: &Cluster) -> usize {
        eventually("a leader", || {
            self.tend(cluster);
            let leads = |slot: &usize| self.slots[*slot].as_ref().is_some_and(Controller::leads) && self.has_led(*slot);
            (0..self.slots.len()).find(leads)
        })
    }

    /// How many writes the API server has had from that slot since it started, those of the Lease aside.
    pub fn writes(cluster: &Cluster, slot: usize) -> f64 {
        crate::dispatched_requests(cluster, &account(slot))
    }
}

fn count_writes_apart(cluster: &Cluster, account: &str) {
    let writes = json!({
        "verbs": ["create", "update", "patch", "delete"], "apiGroups": ["", "apps", "karpenter.sh", "karpenter.k8s.aws"],
        "resources": ["*"], "clusterScope": true, "namespaces": ["*"],
    });
    let subject = json!({"kind": "ServiceAccount", "serviceAccount": {"namespace": "default", "name": account}});
    let spec = json!({
        "priorityLevelConfiguration": {"name": "workload-low"}, "matchingPrecedence": 8000,
        "rules": [{"subjects": [subject], "resourceRules": [writes]}],
    });
    let version = "flowcontrol.apiserver.k8s.io/v1";
    let metadata = json!({"name": account});
    cluster
        .apply(&json!({"apiVersion": version, "kind": "FlowSchema", "metadata": metadata, "spec": spec}).to_string());
}
