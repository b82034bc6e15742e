//! Spot is spread over zones and instance types, and a shortage costs no second NodeClaim.

use std::collections::BTreeMap;

use joiner_model::UnavailableOffering;
use joiner_scenarios::*;

fn spot_cluster() -> Sim {
    let mut sim = Sim::selling(&["c6a", "c6i", "m6a"], 1);
    sim.configure(|settings| settings.gates.spot_to_spot_consolidation = true);
    sim.apply(pool("default").spot());
    sim
}

fn lacking(sim: &mut Sim, zones: &[&str]) {
    let shortages = zones.iter().map(|zone| UnavailableOffering {
        zone: Some((*zone).into()),
        ..UnavailableOffering::default()
    });
    sim.cloud.shortages.extend(shortages);
}

/// Returns the largest share of the nodes' CPU that has the same values of these labels.
fn largest_share(sim: &Sim, labels: &[&str]) -> f64 {
    let mut cpu = BTreeMap::<_, i64>::new();
    for node in sim.cluster().nodes() {
        let values: Vec<_> = labels.iter().map(|key| node.labels[*key].clone()).collect();
        *cpu.entry(values).or_default() += node.capacity.cpu;
    }
    *cpu.values().max().unwrap() as f64 / cpu.values().sum::<i64>() as f64
}

#[test]
fn the_nodes_that_ec2_gives_keep_the_shares_through_consolidation() {
    let mut sim = spot_cluster();
    sim.apply(deployment("web", 18).cpu("1").one_per(keys::HOSTNAME));
    sim.apply(deployment("batch", 18).cpu("2").one_per(keys::HOSTNAME));
    for batch in [18, 0] {
        sim.scale("batch", batch);
        sim.settle();
        assert!(sim.all_running());
        let zone = largest_share(&sim, &[keys::ZONE]);
        let spot_pool = largest_share(&sim, &[keys::ZONE, keys::INSTANCE_TYPE]);
        assert!(zone <= 0.6 && spot_pool <= 1.0 / 3.0, "{}", sim.describe());
    }
}

#[test]
fn a_half_empty_pool_shrinks_in_all_its_zones() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(pool("default").spot());
    let mut nodes = Vec::new();
    // The nodes of the first zone are the fullest, so by cost alone they would be the ones to stay.
    for (zone, pods) in ZONES.into_iter().zip([4, 3, 3]) {
        for _ in 0..8 {
            let node = sim.add_node_with("default", "c6a.2xlarge", zone, |node| {
                node.labels
                    .insert(keys::CAPACITY_TYPE.into(), "spot".into());
            });
            nodes.extend(std::iter::repeat_n(node, pods));
        }
    }
    let nodes: Vec<_> = nodes.iter().map(String::as_str).collect();
    sim.place(deployment("web", 80).cpu("1"), &nodes);
    sim.settle();
    assert_eq!(sim.node_names().len(), 12, "{}", sim.describe());
    assert_eq!(
        largest_share(&sim, &[keys::ZONE]),
        1.0 / 3.0,
        "{}",
        sim.describe()
    );
}

#[test]
fn a_spot_claim_falls_back_to_the_zone_that_has_capacity() {
    let mut sim = spot_cluster();
    lacking(&mut sim, &ZONES[..2]);
    sim.apply(deployment("web", 9).cpu("1").one_per(keys::HOSTNAME));
    sim.expect(secs(20), |sim| sim.cloud.launches() == 9);
    sim.settle();
    assert!(sim.all_running());
    assert_eq!(largest_share(&sim, &[keys::ZONE]), 1.0);
    assert!(sim.log.recorded("InsufficientCapacityError").is_empty());
}

#[test]
fn a_claim_for_a_pod_that_needs_its_zone_stays_there() {
    let mut sim = spot_cluster();
    lacking(&mut sim, &ZONES[..1]);
    sim.apply(deployment("web", 1).select(keys::ZONE, ZONES[0]));
    sim.run_for(mins(2));
    assert_eq!(sim.cloud.launches(), 0);
}
