//! The kubelet settings of an EC2NodeClass.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::keys;
use crate::quantity::{self, QuantityError};

/// The `spec.kubelet` block. It serializes to the kubelet's own configuration keys, leaving out
/// what is unset.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Kubelet {
    #[serde(rename = "clusterDNS", skip_serializing_if = "Vec::is_empty")]
    pub cluster_dns: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_pods: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pods_per_core: Option<u32>,
    #[serde(skip_serializing_if = "Reserved::is_empty")]
    pub kube_reserved: Reserved,
    #[serde(skip_serializing_if = "Reserved::is_empty")]
    pub system_reserved: Reserved,
    /// The keys are eviction signals, such as `memory.available`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub eviction_hard: BTreeMap<String, Threshold>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub eviction_soft: BTreeMap<String, Threshold>,
    /// The durations are kept as written, since only the kubelet reads them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub eviction_soft_grace_period: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eviction_max_pod_grace_period: Option<i32>,
    #[serde(
        rename = "imageGCHighThresholdPercent",
        skip_serializing_if = "Option::is_none"
    )]
    pub image_gc_high_threshold_percent: Option<i32>,
    #[serde(
        rename = "imageGCLowThresholdPercent",
        skip_serializing_if = "Option::is_none"
    )]
    pub image_gc_low_threshold_percent: Option<i32>,
    #[serde(rename = "cpuCFSQuota", skip_serializing_if = "Option::is_none")]
    pub cpu_cfs_quota: Option<bool>,
}

/// The amounts of `kubeReserved` or `systemReserved`, with CPU in millicores. A zero overrides the
/// default, and an absent key does not.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(
    try_from = "BTreeMap<String, String>",
    into = "BTreeMap<String, String>"
)]
pub struct Reserved(pub BTreeMap<String, i64>);

impl Reserved {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl TryFrom<BTreeMap<String, String>> for Reserved {
    type Error = QuantityError;

    fn try_from(texts: BTreeMap<String, String>) -> Result<Self, Self::Error> {
        let parse = |(name, text): (String, String)| {
            quantity::parse(&name, &text).map(|amount| (name, amount))
        };
        texts
            .into_iter()
            .map(parse)
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

impl From<Reserved> for BTreeMap<String, String> {
    fn from(reserved: Reserved) -> Self {
        reserved
            .0
            .iter()
            .map(|(name, amount)| (name.clone(), quantity::format(name, *amount)))
            .collect()
    }
}

/// The level of an eviction signal at which the kubelet acts.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Threshold {
    Amount(i64),
    /// A percentage from 0 to 100. `100%` turns the signal off.
    Percent(f64),
}

impl TryFrom<String> for Threshold {
    type Error = QuantityError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let Some(number) = text.strip_suffix('%') else {
            return quantity::parse(keys::MEMORY, &text).map(Self::Amount);
        };
        let percent = number
            .parse()
            .ok()
            .filter(|percent| (0.0..=100.0).contains(percent));
        percent
            .map(Self::Percent)
            .ok_or(QuantityError::Malformed(text))
    }
}

impl fmt::Display for Threshold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Amount(amount) => f.write_str(&quantity::format(keys::MEMORY, *amount)),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

impl From<Threshold> for String {
    fn from(threshold: Threshold) -> Self {
        threshold.to_string()
    }
}
