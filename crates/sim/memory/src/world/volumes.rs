//! The life of a volume in the simulator: it is claimed, provisioned or found, attached and
//! detached. Local volumes come and go with their nodes, as with the local static provisioner and
//! its node clean-up.

use std::sync::Arc;

use joiner_model::{
    AccessMode, Kind, NO_PROVISIONER, Node, Object, ObjectKey, Pod, PodResourceClaim, Requirement,
    Selector, Sharing, SignedDuration, Volume, VolumeAttachment, VolumeClaim, VolumeDetails,
    VolumeTraits, keys,
};

use super::Sim;
use crate::scheduler::Filters;

const DETACH: SignedDuration = SignedDuration::from_secs(8);
/// How long after a node is Ready its local volumes appear.
const DISCOVERY: SignedDuration = SignedDuration::from_secs(10);

fn hostname(node: &Node) -> &str {
    node.labels.get(keys::HOSTNAME).unwrap_or(&node.name)
}

fn only_on(key: &str, value: &str) -> Selector {
    Selector(vec![Requirement::equals(key, value)])
}

fn unbound(claim: &VolumeClaim) -> VolumeClaim {
    VolumeClaim {
        class_name: claim.class_name.clone(),
        request: claim.request.clone(),
        owner_pod: claim.owner_pod.clone(),
        ..VolumeClaim::default()
    }
}

impl Sim {
    /// Gives a new pod the claims and inline disks of its workload's sample pod. A
    /// PersistentVolumeClaim that is named after the sample pod is copied, and any other is shared.
    pub(super) fn create_claims(&mut self, pod: &mut Pod) {
        let Some(sample) = self
            .workloads
            .workload_of(pod)
            .and_then(|set| set.sample.clone())
        else {
            return;
        };
        pod.inline_disks.clone_from(&sample.inline_disks);
        pod.resource_claims = (sample.resource_claims.iter())
            .map(|entry| PodResourceClaim {
                claim: entry.shareable().map(str::to_owned),
                template: entry.template.clone(),
            })
            .collect();
        let sample_name = &sample.name;
        for model in &sample.volume_claims {
            let is_own = model.starts_with(&format!("{sample_name}-"))
                || model.ends_with(&format!("-{sample_name}"));
            let name = if is_own {
                model.replacen(sample_name, &pod.name, 1)
            } else {
                model.clone()
            };
            let find = |name: &str| {
                self.cluster
                    .storage
                    .claims
                    .get(&format!("{}/{name}", pod.namespace))
            };
            if let (None, Some(model)) = (find(&name), find(model)) {
                let claim = VolumeClaim {
                    owner_pod: model.owner_pod.as_ref().map(|_| pod.name.clone()),
                    ..unbound(model)
                };
                self.put_claim(&pod.namespace, &name, claim);
            }
            pod.volume_claims.push(name);
        }
    }

    fn put_claim(&mut self, namespace: &str, name: &str, claim: VolumeClaim) {
        self.cluster.put(Object::VolumeClaim {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            claim,
        });
    }

    /// Attaches a pod's volumes to the node that it is about to be bound to. An unbound claim first
    /// gets a free volume or a new one, which is in the node's zone unless it is a file system.
    pub(super) fn attach_volumes(&mut self, pod: &Pod, node: &str) {
        let Some(node) = self
            .cluster
            .node(node)
            .filter(|_| !pod.volume_claims.is_empty())
        else {
            return;
        };
        let storage = &self.cluster.storage;
        let filters = Filters::new(&self.cluster, pod);
        let free = filters
            .and_then(|it| it.claims.free_volumes(&node.labels))
            .unwrap_or_default();
        let mut writes = Vec::new();
        for claim_name in &pod.volume_claims {
            let Ok(mount) = storage.mount(&pod.namespace, claim_name) else {
                continue;
            };
            let found = free.get(claim_name.as_str()).copied();
            let volume_name = match mount.claim.volume_name.as_deref().or(found) {
                Some(name) => name.to_owned(),
                None => format!("pvc-{}-{claim_name}", pod.namespace),
            };
            if !mount.bound {
                // Without a driver and access modes, nothing says that the volume is no disk.
                let is_file_system = mount.sharing == Sharing::Anywhere
                    && mount.volume.driver.is_some()
                    && !mount.claim.request.traits.access_modes.is_empty();
                let provisioned = || Volume {
                    driver: mount.volume.driver.clone(),
                    node_terms: node
                        .labels
                        .get(keys::ZONE)
                        .filter(|_| !is_file_system)
                        .map(|it| only_on(keys::ZONE, it))
                        .into_iter()
                        .collect(),
                    details: Arc::new(VolumeDetails {
                        class_name: mount.claim.class_name.clone().unwrap_or_default(),
                        traits: mount.claim.request.traits.clone(),
                        ..VolumeDetails::default()
                    }),
                    ..Volume::default()
                };
                let volume = Volume {
                    claim: Some(format!("{}/{claim_name}", pod.namespace)),
                    ..found.map_or_else(provisioned, |name| storage.volumes[name].clone())
                };
                writes.push(Object::Volume {
                    name: volume_name.clone(),
                    volume,
                });
                writes.push(Object::VolumeClaim {
                    namespace: pod.namespace.clone(),
                    name: claim_name.clone(),
                    claim: VolumeClaim {
                        volume_name: Some(volume_name.clone()),
                        needs_scheduler: mount.sharing == Sharing::OnePod,
                        ..mount.claim.clone()
                    },
                });
            }
            writes.push(Object::VolumeAttachment(VolumeAttachment {
                name: format!("{volume_name}-{}", node.name),
                node_name: node.name.clone(),
                volume_name: Some(volume_name),
            }));
        }
        for object in writes {
            self.cluster.put(object);
        }
    }

    /// Detaches the volumes that no pod on the node uses any more.
    pub(super) fn detach_later(&mut self, node: String) {
        self.after(DETACH, move |sim| {
            let cluster = &sim.cluster;
            let mut used = Vec::new();
            for pod in cluster.pods_on(&node) {
                let keys = pod
                    .volume_claims
                    .iter()
                    .map(|name| format!("{}/{name}", pod.namespace));
                used.extend(
                    keys.filter_map(|key| Some(&cluster.storage.claims.get(&key)?.volume_name)),
                );
            }
            let is_unused = |object: &&Object| match object {
                Object::VolumeAttachment(it) => {
                    it.node_name == node && !used.contains(&&it.volume_name)
                }
                _ => false,
            };
            let unused: Vec<_> = cluster
                .list(Kind::VolumeAttachment)
                .filter(is_unused)
                .map(Object::key)
                .collect();
            for key in unused {
                sim.cluster.remove(&key);
            }
        });
    }

    /// Gives up the volumes of a deleted pod's ephemeral claims. A local one becomes free again.
    /// The claims stay, unbound, since those of later pods are modelled on them.
    pub(super) fn release_ephemeral_volumes(&mut self, pod: &Pod) {
        for name in &pod.volume_claims {
            let storage = &self.cluster.storage;
            let Some(mount) = (storage.mount(&pod.namespace, name).ok())
                .filter(|mount| mount.bound && mount.claim.owner_pod.as_ref() == Some(&pod.name))
            else {
                continue;
            };
            let volume_name = mount.claim.volume_name.clone().unwrap_or_default();
            let freed = (mount.volume.driver.is_none()).then(|| Volume {
                claim: None,
                ..mount.volume.clone()
            });
            self.put_claim(&pod.namespace, name, unbound(mount.claim));
            match freed {
                Some(volume) => drop(self.cluster.put(Object::Volume {
                    name: volume_name,
                    volume,
                })),
                None => self
                    .cluster
                    .remove(&ObjectKey::global(Kind::Volume, &volume_name)),
            }
        }
    }

    /// Has the instance store of a node that has become Ready appear as one volume in each class of
    /// local volumes, unless the node has some already.
    pub(super) fn discover_local_volumes_later(&mut self, node: &Node) {
        let classes = self.cluster.storage.classes.iter();
        let classes: Vec<_> = classes
            .filter(|(_, class)| class.volume.driver.as_deref() == Some(NO_PROVISIONER))
            .map(|(name, _)| name.clone())
            .collect();
        let size = node
            .labels
            .get(keys::LOCAL_NVME)
            .and_then(|it| it.parse::<i64>().ok());
        let Some(gigabytes) = size.filter(|_| !classes.is_empty()) else {
            return;
        };
        let (name, host) = (node.name.clone(), hostname(node).to_owned());
        self.after(DISCOVERY, move |sim| {
            for class_name in classes {
                let volumes = sim.cluster.storage.volumes.values();
                let of_class = volumes.filter(|it| it.details.class_name == class_name);
                let hosts: Vec<_> = of_class.map(Volume::hostname).collect();
                if !sim.kubelets.is_alive(&name)
                    || sim.cluster.node(&name).is_none()
                    || hosts.iter().any(|it| it.is_none_or(|it| it == host))
                {
                    continue;
                }
                let traits = VolumeTraits {
                    bytes: gigabytes.saturating_mul(1_000_000_000),
                    access_modes: vec![AccessMode::ReadWriteOnce],
                    ..VolumeTraits::default()
                };
                sim.cluster.put(Object::Volume {
                    name: format!("{class_name}-{name}"),
                    volume: Volume {
                        node_terms: vec![only_on(keys::HOSTNAME, &host)],
                        details: Arc::new(VolumeDetails {
                            class_name,
                            traits,
                            ..VolumeDetails::default()
                        }),
                        needs_scheduler: true,
                        ..Volume::default()
                    },
                });
            }
        });
    }

    /// Deletes the local volumes of a node that is gone, and has their claims made anew.
    pub(super) fn clean_up_local_volumes(&mut self, node: &Node) {
        let lost: Vec<_> = (self.cluster.storage.volumes.iter())
            .filter(|(_, volume)| volume.hostname() == Some(hostname(node)))
            .map(|(name, volume)| (name.clone(), volume.claim.clone().unwrap_or_default()))
            .collect();
        for (volume, id) in lost {
            if let Some(((namespace, name), claim)) =
                id.split_once('/').zip(self.cluster.storage.claims.get(&id))
            {
                self.put_claim(namespace, name, unbound(claim));
            }
            self.cluster
                .remove(&ObjectKey::global(Kind::Volume, &volume));
        }
    }
}
