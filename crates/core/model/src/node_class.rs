//! The EC2NodeClass, which says how a pool's instances are set up.
//!
//! Its spec and status are declared once, here. They read and write Karpenter's JSON through serde,
//! and the CRD's schema is derived from them. Error messages name the struct that was expected, so
//! some types pin that name with `expecting`.

mod kubelet;
mod parse;
mod selectors;
mod spec;
mod status;
mod storage;

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use kubelet::*;
pub use selectors::SelectorTerm;
pub use spec::*;
pub use status::*;
pub use storage::*;

use crate::{ConditionType, Labels};

/// An EC2NodeClass, with the metadata that Joiner needs.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodeClass {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub annotations: Labels,
    pub deleted: Option<Timestamp>,
    /// Whether it has the termination finalizer.
    pub finalizer: bool,
    pub other_finalizers: Vec<String>,
    pub spec: NodeClassSpec,
    pub status: NodeClassStatus,
}

impl NodeClass {
    /// The class is `Ready` when all of these conditions are true.
    pub const CONDITIONS: [ConditionType; 7] = [
        ConditionType::AMIsReady,
        ConditionType::SubnetsReady,
        ConditionType::SecurityGroupsReady,
        ConditionType::InstanceProfileReady,
        ConditionType::CapacityReservationsReady,
        ConditionType::PlacementGroupReady,
        ConditionType::ValidationSucceeded,
    ];

    /// Returns the AMI family in force: `amiFamily` if it is set, else the alias's family, else
    /// AL2023.
    pub fn family(&self) -> ImageFamily {
        self.spec
            .ami_family
            .or_else(|| self.alias().map(|(family, _)| family))
            .unwrap_or_default()
    }

    /// Returns the family and version of an `alias` term such as `al2023@latest`.
    pub fn alias(&self) -> Option<(ImageFamily, &str)> {
        let (name, version) = self
            .spec
            .ami_selector_terms
            .iter()
            .find_map(|term| term.alias.as_deref())?
            .split_once('@')?;
        Some((ImageFamily::from_alias(name)?, version))
    }

    /// Returns the class's block device mappings, or its family's default ones if it has none.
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

impl NodeClassSpec {
    /// Counts the tags that the class adds to an instance. `Name` is there in any case.
    pub fn tag_count(&self) -> usize {
        self.tags.keys().filter(|key| *key != "Name").count()
    }
}

/// The `amiFamily`, which decides the format of the user data and the default disks.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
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
    /// Parses the part of an alias before its `@`.
    pub fn from_alias(name: &str) -> Option<Self> {
        [
            Self::Al2,
            Self::Al2023,
            Self::Bottlerocket,
            Self::Windows2019,
            Self::Windows2022,
            Self::Windows2025,
        ]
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

    /// Returns the device name and size in GiB of each default disk. The last one holds the pods'
    /// storage.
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
