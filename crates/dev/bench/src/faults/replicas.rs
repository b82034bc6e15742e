//! Runs two replicas of the controller, and restarts each when it ends, as a Deployment would.

use joiner_testbed::aws::CLUSTER;
use joiner_testbed::{Cluster, Controller, eventually};
use serde_json::json;

use super::QUEUE;
use super::audit::Audit;

/// The exit status of a leader that has lost its Lease.
pub const LEASE_LOST: i32 = 3;

/// The two controllers. Each has a ServiceAccount of its own, so that its writes can be counted.
pub struct ControllerReplicas {
    pub slots: [Option<Controller>; 2],
    kubeconfigs: [String; 2],
    endpoint: String,
    audit: Audit,
    pub starts: usize,
}

fn account(slot: usize) -> String {
    format!("replica-{slot}")
}

impl ControllerReplicas {
    pub fn new(cluster: &Cluster, endpoint: &str, audit: Audit) -> Self {
        let kubeconfigs = [0, 1].map(|slot| {
            let everything = json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]);
            count_writes_apart(cluster, &account(slot));
            cluster
                .account(&account(slot), everything)
                .display()
                .to_string()
        });
        Self {
            slots: [None, None],
            kubeconfigs,
            endpoint: endpoint.to_owned(),
            audit,
            starts: 0,
        }
    }

    /// Starts the replicas that are not running. The API server must be up.
    pub fn restart_ended(&mut self, cluster: &Cluster) {
        for slot in 0..self.slots.len() {
            if let Some(status) = self.slots[slot]
                .as_mut()
                .and_then(|replica| replica.exit_status())
            {
                self.audit.require(status.code() == Some(LEASE_LOST), || {
                    format!("a controller ended with {status}")
                });
                self.kill(slot);
            }
            if self.slots[slot].is_none() {
                let flags = [
                    &format!("--cluster-name={CLUSTER}"),
                    &format!("--interruption-queue={QUEUE}"),
                ];
                let variables = [
                    ("AWS_ENDPOINT_URL", &*self.endpoint),
                    ("KUBECONFIG", &self.kubeconfigs[slot]),
                ];
                self.slots[slot] = Some(cluster.controller(&flags.map(String::as_str), &variables));
                self.starts += 1;
            }
        }
    }

    /// Kills a replica, and records any panic or internal fault in its log as a violation.
    pub fn kill(&mut self, slot: usize) {
        let log = self.slots[slot]
            .take()
            .map(|replica| replica.log())
            .unwrap_or_default();
        let is_internal_fault = |line: &&str| {
            ["panicked", "fault in Joiner", "a plan broke"]
                .iter()
                .any(|words| line.contains(words))
        };
        self.audit
            .lock()
            .violations
            .extend(log.lines().filter(is_internal_fault).map(str::to_owned));
    }

    /// Returns whether the replica has started its engine, which only a leader does.
    pub fn has_led(&self, slot: usize) -> bool {
        self.slots[slot]
            .as_ref()
            .is_some_and(|replica| replica.log().contains(r#""message":"started""#))
    }

    /// Waits until a replica leads, and returns its slot.
    pub fn leader(&mut self, cluster: &Cluster) -> usize {
        eventually("a leader", || {
            self.restart_ended(cluster);
            let leads = |slot: &usize| {
                self.slots[*slot].as_ref().is_some_and(Controller::leads) && self.has_led(*slot)
            };
            (0..self.slots.len()).find(leads)
        })
    }

    /// Returns how many writes the API server has had from a slot since it started, apart from
    /// those to the Lease.
    pub fn writes(cluster: &Cluster, slot: usize) -> f64 {
        crate::dispatched_requests(cluster, &account(slot))
    }
}

fn count_writes_apart(cluster: &Cluster, account: &str) {
    let writes = json!({
        "verbs": ["create", "update", "patch", "delete"],
        "apiGroups": ["", "apps", "karpenter.sh", "karpenter.k8s.aws"],
        "resources": ["*"],
        "clusterScope": true,
        "namespaces": ["*"],
    });
    let subject = json!({
        "kind": "ServiceAccount",
        "serviceAccount": {"namespace": "default", "name": account},
    });
    let spec = json!({
        "priorityLevelConfiguration": {"name": "workload-low"}, "matchingPrecedence": 8000,
        "rules": [{"subjects": [subject], "resourceRules": [writes]}],
    });
    let version = "flowcontrol.apiserver.k8s.io/v1";
    let metadata = json!({"name": account});
    cluster.apply(
        &json!({
            "apiVersion": version,
            "kind": "FlowSchema",
            "metadata": metadata,
            "spec": spec,
        })
        .to_string(),
    );
}
