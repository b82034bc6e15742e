//! Generates inputs in which the tenants, pools or nodes grow together with the pods.

use joiner_testbed::objects::{HOSTNAME, apart, daemon_set, deployment, node_class, pool, spread};
use serde_json::{Value, json};

const WORKLOADS_FOR_EACH_POOL: usize = 10;
const TENANT: &str = "example.com/tenant";

/// A kind of input whose size is a number of workloads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Shape {
    /// Each tenant avoids the nodes of all others, by NotIn
    NotIn,
    /// The same by DoesNotExist, with a label key for each tenant
    DoesNotExist,
    /// The same by a namespace selector, with a namespace for each tenant
    OtherNamespaces,
    /// Workloads with the same labels, each spread out in a namespace of its own
    Namespaces,
    /// Each tenant selects its own value of a label that the pool leaves open
    OpenLabel,
    /// Pools of different weights, whose limits hold only a part of the pods
    WeightedLimits,
    /// The same with pools of one weight
    EqualLimits,
    /// The same with a tainted pool for each team
    TeamLimits,
    /// A simulated day that starts with four pending pods for each node, and 2.5 nodes a workload
    Simulate,
}

impl Shape {
    pub fn arguments(self) -> [&'static str; 3] {
        let command = if self == Self::Simulate {
            "simulate"
        } else {
            "plan"
        };
        [command, "-o", "json"]
    }

    pub fn objects(self, workloads: usize) -> Vec<Value> {
        let mut class = node_class();
        if self == Self::Simulate {
            class["spec"]["kubelet"] = json!({"maxPods": 5});
        }
        let pools = match self {
            Self::WeightedLimits | Self::EqualLimits | Self::TeamLimits => {
                workloads.div_ceil(WORKLOADS_FOR_EACH_POOL)
            }
            _ => 1,
        };
        [class, daemon_set("agent")]
            .into_iter()
            .chain((0..pools).map(|number| self.pool(number)))
            .chain((0..workloads).map(|number| self.workload(number)))
            .collect()
    }

    fn pool(self, number: usize) -> Value {
        let mut pool = pool(64);
        pool["metadata"]["name"] = format!("pool-{number}").into();
        let spec = &mut pool["spec"];
        match self {
            Self::OpenLabel => {
                let requirements = spec["template"]["spec"]["requirements"].as_array_mut();
                let open = json!({"key": TENANT, "operator": "Exists"});
                requirements.expect("a list").push(open);
            }
            Self::WeightedLimits => spec["weight"] = (1 + number % 100).into(),
            Self::TeamLimits => {
                let team = format!("team-{number}");
                spec["template"]["metadata"] = json!({"labels": {TENANT: team}});
                spec["template"]["spec"]["taints"] =
                    json!([{"key": TENANT, "value": team, "effect": "NoSchedule"}]);
            }
            Self::Simulate => spec["disruption"] = json!({"consolidateAfter": "1m"}),
            _ => {}
        }
        if matches!(
            self,
            Self::WeightedLimits | Self::EqualLimits | Self::TeamLimits
        ) {
            spec["limits"] = json!({"cpu": 32});
        }
        pool
    }

    fn workload(self, number: usize) -> Value {
        let name = format!("tenant-{number}");
        let app = if self == Self::Namespaces {
            "web"
        } else {
            &name
        };
        let millicores = [100, 250, 500, 750, 1200][number % 5];
        let mebibytes = [200, 500, 900, 1500, 2200, 3000, 4000][number % 7];
        let mut workload = deployment(
            app,
            10,
            &format!("{millicores}m"),
            &format!("{mebibytes}Mi"),
        );
        if matches!(self, Self::Namespaces | Self::OtherNamespaces) {
            workload["metadata"]["namespace"] = name.clone().into();
        }
        let template = &mut workload["spec"]["template"];
        template["metadata"]["labels"][TENANT] = "true".into();
        let tenants = json!({"key": TENANT, "operator": "Exists"});
        let but_own = |key: &str| json!({"key": key, "operator": "NotIn", "values": [name]});
        let mut avoid = |labels: Value, namespaces: Value| {
            let term = json!({
                "topologyKey": HOSTNAME,
                "labelSelector": {"matchExpressions": labels},
                "namespaceSelector": {"matchExpressions": namespaces},
            });
            template["spec"]["affinity"] = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
        };
        match self {
            Self::NotIn => avoid(json!([tenants, but_own("app")]), json!([])),
            Self::DoesNotExist => {
                let strangers = json!({"key": name, "operator": "DoesNotExist"});
                avoid(json!([tenants, strangers]), json!([]));
                template["metadata"]["labels"][&name] = "true".into();
            }
            Self::OtherNamespaces => {
                avoid(
                    json!([tenants]),
                    json!([but_own("kubernetes.io/metadata.name")]),
                );
            }
            Self::Namespaces => return apart(spread(workload)),
            Self::OpenLabel => template["spec"]["nodeSelector"] = json!({TENANT: name}),
            Self::TeamLimits => {
                let team = format!("team-{}", number / WORKLOADS_FOR_EACH_POOL);
                template["spec"]["nodeSelector"] = json!({TENANT: team});
                template["spec"]["tolerations"] = json!([{"key": TENANT, "value": team}]);
            }
            Self::WeightedLimits | Self::EqualLimits | Self::Simulate => {}
        }
        workload
    }
}
