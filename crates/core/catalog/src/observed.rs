//! What real nodes have reported, which replaces estimates.

use std::collections::BTreeMap;

use joiner_model::{InstanceType, NodeClass, Resources, keys};

use crate::devices::POD_ENI;

/// Other devices are left out: their plugins report them late, or never.
const TRUSTED: [&str; 5] = [keys::CPU, keys::MEMORY, keys::PODS, keys::EPHEMERAL_STORAGE, POD_ENI];

/// The lowest amounts seen for each node class and instance type. They lapse when the class's spec or images change.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Observed {
    by_class: BTreeMap<String, Sightings>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
struct Sightings {
    revision: Revision,
    /// Capacity and allocatable.
    by_type: BTreeMap<String, [Resources; 2]>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
struct Revision {
    generation: i64,
    images: Vec<String>,
}

impl Revision {
    fn of(class: &NodeClass) -> Self {
        Self { generation: class.generation, images: class.status.amis.iter().map(|image| image.id.clone()).collect() }
    }
}

impl Observed {
    pub const fn new() -> Self {
        Self { by_class: BTreeMap::new() }
    }

    /// Notes a node that was launched from `class` as it is now. Returns whether that changes anything.
    pub fn record(
        &mut self,
        class: &NodeClass,
        instance_type: &str,
        capacity: &Resources,
        allocatable: &Resources,
    ) -> bool {
        let revision = Revision::of(class);
        let sightings = self.by_class.entry(class.name.clone()).or_default();
        if sightings.revision != revision {
            *sightings = Sightings { revision, by_type: BTreeMap::new() };
        }
        let lowest = sightings.by_type.entry(instance_type.to_owned()).or_default();
        let mut changed = false;
        for (lowest, reported) in lowest.iter_mut().zip([capacity, allocatable]) {
            for name in TRUSTED {
                let known = lowest.get(name);
                let seen = reported.get(name);
                if seen > 0 && (known == 0 || seen < known) {
                    lowest.set(name, seen);
                    changed = true;
                }
            }
        }
        changed
    }

    pub fn forget(&mut self, class_name: &str) {
        self.by_class.remove(class_name);
    }

    pub(crate) fn correct(&self, class: &NodeClass, machines: &mut [InstanceType]) {
        let Some(sightings) = self.by_class.get(&class.name).filter(|seen| seen.revision == Revision::of(class)) else {
            return;
        };
        for machine in machines {
            if let Some([capacity, allocatable]) = sightings.by_type.get(&machine.name) {
                capacity.iter().for_each(|(name, amount)| machine.capacity.set(name, amount));
                allocatable.iter().for_each(|(name, amount)| machine.allocatable.set(name, amount));
            }
        }
    }
}
