//! A rough price for each resource, by which hosts are ranked.

use std::collections::BTreeMap;

use joiner_model::{InstanceType, Offering, PoolSupply, Requirement, Resources, keys};

/// How finely the split of a price between CPU and memory is searched.
const SPLITS: u32 = 16;

/// USD an hour for one unit, such that no type of the pool is cheaper than what it holds.
#[derive(Debug, Default)]
pub(super) struct Prices {
    cpu: f64,
    memory: f64,
    devices: BTreeMap<String, f64>,
}

impl Prices {
    /// The prices that put the highest worth on `demand`.
    pub fn new(supply: &PoolSupply, demand: &Resources) -> Self {
        let offers: Vec<_> = supply
            .types
            .iter()
            .filter_map(|machine| Some((&machine.allocatable, lowest_price(supply, machine)?)))
            .collect();
        let scaled = |split: u32| {
            let cpu_share = f64::from(split) / f64::from(SPLITS);
            let cpu = cpu_share / demand.cpu.max(1) as f64;
            let memory = (1.0 - cpu_share) / demand.memory.max(1) as f64;
            let per_worth =
                offers.iter().map(|(room, price)| price / (cpu * room.cpu as f64 + memory * room.memory as f64));
            let scale = per_worth.filter(|scale| scale.is_finite()).reduce(f64::min).unwrap_or(0.0);
            (scale, Self { cpu: cpu * scale, memory: memory * scale, devices: BTreeMap::new() })
        };
        let mut prices = (0..=SPLITS).map(scaled).max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default().1;
        for device in demand.extended.keys() {
            let holders = offers.iter().filter(|(room, _)| room.get(device) > 0);
            let each = holders
                .map(|(room, price)| (price - prices.worth(room)).max(0.0) / room.get(device) as f64)
                .reduce(f64::min);
            prices.devices.extend(each.map(|each| (device.clone(), each)));
        }
        prices
    }

    pub fn worth(&self, amounts: &Resources) -> f64 {
        let devices: f64 = self.devices.iter().map(|(device, each)| each * amounts.get(device) as f64).sum();
        self.cpu * amounts.cpu as f64 + self.memory * amounts.memory as f64 + devices
    }
}

/// Reservations are left out: they are next to free, but few.
fn lowest_price(supply: &PoolSupply, machine: &InstanceType) -> Option<f64> {
    let requirements = &supply.pool.template.requirements;
    let of_offering = |wanted: &&Requirement| [keys::ZONE, keys::CAPACITY_TYPE].contains(&wanted.key.as_str());
    let ruled_out =
        |wanted: &Requirement| machine.labels.get(&wanted.key).is_some_and(|value| !wanted.accepts(Some(value)));
    if requirements.iter().any(ruled_out) {
        return None;
    }
    let allowed = |offering: &&Offering| {
        let value =
            |key: &str| if key == keys::ZONE { offering.zone.as_str() } else { offering.capacity_type.as_str() };
        offering.reservation.is_none()
            && requirements.iter().filter(of_offering).all(|wanted| wanted.accepts(Some(value(&wanted.key))))
    };
    let surcharge = machine.burst.map_or(0.0, |burst| burst.cost(machine.allocatable.cpu));
    machine.offerings.iter().filter(allowed).map(|offering| offering.price + surcharge).reduce(f64::min)
}
