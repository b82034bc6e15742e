//! Builds the contents of a launch template. Its name is a digest of its inputs, so a template is
//! never edited.

use aws_sdk_ec2::types::{
    CapacityReservationPreference, CapacityReservationTarget,
    ConnectionTrackingSpecificationRequest, LaunchTemplateBlockDeviceMappingRequest,
    LaunchTemplateCapacityReservationSpecificationRequest, LaunchTemplateCpuOptionsRequest,
    LaunchTemplateEbsBlockDeviceRequest, LaunchTemplateIamInstanceProfileSpecificationRequest,
    LaunchTemplateInstanceMarketOptionsRequest, LaunchTemplateInstanceMetadataOptionsRequest,
    LaunchTemplateInstanceMetadataTagsState,
    LaunchTemplateInstanceNetworkInterfaceSpecificationRequest as Interface,
    LaunchTemplatePlacementRequest, LaunchTemplateTagSpecificationRequest,
    LaunchTemplatesMonitoringRequest, MarketType, RequestLaunchTemplateData, ResourceType, Tenancy,
};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use joiner_bootstrap::{Cluster, NodeOptions};
use joiner_model::{
    BlockDeviceMapping, Labels, MetadataOptions, NetworkInterface, NodeClass, Reservation, Taint,
    keys,
};
use serde_json::{Value, json};

use crate::cluster::is_ipv6;
use crate::error::{Result, invalid};
use crate::{AwsSettings, digest, tags};

pub(super) const NAME_PREFIX: &str = "karpenter.k8s.aws/";

/// What differs between the templates of one class, beside labels and taints.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct TemplateVariant {
    pub image_id: String,
    pub max_pods: Option<i64>,
    pub efa_interfaces: i32,
    pub market: Market,
    pub dedicated: bool,
    pub placement_group_id: Option<String>,
    pub partition: Option<i32>,
}

impl TemplateVariant {
    /// Returns every field, for the digest that names a template.
    fn to_json(&self) -> Value {
        let Self {
            image_id,
            max_pods,
            efa_interfaces,
            market,
            dedicated,
            placement_group_id,
            partition,
        } = self;
        let kind = match market {
            Market::OnDemand => "on-demand",
            Market::Spot => "spot",
            Market::Reservation(_) => "reserved",
            Market::Interruptible(_) => "interruptible",
            Market::Block(_) => "capacity-block",
        };
        let market = (kind, market.reservation_id());
        json!([
            image_id,
            max_pods,
            efa_interfaces,
            market,
            dedicated,
            placement_group_id,
            partition
        ])
    }
}

/// How an instance is paid for. The variants for capacity reservations hold the reservation's id.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) enum Market {
    #[default]
    OnDemand,
    Spot,
    Reservation(String),
    Interruptible(String),
    Block(String),
}

impl Market {
    pub fn of_reservation(reservation: &Reservation) -> Self {
        match reservation.id.clone() {
            id if reservation.kind == "capacity-block" => Self::Block(id),
            id if reservation.interruptible => Self::Interruptible(id),
            id => Self::Reservation(id),
        }
    }

    pub fn reservation_id(&self) -> Option<&str> {
        match self {
            Self::OnDemand | Self::Spot => None,
            Self::Reservation(id) | Self::Interruptible(id) | Self::Block(id) => Some(id),
        }
    }
}

/// A launch template, which may not exist in EC2 yet.
pub(crate) struct DesiredTemplate {
    pub name: String,
    pub variant: TemplateVariant,
    pub tags: Labels,
    pub ipv6: bool,
    pub data: RequestLaunchTemplateData,
}

impl DesiredTemplate {
    pub fn new(
        settings: &AwsSettings,
        cluster: &Cluster,
        class: &NodeClass,
        labels: &Labels,
        taints: &[Taint],
        variant: TemplateVariant,
    ) -> Result<Self> {
        let node = NodeOptions {
            labels: labels.clone(),
            taints: taints.to_vec(),
            max_pods: variant.max_pods,
        };
        let user_data = joiner_bootstrap::render(class, cluster, &node)
            .map_err(|error| invalid("UserDataInvalid", error.to_string()))?;
        let pool = labels.get(keys::NODE_POOL).map_or("", String::as_str);
        let tags = tags::of_pool(&settings.cluster_name, class, pool);
        let spec = &class.spec;
        let status = &class.status;
        let ipv6 = is_ipv6(cluster);
        let profile = LaunchTemplateIamInstanceProfileSpecificationRequest::builder();
        let nested = spec.cpu_options.nested_virtualization.as_deref();
        let disks: Vec<_> = class.disks().iter().map(disk).collect();
        let data = RequestLaunchTemplateData::builder()
            .image_id(&variant.image_id)
            .set_user_data((!user_data.is_empty()).then(|| BASE64_STANDARD.encode(&user_data)))
            .iam_instance_profile(profile.set_name(status.instance_profile.clone()).build())
            .set_block_device_mappings((!disks.is_empty()).then_some(disks))
            .set_network_interfaces(Some(interfaces(class, variant.efa_interfaces, ipv6)))
            .metadata_options(metadata_options(&spec.metadata_options))
            .monitoring(
                LaunchTemplatesMonitoringRequest::builder()
                    .enabled(spec.detailed_monitoring == Some(true))
                    .build(),
            )
            .placement(placement(&variant))
            .set_cpu_options(nested.map(|on| {
                LaunchTemplateCpuOptionsRequest::builder()
                    .nested_virtualization(on.into())
                    .build()
            }))
            .set_capacity_reservation_specification(
                settings
                    .reserved_capacity
                    .then(|| reservation(&variant.market)),
            )
            .set_instance_market_options(market_options(&variant.market))
            .set_tag_specifications(Some(tag_specifications(&variant.market, &tags)))
            .build();
        let inputs = json!([
            spec,
            status.security_groups,
            status.instance_profile,
            variant.to_json(),
            tags,
            user_data,
            ipv6,
            settings.reserved_capacity,
        ]);
        let name = format!("{NAME_PREFIX}{}", digest(&inputs.to_string()));
        Ok(Self {
            name,
            variant,
            tags,
            ipv6,
            data,
        })
    }
}

fn disk(mapping: &BlockDeviceMapping) -> LaunchTemplateBlockDeviceMappingRequest {
    let ebs = mapping.ebs.as_ref().map(|ebs| {
        let gibibytes = ebs
            .volume_size
            .map(|size| size.0.unsigned_abs().div_ceil(1 << 30));
        LaunchTemplateEbsBlockDeviceRequest::builder()
            .set_volume_size(gibibytes.map(|size| size.try_into().unwrap_or(i32::MAX)))
            .set_volume_type(ebs.volume_type.as_deref().map(Into::into))
            .set_snapshot_id(ebs.snapshot_id.clone())
            .set_iops(ebs.iops.filter(|iops| *iops != 0))
            .set_throughput(ebs.throughput.filter(|throughput| *throughput != 0))
            .set_encrypted(ebs.encrypted)
            .set_kms_key_id(ebs.kms_key_id.clone())
            .set_delete_on_termination(ebs.delete_on_termination)
            .set_volume_initialization_rate(ebs.volume_initialization_rate)
            .build()
    });
    LaunchTemplateBlockDeviceMappingRequest::builder()
        .set_device_name(mapping.device_name.clone())
        .set_ebs(ebs)
        .build()
}

/// Returns the network interfaces to attach: the class's own, or else one EFA on each card if the
/// NodeClaim asks for EFA, or else one plain interface.
pub(super) fn layout(class: &NodeClass, efa_interfaces: i32) -> Vec<NetworkInterface> {
    if !class.spec.network_interfaces.is_empty() {
        return class.spec.network_interfaces.clone();
    }
    let on_card = |card: i32| NetworkInterface {
        network_card_index: card,
        device_index: card.min(1),
        interface_type: if efa_interfaces > 0 {
            "efa"
        } else {
            "interface"
        }
        .to_owned(),
    };
    (0..efa_interfaces.max(1)).map(on_card).collect()
}

fn interfaces(class: &NodeClass, efa_interfaces: i32, ipv6: bool) -> Vec<Interface> {
    let spec = &class.spec;
    let tracking = spec.connection_tracking.as_ref().map(|tracking| {
        ConnectionTrackingSpecificationRequest::builder()
            .set_tcp_established_timeout(tracking.tcp_established_timeout)
            .set_udp_stream_timeout(tracking.udp_stream_timeout)
            .set_udp_timeout(tracking.udp_timeout)
            .build()
    });
    let one = |wanted: NetworkInterface| {
        let interface = Interface::builder()
            .network_card_index(wanted.network_card_index)
            .device_index(wanted.device_index)
            .interface_type(&wanted.interface_type)
            .set_groups(Some(
                class
                    .status
                    .security_groups
                    .iter()
                    .map(|group| group.id.clone())
                    .collect(),
            ));
        if wanted.is_efa_only() {
            return interface.build();
        }
        let is_primary = (wanted.network_card_index, wanted.device_index) == (0, 0);
        let prefixes = spec.ip_prefix_count.filter(|count| *count > 0);
        let interface = interface
            .set_associate_public_ip_address(if is_primary {
                spec.associate_public_ip_address
            } else {
                None
            })
            .set_connection_tracking_specification(tracking.clone());
        if ipv6 {
            interface
                .primary_ipv6(is_primary)
                .ipv6_address_count(1)
                .set_ipv6_prefix_count(prefixes)
                .build()
        } else {
            interface.set_ipv4_prefix_count(prefixes).build()
        }
    };
    layout(class, efa_interfaces).into_iter().map(one).collect()
}

fn metadata_options(options: &MetadataOptions) -> LaunchTemplateInstanceMetadataOptionsRequest {
    LaunchTemplateInstanceMetadataOptionsRequest::builder()
        .http_endpoint(options.http_endpoint.as_str().into())
        .http_protocol_ipv6(options.http_protocol_ipv6.as_str().into())
        .http_put_response_hop_limit(options.http_put_response_hop_limit)
        .http_tokens(options.http_tokens.as_str().into())
        // Where the account's default turns this on, EC2 refuses tag keys with a slash.
        .instance_metadata_tags(LaunchTemplateInstanceMetadataTagsState::Disabled)
        .build()
}

fn placement(variant: &TemplateVariant) -> LaunchTemplatePlacementRequest {
    LaunchTemplatePlacementRequest::builder()
        .tenancy(if variant.dedicated {
            Tenancy::Dedicated
        } else {
            Tenancy::Default
        })
        .set_group_id(variant.placement_group_id.clone())
        .set_partition_number(variant.partition)
        .build()
}

/// Targets the market's capacity reservation. A launch without one stays out of open reservations,
/// because the planner counts their slots.
fn reservation(market: &Market) -> LaunchTemplateCapacityReservationSpecificationRequest {
    let request = LaunchTemplateCapacityReservationSpecificationRequest::builder();
    match market.reservation_id() {
        Some(id) => request
            .capacity_reservation_preference(
                CapacityReservationPreference::CapacityReservationsOnly,
            )
            .capacity_reservation_target(
                CapacityReservationTarget::builder()
                    .capacity_reservation_id(id)
                    .build(),
            ),
        None => request.capacity_reservation_preference(CapacityReservationPreference::None),
    }
    .build()
}

fn market_options(market: &Market) -> Option<LaunchTemplateInstanceMarketOptionsRequest> {
    let market_type = match market {
        Market::Block(_) => MarketType::CapacityBlock,
        Market::Interruptible(_) => MarketType::InterruptibleCapacityReservation,
        _ => return None,
    };
    Some(
        LaunchTemplateInstanceMarketOptionsRequest::builder()
            .market_type(market_type)
            .build(),
    )
}

/// Tags the resources that the `CreateFleet` call cannot tag.
fn tag_specifications(
    market: &Market,
    tags: &Labels,
) -> Vec<LaunchTemplateTagSpecificationRequest> {
    let spot_request = (*market == Market::Spot).then_some(ResourceType::SpotInstancesRequest);
    let one = |kind| {
        LaunchTemplateTagSpecificationRequest::builder()
            .resource_type(kind)
            .set_tags(tags::to_ec2(tags))
    };
    [ResourceType::NetworkInterface]
        .into_iter()
        .chain(spot_request)
        .map(|kind| one(kind).build())
        .collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use joiner_model::ImageFamily;

    use super::*;

    fn name(class: &NodeClass, variant: TemplateVariant) -> String {
        let cluster = Cluster::default();
        DesiredTemplate::new(
            &AwsSettings::default(),
            &cluster,
            class,
            &Labels::new(),
            &[],
            variant,
        )
        .unwrap()
        .name
    }

    #[test]
    fn templates_share_a_name_only_if_they_are_the_same() {
        let mut class = NodeClass::default();
        class.spec.ami_family = Some(ImageFamily::Custom);
        let plain = TemplateVariant::default;
        let reserved = |market: fn(String) -> Market, id: &str| TemplateVariant {
            market: market(id.into()),
            ..plain()
        };
        let variants = [
            plain(),
            TemplateVariant {
                image_id: "ami-1".into(),
                ..plain()
            },
            TemplateVariant {
                efa_interfaces: 1,
                ..plain()
            },
            TemplateVariant {
                dedicated: true,
                ..plain()
            },
            TemplateVariant {
                partition: Some(1),
                ..plain()
            },
            TemplateVariant {
                market: Market::Spot,
                ..plain()
            },
            reserved(Market::Reservation, "cr-1"),
            reserved(Market::Reservation, "cr-2"),
            reserved(Market::Interruptible, "cr-1"),
            reserved(Market::Block, "cr-1"),
        ];
        let names: BTreeSet<_> = variants
            .iter()
            .map(|variant| name(&class, variant.clone()))
            .collect();
        assert_eq!(names.len(), variants.len());
        assert!(names.contains(&name(&class, plain())));
        class.spec.detailed_monitoring = Some(true);
        assert!(!names.contains(&name(&class, plain())));
    }
}
