//! Tests the controller with volumes and resource claims that limit where pods can run.

use std::sync::Arc;

use joiner_model::{
    Accelerator, AccessMode, DeviceCount, DeviceRequest, Object, ObjectKey, Pod, PodResourceClaim,
    ResourceClaim,
};
use joiner_scenarios::*;
use joiner_sim_memory::Sim;

fn cluster() -> Sim {
    let mut sim = Sim::selling(&["c6a", "c6id", "g5"], 1);
    sim.apply(pool("default"));
    sim
}

#[test]
fn a_single_pod_claim_costs_one_node_however_many_pods_want_it() {
    let mut sim = cluster();
    let writers = deployment("writer", 3).cpu("1500m");
    apply_with_claim(
        &mut sim,
        &writers,
        Claim::Shared(AccessMode::ReadWriteOncePod),
    );
    sim.settle();
    assert_eq!((sim.cloud.launches(), sim.waiting_pods().len()), (1, 2));
}

#[test]
fn pods_that_share_a_new_disk_do_not_lose_their_room_to_the_pods_of_slower_nodes() {
    for seed in 0..6 {
        let mut sim = Sim::selling(&["c6a"], seed);
        sim.apply(pool("default").types(&["c6a.2xlarge"]));
        sim.apply(deployment("web", 16).cpu("1500m"));
        let writers = deployment("writer", 3).cpu("2");
        apply_with_claim(&mut sim, &writers, Claim::Shared(AccessMode::ReadWriteOnce));
        sim.settle();
        assert!(sim.all_running(), "seed {seed}: {}", sim.describe());
    }
}

#[test]
fn a_node_is_kept_for_a_pod_that_needs_its_local_volume_and_the_room_of_a_placeholder() {
    let mut sim = cluster();
    sim.configure(|settings| settings.priority_cutoff = Some(-10));
    sim.apply(daemon_set("spare").cpu("1500m").priority(-100));
    apply_with_claim(&mut sim, &stateful_set("db", 1).cpu("1"), Claim::Local);
    sim.run_for(mins(5));
    assert!(sim.pods_of("db")[0].ready, "{}", sim.describe());
    assert_eq!(sim.cloud.launches(), 1);
}

#[test]
fn each_local_claim_gets_one_node_with_instance_store_and_keeps_it() {
    let mut sim = cluster();
    apply_with_claim(&mut sim, &stateful_set("db", 2).cpu("100m"), Claim::Local);
    sim.settle();
    assert!(sim.all_running(), "{}", sim.describe());
    assert_eq!(sim.instance_types(), ["c6id.large"; 2]);
    assert_eq!(sim.cloud.launches(), 2);

    sim.delete(&ObjectKey::node(&sim.node_names()[0]));
    sim.settle();
    assert!(sim.all_running(), "{}", sim.describe());
    assert_eq!(sim.cloud.launches(), 3);
}

#[test]
fn a_pod_that_claims_a_gpu_gets_one_and_is_not_moved_off_it() {
    let mut sim = cluster();
    sim.configure(|settings| settings.ignore_resource_claims = false);
    let request = DeviceRequest {
        counts: vec![(Accelerator::NvidiaGpu, DeviceCount::Exactly(1))],
        ..DeviceRequest::default()
    };
    sim.apply(Object::DeviceClass {
        name: "gpu.nvidia.com".into(),
    });
    sim.apply(Object::ResourceClaimTemplate {
        namespace: "default".into(),
        name: "gpu".into(),
        claim: ResourceClaim {
            request: Ok(request),
            allocated: None,
        },
    });
    let train = bare_pod("train")
        .cpu("1")
        .with(|spec| spec.resource_claims = true);
    sim.apply(Object::Pod(Arc::new(Pod {
        namespace: "default".into(),
        name: "train".into(),
        spec: train.0.template.clone(),
        resource_claims: vec![PodResourceClaim {
            claim: None,
            template: Some("gpu".into()),
        }],
        ..Pod::default()
    })));
    sim.settle();
    assert!(sim.all_running(), "{}", sim.describe());
    assert_eq!(sim.instance_types(), ["g5.xlarge"]);
    assert_eq!(sim.cloud.launches(), 1);
}
