//! Kubelets for instances that live in some other cloud, such as moto.

use std::collections::HashMap;
use std::pin::pin;

use futures::StreamExt;
use joiner_k8s_client::{Change, Client, Collection};
use joiner_k8s_manifests::Decoder;
use joiner_model::cloud::{InstanceState, instance_id};
use joiner_model::{Effect, Node, NodeClaim, Object, Taint, Timestamp, keys};
use joiner_sim_memory::{Machine, Stage};

use crate::kubelets::Kubelets;

/// Runs a kubelet for every NodeClaim that has an instance, with the claim's own labels, taints and capacity, for as
/// long as the claim exists. Its Node is named after the instance. This never returns.
pub async fn run_kubelets_for_claims(client: Client) {
    let kubelets = Kubelets::start(client.clone());
    let mut machines: HashMap<String, Machine> = HashMap::new();
    let mut decoder = Decoder::default();
    let mut changes =
        pin!(joiner_k8s_client::watch(client, Collection::new("karpenter.sh", "v1", "NodeClaim", "nodeclaims")));
    while let Some(change) = changes.next().await {
        match change {
            Change::Applied(json) => {
                if let Some(Object::NodeClaim(claim)) = decoder.apply("NodeClaim", &json).objects.pop()
                    && !machines.contains_key(&claim.name)
                    && let Some(machine) = machine_of(&claim)
                {
                    kubelets.update(machine.clone());
                    machines.insert(claim.name.clone(), machine);
                }
            }
            Change::Deleted(json) => {
                if let Some(mut machine) = json["metadata"]["name"].as_str().and_then(|name| machines.remove(name)) {
                    machine.stage = Stage::Off;
                    machine.instance.state = InstanceState::Terminated;
                    kubelets.update(machine);
                }
            }
            _ => {}
        }
    }
}

/// None until the claim says what was launched.
fn machine_of(claim: &NodeClaim) -> Option<Machine> {
    let id = claim.status.provider_id.as_deref().and_then(instance_id)?;
    let mut node = Node {
        name: id.to_owned(),
        labels: claim.labels.clone(),
        provider_id: claim.status.provider_id.clone(),
        capacity: claim.status.capacity.clone(),
        allocatable: claim.status.allocatable.clone(),
        ..Node::default()
    };
    node.labels.get(keys::ZONE)?;
    node.labels.insert(keys::HOSTNAME.into(), id.into());
    node.labels.insert(keys::DO_NOT_SYNC_TAINTS.into(), "true".into());
    let mut machine = Machine::behind(&node, 0.0, Timestamp::now());
    let unregistered = Taint::new(keys::UNREGISTERED_TAINT, Effect::NoExecute);
    machine.kubelet.taints = claim.template.taints.iter().cloned().chain([unregistered]).collect();
    Some(machine)
}
