//! Does to a Node what its kubelet, and the daemons beside it, would do.

use std::time::Duration;

use joiner_k8s_client::{Client, Collection, Error, json};
use joiner_model::cloud::InstanceState;
use joiner_model::{Node, Taint, Timestamp, keys};
use joiner_sim_memory::{BootStage, Machine};
use kube::api::DeleteParams;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::api::{Api, nodes, retry};

const HEARTBEAT: Duration = Duration::from_secs(10);

/// Keeps the Node in step with the machine, until the machine is terminated.
pub async fn run(api: &Api, mut machines: watch::Receiver<Machine>) {
    loop {
        let machine = machines.borrow_and_update().clone();
        let name = &machine.node_name;
        if machine.instance.state == InstanceState::Terminated {
            // In a real cluster, the cloud controller manager deletes the Node.
            retry(name, async || {
                api.delete(&nodes(), name, &DeleteParams::default()).await
            })
            .await;
            return;
        }
        if machine.stage == BootStage::Off {
            let condition = json!({
                "type": "Ready", "status": "False",
                "reason": "KubeletNotReady", "message": "node is shutting down",
            });
            let patch = json!({"status": {"conditions": [condition]}});
            retry(name, async || {
                api.patch_status(&nodes(), name, &patch).await
            })
            .await;
        }
        let node = machine.node();
        if let Some(node) = &node {
            retry(name, || report(api, &machine, node)).await;
        }
        while timeout(HEARTBEAT, machines.changed()).await.is_err() {
            if node.is_some() {
                let patch = json!({"spec": {"renewTime": micro_time_now()}});
                retry(name, async || api.patch(&leases(), name, &patch).await).await;
            }
        }
    }
}

/// Finds a NodePool's node that a real kubelet runs. The simulated cloud would not know that node's
/// instance.
pub async fn find_real_node(client: &Client) -> Result<Option<String>, Error> {
    let mut found = None;
    let note = |node: Value| {
        if !json::text(&node["status"]["nodeInfo"]["containerRuntimeVersion"]).is_empty() {
            found = node["metadata"]["name"].as_str().map(str::to_owned);
        }
    };
    joiner_k8s_client::list(client, &nodes().with_labels(keys::NODE_POOL), note)
        .await
        .map(|()| found)
}

/// Registers the Node and its Lease, and writes the Node's status.
async fn report(api: &Api, machine: &Machine, node: &Node) -> Result<(), Error> {
    let name = &node.name;
    let mut status = joiner_k8s_manifests::write::node_status(node);
    status["nodeInfo"] = json!({"kubeletVersion": "simulated"});
    status["conditions"][0]["lastHeartbeatTime"] = json!(Timestamp::now());
    let registration = json!({
        "metadata": {"name": name, "labels": node.labels},
        "spec": {"providerID": node.provider_id, "taints": node.taints},
        "status": status,
    });
    let stored = api.ensure(&nodes(), &registration).await?;
    let owner =
        json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": stored["metadata"]["uid"]});
    let metadata = json!({"name": name, "ownerReferences": [owner]});
    let lease =
        json!({"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": micro_time_now()});
    api.ensure(&leases(), &json!({"metadata": metadata, "spec": lease}))
        .await?;
    if machine.stage == BootStage::Settled {
        let limits = machine.kubelet.volume_limits.iter();
        let driver = |(driver, count)| {
            json!({
                "name": driver,
                "nodeID": machine.instance.id,
                "allocatable": {"count": count},
            })
        };
        let drivers: Vec<Value> = limits.map(driver).collect();
        let csi_nodes = Collection::new("storage.k8s.io", "v1", "CSINode", "csinodes");
        api.ensure(
            &csi_nodes,
            &json!({"metadata": metadata, "spec": {"drivers": drivers}}),
        )
        .await?;
    }
    let stored = api
        .patch_status(&nodes(), name, &json!({"status": status}))
        .await?;
    if machine.stage == BootStage::Settled {
        remove_taints(api, name, &stored, &machine.kubelet.startup_taints).await?;
    }
    Ok(())
}

/// Removes the startup taints, as the daemons that own them would.
async fn remove_taints(
    api: &Api,
    name: &str,
    stored: &Value,
    removed: &[Taint],
) -> Result<(), Error> {
    let taints = json::items(&stored["spec"]["taints"]).as_slice();
    let stays =
        |taint: &&Value| !Taint::deserialize(*taint).is_ok_and(|taint| removed.contains(&taint));
    let kept: Vec<&Value> = taints.iter().filter(stays).collect();
    if kept.len() < taints.len() {
        let version = &stored["metadata"]["resourceVersion"];
        api.patch(
            &nodes(),
            name,
            &json!({"metadata": {"resourceVersion": version}, "spec": {"taints": kept}}),
        )
        .await?;
    }
    Ok(())
}

fn leases() -> Collection {
    Collection::new("coordination.k8s.io", "v1", "Lease", "leases").in_namespace("kube-node-lease")
}

fn micro_time_now() -> String {
    format!("{:.6}", Timestamp::now())
}
