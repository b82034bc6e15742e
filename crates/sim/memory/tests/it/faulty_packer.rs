//! Tests what the controller makes of a packer whose plans break a rule.

use std::sync::Arc;

use joiner_engine::Strategy;
use joiner_model::{Operator, Plan, Requirement, Selector, Snapshot};
use joiner_scenarios::*;

fn ignoring_limits(snapshot: &Snapshot) -> Plan {
    let mut unlimited = snapshot.clone();
    for supply in &mut unlimited.pools {
        Arc::make_mut(&mut supply.pool).limits.clear();
    }
    joiner_planner::plan(&unlimited)
}

#[test]
fn a_plan_that_passes_one_pools_limit_is_counted_and_the_other_pods_get_their_nodes() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.run_jobs_with(|job| {
        job.run_with(Strategy {
            pack: ignoring_limits,
            ..Strategy::default()
        })
    });
    let small = |name| pool(name).types(&["c6a.large"]).never_consolidate();
    sim.apply(small("capped").limit(keys::CPU, "6"));
    sim.apply(small("open"));
    for name in ["capped", "open"] {
        let workload = deployment(name, 9).cpu("1500m");
        sim.apply(workload.select(keys::NODE_POOL, name));
    }
    sim.settle();
    let running = |name| sim.pods_of(name).iter().filter(|pod| pod.ready).count();
    assert_eq!([running("capped"), running("open")], [3, 9]);
    assert!(sim.log.counters["joiner_plans_rejected_total"] > 0);
}

fn ignoring_selectors(snapshot: &Snapshot) -> Plan {
    let mut loose = snapshot.clone();
    for pod in loose.pending.iter_mut().map(Arc::make_mut) {
        Arc::make_mut(&mut pod.spec).node_selector = Default::default();
    }
    let mut plan = joiner_planner::plan(&loose);
    let new = plan.nodes.iter_mut().map(|node| &mut node.pods);
    let existing = plan.placements.iter_mut().map(|it| &mut it.pods);
    for pod in new.chain(existing).flatten() {
        let own = snapshot.pending.iter().find(|it| it.name == pod.name);
        *pod = own.unwrap().clone();
    }
    plan
}

#[test]
fn a_consolidation_whose_plan_breaks_a_rule_is_counted_and_mended() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(pool("default").types(&["c6a.2xlarge"]));
    let wanted = ["c6a.xlarge", "c6a.2xlarge"];
    let types = Requirement::new(keys::INSTANCE_TYPE, Operator::In, wanted);
    let web = deployment("web", 1).cpu("500m");
    sim.apply(web.with(|spec| spec.node_selector = Selector(vec![types])));
    sim.settle();
    sim.run_jobs_with(|job| {
        job.run_with(Strategy {
            pack: ignoring_selectors,
            ..Strategy::default()
        })
    });
    sim.apply(pool("default").types(&["c6a.large", wanted[0], wanted[1]]));
    sim.settle();
    assert_eq!(sim.instance_types(), [wanted[0]], "{}", sim.describe());
    assert!(sim.log.counters["joiner_plans_rejected_total"] > 0);
}
