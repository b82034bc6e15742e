//! The reasons that a user is given when a pod is unschedulable.

use joiner_model::*;

use crate::support::*;

#[track_caller]
fn reason(pools: impl Into<Vec<PoolSupply>>, spec: PodSpec) -> String {
    let plan = plan(&snapshot(pools, [replicas(4, spec)]));
    left(&plan).1.to_owned()
}

fn small() -> PoolSupply {
    pool(
        "small",
        [one_of(keys::INSTANCE_TYPE, &["m5.large", "m5.xlarge"])],
    )
}

#[test]
fn size_names_the_resource_and_the_most_there_is() {
    assert_eq!(
        reason([small()], app("huge", 900_000, 0)),
        "NodePool small: the pod needs 900 CPU; the largest type has 3920m CPU after reservations \
         and DaemonSets"
    );
    assert_eq!(
        reason([small()], asking(app("model", 100, 0), keys::NVIDIA_GPU, 1)),
        "NodePool small: the pod needs 1 nvidia.com/gpu; no type has any"
    );
}

#[test]
fn a_selector_names_what_the_pool_offers() {
    let selecting = |key, value| PodSpec {
        node_selector: only(key, value),
        ..app("web", 100, 0)
    };
    assert_eq!(
        reason([small()], selecting(keys::OS, "windows")),
        "NodePool small: the pod's node selector needs the operating system kubernetes.io/os In \
         [windows], and it offers linux"
    );
    assert_eq!(
        reason([small()], selecting("team", "ml")),
        "NodePool small: the pod's node selector needs team In [ml], and its nodes lack that label"
    );
}

#[test]
fn the_nearest_pool_is_the_one_that_fails_a_single_rule() {
    let taint = Taint {
        value: "yes".into(),
        ..Taint::new("gpu", Effect::NoSchedule)
    };
    let gpu = edited(family_pool("gpu", &["g5"]), |pool| {
        pool.template.taints.push(taint)
    });
    assert_eq!(
        reason(
            [small(), gpu],
            asking(app("model", 100, 0), keys::NVIDIA_GPU, 1)
        ),
        "nearest NodePool gpu: the pod does not tolerate its taint gpu=yes:NoSchedule"
    );
}

#[test]
fn a_pool_that_can_launch_nothing_names_the_requirement() {
    let typo = pool(
        "typo",
        [one_of(FAMILY, &["m5"]), one_of(keys::ZONE, &["us-east-9z"])],
    );
    let clash = pool(
        "clash",
        [one_of(FAMILY, &["m5"]), one_of(keys::ARCH, &["arm64"])],
    );
    let expected = [
        "NodePool typo can launch nothing: its requirement topology.kubernetes.io/zone In \
         [us-east-9z] rules out every instance type",
        "NodePool clash can launch nothing: its requirement kubernetes.io/arch In [arm64] rules \
         out every instance type that its earlier requirements allow",
    ];
    assert_eq!(warnings(&plan(&snapshot([typo, clash], []))), expected);
}

#[test]
fn topology_names_the_key_and_the_pods() {
    assert_eq!(
        reason(
            [small()],
            PodSpec {
                anti_affinity: vec![term(keys::ZONE, "web")],
                ..app("web", 100, 0)
            }
        ),
        "NodePool small: anti-affinity with pods matching app In [web] rules out each \
         topology.kubernetes.io/zone where it can launch"
    );
    assert_eq!(
        reason(
            [small()],
            PodSpec {
                affinity: vec![term(keys::HOSTNAME, "cache")],
                ..app("web", 100, 0)
            }
        ),
        "NodePool small: the pod must share a node with pods matching app In [cache], and no node \
         that has one has room"
    );
    assert_eq!(
        reason(
            [small()],
            PodSpec {
                spread: vec![spread("rack", "web")],
                ..app("web", 100, 0)
            }
        ),
        "NodePool small: its nodes lack the label rack, which the pod's spread or affinity needs"
    );
}

#[test]
fn a_blocked_pool_says_what_blocks_it() {
    let blocked = PoolSupply {
        blocked: Some("its node class is not ready".into()),
        ..small()
    };
    assert_eq!(
        reason([blocked], app("web", 100, 0)),
        "NodePool small: its node class is not ready"
    );
}
