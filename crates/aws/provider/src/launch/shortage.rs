//! Insufficient capacity errors and refused instance types: which offerings each of EC2's errors
//! makes unavailable.

use joiner_model::cloud::CloudError;
use joiner_model::{CapacityType, Catalog, UnavailableOffering};

use super::fleet::FleetOverride;
use super::template::Market;
use crate::error::may_deny_type;

/// What EC2 lacked for a launch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Shortage {
    /// EC2 has no capacity for one instance type in one zone.
    Capacity,
    /// The account's regional vCPU quota is used up.
    Quota,
    /// The subnet has no free IP addresses.
    Addresses,
    /// The account cannot launch spot instances at all.
    Spot,
}

impl Shortage {
    pub fn of(code: &str) -> Option<Self> {
        Some(match code {
            "InsufficientInstanceCapacity"
            | "InsufficientCapacity"
            | "UnfulfillableCapacity"
            | "Unsupported"
            | "ReservationCapacityExceeded"
            | "MaxFleetCountExceeded"
            | "SpotMaxPriceTooLow" => Self::Capacity,
            "VcpuLimitExceeded" | "MaxSpotInstanceCountExceeded" | "InstanceLimitExceeded" => {
                Self::Quota
            }
            "InsufficientFreeAddressesInSubnet" => Self::Addresses,
            "AuthFailure.ServiceLinkedRoleCreationNotPermitted" => Self::Spot,
            _ => return None,
        })
    }

    /// Returns the offerings that this shortage rules out. `grouped` names the class if it has a
    /// placement group, which can be full while the zone is not.
    pub fn unavailable_offerings(
        self,
        fleet_override: &FleetOverride,
        catalog: &Catalog,
        grouped: Option<&str>,
    ) -> Vec<UnavailableOffering> {
        let capacity_type = Some(fleet_override.capacity_type());
        let of_type = |name: &str| UnavailableOffering {
            instance_type: Some(name.to_owned()),
            capacity_type,
            ..UnavailableOffering::default()
        };
        match (self, &fleet_override.market) {
            // The zone may have another subnet, and only the caller knows that.
            (Self::Addresses, _) => Vec::new(),
            (Self::Spot, _) => {
                vec![UnavailableOffering {
                    capacity_type: Some(CapacityType::Spot),
                    ..UnavailableOffering::default()
                }]
            }
            (Self::Quota, Market::OnDemand | Market::Spot) => {
                over_quota(&fleet_override.instance_type, catalog)
                    .chain([fleet_override.instance_type.as_str()])
                    .map(of_type)
                    .collect()
            }
            (_, Market::OnDemand | Market::Spot) => {
                let zone = Some(fleet_override.subnet.zone.clone());
                let node_class = grouped.map(str::to_owned);
                vec![UnavailableOffering {
                    zone,
                    node_class,
                    ..of_type(&fleet_override.instance_type)
                }]
            }
            (_, reserved) => {
                vec![UnavailableOffering {
                    reservation_id: reserved.reservation_id().map(str::to_owned),
                    ..UnavailableOffering::default()
                }]
            }
        }
    }
}

/// Whether an error only points at another one. When one error stops a fleet, EC2 gives this for
/// every other override, whatever their capacity.
pub(super) fn is_filler(error: &CloudError) -> bool {
    error.code == "UnfulfillableCapacity" && error.message.contains("review errors in the response")
}

/// Whether an error says that EC2 does not offer the type in the override's zone.
pub(super) fn is_about_zone(error: &CloudError) -> bool {
    error.code == "InvalidFleetConfiguration" && error.message.contains("Availability Zone")
}

/// Whether the error of one override may be about its instance type alone. EC2 uses the same codes
/// for a fault of the whole class, such as a missing instance profile, so the message decides.
pub(super) fn may_refuse_type(error: &CloudError, instance_type: &str) -> bool {
    if error.code == "UnauthorizedOperation" {
        return may_deny_type(&error.message);
    }
    names_type(error, instance_type) || error.message.to_lowercase().contains("instance type")
}

pub(super) fn names_type(error: &CloudError, instance_type: &str) -> bool {
    let is_in_name = |letter: char| letter.is_ascii_alphanumeric() || ".-".contains(letter);
    let mut words = error.message.split(|letter| !is_in_name(letter));
    words.any(|word| word.trim_end_matches('.') == instance_type)
}

/// Covers a type that EC2 refuses for a class. A policy may forbid it in only one market.
pub(super) fn refused_type(class: &str, fleet_override: &FleetOverride) -> UnavailableOffering {
    UnavailableOffering {
        capacity_type: Some(fleet_override.capacity_type()),
        ..UnavailableOffering::unusable_type(class, &fleet_override.instance_type)
    }
}

/// Returns the instance types that count against the same quota as `refused`, and need at least as
/// much of it.
fn over_quota<'a>(refused: &'a str, catalog: &'a Catalog) -> impl Iterator<Item = &'a str> {
    let vcpus = catalog
        .types
        .iter()
        .find(|known| known.name == refused)
        .map_or(u32::MAX, |known| known.vcpus);
    let as_large = catalog
        .types
        .iter()
        .filter(move |other| other.vcpus >= vcpus)
        .map(|other| other.name.as_str());
    as_large.filter(move |other| quota_group(other) == quota_group(refused))
}

/// EC2 has one vCPU quota for the standard families, and one for each other group of them.
fn quota_group(instance_type: &str) -> &str {
    match instance_type
        .split(|letter: char| !letter.is_ascii_alphabetic())
        .next()
        .unwrap_or_default()
    {
        "a" | "c" | "d" | "h" | "i" | "im" | "is" | "m" | "r" | "t" | "z" => "standard",
        "g" | "gr" | "vt" => "g",
        other => other,
    }
}
