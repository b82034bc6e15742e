//! Small batches in which the first place that a pod takes would shut another pod out.

use joiner_model::*;

use crate::support::*;

pub fn in_zones(zones: &[&str]) -> PoolSupply {
    pool(
        "default",
        [one_of(keys::ZONE, zones), one_of(FAMILY, &["c6a", "m5"])],
    )
}

fn in_zone(spec: PodSpec, zone: &str) -> PodSpec {
    PodSpec {
        node_selector: only(keys::ZONE, zone),
        ..spec
    }
}

pub fn avoiding(spec: PodSpec, other: &str) -> PodSpec {
    PodSpec {
        anti_affinity: vec![term(keys::ZONE, other)],
        ..spec
    }
}

#[test]
fn a_pod_gives_way_in_the_only_zone_that_another_can_have() {
    for zone in ZONES {
        let free = replicas(3, avoiding(app("free", 1000, 128), "tied"));
        let tied = replicas(1, in_zone(app("tied", 100, 128), zone));
        let plan = plan(&snapshot([in_zones(&ZONES)], [free, tied]));
        assert_eq!(plan.unplaced, [], "{zone}");
        assert_eq!(plan.nodes.len(), 2, "the pods are still packed");
    }
}

#[test]
fn leaders_spread_out_for_followers_that_avoid_each_other() {
    let follower = PodSpec {
        affinity: vec![term(keys::ZONE, "leader")],
        ..avoiding(app("follower", 100, 128), "follower")
    };
    let pods = [replicas(3, app("leader", 100, 128)), replicas(3, follower)];
    let plan = plan(&snapshot([in_zones(&ZONES)], pods));
    assert_eq!(
        (by_zone(&plan, "follower").len(), plan.unplaced.len()),
        (3, 0)
    );
}

#[test]
fn a_pod_goes_before_those_that_its_spread_counts() {
    let carrier = PodSpec {
        spread: vec![Spread {
            min_domains: 2,
            ..spread(keys::ZONE, "counted")
        }],
        ..app("carrier", 100, 128)
    };
    let pods = [replicas(3, app("counted", 500, 128)), replicas(1, carrier)];
    assert_eq!(plan(&snapshot([in_zones(&ZONES[..1])], pods)).unplaced, []);
}

#[test]
fn the_last_node_of_a_limit_goes_where_it_serves_every_pod() {
    let limited = edited(in_zones(&ZONES), |pool| {
        pool.limits = [(keys::NODES.into(), 1)].into()
    });
    let particular = PodSpec {
        preferred_node_terms: vec![Weighted {
            weight: 1,
            term: only(keys::ZONE, ZONES[0]),
        }],
        ..app("particular", 1000, 128)
    };
    let pods = [
        replicas(2, particular),
        replicas(1, in_zone(app("tied", 100, 128), ZONES[2])),
    ];
    let plan = plan(&snapshot([limited], pods));
    assert_eq!(
        (plan.unplaced.len(), plan.nodes[0].offering.zone.as_str()),
        (0, ZONES[2])
    );
}
