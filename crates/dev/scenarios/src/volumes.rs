//! Builds workloads whose pods have PersistentVolumeClaims.

use std::sync::Arc;

use joiner_model::{
    AccessMode, NO_PROVISIONER, Object, Owner, Pod, StorageClass, Volume, VolumeClaim,
    VolumeRequest, VolumeTraits, keys,
};
use joiner_sim_memory::Sim;

use crate::WorkloadBuilder;

/// The kind of claim that a workload's pods have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    /// Each pod has an EBS volume of its own.
    Own,
    /// Each pod has a local volume of its own.
    Local,
    /// Each pod has a local volume that is deleted with it.
    EphemeralLocal,
    /// All pods mount one EBS volume.
    Shared(AccessMode),
}

/// Applies a workload with its first pod and that pod's claim, which the other pods copy or share.
pub fn apply_with_claim(sim: &mut Sim, workload: &WorkloadBuilder, kind: Claim) {
    let workload = &workload.0;
    let pod_name = format!("{}-0", workload.name);
    let (class_name, driver) = match kind {
        Claim::Own | Claim::Shared(_) => ("gp3", keys::EBS_DRIVER),
        Claim::Local | Claim::EphemeralLocal => ("local", NO_PROVISIONER),
    };
    let (claim_name, mode) = match kind {
        Claim::Shared(mode) => (format!("shared-{}", workload.name), mode),
        _ => (format!("data-{pod_name}"), AccessMode::ReadWriteOnce),
    };
    let traits = VolumeTraits {
        bytes: 10 << 30,
        access_modes: vec![mode],
        ..VolumeTraits::default()
    };
    let claim = VolumeClaim {
        class_name: Some(class_name.into()),
        request: Arc::new(VolumeRequest {
            traits,
            ..VolumeRequest::default()
        }),
        owner_pod: (kind == Claim::EphemeralLocal).then(|| pod_name.clone()),
        ..VolumeClaim::default()
    };
    let class = StorageClass {
        volume: Volume {
            driver: Some(driver.into()),
            ..Volume::default()
        },
        waits_for_consumer: true,
    };
    let pod = Pod {
        namespace: workload.namespace.clone(),
        name: pod_name,
        owner: Some(Arc::new(Owner {
            kind: workload.kind.clone(),
            name: workload.name.clone(),
        })),
        volume_claims: vec![claim_name.clone()],
        spec: workload.template.clone(),
        ..Pod::default()
    };
    sim.load(vec![
        Object::StorageClass {
            name: class_name.into(),
            class,
        },
        Object::VolumeClaim {
            namespace: workload.namespace.clone(),
            name: claim_name,
            claim,
        },
        Object::Pod(pod.into()),
        Object::Workload(Arc::new(workload.clone())),
    ]);
    sim.scale(&workload.name, workload.replicas);
}
