//! A rough price for each resource, by which consolidation ranks its candidates.
//!
//! The packer's dual prices are more exact, but they take a linear program and hold only for the
//! pods of one batch. A ranking needs one cheap set of prices for a whole pool.

use std::collections::BTreeMap;

use joiner_model::{InstanceType, Offering, PoolSupply, Requirement, Resources, keys};

/// The split of a price between CPU and memory is searched in this many steps.
const SPLITS: u32 = 16;

/// The price of one unit of each resource in USD an hour, such that no instance type of the pool
/// costs less than its allocatable is worth.
#[derive(Debug, Default)]
pub(super) struct ResourcePrices {
    cpu: f64,
    memory: f64,
    devices: BTreeMap<String, f64>,
}

impl ResourcePrices {
    /// Finds the prices that put the highest value on `demand`.
    pub fn new(supply: &PoolSupply, demand: &Resources) -> Self {
        let offers: Vec<_> = supply
            .types
            .iter()
            .filter_map(|instance_type| {
                Some((
                    &instance_type.allocatable,
                    lowest_price(supply, instance_type)?,
                ))
            })
            .collect();
        let scaled = |split: u32| {
            let cpu_share = f64::from(split) / f64::from(SPLITS);
            let cpu = cpu_share / demand.cpu.max(1) as f64;
            let memory = (1.0 - cpu_share) / demand.memory.max(1) as f64;
            let scales = offers
                .iter()
                .map(|(room, price)| price / (cpu * room.cpu as f64 + memory * room.memory as f64));
            let scale = scales
                .filter(|scale| scale.is_finite())
                .reduce(f64::min)
                .unwrap_or(0.0);
            (
                scale,
                Self {
                    cpu: cpu * scale,
                    memory: memory * scale,
                    devices: BTreeMap::new(),
                },
            )
        };
        let mut prices = (0..=SPLITS)
            .map(scaled)
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .unwrap_or_default()
            .1;
        for device in demand.extended.keys() {
            let holders = offers.iter().filter(|(room, _)| room.get(device) > 0);
            let each = holders
                .map(|(room, price)| {
                    (price - prices.value(room)).max(0.0) / room.get(device) as f64
                })
                .reduce(f64::min);
            prices
                .devices
                .extend(each.map(|each| (device.clone(), each)));
        }
        prices
    }

    pub fn value(&self, amounts: &Resources) -> f64 {
        let devices: f64 = self
            .devices
            .iter()
            .map(|(device, each)| each * amounts.get(device) as f64)
            .sum();
        self.cpu * amounts.cpu as f64 + self.memory * amounts.memory as f64 + devices
    }
}

/// Returns the lowest price at which the pool can buy a type. Reservations are left out, because
/// they are nearly free but few.
fn lowest_price(supply: &PoolSupply, instance_type: &InstanceType) -> Option<f64> {
    let requirements = &supply.pool.template.requirements;
    let of_offering =
        |wanted: &&Requirement| [keys::ZONE, keys::CAPACITY_TYPE].contains(&wanted.key.as_str());
    let ruled_out = |wanted: &Requirement| {
        instance_type
            .labels
            .get(&wanted.key)
            .is_some_and(|value| !wanted.accepts(Some(value)))
    };
    if requirements.iter().any(ruled_out) {
        return None;
    }
    let allowed = |offering: &&Offering| {
        let value = |key: &str| {
            if key == keys::ZONE {
                offering.zone.as_str()
            } else {
                offering.capacity_type.as_str()
            }
        };
        offering.reservation.is_none()
            && requirements
                .iter()
                .filter(of_offering)
                .all(|wanted| wanted.accepts(Some(value(&wanted.key))))
    };
    let surcharge = instance_type
        .burst
        .map_or(0.0, |burst| burst.cost(instance_type.allocatable.cpu));
    instance_type
        .offerings
        .iter()
        .filter(allowed)
        .map(|offering| offering.price + surcharge)
        .reduce(f64::min)
}
