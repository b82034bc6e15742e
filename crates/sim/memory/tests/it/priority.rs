//! Pod priorities, from the plan to the running pod.

use joiner_scenarios::*;

#[test]
fn one_node_is_bought_for_a_pod_that_preempts_a_placeholder() {
    let mut sim = Sim::selling(&["m6a"], 1);
    sim.configure(|settings| settings.priority_cutoff = Some(0));
    sim.apply(pool("main").require(keys::INSTANCE_TYPE, &["m6a.xlarge"]));
    sim.apply(daemon_set("warm").tolerate_all().cpu("3").priority(-1));
    sim.apply(deployment("web", 1).cpu("2"));
    assert!(sim.try_settle());
    assert_eq!((sim.waiting_pods().len(), sim.cloud.launches()), (0, 1));
}

#[test]
fn a_follower_that_outranks_its_leader_gets_room_beside_the_placeholder() {
    for (priority, instance_type) in [(0, "m6a.xlarge"), (10, "m6a.2xlarge")] {
        let mut sim = Sim::selling(&["m6a"], 1);
        sim.configure(|settings| settings.priority_cutoff = Some(0));
        sim.apply(pool("main"));
        sim.apply(daemon_set("warm").tolerate_all().cpu("2").priority(-1));
        sim.apply(deployment("cache", 1).cpu("500m"));
        let web = deployment("web", 1).cpu("3").priority(priority);
        sim.apply(web.near("cache", keys::HOSTNAME));
        sim.settle();
        assert!(sim.waiting_pods().is_empty(), "{}", sim.describe());
        assert_eq!(sim.instance_types(), [instance_type]);
    }
}

#[test]
fn the_last_node_under_a_limit_runs_the_pod_of_the_highest_priority() {
    let mut sim = Sim::selling(&["m6a"], 1);
    sim.apply(pool("main").limit(keys::CPU, "8"));
    sim.apply(deployment("crawler", 4).cpu("1500m"));
    sim.apply(deployment("ledger", 1).cpu("7").priority(100));
    assert!(sim.try_settle());
    assert!(sim.pods_of("ledger")[0].ready);
    assert_eq!((sim.waiting_pods().len(), sim.cloud.launches()), (4, 1));
}
