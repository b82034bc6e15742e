//! Runs the stand-in kubelets: one task for each Node, for each pod that has to start or stop, and
//! for each volume to provision.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};

use futures::StreamExt;
use joiner_k8s_client::{Change, Client, Store, json, pod};
use joiner_sim_memory::{BootStage, Machine};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;

use crate::api::{Api, pods};
use crate::pod::PodAction;
use crate::{node, volume};

/// The stand-in kubelets of all machines. They stop when this is dropped.
pub struct Kubelets {
    shared: Arc<Shared>,
    _stop: DropGuard,
}

struct Shared {
    api: Api,
    /// The machines by node name. A node that is not ours has a machine that stays
    /// [`BootStage::Booting`].
    machines: Mutex<HashMap<String, watch::Sender<Machine>>>,
    stop: CancellationToken,
}

impl Shared {
    fn machine(&self, node: &str) -> watch::Sender<Machine> {
        self.machines
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(node.to_owned())
            .or_default()
            .clone()
    }

    /// Waits until the node is ready, and returns its zone. It waits for ever if the node is not
    /// ours.
    async fn zone_once_ready(&self, node: &str) -> String {
        let mut machines = self.machine(node).subscribe();
        let ready = machines
            .wait_for(|machine| matches!(machine.stage, BootStage::Ready | BootStage::Settled))
            .await;
        ready
            .expect("the map keeps the sender")
            .instance
            .zone
            .clone()
    }
}

impl Kubelets {
    pub fn start(client: Client) -> Self {
        let stop = CancellationToken::new();
        let shared = Arc::new(Shared {
            api: Api::new(client),
            machines: Mutex::default(),
            stop: stop.clone(),
        });
        tokio::spawn(
            stop.clone()
                .run_until_cancelled_owned(sync_pods(shared.clone())),
        );
        tokio::spawn(
            stop.clone()
                .run_until_cancelled_owned(provision_volumes(shared.clone())),
        );
        Self {
            shared,
            _stop: stop.drop_guard(),
        }
    }

    /// Passes on the state of a machine, and starts its kubelet if it is new.
    pub fn update(&self, machine: Machine) {
        let channel = self.shared.machine(&machine.node_name);
        let is_new = channel.send_replace(machine).node_name.is_empty();
        if is_new {
            let shared = self.shared.clone();
            tokio::spawn(async move {
                shared
                    .stop
                    .run_until_cancelled(node::run(&shared.api, channel.subscribe()))
                    .await
            });
        }
    }
}

async fn provision_volumes(shared: Arc<Shared>) {
    let mut tasks = HashMap::new();
    let mut changes = pin!(joiner_k8s_client::watch(
        shared.api.client.clone(),
        volume::claims()
    ));
    while let Some(change) = changes.next().await {
        let (Change::Applied(claim) | Change::Deleted(claim)) = &change else {
            continue;
        };
        let uid = json::uid(claim).to_owned();
        tasks.remove(&uid);
        if let (Change::Applied(_), Some(node)) = (&change, volume::selected_node(claim)) {
            let shared = shared.clone();
            let claim = claim.clone();
            let node = node.to_owned();
            let task = tokio::spawn(async move {
                let zone = shared.zone_once_ready(&node).await;
                volume::provision(&shared.api, &claim, &zone).await;
            });
            tasks.insert(uid, AbortOnDropHandle::new(task));
        }
    }
}

async fn sync_pods(shared: Arc<Shared>) {
    let mut actions: Store<(PodAction, AbortOnDropHandle<()>), String> = Store::default();
    let mut changes = pin!(joiner_k8s_client::watch(
        shared.api.client.clone(),
        pods().with_fields("spec.nodeName!=")
    ));
    while let Some(change) = changes.next().await {
        let (action, pod) = match change {
            Change::Applied(pod) => (PodAction::of(&pod), pod),
            Change::Deleted(pod) => (None, pod),
            Change::ListStarted => {
                actions.start_list();
                continue;
            }
            Change::ListDone => {
                actions.finish_list();
                continue;
            }
            Change::Failed(_) => continue,
        };
        let uid = json::uid(&pod).to_owned();
        let Some(action) = action else {
            actions.remove(&uid);
            continue;
        };
        if actions
            .refresh(&uid)
            .is_none_or(|(begun, _)| *begun != action)
        {
            let shared = shared.clone();
            let task = tokio::spawn(async move {
                shared.zone_once_ready(pod::node_name(&pod)).await;
                action.run(&shared.api, &pod).await;
            });
            actions.insert(uid, (action, AbortOnDropHandle::new(task)));
        }
    }
}
