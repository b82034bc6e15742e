//! Tests that a plan made from a dump agrees with the controller and with kube-scheduler while a
//! drain is blocked.

use joiner_engine::{Index, VerifiedPlan};
use joiner_model::{ObjectKey, Plan};
use joiner_scenarios::*;

fn plan_from_dump(sim: &Sim) -> Plan {
    let index = Index::of(
        sim.cloud.catalog.clone(),
        sim.config.settings.clone(),
        sim.cluster().objects().cloned(),
    );
    let verified = VerifiedPlan::of(&index.snapshot());
    assert_eq!(verified.faults, []);
    verified.plan
}

/// The zones hold 2, 2 and 1 replicas, and only the second has room. Its two replicas are on a node
/// whose drain the budget blocks, so kube-scheduler still counts them and refuses a third.
#[test]
fn a_spread_pod_behind_a_blocked_drain_is_unschedulable_until_the_limit_allows_its_zone() {
    for spare in ["c6a.large", "c6a.xlarge"] {
        let mut sim = Sim::selling(&["c6a"], 1);
        let default = pool("default").never_consolidate();
        sim.apply(default.clone().limit(keys::CPU, "12"));
        let a = sim.add_node("default", "c6a.xlarge", ZONES[0]);
        let b = sim.add_node("default", "c6a.xlarge", ZONES[1]);
        let c = sim.add_node("default", "c6a.large", ZONES[2]);
        sim.add_node("default", spare, ZONES[1]);
        let web = deployment("web", 5).cpu("1500m").spread(keys::ZONE);
        sim.place(web, &[&a, &b, &c, &a, &b]);
        sim.apply(pdb("web"));
        sim.scale("web", 7);
        sim.run_for(mins(1));
        sim.delete(&ObjectKey::node(&b));
        sim.settle();
        assert_eq!((sim.waiting_pods().len(), sim.log.evictions), (2, 0));
        let plan = plan_from_dump(&sim);
        assert!(plan.placed_pods().all(|pod| pod.node_name.is_some()));

        sim.apply(default);
        sim.settle();
        assert!(sim.all_running() && sim.cluster().node(&b).is_none());
    }
}

#[test]
fn pods_that_must_share_a_zone_get_their_new_node_where_they_still_run() {
    for zone in ZONES {
        let mut sim = Sim::selling(&["c6a"], 1);
        sim.apply(pool("default").never_consolidate());
        let old = sim.add_node("default", "c6a.large", zone);
        sim.place(deployment("pair", 2).near("pair", keys::ZONE), &[&old]);
        sim.apply(pdb("pair"));
        sim.run_for(mins(1));
        sim.delete(&ObjectKey::node(&old));
        assert_eq!(plan_from_dump(&sim).nodes[0].offering.zone, zone);
        sim.settle();
        assert!(sim.all_running() && sim.cluster().node(&old).is_none());
        let zones: Vec<_> = sim.cloud.machines().map(|it| &it.instance.zone).collect();
        assert!(zones.iter().all(|bought| *bought == zone), "{zones:?}");
        assert_eq!(sim.cloud.launches(), 1);
    }
}
