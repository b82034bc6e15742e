//! Short ways to set up a simulation in a test.
//!
//! ```no_run
//! use joiner_sim_memory::testing::*;
//!
//! let mut sim = Sim::new(1);
//! sim.apply(pool("default").families(&["c6a"]));
//! sim.apply(deployment("web", 6).cpu("1").spread(keys::ZONE));
//! sim.settle();
//! assert!(sim.all_running(), "{}", sim.describe());
//! ```

mod pools;
pub mod random;
mod workloads;

use std::sync::{Arc, LazyLock};

pub use joiner_model::keys;
use joiner_model::{Catalog, Node, Offering, SignedDuration};
pub use pools::*;
pub use workloads::*;

use crate::START;
pub use crate::Sim;

/// The families of [`Sim::new`]. Few, since a debug build is slow.
pub const FAMILIES: [&str; 10] = ["c5a", "c6a", "c6i", "m6a", "m6g", "r6a", "r7i", "t3a", "g5", "m5"];
pub const ZONES: [&str; 3] = ["us-east-1a", "us-east-1b", "us-east-1c"];

pub fn secs(count: i64) -> SignedDuration {
    SignedDuration::from_secs(count)
}

pub fn mins(count: i64) -> SignedDuration {
    SignedDuration::from_mins(count)
}

pub fn hours(count: i64) -> SignedDuration {
    SignedDuration::from_hours(count)
}

/// These families of the built-in catalogue, in [`ZONES`].
pub fn catalog_of(families: &[&str]) -> Arc<Catalog> {
    static WHOLE: LazyLock<Catalog> =
        LazyLock::new(|| joiner_catalog::built_in("us-east-1").expect("the built-in catalogue has us-east-1"));
    let wanted = |name: &str| name.split_once('.').is_some_and(|(family, _)| families.contains(&family));
    let mut types: Vec<_> = WHOLE.types.iter().filter(|kind| wanted(&kind.name)).cloned().collect();
    for kind in &mut types {
        kind.zones.retain(|zone| ZONES.contains(&zone.as_str()));
        kind.spot.retain(|zone, _| ZONES.contains(&zone.as_str()));
    }
    Arc::new(Catalog { region: WHOLE.region.clone(), zone_ids: WHOLE.zone_ids.clone(), types, caveats: Vec::new() })
}

impl Sim {
    /// A cluster with the node class `default` and nothing else, in a cloud that sells [`FAMILIES`].
    pub fn new(seed: u64) -> Self {
        Self::selling(&FAMILIES, seed)
    }

    pub fn selling(families: &[&str], seed: u64) -> Self {
        let mut sim = Self::at(START, catalog_of(families), seed);
        sim.apply(node_class("default"));
        sim
    }

    /// Like [`Self::try_settle`], but panics if the cluster does not settle or the engine has broken a promise.
    #[track_caller]
    pub fn settle(&mut self) {
        assert!(self.try_settle(), "the cluster did not settle: {}", self.describe());
        assert!(self.log.violations.is_empty(), "{}", self.describe());
        assert!(self.leaked_instances().is_empty(), "leaked {:?}: {}", self.leaked_instances(), self.describe());
    }

    /// Like [`Self::run_until`], but panics if `done` does not come to hold.
    #[track_caller]
    pub fn expect(&mut self, limit: SignedDuration, done: impl FnMut(&Self) -> bool) {
        assert!(self.run_until(limit, done), "still waiting {}", self.describe());
    }

    /// Adds a Ready on-demand node with its NodeClaim, and returns its name. With no such pool, it has no claim.
    pub fn add_node(&mut self, pool: &str, instance_type: &str, zone: &str) -> String {
        self.add_node_with(pool, instance_type, zone, |_| {})
    }

    #[track_caller]
    pub fn add_node_with(
        &mut self,
        pool: &str,
        instance_type: &str,
        zone: &str,
        edit: impl FnOnce(&mut Node),
    ) -> String {
        let template = self.cluster().pool(pool).map(|pool| pool.template.clone());
        let class = template.as_ref().and_then(|template| self.cluster().class(&template.node_class).cloned());
        let machine =
            self.cloud.machine_type(&class.unwrap_or_default(), instance_type).expect("the cloud sells the type");
        let serial = self.cloud.machines().count() + 1;
        let name = format!("node-{serial}");
        let offering = Offering {
            zone: zone.into(),
            zone_id: self.cloud.catalog.zone_ids.get(zone).cloned(),
            ..Offering::default()
        };
        let mut node = Node {
            name: name.clone(),
            labels: machine.labels,
            provider_id: Some(format!("aws:///{zone}/i-2{serial:016x}")),
            capacity: machine.capacity,
            allocatable: machine.allocatable,
            ..Node::default()
        };
        node.labels
            .extend(offering.labels().chain([(keys::HOSTNAME, &*name)]).map(|(key, it)| (key.into(), it.into())));
        if let Some(template) = template {
            node.labels.extend(template.labels.into_iter().chain([(keys::NODE_POOL.into(), pool.into())]));
            node.taints = template.taints;
        }
        edit(&mut node);
        self.load_node(node, None);
        name
    }

    /// Adds a workload whose pods run on these nodes already, in turn.
    pub fn place(&mut self, workload: Pods, nodes: &[&str]) {
        let objects = workload.running_on(nodes, self.now());
        self.load(objects);
    }
}
