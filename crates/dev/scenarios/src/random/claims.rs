//! Adds workloads with shared and local volumes to a random scenario.

use joiner_model::AccessMode::{ReadWriteMany, ReadWriteOnce, ReadWriteOncePod};
use joiner_model::{Pod, Sharing, Storage};

use super::cluster::{self, Scenario, pick, sized};
use crate::*;

/// Whether the scenario of this seed has such workloads.
fn has_claims(seed: u64) -> bool {
    seed % 4 == 1
}

/// Returns the instance families to sell. Local volumes need one with instance store.
pub fn families(seed: u64) -> Vec<&'static str> {
    let with_instance_store = has_claims(seed).then_some("m6id");
    cluster::FAMILIES
        .into_iter()
        .chain(with_instance_store)
        .collect()
}

pub fn add_workloads(sim: &mut Sim, scenario: &mut Scenario, seed: u64) {
    if !has_claims(seed) {
        return;
    }
    for _ in 0..scenario.rng.usize(1..3) {
        let rng = &mut scenario.rng;
        let shared = Claim::Shared(pick(rng, &[ReadWriteOncePod, ReadWriteOnce, ReadWriteMany]));
        let claim = pick(rng, &[Claim::Local, Claim::EphemeralLocal, shared, shared]);
        let kind = if claim == Claim::Local {
            stateful_set
        } else {
            deployment
        };
        let name = format!("app{}", scenario.workloads.len());
        let workload = sized(kind(&name, rng.u32(1..5)), rng);
        apply_with_claim(sim, &workload, claim);
        scenario.workloads.push(workload);
    }
}

/// Returns a test for the pods that no new node can help: another pod has their claim, or their
/// volume is local to a node that exists.
pub fn held_by_volume(sim: &Sim) -> impl Fn(&Pod) -> bool {
    let mut storage = Storage::default();
    sim.cluster().objects().for_each(|it| storage.insert(it));
    move |pod| {
        pod.volume_claims.iter().any(|claim| {
            let mut bound = sim.cluster().pods().filter(|it| it.node_name.is_some());
            let is_in_use = bound.any(|it| it.name != pod.name && it.volume_claims.contains(claim));
            storage.mount(&pod.namespace, claim).is_ok_and(|mount| {
                let home = mount.volume.hostname();
                home.is_some_and(|home| sim.cluster().node(home).is_some())
                    || (is_in_use && matches!(mount.sharing, Sharing::OnePod | Sharing::OneNode))
            })
        })
    }
}
