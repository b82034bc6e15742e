//! Resources as plain vectors, with only the dimensions that the pending pods request.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::{Accelerator, InstanceType, Resources, StateNode, keys, quantity};
use rustc_hash::FxHashMap;

/// One amount for each of the [`ResourceDimensions`].
pub type ResourceVector = Vec<i64>;

pub const CPU: usize = 0;
pub const MEMORY: usize = 1;
pub const PODS: usize = 2;

/// This stands in for an amount without a limit, such as the attachments of some CSI drivers.
pub const UNLIMITED: u32 = 1 << 20;

/// Something that claims use up on a node and that is not among its allocatable resources, such as
/// its free local volumes.
#[derive(Debug)]
pub struct Counter<'a> {
    /// What is counted, to follow a number in a message.
    pub name: String,
    pub on_new_node: NewNodeAmount,
    /// The amount that is still free, by the name of an existing node.
    pub by_node: FxHashMap<&'a str, u32>,
    pub on_other_nodes: u32,
}

/// How much of a [`Counter`] a new node has.
#[derive(Debug, Clone, Copy)]
pub enum NewNodeAmount {
    Fixed(u32),
    /// As many as its instance type has of these devices.
    Installed(Accelerator),
}

/// What each position of a vector measures: the resources first, then the volume attachments of
/// each CSI driver, then the counters.
pub struct ResourceDimensions<'a> {
    resources: Vec<&'a str>,
    drivers: Vec<&'a str>,
    counters: Vec<Counter<'a>>,
}

impl<'a> ResourceDimensions<'a> {
    pub fn new(
        requests: impl Iterator<Item = &'a Resources>,
        drivers: BTreeSet<&'a str>,
        counters: Vec<Counter<'a>>,
    ) -> Self {
        let standard = [keys::CPU, keys::MEMORY, keys::PODS];
        let others: BTreeSet<_> = requests
            .flat_map(Resources::iter)
            .map(|(name, _)| name)
            .filter(|name| !standard.contains(name))
            .collect();
        Self {
            resources: standard.into_iter().chain(others).collect(),
            drivers: drivers.into_iter().collect(),
            counters,
        }
    }

    pub fn len(&self) -> usize {
        self.resources.len() + self.drivers.len() + self.counters.len()
    }

    pub fn has_volumes(&self) -> bool {
        !self.drivers.is_empty()
    }

    /// Writes an amount of one dimension for a message.
    pub fn describe(&self, dimension: usize, amount: i64) -> String {
        let Some(past_resources) = dimension.checked_sub(self.resources.len()) else {
            let resource = self.resources[dimension];
            let name = if resource == keys::CPU {
                "CPU"
            } else {
                resource
            };
            return format!("{} {name}", quantity::format(resource, amount));
        };
        match past_resources.checked_sub(self.drivers.len()) {
            None => format!(
                "{amount} volume attachments of {}",
                self.drivers[past_resources]
            ),
            Some(counter) => format!("{amount} {}", self.counters[counter].name),
        }
    }

    /// Returns the vector of a request that takes nothing from the counters.
    pub fn request(&self, resources: &Resources, volumes: &BTreeMap<&str, u32>) -> ResourceVector {
        self.request_with(resources, volumes, &BTreeMap::new())
    }

    pub fn request_with(
        &self,
        resources: &Resources,
        volumes: &BTreeMap<&str, u32>,
        counters: &BTreeMap<usize, u32>,
    ) -> ResourceVector {
        let volumes = self.drivers.iter().map(|it| volumes.get(it));
        let counters = (0..self.counters.len()).map(|it| counters.get(&it));
        self.amounts(
            resources,
            volumes.chain(counters).map(|it| it.copied().unwrap_or(0)),
        )
    }

    /// Returns the room on an empty new node.
    pub fn room_of_type(&self, instance_type: &InstanceType) -> ResourceVector {
        let label = |key: &str| instance_type.labels.get(key).map(String::as_str);
        let counters = self.counters.iter().map(|it| match it.on_new_node {
            NewNodeAmount::Fixed(amount) => amount,
            NewNodeAmount::Installed(accelerator) => accelerator.installed(label),
        });
        let volumes = self.attachments(&instance_type.volume_limits);
        self.amounts(&instance_type.allocatable, volumes.chain(counters))
    }

    /// Returns the room on an existing node. Only the counters have its pods subtracted.
    pub fn room_of_node(&self, node: &StateNode) -> ResourceVector {
        let counters = (self.counters.iter()).map(|it| {
            *it.by_node
                .get(node.name.as_str())
                .unwrap_or(&it.on_other_nodes)
        });
        let volumes = self.attachments(&node.volume_limits);
        self.amounts(&node.allocatable, volumes.chain(counters))
    }

    fn attachments(&self, limits: &BTreeMap<String, u32>) -> impl Iterator<Item = u32> {
        (self.drivers.iter()).map(|driver| limits.get(*driver).copied().unwrap_or(UNLIMITED))
    }

    fn amounts(&self, resources: &Resources, counts: impl Iterator<Item = u32>) -> ResourceVector {
        self.resources
            .iter()
            .map(|name| resources.get(name).max(0))
            .chain(counts.map(i64::from))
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
