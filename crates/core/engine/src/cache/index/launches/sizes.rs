//! The instance types whose nodes turned out smaller than estimated.
//!
//! Discovered capacity is rebuilt from the nodes after a restart. A node that was too small has
//! often been deleted for that reason, so what it reported is stored with its NodePool.

use std::collections::BTreeMap;

use joiner_model::{NodeClaim, NodeClass, Resources, SignedDuration, Timestamp, keys};
use serde::{Deserialize, Serialize};

use crate::cache::Index;
use crate::time::{later, seconds};

/// Sizes are stored for this long, so that one odd node does not mark its type for ever.
const STORED_FOR: SignedDuration = seconds(7 * 24 * 3600);
/// A NodePool stores at most this many types, which keeps its annotation small.
const MAX_STORED_TYPES: usize = 50;

/// What the nodes of one state of an EC2NodeClass have reported.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct LearnedSizes {
    class: String,
    generation: i64,
    images: Vec<String>,
    types: BTreeMap<String, Size>,
    pub until: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Size {
    capacity: BTreeMap<String, i64>,
    allocatable: BTreeMap<String, i64>,
}

impl LearnedSizes {
    fn is_about(&self, class: &NodeClass) -> bool {
        self.class == class.name
            && self.generation == class.generation
            && (self.images.iter()).eq(class.status.amis.iter().map(|image| &image.id))
    }
}

fn to_stored(resources: &Resources) -> BTreeMap<String, i64> {
    let amounts = resources.iter();
    amounts.map(|(name, n)| (name.to_owned(), n)).collect()
}

fn from_stored(amounts: &BTreeMap<String, i64>) -> Resources {
    amounts.iter().map(|(name, n)| (name, *n)).collect()
}

impl Index {
    /// Keeps the discovered size of a NodeClaim's instance type, if that is less than was planned.
    pub(crate) fn learn_size(&mut self, claim: &NodeClaim, now: Timestamp) {
        let pool = claim.pool().filter(|pool| self.pool(pool).is_some());
        let class = self.class(&claim.template.node_class).cloned();
        let instance_type = claim.labels.get(keys::INSTANCE_TYPE);
        let (Some(pool), Some(class), Some(instance_type)) = (pool, class, instance_type) else {
            return;
        };
        let Some([capacity, allocatable]) = self.discovered().reported(&class, instance_type)
        else {
            return;
        };
        let is_short = |(name, found)| found > 0 && found < claim.status.allocatable.get(name);
        if !allocatable.iter().any(is_short) {
            return;
        }
        let size = Size {
            capacity: to_stored(capacity),
            allocatable: to_stored(allocatable),
        };
        let lessons = self.launches.lessons.entry(pool.to_owned()).or_default();
        lessons.sizes.take_if(|sizes| !sizes.is_about(&class));
        let sizes = lessons.sizes.get_or_insert_with(|| LearnedSizes {
            class: class.name.clone(),
            generation: class.generation,
            images: class.status.amis.iter().map(|it| it.id.clone()).collect(),
            types: BTreeMap::new(),
            until: later(now, STORED_FOR),
        });
        let known = sizes.types.get(instance_type);
        if known.map_or(sizes.types.len() < MAX_STORED_TYPES, |it| *it != size) {
            sizes.types.insert(instance_type.clone(), size);
            self.launches.revision += 1;
        }
    }

    /// Adds the stored sizes to the discovered capacity of each EC2NodeClass that is unchanged.
    pub(in crate::cache::index) fn recall_sizes(&mut self) {
        let stored = self.launches.lessons.values();
        let stored: Vec<_> = stored.filter_map(|it| it.sizes.clone()).collect();
        for sizes in stored {
            let class = self.class(&sizes.class).cloned();
            let Some(class) = class.filter(|class| sizes.is_about(class)) else {
                continue;
            };
            for (name, size) in &sizes.types {
                let [capacity, allocatable] = [&size.capacity, &size.allocatable].map(from_stored);
                self.record_capacity(&class, name, &capacity, &allocatable);
            }
        }
    }
}
