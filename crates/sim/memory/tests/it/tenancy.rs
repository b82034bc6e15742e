//! Pods that ask for dedicated tenancy in a pool that does not require it.

use joiner_scenarios::*;

fn tenancies(sim: &Sim) -> Vec<&str> {
    let nodes = sim.cluster().nodes();
    let mut found: Vec<_> = nodes
        .map(|node| node.labels[keys::TENANCY].as_str())
        .collect();
    found.sort_unstable();
    found
}

#[test]
fn only_the_pods_that_ask_for_it_get_dedicated_nodes() {
    let open = || pool("default").types(&["c6a.large", "t3.small", "t3a.small"]);
    for pool in [
        open(),
        open().require(keys::TENANCY, &["dedicated", "default"]),
    ] {
        let mut sim = Sim::selling(&["c6a", "t3", "t3a"], 1);
        sim.apply(pool);
        sim.apply(
            deployment("strict", 2)
                .cpu("1500m")
                .select(keys::TENANCY, "dedicated"),
        );
        sim.apply(deployment("plain", 3).cpu("1500m"));
        sim.settle();
        assert!(sim.all_running(), "{}", sim.describe());
        assert_eq!(
            tenancies(&sim),
            ["dedicated", "dedicated", "default", "default", "default"]
        );
        assert_eq!(sim.cloud.launches(), 5);
    }
}

#[test]
fn a_pool_that_requires_shared_tenancy_launches_nothing_for_them() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(pool("default").require(keys::TENANCY, &["default"]));
    sim.apply(deployment("strict", 1).select(keys::TENANCY, "dedicated"));
    sim.run_for(mins(10));
    assert_eq!((sim.waiting_pods().len(), sim.cloud.launches()), (1, 0));
}

#[test]
fn consolidation_keeps_them_on_dedicated_nodes() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(pool("default"));
    let strict = |replicas| {
        deployment("strict", replicas)
            .cpu("1")
            .select(keys::TENANCY, "dedicated")
    };
    sim.apply(strict(15));
    sim.settle();
    sim.apply(strict(1));
    sim.run_for(hours(2));
    assert!(sim.all_running(), "{}", sim.describe());
    assert_eq!(
        (sim.instance_types(), tenancies(&sim)),
        (vec!["c6a.large"], vec!["dedicated"])
    );
}
