//! Drift: what makes a node drifted, and how drifted nodes are replaced.

use std::sync::Arc;

use joiner_model::cloud::{CloudCall, CloudError, CloudReply, ErrorKind};
use joiner_model::{ApiError, Condition, Kind, NodeClassSpec, NodePool, Object, ObjectKey, Patch};

use super::*;

fn base() -> PoolBuilder {
    pool("default")
        .types(&["c6a.large", "c6i.large"])
        .budget(IntOrPercent::Count(2))
}

/// Has the controller launch six full nodes.
fn fleet(pool: PoolBuilder) -> (Sim, Vec<String>) {
    let mut sim = Sim::selling(&["c6a", "c6i"], 1);
    sim.apply(pool);
    sim.apply(deployment("web", 6).cpu("1500m"));
    sim.apply(pdb("web").max_unavailable(2));
    sim.expect(mins(10), |sim| {
        sim.all_running() && sim.node_names().len() == 6
    });
    sim.run_for(mins(2));
    let nodes = sim.node_names();
    (sim, nodes)
}

/// Returns the reason and message on the first NodeClaim that drifts.
#[track_caller]
fn first_drift(sim: &mut Sim) -> String {
    let drift = |sim: &Sim| {
        sim.cluster()
            .claims()
            .find_map(|claim| claim.status.conditions.get("Drifted").cloned())
    };
    sim.expect(mins(30), |sim| drift(sim).is_some());
    drift(sim)
        .map(|found| format!("{}: {}", found.reason, found.message))
        .unwrap()
}

#[test]
fn an_edited_class_rolls_the_fleet_within_its_budget_and_replacement_first() {
    let (mut sim, old) = fleet(base());
    let waited = sim.log.pending_seconds(sim.now());
    sim.apply(node_class("default").with(|spec| spec.kubelet.max_pods = Some(20)));
    assert_eq!(
        first_drift(&mut sim),
        "NodeClassDrift: its EC2NodeClass's kubelet.maxPods changed from unset to \"20\""
    );
    assert_eq!(roll(&mut sim, &old), 2);
    sim.settle();
    assert_eq!(
        (
            sim.cloud.launches(),
            sim.log.evictions,
            sim.node_names().len()
        ),
        (12, 6, 6),
        "{}",
        sim.describe()
    );
    assert!(
        sim.log.pending_seconds(sim.now()) - waited < 6.0 * 10.0,
        "no pod waits for a node to boot"
    );
}

#[test]
fn each_kind_of_drift_names_what_changed() {
    let said = |change: &dyn Fn(&mut Sim)| {
        let (mut sim, _) = fleet(base().label("team", "a"));
        change(&mut sim);
        first_drift(&mut sim)
    };
    let class =
        |edit: fn(&mut NodeClassSpec)| said(&|sim| sim.apply(node_class("default").with(edit)));
    assert_eq!(
        said(&|sim| sim.apply(base().label("team", "b"))),
        "NodePoolDrifted: its NodePool's labels.team changed from \"a\" to \"b\""
    );
    assert_eq!(
        said(&|sim| sim.apply(base().label("team", "a").families(&["c6i"]))),
        "RequirementsDrifted: its NodePool now requires karpenter.k8s.aws/instance-family In \
         [c6i], and it has \"c6a\""
    );
    let secret = class(|spec| spec.user_data = Some("TOKEN=hunter2".into()));
    assert!(
        secret.contains("userData changed from unset to \"digest ") && !secret.contains("hunter2"),
        "{secret}"
    );
    let image = said(&|sim| sim.apply(node_class("default").alias("al2023@v20260101")));
    assert!(
        image.starts_with("AMIDrift: its image changed from ami-"),
        "{image}"
    );
    let groups = class(|spec| {
        spec.security_group_selector_terms[0] = joiner_model::SelectorTerm {
            id: Some("sg-0abc".into()),
            ..Default::default()
        }
    });
    assert!(
        groups.starts_with("SecurityGroupDrift") && groups.contains(" to sg-"),
        "{groups}"
    );
}

#[test]
fn edits_that_change_no_machine_drift_nothing() {
    let (mut sim, old) = fleet(base().taint("a").taint("b").with(|pool| {
        pool.template
            .taints
            .iter_mut()
            .for_each(|taint| taint.effect = joiner_model::Effect::PreferNoSchedule)
    }));
    let mut edited = NodePool::clone(sim.cluster().pool("default").unwrap());
    edited.template.taints.reverse();
    edited.weight = 10;
    sim.apply(
        PoolBuilder(edited)
            .types(&["c6a.large", "c6a.xlarge"])
            .limit("cpu", "100")
            .policy(joiner_model::ConsolidationPolicy::WhenEmpty),
    );
    sim.settle();
    assert_eq!(sim.node_names(), old);
}

/// Creates a cluster as Karpenter leaves it. The first NodeClaim has another hash than its pool,
/// with this hash version.
fn taken_over(claim_version: &str) -> (Sim, Vec<String>) {
    let (running, nodes) = fleet(base());
    let stamp = |annotations: &mut joiner_model::Labels, hash: &str, version: &str| {
        annotations.retain(|key, _| !key.starts_with("joiner.sh/"));
        let pairs = [
            (keys::POOL_HASH, hash),
            (keys::POOL_HASH_VERSION, version),
            (keys::CLASS_HASH, "7"),
            (keys::CLASS_HASH_VERSION, "v5"),
        ];
        annotations.extend(pairs.map(|(key, value)| (key.to_owned(), value.to_owned())));
    };
    let cluster = running.cluster();
    let mut objects: Vec<_> = cluster.nodes().cloned().map(Object::Node).collect();
    objects.extend(
        cluster
            .claims()
            .cloned()
            .map(Object::NodeClaim)
            .chain(cluster.pools().cloned().map(Object::NodePool)),
    );
    objects.extend(
        cluster
            .get(&ObjectKey::global(Kind::NodeClass, "default"))
            .cloned(),
    );
    for object in &mut objects {
        match object {
            Object::NodeClaim(claim) if claim.status.node_name.as_ref() == Some(&nodes[0]) => {
                stamp(&mut Arc::make_mut(claim).annotations, "2", claim_version)
            }
            Object::NodeClaim(claim) => stamp(&mut Arc::make_mut(claim).annotations, "1", "v3"),
            Object::NodePool(pool) => stamp(&mut Arc::make_mut(pool).annotations, "1", "v3"),
            Object::NodeClass(class) => stamp(&mut Arc::make_mut(class).annotations, "7", "v5"),
            _ => {}
        }
    }
    let mut sim = Sim::selling(&["c6a", "c6i"], 2);
    // New instances must not get the ids and names of those that already run.
    sim.cloud.restore(&running.cloud.save()).unwrap();
    sim.load(objects);
    place(&mut sim, deployment("web", 6).cpu("1500m"), &nodes);
    (sim, nodes)
}

#[test]
fn a_hash_of_another_version_is_restamped_and_never_compared() {
    let (mut sim, nodes) = taken_over("v2");
    sim.settle();
    assert_eq!(sim.node_names(), nodes);
    let pool = &sim.cluster().pool("default").unwrap().annotations;
    assert_eq!(pool[keys::POOL_HASH_VERSION], "joiner-v1");
    for claim in sim.cluster().claims() {
        assert_eq!(
            [keys::POOL_HASH, keys::POOL_HASH_VERSION].map(|key| &claim.annotations[key]),
            [&pool[keys::POOL_HASH], "joiner-v1"]
        );
    }
    sim.apply(base().label("team", "a"));
    assert!(first_drift(&mut sim).contains("labels.team"));
}

#[test]
fn adopted_nodes_are_neither_consolidated_nor_repacked_until_their_pool_opts_in() {
    let (mut sim, nodes) = taken_over("v2");
    sim.scale("web", 3);
    sim.apply(daemon_set("agent").cpu("600m"));
    for _ in 0..2 {
        sim.run_for(hours(3));
        sim.crash();
    }
    assert_eq!(
        (sim.node_names(), deletions(&sim), tainted(&sim)),
        (nodes.clone(), vec![], 0),
        "{}",
        sim.describe()
    );
    let unbound = |sim: &Sim| {
        sim.cluster()
            .pods()
            .filter(|pod| pod.node_name.is_none())
            .count()
    };
    assert_eq!(unbound(&sim), 3, "the agent has no room on the full nodes");

    let wider = pool("default")
        .families(&["c6a", "c6i"])
        .budget(IntOrPercent::Count(2));
    sim.apply(wider.with(|pool| pool.settings.disruption.consolidate_adopted = true));
    sim.expect(hours(2), |sim| {
        unbound(sim) == 0 && sim.node_names().len() <= 3
    });
}

#[test]
fn drift_that_karpenter_found_in_ec2_stays_while_ec2_cannot_be_asked() {
    let (mut sim, _) = taken_over("v2");
    let mut claim = sim.cluster().claims().next().unwrap().clone();
    let kind = "Drifted".into();
    let reason = "SubnetDrift".into();
    Arc::make_mut(&mut claim).status.conditions.set(Condition {
        kind,
        reason,
        status: Some(true),
        ..Default::default()
    });
    sim.apply(Object::NodeClaim(claim.clone()));
    sim.apply(base().budget(IntOrPercent::Count(0)));
    let failure = CloudReply::Failed(CloudError::new(
        ErrorKind::Unavailable,
        "InternalError",
        "no answer",
    ));
    sim.intercept_cloud(move |_, call| {
        (*call == CloudCall::ListInstances).then(|| failure.clone())
    });
    let is_drifted = |sim: &Sim| {
        sim.cluster()
            .claim(&claim.name)
            .unwrap()
            .status
            .conditions
            .is_true("Drifted")
    };
    assert!(!sim.run_until(mins(10), |sim| !is_drifted(sim)));
    sim.intercept_cloud(|_, _| None);
    sim.expect(mins(5), |sim| !is_drifted(sim));
}

#[test]
fn drift_that_karpenter_had_found_is_carried_over() {
    let (mut sim, nodes) = taken_over("v3");
    assert_eq!(
        first_drift(&mut sim),
        "NodePoolDrifted: its NodePool changed before Joiner took it over"
    );
    sim.settle();
    let kept: Vec<_> = nodes
        .iter()
        .filter(|node| sim.node_names().contains(node))
        .cloned()
        .collect();
    assert_eq!(kept, nodes[1..]);
}

#[test]
fn drift_that_karpenter_found_after_a_rollback_is_carried_over_too() {
    let (mut sim, nodes) = fleet(base());
    let mut claim = sim.cluster().claims().next().unwrap().clone();
    let theirs = Arc::make_mut(&mut claim);
    theirs
        .annotations
        .insert(keys::CLASS_HASH_VERSION.into(), "v5".into());
    let kind = "Drifted".into();
    let reason = "NodeClassDrift".into();
    theirs.status.conditions.set(Condition {
        kind,
        reason,
        status: Some(true),
        ..Default::default()
    });
    sim.crash();
    sim.apply(Object::NodeClaim(claim.clone()));
    sim.settle();
    let gone: Vec<_> = nodes
        .iter()
        .filter(|node| !sim.node_names().contains(node))
        .collect();
    assert_eq!(gone, Vec::from_iter(&claim.status.node_name));
}

/// Until the pool has its hash annotations, Karpenter would never see the new NodeClaims drift
/// after a rollback.
#[test]
fn a_pool_is_stamped_although_its_claims_always_have_other_writes_under_way() {
    let (mut sim, _) = taken_over("v2");
    sim.intercept_api(|_, call| {
        let is_status = matches!(
            call,
            ApiCall::Patch {
                patch: Patch::ClaimStatus(_),
                ..
            }
        );
        is_status.then(|| Err(ApiError::Failed("timeout".into())))
    });
    sim.expect(mins(2), |sim| {
        sim.cluster().pool("default").unwrap().annotations[keys::POOL_HASH_VERSION] == "joiner-v1"
    });
}

#[test]
fn a_placement_group_that_was_made_again_drifts_the_nodes_of_the_old_one() {
    let mut sim = Sim::selling(&["c6a"], 1);
    let term = joiner_model::SelectorTerm {
        name: Some("close".into()),
        ..Default::default()
    };
    sim.apply(node_class("default").with(|spec| spec.placement_group_selector = Some(term)));
    sim.apply(base());
    sim.apply(deployment("web", 1));
    sim.settle();
    let mut claim = sim.cluster().claims().next().unwrap().clone();
    let new = Arc::make_mut(&mut claim)
        .labels
        .insert(keys::PLACEMENT_GROUP_ID.into(), "pg-old".into())
        .unwrap();
    sim.apply(Object::NodeClaim(claim));
    assert_eq!(
        first_drift(&mut sim),
        format!("PlacementGroupDrift: its placement group changed from pg-old to {new}")
    );
    sim.settle();
    assert_eq!(sim.cloud.launches(), 2);
}

#[test]
fn drift_passes_protected_pods_only_with_a_grace_period() {
    for (pool, rolls) in [(base(), false), (base().termination_grace(mins(10)), true)] {
        let mut sim = Sim::selling(&["c6a"], 1);
        sim.apply(pool.clone());
        sim.apply(deployment("build", 1).do_not_disrupt());
        sim.settle();
        let old = sim.node_names();
        sim.apply(pool.label("team", "a"));
        sim.run_for(hours(1));
        sim.settle();
        assert_eq!(sim.node_names() != old, rolls, "{}", sim.describe());
    }
}

#[test]
fn a_pool_that_cannot_launch_does_not_hold_up_the_drift_of_another() {
    let mut sim = Sim::selling(&["c6a", "c6i"], 1);
    let apply_pools = |sim: &mut Sim, team: &str| {
        for (name, family) in [("a", "c6a"), ("b", "c6i")] {
            sim.apply(pool(name).families(&[family]).label("team", team));
            sim.apply(
                deployment(name, 2)
                    .select(keys::NODE_POOL, name)
                    .one_per(keys::HOSTNAME),
            );
        }
    };
    apply_pools(&mut sim, "old");
    sim.settle();
    let unavailable = |name: &String| joiner_model::UnavailableOffering {
        instance_type: Some(name.clone()),
        ..Default::default()
    };
    sim.cloud.shortages = catalog_of(&["c6a"])
        .types
        .iter()
        .map(|kind| unavailable(&kind.name))
        .collect();
    apply_pools(&mut sim, "new");
    sim.run_for(mins(30));
    let mut teams: Vec<_> = sim
        .cluster()
        .nodes()
        .map(|node| (&*node.labels[keys::NODE_POOL], &*node.labels["team"]))
        .collect();
    teams.sort_unstable();
    assert_eq!(
        teams,
        [("a", "old"), ("a", "old"), ("b", "new"), ("b", "new")],
        "{}",
        sim.describe()
    );
}

#[test]
fn expiry_obeys_the_budget_only_when_it_is_gentle() {
    for (gentle, at_once) in [(false, 6), (true, 2)] {
        let (mut sim, old) = fleet(
            base()
                .expire_after(hours(3))
                .with(|pool| pool.settings.disruption.gentle_expiry = gentle),
        );
        sim.run_for(mins(170));
        assert_eq!(tainted(&sim), 0);
        assert_eq!(roll(&mut sim, &old), at_once, "{}", sim.describe());
        assert_eq!(
            sim.log
                .decided("expired")
                .iter()
                .map(|made| made.removed.len())
                .sum::<usize>(),
            6
        );
    }
}

#[test]
fn an_unhealthy_node_is_repaired_unless_many_are() {
    for (gate, unhealthy, repaired) in [(true, 2, 2), (true, 3, 0), (false, 1, 0)] {
        let (mut sim, nodes) = fleet(base());
        sim.configure(|settings| settings.gates.node_repair = gate);
        sim.crash();
        nodes[..unhealthy]
            .iter()
            .for_each(|node| sim.set_condition(node, "KernelReady", Some(false)));
        sim.run_for(mins(29));
        assert_eq!(tainted(&sim), 0);
        sim.run_for(mins(15));
        assert_eq!(
            nodes
                .iter()
                .filter(|node| !sim.node_names().contains(node))
                .count(),
            repaired,
            "{}",
            sim.describe()
        );
        assert_eq!(
            sim.log.recorded("NodeRepairBlocked").is_empty(),
            unhealthy < 3
        );
    }
}

#[test]
fn nodes_on_which_a_new_daemon_set_does_not_fit_are_repacked() {
    let (mut sim, old) = fleet(
        pool("default")
            .types(&["c6a.large"])
            .budget(IntOrPercent::Count(2))
            .never_consolidate(),
    );
    sim.apply(
        pool("default")
            .families(&["c6a"])
            .budget(IntOrPercent::Count(2))
            .never_consolidate(),
    );
    sim.apply(daemon_set("scanner").cpu("600m"));
    assert_eq!(roll(&mut sim, &old), 2);
    sim.settle();
    assert!(sim.all_running(), "{}", sim.describe());
    assert!(
        sim.log.decided("drifted")[0]
            .message
            .contains("DaemonSet default/scanner does not fit")
    );
}

#[test]
fn a_new_cluster_ca_replaces_each_node_once_and_learning_the_first_replaces_none() {
    let (mut sim, old) = fleet(base());
    sim.configure(|settings| settings.cluster_ca = Some("first".into()));
    sim.crash();
    sim.settle();
    assert_eq!((sim.node_names(), sim.cloud.launches()), (old.clone(), 6));

    sim.configure(|settings| settings.cluster_ca = Some("second".into()));
    sim.crash();
    assert_eq!(
        first_drift(&mut sim),
        "NodeClassDrift: the cluster's CA has changed since it was launched"
    );
    assert_eq!(roll(&mut sim, &old), 2);
    sim.settle();
    assert_eq!((sim.node_names().len(), sim.cloud.launches()), (6, 12));
}

#[test]
fn a_pool_that_turns_dedicated_moves_its_pods_to_dedicated_nodes() {
    let (mut sim, old) = fleet(base());
    sim.apply(base().require(keys::TENANCY, &["dedicated"]));
    assert!(first_drift(&mut sim).starts_with("RequirementsDrifted"));
    roll(&mut sim, &old);
    sim.apply(
        deployment("strict", 1)
            .cpu("100m")
            .select(keys::TENANCY, "dedicated"),
    );
    sim.settle();
    assert!(sim.all_running(), "{}", sim.describe());
    assert_eq!(sim.cloud.launches(), 12);
    assert!(
        sim.cluster()
            .nodes()
            .all(|node| node.labels[keys::TENANCY] == "dedicated")
    );
}
