//! Makes random claims, with their volumes and StorageClasses.

use joiner_model::keys;

use super::{Generator, labels};
use crate::case::{
    BETA_ZONE, Claim, EBS_ZONE, InlineDisk, NO_PROVISIONER, Operator, Requirement, StorageClass,
    TRACKED_DRIVER, Volume, VolumeSource, ZONES,
};
use crate::filters::Plugin;

/// A claim that every replica of a workload mounts: the same one, or one each.
pub(super) struct Mount {
    kind: ClaimKind,
    access_mode: &'static str,
    pub is_shared: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum ClaimKind {
    /// It is bound to a volume that any node can reach.
    Network,
    /// It is bound to a volume with a node affinity for a zone.
    Zonal,
    /// It is bound to a volume that names its zones in a label.
    ZoneLabel,
    /// It is bound to a volume on one node, which may be gone.
    Local,
    /// Its volume will be provisioned.
    Dynamic,
    /// Its volume will be provisioned where the driver has capacity left.
    Tracked,
    /// It will be bound to a free local volume, if there is one.
    FreeLocal,
    Immediate,
    Unconfirmed,
    Deleting,
    Missing,
}

impl Generator {
    pub(super) fn inline_disk(&mut self) -> Option<InlineDisk> {
        let id = self.pick(&["disk1", "disk2"]);
        let id = format!("vol-{}{id}", self.case.name);
        match self.rng.u32(..6) {
            _ if !self.uses(Plugin::VolumeRestrictions) => None,
            0 => Some(InlineDisk::Ebs { id }),
            1 | 2 => Some(InlineDisk::Iscsi {
                id,
                read_only: self.rng.bool(),
            }),
            _ => None,
        }
    }

    pub(super) fn mounts(&mut self) -> Vec<Mount> {
        use ClaimKind::*;
        let mut kinds = Vec::new();
        if self.uses(Plugin::VolumeBinding) {
            let sound = [Network, Zonal, Zonal, Local, Dynamic, Tracked, FreeLocal];
            let kinds_of_fault = [Immediate, Unconfirmed, Deleting, Missing];
            kinds.push(
                self.maybe(6, |it| it.pick(&kinds_of_fault))
                    .unwrap_or_else(|| self.pick(&sound)),
            );
        }
        if self.uses(Plugin::VolumeZone) {
            kinds.push(ZoneLabel);
        }
        if self.uses(Plugin::NodeVolumeLimits) {
            kinds.extend(self.few(|it| it.pick(&[Zonal, Dynamic])));
        }
        let mut mounts: Vec<_> = kinds
            .into_iter()
            .map(|kind| Mount {
                kind,
                access_mode: if kind == Network {
                    "ReadWriteMany"
                } else {
                    "ReadWriteOnce"
                },
                is_shared: self.one_in(4),
            })
            .collect();
        if self.uses(Plugin::VolumeRestrictions) && self.rng.bool() {
            let kind = self.pick(&[Zonal, Dynamic]);
            mounts.push(Mount {
                kind,
                access_mode: "ReadWriteOncePod",
                is_shared: !self.one_in(3),
            });
        }
        mounts
    }

    /// Adds a claim unless it is there already, and returns its name.
    pub(super) fn add_claim(&mut self, name: String, namespace: &str, mount: &Mount) -> String {
        if mount.kind == ClaimKind::Missing || self.case.claim(&name).is_some() {
            return name;
        }
        let volume = self.bound_volume(mount.kind).map(|volume| Volume {
            name: name.clone(),
            gibibytes: 20,
            ..volume
        });
        let claim = Claim {
            name: name.clone(),
            namespace: namespace.to_owned(),
            access_mode: mount.access_mode.to_owned(),
            gibibytes: self.pick(&[5, 5, 20]),
            class: if volume.is_some() {
                String::new()
            } else {
                self.add_class(mount.kind)
            },
            volume: volume.as_ref().map(|volume| volume.name.clone()),
            unconfirmed: mount.kind == ClaimKind::Unconfirmed,
            deleting: mount.kind == ClaimKind::Deleting,
        };
        self.case.volumes.extend(volume);
        self.case.claims.push(claim);
        name
    }

    fn bound_volume(&mut self, kind: ClaimKind) -> Option<Volume> {
        let mut volume = Volume::default();
        match kind {
            ClaimKind::Network => volume.source = VolumeSource::Nfs,
            ClaimKind::Zonal | ClaimKind::Unconfirmed | ClaimKind::Deleting => {
                let key = self.pick(&[keys::ZONE, EBS_ZONE]);
                volume.node_terms =
                    self.few(|it| vec![Requirement::new(key, Operator::In, &[it.likely_zone()])]);
            }
            ClaimKind::ZoneLabel => {
                let zones = self.few(Self::likely_zone).join("__");
                volume.labels = labels(&[(self.pick(&[keys::ZONE, BETA_ZONE]), &zones)]);
                let term = self.maybe(4, |it| {
                    vec![Requirement::new(keys::ZONE, Operator::In, &it.some(&ZONES))]
                });
                volume.node_terms.extend(term);
            }
            ClaimKind::Local => volume = self.local_volume(),
            _ => return None,
        }
        Some(volume)
    }

    /// Favours the zone of the first node, so that volumes meet there.
    fn likely_zone(&mut self) -> &'static str {
        let first = self
            .case
            .nodes
            .first()
            .and_then(|node| node.label(keys::ZONE));
        let first = ZONES.into_iter().find(|zone| Some(*zone) == first);
        first
            .filter(|_| self.rng.bool())
            .unwrap_or_else(|| self.pick(&ZONES))
    }

    fn local_volume(&mut self) -> Volume {
        let node = self
            .case
            .nodes
            .get(self.rng.usize(..=self.case.nodes.len()));
        let hostname = node
            .and_then(|node| node.label(keys::HOSTNAME))
            .unwrap_or("gone");
        Volume {
            source: VolumeSource::Local,
            node_terms: vec![vec![Requirement::new(
                keys::HOSTNAME,
                Operator::In,
                &[hostname],
            )]],
            ..Volume::default()
        }
    }

    /// Adds the StorageClass for a kind of unbound claim unless it is there already, and returns its
    /// name.
    fn add_class(&mut self, kind: ClaimKind) -> String {
        let (suffix, provisioner) = match kind {
            ClaimKind::Tracked => ("tracked", TRACKED_DRIVER),
            ClaimKind::FreeLocal => ("local", NO_PROVISIONER),
            ClaimKind::Immediate => ("immediate", keys::EBS_DRIVER),
            _ => ("ebs", keys::EBS_DRIVER),
        };
        let name = self.name(suffix);
        if self.case.classes.iter().any(|class| class.name == name) {
            return name;
        }
        let mut class = StorageClass {
            name: name.clone(),
            provisioner: provisioner.to_owned(),
            binds_immediately: kind == ClaimKind::Immediate,
            ..StorageClass::default()
        };
        match kind {
            // Where a large claim fits, all claims fit together.
            ClaimKind::Tracked => {
                let zones = self.some(&ZONES).into_iter();
                class.capacities = zones
                    .map(|zone| (zone.to_owned(), self.pick(&[1, 500, 500])))
                    .collect();
            }
            ClaimKind::FreeLocal => {
                for index in 0..self.rng.usize(..4) {
                    let volume = Volume {
                        name: format!("{name}{index}"),
                        class: name.clone(),
                        gibibytes: self.pick(&[10, 30]),
                        ..self.local_volume()
                    };
                    self.case.volumes.push(volume);
                }
            }
            _ if self.rng.bool() => {
                class.zones = self.some(&ZONES).into_iter().map(str::to_owned).collect()
            }
            _ => {}
        }
        self.case.classes.push(class);
        name
    }
}
