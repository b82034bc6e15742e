//! What was measured on a node, the same for Linux and Windows.

use std::collections::BTreeMap;
use std::hash::Hash;

use crate::rates::{Rates, key};

/// By the metric's name without its level, and in the metric's unit.
pub type Values = BTreeMap<&'static str, f64>;

/// An interface, a disk or a file system.
#[derive(Clone, Debug, Default)]
pub struct Part {
    pub name: String,
    pub values: Values,
}

/// Of the node, a pod or a container.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    pub values: Values,
    pub interfaces: Vec<Part>,
    pub disks: Vec<Part>,
    pub filesystems: Vec<Part>,
    /// A node's pods by uid, or a pod's containers by name.
    pub children: BTreeMap<String, Usage>,
}

/// Gathers the values of one thing at one time.
pub struct Meter<'a> {
    rates: &'a mut Rates,
    identity: u64,
    seconds: f64,
    pub values: Values,
}

impl<'a> Meter<'a> {
    pub fn new(rates: &'a mut Rates, identity: impl Hash, seconds: f64) -> Self {
        Self { rates, identity: key(identity), seconds, values: Values::new() }
    }

    pub fn gauge(&mut self, name: &'static str, value: Option<f64>) {
        self.values.extend(value.map(|value| (name, value)));
    }

    pub fn counter(&mut self, name: &'static str, value: Option<f64>) {
        let rate = value.and_then(|value| self.rates.rate((self.identity, name), value, self.seconds));
        self.gauge(name, rate);
    }

    /// Unless either is missing.
    pub fn add(&mut self, total: &'static str, [first, second]: [&str; 2]) {
        self.gauge(total, self.values.get(first).zip(self.values.get(second)).map(|(a, b)| a + b));
    }

    pub fn into_part(self, name: &str) -> Part {
        Part { name: name.to_owned(), values: self.values }
    }
}

pub fn sum<'a>(parts: impl IntoIterator<Item = &'a Values>) -> Values {
    let mut total = Values::new();
    for (name, value) in parts.into_iter().flatten() {
        *total.entry(name).or_default() += value;
    }
    total
}

pub fn percent(part: f64, whole: f64) -> f64 {
    part * 100.0 / whole
}

/// In bytes and inodes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Space {
    pub capacity: f64,
    pub used: f64,
    pub available: f64,
    pub inodes: Option<(f64, f64)>,
}

impl Space {
    pub fn into_part(self, device: &str) -> Part {
        let mut values = Values::from([
            ("filesystem_capacity", self.capacity),
            ("filesystem_usage", self.used),
            ("filesystem_available", self.available),
            ("filesystem_utilization", percent(self.used, self.capacity)),
        ]);
        if let Some((all, free)) = self.inodes.filter(|(all, _)| *all > 0.0) {
            values.extend([("filesystem_inodes", all), ("filesystem_inodes_free", free)]);
        }
        Part { name: device.to_owned(), values }
    }
}
