//! Random scenarios: a random cluster goes through random changes and faults, and must then satisfy
//! a list of invariants.
//!
//! A seed means something else after any change to the order of random draws, so a regression test
//! is an explicit scenario and never a seed.

mod claims;
mod cluster;
mod faults;
mod surprises;

use std::collections::BTreeSet;

use joiner_engine::Index;
use joiner_model::{Kind, Object, Pod, keys};
use joiner_planner::consolidate::may_follow;
use joiner_sim_memory::NodeInfo;

use crate::{Sim, SimExt, mins};

/// Plays the scenario of this seed. The error names the first invariant that does not hold.
pub fn check(seed: u64) -> (Sim, Result<(), String>) {
    let mut sim = Sim::selling(&claims::families(seed), seed);
    let mut scenario = cluster::Scenario::set_up(&mut sim);
    claims::add_workloads(&mut sim, &mut scenario, seed);
    surprises::inject(&mut sim, &scenario, seed);
    faults::inject(&mut sim, &mut scenario);
    surprises::recover(&mut sim);
    faults::recover(&mut sim, &mut scenario);
    let result = check_invariants(&mut sim, &scenario);
    (sim, result)
}

fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem()) }
}

fn check_invariants(sim: &mut Sim, scenario: &cluster::Scenario) -> Result<(), String> {
    settles(sim)?;
    no_placeable_pod_waits(sim, scenario)?;
    unblock(sim, scenario);
    settles(sim)?;
    no_placeable_pod_waits(sim, scenario)?;
    nothing_is_half_done(sim)?;
    stays_put(sim)?;
    no_empty_node_stays(sim)
}

fn settles(sim: &mut Sim) -> Result<(), String> {
    let settled = sim.try_settle();
    if let Some((_, violation)) = sim.log.violations.first() {
        return Err(violation.clone());
    }
    require(settled, || "the cluster does not settle".into())?;
    require(sim.leaked_instances().is_empty(), || {
        format!("instances are leaked: {:?}", sim.leaked_instances())
    })
}

/// Checks that no pod is Pending, unless it was made to fit nowhere, a NodePool's limit is in its
/// way, or it must share a node with pods that are gone, are held on a draining node, or have no
/// room beside them.
fn no_placeable_pod_waits(sim: &Sim, scenario: &cluster::Scenario) -> Result<(), String> {
    let mut waiting: BTreeSet<_> = sim.waiting_pods().iter().map(|pod| pod.id()).collect();
    waiting.retain(|id| !id.contains(cluster::IMPOSSIBLE));
    let has_limit = scenario.pools.iter().any(|pool| !pool.0.limits.is_empty());
    let is_follower = |pod: &Pod| {
        let mut terms = pod.spec.affinity.iter();
        terms.any(|term| term.topology_key == keys::HOSTNAME)
    };
    if !waiting.is_empty() {
        let index = Index::of(
            sim.cloud.catalog.clone(),
            sim.config.settings.clone(),
            sim.cluster().objects().cloned(),
        );
        for pod in joiner_planner::plan(&index.snapshot())
            .unplaced
            .iter()
            .flat_map(|group| &group.pods)
            .filter(|pod| has_limit || is_follower(pod))
        {
            waiting.remove(&pod.id());
        }
    }
    let is_held = claims::held_by_volume(sim);
    let follows_draining = |pod: &Pod| {
        let mut draining = sim.cluster().node_infos().filter(|info| {
            let mut taints = info.node.taints.iter();
            taints.any(|taint| taint.key == keys::DISRUPTED_TAINT)
        });
        draining.any(|info| info.pods.values().any(|leader| may_follow(pod, leader)))
    };
    for pod in sim
        .waiting_pods()
        .iter()
        .filter(|pod| is_held(pod) || follows_draining(pod))
    {
        waiting.remove(&pod.id());
    }
    require(waiting.is_empty(), || {
        format!("pods that could be placed are waiting: {waiting:?}")
    })
}

/// Removes the PodDisruptionBudgets and the do-not-disrupt pods, which may hold up a drain for
/// ever.
fn unblock(sim: &mut Sim, scenario: &cluster::Scenario) {
    for budget in sim
        .cluster()
        .list(Kind::PodDisruptionBudget)
        .map(Object::key)
        .collect::<Vec<_>>()
    {
        sim.delete(&budget);
    }
    for workload in scenario
        .workloads
        .iter()
        .filter(|it| it.0.template.do_not_disrupt != joiner_model::DoNotDisrupt::None)
    {
        sim.scale(&workload.0.name, 0);
    }
}

fn nothing_is_half_done(sim: &Sim) -> Result<(), String> {
    for claim in sim.cluster().claims() {
        let name = &claim.name;
        require(claim.deleted.is_none(), || {
            format!("claim {name} never finishes terminating")
        })?;
        require(claim.status.conditions.is_true("Initialized"), || {
            format!("claim {name} is never initialized")
        })?;
        let node = claim
            .status
            .node_name
            .as_ref()
            .and_then(|node| sim.cluster().node(node));
        let node = node.ok_or_else(|| format!("claim {name} has outlived its node"))?;
        let is_closed = node.cordoned
            || joiner_engine::is_landing(node)
            || node
                .taints
                .iter()
                .any(|taint| taint.key == keys::DISRUPTED_TAINT);
        require(!is_closed, || format!("node {} stays closed", node.name))?;
    }
    let counts = [
        sim.cluster().claims().count(),
        sim.cluster().nodes().count(),
        sim.cloud.running().count(),
    ];
    require(counts.iter().all(|count| *count == counts[0]), || {
        format!("claims, nodes and machines differ: {counts:?}")
    })
}

fn no_empty_node_stays(sim: &Sim) -> Result<(), String> {
    let is_spare = |info: &&NodeInfo| {
        let pool = info
            .node
            .labels
            .get(keys::NODE_POOL)
            .and_then(|pool| sim.cluster().pool(pool));
        pool.is_some_and(|pool| pool.disruption.consolidate_after.is_some())
            && !info.pods.values().any(|pod| pod.is_movable())
    };
    sim.cluster()
        .node_infos()
        .find(is_spare)
        .map_or(Ok(()), |info| {
            Err(format!("node {} stays, though it is empty", info.node.name))
        })
}

/// Checks that the controller finds nothing more to do. A restarted one has forgotten which
/// workloads were moved too often, so it may consolidate further, but may do nothing else.
fn stays_put(sim: &mut Sim) -> Result<(), String> {
    let decisions = sim.log.decisions.len();
    let jobs = sim.log.jobs.values().sum::<u64>();
    let cost = sim.hourly_cost();
    sim.run_for(mins(30));
    let more_jobs = sim.log.jobs.values().sum::<u64>() - jobs;
    require(more_jobs == 0 || !sim.waiting_pods().is_empty(), || {
        format!("{more_jobs} jobs ran with nothing changed")
    })?;
    require(sim.log.decisions.len() == decisions, || {
        "a settled cluster is changed again".into()
    })?;
    sim.crash();
    settles(sim)?;
    let first = sim
        .log
        .decisions
        .get(decisions)
        .map(|(_, decision)| decision);
    let is_expected =
        first.is_none_or(|first| ["underutilized", "undone"].contains(&first.reason.as_str()));
    require(is_expected, || format!("a restart leads to {first:?}"))?;
    require(sim.hourly_cost() <= cost + 1e-9, || {
        format!(
            "a restart raises the cost from {cost} to {}",
            sim.hourly_cost()
        )
    })
}
