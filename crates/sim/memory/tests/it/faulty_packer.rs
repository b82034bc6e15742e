//! Tests what the controller makes of a packer whose plans break a rule.

use std::sync::Arc;

use joiner_engine::Strategy;
use joiner_model::{Plan, Snapshot};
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
