//! The disks of an EC2NodeClass: its block device mappings and its instance store policy.
//!
//! The comment on a field is its description in the CRD, so users read it.

use joiner_apimachinery::cel::rules;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::parse;
use crate::keys;
use crate::quantity::{self, QuantityError};

/// A disk that an instance is launched with.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "")]
#[serde(rename_all = "camelCase")]
#[serde(expecting = "struct Disk")]
pub struct BlockDeviceMapping {
    /// Such as /dev/xvda.
    pub device_name: Option<String>,
    /// Whether the kubelet keeps pods' storage on this disk.
    #[serde(default)]
    pub root_volume: bool,
    /// The EBS volume behind it.
    pub ebs: Option<Ebs>,
}

/// The settings of an EBS volume.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "")]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    ("has(self.volumeSize) || has(self.snapshotID)", "volumeSize or snapshotID is needed"),
    (
        "(has(self.snapshotID) && size(self.snapshotID) > 0) || !has(self.volumeInitializationRate)",
        "volumeInitializationRate needs snapshotID",
    ),
])))]
pub struct Ebs {
    /// A whole number of Gi, G, Ti or T, up to 64T.
    #[schemars(length(max = 8), pattern("^[1-9][0-9]{0,4}[GT]i?$"), extend("x-kubernetes-validations" = rules(&[(
        "int(self.find('[0-9]+')) <= {'Gi': 59000, 'G': 64000, 'Ti': 58, 'T': 64}[self.find('[GT]i?')]",
        "a volume can have at most 59000Gi, 64000G, 58Ti or 64T",
    )])))]
    #[schemars(with = "Option<String>")]
    pub volume_size: Option<VolumeSize>,
    /// The kind of volume.
    #[schemars(extend("enum" = ["gp2", "gp3", "io1", "io2", "sc1", "st1", "standard"]))]
    pub volume_type: Option<String>,
    /// The snapshot that it starts from.
    #[serde(rename = "snapshotID")]
    pub snapshot_id: Option<String>,
    /// Operations a second.
    #[serde(default, deserialize_with = "parse::optional_via::<i64, _, _>")]
    #[schemars(with = "Option<i64>")]
    pub iops: Option<i32>,
    /// MiB a second, for gp3.
    #[serde(default, deserialize_with = "parse::optional_via::<i64, _, _>")]
    #[schemars(with = "Option<i64>")]
    pub throughput: Option<i32>,
    /// Whether it is encrypted.
    pub encrypted: Option<bool>,
    /// The KMS key to encrypt it with.
    #[serde(rename = "kmsKeyID")]
    pub kms_key_id: Option<String>,
    /// Whether it is deleted with its instance.
    pub delete_on_termination: Option<bool>,
    /// How many MiB a second are fetched from the snapshot.
    #[schemars(range(min = 100, max = 300))]
    pub volume_initialization_rate: Option<i32>,
}

/// The size of a volume in bytes. It is written as a quantity.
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

/// What a node does with its local NVMe disks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum InstanceStorePolicy {
    #[serde(rename = "RAID0")]
    Raid0,
}
