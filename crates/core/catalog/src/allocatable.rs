//! Estimates a node's capacity as the kubelet will report it, and its allocatable: capacity minus
//! `kubeReserved`, `systemReserved` and the eviction thresholds.

use joiner_model::{
    BlockDeviceMapping, CatalogEntry, ImageFamily, InstanceStorePolicy, NodeClass, Resources,
    Settings, Threshold, keys,
};

use crate::devices;

const MIB: i64 = 1 << 20;
const GIB: i64 = 1 << 30;
/// Graviton instances keep this much memory for the kernel's contiguous memory allocator.
const ARM_RESERVED_MIB: u64 = 64;
const WINDOWS_PODS: i64 = 110;
const ASSUMED_DISK: i64 = 20 * GIB;

pub(crate) fn capacity(entry: &CatalogEntry, class: &NodeClass, settings: &Settings) -> Resources {
    let mut capacity = devices::devices(entry, class);
    capacity.cpu = i64::from(entry.vcpus) * 1000;
    capacity.memory = memory(entry, settings.vm_memory_overhead);
    capacity.pods = pods(entry, class, settings.reserved_enis);
    capacity.ephemeral_storage = storage(entry, class);
    capacity
}

pub(crate) fn allocatable(
    entry: &CatalogEntry,
    class: &NodeClass,
    capacity: &Resources,
) -> Resources {
    let kubelet = &class.spec.kubelet;
    // Amazon Linux sizes its memory reservation by the ENI-limited pod count, whatever `maxPods`
    // says.
    let reserves_for_max_pods =
        class.family() == ImageFamily::Bottlerocket || class.family().is_windows();
    let slots = if reserves_for_max_pods {
        capacity.pods
    } else {
        eni_limited_pods(entry, class, 0)
    };
    let reserved_memory = slots.saturating_mul(11 * MIB).saturating_add(255 * MIB);
    let eviction = |signal, default| {
        kubelet
            .eviction_hard
            .get(signal)
            .copied()
            .unwrap_or(default)
    };
    let mut allocatable = capacity.clone();
    for (name, kube_default, threshold) in [
        (keys::CPU, reserved_cpu(capacity.cpu), Threshold::Amount(0)),
        (
            keys::MEMORY,
            reserved_memory,
            eviction("memory.available", Threshold::Amount(100 * MIB)),
        ),
        (
            keys::EPHEMERAL_STORAGE,
            GIB,
            eviction("nodefs.available", Threshold::Percent(10.0)),
        ),
    ] {
        let whole = capacity.get(name);
        let kept = [
            kubelet
                .kube_reserved
                .0
                .get(name)
                .copied()
                .unwrap_or(kube_default),
            kubelet.system_reserved.0.get(name).copied().unwrap_or(0),
            amount(threshold, whole),
        ];
        allocatable.set(
            name,
            kept.into_iter().fold(whole, i64::saturating_sub).max(0),
        );
    }
    allocatable
}

fn amount(threshold: Threshold, whole: i64) -> i64 {
    match threshold {
        Threshold::Amount(amount) => amount,
        Threshold::Percent(100.0..) => 0,
        Threshold::Percent(percent) => (whole as f64 * percent / 100.0).ceil() as i64,
    }
}

/// Returns the default `kubeReserved` CPU: 6% of the first core, 1% of the second, 0.5% of the next
/// two and 0.25% of the rest.
fn reserved_cpu(millicores: i64) -> i64 {
    [
        (0, 1000, 600),
        (1000, 2000, 100),
        (2000, 4000, 50),
        (4000, i64::MAX, 25),
    ]
    .into_iter()
    .map(|(from, to, basis_points)| (millicores.min(to) - from).max(0) * basis_points / 10_000)
    .sum()
}

fn memory(entry: &CatalogEntry, vm_overhead: f64) -> i64 {
    let nominal = entry.memory_mib.saturating_sub(if entry.arch == "arm64" {
        ARM_RESERVED_MIB
    } else {
        0
    }) as f64;
    ((nominal - (nominal * vm_overhead).ceil()).max(0.0) as i64).saturating_mul(MIB)
}

fn pods(entry: &CatalogEntry, class: &NodeClass, reserved_enis: u32) -> i64 {
    let kubelet = &class.spec.kubelet;
    let family = class.family();
    let default = if family.is_windows() {
        WINDOWS_PODS
    } else {
        eni_limited_pods(entry, class, reserved_enis)
    };
    let per_core = kubelet
        .pods_per_core
        .filter(|count| *count > 0 && family != ImageFamily::Bottlerocket);
    let by_cores = per_core.map_or(i64::MAX, |count| {
        i64::from(count).saturating_mul(entry.vcpus.into())
    });
    kubelet.max_pods.map_or(default, i64::from).min(by_cores)
}

/// Returns the ENI-limited pod count: one pod for each secondary IPv4 address, and two more that
/// use the host network.
fn eni_limited_pods(entry: &CatalogEntry, class: &NodeClass, reserved_enis: u32) -> i64 {
    let on_default_card = class
        .spec
        .network_interfaces
        .iter()
        .filter(|interface| interface.network_card_index == 0);
    let efa_only = on_default_card
        .filter(|interface| interface.is_efa_only())
        .count() as i64;
    match i64::from(entry.max_enis) - i64::from(reserved_enis) - efa_only {
        ..=0 => 0,
        interfaces => interfaces
            .saturating_mul(entry.ipv4_per_eni.saturating_sub(1).into())
            .saturating_add(2),
    }
}

fn storage(entry: &CatalogEntry, class: &NodeClass) -> i64 {
    if class.spec.instance_store_policy == Some(InstanceStorePolicy::Raid0)
        && entry.local_nvme_gb > 0
    {
        return i64::try_from(entry.local_nvme_gb)
            .unwrap_or(i64::MAX)
            .saturating_mul(1_000_000_000);
    }
    let disks = &class.spec.block_device_mappings;
    let size = |disk: Option<&BlockDeviceMapping>| Some(disk?.ebs.as_ref()?.volume_size?.0);
    let by_family = match class.family().default_disks().last() {
        Some(&(device, gibibytes)) => size(
            disks
                .iter()
                .find(|disk| disk.device_name.as_deref() == Some(device)),
        )
        .unwrap_or(gibibytes * GIB),
        None => size(disks.last()).unwrap_or(ASSUMED_DISK),
    };
    size(disks.iter().find(|disk| disk.root_volume)).unwrap_or(by_family)
}
