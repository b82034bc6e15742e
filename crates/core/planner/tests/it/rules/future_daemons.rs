//! Affinity and anti-affinity over zones for the DaemonSet pods that new nodes bring.

use std::sync::Arc;

use joiner_model::*;

use super::rearranging::{avoiding, in_zones};
use crate::support::*;

fn on_family(spec: PodSpec, family: &str) -> PodSpec {
    PodSpec {
        node_selector: only(FAMILY, family),
        ..spec
    }
}

fn near_agent(spec: PodSpec) -> PodSpec {
    PodSpec {
        affinity: vec![term(keys::ZONE, "agent")],
        ..spec
    }
}

fn with_agent(mut snapshot: Snapshot, agent: PodSpec) -> Snapshot {
    snapshot.daemon_sets.push(DaemonSet {
        namespace: "default".into(),
        ..daemon(agent)
    });
    snapshot
}

/// Returns a cluster with one pod that needs an m5, which is where the agent runs.
fn with_m5_pod(zones: &[&str], web: PodSpec, agent: PodSpec) -> Snapshot {
    let other = on_family(app("other", 100, 128), "m5");
    let pods = [replicas(2, on_family(web, "c6a")), replicas(1, other)];
    with_agent(snapshot([in_zones(zones)], pods), on_family(agent, "m5"))
}

#[test]
fn a_pod_that_needs_a_daemon_in_its_zone_gets_a_node_that_runs_it() {
    let web = replicas(1, near_agent(app("web", 100, 128)));
    let cluster = snapshot([in_zones(&ZONES)], [web]);
    let agent = app("agent", 100, 128);
    assert_eq!(
        types(&full_plan(&with_agent(cluster.clone(), agent.clone()))),
        ["c6a.large"]
    );
    assert_eq!(
        types(&full_plan(&with_agent(cluster, on_family(agent, "m5")))),
        ["m5.large"]
    );
}

#[test]
fn the_daemon_of_another_new_node_satisfies_an_affinity() {
    let web = near_agent(app("web", 100, 128));
    let plan = full_plan(&with_m5_pod(&ZONES, web, app("agent", 100, 128)));
    assert!(
        by_zone(&plan, "web")
            .keys()
            .eq(by_zone(&plan, "other").keys())
    );
}

#[test]
fn no_new_node_brings_a_daemon_into_the_zone_of_a_pod_that_must_avoid_it() {
    let (web, agent) = (app("web", 100, 128), app("agent", 100, 128));
    for (web, agent) in [
        (avoiding(web.clone(), "agent"), agent.clone()),
        (web, avoiding(agent, "web")),
    ] {
        let cluster = with_m5_pod(&ZONES[..2], web.clone(), agent.clone());
        let mut together = full_plan(&cluster);
        let offering = together.nodes[0].offering.clone();
        assert_ne!(together.nodes[1].offering.zone, offering.zone);
        together.nodes[1].offering.zone = offering.zone;
        together.nodes[1].offering.zone_id = offering.zone_id;
        let faults = joiner_verify::check(&cluster, &together);
        let rules = Vec::from_iter(faults.into_iter().map(|fault| fault.rule));
        assert_eq!(
            rules,
            [joiner_verify::Rule::AntiAffinity(keys::ZONE.into())]
        );

        let crowded = plan(&with_m5_pod(&ZONES[..1], web, agent));
        assert!(
            left(&crowded).1.contains("DaemonSet"),
            "{:?}",
            crowded.unplaced
        );
    }
}

#[test]
fn a_booting_node_counts_with_the_daemons_that_it_awaits() {
    for zone in &ZONES[..2] {
        let web = avoiding(app("web", 100, 128), "agent");
        let mut cluster = with_m5_pod(&ZONES[..2], web, app("agent", 100, 128));
        cluster.pending.pop();
        cluster.state_nodes.push(Arc::new(StateNode {
            name: "booting".into(),
            state: NodePhase::Booting,
            labels: [(FAMILY, "m5"), (keys::ZONE, zone)]
                .map(|(key, value)| (key.into(), value.into()))
                .into(),
            ..StateNode::default()
        }));
        assert!(!by_zone(&full_plan(&cluster), "web").contains_key(zone));
    }
}
