//! What a kubelet, and the daemons beside it, do to their Node.

use std::time::Duration;

use joiner_k8s_client::{Client, Collection, Error, json};
use joiner_model::cloud::InstanceState;
use joiner_model::{Node, Taint, Timestamp, keys};
use joiner_sim_memory::{Machine, Stage};
use kube::api::DeleteParams;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::api::{Api, nodes, persist};

const HEARTBEAT: Duration = Duration::from_secs(10);

/// Keeps the Node in step with the machine, until that is terminated.
pub async fn run(api: &Api, mut machines: watch::Receiver<Machine>) {
    loop {
        let machine = machines.borrow_and_update().clone();
        let name = &machine.node_name;
        if machine.instance.state == InstanceState::Terminated {
            // This is the cloud controller's part.
            persist(name, async || api.delete(&nodes(), name, &DeleteParams::default()).await).await;
            return;
        }
        if machine.stage == Stage::Off {
            let condition = json!({
                "type": "Ready", "status": "False",
                "reason": "KubeletNotReady", "message": "node is shutting down",
            });
            let patch = json!({"status": {"conditions": [condition]}});
            persist(name, async || api.patch_status(&nodes(), name, &patch).await).await;
        }
        let node = machine.node();
        if let Some(node) = &node {
            persist(name, || report(api, &machine, node)).await;
        }
        while timeout(HEARTBEAT, machines.changed()).await.is_err() {
            if node.is_some() {
                let patch = json!({"spec": {"renewTime": micro_time()}});
                persist(name, async || api.patch(&leases(), name, &patch).await).await;
            }
        }
    }
}

/// The name of a pool's node that a real kubelet runs, if there is one. A simulated cloud would not know its instance.
pub async fn find_real_node(client: &Client) -> Result<Option<String>, Error> {
    let mut found = None;
    let note = |node: Value| {
        if !json::text(&node["status"]["nodeInfo"]["containerRuntimeVersion"]).is_empty() {
            found = node["metadata"]["name"].as_str().map(str::to_owned);
        }
    };
    joiner_k8s_client::list(client, &nodes().with_labels(keys::NODE_POOL), note).await.map(|()| found)
}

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
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": stored["metadata"]["uid"]});
    let metadata = json!({"name": name, "ownerReferences": [owner]});
    let lease = json!({"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": micro_time()});
    api.ensure(&leases(), &json!({"metadata": metadata, "spec": lease})).await?;
    if machine.stage == Stage::Settled {
        let limits = machine.kubelet.volume_limits.iter();
        let driver =
            |(driver, count)| json!({"name": driver, "nodeID": machine.instance.id, "allocatable": {"count": count}});
        let drivers: Vec<Value> = limits.map(driver).collect();
        let csi_nodes = Collection::new("storage.k8s.io", "v1", "CSINode", "csinodes");
        api.ensure(&csi_nodes, &json!({"metadata": metadata, "spec": {"drivers": drivers}})).await?;
    }
    let stored = api.patch_status(&nodes(), name, &json!({"status": status})).await?;
    if machine.stage == Stage::Settled {
        lift(api, name, &stored, &machine.kubelet.startup_taints).await?;
    }
    Ok(())
}

async fn lift(api: &Api, name: &str, stored: &Value, lifted: &[Taint]) -> Result<(), Error> {
    let taints = json::items(&stored["spec"]["taints"]).as_slice();
    let stays = |taint: &&Value| !Taint::deserialize(*taint).is_ok_and(|taint| lifted.contains(&taint));
    let kept: Vec<&Value> = taints.iter().filter(stays).collect();
    if kept.len() < taints.len() {
        let version = &stored["metadata"]["resourceVersion"];
        api.patch(&nodes(), name, &json!({"metadata": {"resourceVersion": version}, "spec": {"taints": kept}})).await?;
    }
    Ok(())
}

fn leases() -> Collection {
    Collection::new("coordination.k8s.io", "v1", "Lease", "leases").in_namespace("kube-node-lease")
}

fn micro_time() -> String {
    format!("{:.6}", Timestamp::now())
}
