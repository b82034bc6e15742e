//! Facts about a region's instance types, before an EC2NodeClass's kubelet settings and disks are
//! applied.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Caveat;

/// The instance types of one region, with their zones and prices.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Catalog {
    pub region: String,
    /// The id of each zone by its name, where the id is known.
    pub zone_ids: BTreeMap<String, String>,
    pub types: Vec<CatalogEntry>,
    pub caveats: Vec<Caveat>,
}

/// One instance type, as a catalogue file stores it. Prices are in USD an hour.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CatalogEntry {
    pub name: String,
    /// The architecture is `amd64` or `arm64`.
    pub arch: String,
    pub vcpus: u32,
    pub memory_mib: u64,
    /// The most network interfaces that the default network card can have.
    pub max_enis: u32,
    pub ipv4_per_eni: u32,
    pub zones: Vec<String>,
    /// This is zero if no price is known. Only a capacity reservation then offers the type.
    pub on_demand: f64,
    /// The Linux spot price in each zone.
    #[serde(default)]
    pub spot: BTreeMap<String, f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub windows_on_demand: Option<f64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub windows_spot: BTreeMap<String, f64>,
    #[serde(default)]
    pub gpu_count: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu_name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu_manufacturer: Option<String>,
    /// The memory of one GPU.
    #[serde(default)]
    pub gpu_memory_mib: u64,
    #[serde(default)]
    pub accelerator_count: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub accelerator_name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub neuron_cores: Option<u32>,
    #[serde(default)]
    pub efa_interfaces: u32,
    #[serde(default)]
    pub local_nvme_gb: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_manufacturer: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_clock_mhz: Option<u32>,
    /// A bare metal type has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hypervisor: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ebs_bandwidth_mbps: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network_bandwidth_mbps: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encryption_in_transit: Option<bool>,
    /// How many EBS volumes can be attached, where that does not depend on network interfaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dedicated_ebs_attachments: Option<u32>,
    /// EC2's `MaximumEbsAttachments`, for a type on which each further network interface takes one
    /// of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared_ebs_attachments: Option<u32>,
    /// How many pods can have a security group of their own. Without it, the number is estimated
    /// from the size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch_interfaces: Option<u32>,
    /// For this field and the next, `None` means unknown, and rules the type out for no
    /// EC2NodeClass.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nested_virtualization: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network_cards: Option<u32>,
    /// The strategies of the placement groups that it can be launched into, where they are known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placement_strategies: Option<Vec<String>>,
}

impl CatalogEntry {
    pub fn is_priced(&self) -> bool {
        self.on_demand > 0.0
    }
}
