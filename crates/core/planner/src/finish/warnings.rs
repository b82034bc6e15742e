//! Warnings about things that are legal in a plan, but that its reader may not want.

use itertools::Itertools;
use joiner_model::{Plan, Pod, keys};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::problem::{SchedulingProblem, takes_new_pods, why_empty, workload_of};

const NAMES_SHOWN: usize = 5;

pub fn warnings(problem: &SchedulingProblem, plan: &Plan) -> Vec<String> {
    let with_offers: FxHashSet<_> = problem.targets.offers.iter().map(|offer| offer.pool_index).collect();
    let pools = problem.snapshot.pools.iter().enumerate();
    let empty = pools.filter(|(index, supply)| takes_new_pods(supply) && !with_offers.contains(index));
    let empty =
        empty.map(|(_, supply)| format!("NodePool {} can launch nothing: {}", supply.pool.name, why_empty(supply)));
    let lone = listed(
        "one node holds all replicas of",
        on_one_node(problem, plan),
        "a spread or anti-affinity would part them",
    );
    let on_windows = listed(
        "Windows nodes take",
        without_os_on_windows(problem, plan),
        "they name no operating system, and Linux images do not run there",
    );
    empty.chain(lone).chain(on_windows).collect()
}

fn listed(before: &str, pods: Vec<&Pod>, after: &str) -> Option<String> {
    let name = |pod: &&Pod| format!("{}/{}", pod.namespace, workload_of(pod).1.map_or(&pod.name, |owner| &owner.name));
    let names = pods.iter().map(name).sorted().dedup().collect_vec();
    let more =
        if names.len() > NAMES_SHOWN { format!(" and {} more", names.len() - NAMES_SHOWN) } else { String::new() };
    (!names.is_empty()).then(|| format!("{before} {}{more}: {after}", names.iter().take(NAMES_SHOWN).join(", ")))
}

/// Returns one pod of each workload that has several replicas, all of them on one new node.
fn on_one_node<'p>(problem: &SchedulingProblem, plan: &'p Plan) -> Vec<&'p Pod> {
    let mut homes: FxHashMap<_, (Option<usize>, &Pod, u32)> = FxHashMap::default();
    for (position, pod) in
        plan.nodes.iter().enumerate().flat_map(|(position, node)| node.pods.iter().map(move |pod| (position, &**pod)))
    {
        let (home, _, count) = homes.entry(workload_of(pod)).or_insert((Some(position), pod, 0));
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
    homes.into_iter().filter(|(workload, _)| !elsewhere.contains(workload)).map(|(_, (_, pod, _))| pod).collect()
}

/// Returns the pods that name no operating system and are planned on a pool with Windows nodes.
fn without_os_on_windows<'p>(problem: &SchedulingProblem, plan: &'p Plan) -> Vec<&'p Pod> {
    let windows = crate::problem::windows(&problem.targets);
    let pools: FxHashSet<_> =
        problem.targets.offers_in(&windows).map(|offer| &problem.targets.offers[offer].pool.name).collect();
    let names_a_system = |pod: &Pod| {
        let mut requirements = pod.spec.node_terms.iter().chain([&pod.spec.node_selector]).flat_map(|term| &term.0);
        requirements.any(|requirement| [keys::OS, keys::WINDOWS_BUILD].contains(&requirement.key.as_str()))
    };
    let pods = plan.nodes.iter().filter(|node| pools.contains(&node.pool)).flat_map(|node| &node.pods);
    pods.map(|pod| &**pod).filter(|pod| !names_a_system(pod)).collect()
}
