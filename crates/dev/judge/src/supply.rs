//! The four instance types of every case, and the nodes that a NodePool makes of them.

use std::sync::{Arc, LazyLock};

use joiner_model::{Catalog, CatalogEntry, InstanceType, Labels, Offering, keys};

use crate::case::{
    Amounts, Case, NVIDIA_DEVICES, Node, Operator, Pool, RACK, Requirement, Volume, ZONES,
};

pub const TYPES: [&str; 4] = ["c6a.large", "m6a.xlarge", "m6g.xlarge", "g5.xlarge"];

/// The figures are made up. Few volumes attach, so that a handful of pods reaches the limit.
pub static CATALOG: LazyLock<Arc<Catalog>> = LazyLock::new(|| {
    let entry = |name: &str, vcpus, gibibytes: u64, on_demand: f64, zones: &[&str]| CatalogEntry {
        name: name.to_owned(),
        arch: "amd64".to_owned(),
        vcpus,
        memory_mib: gibibytes * 1024,
        max_enis: 3,
        ipv4_per_eni: 10,
        zones: zones.iter().map(|zone| (*zone).to_owned()).collect(),
        on_demand,
        spot: zones
            .iter()
            .map(|zone| ((*zone).to_owned(), on_demand / 2.0))
            .collect(),
        hypervisor: Some("nitro".to_owned()),
        dedicated_ebs_attachments: Some(vcpus + 1),
        ..CatalogEntry::default()
    };
    let types = vec![
        entry(TYPES[0], 2, 4, 0.08, &ZONES),
        entry(TYPES[1], 4, 16, 0.17, &ZONES),
        CatalogEntry {
            arch: "arm64".to_owned(),
            ..entry(TYPES[2], 4, 16, 0.15, &ZONES[..2])
        },
        CatalogEntry {
            gpu_count: 1,
            gpu_name: Some("a10g".to_owned()),
            gpu_manufacturer: Some("nvidia".to_owned()),
            gpu_memory_mib: 24_576,
            ..entry(TYPES[3], 4, 16, 1.0, &ZONES[1..])
        },
    ];
    Arc::new(Catalog {
        region: "us-east-1".to_owned(),
        types,
        ..Catalog::default()
    })
});

impl Pool {
    /// Returns an initialized node of this pool, whether or not its requirements allow it.
    pub fn launch(
        &self,
        name: &str,
        instance_type: &InstanceType,
        offering: &Offering,
        chosen: &Labels,
    ) -> Node {
        let own = [
            (keys::HOSTNAME, name),
            (keys::NODE_POOL, self.name.as_str()),
            (keys::REGISTERED, "true"),
            (keys::INITIALIZED, "true"),
        ];
        let mut labels = self.labels.clone();
        labels.extend(chosen.clone());
        labels.extend(instance_type.labels.clone());
        labels.extend(
            offering
                .labels()
                .chain(own)
                .map(|(key, value)| (key.to_owned(), value.to_owned())),
        );
        let gpus = instance_type.capacity.get(keys::NVIDIA_GPU) as usize;
        Node {
            name: name.to_owned(),
            labels,
            taints: self.taints.clone(),
            cordoned: false,
            leaving: false,
            is_new: true,
            cpus: instance_type.capacity.cpu / 1000,
            allocatable: Amounts::of(&instance_type.allocatable),
            ebs_limit: instance_type.volume_limits[keys::EBS_DRIVER] as usize,
            devices: (gpus > 0)
                .then(|| (NVIDIA_DEVICES.to_owned(), gpus))
                .into_iter()
                .collect(),
        }
        .with_zone_aliases()
    }

    /// Returns whether the pool's limits allow these nodes. Those of other pools do not count.
    pub fn allows(&self, nodes: &[&Node]) -> bool {
        let own = nodes
            .iter()
            .filter(|node| node.label(keys::NODE_POOL) == Some(&self.name));
        self.node_limit
            .is_none_or(|limit| own.clone().count() <= limit)
            && self
                .cpu_limit
                .is_none_or(|limit| own.map(|node| node.cpus).sum::<i64>() <= limit)
    }
}

impl Case {
    pub fn pool_of(&self, node: &Node) -> Option<&Pool> {
        self.pools
            .iter()
            .find(|pool| node.label(keys::NODE_POOL) == Some(&pool.name))
    }

    /// Adds a node that was launched. If another node of its pool has free local volumes, it brings
    /// one too, as Joiner expects of a local provisioner.
    pub fn add_launched(&mut self, node: Node) {
        let siblings = || {
            self.nodes
                .iter()
                .filter(|it| it.label(keys::NODE_POOL) == node.label(keys::NODE_POOL))
        };
        let local = self.volumes.iter().filter(|it| {
            !it.class.is_empty() && siblings().any(|node| node.meets_any(&it.node_terms))
        });
        let volume = local.max_by_key(|it| it.gibibytes).map(|largest| Volume {
            name: format!("{}-local", node.name),
            node_terms: vec![vec![Requirement::new(
                keys::HOSTNAME,
                Operator::In,
                &[&node.name],
            )]],
            ..largest.clone()
        });
        self.volumes.extend(volume);
        self.nodes.push(node);
    }

    /// Returns every node that the pools' requirements allow, each under the same name.
    pub fn launchable(&self, types: &[InstanceType]) -> Vec<Node> {
        let mut nodes = Vec::new();
        for pool in &self.pools {
            let mut choices: Vec<_> = pool
                .racks
                .iter()
                .map(|rack| Labels::from([(RACK.to_owned(), rack.clone())]))
                .collect();
            if choices.is_empty() {
                choices.push(Labels::new());
            }
            for instance_type in types {
                for offering in &instance_type.offerings {
                    let launched = choices
                        .iter()
                        .map(|chosen| pool.launch("new", instance_type, offering, chosen));
                    nodes.extend(launched.filter(|node| node.meets(&pool.requirements)));
                }
            }
        }
        nodes
    }
}
