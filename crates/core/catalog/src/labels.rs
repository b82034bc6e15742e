//! The well-known labels that an instance type gives its nodes, such as
//! `karpenter.k8s.aws/instance-cpu`.

use joiner_model::{CatalogEntry, ImageFamily, Labels, keys};

use crate::built_in::family;

pub(crate) fn labels(entry: &CatalogEntry, region: &str, image: ImageFamily) -> Labels {
    let standard = [
        (keys::INSTANCE_TYPE, entry.name.as_str()),
        (keys::ARCH, &entry.arch),
        (
            keys::OS,
            if image.is_windows() {
                "windows"
            } else {
                "linux"
            },
        ),
        (
            keys::WINDOWS_BUILD,
            image.windows_build().unwrap_or_default(),
        ),
        (keys::REGION, region),
    ];
    let standard = standard
        .into_iter()
        .map(|(key, value)| (key.to_owned(), value.to_owned()));
    let described = description(entry)
        .filter_map(|(name, value)| Some(([keys::INSTANCE_PREFIX, name].concat(), value?)));
    standard
        .chain(described)
        .filter(|(_, value)| !value.is_empty())
        .collect()
}

fn description(entry: &CatalogEntry) -> impl Iterator<Item = (&'static str, Option<String>)> {
    let family = family(&entry.name);
    let (category, generation) = category_and_generation(family).unzip();
    [
        ("category", text(category)),
        ("family", text(Some(family))),
        ("generation", text(generation)),
        (
            "size",
            text(entry.name.split_once('.').map(|(_, size)| size)),
        ),
        ("cpu", number(entry.vcpus)),
        ("cpu-manufacturer", text(entry.cpu_manufacturer.as_deref())),
        (
            "cpu-sustained-clock-speed-mhz",
            entry.cpu_clock_mhz.and_then(number),
        ),
        ("memory", number(entry.memory_mib)),
        ("ebs-bandwidth", entry.ebs_bandwidth_mbps.and_then(number)),
        (
            "network-bandwidth",
            entry.network_bandwidth_mbps.and_then(number),
        ),
        ("local-nvme", number(entry.local_nvme_gb)),
        ("hypervisor", text(entry.hypervisor.as_deref())),
        (
            "encryption-in-transit-supported",
            entry
                .encryption_in_transit
                .map(|supported| supported.to_string()),
        ),
        (
            "capability-flex",
            Some(family.contains("-flex").to_string()),
        ),
        ("tenancy", text(Some("default"))),
        ("gpu-name", text(entry.gpu_name.as_deref())),
        ("gpu-manufacturer", text(entry.gpu_manufacturer.as_deref())),
        // EC2 counts a fraction of a GPU as 0. The label must exist even so, because it selects the
        // image that has the drivers.
        (
            "gpu-count",
            number(entry.gpu_count).or_else(|| text(entry.gpu_name.as_ref().and(Some("0")))),
        ),
        ("gpu-memory", number(entry.gpu_memory_mib)),
        ("accelerator-name", text(entry.accelerator_name.as_deref())),
        (
            "accelerator-manufacturer",
            text(entry.accelerator_name.as_ref().and(Some("aws"))),
        ),
        ("accelerator-count", number(entry.accelerator_count)),
    ]
    .into_iter()
}

fn text(value: Option<&str>) -> Option<String> {
    value.map(|value| value.to_lowercase().replace(' ', "-"))
}

fn number(value: impl Into<u64>) -> Option<String> {
    Some(value.into())
        .filter(|value| *value != 0)
        .map(|value| value.to_string())
}

/// Splits an instance family, such as `c7gn` into `c` and `7`, or `u-6tb1` into `u` and `1`.
fn category_and_generation(family: &str) -> Option<(&str, &str)> {
    let (category, rest) = family.split_at(family.find(|c: char| !c.is_ascii_lowercase())?);
    let rest = rest
        .strip_prefix('-')
        .and_then(|rest| rest.split_once("tb"))
        .map_or(rest, |(_, rest)| rest);
    let generation = rest.split(|c: char| !c.is_ascii_digit()).next()?;
    (!category.is_empty() && !generation.is_empty()).then_some((category, generation))
}
