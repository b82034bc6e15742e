//! Runs stand-in kubelets for instances that some other cloud has launched, such as moto.

use std::pin::pin;

use futures::StreamExt;
use joiner_k8s_client::{Change, Client, Collection, Store, json};
use joiner_k8s_manifests::Decoder;
use joiner_model::cloud::{InstanceState, instance_id};
use joiner_model::{Effect, Node, NodeClaim, Object, Taint, Timestamp, keys};
use joiner_sim_memory::{BootStage, Machine};

use crate::kubelets::Kubelets;

/// Runs a kubelet for every NodeClaim that has an instance, with the claim's own labels, taints and
/// capacity, for as long as the claim exists. Its Node is named after the instance. This never
/// returns.
pub async fn run_kubelets_for_claims(client: Client) {
    let kubelets = Kubelets::start(client.clone());
    let mut machines = Store::default();
    let mut decoder = Decoder::default();
    let mut changes = pin!(joiner_k8s_client::watch(
        client,
        Collection::new("karpenter.sh", "v1", "NodeClaim", "nodeclaims")
    ));
    while let Some(change) = changes.next().await {
        for machine in changed_machines(&mut machines, &mut decoder, change) {
            kubelets.update(machine);
        }
    }
}

/// Follows one change of the NodeClaims, and returns the machines that it starts or terminates.
fn changed_machines(
    machines: &mut Store<Machine>,
    decoder: &mut Decoder,
    change: Change,
) -> Vec<Machine> {
    let gone = match change {
        Change::Applied(object) => {
            let key = json::namespaced_name(&object);
            if machines.refresh(&key).is_none()
                && let Some(Object::NodeClaim(claim)) =
                    decoder.apply("NodeClaim", &object).objects.pop()
                && let Some(machine) = machine_of(&claim)
            {
                machines.insert(key, machine.clone());
                return vec![machine];
            }
            Vec::new()
        }
        Change::Deleted(object) => Vec::from_iter(machines.remove(&json::namespaced_name(&object))),
        Change::ListStarted => {
            machines.start_list();
            Vec::new()
        }
        Change::ListDone => machines
            .finish_list()
            .into_iter()
            .map(|(_, machine)| machine)
            .collect(),
        Change::Failed(_) => Vec::new(),
    };
    gone.into_iter().map(terminated).collect()
}

fn terminated(mut machine: Machine) -> Machine {
    machine.stage = BootStage::Off;
    machine.instance.state = InstanceState::Terminated;
    machine
}

/// Returns `None` until the claim has a provider ID and a zone.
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
    node.labels
        .insert(keys::DO_NOT_SYNC_TAINTS.into(), "true".into());
    let mut machine = Machine::behind(&node, 0.0, Timestamp::now());
    let unregistered = Taint::new(keys::UNREGISTERED_TAINT, Effect::NoExecute);
    machine.kubelet.taints = claim
        .template
        .taints
        .iter()
        .cloned()
        .chain([unregistered])
        .collect();
    Some(machine)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_claim_that_a_relist_lacks_loses_its_kubelet() {
        let claim = |name: &str| {
            Change::Applied(json!({
                "metadata": {"name": name, "labels": {keys::ZONE: "us-east-1a"}},
                "spec": {},
                "status": {"providerID": format!("aws:///us-east-1a/i-{name}")},
            }))
        };
        let mut machines = Store::default();
        let mut decoder = Decoder::default();
        let changed: Vec<_> = [
            claim("a"),
            claim("b"),
            Change::ListStarted,
            claim("b"),
            Change::ListDone,
        ]
        .into_iter()
        .flat_map(|change| changed_machines(&mut machines, &mut decoder, change))
        .map(|machine| {
            (
                machine.node_name,
                machine.instance.state == InstanceState::Terminated,
            )
        })
        .collect();
        assert_eq!(
            changed,
            [
                ("i-a".into(), false),
                ("i-b".into(), false),
                ("i-a".into(), true)
            ]
        );
    }
}
