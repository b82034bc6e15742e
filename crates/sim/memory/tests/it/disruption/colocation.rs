//! Pods that must share a node, and replicas that should not, as nodes come and go.

use super::*;

fn small_pool() -> PoolBuilder {
    pool("default").types(&["c6a.large", "c6a.xlarge", "c6a.2xlarge"])
}

fn cache_and_web(sim: &mut Sim, node: &[String]) {
    place(sim, deployment("cache", 1).cpu("200m"), node);
    let web = deployment("web", 2).cpu("500m");
    place(sim, web.near("cache", keys::HOSTNAME), node);
}

#[test]
fn groups_land_whole_on_new_nodes() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(small_pool());
    for number in 0..5 {
        let (group, cache) = (format!("group{number}"), format!("cache{number}"));
        sim.apply(deployment(&group, 3).cpu("1").near(&group, keys::HOSTNAME));
        sim.apply(deployment(&cache, 1).cpu("2"));
        let web = deployment(&format!("web{number}"), 2).cpu("700m");
        sim.apply(web.near(&cache, keys::HOSTNAME));
    }
    sim.settle();
    assert!(sim.waiting_pods().is_empty(), "{}", sim.describe());
}

#[test]
fn a_leader_and_its_followers_are_consolidated_together() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(small_pool());
    let node = add_nodes(&mut sim, "default", "c6a.2xlarge", 1);
    cache_and_web(&mut sim, &node);
    sim.settle();
    assert_eq!(sim.instance_types(), ["c6a.large"]);
    assert!(sim.waiting_pods().is_empty(), "{}", sim.describe());
}

#[test]
fn a_leader_is_not_evicted_while_it_could_land_where_its_followers_cannot() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(small_pool());
    let node = add_nodes(&mut sim, "default", "c6a.2xlarge", 1);
    cache_and_web(&mut sim, &node);
    let tight = add_nodes(&mut sim, "default", "c6a.large", 1);
    let fixed = deployment("fixed", 1).cpu("1500m").do_not_disrupt();
    place(&mut sim, fixed, &tight);
    sim.settle();
    assert_eq!(sim.log.evictions, 0, "{}", sim.describe());
    assert_said(&sim, "Unconsolidatable", "must share its node");
}

#[test]
fn a_drifted_leader_waits_until_it_cannot_land_where_its_followers_cannot() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(small_pool().never_consolidate());
    sim.apply(pool("other").types(&["c6a.large"]).never_consolidate());
    let node = add_nodes(&mut sim, "default", "c6a.2xlarge", 1);
    cache_and_web(&mut sim, &node);
    let tight = add_nodes(&mut sim, "other", "c6a.large", 1);
    place(&mut sim, deployment("fixed", 1).cpu("1500m"), &tight);
    sim.settle();
    sim.apply(small_pool().never_consolidate().label("release", "next"));
    sim.settle();
    assert!(sim.waiting_pods().is_empty(), "{}", sim.describe());
    assert_said(&sim, "DisruptionBlocked", "must share its node");

    sim.scale("fixed", 0);
    roll(&mut sim, &node);
    sim.settle();
    assert!(sim.waiting_pods().is_empty(), "{}", sim.describe());
}

#[test]
fn a_group_that_a_budget_lets_go_only_in_part_stays() {
    for (allowed, instance_type) in [(1, "c6a.2xlarge"), (3, "c6a.large")] {
        let mut sim = Sim::selling(&["c6a"], 1);
        sim.apply(small_pool());
        let node = add_nodes(&mut sim, "default", "c6a.2xlarge", 1);
        let group = deployment("group", 3).near("group", keys::HOSTNAME);
        place(&mut sim, group, &node);
        sim.apply(pdb("group").max_unavailable(allowed));
        sim.settle();
        assert_eq!(sim.instance_types(), [instance_type], "{}", sim.describe());
        assert!(sim.waiting_pods().is_empty(), "{}", sim.describe());
    }
}

#[test]
fn replicas_land_apart_and_stay_apart_through_consolidation() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(small_pool());
    let names: Vec<_> = (0..24).map(|number| format!("app{number}")).collect();
    for (number, name) in names.iter().enumerate() {
        let cpu = format!("{}m", 300 + 40 * number);
        sim.apply(deployment(name, 5).cpu(&cpu));
    }
    let on_one_node = |sim: &Sim| {
        let nodes = |name: &String| {
            let infos = sim.cluster().node_infos();
            let homes = infos.filter(|info| {
                info.pods
                    .values()
                    .any(|pod| pod.spec.labels["app"] == *name)
            });
            homes.count()
        };
        names.iter().filter(|name| nodes(name) < 2).count()
    };
    sim.settle();
    assert_eq!(on_one_node(&sim), 0, "{}", sim.describe());
    let cost = sim.hourly_cost();
    names.iter().for_each(|name| sim.scale(name, 3));
    sim.settle();
    assert!(sim.hourly_cost() < 0.8 * cost, "{}", sim.describe());
    assert!(on_one_node(&sim) <= 1, "{}", sim.describe());
}
