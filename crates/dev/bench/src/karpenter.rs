//! Builds objects as Karpenter leaves them, for tests and benchmarks of taking over its cluster.

use joiner_model::{Labels, SignedDuration, Timestamp, keys};
use serde_json::{Value, json};

pub const POOL_HASH: &str = "6821555240594823858";
pub const CLASS_HASH: &str = "12044791347105311402";
pub const POOL_HASH_VERSION: &str = "v3";
pub const CLASS_HASH_VERSION: &str = "v5";

/// An initialized node of the NodePool `default`, from which its NodeClaim and its Node are built.
pub struct Launched {
    pub claim: String,
    pub node: String,
    pub instance: String,
    pub zone: String,
    /// The labels of its instance type.
    pub labels: Labels,
    pub capacity: Value,
    pub allocatable: Value,
}

/// Returns a time that is old enough for every wait of the controller to be over.
pub fn long_ago() -> String {
    format!("{:.0}", Timestamp::now() - SignedDuration::from_hours(24))
}

pub fn condition(kind: &str, reason: &str) -> Value {
    json!({
        "type": kind,
        "status": "True",
        "reason": reason,
        "message": "",
        "lastTransitionTime": long_ago(),
    })
}

pub fn hashed_pool(mut pool: Value) -> Value {
    pool["metadata"]["annotations"] =
        json!({keys::POOL_HASH: POOL_HASH, keys::POOL_HASH_VERSION: POOL_HASH_VERSION});
    pool
}

pub fn hashed_class(mut class: Value) -> Value {
    class["metadata"]["annotations"] =
        json!({keys::CLASS_HASH: CLASS_HASH, keys::CLASS_HASH_VERSION: CLASS_HASH_VERSION});
    class["metadata"]["finalizers"] = json!([keys::CLASS_FINALIZER]);
    class
}

impl Launched {
    fn provider_id(&self) -> String {
        format!("aws:///{}/{}", self.zone, self.instance)
    }

    fn metadata(&self, name: &str, owner: (&str, &str, &Value)) -> Value {
        let own = [
            (keys::NODE_POOL, "default"),
            (keys::NODE_CLASS, "default"),
            (keys::CAPACITY_TYPE, "on-demand"),
            (keys::ZONE, &self.zone),
        ];
        let mut labels = self.labels.clone();
        labels.extend(own.map(|(key, value)| (key.to_owned(), value.to_owned())));
        json!({
            "name": name, "labels": labels, "finalizers": [keys::TERMINATION_FINALIZER],
            "annotations": {
                keys::POOL_HASH: POOL_HASH, keys::POOL_HASH_VERSION: POOL_HASH_VERSION,
                keys::CLASS_HASH: CLASS_HASH, keys::CLASS_HASH_VERSION: CLASS_HASH_VERSION,
                keys::TAGGED: "true", keys::MIN_VALUES_RELAXED: "false",
                "compatibility.karpenter.k8s.aws/cluster-name-tagged": "true",
            },
            "ownerReferences": [{
                "apiVersion": "karpenter.sh/v1", "kind": owner.0, "name": owner.1, "uid": owner.2,
                "blockOwnerDeletion": true,
            }],
        })
    }

    /// Builds the NodeClaim with its status. It lists the 60 `types` that Karpenter let EC2 choose
    /// from.
    pub fn claim(&self, pool: &Value, types: &[String]) -> Value {
        let mut spec = pool["spec"]["template"]["spec"].clone();
        let choice = json!({"key": keys::INSTANCE_TYPE, "operator": "In", "values": types});
        spec["requirements"]
            .as_array_mut()
            .expect("a pool has requirements")
            .push(choice);
        spec["resources"] = json!({"requests": {"cpu": "1", "pods": "2"}});
        let conditions = [
            "Launched",
            "Registered",
            "Initialized",
            "ConsistentStateFound",
            "Consolidatable",
            "Ready",
        ];
        json!({
            "apiVersion": "karpenter.sh/v1",
            "kind": "NodeClaim",
            "spec": spec,
            "metadata": self.metadata(
                &self.claim,
                ("NodePool", "default", &pool["metadata"]["uid"])
            ),
            "status": {
                "nodeName": self.node,
                "providerID": self.provider_id(),
                "lastPodEventTime": long_ago(),
                "capacity": self.capacity,
                "allocatable": self.allocatable,
                "conditions": conditions.map(|kind| condition(kind, kind)),
            },
        })
    }

    pub fn node(&self, claim_uid: &Value) -> Value {
        let mut metadata = self.metadata(&self.node, ("NodeClaim", &self.claim, claim_uid));
        for (key, value) in [
            (keys::HOSTNAME, &*self.node),
            (keys::REGISTERED, "true"),
            (keys::INITIALIZED, "true"),
        ] {
            metadata["labels"][key] = value.into();
        }
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": metadata,
            "spec": {"providerID": self.provider_id()},
            "status": {
                "capacity": self.capacity,
                "allocatable": self.allocatable,
                "conditions": [condition("Ready", "KubeletReady")],
            },
        })
    }
}
