//! One reclaim does not take a pool's spot nodes, and a shortage does not buy a dear node.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::*;
use joiner_planner::consolidate::{ChurnPenalties, KeepReason, RemovalOptions, RemovalSimulator};

use crate::support::*;

const FAMILIES: [&str; 7] = ["c5", "c6a", "c6i", "m5", "m6a", "m6i", "r6a"];

/// Spot costs 30% of on-demand in the first zone, and a little more in each further one.
fn spot_pool(requirements: impl Into<Vec<Requirement>>) -> PoolSupply {
    let mut supply = with_spot(pool("default", requirements), 0.3, |_| true);
    let types = Arc::make_mut(&mut supply.types).iter_mut();
    for offering in types.flat_map(|instance_type| &mut instance_type.offerings) {
        if offering.capacity_type == CapacityType::Spot {
            let zone = ZONES.iter().position(|zone| *zone == offering.zone);
            offering.price *= 1.0 + 0.1 * zone.unwrap() as f64;
        }
    }
    supply
}

fn general_pool() -> PoolSupply {
    spot_pool([one_of(FAMILY, &FAMILIES)])
}

fn loosened(supply: PoolSupply) -> PoolSupply {
    edited(supply, |pool| {
        pool.settings.spot_shares = SpotShares {
            zone: 1.0,
            spot_pool: 1.0,
        }
    })
}

fn web(count: usize) -> Vec<Arc<Pod>> {
    replicas(count, app("web", 1000, 1024))
}

fn one_per_node(name: &str, count: usize) -> Vec<Arc<Pod>> {
    let spec = PodSpec {
        anti_affinity: vec![term(keys::HOSTNAME, name)],
        ..app(name, 1000, 1024)
    };
    replicas(count, spec)
}

/// Returns the largest share of the spot CPU in one zone, and in one type in one zone.
fn largest_shares(before: &Snapshot, plan: &Plan) -> (f64, f64) {
    let after = carried_out(before, plan, NodePhase::Ready);
    let largest = |keys: &[&str]| {
        let mut cpu = BTreeMap::<_, i64>::new();
        for node in &after.state_nodes {
            if node.labels[keys::CAPACITY_TYPE] == "spot" {
                let key: Vec<_> = keys.iter().map(|key| &node.labels[*key]).collect();
                *cpu.entry(key).or_default() += node.capacity.cpu;
            }
        }
        *cpu.values().max().unwrap() as f64 / cpu.values().sum::<i64>() as f64
    };
    (
        largest(&[keys::ZONE]),
        largest(&[keys::ZONE, keys::INSTANCE_TYPE]),
    )
}

#[track_caller]
fn assert_within_shares(before: &Snapshot, plan: &Plan) {
    let (zone, spot_pool) = largest_shares(before, plan);
    assert!(zone <= 0.6 && spot_pool <= 1.0 / 3.0, "{zone}, {spot_pool}");
}

fn offering<'t>(supply: &'t PoolSupply, name: &str, zone: &str, of: CapacityType) -> &'t Offering {
    let instance_type = supply.types.iter().find(|found| found.name == name);
    let mut offerings = instance_type.unwrap().offerings.iter();
    offerings
        .find(|offering| offering.zone == zone && offering.capacity_type == of)
        .unwrap()
}

#[test]
fn six_spot_nodes_or_more_keep_the_shares() {
    let mixed = |count| [web(count), replicas(count / 9, app("db", 3000, 20_000))].concat();
    for zones in [&ZONES[..], &ZONES[1..]] {
        let supply = spot_pool([one_of(FAMILY, &FAMILIES), one_of(keys::ZONE, zones)]);
        let workloads = [6, 7, 8, 13, 40].map(|count| one_per_node("solo", count));
        for pods in workloads
            .into_iter()
            .chain([web(1500), mixed(900), mixed(2500)])
        {
            let snapshot = snapshot([supply.clone()], [pods]);
            let plan = full_plan(&snapshot);
            assert!(plan.nodes.len() >= 6);
            assert_within_shares(&snapshot, &plan);
        }
    }
}

#[test]
fn fewer_nodes_or_a_loosened_pool_buy_the_cheapest_and_the_plan_says_the_difference() {
    let plan_of = |supply, count| full_plan(&snapshot([supply], [one_per_node("solo", count)]));
    let few = plan_of(general_pool(), 5);
    assert_eq!(by_zone(&few, "solo"), [(ZONES[0], 5)].into());
    let cheapest = plan_of(loosened(general_pool()), 30);
    assert_eq!(by_zone(&cheapest, "solo"), [(ZONES[0], 30)].into());
    assert_eq!([few.spot_shares_cost, cheapest.spot_shares_cost], [0.0; 2]);
    let spread = plan_of(general_pool(), 30);
    assert_close(
        spread.spot_shares_cost,
        spread.hourly_cost() - cheapest.hourly_cost(),
    );
    assert!((0.01..0.1).contains(&(spread.spot_shares_cost / cheapest.hourly_cost())));
}

#[test]
fn pods_that_need_a_zone_get_it_and_are_spread_over_types() {
    let mut pods = one_per_node("solo", 12);
    for pod in &mut pods {
        Arc::make_mut(&mut Arc::make_mut(pod).spec).node_selector = only(keys::ZONE, ZONES[2]);
    }
    let snapshot = snapshot([general_pool()], [pods]);
    let plan = full_plan(&snapshot);
    assert_eq!(largest_shares(&snapshot, &plan), (1.0, 1.0 / 3.0));
    assert!(plan.nodes.iter().all(|node| node.fallback_zones.is_empty()));
}

#[test]
fn nodes_that_come_one_at_a_time_even_out_what_is_there() {
    let mut cluster = snapshot([general_pool()], []);
    for (count, pod) in one_per_node("solo", 20).into_iter().enumerate() {
        cluster.pending = vec![pod];
        let plan = full_plan(&cluster);
        if count >= 14 {
            assert_within_shares(&cluster, &plan);
        }
        cluster = carried_out(&cluster, &plan, NodePhase::Ready);
    }
}

#[test]
fn a_node_that_is_too_large_for_any_share_is_cut() {
    let sizes = ["large", "2xlarge", "4xlarge", "8xlarge", "16xlarge"];
    let supply = spot_pool([
        one_of(FAMILY, &FAMILIES),
        one_of("karpenter.k8s.aws/instance-size", &sizes),
    ]);
    let small = snapshot([supply], [one_per_node("solo", 6)]);
    let cluster = Snapshot {
        pending: web(63),
        ..carried_out(&small, &full_plan(&small), NodePhase::Ready)
    };
    assert_within_shares(&cluster, &full_plan(&cluster));
}

#[test]
fn the_zones_that_are_left_in_a_shortage_take_everything() {
    let mut snapshot = snapshot([general_pool()], [one_per_node("solo", 9)]);
    for zone in &ZONES[..2] {
        snapshot.unavailable_offerings.insert(UnavailableOffering {
            zone: Some((*zone).into()),
            ..Default::default()
        });
    }
    assert_eq!(
        by_zone(&full_plan(&snapshot), "solo"),
        [(ZONES[2], 9)].into()
    );
}

#[test]
fn consolidation_moves_no_pod_into_a_crowded_zone() {
    let supply = spot_pool([one_of(FAMILY, &FAMILIES), one_of(keys::ZONE, &ZONES[..2])]);
    let supply = edited(supply, |pool| pool.settings.spot_shares.spot_pool = 1.0);
    let before = snapshot([supply], [one_per_node("solo", 10)]);
    let mut cluster = carried_out(&before, &full_plan(&before), NodePhase::Ready);
    let in_zone = |cluster: &Snapshot, zone: &str| -> Vec<usize> {
        let nodes = cluster.state_nodes.iter().enumerate();
        let nodes = nodes.filter(|(_, node)| node.labels[keys::ZONE] == zone);
        nodes.map(|(position, _)| position).collect()
    };
    let [crowded, other] = [ZONES[0], ZONES[1]].map(|zone| in_zone(&cluster, zone));
    assert_eq!((crowded.len(), other.len()), (6, 4));
    // Each node of the crowded zone has room for one more pod, and the others are full.
    let fill = |cluster: &mut Snapshot, position: usize, millicores| {
        let pods = replicas(1, app(&format!("app-{position}"), millicores, 64));
        Arc::make_mut(&mut cluster.state_nodes[position]).pods = pods;
    };
    crowded.iter().for_each(|at| fill(&mut cluster, *at, 100));
    other.iter().for_each(|at| fill(&mut cluster, *at, 1500));
    Arc::make_mut(&mut cluster.pools[0].pool).limits = [(keys::NODES.into(), 10)].into();
    let remove = |cluster: &Snapshot, position: usize| {
        let name = cluster.state_nodes[position].name.clone();
        let penalties = ChurnPenalties::new();
        let simulator = RemovalSimulator::new(cluster, RemovalOptions::default(), &penalties);
        let removal = simulator.consolidate(&[name]);
        removal.map(|removal| removal.plan.placements[0].state_node.clone())
    };
    assert_eq!(remove(&cluster, other[0]), Err(KeepReason::SpotShares));
    assert!(remove(&cluster, crowded[0]).is_ok());
    // With room in its own zone the node may go, because no more pods are then at risk.
    fill(&mut cluster, other[3], 100);
    assert_eq!(
        remove(&cluster, other[0]),
        Ok(cluster.state_nodes[other[3]].name.clone())
    );
}

#[test]
fn no_spot_fallback_costs_more_than_on_demand_or_has_an_accelerator() {
    let supply = spot_pool([one_of(FAMILY, &["c5", "c6a", "m5", "m6i", "g5", "inf2"])]);
    let plan = full_plan(&snapshot([supply.clone()], [web(1)]));
    let node = &plan.nodes[0];
    let zone = &node.offering.zone;
    let on_demand = offering(&supply, "c6a.large", zone, CapacityType::OnDemand).price;
    let mut expected: Vec<_> = (supply.types.iter().map(|found| found.name.as_str()))
        .filter(|name| {
            ["c5.", "c6a.", "m5.", "m6i."]
                .iter()
                .any(|family| name.starts_with(family))
        })
        .filter(|name| offering(&supply, name, zone, CapacityType::Spot).price <= on_demand)
        .collect();
    expected.sort_unstable();
    assert_eq!(expected.len(), 8);
    assert_eq!(
        itertools::sorted(&node.alternatives).collect::<Vec<_>>(),
        expected
    );
    assert_eq!(node.fallback_zones, ZONES[1..]);
}

#[test]
fn spot_lists_fifteen_types_where_as_many_are_cheap_enough() {
    let supply = with_spot(family_pool("default", &FAMILIES), 0.1, |_| true);
    let plan = full_plan(&snapshot([supply], [web(1)]));
    assert_eq!(plan.nodes[0].alternatives.len(), 15);
}

#[test]
fn min_values_may_list_types_that_cost_more_than_on_demand() {
    let many = Requirement {
        min_values: Some(9),
        ..Requirement::new(keys::INSTANCE_TYPE, Operator::Exists, [""; 0])
    };
    let supply = spot_pool([one_of(FAMILY, &["c6a", "m6a"]), many]);
    let plan = full_plan(&snapshot([supply], [web(1)]));
    assert_eq!(plan.nodes[0].alternatives.len(), 9);
}

#[test]
fn a_pod_that_another_pods_zone_rule_counts_has_no_fallback_zone() {
    let shy = PodSpec {
        anti_affinity: vec![term(keys::ZONE, "web")],
        ..app("shy", 1000, 1024)
    };
    let plan = full_plan(&snapshot([general_pool()], [web(1), replicas(1, shy)]));
    assert_eq!(plan.nodes.len(), 2);
    assert!(plan.nodes.iter().all(|node| node.fallback_zones.is_empty()));
}

#[test]
fn on_demand_lists_fallbacks_within_their_margin() {
    let listed = |margin: f64| {
        let snapshot = snapshot(
            [family_pool("default", &["c5", "c6i", "m5", "r6a"])],
            [web(1)],
        );
        let snapshot = with_settings(snapshot, |settings| settings.fallback_margin = margin);
        let mut listed = full_plan(&snapshot).nodes.remove(0).alternatives;
        listed[..2].sort();
        listed
    };
    assert_eq!(listed(0.0), ["c5.large", "c6i.large"]);
    assert_eq!(listed(0.3), ["c5.large", "c6i.large", "m5.large"]);
    // The default reaches dearer families, and stops short of the next size, which costs double.
    assert_eq!(
        listed(Settings::default().fallback_margin),
        ["c5.large", "c6i.large", "m5.large", "r6a.large"]
    );
    assert_eq!(listed(10.0).len(), 8);
}

#[test]
fn a_floor_in_percent_holds_for_nodes_and_for_cpu() {
    let supply = edited(general_pool(), |pool| {
        pool.settings.on_demand_floor = "30%".parse().unwrap()
    });
    let on_demand = |plan: &Plan, amount: fn(&PlannedNode) -> i64| {
        let nodes = plan.nodes.iter();
        let nodes = nodes.filter(|node| node.offering.capacity_type == CapacityType::OnDemand);
        nodes.map(amount).sum::<i64>() as f64 / plan.nodes.iter().map(amount).sum::<i64>() as f64
    };
    let alike = full_plan(&snapshot([supply.clone()], [one_per_node("solo", 10)]));
    assert_close(on_demand(&alike, |_| 1), 0.3);
    let large = PodSpec {
        anti_affinity: vec![term(keys::HOSTNAME, "solo"), term(keys::HOSTNAME, "large")],
        ..app("large", 15_000, 1024)
    };
    let mixed = full_plan(&snapshot(
        [supply],
        [one_per_node("solo", 6), replicas(6, large)],
    ));
    assert!((0.3..0.45).contains(&on_demand(&mixed, |node| node.allocatable.cpu)));
}
