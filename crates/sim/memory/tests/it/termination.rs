//! Edge cases of draining a deleted node: its deadline, and where its pods may go.

use joiner_model::{ApiCall, ApiError, Kind, ObjectKey, UnavailableOffering};
use joiner_scenarios::*;

/// The API server refuses to delete the NodeClaim for three minutes, which must not come off the
/// grace period.
#[test]
fn a_grace_period_runs_from_when_the_deletion_is_stored() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(
        pool("default")
            .termination_grace(mins(10))
            .never_consolidate(),
    );
    let node = sim.add_node("default", "c6a.large", ZONES[0]);
    sim.place(deployment("protected", 1).do_not_disrupt(), &[&node]);
    sim.settle();

    let outage_ends = sim.now() + mins(3);
    sim.intercept_api(move |now, call| match call {
        ApiCall::Delete { key, .. } if key.kind == Kind::NodeClaim && now < outage_ends => {
            Some(Err(ApiError::Failed("timeout".into())))
        }
        _ => None,
    });
    sim.delete(&ObjectKey::node(&node));
    sim.expect(mins(6), |sim| {
        sim.cluster().claims().any(|claim| claim.deleted.is_some())
    });
    let stored = sim.now();
    assert!(stored >= outage_ends);

    sim.expect(mins(15), |sim| sim.log.evictions == 1);
    // The pod is deleted 30 seconds before the deadline, which leaves it its own grace period.
    let waited = sim.now().duration_since(stored);
    assert!(
        (secs(569)..=secs(571)).contains(&waited),
        "the pod was deleted after {waited:#}"
    );
    sim.settle();
}

/// Two pods must share a zone. One is Pending, and a PodDisruptionBudget holds the other on a
/// deleted node until the Pending one runs. kube-scheduler puts that pod only in the old node's
/// zone, so both must wait for capacity there. A nomination of the running pod to another zone
/// would leave the Pending one without a plan for ever.
#[test]
fn a_pod_on_a_draining_node_keeps_its_zone_while_a_pod_with_affinity_to_it_is_pending() {
    for zone in ZONES {
        let mut sim = Sim::selling(&["c6a"], 1);
        sim.apply(pool("default").never_consolidate());
        let node = sim.add_node("default", "c6a.large", zone);
        // Free room in the other zones tempts the planner to move the pair there.
        for other in ZONES.into_iter().filter(|other| *other != zone) {
            sim.add_node("default", "c6a.xlarge", other);
        }
        sim.place(
            deployment("pair", 1).cpu("1500m").near("pair", keys::ZONE),
            &[&node],
        );
        sim.apply(pdb("pair").min_available(1));
        sim.settle();

        let zone_name = Some(zone.to_owned());
        sim.cloud.shortages.push(UnavailableOffering {
            zone: zone_name,
            ..UnavailableOffering::default()
        });
        sim.scale("pair", 2);
        sim.delete(&ObjectKey::node(&node));
        sim.run_for(mins(2));
        let nominations = sim.log.recorded("Nominated");
        let elsewhere = nominations
            .iter()
            .find(|event| event.message.contains("node/"));
        assert_eq!(
            elsewhere, None,
            "a pod is nominated to a node outside {zone}"
        );

        sim.cloud.shortages.clear();
        sim.settle();
        assert!(
            sim.all_running() && sim.cluster().node(&node).is_none(),
            "{zone}: {}",
            sim.describe()
        );
        for pod in sim.pods_of("pair") {
            let home = sim.cluster().node(pod.node_name.as_ref().unwrap()).unwrap();
            assert_eq!(home.labels[keys::ZONE], zone, "{}", sim.describe());
        }
    }
}

/// kube-scheduler may bind a pod until it sees the taint, and that pod's watch event takes time too.
#[test]
fn the_shortest_drain_runs_from_when_the_taint_is_stored() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(pool("default").never_consolidate());
    let name = sim.add_node("default", "c6a.large", ZONES[0]);
    sim.run_for(mins(1));
    let node = sim.cluster().node(&name).unwrap();
    let claim = ObjectKey::claim(&sim.cluster().claim_of(node).unwrap().name);
    let mut first_try = None;
    sim.intercept_api(move |now, call| match call {
        ApiCall::Patch { key, .. } if key.kind == Kind::Node => {
            let is_down = now.duration_since(*first_try.get_or_insert(now)) < secs(10);
            is_down.then(|| Err(ApiError::Failed("timeout".into())))
        }
        _ => None,
    });
    sim.delete(&claim);
    sim.expect(mins(1), |sim| {
        !sim.cluster().node(&name).unwrap().taints.is_empty()
    });
    sim.run_for(secs(4));
    assert!(!sim.is_silent(&name), "{}", sim.story());
    sim.expect(mins(2), |sim| sim.cluster().node(&name).is_none());
}
