//! Warnings about things that are legal in a plan, but that its reader may not want.

use itertools::Itertools;
use joiner_model::{Plan, PlanWarning, Pod, WorkloadName, keys};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::problem::{SchedulingProblem, takes_new_pods, why_empty, workload_of};

pub fn warnings(problem: &SchedulingProblem, plan: &Plan) -> Vec<PlanWarning> {
    let with_offers: FxHashSet<_> = problem
        .targets
        .offers
        .iter()
        .map(|offer| offer.pool_index)
        .collect();
    let pools = problem.snapshot.pools.iter().enumerate();
    let empty =
        pools.filter(|(index, supply)| takes_new_pods(supply) && !with_offers.contains(index));
    let mut warnings: Vec<_> = empty
        .map(|(_, supply)| PlanWarning::PoolLaunchesNothing {
            pool: supply.pool.name.clone(),
            reason: why_empty(supply),
        })
        .collect();
    let together = workload_names(on_one_node(problem, plan));
    if !together.is_empty() {
        warnings.push(PlanWarning::ReplicasOnOneNode(together));
    }
    let on_windows = workload_names(without_os_on_windows(problem, plan));
    if !on_windows.is_empty() {
        warnings.push(PlanWarning::NoOsOnWindows(on_windows));
    }
    warnings
}

/// Returns the distinct workloads of these pods, sorted as they are printed.
fn workload_names(pods: Vec<&Pod>) -> Vec<WorkloadName> {
    let name = |pod: &Pod| WorkloadName {
        namespace: pod.namespace.clone(),
        name: workload_of(pod)
            .1
            .map_or(&pod.name, |owner| &owner.name)
            .clone(),
    };
    pods.into_iter()
        .map(name)
        .sorted_by_cached_key(WorkloadName::to_string)
        .dedup()
        .collect()
}

/// Returns one pod of each workload that has several replicas, all of them on one new node.
fn on_one_node<'p>(problem: &SchedulingProblem, plan: &'p Plan) -> Vec<&'p Pod> {
    let mut homes: FxHashMap<_, (Option<usize>, &Pod, u32)> = FxHashMap::default();
    for (position, pod) in plan
        .nodes
        .iter()
        .enumerate()
        .flat_map(|(position, node)| node.pods.iter().map(move |pod| (position, &**pod)))
    {
        let (home, _, count) = homes
            .entry(workload_of(pod))
            .or_insert((Some(position), pod, 0));
        *home = home.filter(|home| *home == position);
        *count += 1;
    }
    homes.retain(|_, (home, _, count)| home.is_some() && *count > 1);
    let elsewhere = problem
        .targets
        .state_nodes
        .iter()
        .flat_map(|state_node| &state_node.pods)
        .chain(plan.placements.iter().flat_map(|placed| &placed.pods));
    let elsewhere: FxHashSet<_> = elsewhere
        .take_while(|_| !homes.is_empty())
        .map(|pod| workload_of(pod))
        .filter(|workload| homes.contains_key(workload))
        .collect();
    homes
        .into_iter()
        .filter(|(workload, _)| !elsewhere.contains(workload))
        .map(|(_, (_, pod, _))| pod)
        .collect()
}

/// Returns the pods that name no operating system and are planned on a pool with Windows nodes.
fn without_os_on_windows<'p>(problem: &SchedulingProblem, plan: &'p Plan) -> Vec<&'p Pod> {
    let windows = crate::problem::windows(&problem.targets);
    let pools: FxHashSet<_> = problem
        .targets
        .offers_in(&windows)
        .map(|offer| &problem.targets.offers[offer].pool.name)
        .collect();
    let names_a_system = |pod: &Pod| {
        let mut requirements = pod
            .spec
            .node_terms
            .iter()
            .chain([&pod.spec.node_selector])
            .flat_map(|term| &term.0);
        requirements
            .any(|requirement| [keys::OS, keys::WINDOWS_BUILD].contains(&requirement.key.as_str()))
    };
    let pods = plan
        .nodes
        .iter()
        .filter(|node| pools.contains(&node.pool))
        .flat_map(|node| &node.pods);
    pods.map(|pod| &**pod)
        .filter(|pod| !names_a_system(pod))
        .collect()
}
