//! Counts the free IP addresses of subnets between two lookups, so that a launch picks a subnet
//! that has room.

use std::collections::HashMap;
use std::sync::Mutex;

use joiner_model::Subnet;

use crate::lock;

/// How many IP addresses one instance needs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct AddressDemand {
    /// The instance cannot launch without this many.
    pub at_launch: i64,
    /// Its pods may take this many later. With an overlay network they take none, so this only
    /// ranks subnets.
    pub for_pods: i64,
}

impl AddressDemand {
    /// Returns the demand of this many instances. A negative count gives addresses back.
    fn times(self, instances: i64) -> Self {
        Self {
            at_launch: self.at_launch * instances,
            for_pods: self.for_pods * instances,
        }
    }
}

#[derive(Debug, Clone, Copy)]
struct FreeAddresses {
    free: i64,
    expected_for_pods: i64,
}

const UNLIMITED: FreeAddresses = FreeAddresses {
    free: i32::MAX as i64,
    expected_for_pods: 0,
};

/// The free addresses of each subnet, by its id.
#[derive(Default)]
pub(crate) struct SubnetAddresses(Mutex<HashMap<String, FreeAddresses>>);

impl SubnetAddresses {
    /// Records a fresh count. `None` stands for a subnet that cannot run out, such as one with only
    /// IPv6.
    pub fn count(&self, subnet: &str, free: Option<i32>) {
        let room = free.map_or(UNLIMITED, |free| FreeAddresses {
            free: free.into(),
            expected_for_pods: 0,
        });
        lock(&self.0).insert(subnet.to_owned(), room);
    }

    /// Takes one instance's addresses from the zone's subnet with the most left, if any has enough.
    pub fn take<'a>(
        &self,
        subnets: &'a [Subnet],
        zone: &str,
        demand: AddressDemand,
    ) -> Option<&'a Subnet> {
        let mut rooms = lock(&self.0);
        let room = |subnet: &Subnet| rooms.get(&subnet.id).copied().unwrap_or(UNLIMITED);
        let usable = subnets
            .iter()
            .filter(|subnet| subnet.zone == zone && room(subnet).free >= demand.at_launch);
        let best =
            usable.min_by_key(|subnet| room(subnet).expected_for_pods - room(subnet).free)?;
        let room = rooms.entry(best.id.clone()).or_insert(UNLIMITED);
        room.free -= demand.at_launch;
        room.expected_for_pods += demand.for_pods;
        Some(best)
    }

    /// Takes the addresses of further instances, whether or not there are enough. A negative number
    /// gives addresses back.
    pub fn adjust(&self, subnet: &str, demand: AddressDemand, instances: i64) {
        let demand = demand.times(instances);
        if let Some(room) = lock(&self.0).get_mut(subnet) {
            room.free -= demand.at_launch;
            room.expected_for_pods = (room.expected_for_pods + demand.for_pods).max(0);
        }
    }

    pub fn has_room(&self, subnets: &[Subnet], zone: &str, demand: AddressDemand) -> bool {
        let rooms = lock(&self.0);
        let mut in_zone = subnets.iter().filter(|subnet| subnet.zone == zone);
        in_zone.any(|subnet| {
            rooms
                .get(&subnet.id)
                .is_none_or(|room| room.free >= demand.at_launch)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spreads_launches_by_what_pods_will_take_and_stops_only_when_none_is_free() {
        let subnets = ["small", "large"].map(|id| Subnet {
            id: id.into(),
            zone: "a".into(),
            zone_id: None,
        });
        let addresses = SubnetAddresses::default();
        addresses.count("small", Some(2));
        addresses.count("large", Some(3));
        let demand = AddressDemand {
            at_launch: 1,
            for_pods: 30,
        };
        let taken: Vec<_> = std::iter::from_fn(|| addresses.take(&subnets, "a", demand))
            .map(|one| &one.id)
            .collect();
        assert_eq!(taken, ["large", "small", "large", "small", "large"]);
        assert!(!addresses.has_room(&subnets, "a", demand));
        addresses.adjust("small", demand, -1);
        assert_eq!(addresses.take(&subnets, "a", demand), Some(&subnets[0]));
        assert_eq!(addresses.take(&subnets, "b", demand), None);
    }
}
