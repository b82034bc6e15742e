//! Volumes: who may share one, and where there is one to be had.

use std::sync::Arc;

use joiner_model::AccessMode::{ReadWriteMany, ReadWriteOnce, ReadWriteOncePod};
use joiner_model::*;
use joiner_planner::consolidate;

use crate::support::*;

const GI: i64 = 1 << 30;

pub fn traits(gibibytes: i64, mode: AccessMode) -> VolumeTraits {
    VolumeTraits {
        bytes: gibibytes * GI,
        access_modes: vec![mode],
        ..Default::default()
    }
}

/// Builds a cluster with the classes `ebs`, `efs` and `lvm`, and with `local`, which provisions
/// nothing.
pub struct Cluster(pub Snapshot);

impl Cluster {
    pub fn new(families: &[&str]) -> Self {
        Self::around(snapshot([family_pool("main", families)], []))
    }

    pub fn around(snapshot: Snapshot) -> Self {
        let mut cluster = Self(snapshot);
        let classes = [
            ("ebs", keys::EBS_DRIVER),
            ("efs", "efs.csi.aws.com"),
            ("lvm", "lvm"),
            ("local", NO_PROVISIONER),
        ];
        for (name, driver) in classes {
            let volume = Volume {
                driver: Some(driver.into()),
                ..Default::default()
            };
            let class = StorageClass {
                volume,
                waits_for_consumer: true,
            };
            cluster.storage().classes.insert(name.into(), class);
        }
        let lvm = CsiDriver {
            attaches: false,
            reports_capacity: true,
        };
        cluster.storage().drivers.insert("lvm".into(), lvm);
        cluster
    }

    pub fn storage(&mut self) -> &mut Storage {
        Arc::make_mut(&mut self.0.storage)
    }

    /// Adds a Ready node in the first zone, with these pods running on it.
    pub fn node(
        &mut self,
        name: &str,
        instance_type: &str,
        mut pods: Vec<Arc<Pod>>,
    ) -> &mut StateNode {
        let found = TYPES.iter().find(|it| it.name == instance_type).unwrap();
        let mut labels = found.labels.clone();
        let own = [
            (keys::HOSTNAME, name),
            (keys::ZONE, ZONES[0]),
            (keys::NODE_POOL, "main"),
        ];
        labels.extend(own.map(|(key, value)| (key.into(), value.into())));
        for pod in &mut pods {
            Arc::make_mut(pod).node_name = Some(name.into());
        }
        self.0.state_nodes.push(Arc::new(StateNode {
            name: name.into(),
            pool: Some("main".into()),
            labels,
            allocatable: found.allocatable.clone(),
            volume_limits: found.volume_limits.clone(),
            pods,
            ..Default::default()
        }));
        Arc::make_mut(self.0.state_nodes.last_mut().unwrap())
    }

    pub fn claim(&mut self, name: &str, class: &str, traits: VolumeTraits) -> &mut VolumeClaim {
        let claim = VolumeClaim {
            class_name: Some(class.into()),
            request: Arc::new(VolumeRequest {
                traits,
                ..Default::default()
            }),
            ..Default::default()
        };
        self.storage()
            .claims
            .entry(format!("default/{name}"))
            .or_insert(claim)
    }

    /// Adds a free volume of the class `local` that the nodes with this label reach.
    pub fn free(&mut self, gibibytes: i64, key: &str, value: &str) -> &mut Volume {
        let details = VolumeDetails {
            class_name: "local".into(),
            traits: traits(gibibytes, ReadWriteOnce),
            ..Default::default()
        };
        let volume = Volume {
            node_terms: vec![only(key, value)],
            details: Arc::new(details),
            ..Default::default()
        };
        let volumes = &mut self.storage().volumes;
        volumes
            .entry(format!("free-{}", volumes.len()))
            .or_insert(volume)
    }

    /// Adds a claim that is bound to an EBS volume of the same name.
    pub fn bound(&mut self, name: &str, mode: AccessMode) -> &mut Volume {
        self.claim(name, "ebs", traits(1, mode)).volume_name = Some(name.into());
        self.storage().volumes.entry(name.into()).or_insert(Volume {
            driver: Some(keys::EBS_DRIVER.into()),
            details: Arc::new(VolumeDetails {
                traits: traits(1, mode),
                ..Default::default()
            }),
            claim: Some(format!("default/{name}")),
            ..Default::default()
        })
    }

    /// Adds pending pods that each have an unbound claim of their own, named like the pod.
    fn stateful(&mut self, pods: Vec<Arc<Pod>>, class: &str, gibibytes: i64) {
        for pod in pods {
            self.claim(&pod.name, class, traits(gibibytes, ReadWriteOnce));
            let claim = pod.name.clone();
            self.0.pending.extend(mounting(vec![pod], &claim));
        }
    }

    pub fn capacity(&mut self, gibibytes: i64, key: &str, value: &str) {
        let capacity = StorageCapacity {
            class_name: "lvm".into(),
            nodes: only(key, value),
            largest_volume: gibibytes * GI,
        };
        self.storage().capacities.insert(value.into(), capacity);
    }

    pub fn without(&self, node: &str) -> Snapshot {
        consolidate::without(&self.0, &[node.to_owned()])
    }
}

fn mounting(mut pods: Vec<Arc<Pod>>, claim: &str) -> Vec<Arc<Pod>> {
    for pod in &mut pods {
        Arc::make_mut(pod).volume_claims.push(claim.into());
    }
    pods
}

pub fn small(name: &str, count: usize) -> Vec<Arc<Pod>> {
    replicas(count, app(name, 100, 64))
}

fn apart(name: &str, count: usize, key: &str) -> Vec<Arc<Pod>> {
    replicas(
        count,
        PodSpec {
            anti_affinity: vec![term(key, name)],
            ..app(name, 100, 64)
        },
    )
}

/// Returns the existing nodes that get pods, each with their number.
pub fn placed(plan: &Plan) -> Vec<(&str, usize)> {
    let mut placed: Vec<_> = plan
        .placements
        .iter()
        .map(|it| (it.state_node.as_str(), it.pods.len()))
        .collect();
    placed.sort_unstable();
    placed
}

#[track_caller]
pub fn assert_left(plan: &Plan, pods: usize, words: &str) {
    let (count, reason) = left(plan);
    assert!(count == pods && reason.contains(words), "{count}: {reason}");
}

/// Returns the first rule that the plan of `lenient` breaks in `strict`, which has the same pods.
pub fn broken_rule(lenient: &Snapshot, strict: &Snapshot) -> String {
    let violations = joiner_verify::check(strict, &full_plan(lenient));
    violations
        .first()
        .map(|it| it.rule.to_string())
        .unwrap_or_default()
}

#[test]
fn a_single_pod_claim_goes_to_one_pending_pod_that_can_run() {
    let mut cluster = Cluster::new(&["m5"]);
    cluster.bound("data", ReadWriteOncePod);
    cluster.0.pending = mounting(small("writer", 3), "data");
    assert_left(
        &plan(&cluster.0),
        2,
        "data is ReadWriteOncePod, and another pending pod",
    );

    let huge = replicas(1, app("huge", 900_000, 1));
    cluster.0.pending = mounting([huge, small("mended", 1)].concat(), "data");
    assert_eq!(by_node(&plan(&cluster.0), "mended").len(), 1);
}

#[test]
fn a_single_pod_claim_in_use_buys_no_node_until_its_pod_leaves() {
    let mut cluster = Cluster::new(&["m5"]);
    cluster.bound("data", ReadWriteOncePod);
    cluster.node("home", "m5.large", mounting(small("old", 1), "data"));
    assert_eq!(full_plan(&cluster.without("home")).nodes.len(), 1);
    cluster.0.pending = mounting(small("new", 1), "data");
    assert_left(&plan(&cluster.0), 1, "and pod old-0 has it");

    let mut leaving = cluster.0.clone();
    let home = Arc::make_mut(&mut leaving.state_nodes[0]);
    Arc::make_mut(&mut home.pods[0]).deleted = Some(Timestamp::UNIX_EPOCH);
    assert_eq!(
        broken_rule(&leaving, &cluster.0),
        "cannot share its claim data with pod old-0"
    );
}

#[test]
fn pods_that_share_a_disk_get_one_node_and_one_attachment() {
    for is_bound in [true, false] {
        let mut cluster = Cluster::new(&["m5"]);
        if is_bound {
            cluster.bound("data", ReadWriteOnce);
        } else {
            cluster.claim("data", "ebs", traits(1, ReadWriteOnce));
        }
        cluster.0.pending = mounting([small("web", 60), small("job", 10)].concat(), "data");
        assert_eq!(full_plan(&cluster.0).nodes.len(), 1);
        cluster.0.pending = mounting(apart("web", 3, keys::HOSTNAME), "data");
        assert_left(&plan(&cluster.0), 2, "pods that use its volume claim data");
    }
}

#[test]
fn a_disk_that_several_workloads_share_takes_one_attachment() {
    let mut cluster = Cluster::new(&["m5"]);
    for instance_type in Arc::make_mut(&mut cluster.0.pools[0].types) {
        instance_type.volume_limits = [(keys::EBS_DRIVER.into(), 1)].into();
    }
    cluster.bound("data", ReadWriteOnce);
    let huge = replicas(1, app("huge", 900_000, 64));
    let pods = [huge, small("web", 2), small("job", 1), small("cron", 1)];
    cluster.0.pending = mounting(pods.concat(), "data");
    let plan = plan(&cluster.0);
    assert_eq!((left(&plan).0, plan.nodes[0].pods.len()), (1, 4));
}

#[test]
fn a_replica_that_cannot_run_does_not_keep_the_others_from_their_shared_disk() {
    for stranded in 0..3 {
        let mut cluster = Cluster::new(&["m5"]);
        cluster.bound("data", ReadWriteOnce).node_terms = vec![only(keys::ZONE, ZONES[0])];
        cluster.bound("far", ReadWriteOnce).node_terms = vec![only(keys::ZONE, ZONES[1])];
        cluster.0.pending = mounting(small("web", 3), "data");
        Arc::make_mut(&mut cluster.0.pending[stranded])
            .volume_claims
            .push("far".into());
        assert_left(&plan(&cluster.0), 1, "the pod's volume needs");
    }
}

#[test]
fn a_shared_disk_does_not_keep_its_pods_from_following_others() {
    let mut cluster = Cluster::new(&["m5"]);
    cluster.bound("data", ReadWriteOnce);
    cluster.node("cache", "m5.large", small("cache", 1));
    let follower = PodSpec {
        affinity: vec![term(keys::ZONE, "cache")],
        ..app("web", 100, 64)
    };
    cluster.0.pending = mounting(replicas(2, follower), "data");
    assert_eq!(placed(&full_plan(&cluster.0)), [("cache", 2)]);
}

#[test]
fn an_attached_disk_holds_its_pods_to_its_node() {
    let mut cluster = Cluster::new(&["m5"]);
    cluster.bound("data", ReadWriteOnce);
    cluster.node("idle", "m5.4xlarge", small("other", 5));
    let home = cluster.node("home", "m5.large", mounting(small("old", 1), "data"));
    home.volume_limits.insert(keys::EBS_DRIVER.into(), 1);
    cluster.0.pending = mounting(replicas(2, app("new", 1000, 64)), "data");
    let result = plan(&cluster.0);
    assert_eq!(
        (placed(&result), result.nodes.len()),
        (vec![("home", 1)], 0)
    );
    assert_left(&result, 1, "pod old-0 has it on home");

    let strict = cluster.0.clone();
    let unattached = CsiDriver::default();
    cluster
        .storage()
        .drivers
        .insert(keys::EBS_DRIVER.into(), unattached);
    assert_eq!(
        broken_rule(&cluster.0, &strict),
        "cannot share its claim data with pod old-0"
    );
}

#[test]
fn a_file_system_is_shared_anywhere_and_a_new_multi_attach_disk_in_one_zone() {
    let outcome = |class, mode, key| {
        let mut cluster = Cluster::new(&["m5"]);
        cluster.claim("data", class, traits(1, mode));
        cluster.0.pending = mounting(apart("web", 3, key), "data");
        plan(&cluster.0).nodes.len()
    };
    assert_eq!(outcome("efs", ReadWriteOnce, keys::ZONE), 3);
    assert_eq!(outcome("ebs", ReadWriteMany, keys::HOSTNAME), 3);
    assert_eq!(outcome("ebs", ReadWriteMany, keys::ZONE), 1);
}

#[test]
fn a_local_volume_holds_its_pod_unless_it_is_ephemeral() {
    let mut cluster = Cluster::new(&["i4i"]);
    cluster.bound("data", ReadWriteOnce).node_terms = vec![only(keys::HOSTNAME, "home")];
    cluster.node("home", "i4i.large", mounting(small("db", 1), "data"));
    assert_left(
        &plan(&cluster.without("home")),
        1,
        "kubernetes.io/hostname In [home]",
    );
    cluster
        .storage()
        .claims
        .get_mut("default/data")
        .unwrap()
        .owner_pod = Some("db-0".into());
    assert_eq!(full_plan(&cluster.without("home")).nodes.len(), 1);
}

#[test]
fn each_free_local_volume_serves_one_claim_that_it_is_large_enough_for() {
    let mut cluster = Cluster::new(&["m5"]);
    for node in ["a", "b", "c"] {
        cluster.node(node, "i4i.4xlarge", Vec::new());
    }
    cluster.free(10, keys::HOSTNAME, "a");
    cluster.free(100, keys::HOSTNAME, "a");
    cluster.free(10, keys::HOSTNAME, "b");
    cluster.free(100, keys::HOSTNAME, "c").spent = true;
    cluster.free(100, keys::HOSTNAME, "c").claim = Some("other/claim".into());
    cluster.stateful(small("big", 2), "local", 50);
    cluster.stateful(small("tiny", 2), "local", 5);
    let result = plan(&cluster.0);
    assert_eq!(
        (placed(&result), result.nodes.len()),
        (vec![("a", 2), ("b", 1)], 0)
    );
    assert_left(&result, 1, "a free volume of 50Gi in storage class local");

    let strict = cluster.0.clone();
    cluster.free(100, keys::HOSTNAME, "b");
    assert!(broken_rule(&cluster.0, &strict).ends_with("can get no volume there"));
}

#[test]
fn a_new_node_with_enough_instance_store_is_bought_once_for_each_local_claim() {
    let mut cluster = Cluster::new(&["m5", "i4i"]);
    cluster.stateful(small("db", 2), "local", 500);
    let first = full_plan(&cluster.0);
    assert_eq!(types(&first), ["i4i.xlarge"; 2]);

    let mut booting = Cluster(carried_out(&cluster.0, &first, NodePhase::Booting));
    Arc::make_mut(&mut booting.0.state_nodes[1]).pods.clear();
    booting.stateful(small("more", 2), "local", 500);
    let second = full_plan(&booting.0);
    assert_eq!(
        (placed(&second), second.nodes.len()),
        (vec![("main-2", 1)], 1)
    );
}

#[test]
fn a_node_is_given_time_for_its_volumes_while_its_daemon_sets_start() {
    for (phase, new_nodes) in [(Phase::Pending, 0), (Phase::Running, 1)] {
        let owner = Owner {
            kind: "DaemonSet".into(),
            name: "provisioner".into(),
        };
        let provisioner = Pod {
            owner: Some(owner.into()),
            phase,
            ..Pod::default()
        };
        let mut cluster = Cluster::new(&["i4i"]);
        cluster.node("a", "i4i.large", vec![provisioner.into()]);
        cluster.stateful(small("db", 1), "local", 5);
        assert_eq!(full_plan(&cluster.0).nodes.len(), new_nodes);
    }
}

#[test]
fn a_pool_that_has_local_volumes_without_instance_store_brings_more() {
    let mut cluster = Cluster::new(&["m5"]);
    cluster.stateful(small("db", 1), "local", 5);
    assert_left(
        &plan(&cluster.0),
        1,
        "none of its types has the instance store",
    );
    cluster.node("a", "m5.large", Vec::new());
    cluster.free(10, keys::HOSTNAME, "a").claim = Some("other/claim".into());
    assert_eq!(types(&full_plan(&cluster.0)), ["m5.large"]);
}

#[test]
fn a_nominated_pod_keeps_its_free_volume() {
    let mut cluster = Cluster::new(&["m5"]);
    cluster.node("a", "i4i.large", Vec::new());
    cluster.free(10, keys::HOSTNAME, "a");
    cluster.stateful(small("first", 1), "local", 5);
    let mut next = Cluster(carried_out(
        &cluster.0,
        &full_plan(&cluster.0),
        NodePhase::Booting,
    ));
    next.stateful(small("second", 1), "local", 5);
    assert_left(&plan(&next.0), 1, "no node with room has one");
}

#[test]
fn free_zonal_volumes_draw_their_pods_and_no_new_node_adds_to_them() {
    let mut cluster = Cluster::new(&["i4i"]);
    cluster.free(10, keys::ZONE, ZONES[2]);
    cluster.free(10, keys::ZONE, ZONES[1]);
    let picky = PodSpec {
        node_selector: only(keys::ZONE, ZONES[1]),
        ..app("picky", 100, 64)
    };
    cluster.stateful([replicas(1, picky), small("db", 2)].concat(), "local", 5);
    let result = plan(&cluster.0);
    assert_eq!(by_zone(&result, "picky"), [(ZONES[1], 1)].into());
    assert_eq!(by_zone(&result, "db"), [(ZONES[2], 1)].into());
    assert_left(&result, 1, "a new node would bring none");
}

#[test]
fn zonal_capacity_decides_the_zone_or_that_no_node_helps() {
    let mut cluster = Cluster::new(&["m5"]);
    cluster.capacity(10, keys::ZONE, ZONES[0]);
    cluster.capacity(100, keys::ZONE, ZONES[2]);
    cluster.stateful(small("db", 1), "lvm", 50);
    cluster.stateful(small("huge", 1), "lvm", 500);
    let result = plan(&cluster.0);
    assert_eq!(by_zone(&result, "db"), [(ZONES[2], 1)].into());
    assert_left(
        &result,
        1,
        "storage class lvm has no capacity for a volume of 500Gi",
    );
}

#[test]
fn a_node_without_capacity_of_its_own_is_passed_over_for_a_new_one() {
    let mut cluster = Cluster::new(&["m5", "i4i"]);
    cluster.node("full", "i4i.large", Vec::new());
    cluster.capacity(10, keys::HOSTNAME, "full");
    cluster.stateful(small("db", 1), "lvm", 50);
    assert_eq!(types(&full_plan(&cluster.0)), ["i4i.large"]);
    let strict = cluster.0.clone();
    cluster.capacity(60, keys::HOSTNAME, "full");
    assert_eq!(
        broken_rule(&cluster.0, &strict),
        "its claim db-0 can get no volume there"
    );
}

#[test]
fn a_claim_that_is_being_provisioned_holds_its_pod_to_that_node() {
    let mut cluster = Cluster::new(&["m5"]);
    cluster.node("a", "m5.large", Vec::new());
    cluster.node("b", "m5.large", Vec::new());
    cluster
        .claim("data", "ebs", traits(1, ReadWriteOnce))
        .selected_node = Some("b".into());
    cluster.0.pending = mounting(small("db", 1), "data");
    assert_eq!(placed(&full_plan(&cluster.0)), [("b", 1)]);
    cluster.0.state_nodes.pop();
    assert_left(&plan(&cluster.0), 1, "is being made for node b");
}

#[test]
fn an_inline_disk_is_on_a_node_once_unless_all_only_read_it() {
    let with_disk = |mut pods: Vec<Arc<Pod>>, read_only| {
        let disk = InlineDisk {
            id: "iSCSI target a".into(),
            read_only,
            driver: None,
        };
        pods.iter_mut()
            .for_each(|pod| Arc::make_mut(pod).inline_disks = vec![disk.clone()]);
        pods
    };
    let mut cluster = Cluster::new(&["m5"]);
    cluster.node("a", "m5.large", with_disk(small("old", 1), true));
    cluster.0.pending = with_disk(small("new", 2), true);
    let readers = full_plan(&cluster.0);
    assert_eq!(placed(&readers), [("a", 2)]);
    let lenient = cluster.0.clone();
    cluster.0.pending = with_disk(small("new", 2), false);
    let writers = full_plan(&cluster.0);
    assert_eq!((placed(&writers), writers.nodes.len()), (vec![], 2));

    let mut strict = Cluster::new(&["m5"]);
    strict.node("a", "m5.large", with_disk(small("old", 1), false));
    strict.0.pending = lenient.pending.clone();
    assert_eq!(
        broken_rule(&lenient, &strict.0),
        "another pod there uses iSCSI target a"
    );
}

#[test]
fn a_volume_that_is_being_deleted_takes_no_pod_but_stays_attached() {
    let mut cluster = Cluster::new(&["m5"]);
    cluster.bound("going", ReadWriteOnce).deleting = true;
    cluster.bound("data", ReadWriteOnce);
    let home = cluster.node("home", "m5.large", mounting(small("old", 1), "going"));
    home.volume_limits.insert(keys::EBS_DRIVER.into(), 1);
    assert_left(
        &plan(&cluster.without("home")),
        1,
        "volume going, which is being deleted",
    );
    cluster.0.pending = mounting(small("new", 1), "data");
    assert_eq!(full_plan(&cluster.0).nodes.len(), 1);
}
