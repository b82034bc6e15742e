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

use super::shortage::{
    Shortage, is_about_zone, is_filler, may_refuse_type, names_type, refused_type,
};
use super::{ACTION, FleetOverride, FleetRequest, UNAVAILABLE_REMEMBERED_FOR, unavailable_zone};
use crate::error::{from_code, is_transient};
use crate::session::during;
use crate::{Aws, lock};

/// An error in a response, with the overrides that it is about.
struct OverrideError<'a> {
    error: CloudError,
    overrides: Vec<&'a FleetOverride>,
}

impl OverrideError<'_> {
    fn shortage(&self) -> Option<Shortage> {
        Shortage::of(&self.error.code).or(is_about_zone(&self.error).then_some(Shortage::Capacity))
    }

    /// Returns the overrides whose instance type is refused.
    fn refused(&self, launched: &[Instance]) -> Vec<&FleetOverride> {
        if self.shortage().is_some() || is_transient(&self.error) {
            return Vec::new();
        }
        let is_refused = |one: &&FleetOverride| {
            may_refuse_type(&self.error, &one.instance_type)
                && !launched
                    .iter()
                    .any(|it| it.instance_type == one.instance_type)
        };
        self.overrides.iter().copied().filter(is_refused).collect()
    }
}

impl Aws {
    pub(super) fn read_fleet(
        &self,
        fleet: &FleetRequest,
        output: &CreateFleetOutput,
    ) -> LaunchOutcome {
        let launched = output.instances().iter().flat_map(|group| {
            (group.instance_ids().iter()).map(move |id| instance(fleet, group, id))
        });
        let Some(instances) = launched.collect::<Option<Vec<_>>>() else {
            self.release_addresses(fleet, &[]);
            return LaunchOutcome::Unknown {
                error: reason(None),
                sent: None,
            };
        };
        self.release_addresses(fleet, &instances);
        let errors = real_errors(fleet, output, !instances.is_empty());
        let transient = errors.iter().find(|one| is_transient(&one.error));
        if let Some(transient) = transient.filter(|_| instances.is_empty()) {
            return LaunchOutcome::Refused {
                error: transient.error.clone(),
                token_spent: true,
            };
        }
        let mut shortages = Vec::new();
        let mut refused = Vec::new();
        let mut cause = None;
        for one in &errors {
            let types = one.refused(&instances);
            if one.shortage().is_some() || !types.is_empty() {
                cause.get_or_insert(&one.error);
            }
            if !types.is_empty() {
                let topic = format!("refused {} {}", fleet.class.name, one.error.code);
                let message = format!("{} is refused: {}", types[0].instance_type, one.error);
                self.session.warn_once(&topic, &message);
            }
            refused.extend(types);
            if let Some(shortage) = one.shortage() {
                shortages.extend(one.overrides.iter().map(|failed| (shortage, *failed)));
            }
        }
        let unavailable_offerings = self.unavailable_offerings(fleet, shortages, refused);
        if !instances.is_empty() {
            return LaunchOutcome::Launched {
                instances,
                unavailable_offerings,
            };
        }
        // The next dry run shows whether the whole class is denied.
        if errors
            .iter()
            .any(|one| one.error.code == "UnauthorizedOperation")
        {
            self.validations.clear();
        }
        match cause {
            // Any other error in the response comes up again once the unavailable offerings are
            // left out.
            Some(error) if !unavailable_offerings.is_empty() => LaunchOutcome::NoCapacity {
                unavailable_offerings,
                error: error.clone(),
                token_spent: true,
            },
            // With a cause, a subnet was full, and the next attempt will take another in its zone.
            _ => {
                let error = cause.or(errors.first().map(|one| &one.error));
                let error = error.cloned().unwrap_or_else(|| reason(None));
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
        self.release_addresses(fleet, &[]);
        let all = fleet.overrides.iter();
        let unavailable_offerings = if let Some(shortage) = Shortage::of(&error.code) {
            self.unavailable_offerings(fleet, all.map(|one| (shortage, one)).collect(), Vec::new())
        } else {
            let named: Vec<_> = all
                .filter(|one| names_type(&error, &one.instance_type))
                .collect();
            if named.is_empty() || is_transient(&error) {
                return LaunchOutcome::Refused {
                    error,
                    token_spent: false,
                };
            }
            self.unavailable_offerings(fleet, Vec::new(), named)
        };
        LaunchOutcome::NoCapacity {
            unavailable_offerings,
            error,
            token_spent: false,
        }
    }

    /// Replaces the addresses that were held by those that the instances have taken.
    pub(super) fn release_addresses(&self, fleet: &FleetRequest, launched: &[Instance]) {
        for (subnet, held) in &fleet.held {
            let used = launched.iter().filter(|one| one.subnet_id == *subnet);
            (self.launches.addresses).adjust(subnet, fleet.demand, used.count() as i64 - held);
        }
    }

    fn unavailable_offerings(
        &self,
        fleet: &FleetRequest,
        failed_overrides: Vec<(Shortage, &FleetOverride)>,
        refused: Vec<&FleetOverride>,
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
        unavailable_offerings.extend(refused.iter().map(|one| refused_type(&class.name, one)));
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

/// Returns the errors of a response without its fillers. Fillers that have nothing to point at are
/// all that is known, and count as shortages if nothing was launched.
fn real_errors<'a>(
    fleet: &'a FleetRequest,
    output: &'a CreateFleetOutput,
    has_launched: bool,
) -> Vec<OverrideError<'a>> {
    let read = |error: &'a CreateFleetError| OverrideError {
        error: reason(Some(error)),
        overrides: matching_overrides(fleet, error.launch_template_and_overrides()).collect(),
    };
    let (fillers, real): (Vec<_>, Vec<_>) =
        (output.errors().iter().map(read)).partition(|one| is_filler(&one.error));
    if real.is_empty() && !has_launched {
        fillers
    } else {
        real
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
fn instance(fleet: &FleetRequest, launched: &CreateFleetInstance, id: &str) -> Option<Instance> {
    let fleet_override =
        matching_overrides(fleet, Some(launched.launch_template_and_overrides()?)).next()?;
    let variant = &fleet
        .templates
        .iter()
        .find(|template| template.name == fleet_override.template)?
        .variant;
    Some(Instance {
        id: id.to_owned(),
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
