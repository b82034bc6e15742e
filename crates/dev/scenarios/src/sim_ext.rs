//! The methods that tests add to the simulator: constructors, waits that panic, and nodes that
//! exist from the start.

use joiner_model::{Node, Offering, SignedDuration, keys};
use joiner_sim_memory::{START, Sim};

use crate::{FAMILIES, WorkloadBuilder, catalog_of, node_class};

/// Extends [`Sim`] for tests.
pub trait SimExt {
    /// Creates a cluster with the EC2NodeClass `default` and nothing else, in a cloud that sells
    /// [`FAMILIES`].
    fn new(seed: u64) -> Self;

    /// Creates the same cluster as [`Self::new`], in a cloud that sells only these instance
    /// families.
    fn selling(families: &[&str], seed: u64) -> Self;

    /// Runs until the cluster stops changing. It panics if that never happens, if the simulator's
    /// audit has recorded a violation, or if an instance is leaked.
    fn settle(&mut self);

    /// Runs until `done` holds, and panics if it does not within `limit`.
    fn expect(&mut self, limit: SignedDuration, done: impl FnMut(&Self) -> bool);

    /// Adds a Ready on-demand node and returns its name. The node gets a NodeClaim if the NodePool
    /// exists.
    fn add_node(&mut self, pool: &str, instance_type: &str, zone: &str) -> String;

    /// Adds a node as [`Self::add_node`] does, and lets `edit` change it before it is stored.
    fn add_node_with(
        &mut self,
        pool: &str,
        instance_type: &str,
        zone: &str,
        edit: impl FnOnce(&mut Node),
    ) -> String;

    /// Adds a workload whose pods already run, dealt round-robin to these nodes.
    fn place(&mut self, workload: WorkloadBuilder, nodes: &[&str]);
}

impl SimExt for Sim {
    fn new(seed: u64) -> Self {
        Self::selling(&FAMILIES, seed)
    }

    fn selling(families: &[&str], seed: u64) -> Self {
        let mut sim = Self::at(START, catalog_of(families), seed);
        sim.apply(node_class("default"));
        sim
    }

    #[track_caller]
    fn settle(&mut self) {
        assert!(
            self.try_settle(),
            "the cluster did not settle: {}",
            self.describe()
        );
        assert!(self.log.violations.is_empty(), "{}", self.describe());
        assert!(
            self.leaked_instances().is_empty(),
            "leaked {:?}: {}",
            self.leaked_instances(),
            self.describe()
        );
    }

    #[track_caller]
    fn expect(&mut self, limit: SignedDuration, done: impl FnMut(&Self) -> bool) {
        assert!(
            self.run_until(limit, done),
            "still waiting {}",
            self.describe()
        );
    }

    fn add_node(&mut self, pool: &str, instance_type: &str, zone: &str) -> String {
        self.add_node_with(pool, instance_type, zone, |_| {})
    }

    #[track_caller]
    fn add_node_with(
        &mut self,
        pool: &str,
        instance_type: &str,
        zone: &str,
        edit: impl FnOnce(&mut Node),
    ) -> String {
        let template = self.cluster().pool(pool).map(|pool| pool.template.clone());
        let class = template
            .as_ref()
            .and_then(|template| self.cluster().class(&template.node_class).cloned());
        let machine = self
            .cloud
            .machine_type(&class.unwrap_or_default(), instance_type)
            .expect("the cloud sells the type");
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
        node.labels.extend(
            offering
                .labels()
                .chain([(keys::HOSTNAME, &*name)])
                .map(|(key, it)| (key.into(), it.into())),
        );
        if let Some(template) = template {
            node.labels.extend(
                template
                    .labels
                    .into_iter()
                    .chain([(keys::NODE_POOL.into(), pool.into())]),
            );
            node.taints = template.taints;
        }
        edit(&mut node);
        self.load_node(node, None);
        name
    }

    fn place(&mut self, workload: WorkloadBuilder, nodes: &[&str]) {
        let objects = workload.running_on(nodes, self.now());
        self.load(objects);
    }
}
