//! Today's commands read the release's files and a dump of its cluster. They are told the time, so
//! the recorded deadlines keep their meaning.

use joiner_testbed::objects::{list_of, name};
use joiner_testbed::released::{fixture, read_fixture};
use serde_json::{Value, json};

use super::restore::parse_objects;
use super::run_on_fixtures;
use crate::support::{joiner, run};

/// A few minutes after the cluster was recorded.
const SOON_AFTER: &str = "2027-01-01T03:35:00Z";
const A_DAY_LATER: &str = "2027-01-02T03:35:00Z";

fn cluster() -> Vec<Value> {
    parse_objects(&read_fixture("controller/cluster.yaml"))
}

fn object<'a>(objects: &'a mut [Value], kind: &str, wanted: &str) -> &'a mut Value {
    objects
        .iter_mut()
        .find(|it| it["kind"] == kind && name(it) == wanted)
        .unwrap()
}

/// The JSON that `joiner ARGS` prints for these objects and the release's catalogue.
fn ask(objects: Vec<Value>, args: &str) -> Value {
    let mut command = joiner(&Vec::from_iter(args.split(' ')));
    command
        .args(["-f", "-", "-o", "json", "--catalog"])
        .arg(fixture("files/catalog.json"));
    run(&mut command, list_of(objects)).json()
}

fn explain(objects: Vec<Value>, subject: &str, time: &str) -> Value {
    ask(objects, &format!("explain {subject} --at {time}"))
}

#[track_caller]
fn assert_mentions(value: &Value, words: &str) {
    assert!(
        value.to_string().contains(words),
        "{words} is not in {value}"
    );
}

#[test]
fn a_node_of_the_release_drifts_only_when_its_class_or_pool_changes() {
    let drift = |objects| explain(objects, "node full-d8825", SOON_AFTER)["drift"].take();
    assert_eq!(drift(cluster()), Value::Null);

    let mut objects = cluster();
    object(&mut objects, "EC2NodeClass", "full")["spec"]["kubelet"]["maxPods"] = 21.into();
    assert_mentions(
        &drift(objects),
        r#"kubelet.maxPods changed from \"20\" to \"21\""#,
    );

    let mut objects = cluster();
    let template = &mut object(&mut objects, "NodePool", "full")["spec"]["template"];
    template["metadata"]["labels"]["team"] = "b".into();
    assert_mentions(
        &drift(objects),
        r#"labels.team changed from \"a\" to \"b\""#,
    );
}

#[test]
fn a_recent_disruption_counts_against_the_rate_for_its_period() {
    let node = |time| explain(cluster(), "node rated-8r7vk", time);
    assert_mentions(&node(SOON_AFTER)["blockers"], "rate of 1/24h leaves 0");
    assert_eq!(node(A_DAY_LATER)["state"], "leaves");
}

#[test]
fn an_adopted_node_is_consolidated_only_once_its_pool_opts_in() {
    let state = |objects| explain(objects, "node adopted-82p8g", SOON_AFTER)["state"].take();
    assert_eq!(state(cluster()), "blocked");

    let mut objects = cluster();
    let annotations = &mut object(&mut objects, "NodePool", "adopted")["metadata"]["annotations"];
    annotations["joiner.sh/consolidate-adopted"] = "true".into();
    assert_eq!(state(objects), "leaves");
}

#[test]
fn a_backed_off_class_launches_nothing() {
    let pod = explain(cluster(), "pod broken", SOON_AFTER);
    assert_eq!(pod["state"], "unschedulable");
    assert_mentions(&pod["summary"], "backed off until 2027-01-01T05:29:09Z");
}

/// The simulator's cloud knows of no maintenance, so only the annotation can cause this.
#[test]
fn a_node_is_drained_an_hour_before_its_maintenance_whatever_the_budget() {
    let mut objects = cluster();
    objects.retain(|it| {
        let is_meant = it["metadata"]["labels"]["karpenter.sh/nodepool"] == "maintained";
        is_meant || ["maintained", "plain"].contains(&name(it))
    });
    let stays_for = |length: &str| {
        let args = format!("simulate --start {SOON_AFTER} --for {length}");
        ask(objects.clone(), &args)["nodes"][0]["name"] == "ip-10-0-0-4.ec2.internal"
    };
    assert!(stays_for("4h50m"));
    assert!(!stays_for("5h"));
}

/// A hook that waits in the dump sets a deadline, by which even a `do-not-disrupt` pod must go.
#[test]
fn a_stored_deadline_is_kept_and_is_no_violation() {
    for (length, evictions) in [("3h50m", 0), ("4h", 1)] {
        let mut objects = cluster();
        objects.retain(|it| name(it) == "in-a-group");
        let outcome = ask(
            objects,
            &format!("simulate --start {SOON_AFTER} --for {length}"),
        );
        assert_eq!(outcome["evictions"], evictions);
        assert_eq!(outcome["violations"], json!([]));
    }
}

#[test]
fn a_catalogue_gives_its_types_prices_and_devices() {
    let listing = run_on_fixtures("catalog --catalog files/catalog.json -o json").json();
    assert_eq!(listing["types"].as_array().unwrap().len(), 6);

    let mut objects = parse_objects(&read_fixture("files/workloads.yaml"));
    let pod = &mut object(&mut objects, "Deployment", "web")["spec"]["template"]["spec"];
    pod["containers"][0]["resources"]["limits"] = json!({"nvidia.com/gpu": 1});
    let node = ask(objects, "plan")["nodes"][0].take();
    assert_eq!(
        (&node["instanceType"], &node["hourlyCost"]),
        (&json!("g5.xlarge"), &json!(1.006))
    );
}

/// Saving writes every field that reading has understood.
#[test]
fn a_catalogue_loses_no_field_when_it_is_read_and_saved_again() {
    let saved = tempfile::NamedTempFile::new().unwrap();
    let mut command = joiner(&["catalog", "--catalog"]);
    run(
        command
            .arg(fixture("files/catalog.json"))
            .arg("--save")
            .arg(saved.path()),
        "",
    );
    let saved: Value = serde_json::from_reader(saved.reopen().unwrap()).unwrap();
    let released: Value = serde_json::from_str(&read_fixture("files/catalog.json")).unwrap();
    assert_eq!(saved["zoneIds"], released["zoneIds"]);
    for (position, instance_type) in released["types"].as_array().unwrap().iter().enumerate() {
        for (field, value) in instance_type.as_object().unwrap() {
            assert_eq!(saved["types"][position][field], *value, "{field}");
        }
    }
}

#[test]
fn a_timeline_plays_its_events() {
    let objects = parse_objects(&read_fixture("files/workloads.yaml"));
    let timeline = fixture("files/timeline.yaml");
    let outcome = ask(
        objects,
        &format!("simulate --for 6h --timeline={}", timeline.display()),
    );
    let decisions = outcome["decisions"].as_array().unwrap();
    for effect in [
        "g5.xlarge",
        "spot_interrupted",
        "registration_timeout",
        "its image changed",
    ] {
        assert_mentions(&outcome["decisions"], effect);
    }
    // The controller is stopped from 5h to 5h30m, while the Deployment grows to eight pods.
    let is_while_stopped =
        |it: &Value| (18_000.0..19_800.0).contains(&it["seconds"].as_f64().unwrap());
    assert!(!decisions.iter().any(is_while_stopped), "{decisions:#?}");
    let nodes = outcome["nodes"].as_array().unwrap();
    assert_eq!(
        nodes
            .iter()
            .map(|it| it["pods"].as_array().unwrap().len())
            .sum::<usize>(),
        8
    );
}

#[test]
fn an_evidence_bundle_gives_its_cause_and_the_facts_of_its_launch() {
    let diagnosis = run_on_fixtures("diagnose -f files/evidence.tar.gz -o json").json();
    assert_eq!(diagnosis["causes"][0]["id"], "R2");
    assert_eq!(diagnosis["timeline"][0]["time"], "2027-01-01T03:28:49Z");
}

/// A key that is unknown, or whose value cannot be read, would get a warning.
#[test]
fn every_released_setting_takes_its_documented_value() {
    let plan = ask(parse_objects(&read_fixture("files/settings.yaml")), "plan");
    assert_eq!(
        (&plan["warnings"], &plan["errors"]),
        (&json!([]), &json!([]))
    );
}
