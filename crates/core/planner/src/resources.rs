//! Resources as plain vectors, with only the dimensions that the pending pods request.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::{Resources, keys};

/// One amount for each of the [`ResourceDimensions`].
pub type ResourceVector = Vec<i64>;

pub const CPU: usize = 0;
pub const MEMORY: usize = 1;
pub const PODS: usize = 2;

/// This stands in for the attachment limit of a CSI driver that has none.
const ANY_NUMBER_OF_VOLUMES: i64 = 1 << 20;

/// What each position of a vector measures: the resources first, then the volume attachments of
/// each CSI driver.
pub struct ResourceDimensions<'a> {
    resources: Vec<&'a str>,
    drivers: Vec<&'a str>,
}

impl<'a> ResourceDimensions<'a> {
    pub fn new(requests: impl Iterator<Item = &'a Resources>, drivers: BTreeSet<&'a str>) -> Self {
        let standard = [keys::CPU, keys::MEMORY, keys::PODS];
        let others: BTreeSet<_> = requests
            .flat_map(Resources::iter)
            .map(|(name, _)| name)
            .filter(|name| !standard.contains(name))
            .collect();
        Self {
            resources: standard.into_iter().chain(others).collect(),
            drivers: drivers.into_iter().collect(),
        }
    }

    pub fn len(&self) -> usize {
        self.resources.len() + self.drivers.len()
    }

    pub fn has_volumes(&self) -> bool {
        !self.drivers.is_empty()
    }

    /// Returns `Ok` with the resource that a dimension measures, or `Err` with its CSI driver.
    pub fn name(&self, dimension: usize) -> Result<&'a str, &'a str> {
        self.resources
            .get(dimension)
            .copied()
            .ok_or_else(|| self.drivers[dimension - self.resources.len()])
    }

    pub fn request(&self, resources: &Resources, volumes: &BTreeMap<&str, u32>) -> ResourceVector {
        self.amounts(resources, |driver| {
            volumes.get(driver).map_or(0, |count| i64::from(*count))
        })
    }

    pub fn room(
        &self,
        resources: &Resources,
        volume_limits: &BTreeMap<String, u32>,
    ) -> ResourceVector {
        self.amounts(resources, |driver| {
            volume_limits
                .get(driver)
                .map_or(ANY_NUMBER_OF_VOLUMES, |most| i64::from(*most))
        })
    }

    fn amounts(&self, resources: &Resources, volumes: impl Fn(&str) -> i64) -> ResourceVector {
        let volumes = self.drivers.iter().map(|driver| volumes(driver));
        self.resources
            .iter()
            .map(|name| resources.get(name).max(0))
            .chain(volumes)
            .collect()
    }
}

/// Returns whether the request fits. Room is never negative, so an overcommitted resource stops
/// only the pods that request it.
pub fn fits(request: &[i64], room: &[i64]) -> bool {
    request
        .iter()
        .zip(room)
        .all(|(wanted, free)| wanted <= free)
}

/// Returns how many times the request fits.
pub fn copies(request: &[i64], room: &[i64]) -> u32 {
    let each = request
        .iter()
        .zip(room)
        .filter(|(wanted, _)| **wanted > 0)
        .map(|(wanted, free)| free / wanted);
    each.min()
        .and_then(|copies| u32::try_from(copies).ok())
        .unwrap_or(u32::MAX)
}

pub fn add(total: &mut [i64], request: &[i64], count: u32) {
    for (sum, amount) in total.iter_mut().zip(request) {
        *sum = sum.saturating_add(amount.saturating_mul(i64::from(count)));
    }
}

pub fn take(room: &mut [i64], request: &[i64], count: u32) {
    for (free, amount) in room.iter_mut().zip(request) {
        *free = free
            .saturating_sub(amount.saturating_mul(i64::from(count)))
            .max(0);
    }
}

/// What some pods request of the node that they share.
#[derive(Debug, Clone)]
pub struct NodeLoad {
    pub total: ResourceVector,
    /// The most CPU and memory that several pods of one shape request together.
    pub peak: [i64; 2],
}

impl NodeLoad {
    pub fn of<'r>(dimensions: usize, shapes: impl IntoIterator<Item = (&'r [i64], u32)>) -> Self {
        let mut load = Self {
            total: vec![0; dimensions],
            peak: [0; 2],
        };
        load.set(shapes);
        load
    }

    pub fn set<'r>(&mut self, shapes: impl IntoIterator<Item = (&'r [i64], u32)>) {
        self.total.fill(0);
        self.peak = [0; 2];
        for (request, count) in shapes {
            add(&mut self.total, request, count);
            if count > 1 {
                self.peak = [CPU, MEMORY]
                    .map(|at| self.peak[at].max(request[at].saturating_mul(i64::from(count))));
            }
        }
    }
}

/// The resources that an empty new node offers to pods.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct NodeSpace {
    pub room: ResourceVector,
    /// The most CPU and memory that several pods of one workload may take, by the pool's
    /// `max_workload_share`.
    pub share: [i64; 2],
}

impl NodeSpace {
    pub const UNSHARED: [i64; 2] = [i64::MAX; 2];

    pub fn holds(&self, load: &NodeLoad) -> bool {
        fits(&load.total, &self.room) && fits(&load.peak, &self.share)
    }

    /// Returns how many pods of one workload the share allows. One pod is always allowed.
    pub fn pods_within_share(&self, request: &[i64]) -> u32 {
        if self.share == Self::UNSHARED {
            u32::MAX
        } else {
            copies(&request[..2], &self.share).max(1)
        }
    }
}
