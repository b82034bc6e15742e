//! Reads EC2's response to a `CreateFleet` call, and finds the offerings that it shows to be
//! unavailable.

use std::collections::BTreeSet;
use std::time::Instant;

use aws_sdk_ec2::operation::create_fleet::CreateFleetOutput;
use aws_sdk_ec2::types::{
    CreateFleetError, CreateFleetInstance, LaunchTemplateAndOverridesResponse,
};
use jiff::Timestamp;
use joiner_model::UnavailableOffering;
use joiner_model::cloud::{CloudError, Instance, InstanceState, LaunchOutcome};

use super::shortage::Shortage;
use super::{ACTION, FleetOverride, FleetRequest, UNAVAILABLE_REMEMBERED_FOR, unavailable_zone};
use crate::error::from_code;
use crate::session::during;
use crate::{Aws, lock};

impl Aws {
    pub(super) fn read_fleet(
        &self,
        fleet: &FleetRequest,
        output: &CreateFleetOutput,
    ) -> LaunchOutcome {
        let launched = output
            .instances()
            .iter()
            .find(|launched| !launched.instance_ids().is_empty());
        let instance = launched.and_then(|launched| instance(fleet, launched));
        self.release_addresses(
            fleet,
            instance
                .as_ref()
                .map(|instance| instance.subnet_id.as_str()),
        );
        let code = |error: &CreateFleetError| Shortage::of(error.error_code()?);
        let shortages = output
            .errors()
            .iter()
            .filter_map(|error| Some((code(error)?, error)));
        let failed_overrides = shortages.flat_map(|(shortage, error)| {
            matching_overrides(fleet, error.launch_template_and_overrides())
                .map(move |fleet_override| (shortage, fleet_override))
        });
        let unavailable_offerings = self.unavailable_offerings(fleet, failed_overrides);
        let first_shortage = output.errors().iter().find(|error| code(error).is_some());
        match (instance, launched, first_shortage) {
            (Some(instance), ..) => LaunchOutcome::Launched {
                instance: Box::new(instance),
                unavailable_offerings,
            },
            (None, Some(_), _) => LaunchOutcome::Unknown {
                error: reason(None),
                sent: None,
            },
            // A subnet was full, and the next attempt will take another in its zone.
            (None, None, Some(_)) if unavailable_offerings.is_empty() => LaunchOutcome::Refused {
                error: reason(first_shortage),
                token_spent: true,
            },
            // Any other error in the response comes up again once the unavailable offerings are
            // left out.
            (None, None, Some(_)) => LaunchOutcome::NoCapacity {
                unavailable_offerings,
                error: reason(first_shortage),
                token_spent: true,
            },
            (None, None, None) => {
                let error = reason(output.errors().first());
                self.forget_lost_templates(fleet, &error.code);
                LaunchOutcome::Refused {
                    error,
                    token_spent: true,
                }
            }
        }
    }

    /// Reads an error with which EC2 refused the request itself, so that no fleet was created.
    pub(super) fn read_refusal(&self, fleet: &FleetRequest, error: CloudError) -> LaunchOutcome {
        self.release_addresses(fleet, None);
        let Some(shortage) = Shortage::of(&error.code) else {
            return LaunchOutcome::Refused {
                error,
                token_spent: false,
            };
        };
        let unavailable_offerings = self.unavailable_offerings(
            fleet,
            fleet
                .overrides
                .iter()
                .map(|fleet_override| (shortage, fleet_override)),
        );
        LaunchOutcome::NoCapacity {
            unavailable_offerings,
            error,
            token_spent: false,
        }
    }

    pub(super) fn release_addresses(&self, fleet: &FleetRequest, used: Option<&str>) {
        let subnets: BTreeSet<_> = fleet
            .overrides
            .iter()
            .map(|fleet_override| fleet_override.subnet.id.as_str())
            .collect();
        for subnet in subnets.into_iter().filter(|subnet| used != Some(subnet)) {
            self.launches.addresses.give_back(subnet, fleet.demand);
        }
    }

    fn unavailable_offerings<'a>(
        &self,
        fleet: &FleetRequest,
        failed_overrides: impl Iterator<Item = (Shortage, &'a FleetOverride)>,
    ) -> Vec<UnavailableOffering> {
        let class = &fleet.class;
        let addresses = &self.launches.addresses;
        let catalog = lock(&self.catalog).clone();
        let grouped = class
            .spec
            .placement_group_selector
            .as_ref()
            .map(|_| class.name.as_str());
        let mut unavailable_offerings: BTreeSet<_> = fleet.full_zones.iter().cloned().collect();
        for (shortage, fleet_override) in failed_overrides {
            unavailable_offerings.extend(shortage.unavailable_offerings(
                fleet_override,
                &catalog,
                grouped,
            ));
            if shortage == Shortage::Addresses {
                addresses.count(&fleet_override.subnet.id, Some(0));
                if !addresses.has_room(
                    &class.status.subnets,
                    &fleet_override.subnet.zone,
                    fleet.demand,
                ) {
                    unavailable_offerings
                        .insert(unavailable_zone(class, &fleet_override.subnet.zone));
                }
            }
        }
        let mut recent = lock(&self.launches.recently_unavailable);
        recent.retain(|_, found| found.elapsed() < UNAVAILABLE_REMEMBERED_FOR);
        recent.extend(
            unavailable_offerings
                .iter()
                .map(|unavailable| (unavailable.clone(), Instant::now())),
        );
        unavailable_offerings.into_iter().collect()
    }
}

/// Returns the overrides that a part of the response is about: all that agree with the fields that
/// it has.
fn matching_overrides<'a>(
    fleet: &'a FleetRequest,
    mentioned: Option<&'a LaunchTemplateAndOverridesResponse>,
) -> impl Iterator<Item = &'a FleetOverride> {
    let mentioned = mentioned.and_then(|mentioned| mentioned.overrides());
    fleet.overrides.iter().filter(move |fleet_override| {
        mentioned.is_none_or(|mentioned| {
            mentioned
                .instance_type()
                .is_none_or(|name| name.as_str() == fleet_override.instance_type)
                && mentioned
                    .subnet_id()
                    .is_none_or(|id| id == fleet_override.subnet.id)
                && mentioned
                    .availability_zone()
                    .is_none_or(|zone| zone == fleet_override.subnet.zone)
        })
    })
}

/// Builds the instance from the response alone, because `DescribeInstances` may not know it yet.
fn instance(fleet: &FleetRequest, launched: &CreateFleetInstance) -> Option<Instance> {
    let fleet_override =
        matching_overrides(fleet, Some(launched.launch_template_and_overrides()?)).next()?;
    let variant = &fleet
        .templates
        .iter()
        .find(|template| template.name == fleet_override.template)?
        .variant;
    Some(Instance {
        id: launched.instance_ids().first()?.clone(),
        state: InstanceState::Pending,
        instance_type: fleet_override.instance_type.clone(),
        zone: fleet_override.subnet.zone.clone(),
        capacity_type: fleet_override.capacity_type(),
        image_id: fleet_override.image_id.clone(),
        subnet_id: fleet_override.subnet.id.clone(),
        security_group_ids: fleet
            .class
            .status
            .security_groups
            .iter()
            .map(|group| group.id.clone())
            .collect(),
        reservation_id: fleet_override.market.reservation_id().map(str::to_owned),
        placement_group_id: variant.placement_group_id.clone(),
        placement_partition: variant.partition,
        instance_profile: fleet.class.status.instance_profile.clone(),
        launched: Timestamp::now(),
        tags: fleet.tags.clone(),
    })
}

fn reason(error: Option<&CreateFleetError>) -> CloudError {
    let code = error
        .and_then(CreateFleetError::error_code)
        .unwrap_or("UnclearAnswer");
    let message = error
        .and_then(CreateFleetError::error_message)
        .unwrap_or("the answer names no machine that was asked for");
    during(ACTION, from_code(code, message, 200))
}
