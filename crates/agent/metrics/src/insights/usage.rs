//! Holds the measurements of a node, in the same form for Linux and Windows.

use std::collections::BTreeMap;
use std::hash::Hash;

use crate::rates::{CounterHistory, key};

/// Values in their metrics' units, by metric name without the prefix `node_`, `pod_` or
/// `container_`.
pub type Measurements = BTreeMap<&'static str, f64>;

/// The measurements of one network interface, disk or file system.
#[derive(Clone, Debug, Default)]
pub struct DeviceUsage {
    pub name: String,
    pub values: Measurements,
}

/// The measurements of the node, a pod or a container.
#[derive(Clone, Debug, Default)]
pub struct ResourceUsage {
    pub values: Measurements,
    pub interfaces: Vec<DeviceUsage>,
    pub disks: Vec<DeviceUsage>,
    pub filesystems: Vec<DeviceUsage>,
    /// A node has here the disk that holds its containers' writable layers, if that is known.
    pub container_device: String,
    /// A node has its pods here by uid, and a pod has its containers by name.
    pub children: BTreeMap<String, ResourceUsage>,
}

/// Collects the values of one node, cgroup or device at one time, and turns its counters into
/// rates.
pub struct UsageMeter<'a> {
    rates: &'a mut CounterHistory,
    identity: u64,
    seconds: f64,
    pub values: Measurements,
}

impl<'a> UsageMeter<'a> {
    pub fn new(rates: &'a mut CounterHistory, identity: impl Hash, seconds: f64) -> Self {
        Self {
            rates,
            identity: key(identity),
            seconds,
            values: Measurements::new(),
        }
    }

    pub fn gauge(&mut self, name: &'static str, value: Option<f64>) {
        self.values.extend(value.map(|value| (name, value)));
    }

    pub fn counter(&mut self, name: &'static str, value: Option<f64>) {
        let rate =
            value.and_then(|value| self.rates.rate((self.identity, name), value, self.seconds));
        self.gauge(name, rate);
    }

    /// Sets `total` to the sum of two values, unless either is missing.
    pub fn add(&mut self, total: &'static str, [first, second]: [&str; 2]) {
        self.gauge(
            total,
            self.values
                .get(first)
                .zip(self.values.get(second))
                .map(|(a, b)| a + b),
        );
    }

    pub fn into_device(self, name: &str) -> DeviceUsage {
        DeviceUsage {
            name: name.to_owned(),
            values: self.values,
        }
    }
}

pub fn sum<'a>(parts: impl IntoIterator<Item = &'a Measurements>) -> Measurements {
    let mut total = Measurements::new();
    for (name, value) in parts.into_iter().flatten() {
        *total.entry(name).or_default() += value;
    }
    total
}

pub fn percent(part: f64, whole: f64) -> f64 {
    part * 100.0 / whole
}

/// The size and usage of a file system, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct FilesystemSize {
    pub capacity: f64,
    pub used: f64,
    pub available: f64,
    /// The total and the free number of inodes.
    pub inodes: Option<(f64, f64)>,
}

impl FilesystemSize {
    pub fn into_device(self, device: &str) -> DeviceUsage {
        let mut values = Measurements::from([
            ("filesystem_capacity", self.capacity),
            ("filesystem_usage", self.used),
            ("filesystem_available", self.available),
            ("filesystem_utilization", percent(self.used, self.capacity)),
        ]);
        if let Some((all, free)) = self.inodes.filter(|(all, _)| *all > 0.0) {
            values.extend([("filesystem_inodes", all), ("filesystem_inodes_free", free)]);
        }
        DeviceUsage {
            name: device.to_owned(),
            values,
        }
    }
}
