//! Resources as plain vectors, over just the dimensions that the pending pods use.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::{Resources, keys};

pub type Amounts = Vec<i64>;

pub const CPU: usize = 0;
pub const MEMORY: usize = 1;
pub const PODS: usize = 2;

/// Stands in for the limit of a volume driver that has none.
const ANY_NUMBER_OF_VOLUMES: i64 = 1 << 20;

/// Resources first, then one dimension for the attachments of each volume driver.
pub struct Dimensions<'a> {
    resources: Vec<&'a str>,
    drivers: Vec<&'a str>,
}

impl<'a> Dimensions<'a> {
    pub fn new(requests: impl Iterator<Item = &'a Resources>, drivers: BTreeSet<&'a str>) -> Self {
        let standard = [keys::CPU, keys::MEMORY, keys::PODS];
        let others: BTreeSet<_> =
            requests.flat_map(Resources::iter).map(|(name, _)| name).filter(|name| !standard.contains(name)).collect();
        Self { resources: standard.into_iter().chain(others).collect(), drivers: drivers.into_iter().collect() }
    }

    pub fn len(&self) -> usize {
        self.resources.len() + self.drivers.len()
    }

    pub fn has_volumes(&self) -> bool {
        !self.drivers.is_empty()
    }

    /// The resource that a dimension measures, or else its volume driver.
    pub fn name(&self, dimension: usize) -> Result<&'a str, &'a str> {
        self.resources.get(dimension).copied().ok_or_else(|| self.drivers[dimension - self.resources.len()])
    }

    pub fn request(&self, resources: &Resources, volumes: &BTreeMap<&str, u32>) -> Amounts {
        self.amounts(resources, |driver| volumes.get(driver).map_or(0, |count| i64::from(*count)))
    }

    pub fn room(&self, resources: &Resources, volume_limits: &BTreeMap<String, u32>) -> Amounts {
        self.amounts(resources, |driver| {
            volume_limits.get(driver).map_or(ANY_NUMBER_OF_VOLUMES, |most| i64::from(*most))
        })
    }

    fn amounts(&self, resources: &Resources, volumes: impl Fn(&str) -> i64) -> Amounts {
        let volumes = self.drivers.iter().map(|driver| volumes(driver));
        self.resources.iter().map(|name| resources.get(name).max(0)).chain(volumes).collect()
    }
}

/// Room is never negative, so a resource that is overdrawn stops only those who ask for it.
pub fn fits(request: &[i64], room: &[i64]) -> bool {
    request.iter().zip(room).all(|(wanted, free)| wanted <= free)
}

/// How many times the request fits.
pub fn copies(request: &[i64], room: &[i64]) -> u32 {
    let each = request.iter().zip(room).filter(|(wanted, _)| **wanted > 0).map(|(wanted, free)| free / wanted);
    each.min().and_then(|copies| u32::try_from(copies).ok()).unwrap_or(u32::MAX)
}

pub fn add(total: &mut [i64], request: &[i64], count: u32) {
    for (sum, amount) in total.iter_mut().zip(request) {
        *sum = sum.saturating_add(amount.saturating_mul(i64::from(count)));
    }
}

pub fn take(room: &mut [i64], request: &[i64], count: u32) {
    for (free, amount) in room.iter_mut().zip(request) {
        *free = free.saturating_sub(amount.saturating_mul(i64::from(count))).max(0);
    }
}

/// What some pods ask of the node that they share.
#[derive(Debug, Clone)]
pub struct Load {
    pub total: Amounts,
    /// The most CPU and memory that several pods of one lot take together.
    pub peak: [i64; 2],
}

impl Load {
    pub fn of<'r>(dimensions: usize, lots: impl IntoIterator<Item = (&'r [i64], u32)>) -> Self {
        let mut load = Self { total: vec![0; dimensions], peak: [0; 2] };
        load.set(lots);
        load
    }

    pub fn set<'r>(&mut self, lots: impl IntoIterator<Item = (&'r [i64], u32)>) {
        self.total.fill(0);
        self.peak = [0; 2];
        for (request, count) in lots {
            add(&mut self.total, request, count);
            if count > 1 {
                self.peak = [CPU, MEMORY].map(|at| self.peak[at].max(request[at].saturating_mul(i64::from(count))));
            }
        }
    }
}

/// What an empty new node has for pods.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Space {
    pub room: Amounts,
    /// The most CPU and memory that several pods of one workload may take.
    pub share: [i64; 2],
}

impl Space {
    pub const UNSHARED: [i64; 2] = [i64::MAX; 2];

    pub fn holds(&self, load: &Load) -> bool {
        fits(&load.total, &self.room) && fits(&load.peak, &self.share)
    }

    /// A pod on its own is never over the share.
    pub fn pods_within_share(&self, request: &[i64]) -> u32 {
        if self.share == Self::UNSHARED { u32::MAX } else { copies(&request[..2], &self.share).max(1) }
    }
}
