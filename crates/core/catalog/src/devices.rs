//! An instance type's extended resources, such as GPUs and pod ENIs, its EBS attachment limit, and
//! what a burstable type charges for CPU.

use std::collections::HashMap;
use std::sync::LazyLock;

use joiner_model::{Burst, CatalogEntry, ImageFamily, NodeClass, Resources, keys};

use crate::built_in::family;

/// The published number of pod ENIs of each instance type.
static POD_ENIS: LazyLock<HashMap<String, u32>> = LazyLock::new(|| {
    let lines = include_str!("../data/pod_enis.txt").lines();
    let families = lines
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| line.split_once(' '));
    let mut counts = HashMap::new();
    for (family, sizes) in families {
        for (size, count) in sizes.split(' ').filter_map(|pair| pair.split_once('=')) {
            let count = count.parse().expect("the table holds numbers");
            counts.insert(format!("{family}.{size}"), count);
        }
    }
    counts
});

pub(crate) fn devices(entry: &CatalogEntry, class: &NodeClass) -> Resources {
    let gpus_of = |maker: &str| {
        let made_by = entry
            .gpu_manufacturer
            .as_ref()
            .is_some_and(|name| name.eq_ignore_ascii_case(maker));
        if made_by { entry.gpu_count } else { 0 }
    };
    let interfaces = &class.spec.network_interfaces;
    let efa_only = interfaces
        .iter()
        .filter(|interface| interface.is_efa_only())
        .count() as u32;
    let windows = class.family().is_windows();
    [
        (keys::NVIDIA_GPU, gpus_of("nvidia")),
        ("amd.com/gpu", gpus_of("amd")),
        ("habana.ai/gaudi", gpus_of("habana")),
        (keys::NEURON, entry.accelerator_count),
        (
            "aws.amazon.com/neuroncore",
            entry.neuron_cores.unwrap_or_else(|| neuron_cores(entry)),
        ),
        (
            "vpc.amazonaws.com/efa",
            if interfaces.is_empty() {
                entry.efa_interfaces
            } else {
                efa_only
            },
        ),
        (
            keys::POD_ENI,
            entry
                .branch_interfaces
                .or_else(|| POD_ENIS.get(&entry.name).copied())
                .unwrap_or_else(|| branch_interfaces(entry)),
        ),
        (
            keys::WINDOWS_ADDRESS,
            if windows {
                entry.ipv4_per_eni.saturating_sub(1)
            } else {
                0
            },
        ),
    ]
    .into_iter()
    .map(|(name, count)| (name, i64::from(count)))
    .collect()
}

/// Derives the Neuron cores for catalogues that list accelerators without their cores.
fn neuron_cores(entry: &CatalogEntry) -> u32 {
    let each = match entry
        .accelerator_name
        .as_deref()
        .map(str::to_lowercase)
        .as_deref()
    {
        Some("inferentia") => 4,
        Some("inferentia2" | "trainium") => 2,
        Some("trainium2") => 8,
        _ => 0,
    };
    entry.accelerator_count.saturating_mul(each)
}

/// Estimates how many pod ENIs a type has that is not in [`POD_ENIS`]: as many as the
/// general-purpose type of the same size.
fn branch_interfaces(entry: &CatalogEntry) -> u32 {
    if baseline_millicores(&entry.name).is_some() || entry.hypervisor.as_deref() == Some("xen") {
        return 0;
    }
    match if entry.name.contains("-flex") {
        entry.vcpus / 2
    } else {
        entry.vcpus
    } {
        ..2 => 4,
        2..4 => 9,
        4..8 => 18,
        8..16 => 38,
        16..64 => 54,
        64.. => 107,
    }
}

/// Returns how many volumes the EBS CSI driver can attach beside the node's own disks.
pub(crate) fn ebs_attachments(entry: &CatalogEntry, own_disks: usize) -> u32 {
    let shared = || match entry.hypervisor.as_deref() {
        Some("xen") => entry.shared_ebs_attachments.unwrap_or(40),
        // The VPC CNI attaches a second network interface before the driver counts the attachments
        // that are left.
        _ => entry
            .shared_ebs_attachments
            .unwrap_or(27 - u32::from(entry.local_nvme_gb > 0))
            .saturating_sub(1),
    };
    entry
        .dedicated_ebs_attachments
        .unwrap_or_else(shared)
        .saturating_sub(own_disks.max(1) as u32)
}

pub(crate) fn burst(entry: &CatalogEntry, image: ImageFamily) -> Option<Burst> {
    let surcharge = match (image.is_windows(), entry.arch.as_str()) {
        (true, _) => 0.096,
        (false, "arm64") => 0.04,
        (false, _) => 0.05,
    };
    Some(Burst {
        baseline_millicores: baseline_millicores(&entry.name)?,
        surcharge,
    })
}

/// Returns the CPU that a burstable type's hourly credits pay for. Families after T4g are assumed
/// to earn what T3 and T4g do.
fn baseline_millicores(instance_type: &str) -> Option<i64> {
    let generation = family(instance_type)
        .strip_prefix('t')?
        .chars()
        .next()
        .filter(char::is_ascii_digit)?;
    let (t2, later) = match instance_type.split_once('.')?.1 {
        "nano" => (50, 100),
        "micro" => (100, 200),
        "small" => (200, 400),
        "medium" => (400, 400),
        "large" => (600, 600),
        "xlarge" => (900, 1600),
        "2xlarge" => (1360, 3200),
        _ => return None,
    };
    Some(if generation <= '2' { t2 } else { later })
}
