//! Makes the new nodes of some random scenarios differ from their plan.

use fastrand::Rng;
use joiner_model::{Effect, Taint};
use joiner_sim_memory::{NodeSurprises, SurpriseTaint};

use super::cluster::{Scenario, one_in, pick};
use crate::*;

const LATE_LABEL: &str = "example.com/late";
const LASTING_TAINTS: [&str; 2] = [
    "example.com/undeclared",
    "node.cloudprovider.kubernetes.io/uninitialized",
];

/// Picks how nodes differ, if they do. It draws from a generator of its own, so that the other
/// scenarios stay as they are.
pub fn inject(sim: &mut Sim, scenario: &Scenario, seed: u64) {
    let rng = &mut Rng::with_seed(!seed);
    if !one_in(rng, 4) {
        return;
    }
    let mut surprises = NodeSurprises {
        pool: rng.bool().then(|| pick(rng, &scenario.pools).0.name),
        ..NodeSurprises::default()
    };
    let taint = |key, length| SurpriseTaint {
        taint: Taint::new(key, Effect::NoSchedule),
        delay: secs(0),
        length,
    };
    match rng.u32(..7) {
        0 => surprises.taint = Some(taint("example.com/passing", Some(secs(rng.i64(20..600))))),
        1 | 2 => surprises.taint = Some(taint(pick(rng, &LASTING_TAINTS), None)),
        3 => {
            surprises.late_label = Some((LATE_LABEL.into(), secs(rng.i64(0..200))));
            let picky = daemon_set("picky")
                .tolerate_all()
                .select(LATE_LABEL, "true");
            sim.apply(picky.cpu("700m").priority(pick(rng, &[0, 1000])));
        }
        4 => surprises.lost_label = Some(keys::ZONE.into()),
        5 => surprises.reserved_cpu = 450,
        _ => surprises.daemon_sidecar_cpu = 250,
    }
    sim.surprises = surprises;
}

/// Goes on for long enough that a loop would show, and then mends what keeps nodes from being used.
pub fn recover(sim: &mut Sim) {
    if sim.surprises == NodeSurprises::default() {
        return;
    }
    sim.run_for(mins(70));
    sim.surprises = NodeSurprises::default();
    sim.run_for(mins(1));
    for name in sim.node_names() {
        let node = sim.cluster().node(&name);
        let zone = node.and_then(|node| Some(sim.machine_of(node)?.instance.zone.clone()));
        sim.edit_node(&name, |node| {
            let is_lasting = |taint: &Taint| LASTING_TAINTS.contains(&taint.key.as_str());
            node.taints.retain(|taint| !is_lasting(taint));
            node.labels
                .extend(zone.map(|zone| (keys::ZONE.into(), zone)));
        });
    }
}
