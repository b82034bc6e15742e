//! Today's controller takes over the cluster that the release left, on a real control plane.

use joiner_model::Timestamp;
use joiner_testbed::objects::name;
use joiner_testbed::released::{Interface, fixture, read_fixture};
use joiner_testbed::{Cluster, ControlPlane, Controller, has_condition, is_ready, until};
use serde_json::{Value, json};

use super::assert_has_released_keys;
use super::restore::{parse_objects, restore, shift_times};
use crate::support::run;

/// Restores the cluster and its cloud as if the release had been killed a moment ago, and returns
/// the objects.
fn restore_release(cluster: &Cluster) -> Vec<Value> {
    let text = read_fixture("controller/cluster.yaml");
    let recorded = parse_objects(&text);
    let created = recorded
        .iter()
        .filter_map(|it| it["metadata"]["creationTimestamp"].as_str());
    let killed: Timestamp = created.max().unwrap().parse().unwrap();
    let age = Timestamp::now().as_second() - killed.as_second();

    let cloud = shift_times(&read_fixture("controller/simulated-cloud.json"), age);
    std::fs::write(cluster.state_file(), cloud).unwrap();
    let objects = parse_objects(&shift_times(&text, age));
    restore(cluster, &objects);
    objects
}

fn claim_of<'a>(objects: &'a [Value], pool: &str) -> &'a Value {
    let is_meant = |it: &&Value| {
        it["kind"] == "NodeClaim" && it["metadata"]["labels"]["karpenter.sh/nodepool"] == pool
    };
    objects.iter().find(is_meant).unwrap()
}

fn annotation<'a>(object: &'a Value, key: &str) -> &'a str {
    object["metadata"]["annotations"][key]
        .as_str()
        .unwrap_or_default()
}

#[test]
fn an_upgraded_controller_goes_on_where_the_release_stopped() {
    let cluster = Cluster::new(ControlPlane::start(), env!("CARGO_BIN_EXE_joiner"));
    let released = restore_release(&cluster);
    let machines_before = cluster.running_machines().len();
    let controller = cluster.simulated(&[
        &format!("--catalog={}", fixture("files/catalog.json").display()),
        "--feature-gates=NodeOverlay=true,CapacityBuffer=true",
        "--interruption-queue=queue",
        "--simulated-boot=1s",
    ]);
    until("the pods of the unfinished nodes to run", || {
        let pod = |name| {
            cluster
                .get(&format!("/api/v1/namespaces/default/pods/{name}"))
                .unwrap()
        };
        is_ready(&pod("landing")) && is_ready(&pod("launching"))
    });
    until("the release's cordon to be lifted", || {
        let node = claim_of(&released, "landing")["status"]["nodeName"]
            .as_str()
            .unwrap();
        let node = cluster.get(&format!("/api/v1/nodes/{node}")).unwrap();
        node["spec"]["unschedulable"].is_null() && annotation(&node, "joiner.sh/landing").is_empty()
    });
    until(
        "both starts and a plan for the pod of the broken pool to be measured",
        || {
            controller.metric("karpenter_pods_startup_duration_seconds_count") >= 2.0
                && controller.metric("karpenter_scheduler_scheduling_duration_seconds_count") >= 1.0
        },
    );

    assert_eq!(controller.metric("joiner_pods_bound_total"), 2.0);
    assert_eq!(controller.metric("karpenter_nodeclaims_created_total"), 0.0);
    assert_only_the_stored_token_launched(&cluster, &released, machines_before);
    assert_annotations_are_unchanged(&cluster, &released);
    assert_no_other_node_drifts_or_leaves(&cluster);
    assert_the_failed_join_is_remembered(&cluster, &controller, &released);
    Interface::of_scrape(&controller.metrics()).assert_includes_list("controller-series");
    assert_the_hook_is_completed_after_the_drain(&cluster);
}

fn assert_only_the_stored_token_launched(cluster: &Cluster, released: &[Value], before: usize) {
    let attempt = annotation(claim_of(released, "launching"), "joiner.sh/launch-attempt");
    let token = attempt.strip_prefix("v1 ").unwrap();
    let machines = cluster.running_machines();
    assert_eq!(machines.len(), before + 1);
    assert!(
        machines.iter().any(|machine| machine["token"] == token),
        "{machines:#?}"
    );
}

/// A hash or a record that today's code computed differently would have been written anew.
fn assert_annotations_are_unchanged(cluster: &Cluster, released: &[Value]) {
    let kinds = "ec2nodeclasses,nodepools,nodeclaims,nodes";
    let current: Value = serde_json::from_str(&cluster.kubectl(&["get", kinds, "-ojson"])).unwrap();
    for now in current["items"].as_array().unwrap() {
        let then = released
            .iter()
            .find(|it| it["kind"] == now["kind"] && name(it) == name(now));
        let stored = then.and_then(|it| it["metadata"]["annotations"].as_object());
        for (key, value) in stored
            .into_iter()
            .flatten()
            .filter(|it| it.0 != "joiner.sh/landing")
        {
            assert_eq!(
                annotation(now, key),
                value,
                "{key} of {} {}",
                now["kind"],
                name(now)
            );
        }
    }
}

fn assert_no_other_node_drifts_or_leaves(cluster: &Cluster) {
    let claims = cluster.claims();
    let pools_of = |is_meant: fn(&Value) -> bool| {
        let meant = claims.iter().filter(|claim| is_meant(claim));
        Value::from_iter(meant.map(|it| it["metadata"]["labels"]["karpenter.sh/nodepool"].clone()))
    };
    assert_eq!(
        pools_of(|it| has_condition(it, "Drifted")),
        json!(["rated"])
    );
    assert_eq!(
        pools_of(|it| it["metadata"]["deletionTimestamp"].is_string()),
        json!(["broken"])
    );
}

fn assert_the_failed_join_is_remembered(
    cluster: &Cluster,
    controller: &Controller,
    released: &[Value],
) {
    assert_eq!(controller.metric("joiner_nodeclass_backed_off"), 1.0);
    assert_eq!(controller.metric("joiner_failed_machines_kept"), 1.0);

    let claim = name(claim_of(released, "broken"));
    let verdict = run(&mut cluster.joiner(&["diagnose", claim, "-ojson"]), "");
    assert_eq!(
        (verdict.code, &verdict.json()["causes"][0]["id"]),
        (1, &json!("R2"))
    );
    assert_has_released_keys("diagnose-nodeclaim", &verdict.json());

    let summary = run(&mut cluster.joiner(&["diagnose", "-ojson"]), "").json();
    assert_eq!(
        (&summary["failed"], &summary["recent"][0]["claim"]),
        (&json!(1), &json!(claim))
    );
    assert_has_released_keys("diagnose-summary", &summary);
}

/// The simulated cloud ends the instance when its hook is completed.
fn assert_the_hook_is_completed_after_the_drain(cluster: &Cluster) {
    cluster.kubectl(&["delete", "pod", "in-a-group", "--wait=false"]);
    until("the group's instance to end", || {
        cluster
            .running_machines()
            .iter()
            .all(|machine| machine["nodeName"] != "in-a-group")
    });
}
