//! Parses the files of `/proc` and of cgroups.

use super::usage::{DeviceUsage, UsageMeter};
use crate::rates::CounterHistory;

/// A tick of `/proc/stat` is a hundredth of a second, and CPU is reported in thousandths of a core.
const MILLIS_IN_A_TICK: f64 = 10.0;
const SECTOR_BYTES: f64 = 512.0;
/// These prefixes name loopback, the node's ends of pods' links, tunnels and traffic shapers. Their
/// traffic is counted at the interface where it leaves the node.
const INNER_INTERFACES: &str = "lo veth eni vlan cali lxc cilium_ cni docker nerdctl flannel tunl \
                                vxlan dummy pod-id-link kube-ipvs nodelocaldns ifb bwp";

pub fn number(text: &str) -> Option<f64> {
    text.trim().parse::<u64>().ok().map(|whole| whole as f64)
}

/// Returns the number after `key`, in lines such as `anon 4096` or `MemTotal: 16 kB`.
pub fn field(text: &str, key: &str) -> Option<f64> {
    text.lines().find_map(|line| {
        let mut words = line.split_ascii_whitespace();
        if words.next()? == key {
            number(words.next()?)
        } else {
            None
        }
    })
}

fn numbers(text: &str) -> Vec<f64> {
    text.split_ascii_whitespace().map_while(number).collect()
}

/// Reads `/proc/stat`. Time spent waiting for a disk or for the hypervisor does not count as usage.
pub fn node_cpu(stat: &str, meter: &mut UsageMeter) {
    let ticks = stat
        .lines()
        .find_map(|line| line.strip_prefix("cpu "))
        .map(numbers)
        .unwrap_or_default();
    if let [user, nice, system, _idle, _iowait, irq, softirq, ..] = ticks[..] {
        meter.counter("cpu_usage_user", Some((user + nice) * MILLIS_IN_A_TICK));
        meter.counter(
            "cpu_usage_system",
            Some((system + irq + softirq) * MILLIS_IN_A_TICK),
        );
        meter.add("cpu_usage_total", ["cpu_usage_user", "cpu_usage_system"]);
    }
    let cores = stat
        .lines()
        .filter(|line| line.starts_with("cpu") && !line.starts_with("cpu "))
        .count();
    meter.gauge("cpu_limit", (cores > 0).then_some(cores as f64 * 1000.0));
}

/// Reads `/proc/meminfo`, and adds it up as the kubelet does for the root cgroup.
pub fn node_memory(meminfo: &str, meter: &mut UsageMeter) {
    let bytes = |key: &str| field(meminfo, key).map(|kibibytes| kibibytes * 1024.0);
    let rss = bytes("AnonPages:");
    let cache = [bytes("Cached:"), bytes("Buffers:")]
        .into_iter()
        .sum::<Option<f64>>();
    meter.gauge("memory_limit", bytes("MemTotal:"));
    meter.gauge("memory_rss", rss);
    meter.gauge("memory_cache", cache);
    meter.gauge("memory_mapped_file", bytes("Mapped:"));
    meter.gauge(
        "memory_swap",
        bytes("SwapTotal:")
            .zip(bytes("SwapFree:"))
            .map(|(all, free)| all - free),
    );
    working_set(
        meter,
        [rss, cache].into_iter().sum(),
        bytes("Inactive(file):"),
    );
}

fn working_set(meter: &mut UsageMeter, usage: Option<f64>, inactive_files: Option<f64>) {
    meter.gauge("memory_usage", usage);
    meter.gauge(
        "memory_working_set",
        usage
            .zip(inactive_files)
            .map(|(usage, idle)| (usage - idle).max(0.0)),
    );
}

fn faults(meter: &mut UsageMeter, minor: Option<f64>, major: Option<f64>) {
    meter.counter("memory_pgfault", minor);
    meter.counter("memory_pgmajfault", major);
    meter.add(
        "memory_failures_total",
        ["memory_pgfault", "memory_pgmajfault"],
    );
}

/// Measures a cgroup of version 2. `read` returns the text of one of its files, which is empty if
/// the cgroup is gone.
pub fn cgroup_v2(read: impl Fn(&str) -> String, meter: &mut UsageMeter) {
    let cpu = read("cpu.stat");
    let memory = read("memory.stat");
    for (name, key) in [
        ("cpu_usage_total", "usage_usec"),
        ("cpu_usage_user", "user_usec"),
        ("cpu_usage_system", "system_usec"),
    ] {
        meter.counter(name, field(&cpu, key).map(|micros| micros / 1e3));
    }
    for (name, key) in [
        ("memory_rss", "anon"),
        ("memory_cache", "file"),
        ("memory_mapped_file", "file_mapped"),
    ] {
        meter.gauge(name, field(&memory, key));
    }
    meter.gauge("memory_swap", number(&read("memory.swap.current")));
    meter.gauge("memory_max_usage", number(&read("memory.peak")));
    working_set(
        meter,
        number(&read("memory.current")),
        field(&memory, "inactive_file"),
    );
    faults(
        meter,
        field(&memory, "pgfault"),
        field(&memory, "pgmajfault"),
    );
}

/// Measures a cgroup of version 1, with `read` as for [`cgroup_v2`].
pub fn cgroup_v1(read: impl Fn(&str) -> String, meter: &mut UsageMeter) {
    let cpu = read("cpuacct.stat");
    let memory = read("memory.stat");
    meter.counter(
        "cpu_usage_total",
        number(&read("cpuacct.usage")).map(|nanos| nanos / 1e6),
    );
    for (name, key) in [("cpu_usage_user", "user"), ("cpu_usage_system", "system")] {
        meter.counter(name, field(&cpu, key).map(|ticks| ticks * MILLIS_IN_A_TICK));
    }
    for (name, key) in [
        ("memory_rss", "total_rss"),
        ("memory_cache", "total_cache"),
        ("memory_mapped_file", "total_mapped_file"),
        ("memory_swap", "total_swap"),
    ] {
        meter.gauge(name, field(&memory, key));
    }
    meter.gauge(
        "memory_max_usage",
        number(&read("memory.max_usage_in_bytes")),
    );
    meter.gauge("memory_failcnt", number(&read("memory.failcnt")));
    working_set(
        meter,
        number(&read("memory.usage_in_bytes")),
        field(&memory, "total_inactive_file"),
    );
    faults(
        meter,
        field(&memory, "total_pgfault"),
        field(&memory, "total_pgmajfault"),
    );
}

/// Reads `/proc/PID/net/dev`. `owner` tells one network namespace from another.
pub fn interfaces(
    table: &str,
    owner: &str,
    rates: &mut CounterHistory,
    seconds: f64,
) -> Vec<DeviceUsage> {
    const COLUMNS: [(usize, &str); 8] = [
        (0, "network_rx_bytes"),
        (1, "network_rx_packets"),
        (2, "network_rx_errors"),
        (3, "network_rx_dropped"),
        (8, "network_tx_bytes"),
        (9, "network_tx_packets"),
        (10, "network_tx_errors"),
        (11, "network_tx_dropped"),
    ];
    let rows = table
        .lines()
        .filter_map(|line| line.trim_start().rsplit_once(':'));
    let outer = rows.filter(|(name, _)| {
        !INNER_INTERFACES
            .split(' ')
            .any(|start| name.starts_with(start))
    });
    let interface = |(name, counters): (&str, &str)| {
        let mut meter = UsageMeter::new(rates, (owner, name), seconds);
        let counters = numbers(counters);
        COLUMNS
            .into_iter()
            .for_each(|(column, metric)| meter.counter(metric, counters.get(column).copied()));
        meter.add(
            "network_total_bytes",
            ["network_rx_bytes", "network_tx_bytes"],
        );
        meter.into_device(name)
    };
    outer.map(interface).collect()
}

/// Reads `/proc/diskstats`. Only whole disks count, because partitions and mapped devices repeat
/// their disk's work.
pub fn disks(
    table: &str,
    is_disk: impl Fn(&str) -> bool,
    rates: &mut CounterHistory,
    seconds: f64,
) -> Vec<DeviceUsage> {
    let disk = |line: &str| {
        let mut words = line.split_ascii_whitespace().skip(2);
        let name = words.next().filter(|name| is_disk(name))?;
        let counters: Vec<_> = words.map_while(number).collect();
        let [reads, _, read_sectors, _, writes, _, written_sectors, ..] = counters[..] else {
            return None;
        };
        let mut meter = UsageMeter::new(rates, ("disk", name), seconds);
        meter.counter("diskio_io_serviced_read", Some(reads));
        meter.counter("diskio_io_serviced_write", Some(writes));
        meter.counter(
            "diskio_io_service_bytes_read",
            Some(read_sectors * SECTOR_BYTES),
        );
        meter.counter(
            "diskio_io_service_bytes_write",
            Some(written_sectors * SECTOR_BYTES),
        );
        meter.add(
            "diskio_io_serviced_total",
            ["diskio_io_serviced_read", "diskio_io_serviced_write"],
        );
        meter.add(
            "diskio_io_service_bytes_total",
            [
                "diskio_io_service_bytes_read",
                "diskio_io_service_bytes_write",
            ],
        );
        Some(meter.into_device(&format!("/dev/{name}")))
    };
    table.lines().filter_map(disk).collect()
}

/// A line of `/proc/PID/mountinfo`.
#[derive(Debug, PartialEq)]
pub struct MountInfo<'a> {
    /// The device number, as `MAJOR:MINOR`.
    pub number: &'a str,
    pub point: &'a str,
    pub device: &'a str,
}

/// Returns the writable mounts of block devices in `/proc/PID/mountinfo`. A read-only image is left
/// out, because it is always full.
pub fn mounts(table: &str) -> impl Iterator<Item = MountInfo<'_>> {
    table.lines().filter_map(|line| {
        let (mount, source) = line.split_once(" - ")?;
        let mut mount = mount.split(' ');
        let mut source = source.split(' ');
        let number = mount.nth(2)?;
        let point = mount.nth(1)?;
        let device = source.nth(1)?;
        let options = source.next()?;
        (device.starts_with("/dev/") && options.starts_with("rw")).then_some(MountInfo {
            number,
            point,
            device,
        })
    })
}

/// Returns the disk that holds a folder, by the deepest mount above it, or else nothing.
pub fn device_of<'a>(table: &'a str, folder: &str) -> &'a str {
    mounts(table)
        .filter(|mount| std::path::Path::new(folder).starts_with(mount.point))
        .max_by_key(|mount| mount.point.len())
        .map_or("", |mount| mount.device)
}

/// Returns the uid in a cgroup's name, which is `pod<uid>` or `kubepods-burstable-pod<uid>.slice`.
/// systemd writes each `-` of the uid as `_`.
pub fn pod_uid(folder: &str) -> Option<String> {
    let uid = match folder.strip_suffix(".slice") {
        Some(slice) => slice.rsplit_once("-pod")?.1,
        None => folder.strip_prefix("pod")?,
    };
    if uid.is_empty() {
        None
    } else {
        Some(uid.replace('_', "-"))
    }
}

/// Returns the id in a cgroup's name, which is `<id>`, `cri-containerd-<id>.scope`,
/// `docker-<id>.scope` or `crio-<id>`.
pub fn container_id(folder: &str) -> Option<&str> {
    let name = folder.strip_suffix(".scope").unwrap_or(folder);
    // CRI-O's monitor process has a cgroup that ends in its container's id.
    if name.contains("-conmon-") {
        return None;
    }
    name.rsplit(['-', ':']).next()
}

/// Returns the pod's uid and the container's id that `/proc/PID/cgroup` names.
pub fn membership(table: &str) -> Option<(String, &str)> {
    table.lines().find_map(|line| {
        let mut folders = line.split('/').skip(1);
        Some((folders.find_map(pod_uid)?, container_id(folders.next()?)?))
    })
}
