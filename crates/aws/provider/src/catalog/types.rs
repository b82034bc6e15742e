//! Looks up EC2's instance types, and the zones that offer them.

use std::collections::{BTreeSet, HashMap};

use aws_sdk_ec2::types::SupportedAdditionalProcessorFeature as Feature;
use aws_sdk_ec2::types::{
    AttachmentLimitType, EbsOptimizedSupport, EphemeralNvmeSupport, InstanceTypeInfo, LocationType,
    UsageClassType,
};
use joiner_model::CatalogEntry;

use crate::Session;
use crate::error::Result;
use crate::tags::filter;

/// Returns Kubernetes' name for one of EC2's architectures. Macs and 32-bit instances have none.
pub(crate) fn architecture(name: &str) -> Option<&'static str> {
    match name {
        "x86_64" => Some("amd64"),
        "arm64" => Some("arm64"),
        _ => None,
    }
}

impl Session {
    /// Returns each instance type, without zones and prices, and whether it is sold as spot.
    pub(super) async fn instance_types(&self) -> Result<Vec<(CatalogEntry, bool)>> {
        let request = self
            .ec2
            .describe_instance_types()
            .filters(filter("supported-virtualization-type", ["hvm"]));
        let page = |token| {
            request
                .clone()
                .max_results(100)
                .set_next_token(token)
                .send()
        };
        let described = self
            .list("ec2:DescribeInstanceTypes", page, |page| {
                (page.instance_types, page.next_token)
            })
            .await?;
        let sells_spot = |info: &InstanceTypeInfo| {
            info.supported_usage_classes()
                .contains(&UsageClassType::Spot)
        };
        Ok(described
            .iter()
            .filter_map(|info| Some((with_devices(info, basics(info)?), sells_spot(info))))
            .collect())
    }

    /// Returns the zones that offer each instance type.
    pub(super) async fn offered_zones(&self) -> Result<HashMap<String, BTreeSet<String>>> {
        let request = self
            .ec2
            .describe_instance_type_offerings()
            .location_type(LocationType::AvailabilityZone);
        let page = |token| {
            request
                .clone()
                .max_results(1000)
                .set_next_token(token)
                .send()
        };
        let action = "ec2:DescribeInstanceTypeOfferings";
        let mut zones = HashMap::<_, BTreeSet<_>>::new();
        for offering in self
            .list(action, page, |page| {
                (page.instance_type_offerings, page.next_token)
            })
            .await?
        {
            if let (Some(name), Some(zone)) = (offering.instance_type, offering.location) {
                zones
                    .entry(name.as_str().to_owned())
                    .or_default()
                    .insert(zone);
            }
        }
        Ok(zones)
    }
}

fn basics(info: &InstanceTypeInfo) -> Option<CatalogEntry> {
    let processor = info.processor_info()?;
    let network = info.network_info()?;
    let cards = network.network_cards();
    let default_card = cards
        .iter()
        .find(|card| card.network_card_index == network.default_network_card_index);
    let gigabits = cards
        .iter()
        .filter_map(|card| card.baseline_bandwidth_in_gbps)
        .sum();
    Some(CatalogEntry {
        name: info.instance_type()?.as_str().to_owned(),
        arch: processor
            .supported_architectures()
            .iter()
            .find_map(|name| architecture(name.as_str()))?
            .to_owned(),
        vcpus: positive(info.v_cpu_info()?.default_v_cpus)?,
        memory_mib: info.memory_info()?.size_in_mib?.try_into().ok()?,
        max_enis: positive(
            default_card.map_or(network.maximum_network_interfaces, |card| {
                card.maximum_network_interfaces
            }),
        )?,
        ipv4_per_eni: positive(network.ipv4_addresses_per_interface)?,
        efa_interfaces: positive(
            network
                .efa_info()
                .and_then(|efa| efa.maximum_efa_interfaces),
        )
        .unwrap_or(0),
        encryption_in_transit: network.encryption_in_transit_supported,
        network_bandwidth_mbps: thousandths(gigabits),
        network_cards: positive(network.maximum_network_cards),
        nested_virtualization: Some(
            processor
                .supported_features()
                .contains(&Feature::NestedVirtualization),
        ),
        cpu_manufacturer: processor.manufacturer.clone(),
        cpu_clock_mhz: processor.sustained_clock_speed_in_ghz.and_then(thousandths),
        hypervisor: info.hypervisor().map(|name| name.as_str().to_owned()),
        placement_strategies: info.placement_group_info().map(|groups| {
            let strategies = groups.supported_strategies().iter();
            strategies.map(|name| name.as_str().to_owned()).collect()
        }),
        ..CatalogEntry::default()
    })
}

fn with_devices(info: &InstanceTypeInfo, basics: CatalogEntry) -> CatalogEntry {
    let gpu = info.gpu_info().and_then(|gpus| gpus.gpus().first());
    let neuron = info
        .neuron_info()
        .and_then(|neuron| neuron.neuron_devices().first());
    let nvme = info
        .instance_storage_info()
        .filter(|disks| disks.nvme_support != Some(EphemeralNvmeSupport::Unsupported));
    let ebs = info.ebs_info();
    let optimized =
        ebs.filter(|ebs| ebs.ebs_optimized_support == Some(EbsOptimizedSupport::Default));
    let attachments = |kind| {
        positive(
            ebs.filter(|ebs| ebs.attachment_limit_type == Some(kind))?
                .maximum_ebs_attachments,
        )
    };
    CatalogEntry {
        gpu_count: positive(gpu.and_then(|gpu| gpu.count)).unwrap_or(0),
        gpu_name: gpu.and_then(|gpu| gpu.name.clone()),
        gpu_manufacturer: gpu.and_then(|gpu| gpu.manufacturer.clone()),
        gpu_memory_mib: positive(gpu.and_then(|gpu| gpu.memory_info()?.size_in_mib))
            .unwrap_or(0)
            .into(),
        accelerator_count: positive(neuron.and_then(|device| device.count)).unwrap_or(0),
        accelerator_name: neuron.and_then(|device| device.name.clone()),
        neuron_cores: positive(
            neuron.and_then(|device| device.count?.checked_mul(device.core_info()?.count?)),
        ),
        local_nvme_gb: nvme
            .and_then(|disks| disks.total_size_in_gb?.try_into().ok())
            .unwrap_or(0),
        ebs_bandwidth_mbps: positive(
            optimized.and_then(|ebs| ebs.ebs_optimized_info()?.maximum_bandwidth_in_mbps),
        ),
        dedicated_ebs_attachments: attachments(AttachmentLimitType::Dedicated),
        shared_ebs_attachments: attachments(AttachmentLimitType::Shared),
        ..basics
    }
}

fn positive(number: Option<i32>) -> Option<u32> {
    number?.try_into().ok().filter(|number| *number > 0)
}

fn thousandths(number: f64) -> Option<u32> {
    Some((number * 1000.0).round() as u32).filter(|number| *number > 0)
}
