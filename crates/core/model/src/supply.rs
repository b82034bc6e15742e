//! Instance types and their offerings: what can be launched, where and at what price.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Labels, NodePool, Resources, keys};

/// How an instance is paid for. The variants sort in the order in which they are preferred.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum CapacityType {
    Reserved,
    Spot,
    #[default]
    OnDemand,
}

impl CapacityType {
    pub const ALL: [Self; 3] = [Self::Reserved, Self::Spot, Self::OnDemand];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Reserved => "reserved",
            Self::Spot => "spot",
            Self::OnDemand => "on-demand",
        }
    }

    pub fn from_labels(labels: &Labels) -> Option<Self> {
        let label = labels.get(keys::CAPACITY_TYPE)?;
        Self::ALL.into_iter().find(|known| known.as_str() == label)
    }
}

impl fmt::Display for CapacityType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// An instance type as one EC2NodeClass launches it, with NodeOverlays applied.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct InstanceType {
    pub name: String,
    /// Every label that depends on neither the offering nor the NodePool, such as the region, the
    /// OS and the size.
    pub labels: Labels,
    pub capacity: Resources,
    pub allocatable: Resources,
    /// How many volumes of each CSI driver can be attached. A driver that is not listed has no
    /// limit.
    pub volume_limits: BTreeMap<String, u32>,
    pub burst: Option<Burst>,
    pub capacity_overlaid: bool,
    pub offerings: Vec<Offering>,
}

impl InstanceType {
    /// Whether a NodePool's requirements allow this type. Zones and capacity types are ignored.
    pub fn is_allowed_by(&self, pool: &NodePool) -> bool {
        let is_about_type =
            |key: &str| key.starts_with(keys::INSTANCE_PREFIX) || self.labels.contains_key(key);
        pool.template
            .requirements
            .iter()
            .all(|rule| !is_about_type(&rule.key) || rule.matches(&self.labels))
    }
}

/// How a burstable type charges for CPU.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Burst {
    /// The CPU that the whole instance may use for its price.
    pub baseline_millicores: i64,
    /// The price in USD of each vCPU-hour above the baseline.
    pub surcharge: f64,
}

impl Burst {
    /// Returns the USD an hour that is charged on top of the price if all of `requested_millicores`
    /// is used.
    pub fn cost(&self, requested_millicores: i64) -> f64 {
        (requested_millicores - self.baseline_millicores).max(0) as f64 / 1000.0 * self.surcharge
    }
}

/// An instance type's availability and price in one zone and capacity type.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Offering {
    pub zone: String,
    pub zone_id: Option<String>,
    pub capacity_type: CapacityType,
    /// The price in USD an hour. A reservation is paid for already, so its price is next to
    /// nothing.
    pub price: f64,
    pub price_overlaid: bool,
    pub reservation: Option<Box<Reservation>>,
}

/// The capacity reservation that a reserved offering launches into.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Reservation {
    pub id: String,
    /// The kind is `default` or `capacity-block`.
    pub kind: String,
    pub interruptible: bool,
    /// How many slots neither an instance nor a NodeClaim has taken.
    pub free_slots: u32,
}

impl Offering {
    pub fn labels(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let reservation = self.reservation.as_deref();
        [
            (keys::ZONE, Some(self.zone.as_str())),
            (keys::ZONE_ID, self.zone_id.as_deref()),
            (keys::CAPACITY_TYPE, Some(self.capacity_type.as_str())),
            (
                keys::RESERVATION_ID,
                reservation.map(|held| held.id.as_str()),
            ),
            (
                keys::RESERVATION_TYPE,
                reservation.map(|held| held.kind.as_str()),
            ),
            (
                keys::RESERVATION_INTERRUPTIBLE,
                reservation.map(|held| if held.interruptible { "true" } else { "false" }),
            ),
        ]
        .into_iter()
        .filter_map(|(key, value)| Some((key, value?)))
    }
}

/// The offerings that must not be launched just now, for example after an insufficient capacity
/// error. A field that is `None` matches everything.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct UnavailableOffering {
    pub instance_type: Option<String>,
    pub zone: Option<String>,
    pub capacity_type: Option<CapacityType>,
    pub reservation_id: Option<String>,
    pub node_class: Option<String>,
}

/// All the offerings that a plan must leave out.
pub type UnavailableOfferings = BTreeSet<UnavailableOffering>;

impl UnavailableOffering {
    /// Covers an instance type that does not work with an EC2NodeClass, in every zone.
    pub fn unusable_type(node_class: &str, instance_type: &str) -> Self {
        Self {
            instance_type: Some(instance_type.to_owned()),
            node_class: Some(node_class.to_owned()),
            ..Self::default()
        }
    }

    /// Returns the EC2NodeClass and the instance type, if this says that they do not work together.
    /// Unlike a shortage, that is unlikely to pass by itself.
    pub fn as_unusable_type(&self) -> Option<(&str, &str)> {
        let pair = self
            .node_class
            .as_deref()
            .zip(self.instance_type.as_deref());
        pair.filter(|_| self.zone.is_none())
    }

    pub fn covers(&self, node_class: &str, instance_type: &str, offering: &Offering) -> bool {
        let allows = |wanted: &Option<String>, value: &str| {
            wanted.as_ref().is_none_or(|wanted| wanted == value)
        };
        allows(&self.instance_type, instance_type)
            && allows(&self.zone, &offering.zone)
            && allows(&self.node_class, node_class)
            && allows(
                &self.reservation_id,
                offering.reservation.as_ref().map_or("", |held| &held.id),
            )
            && self
                .capacity_type
                .is_none_or(|unavailable| unavailable == offering.capacity_type)
    }
}
