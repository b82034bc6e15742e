//! Builds the `CreateFleet` call.

use aws_sdk_ec2::Client;
use aws_sdk_ec2::operation::create_fleet::builders::CreateFleetFluentBuilder;
use aws_sdk_ec2::types::{
    DefaultTargetCapacityType, FleetLaunchTemplateConfigRequest,
    FleetLaunchTemplateOverridesRequest, FleetLaunchTemplateSpecificationRequest,
    FleetOnDemandAllocationStrategy, FleetReservationType, FleetType, OnDemandOptionsRequest,
    ReservedCapacityOptionsRequest, ResourceType, SpotAllocationStrategy, SpotOptionsRequest,
    TargetCapacitySpecificationRequest,
};
use joiner_model::{CapacityType, Labels, NodeClass, Subnet};

use super::template::{DesiredTemplate, Market};
use crate::tags;

/// One combination of instance type, subnet and launch template that the fleet may use.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct FleetOverride {
    pub instance_type: String,
    pub subnet: Subnet,
    pub template: String,
    pub image_id: String,
    pub market: Market,
    pub price_overlaid: bool,
}

impl FleetOverride {
    pub fn new(instance_type: &str, subnet: &Subnet, template: &DesiredTemplate) -> Self {
        Self {
            instance_type: instance_type.to_owned(),
            subnet: subnet.clone(),
            template: template.name.clone(),
            image_id: template.variant.image_id.clone(),
            market: template.variant.market.clone(),
            price_overlaid: false,
        }
    }

    pub fn capacity_type(&self) -> CapacityType {
        match self.market {
            Market::OnDemand => CapacityType::OnDemand,
            Market::Spot => CapacityType::Spot,
            _ => CapacityType::Reserved,
        }
    }
}

/// Builds the call from `choices`, which are all in one kind of market, best first. Their priority
/// is their rank and not their price, because the planner's order also weighs overlays, commitments
/// and surcharges that EC2 does not know.
pub(crate) fn create_fleet(
    ec2: &Client,
    class: &NodeClass,
    choices: &[FleetOverride],
    tags: &Labels,
    count: usize,
) -> CreateFleetFluentBuilder {
    let request = (ec2
        .create_fleet()
        .r#type(FleetType::Instant)
        .set_context(class.spec.context.clone()))
    .set_launch_template_configs(Some(configurations(choices)))
    .set_tag_specifications(tags::specifications(
        &[
            ResourceType::Instance,
            ResourceType::Volume,
            ResourceType::Fleet,
        ],
        tags,
    ));
    let (request, target) = match choices.first().map(|choice| &choice.market) {
        Some(Market::Spot) => {
            let strategy = if choices.iter().any(|choice| choice.price_overlaid) {
                SpotAllocationStrategy::CapacityOptimizedPrioritized
            } else {
                SpotAllocationStrategy::PriceCapacityOptimized
            };
            let options = SpotOptionsRequest::builder().allocation_strategy(strategy);
            (
                request.spot_options(options.build()),
                DefaultTargetCapacityType::Spot,
            )
        }
        Some(Market::Block(_)) => (request, DefaultTargetCapacityType::CapacityBlock),
        Some(Market::Interruptible(_)) => {
            let options = ReservedCapacityOptionsRequest::builder()
                .reservation_types(FleetReservationType::InterruptibleCapacityReservation);
            (
                request.reserved_capacity_options(options.build()),
                DefaultTargetCapacityType::ReservedCapacity,
            )
        }
        _ => {
            let options = OnDemandOptionsRequest::builder()
                .allocation_strategy(FleetOnDemandAllocationStrategy::Prioritized);
            (
                request.on_demand_options(options.build()),
                DefaultTargetCapacityType::OnDemand,
            )
        }
    };
    let total = TargetCapacitySpecificationRequest::builder()
        .total_target_capacity(count.try_into().unwrap_or(i32::MAX));
    request.target_capacity_specification(total.default_target_capacity_type(target).build())
}

fn configurations(choices: &[FleetOverride]) -> Vec<FleetLaunchTemplateConfigRequest> {
    let mut by_template: Vec<(&str, Vec<_>)> = Vec::new();
    for (rank, choice) in (0u32..).zip(choices) {
        let entry = FleetLaunchTemplateOverridesRequest::builder()
            .instance_type(choice.instance_type.as_str().into())
            .subnet_id(&choice.subnet.id)
            .availability_zone(&choice.subnet.zone)
            .image_id(&choice.image_id)
            .priority(rank.into())
            .build();
        match by_template
            .iter_mut()
            .find(|(name, _)| *name == choice.template)
        {
            Some((_, overrides)) => overrides.push(entry),
            None => by_template.push((&choice.template, vec![entry])),
        }
    }
    let configuration = |(name, overrides)| {
        let template = FleetLaunchTemplateSpecificationRequest::builder()
            .launch_template_name(name)
            .version("$Latest");
        let configuration = FleetLaunchTemplateConfigRequest::builder()
            .launch_template_specification(template.build());
        configuration.set_overrides(Some(overrides)).build()
    };
    by_template.into_iter().map(configuration).collect()
}
