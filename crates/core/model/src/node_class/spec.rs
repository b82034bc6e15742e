//! What a user writes in an EC2NodeClass.

use serde::{Deserialize, Serialize};

use crate::quantity::{self, QuantityError};
use crate::{ImageFamily, Kubelet, Labels, keys};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct NodeClassSpec {
    pub subnet_selector_terms: Vec<SelectorTerm>,
    pub security_group_selector_terms: Vec<SelectorTerm>,
    pub ami_selector_terms: Vec<SelectorTerm>,
    pub capacity_reservation_selector_terms: Vec<SelectorTerm>,
    pub placement_group_selector: Option<SelectorTerm>,
    /// As written. [`crate::NodeClass::family`] is the one in force.
    pub ami_family: Option<ImageFamily>,
    pub role: Option<String>,
    pub instance_profile: Option<String>,
    pub user_data: Option<String>,
    pub context: Option<String>,
    pub tags: Labels,
    pub kubelet: Kubelet,
    pub block_device_mappings: Vec<BlockDeviceMapping>,
    pub instance_store_policy: Option<InstanceStorePolicy>,
    pub metadata_options: MetadataOptions,
    pub network_interfaces: Vec<NetworkInterface>,
    pub connection_tracking: Option<ConnectionTracking>,
    #[serde(rename = "associatePublicIPAddress")]
    pub associate_public_ip_address: Option<bool>,
    pub detailed_monitoring: Option<bool>,
    pub ip_prefix_count: Option<i32>,
    pub cpu_options: CpuOptions,
}

/// One term of any selector. Its fields must all hold; the schema says which of them a selector may use.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct SelectorTerm {
    pub id: Option<String>,
    pub name: Option<String>,
    /// The value `*` stands for any.
    pub tags: Labels,
    pub alias: Option<String>,
    pub owner: Option<String>,
    pub ssm_parameter: Option<String>,
    #[serde(rename = "ownerID")]
    pub owner_id: Option<String>,
    pub instance_match_criteria: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct BlockDeviceMapping {
    pub device_name: Option<String>,
    pub root_volume: bool,
    pub ebs: Option<Ebs>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Ebs {
    pub volume_size: Option<VolumeSize>,
    pub volume_type: Option<String>,
    #[serde(rename = "snapshotID")]
    pub snapshot_id: Option<String>,
    pub iops: Option<i32>,
    pub throughput: Option<i32>,
    pub encrypted: Option<bool>,
    #[serde(rename = "kmsKeyID")]
    pub kms_key_id: Option<String>,
    pub delete_on_termination: Option<bool>,
    pub volume_initialization_rate: Option<i32>,
}

/// In bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct VolumeSize(pub i64);

impl TryFrom<String> for VolumeSize {
    type Error = QuantityError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        quantity::parse(keys::EPHEMERAL_STORAGE, &text).map(Self)
    }
}

impl From<VolumeSize> for String {
    fn from(size: VolumeSize) -> Self {
        quantity::format(keys::EPHEMERAL_STORAGE, size.0)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum InstanceStorePolicy {
    #[serde(rename = "RAID0")]
    Raid0,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct MetadataOptions {
    pub http_endpoint: String,
    #[serde(rename = "httpProtocolIPv6")]
    pub http_protocol_ipv6: String,
    pub http_put_response_hop_limit: i32,
    pub http_tokens: String,
}

impl Default for MetadataOptions {
    fn default() -> Self {
        Self {
            http_endpoint: "enabled".to_owned(),
            http_protocol_ipv6: "disabled".to_owned(),
            http_put_response_hop_limit: 1,
            http_tokens: "required".to_owned(),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct NetworkInterface {
    pub network_card_index: i32,
    pub device_index: i32,
    /// `interface` or `efa-only`.
    pub interface_type: String,
}

impl NetworkInterface {
    pub fn is_efa_only(&self) -> bool {
        self.interface_type == "efa-only"
    }
}

/// In seconds.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ConnectionTracking {
    pub tcp_established_timeout: Option<i32>,
    pub udp_stream_timeout: Option<i32>,
    pub udp_timeout: Option<i32>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct CpuOptions {
    /// `enabled` or `disabled`.
    pub nested_virtualization: Option<String>,
}
