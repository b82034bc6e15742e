//! kube-scheduler's filters for volumes and resource claims: VolumeRestrictions, VolumeBinding,
//! VolumeZone, NodeVolumeLimits and DynamicResources.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::{Accelerator, DeviceCount, DeviceRequest, Labels, Mount, Pod, Sharing, Volume};

use super::filter::any_term;
use crate::cluster::{NodeInfo, SimCluster};

/// A pod's claims, looked up once and then checked against each node.
pub struct ClaimFilter<'a> {
    cluster: &'a SimCluster,
    pod: &'a Pod,
    mounts: Vec<(&'a str, Mount<'a>)>,
}

impl<'a> ClaimFilter<'a> {
    /// Returns `None` if one of the pod's PersistentVolumeClaims rules out every node.
    pub fn new(cluster: &'a SimCluster, pod: &'a Pod) -> Option<Self> {
        let mut mounts = Vec::new();
        for name in &pod.volume_claims {
            let mount = cluster.storage.mount(&pod.namespace, name).ok()?;
            let mut bound = cluster.node_infos().flat_map(|info| info.pods.values());
            if mount.sharing == Sharing::OnePod
                && bound.any(|it| it.namespace == pod.namespace && it.volume_claims.contains(name))
            {
                return None;
            }
            mounts.push((name.as_str(), mount));
        }
        Some(Self {
            cluster,
            pod,
            mounts,
        })
    }

    pub fn pass(&self, info: &NodeInfo) -> bool {
        self.mounts
            .iter()
            .all(|(_, mount)| self.can_reach(info, mount))
            && self.free_volumes(&info.node.labels).is_some()
            && !self.has_disk_conflict(info)
            && self.attachments_fit(info)
            && self.devices_fit(info)
    }

    fn can_reach(&self, info: &NodeInfo, mount: &Mount) -> bool {
        let storage = &self.cluster.storage;
        let (claim, labels) = (mount.claim, &info.node.labels);
        let bytes = claim.request.traits.bytes;
        let mut capacities = (storage.capacities.values())
            .filter(|it| Some(&it.class_name) == claim.class_name.as_ref());
        any_term(&mount.volume.node_terms, labels)
            && (mount.bound
                || claim
                    .selected_node
                    .as_ref()
                    .is_none_or(|it| *it == info.node.name))
            && (bytes == 0
                || !storage.needs_capacity(mount)
                || capacities.any(|it| it.largest_volume >= bytes && it.nodes.matches(labels)))
    }

    /// Returns the name of the volume that each claim without a provisioner would get on a node,
    /// by the claim's name. The smallest claim chooses first, and takes the smallest that will do.
    pub fn free_volumes(&self, labels: &Labels) -> Option<BTreeMap<&'a str, &'a str>> {
        let mut claims: Vec<_> = self
            .mounts
            .iter()
            .filter(|(_, it)| it.needs_free_volume())
            .collect();
        claims.sort_by_key(|(_, mount)| mount.claim.request.traits.bytes);
        let mut chosen = BTreeMap::new();
        for (name, Mount { claim, .. }) in claims {
            let id = format!("{}/{name}", self.pod.namespace);
            let is_offered = |volume: &Volume| {
                Some(&volume.details.class_name) == claim.class_name.as_ref()
                    && !(volume.spent || volume.deleting)
                    && volume.claim.as_ref().is_none_or(|claim| *claim == id)
                    && volume.satisfies(&claim.request)
                    && any_term(&volume.node_terms, labels)
            };
            let (volume, _) = (self.cluster.storage.volumes.iter())
                .filter(|(name, it)| is_offered(it) && !chosen.values().any(|own| own == name))
                .min_by_key(|(_, it)| (it.claim.is_none(), it.details.traits.bytes))?;
            chosen.insert(*name, volume.as_str());
        }
        Some(chosen)
    }

    fn has_disk_conflict(&self, info: &NodeInfo) -> bool {
        self.pod.inline_disks.iter().any(|disk| {
            let mut used = info.pods.values().flat_map(|pod| &pod.inline_disks);
            used.any(|other| other.id == disk.id && !(other.read_only && disk.read_only))
        })
    }

    /// Lists a pod's attachments, each as its driver and two words that tell it from the others.
    fn attachments<'p>(&'p self, pod: &'p Pod) -> impl Iterator<Item = [&'p str; 3]> {
        let claims = pod.volume_claims.iter().filter_map(|name| {
            let driver = self.cluster.storage.driver_of(&pod.namespace, name)?;
            Some([driver, pod.namespace.as_str(), name.as_str()])
        });
        claims.chain(
            pod.inline_disks
                .iter()
                .filter_map(|it| Some([it.driver?, "", it.id.as_str()])),
        )
    }

    /// A volume that the node has attached already passes, even if the node is over its limit.
    fn attachments_fit(&self, info: &NodeInfo) -> bool {
        let own: BTreeSet<_> = self.attachments(self.pod).collect();
        if own.is_empty() {
            return true;
        }
        let attached: BTreeSet<_> = info
            .pods
            .values()
            .flat_map(|pod| self.attachments(pod))
            .collect();
        own.difference(&attached).all(|[driver, ..]| {
            let count = own
                .union(&attached)
                .filter(|[other, ..]| other == driver)
                .count();
            info.volume_limits
                .get(*driver)
                .is_none_or(|limit| count <= *limit as usize)
        })
    }

    /// Lists what a pod's resource claims ask for, each with the name under which others may share
    /// it. Claims that Joiner does not plan for are left out.
    fn device_requests<'p>(
        &'p self,
        pod: &'p Pod,
    ) -> impl Iterator<Item = (Option<(&'p str, &'p str)>, &'p DeviceRequest)> {
        pod.resource_claims.iter().filter_map(|entry| {
            let claim = self.cluster.devices.current(&pod.namespace, entry)?;
            let name = entry.shareable().map(|name| (pod.namespace.as_str(), name));
            Some((name, claim.request.as_ref().ok()?))
        })
    }

    /// Every node is taken to have a driver that lists the devices of its instance type.
    fn devices_fit(&self, info: &NodeInfo) -> bool {
        let labels = &info.node.labels;
        let own: Vec<_> = self.device_requests(self.pod).collect();
        let is_allocated_elsewhere = |name| {
            let others = self
                .cluster
                .node_infos()
                .filter(|it| it.node.name != info.node.name);
            (others.flat_map(|it| it.pods.values())).any(|pod| {
                self.device_requests(pod)
                    .any(|(other, _)| other == Some(name))
            })
        };
        let has_enough = |&(kind, _): &(Accelerator, DeviceCount)| {
            let installed = kind.installed(|key| labels.get(key).map(String::as_str));
            let pods = info.pods.values().map(|pod| &**pod).chain([self.pod]);
            let mut seen = BTreeSet::new();
            let requests = (pods.flat_map(|pod| self.device_requests(pod)))
                .filter(|(name, _)| name.is_none_or(|name| seen.insert(name)));
            let counts = requests
                .flat_map(|(_, it)| &it.counts)
                .filter(|(it, _)| *it == kind);
            let devices = counts.map(|(_, count)| match count {
                DeviceCount::Exactly(count) => u64::from(*count),
                DeviceCount::All => u64::from(installed.max(1)),
            });
            devices.sum::<u64>() <= installed.into()
        };
        own.iter().all(|(name, request)| {
            request.node_selector.matches(labels)
                && !name.is_some_and(is_allocated_elsewhere)
                && request.counts.iter().all(has_enough)
        })
    }
}
