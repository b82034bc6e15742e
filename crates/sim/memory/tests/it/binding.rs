//! Tests which pods the controller binds itself.

use joiner_model::{ApiCall, Object, Pod, Volume, VolumeClaim};
use joiner_scenarios::*;
use joiner_sim_memory::Sim;

/// Runs one pod with a bound volume until it has a node, and returns whether Joiner bound it. The
/// arguments say which of the three objects need the scheduler.
fn joiner_binds(pod: bool, claim: bool, volume: bool) -> bool {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(pool("default").never_consolidate());
    sim.apply(Object::Volume {
        name: "disk".into(),
        volume: Volume {
            needs_scheduler: volume,
            ..Volume::default()
        },
    });
    sim.apply(Object::VolumeClaim {
        namespace: "default".into(),
        name: "data".into(),
        claim: VolumeClaim {
            volume_name: Some("disk".into()),
            needs_scheduler: claim,
            ..VolumeClaim::default()
        },
    });
    sim.apply(Object::Pod(
        Pod {
            namespace: "default".into(),
            name: "db".into(),
            spec: bare_pod("db").cpu("1").0.template.clone(),
            volume_claims: vec!["data".into()],
            needs_scheduler: pod,
            ..Pod::default()
        }
        .into(),
    ));
    sim.settle();
    assert!(sim.all_running(), "{}", sim.describe());
    assert_eq!(sim.cloud.launches(), 1);
    let mut calls = sim.log.api_calls.iter();
    calls.any(|(_, call)| matches!(call, ApiCall::Bind { .. }))
}

#[test]
fn a_pod_is_left_to_the_scheduler_if_it_or_its_claim_or_its_volume_needs_that() {
    assert!(joiner_binds(false, false, false));
    assert!(!joiner_binds(true, false, false));
    assert!(!joiner_binds(false, true, false));
    assert!(!joiner_binds(false, false, true));
}
