//! Consolidation, drift and the rest of disruption, in the in-memory cluster.

mod budgets;
mod churn;
mod colocation;
mod consolidation;
mod drift;
mod left_alone;
mod multi_step;
mod restart;
mod safety;
mod static_capacity;

use joiner_model::{ApiCall, IntOrPercent, Kind, Timestamp};
use joiner_scenarios::*;

const ALL: IntOrPercent = IntOrPercent::Percent(100);

/// Adds nodes of one type in one zone.
fn add_nodes(sim: &mut Sim, pool: &str, instance_type: &str, count: usize) -> Vec<String> {
    (0..count)
        .map(|_| sim.add_node(pool, instance_type, ZONES[0]))
        .collect()
}

/// Adds a workload whose pods run on these nodes, in turn.
fn place(sim: &mut Sim, workload: WorkloadBuilder, nodes: &[String]) {
    sim.place(
        workload,
        &nodes.iter().map(String::as_str).collect::<Vec<_>>(),
    );
}

fn tainted(sim: &Sim) -> usize {
    sim.cluster()
        .nodes()
        .filter(|node| {
            node.taints
                .iter()
                .any(|taint| taint.key == keys::DISRUPTED_TAINT)
        })
        .count()
}

/// Returns the times at which the controller deleted NodeClaims.
fn deletions(sim: &Sim) -> Vec<Timestamp> {
    let calls = sim.log.api_calls.iter();
    calls
        .filter(
            |(_, call)| matches!(call, ApiCall::Delete { key, .. } if key.kind == Kind::NodeClaim),
        )
        .map(|(time, _)| *time)
        .collect()
}

/// Runs until none of these nodes is left, and returns the most that were tainted at once.
#[track_caller]
fn roll(sim: &mut Sim, old: &[String]) -> usize {
    let mut most = 0;
    sim.expect(hours(12), |sim| {
        most = most.max(tainted(sim));
        sim.node_names().iter().all(|name| !old.contains(name))
    });
    most
}

#[track_caller]
fn assert_said(sim: &Sim, reason: &str, part: &str) {
    let events = sim.log.recorded(reason);
    assert!(
        events.iter().any(|event| event.message.contains(part)),
        "no {part:?} in {events:#?}"
    );
}
