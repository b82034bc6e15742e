//! Adds random volumes and resource claims to the clusters of `random`.

use std::sync::Arc;

use fastrand::Rng;
use joiner_model::AccessMode::{ReadWriteMany, ReadWriteOnce, ReadWriteOncePod};
use joiner_model::*;

use crate::devices::{add_templates, entry};
use crate::support::{ZONES, only};
use crate::volumes::{Cluster, traits};

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// Gives the pending pods of every third seed claims, and its nodes volumes and devices. Shared
/// claims have the same names in each call, so later pods meet those that earlier ones hold.
pub fn with_claims(seed: u64, snapshot: Snapshot) -> Snapshot {
    if !seed.is_multiple_of(3) {
        return snapshot;
    }
    let rng = &mut Rng::with_seed(seed + snapshot.pending.len() as u64);
    let mut cluster = Cluster::around(snapshot);
    add_templates(&mut cluster.0);
    add_supply(rng, &mut cluster);
    let mut pods = std::mem::take(&mut cluster.0.pending);
    for workload in pods.chunk_by_mut(|a, b| a.owner == b.owner) {
        for _ in 0..rng.usize(..3) {
            add_claim(rng, &mut cluster, workload);
        }
    }
    Snapshot {
        pending: pods,
        ..cluster.0
    }
}

fn add_supply(rng: &mut Rng, cluster: &mut Cluster) {
    let size = |rng: &mut Rng| pick(rng, &[10, 100]);
    let has_zonal_capacity = rng.bool();
    for zone in ZONES {
        if rng.u32(..4) == 0 {
            cluster.free(size(rng), keys::ZONE, zone);
        }
        if has_zonal_capacity {
            cluster.capacity(size(rng), keys::ZONE, zone);
        }
    }
    for node in cluster.0.state_nodes.clone() {
        for _ in 0..rng.usize(..3) {
            cluster.free(size(rng), keys::HOSTNAME, &node.name);
        }
        if rng.bool() {
            cluster.capacity(size(rng), keys::HOSTNAME, &node.name);
        }
        if node.labels.contains_key(keys::GPU_COUNT) && rng.bool() {
            let slice = ResourceSlice {
                accelerator: Accelerator::NvidiaGpu,
                node_name: node.name.clone(),
                devices: rng.u32(..5),
            };
            Arc::make_mut(&mut cluster.0.devices)
                .slices
                .insert(node.name.clone(), slice);
        }
    }
}

/// Gives all pods of a workload one more claim of a random kind.
fn add_claim(rng: &mut Rng, cluster: &mut Cluster, pods: &mut [Arc<Pod>]) {
    let mode = pick(
        rng,
        &[
            ReadWriteOnce,
            ReadWriteOnce,
            ReadWriteMany,
            ReadWriteOncePod,
        ],
    );
    let class = pick(rng, &["ebs", "efs", "lvm", "local", "local"]);
    let gibibytes = pick(rng, &[5, 50]);
    let source = pick(rng, &["gpu", "gpu", "three-gpus", "all-gpus", "shared"]);
    let (kind, read_only) = (rng.u32(..8), rng.bool());
    let spec = Arc::new(PodSpec {
        resource_claims: true,
        ..PodSpec::clone(&pods[0].spec)
    });
    for pod in pods.iter_mut().map(Arc::make_mut) {
        let own = format!("{}-{}", pod.name, pod.volume_claims.len());
        match kind {
            0 | 1 => {
                let name = format!("bound-{mode:?}");
                cluster.bound(&name, mode);
                pod.volume_claims.push(name);
            }
            2 => {
                let name = format!("{class}-{mode:?}");
                cluster.claim(&name, class, traits(gibibytes, mode));
                pod.volume_claims.push(name);
            }
            3 | 4 => {
                cluster.claim(&own, class, traits(gibibytes, ReadWriteOnce));
                pod.volume_claims.push(own);
            }
            5 => {
                let home = rng
                    .choice(&cluster.0.state_nodes)
                    .map(|node| node.name.clone());
                let terms = home.map(|home| only(keys::HOSTNAME, &home));
                cluster.bound(&own, ReadWriteOnce).node_terms.extend(terms);
                pod.volume_claims.push(own);
            }
            6 => {
                let driver = (!read_only).then_some(keys::EBS_DRIVER);
                pod.inline_disks = vec![InlineDisk {
                    id: "disk".into(),
                    read_only,
                    driver,
                }];
            }
            _ => {
                pod.spec = spec.clone();
                pod.resource_claims = vec![entry(source)];
            }
        }
    }
}
