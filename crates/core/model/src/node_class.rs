//! EC2NodeClasses. The spec and status read and write Karpenter's JSON through serde.

mod kubelet;
mod spec;

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use kubelet::*;
pub use spec::*;

use crate::{Conditions, Labels, Requirement};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodeClass {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub annotations: Labels,
    pub deleted: Option<Timestamp>,
    /// It carries the termination finalizer.
    pub finalizer: bool,
    pub other_finalizers: Vec<String>,
    pub spec: NodeClassSpec,
    pub status: NodeClassStatus,
}

impl NodeClass {
    /// The conditions that `Ready` sums up.
    pub const CONDITIONS: [&str; 7] = [
        Self::AMIS_READY,
        Self::SUBNETS_READY,
        Self::SECURITY_GROUPS_READY,
        Self::INSTANCE_PROFILE_READY,
        Self::RESERVATIONS_READY,
        Self::PLACEMENT_GROUP_READY,
        Self::VALIDATION_SUCCEEDED,
    ];
    pub const AMIS_READY: &str = "AMIsReady";
    pub const SUBNETS_READY: &str = "SubnetsReady";
    pub const SECURITY_GROUPS_READY: &str = "SecurityGroupsReady";
    pub const INSTANCE_PROFILE_READY: &str = "InstanceProfileReady";
    pub const RESERVATIONS_READY: &str = "CapacityReservationsReady";
    pub const PLACEMENT_GROUP_READY: &str = "PlacementGroupReady";
    pub const VALIDATION_SUCCEEDED: &str = "ValidationSucceeded";

    /// `amiFamily`, else the alias's family, else AL2023.
    pub fn family(&self) -> ImageFamily {
        self.spec.ami_family.or_else(|| self.alias().map(|(family, _)| family)).unwrap_or_default()
    }

    /// The family and version of an `alias` term such as `al2023@latest`.
    pub fn alias(&self) -> Option<(ImageFamily, &str)> {
        let (name, version) =
            self.spec.ami_selector_terms.iter().find_map(|term| term.alias.as_deref())?.split_once('@')?;
        Some((ImageFamily::from_alias(name)?, version))
    }

    /// The class's own disks, or else its family's.
    pub fn disks(&self) -> Vec<BlockDeviceMapping> {
        if !self.spec.block_device_mappings.is_empty() {
            return self.spec.block_device_mappings.clone();
        }
        let disk = |&(device, gibibytes): &(&str, i64)| BlockDeviceMapping {
            device_name: Some(device.to_owned()),
            ebs: Some(Ebs {
                volume_size: Some(VolumeSize(gibibytes << 30)),
                volume_type: Some("gp3".to_owned()),
                encrypted: Some(true),
                ..Ebs::default()
            }),
            root_volume: false,
        };
        self.family().default_disks().iter().map(disk).collect()
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ImageFamily {
    #[serde(rename = "AL2")]
    Al2,
    #[default]
    #[serde(rename = "AL2023")]
    Al2023,
    Bottlerocket,
    Windows2019,
    Windows2022,
    Windows2025,
    Custom,
}

impl ImageFamily {
    /// From the part of an alias before its `@`.
    pub fn from_alias(name: &str) -> Option<Self> {
        [Self::Al2, Self::Al2023, Self::Bottlerocket, Self::Windows2019, Self::Windows2022, Self::Windows2025]
            .into_iter()
            .find(|family| family.as_str().to_lowercase() == name)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Al2 => "AL2",
            Self::Al2023 => "AL2023",
            Self::Bottlerocket => "Bottlerocket",
            Self::Windows2019 => "Windows2019",
            Self::Windows2022 => "Windows2022",
            Self::Windows2025 => "Windows2025",
            Self::Custom => "Custom",
        }
    }

    pub fn is_windows(self) -> bool {
        self.windows_build().is_some()
    }

    pub fn windows_build(self) -> Option<&'static str> {
        match self {
            Self::Windows2019 => Some("10.0.17763"),
            Self::Windows2022 => Some("10.0.20348"),
            Self::Windows2025 => Some("10.0.26100"),
            _ => None,
        }
    }

    /// Device names with sizes in GiB. The last one holds pods' storage.
    pub fn default_disks(self) -> &'static [(&'static str, i64)] {
        match self {
            Self::Al2 | Self::Al2023 => &[("/dev/xvda", 20)],
            Self::Bottlerocket => &[("/dev/xvda", 4), ("/dev/xvdb", 20)],
            Self::Windows2019 | Self::Windows2022 | Self::Windows2025 => &[("/dev/sda1", 50)],
            Self::Custom => &[],
        }
    }
}

impl fmt::Display for ImageFamily {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct NodeClassStatus {
    pub subnets: Vec<Subnet>,
    pub security_groups: Vec<SecurityGroup>,
    /// Newest first.
    pub amis: Vec<Image>,
    pub instance_profile: Option<String>,
    pub capacity_reservations: Vec<CapacityReservation>,
    /// Not read or written by serde.
    #[serde(skip)]
    pub conditions: Conditions,
}

impl NodeClassStatus {
    /// The image that a machine with these labels boots.
    pub fn image_for(&self, labels: &Labels) -> Option<&Image> {
        self.amis.iter().find(|image| image.requirements.iter().all(|requirement| requirement.matches(labels)))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Subnet {
    pub id: String,
    pub zone: String,
    #[serde(rename = "zoneID", skip_serializing_if = "Option::is_none")]
    pub zone_id: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SecurityGroup {
    pub id: String,
    pub name: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Image {
    pub id: String,
    pub name: String,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub deprecated: bool,
    pub requirements: Vec<Requirement>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct CapacityReservation {
    pub id: String,
    pub availability_zone: String,
    pub instance_type: String,
    #[serde(rename = "ownerID")]
    pub owner_id: String,
    /// `open` or `targeted`.
    pub instance_match_criteria: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_time: Option<Timestamp>,
    pub interruptible: bool,
    /// `default` or `capacity-block`.
    pub reservation_type: String,
    /// `active` or `expiring`.
    pub state: String,
}
