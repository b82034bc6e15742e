//! The NodePools and Deployments of the fault run, which keep changing, and the malformed input
//! that it sends.

use fastrand::Rng;
use joiner_testbed::Cluster;
use joiner_testbed::objects::{
    apart, daemon_set, deployment, list_of, node_class, pod_budget, pool,
};
use serde_json::{Value, json};

pub const NODE_BUDGET: usize = 2;
/// The name of a Deployment whose PodDisruptionBudget lets one pod be unavailable.
pub const GUARDED: &str = "guarded";
pub const GUARDED_REPLICAS: usize = 4;
/// The name of a NodePool that is never disrupted, and of a Deployment with one pod on each of its
/// nodes. It only grows, so any instance beyond the number of its pods is a duplicate launch.
pub const GROWING: &str = "growing";
const APPS: usize = 3;

/// The state of the objects that the fault run applies.
pub struct ChangingWorkload {
    random: Rng,
    /// The replicas of the Deployment [`GROWING`].
    pub growing_replicas: usize,
    /// A label of the default pool's template. Each new value drifts all of its nodes.
    revision: usize,
}

impl ChangingWorkload {
    pub fn start(cluster: &Cluster, seed: u64) -> Self {
        let mut workload = Self {
            random: Rng::with_seed(seed),
            growing_replicas: 0,
            revision: 0,
        };
        let guarded = deployment(GUARDED, GUARDED_REPLICAS, "600m", "256Mi");
        let standing = [
            node_class(),
            daemon_set("logs"),
            guarded,
            pod_budget(GUARDED, 1),
            exclusive(GROWING),
        ];
        cluster.apply(&list_of(
            standing.into_iter().chain([workload.pool(NODE_BUDGET)]),
        ));
        workload.change(cluster);
        workload
    }

    fn pool(&self, budget: usize) -> Value {
        let mut pool = pool(2);
        pool["spec"]["template"]["metadata"] =
            json!({"labels": {"edition": self.revision.to_string()}});
        pool["spec"]["disruption"] =
            json!({"consolidateAfter": "0s", "budgets": [{"nodes": budget.to_string()}]});
        pool
    }

    /// Resizes or rolls out a Deployment, and adds a replica to [`GROWING`].
    pub fn change(&mut self, cluster: &Cluster) {
        let app = format!("app-{}", self.random.usize(..APPS));
        let app = deployment(
            &app,
            self.random.usize(1..7),
            &format!("{}m", self.random.u32(2..8) * 100),
            "256Mi",
        );
        self.growing_replicas += 1;
        let mut growing = apart(deployment(GROWING, self.growing_replicas, "1", "256Mi"));
        confine(&mut growing["spec"]["template"]["spec"], GROWING);
        cluster.apply(&list_of([app, growing]));
    }

    pub fn drift(&mut self, cluster: &Cluster) {
        self.revision += 1;
        cluster.apply(&self.pool(NODE_BUDGET).to_string());
    }

    /// Sets the disruption budget to zero, so that no new disruption starts.
    pub fn stop_disruption(&self, cluster: &Cluster) {
        cluster.apply(&self.pool(0).to_string());
    }

    pub fn is_running(&self, cluster: &Cluster) -> bool {
        cluster
            .list("/apis/apps/v1/namespaces/default/deployments")
            .iter()
            .all(|app| {
                let status = &app["status"];
                status["observedGeneration"] == app["metadata"]["generation"]
                    && ["readyReplicas", "updatedReplicas"]
                        .iter()
                        .all(|count| status[count] == app["spec"]["replicas"])
            })
    }
}

/// Builds a tainted NodePool, which only pods that are confined to it can use.
fn exclusive(name: &str) -> Value {
    let mut pool = pool(2);
    pool["metadata"]["name"] = name.into();
    pool["spec"]["template"]["spec"]["taints"] = json!([{"key": name, "effect": "NoSchedule"}]);
    pool
}

fn confine(pod: &mut Value, pool: &str) {
    pod["nodeSelector"] = json!({joiner_model::keys::NODE_POOL: pool});
    pod["tolerations"] = json!([{"key": pool, "operator": "Exists"}]);
}

/// Builds objects with extreme or senseless values, all of which the API server accepts.
pub fn absurd_objects() -> String {
    let most = i64::MAX;
    let mut objects =
        vec![json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "absurd"}})];
    let mut add = |mut object: Value, name: &str, patch: Value| {
        object["metadata"]["name"] = name.into();
        json_patch::merge(&mut object, &patch);
        objects.push(object);
    };
    let of_template = |spec: Value| json!({"spec": {"template": {"spec": spec}}});
    let beyond = json!([{
        "key": "karpenter.k8s.aws/instance-cpu",
        "operator": "Gt",
        "values": [most.to_string()],
    }]);
    add(
        exclusive("absurd"),
        "absurd",
        of_template(json!({"requirements": beyond, "expireAfter": "2562047h"})),
    );
    add(
        exclusive("absurd"),
        "classless",
        of_template(json!({"nodeClassRef": {"name": "none"}, "expireAfter": "0s"})),
    );
    let never = json!([
        {"nodes": "100%", "schedule": "0 0 30 2 *", "duration": "2562047h"},
        {"nodes": most.to_string()},
    ]);
    let limits = json!({"cpu": "9E", "memory": "-1", "nodes": "0"});
    add(
        exclusive("absurd"),
        "unbounded",
        json!({"spec": {"limits": limits, "disruption": {"budgets": never}}}),
    );
    let kubelet = json!({"maxPods": i32::MAX, "kubeReserved": {"memory": "7Ei"}});
    add(
        node_class(),
        "absurd",
        json!({"spec": {"userData": "{{ \u{202e} [[ --//", "kubelet": kubelet}}),
    );

    let spread = json!([{
        "maxSkew": i32::MAX,
        "minDomains": i32::MAX,
        "topologyKey": "nowhere",
        "whenUnsatisfiable": "DoNotSchedule",
    }]);
    let workloads = [
        (
            "vast",
            deployment("vast", 3, "9E", "7Ei"),
            json!({"terminationGracePeriodSeconds": most}),
        ),
        (
            "scattered",
            deployment("scattered", 3, "1n", "1m"),
            json!({"topologySpreadConstraints": spread}),
        ),
        (
            "homeless",
            deployment("homeless", 2, "0", "0"),
            json!({
                "nodeSelector": {"karpenter.sh/nodepool": "unbounded"},
                "tolerations": [{"operator": "Exists"}],
            }),
        ),
        (
            "greedy",
            daemon_set("greedy"),
            json!({"nodeSelector": {"karpenter.sh/nodepool": "absurd"}}),
        ),
    ];
    for (name, workload, spec) in workloads {
        add(
            workload,
            name,
            json!({"metadata": {"namespace": "absurd"}, "spec": {"template": {"spec": spec}}}),
        );
    }
    add(
        pod_budget("vast", 0),
        "all",
        json!({
            "metadata": {"namespace": "absurd"},
            "spec": {"selector": {"matchLabels": null}},
        }),
    );

    let claim = json!({
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodeClaim",
        "spec": exclusive("absurd")["spec"]["template"]["spec"],
    });
    add(
        claim,
        "poolless",
        json!({"spec": {"resources": {"requests": {"cpu": "9E"}}}}),
    );
    let node = json!({
        "apiVersion": "v1",
        "kind": "Node",
        "spec": {"providerID": "aws:////", "unschedulable": true},
    });
    add(
        node,
        "phantom",
        json!({"metadata": {"labels": {"karpenter.sh/nodepool": "absurd"}}}),
    );
    let settings = json!({
        "data": {"limits": "cpu=", "breaker-share": "1e999%", "priority-cutoff": "\u{1F4A5}"},
    });
    add(
        json!({"apiVersion": "v1", "kind": "ConfigMap"}),
        joiner_model::CONFIG_MAP,
        settings,
    );
    list_of(objects)
}

/// Builds bodies of queue messages that mean nothing.
pub fn garbage(random: &mut Rng) -> Vec<String> {
    let warning = |detail: Value, time: &str| {
        let kind = "EC2 Spot Instance Interruption Warning";
        json!({
            "version": "0",
            "source": "aws.ec2",
            "detail-type": kind,
            "time": time,
            "detail": detail,
        })
        .to_string()
    };
    vec![
        std::iter::repeat_with(|| random.alphanumeric())
            .take(20_000)
            .collect(),
        "null".into(),
        "{\"source\": \"aws.ec2\", \"detail\": ".into(),
        "[".repeat(10_000),
        "\u{feff}{}".into(),
        json!({"Type": "Notification", "Message": "{\"Message\": 1e999}"}).to_string(),
        warning(
            json!({"instance-id": "i-0000000000000dead"}),
            "9999-12-31T23:59:59Z",
        ),
        warning(json!({"instance-id": ""}), "0000-01-01T00:00:00Z"),
        warning(json!({"instance-id": ["*"]}), "soon"),
        warning(Value::Null, ""),
    ]
}
