//! Writes claims, volumes, StorageClasses and what CSI drivers publish.

use joiner_model::keys;
use serde_json::{Value, json};

use super::{STORAGE_API, TIME, node_selector, non_empty, without_nulls};
use crate::case::{Case, Claim, EBS_ZONE, NAMESPACES, Node, StorageClass, Volume, VolumeSource};

impl Case {
    pub(super) fn storage_objects(&self) -> Vec<Value> {
        (self.classes.iter().flat_map(class))
            .chain(self.volumes.iter().map(|volume| self.volume(volume)))
            .chain(self.claims.iter().map(claim))
            .map(without_nulls)
            .collect()
    }

    fn volume(&self, volume: &Volume) -> Value {
        let claim = self
            .claims
            .iter()
            .find(|claim| claim.volume.as_ref() == Some(&volume.name));
        let (field, source) = match volume.source {
            VolumeSource::Ebs => (
                "csi",
                json!({"driver": keys::EBS_DRIVER, "volumeHandle": volume.name}),
            ),
            VolumeSource::Local => ("local", json!({"path": "/mnt/disk"})),
            VolumeSource::Nfs => ("nfs", json!({"server": "127.0.0.1", "path": "/"})),
        };
        let affinity = (!volume.node_terms.is_empty())
            .then(|| json!({"required": node_selector(&volume.node_terms)}));
        json!({
            "apiVersion": "v1", "kind": "PersistentVolume",
            "metadata": {"name": volume.name, "labels": volume.labels},
            "spec": {
                field: source,
                "storageClassName": volume.class,
                "accessModes": [claim.map_or("ReadWriteOnce", |claim| &claim.access_mode)],
                "capacity": {"storage": format!("{}Gi", volume.gibibytes)},
                "claimRef": claim.map(|claim| json!({"namespace": claim.namespace, "name": claim.name})),
                "nodeAffinity": affinity,
            },
            "status": claim.is_none().then(|| json!({"phase": "Available"})),
        })
    }
}

fn claim(claim: &Claim) -> Value {
    let is_confirmed = claim.volume.is_some() && !claim.unconfirmed;
    json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim",
        "metadata": {
            "name": claim.name, "namespace": claim.namespace,
            "annotations": {"pv.kubernetes.io/bind-completed": is_confirmed.then_some("yes")},
            "finalizers": ["kubernetes.io/pvc-protection"],
            "deletionTimestamp": claim.deleting.then_some(TIME),
        },
        "spec": {
            "accessModes": [claim.access_mode],
            "resources": {"requests": {"storage": format!("{}Gi", claim.gibibytes)}},
            "storageClassName": claim.class,
            "volumeName": claim.volume,
        },
    })
}

fn class(class: &StorageClass) -> Vec<Value> {
    let topologies = non_empty(class.zones.clone())
        .map(|zones| json!([{"matchLabelExpressions": [{"key": EBS_ZONE, "values": zones}]}]));
    let object = json!({
        "apiVersion": STORAGE_API, "kind": "StorageClass", "metadata": {"name": class.name},
        "provisioner": class.provisioner,
        "volumeBindingMode": if class.binds_immediately { "Immediate" } else { "WaitForFirstConsumer" },
        "allowedTopologies": topologies,
    });
    let capacities = class.capacities.iter().map(|(zone, gibibytes)| {
        json!({
            "apiVersion": STORAGE_API, "kind": "CSIStorageCapacity",
            "metadata": {"name": format!("{}-{zone}", class.name), "namespace": NAMESPACES[0]},
            "storageClassName": class.name,
            "nodeTopology": {"matchLabels": {keys::ZONE: zone}},
            "capacity": format!("{gibibytes}Gi"),
        })
    });
    capacities.chain([object]).collect()
}

pub(super) fn csi_node(node: &Node) -> Value {
    let driver = json!({"name": keys::EBS_DRIVER, "nodeID": node.name, "allocatable": {"count": node.ebs_limit}});
    json!({"apiVersion": STORAGE_API, "kind": "CSINode", "metadata": {"name": node.name}, "spec": {"drivers": [driver]}})
}
