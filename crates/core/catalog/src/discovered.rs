//! Discovered capacity: what real nodes have reported, which replaces the estimates for their
//! instance type.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::{InstanceType, NodeClass, Resources, keys};

/// The resources whose reported amounts are used. Device plugins report theirs late or never, so
/// those keep their estimates.
const TRUSTED: [&str; 5] = [
    keys::CPU,
    keys::MEMORY,
    keys::PODS,
    keys::EPHEMERAL_STORAGE,
    keys::POD_ENI,
];

/// The lowest amounts seen for each node class and instance type. They are dropped when the class's
/// spec or AMIs change.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct DiscoveredCapacity {
    by_class: BTreeMap<String, ClassReports>,
}

/// What the nodes of one node class have reported.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
struct ClassReports {
    revision: ClassRevision,
    /// The lowest capacity and the lowest allocatable of each instance type.
    by_type: BTreeMap<String, [Resources; 2]>,
    /// The instance types of which a node was waited for in vain to report pod ENIs.
    without_pod_enis: BTreeSet<String>,
}

/// The state of a node class that the reported amounts are valid for.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
struct ClassRevision {
    generation: i64,
    images: Vec<String>,
}

impl ClassRevision {
    fn of(class: &NodeClass) -> Self {
        Self {
            generation: class.generation,
            images: class
                .status
                .amis
                .iter()
                .map(|image| image.id.clone())
                .collect(),
        }
    }
}

impl DiscoveredCapacity {
    pub const fn new() -> Self {
        Self {
            by_class: BTreeMap::new(),
        }
    }

    /// Records a node that was launched from `class` as it is now. Returns whether that changed any
    /// amount.
    pub fn record(
        &mut self,
        class: &NodeClass,
        instance_type: &str,
        capacity: &Resources,
        allocatable: &Resources,
    ) -> bool {
        let reports = self.reports_of(class);
        let lowest = reports.by_type.entry(instance_type.to_owned()).or_default();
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

    /// Records that a node never reported any pod ENI. That holds until another node of its type
    /// reports some. Returns whether it is news.
    pub fn record_no_pod_enis(&mut self, class: &NodeClass, instance_type: &str) -> bool {
        let reports = self.reports_of(class);
        reports.without_pod_enis.insert(instance_type.to_owned())
    }

    /// Returns the lowest capacity and allocatable that an instance type has reported under `class`
    /// as it is now.
    pub fn reported(&self, class: &NodeClass, instance_type: &str) -> Option<&[Resources; 2]> {
        self.current_reports(class)?.by_type.get(instance_type)
    }

    fn current_reports(&self, class: &NodeClass) -> Option<&ClassReports> {
        let reports = self.by_class.get(&class.name);
        reports.filter(|seen| seen.revision == ClassRevision::of(class))
    }

    fn reports_of(&mut self, class: &NodeClass) -> &mut ClassReports {
        let revision = ClassRevision::of(class);
        let reports = self.by_class.entry(class.name.clone()).or_default();
        if reports.revision != revision {
            *reports = ClassReports {
                revision,
                ..ClassReports::default()
            };
        }
        reports
    }

    pub fn forget(&mut self, class_name: &str) {
        self.by_class.remove(class_name);
    }

    /// Replaces the estimates of these instance types with what has been reported.
    pub(crate) fn correct(&self, class: &NodeClass, types: &mut [InstanceType]) {
        let Some(reports) = self.current_reports(class) else {
            return;
        };
        for instance_type in types {
            if reports.without_pod_enis.contains(&instance_type.name) {
                instance_type.capacity.set(keys::POD_ENI, 0);
                instance_type.allocatable.set(keys::POD_ENI, 0);
            }
            if let Some([capacity, allocatable]) = reports.by_type.get(&instance_type.name) {
                capacity
                    .iter()
                    .for_each(|(name, amount)| instance_type.capacity.set(name, amount));
                allocatable
                    .iter()
                    .for_each(|(name, amount)| instance_type.allocatable.set(name, amount));
            }
        }
    }
}
