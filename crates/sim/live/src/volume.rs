//! Does what a CSI provisioner would do for a claim whose pod has been given a node, but makes no
//! disk.

use joiner_k8s_client::{Collection, json};
use joiner_model::keys;
use serde_json::{Value, json};

use crate::api::{Api, retry};

pub fn claims() -> Collection {
    Collection::new("", "v1", "PersistentVolumeClaim", "persistentvolumeclaims")
}

/// Returns the node that kube-scheduler has chosen, if the claim still waits for its volume.
pub fn selected_node(claim: &Value) -> Option<&str> {
    if !claim["spec"]["volumeName"].is_null() || !provisioner(claim).is_string() {
        return None;
    }
    claim["metadata"]["annotations"]["volume.kubernetes.io/selected-node"].as_str()
}

fn provisioner(claim: &Value) -> &Value {
    &claim["metadata"]["annotations"]["volume.kubernetes.io/storage-provisioner"]
}

/// Creates the claim's PersistentVolume. kube-controller-manager then binds the two.
pub async fn provision(api: &Api, claim: &Value, zone: &str) {
    let metadata = &claim["metadata"];
    let spec = &claim["spec"];
    let name = format!("pvc-{}", json::uid(claim));
    let in_zone =
        json!({"matchExpressions": [{"key": keys::ZONE, "operator": "In", "values": [zone]}]});
    let volume = json!({
        "metadata": {"name": name},
        "spec": {
            "claimRef": {
                "namespace": metadata["namespace"],
                "name": metadata["name"],
                "uid": metadata["uid"],
            },
            "csi": {"driver": provisioner(claim), "volumeHandle": name},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [in_zone]}},
            "capacity": spec["resources"]["requests"],
            "accessModes": spec["accessModes"],
            "storageClassName": spec["storageClassName"],
            "volumeMode": spec["volumeMode"],
        },
    });
    let volumes = Collection::new("", "v1", "PersistentVolume", "persistentvolumes");
    retry(&name, || api.ensure(&volumes, &volume)).await;
}
