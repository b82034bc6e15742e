//! Pod affinity on the hostname: pods that must share a node get one that holds them all.

use std::sync::Arc;

use fastrand::Rng;
use joiner_model::*;

use crate::support::*;

/// The largest type has 8 cores, and so room for a little less.
fn small() -> PoolSupply {
    let sizes = ["c6a.large", "c6a.xlarge", "c6a.2xlarge", "c6g.2xlarge"];
    pool("default", [one_of(keys::INSTANCE_TYPE, &sizes)])
}

fn beside(leader: &str, spec: PodSpec) -> PodSpec {
    PodSpec {
        affinity: vec![term(keys::HOSTNAME, leader)],
        ..spec
    }
}

fn selecting(key: &str, value: &str, spec: PodSpec) -> PodSpec {
    PodSpec {
        node_selector: only(key, value),
        ..spec
    }
}

/// Returns a cluster in which `running` have their nodes, and `pending` wait.
fn after(running: Vec<Vec<Arc<Pod>>>, pending: Vec<Vec<Arc<Pod>>>) -> Snapshot {
    let before = snapshot([small()], running);
    Snapshot {
        pending: pending.concat(),
        ..carried_out(&before, &full_plan(&before), NodePhase::Ready)
    }
}

/// Asserts that the packer and first fit both place every pod, and returns the packer's plan.
#[track_caller]
fn placed_both_ways(snapshot: &Snapshot) -> Plan {
    let simple = joiner_planner::plan_pod_by_pod(snapshot);
    assert_eq!(joiner_verify::check(snapshot, &simple), []);
    assert_eq!(simple.unplaced, []);
    full_plan(snapshot)
}

#[test]
fn groups_that_select_themselves_are_packed_whole_and_cheaply() {
    let groups = (0..60).map(|number| {
        let name = format!("group{number}");
        replicas(2 + number % 4, beside(&name, app(&name, 700, 512)))
    });
    let plan = placed_both_ways(&snapshot([small()], groups));
    assert!(plan.hourly_cost() < 1.1 * plan.lower_bound);
}

#[test]
fn followers_of_one_size_each_go_to_their_own_leader() {
    let pairs = (0..12).flat_map(|number| {
        let leader = format!("cache{number}");
        [
            replicas(1, app(&leader, 4000 + 10 * number, 0)),
            replicas(2, beside(&leader, app(&format!("web{number}"), 900, 0))),
        ]
    });
    assert_eq!(
        placed_both_ways(&snapshot([small()], pairs)).nodes.len(),
        12
    );
}

#[test]
fn a_chain_goes_where_its_last_link_can_run() {
    let last = selecting(keys::ARCH, "amd64", app("c", 2000, 0));
    let pods = [
        replicas(1, beside("b", last)),
        replicas(2, beside("a", app("b", 1000, 0))),
        replicas(1, app("a", 100, 0)),
    ];
    assert_eq!(
        types(&placed_both_ways(&snapshot([small()], pods))),
        ["c6a.2xlarge"]
    );
}

#[test]
fn followers_are_dealt_out_over_leaders_in_their_zones() {
    let over_zones = |name: &str, millicores| PodSpec {
        spread: vec![spread(keys::ZONE, name)],
        ..app(name, millicores, 0)
    };
    let pods = [
        replicas(3, over_zones("cache", 500)),
        replicas(18, beside("cache", over_zones("web", 1000))),
    ];
    let plan = placed_both_ways(&snapshot([small()], pods));
    assert!(by_node(&plan, "web").into_values().eq([6; 3]));
}

#[test]
fn leaders_that_a_spread_counts_go_to_their_followers_zones() {
    let cache = PodSpec {
        spread: vec![spread(keys::ZONE, "cache")],
        ..app("cache", 500, 0)
    };
    let in_zone = |name, zone| beside("cache", selecting(keys::ZONE, zone, app(name, 500, 0)));
    let pods = [
        replicas(2, cache),
        replicas(2, in_zone("b", ZONES[1])),
        replicas(1, in_zone("c", ZONES[2])),
    ];
    placed_both_ways(&snapshot([small()], pods));
}

#[test]
fn a_leader_gives_up_a_preference_that_would_strand_its_follower() {
    let cache = PodSpec {
        preferred_node_terms: vec![Weighted {
            weight: 1,
            term: only(keys::ARCH, "arm64"),
        }],
        ..app("cache", 500, 0)
    };
    let web = beside("cache", selecting(keys::ARCH, "amd64", app("web", 500, 0)));
    placed_both_ways(&snapshot([small()], [replicas(1, cache), replicas(1, web)]));
}

#[test]
fn followers_that_fit_only_unevenly_are_all_placed() {
    let pods = [
        replicas(2, app("cache", 100, 0)),
        replicas(2, beside("cache", app("large", 3750, 0))),
        replicas(3, beside("cache", app("small", 2500, 0))),
    ];
    placed_both_ways(&snapshot([small()], pods));
}

#[test]
fn a_group_passes_over_an_existing_node_that_holds_only_part_of_it() {
    let group = replicas(3, beside("group", app("group", 1000, 0)));
    let plan = placed_both_ways(&after(vec![replicas(1, app("old", 500, 0))], vec![group]));
    assert_eq!((plan.placements.len(), plan.nodes.len()), (0, 1));
}

#[test]
fn a_group_takes_the_existing_node_that_holds_all_of_it() {
    let old = |name, zone, millicores| selecting(keys::ZONE, zone, app(name, millicores, 0));
    let running = vec![
        replicas(2, old("busy", ZONES[0], 300)),
        replicas(1, old("roomy", ZONES[1], 4100)),
    ];
    let group = replicas(3, beside("group", app("group", 1000, 0)));
    let plan = placed_both_ways(&after(running, vec![group]));
    assert_eq!((plan.placements.len(), plan.nodes.len()), (1, 0));
}

#[test]
fn the_room_beside_a_running_leader_goes_to_its_followers() {
    let web = PodSpec {
        spread: vec![Spread {
            required: false,
            ..spread(keys::HOSTNAME, "web")
        }],
        ..beside("cache", app("web", 400, 0))
    };
    let pending = vec![replicas(4, app("other", 700, 0)), replicas(3, web)];
    placed_both_ways(&after(vec![replicas(1, app("cache", 500, 0))], pending));
}

#[test]
fn a_group_that_fits_no_node_holds_up_no_other_pod() {
    let pods = [
        replicas(9, beside("huge", app("huge", 1000, 0))),
        replicas(2, beside("missing", app("orphan", 100, 0))),
        replicas(3, beside("group", app("group", 2000, 0))),
        replicas(5, app("web", 500, 0)),
    ];
    let plan = plan(&snapshot([small()], pods));
    let left = plan.unplaced.iter();
    let left = left.map(|left| (left.pods[0].spec.labels["app"].as_str(), left.pods.len()));
    assert_eq!(left.collect::<Vec<_>>(), [("huge", 2), ("orphan", 2)]);
}

#[test]
fn groups_share_the_one_node_that_a_limit_allows() {
    let supply = edited(small(), |pool| {
        pool.limits = [(keys::NODES.into(), 1)].into()
    });
    let groups = ["a", "b", "c"].map(|name| replicas(2, beside(name, app(name, 1200, 0))));
    placed_both_ways(&snapshot([supply], groups));
}

#[test]
fn leaders_are_parted_together_with_their_followers() {
    let pods = [
        replicas(2, app("cache", 500, 0)),
        replicas(4, beside("cache", app("web", 250, 0))),
        replicas(2, app("large", 5500, 0)),
    ];
    let plan = full_plan(&snapshot([small()], pods));
    assert!(by_node(&plan, "web").into_values().eq([2, 2]));
}

/// Each tree has one leader and fits the largest type in the zone that its pods agree on, so every
/// pod can run.
#[test]
fn random_trees_that_fit_a_node_are_placed_whole() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let mut pending = Vec::new();
        for tree in 0..rng.usize(1..6) {
            let zone = ZONES[rng.usize(..3)];
            let name = |member: usize| format!("tree{tree}-{member}");
            for member in 0..rng.usize(1..5) {
                let mut spec = app(&name(member), rng.i64(1..7) * 100, 256);
                if member > 0 {
                    spec = beside(&name(rng.usize(..member)), spec);
                }
                match rng.u32(..6) {
                    0 => spec.node_selector = only(keys::ZONE, zone),
                    1 => spec.node_selector = only(keys::ARCH, "amd64"),
                    2 => spec.preferred_node_terms.push(Weighted {
                        weight: 1,
                        term: only(keys::ZONE, ZONES[rng.usize(..3)]),
                    }),
                    3 => spec.spread.push(Spread {
                        required: false,
                        ..spread(keys::ZONE, &name(member))
                    }),
                    _ => {}
                }
                pending.push(replicas(if member > 0 { rng.usize(1..4) } else { 1 }, spec));
            }
        }
        pending.push(replicas(rng.usize(..8), app("other", 900, 0)));
        rng.shuffle(&mut pending);
        let running = vec![replicas(rng.usize(..3), app("old", 4500, 0))];
        assert_eq!(plan(&after(running, pending)).unplaced, [], "seed {seed}");
    }
}

#[test]
fn many_workloads_fill_the_nodes_of_many_leaders() {
    let cache = PodSpec {
        anti_affinity: vec![term(keys::HOSTNAME, "cache")],
        ..app("cache", 500, 0)
    };
    // Seven followers fit beside each leader, so every place is needed.
    let followers =
        (0..175).map(|at| replicas(2, beside("cache", app(&format!("web{at}"), 1000, 0))));
    let pods = followers.chain([replicas(50, cache)]);
    assert_eq!(placed_both_ways(&snapshot([small()], pods)).nodes.len(), 50);
}
