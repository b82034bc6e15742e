//! Amounts of CPU, memory and other resources, for requests, capacity and limits.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{AddAssign, SubAssign};

use crate::{keys, quantity};

/// An amount of each resource, with CPU in millicores and the rest in whole units. Sums saturate,
/// so no input can overflow them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Resources {
    pub cpu: i64,
    pub memory: i64,
    pub pods: i64,
    pub ephemeral_storage: i64,
    /// Extended resources, such as devices and huge pages. The map never holds a zero.
    pub extended: BTreeMap<String, i64>,
}

/// The caps on resources by name, and on [`keys::NODES`]. Unlike in [`Resources`], zero differs
/// from absent.
pub type Limits = BTreeMap<String, i64>;

impl Resources {
    pub fn get(&self, name: &str) -> i64 {
        match name {
            keys::CPU => self.cpu,
            keys::MEMORY => self.memory,
            keys::PODS => self.pods,
            keys::EPHEMERAL_STORAGE => self.ephemeral_storage,
            _ => self.extended.get(name).copied().unwrap_or(0),
        }
    }

    pub fn set(&mut self, name: &str, amount: i64) {
        match name {
            keys::CPU => self.cpu = amount,
            keys::MEMORY => self.memory = amount,
            keys::PODS => self.pods = amount,
            keys::EPHEMERAL_STORAGE => self.ephemeral_storage = amount,
            _ if amount == 0 => {
                self.extended.remove(name);
            }
            _ => {
                self.extended.insert(name.to_owned(), amount);
            }
        }
    }

    /// Iterates over the amounts that are not zero.
    pub fn iter(&self) -> impl Iterator<Item = (&str, i64)> {
        let standard = [
            (keys::CPU, self.cpu),
            (keys::MEMORY, self.memory),
            (keys::PODS, self.pods),
            (keys::EPHEMERAL_STORAGE, self.ephemeral_storage),
        ];
        let extended = self
            .extended
            .iter()
            .map(|(name, amount)| (name.as_str(), *amount));
        standard
            .into_iter()
            .chain(extended)
            .filter(|(_, amount)| *amount != 0)
    }

    /// Raises each amount to that of `other`, where that is higher.
    pub fn raise_to(&mut self, other: &Self) {
        self.combine(other, i64::max);
    }

    pub fn fits_in(&self, room: &Self) -> bool {
        let fits = |amount: i64, free: i64| amount == 0 || amount <= free;
        fits(self.cpu, room.cpu)
            && fits(self.memory, room.memory)
            && fits(self.pods, room.pods)
            && fits(self.ephemeral_storage, room.ephemeral_storage)
            && self
                .extended
                .iter()
                .all(|(name, amount)| fits(*amount, room.extended.get(name).copied().unwrap_or(0)))
    }

    /// Returns the amounts as Kubernetes writes them.
    pub fn to_quantities(&self) -> BTreeMap<String, String> {
        self.iter()
            .map(|(name, amount)| (name.to_owned(), quantity::format(name, amount)))
            .collect()
    }

    fn combine(&mut self, other: &Self, operation: impl Fn(i64, i64) -> i64) {
        // The standard resources are not looked up by name, which is too slow for adding up every
        // pod of a cluster.
        let apply = |own: &mut i64, amount| {
            *own = if amount == 0 {
                *own
            } else {
                operation(*own, amount)
            }
        };
        apply(&mut self.cpu, other.cpu);
        apply(&mut self.memory, other.memory);
        apply(&mut self.pods, other.pods);
        apply(&mut self.ephemeral_storage, other.ephemeral_storage);
        for (name, amount) in &other.extended {
            self.set(name, operation(self.get(name), *amount));
        }
    }
}

impl AddAssign<&Resources> for Resources {
    fn add_assign(&mut self, other: &Self) {
        self.combine(other, i64::saturating_add);
    }
}

/// The result may be negative.
impl SubAssign<&Resources> for Resources {
    fn sub_assign(&mut self, other: &Self) {
        self.combine(other, i64::saturating_sub);
    }
}

impl<'a> std::iter::Sum<&'a Resources> for Resources {
    fn sum<I: Iterator<Item = &'a Resources>>(parts: I) -> Self {
        let mut total = Self::default();
        parts.for_each(|part| total += part);
        total
    }
}

impl<S: AsRef<str>> FromIterator<(S, i64)> for Resources {
    fn from_iter<I: IntoIterator<Item = (S, i64)>>(amounts: I) -> Self {
        let mut resources = Self::default();
        amounts
            .into_iter()
            .for_each(|(name, amount)| resources.set(name.as_ref(), amount));
        resources
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<_> = self
            .iter()
            .map(|(name, amount)| format!("{name}={}", quantity::format(name, amount)))
            .collect();
        f.write_str(&parts.join(", "))
    }
}
