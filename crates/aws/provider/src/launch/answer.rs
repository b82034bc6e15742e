//! Reads EC2's answer to a fleet request.

use std::collections::BTreeSet;
use std::time::Instant;

use aws_sdk_ec2::operation::create_fleet::CreateFleetOutput;
use aws_sdk_ec2::types::{CreateFleetError, CreateFleetInstance, LaunchTemplateAndOverridesResponse};
use jiff::Timestamp;
use joiner_model::UnavailableOffering;
use joiner_model::cloud::{CloudError, Instance, InstanceState, LaunchOutcome};

use super::shortage::Shortage;
use super::{ACTION, Choice, MEMORY, Order, unavailable_zone};
use crate::error::from_code;
use crate::session::during;
use crate::{Aws, lock};

impl Aws {
    pub(super) fn read_fleet(&self, order: &Order, output: &CreateFleetOutput) -> LaunchOutcome {
        let bought = output.instances().iter().find(|bought| !bought.instance_ids().is_empty());
        let instance = bought.and_then(|bought| instance(order, bought));
        self.release_addresses(order, instance.as_ref().map(|instance| instance.subnet_id.as_str()));
        let code = |error: &CreateFleetError| Shortage::of(error.error_code()?);
        let shortages = output.errors().iter().filter_map(|error| Some((code(error)?, error)));
        let blamed = shortages.flat_map(|(shortage, error)| {
            named(order, error.launch_template_and_overrides()).map(move |choice| (shortage, choice))
        });
        let unavailable_offerings = self.unavailable_offerings(order, blamed);
        let first_shortage = output.errors().iter().find(|error| code(error).is_some());
        match (instance, bought, first_shortage) {
            (Some(instance), ..) => LaunchOutcome::Launched { instance: Box::new(instance), unavailable_offerings },
            (None, Some(_), _) => LaunchOutcome::Unknown(reason(None)),
            // A subnet was full, and the next attempt will take another in its zone.
            (None, None, Some(_)) if unavailable_offerings.is_empty() => {
                LaunchOutcome::Refused { error: reason(first_shortage), token_spent: true }
            }
            // Any other error among them comes up again once the shortages are out of the way.
            (None, None, Some(_)) => {
                LaunchOutcome::NoCapacity { unavailable_offerings, error: reason(first_shortage), token_spent: true }
            }
            (None, None, None) => {
                let error = reason(output.errors().first());
                self.forget_lost_templates(order, &error.code);
                LaunchOutcome::Refused { error, token_spent: true }
            }
        }
    }

    /// EC2 turned the request itself down, and made no fleet.
    pub(super) fn read_refusal(&self, order: &Order, error: CloudError) -> LaunchOutcome {
        self.release_addresses(order, None);
        let Some(shortage) = Shortage::of(&error.code) else {
            return LaunchOutcome::Refused { error, token_spent: false };
        };
        let unavailable_offerings =
            self.unavailable_offerings(order, order.choices.iter().map(|choice| (shortage, choice)));
        LaunchOutcome::NoCapacity { unavailable_offerings, error, token_spent: false }
    }

    pub(super) fn release_addresses(&self, order: &Order, used: Option<&str>) {
        let subnets: BTreeSet<_> = order.choices.iter().map(|choice| choice.subnet.id.as_str()).collect();
        for subnet in subnets.into_iter().filter(|subnet| used != Some(subnet)) {
            self.launches.addresses.give_back(subnet, order.demand);
        }
    }

    fn unavailable_offerings<'a>(
        &self,
        order: &Order,
        blamed: impl Iterator<Item = (Shortage, &'a Choice)>,
    ) -> Vec<UnavailableOffering> {
        let class = &order.class;
        let addresses = &self.launches.addresses;
        let catalog = lock(&self.catalog).clone();
        let grouped = class.spec.placement_group_selector.as_ref().map(|_| class.name.as_str());
        let mut unavailable_offerings: BTreeSet<_> = order.full_zones.iter().cloned().collect();
        for (shortage, choice) in blamed {
            unavailable_offerings.extend(shortage.unavailable_offerings(choice, &catalog, grouped));
            if shortage == Shortage::Addresses {
                addresses.count(&choice.subnet.id, Some(0));
                let is_full = !addresses.has_room(&class.status.subnets, &choice.subnet.zone, order.demand);
                unavailable_offerings.extend(is_full.then(|| unavailable_zone(class, &choice.subnet.zone)));
            }
        }
        let mut recent = lock(&self.launches.recently_unavailable);
        recent.retain(|_, found| found.elapsed() < MEMORY);
        recent.extend(unavailable_offerings.iter().map(|unavailable| (unavailable.clone(), Instant::now())));
        unavailable_offerings.into_iter().collect()
    }
}

/// The choices that a part of the answer speaks of: all that agree with what it says.
fn named<'a>(
    order: &'a Order,
    said: Option<&'a LaunchTemplateAndOverridesResponse>,
) -> impl Iterator<Item = &'a Choice> {
    let said = said.and_then(|said| said.overrides());
    order.choices.iter().filter(move |choice| {
        said.is_none_or(|said| {
            said.instance_type().is_none_or(|name| name.as_str() == choice.instance_type)
                && said.subnet_id().is_none_or(|id| id == choice.subnet.id)
                && said.availability_zone().is_none_or(|zone| zone == choice.subnet.zone)
        })
    })
}

/// From the answer alone, as `DescribeInstances` may not know the instance yet.
fn instance(order: &Order, bought: &CreateFleetInstance) -> Option<Instance> {
    let choice = named(order, Some(bought.launch_template_and_overrides()?)).next()?;
    let variant = &order.templates.iter().find(|template| template.name == choice.template)?.variant;
    Some(Instance {
        id: bought.instance_ids().first()?.clone(),
        state: InstanceState::Pending,
        instance_type: choice.instance_type.clone(),
        zone: choice.subnet.zone.clone(),
        capacity_type: choice.capacity_type(),
        image_id: choice.image_id.clone(),
        subnet_id: choice.subnet.id.clone(),
        security_group_ids: order.class.status.security_groups.iter().map(|group| group.id.clone()).collect(),
        reservation_id: choice.market.reservation_id().map(str::to_owned),
        placement_group_id: variant.placement_group_id.clone(),
        placement_partition: variant.partition,
        instance_profile: order.class.status.instance_profile.clone(),
        launched: Timestamp::now(),
        tags: order.tags.clone(),
    })
}

fn reason(error: Option<&CreateFleetError>) -> CloudError {
    let code = error.and_then(CreateFleetError::error_code).unwrap_or("UnclearAnswer");
    let message =
        error.and_then(CreateFleetError::error_message).unwrap_or("the answer names no machine that was asked for");
    during(ACTION, from_code(code, message, 200))
}
