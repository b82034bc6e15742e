//! Consolidations that remove more nodes than the disruption budget lets go at once, and so take
//! several steps.

use super::*;

const ONE_NODE: IntOrPercent = IntOrPercent::Count(1);

/// Gives each node a workload of its own, since consolidation would keep replicas apart.
fn place_one_on_each(sim: &mut Sim, prefix: &str, cpu: &str, nodes: &[String]) {
    for (number, node) in nodes.chunks(1).enumerate() {
        let workload = deployment(&format!("{prefix}{number}"), 1);
        place(sim, workload.cpu(cpu), node);
    }
}

/// Creates two nodes that one new node can replace for 9% less, and eight full nodes that nothing
/// improves on. The full nodes give a search more sets to try than one pass gets through.
fn pair_with_a_small_saving(budget: IntOrPercent) -> Sim {
    let mut sim = Sim::selling(&["c5a", "c6i"], 1);
    sim.apply(
        pool("default")
            .types(&["c6i.xlarge", "c5a.2xlarge"])
            .budget(budget),
    );
    let pair = add_nodes(&mut sim, "default", "c6i.xlarge", 2);
    place_one_on_each(&mut sim, "small", "3", &pair);
    let full = add_nodes(&mut sim, "default", "c5a.2xlarge", 8);
    place(&mut sim, deployment("large", 8).cpu("7500m"), &full);
    sim
}

#[test]
fn a_move_that_is_not_worth_its_steps_is_not_searched_for_again_and_again() {
    let mut at_once = pair_with_a_small_saving(ALL);
    at_once.settle();
    assert_eq!(
        at_once.instance_types(),
        ["c5a.2xlarge"; 9],
        "the move exists: {}",
        at_once.describe()
    );

    // A move in steps must save a tenth of its nodes' prices.
    let mut sim = pair_with_a_small_saving(ONE_NODE);
    sim.run_for(mins(5));
    let searches = sim.log.jobs.clone();
    assert!(!searches.is_empty());
    sim.run_for(mins(10));
    assert_eq!(
        sim.log.jobs, searches,
        "nothing has changed, so nothing is searched"
    );
    assert_eq!(
        (sim.cloud.launches(), sim.log.evictions),
        (0, 0),
        "{}",
        sim.describe()
    );
}

/// Creates two nodes whose pods fit on one node of the same size and one of half the size. Neither
/// node can be replaced alone at a saving, and the first step of the move needs both new nodes.
fn pair_that_needs_two_new_nodes(bind_pods: bool) -> Sim {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.configure(|settings| settings.bind_pods = bind_pods);
    sim.apply(
        pool("default")
            .types(&["c6a.xlarge", "c6a.2xlarge"])
            .budget(ONE_NODE),
    );
    // The limit of two pods keeps a small pod from simply moving to the other node.
    let mut add_node = || {
        sim.add_node_with("default", "c6a.2xlarge", ZONES[0], |node| {
            node.allocatable.pods = 2
        })
    };
    let nodes = [add_node(), add_node()];
    place_one_on_each(&mut sim, "large", "3500m", &nodes);
    place_one_on_each(&mut sim, "small", "1700m", &nodes);
    sim
}

/// kube-scheduler would share the pods out over the new nodes in its own way, and the later steps
/// might not fit.
#[test]
fn without_binding_no_move_in_steps_counts_on_several_new_nodes() {
    let mut binding = pair_that_needs_two_new_nodes(true);
    binding.settle();
    let first_step = binding.log.decided("underutilized")[0];
    assert_eq!(
        (first_step.removed.len(), first_step.launched.len()),
        (1, 2),
        "{}",
        binding.describe()
    );
    assert_eq!(
        binding.instance_types(),
        ["c6a.2xlarge", "c6a.xlarge"],
        "{}",
        binding.describe()
    );

    let mut sim = pair_that_needs_two_new_nodes(false);
    sim.settle();
    assert_eq!(
        (sim.cloud.launches(), sim.log.evictions),
        (0, 0),
        "{}",
        sim.describe()
    );
}
