//! The plugins `VolumeRestrictions`, `NodeVolumeLimits`, `VolumeBinding` and `VolumeZone`.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::keys;

use super::Cluster;
use crate::case::{
    Claim, InlineDisk, NO_PROVISIONER, Node, Pod, StorageClass, TRACKED_DRIVER, Volume,
    VolumeSource,
};

impl Cluster<'_> {
    pub(super) fn has_no_volume_conflict(&self, pod: &Pod, node: usize) -> bool {
        let is_free = |claim: &Claim| {
            claim.access_mode != "ReadWriteOncePod" || self.users_of(claim).next().is_none()
        };
        self.case.claims_of(pod).all(is_free)
            && !self.pods_on(node).any(|other| disks_conflict(pod, other))
    }

    /// Returns whether the pod's disks can reach the node, and are attached to no other. kube-scheduler
    /// does not ask, but the pod would never start.
    pub fn can_mount(&self, pod: &Pod, node: usize) -> bool {
        let is_here = |claim: &Claim| {
            claim.access_mode == "ReadWriteMany" || self.users_of(claim).all(|there| there == node)
        };
        let mut volumes = self
            .case
            .claims_of(pod)
            .filter_map(|claim| self.case.volume_of(claim));
        (self.nodes[node].label(keys::ZONE).is_some()
            || volumes.all(|volume| volume.labels.is_empty()))
            && self.case.claims_of(pod).all(is_here)
            && !self
                .pods
                .iter()
                .any(|(other, _)| disks_conflict(pod, other))
    }

    /// Returns the node of each pod that mounts a claim.
    fn users_of(&self, claim: &Claim) -> impl Iterator<Item = usize> {
        let users = self
            .pods
            .iter()
            .filter(|(pod, _)| pod.claims.contains(&claim.name));
        users.map(|(_, node)| *node)
    }

    pub(super) fn can_attach(&self, pod: &Pod, node: usize) -> bool {
        let wanted: BTreeSet<_> = self.ebs_volumes(pod).collect();
        let attached: BTreeSet<_> = self
            .pods_on(node)
            .flat_map(|other| self.ebs_volumes(other))
            .collect();
        wanted.is_subset(&attached) || wanted.union(&attached).count() <= self.nodes[node].ebs_limit
    }

    fn ebs_volumes<'p>(&'p self, pod: &'p Pod) -> impl Iterator<Item = &'p String> {
        let is_ebs = |claim: &&Claim| match self.case.volume_of(claim) {
            Some(volume) => volume.source == VolumeSource::Ebs,
            None => self
                .case
                .class_of(claim)
                .is_some_and(|class| class.provisioner == keys::EBS_DRIVER),
        };
        let inline = match &pod.template.disk {
            Some(InlineDisk::Ebs { id }) => Some(id),
            _ => None,
        };
        self.case
            .claims_of(pod)
            .filter(is_ebs)
            .map(|claim| &claim.name)
            .chain(inline)
    }

    pub(super) fn can_bind_claims(&self, pod: &Pod, position: usize) -> bool {
        let node = self.nodes[position];
        let can_bind = |claim: &Claim| {
            if claim.volume.is_some() {
                return self
                    .case
                    .volume_of(claim)
                    .is_some_and(|volume| node.meets_any(&volume.node_terms));
            }
            // The first pod of an unbound claim decides its node.
            self.users_of(claim).all(|there| there == position)
                && self.case.class_of(claim).is_some_and(|class| {
                    !class.binds_immediately
                        && match class.provisioner.as_str() {
                            NO_PROVISIONER => self.has_free_volumes(class, pod, position),
                            _ => can_provision(class, claim, node),
                        }
                })
        };
        pod.claims.iter().all(|name| {
            self.case
                .claim(name)
                .is_some_and(|claim| !claim.deleting && !claim.unconfirmed && can_bind(claim))
        })
    }

    /// Returns whether the free volumes of a node are enough for its unbound claims and the pod's.
    fn has_free_volumes(&self, class: &StorageClass, pod: &Pod, node: usize) -> bool {
        let is_free = |volume: &&Volume| {
            volume.class == class.name
                && self.nodes[node].meets_any(&volume.node_terms)
                && !self
                    .case
                    .claims
                    .iter()
                    .any(|claim| claim.volume.as_ref() == Some(&volume.name))
        };
        let free = self.case.volumes.iter().filter(is_free);
        let mut wanted = BTreeMap::new();
        for user in self.pods_on(node).chain([pod]) {
            let unbound = self
                .case
                .claims_of(user)
                .filter(|claim| claim.volume.is_none() && claim.class == class.name);
            wanted.extend(unbound.map(|claim| (&claim.name, claim.gibibytes)));
        }
        // Each claim takes the smallest volume that is large enough, so their order is of no account.
        wanted.values().all(|size| {
            wanted.values().filter(|other| *other >= size).count()
                <= free
                    .clone()
                    .filter(|volume| volume.gibibytes >= *size)
                    .count()
        })
    }

    pub(super) fn is_in_volume_zones(&self, pod: &Pod, node: &Node) -> bool {
        let zone = node.label(keys::ZONE);
        let is_anywhere = zone.is_none() && node.label(keys::REGION).is_none();
        let volumes = self
            .case
            .claims_of(pod)
            .filter_map(|claim| self.case.volume_of(claim));
        let mut labels = volumes.flat_map(|volume| volume.labels.values());
        is_anywhere || labels.all(|zones| zones.split("__").any(|own| Some(own) == zone))
    }
}

fn can_provision(class: &StorageClass, claim: &Claim, node: &Node) -> bool {
    let zone = node.labels.get(keys::ZONE);
    let capacity = zone.and_then(|zone| class.capacities.get(zone));
    (class.zones.is_empty() || zone.is_some_and(|zone| class.zones.contains(zone)))
        && (class.provisioner != TRACKED_DRIVER
            || capacity.is_some_and(|left| *left >= claim.gibibytes))
}

fn disks_conflict(a: &Pod, b: &Pod) -> bool {
    match (&a.template.disk, &b.template.disk) {
        (Some(InlineDisk::Ebs { id }), Some(InlineDisk::Ebs { id: other })) => id == other,
        (
            Some(InlineDisk::Iscsi { id, read_only }),
            Some(InlineDisk::Iscsi {
                id: other,
                read_only: too,
            }),
        ) => id == other && !(*read_only && *too),
        _ => false,
    }
}
