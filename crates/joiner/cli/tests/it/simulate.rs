//! `joiner simulate`, and the HTML reports.

use serde_json::Value;

use crate::support::{POOL, Ran, joiner, run};

const WEB: &str = "---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 1
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec: {containers: [{name: web, image: web, resources: {requests: {cpu: 1, memory: 1Gi}}}]}
";

/// A node that is far too large for its one pod, as `kubectl get nodes,pods` shows it.
const DUMP: &str = "---
apiVersion: v1
kind: Node
metadata:
  name: large
  creationTimestamp: 2026-03-01T00:00:00Z
  labels:
    karpenter.sh/nodepool: default
    karpenter.sh/capacity-type: on-demand
    node.kubernetes.io/instance-type: c6a.4xlarge
    topology.kubernetes.io/zone: us-east-1a
spec: {providerID: 'aws:///us-east-1a/i-0123456789abcdef0'}
status:
  capacity: {cpu: 16, memory: 30Gi, pods: 234}
  allocatable: {cpu: 15890m, memory: 27Gi, pods: 234}
  conditions: [{type: Ready, status: 'True', lastTransitionTime: 2026-03-01T00:01:00Z}]
---
apiVersion: v1
kind: Pod
metadata:
  name: web-5d9c-x2x4z
  labels: {app: web}
  ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: web-5d9c, uid: u, controller: \
                    true}]
spec: {nodeName: large, containers: [{name: web, image: web, resources: {requests: {cpu: 1, \
                    memory: 1Gi}}}]}
status: {phase: Running, conditions: [{type: Ready, status: 'True'}]}
";

const C6A_LARGE: f64 = 0.0765;

/// Runs a simulation with one more file, which is passed to `flag`.
fn simulate(manifests: &[&str], (flag, content): (&str, &[u8]), more: &[&str]) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("script");
    std::fs::write(&file, content).unwrap();
    run(
        joiner(&["simulate", "-f", "-", "-o", "json", flag])
            .arg(&file)
            .args(more),
        manifests.concat(),
    )
}

fn timeline(text: &str) -> (&str, &[u8]) {
    ("--timeline", text.as_bytes())
}

fn number(outcome: &Value, key: &str) -> f64 {
    outcome[key]
        .as_f64()
        .unwrap_or_else(|| panic!("no {key} in {outcome:#}"))
}

fn pod_count(outcome: &Value) -> usize {
    outcome["nodes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|node| node["pods"].as_array().unwrap().len())
        .sum()
}

#[test]
fn manifests_get_their_nodes_and_a_bill() {
    let ran = simulate(&[POOL, WEB], timeline("events: []"), &["--for", "2h"]);
    let outcome = ran.json();
    assert_eq!(
        (ran.code, &outcome["apiVersion"]),
        (0, &"joiner.sh/v1".into()),
        "{ran:#?}"
    );
    assert_eq!(
        ["initialHourlyCost", "hourlyCost", "evictions"].map(|key| number(&outcome, key)),
        [0.0, C6A_LARGE, 0.0]
    );
    assert!((number(&outcome, "totalCost") - 2.0 * C6A_LARGE).abs() < 0.001);
    assert!((40.0..70.0).contains(&number(&outcome, "pendingSeconds")));
    let node = &outcome["nodes"][0];
    assert_eq!(
        ["nodePool", "instanceType", "capacityType"].map(|key| &node[key]),
        ["default", "c6a.large", "on-demand"]
    );
    assert_eq!(node["pods"], serde_json::json!(["default/web-0"]));
}

#[test]
fn a_dump_is_consolidated_with_or_without_its_workloads() {
    for manifests in [&[POOL, DUMP][..], &[POOL, WEB, DUMP]] {
        let outcome = simulate(manifests, timeline("events: []"), &["--for", "1h"]).json();
        let figures =
            ["initialHourlyCost", "hourlyCost", "evictions"].map(|key| number(&outcome, key));
        assert_eq!(
            (figures, pod_count(&outcome)),
            ([0.612, C6A_LARGE, 1.0], 1),
            "{outcome:#}"
        );
        assert_eq!(outcome["start"], "2026-03-01T00:01:00Z");
    }
}

#[test]
fn every_kind_of_event_plays_and_the_seed_decides_the_run() {
    let events = "
events:
- {at: 0s, shortage: {instanceType: c6a.large, for: 5m}}
- {at: 5m, bootFailures: {percent: 100, for: 2m}}
- {at: 6m, scale: {workload: web, replicas: 9}}
- {at: 30m, rollout: {workload: default/web, cpu: 500m}}
- {at: 35m, job: {name: batch, pods: 3, cpu: 2, memory: 1Gi, for: 5m}}
- {at: 50m, interrupt: {nodes: 100%}}
- {at: 60m, stopController: {for: 2m}}
- {at: 70m, releaseImage: true}
";
    let pool = POOL.replace("[on-demand]", "[spot]");
    let play = |seed| {
        simulate(
            &[&pool, WEB],
            timeline(events),
            &["--for", "2h", "--seed", seed],
        )
    };
    let ran = play("1");
    let outcome = play("1").json();
    let reasons: Vec<_> = outcome["decisions"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["reason"].as_str().unwrap())
        .collect();
    for reason in [
        "provisioned",
        "registration_timeout",
        "spot_interrupted",
        "drifted",
    ] {
        assert!(reasons.contains(&reason), "no {reason} in {reasons:?}");
    }
    assert_eq!(
        (ran.code, pod_count(&outcome), &ran.json()),
        (0, 9, &outcome)
    );
    assert_ne!(play("2").json()["nodes"], outcome["nodes"]);
}

#[test]
fn arrivals_come_and_go_however_the_table_is_saved() {
    let play = |table: &[u8], more: &[&str]| simulate(&[POOL], ("--arrivals", table), more).json();
    let plain = "name,cpu,memory,start,end\na,1,1Gi,0,1h\nb,3,2Gi,2h,3h\n";
    let outcome = play(plain.as_bytes(), &[]);
    assert_eq!(
        ["seconds", "launches"].map(|key| number(&outcome, key)),
        [10800.0, 2.0]
    );
    assert!(
        (number(&outcome, "totalCost") - 3.0 * C6A_LARGE).abs() < 0.005,
        "{outcome:#}"
    );
    let utf16: Vec<_> = format!("\u{feff}{plain}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let trace = "\u{feff}Name, CPU_milli \
                 ,memory_mib,qos,creation_time,deletion_time\r\n,,\r\na,1000,1024,LS,0,3600\r\n\r\n\
                 \"b\",3000,2048,BE,7200.0,10800,";
    assert_eq!(
        [play(&utf16, &[]), play(trace.as_bytes(), &[])],
        [outcome.clone(), outcome]
    );
    assert_eq!(
        play(plain.replace(',', ";").as_bytes(), &[]),
        play(plain.replace(',', "\t").as_bytes(), &[])
    );
    assert_eq!(
        number(&play(plain.as_bytes(), &["--skip", "90m"]), "launches"),
        1.0
    );
}

#[test]
fn a_bad_script_is_refused_with_its_line_and_field() {
    let table = |text: &'static str| ("--arrivals", text.as_bytes());
    for (script, expected) in [
        (
            timeline("events:\n- at: soon\n  releaseImage: true"),
            r#"line 2: "soon" is not a duration"#,
        ),
        (
            timeline("events:\n- at: 1h\n  scale: {workload: web, replica: 2}"),
            "line 3: unknown field `replica`",
        ),
        (
            timeline("events:\n\n- {at: 1h, scale: {workload: wbe, replicas: 2}}"),
            "line 3: workload: the input has no",
        ),
        (
            timeline("events:\n- {at: 1h, scale: {workload: web, replicas: 2000000000}}"),
            "the limit of 150000",
        ),
        (
            timeline("events:\n- {at: 1h, every: 0s, releaseImage: true}"),
            "line 2: every: the shortest period",
        ),
        (
            timeline("events:\n- {at: 1h}"),
            "line 2: an event has exactly one of",
        ),
        (
            timeline("apiVersion: joiner.sh/v2\nevents: []"),
            "line 1: apiVersion",
        ),
        (
            table("Pods of May\ncpu,memory,start,end"),
            "line 1: no column is named `cpu`",
        ),
        (
            table("cpu,memory,start,end\r\n\r\n1,1GB,0,60"),
            r#"line 3: memory: "1GB" is not an amount"#,
        ),
        (
            table("cpu,memory,start,end\n1,5,1Gi,0,60"),
            "line 2: it has 5 cells",
        ),
        (
            table("cpu,memory,start,end\n1,1Gi,60,30"),
            "line 2: end: it is before start",
        ),
        (
            table("cpu,memory,start,end\n1,1Gi,1767571200,"),
            "line 2: start: 1767571200 is not between",
        ),
    ] {
        let ran = simulate(&[POOL, WEB], script, &[]);
        assert!(
            ran.code == 2 && ran.stderr.contains("script: ") && ran.stderr.contains(expected),
            "{expected}: {ran:#?}"
        );
    }
}

#[test]
fn a_pod_that_nothing_fits_is_a_finding() {
    let ran = simulate(
        &[POOL, &WEB.replace("cpu: 1,", "cpu: 900,")],
        timeline("events: []"),
        &["--for", "1h"],
    );
    let outcome = ran.json();
    assert_eq!((ran.code, number(&outcome, "pendingSeconds")), (1, 3600.0));
    assert!(
        outcome["unschedulable"][0]["reason"]
            .as_str()
            .unwrap()
            .contains("900"),
        "{outcome:#}"
    );
}

#[test]
fn both_commands_write_a_page_that_needs_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("report.html");
    for (command, charts) in [
        (&["plan"][..], 0),
        (
            &[
                "simulate",
                "--timeline",
                "examples/timeline.yaml",
                "--for",
                "3m",
            ],
            3,
        ),
    ] {
        let ran = run(
            joiner(command)
                .args(["-f", "examples", "-o", "json", "--report"])
                .arg(&page),
            "",
        );
        let html = std::fs::read_to_string(&page).unwrap();
        assert_eq!(
            (ran.code, html.matches("<svg").count()),
            (0, charts),
            "{ran:#?}"
        );
        assert!(
            ran.json()["nodes"]
                .as_array()
                .unwrap()
                .iter()
                .all(|node| html.contains(node["name"].as_str().unwrap()))
        );
        assert!(
            ["<script", "src=", "href=", "url("]
                .iter()
                .all(|outside| !html.contains(outside))
        );
    }
}

/// The day has consolidations whose nodes cannot go one at a time without breaking a spread.
#[test]
fn the_day_of_the_examples_has_no_findings() {
    let day = ["--timeline", "examples/timeline.yaml", "--for", "24h"];
    let ran = run(
        joiner(&["simulate", "-f", "examples", "-o", "json"]).args(day),
        "",
    );
    let outcome = ran.json();
    assert_eq!(outcome["rejectedPlans"], 0, "{}", outcome["warnings"]);
    assert_eq!(ran.code, 0, "{ran:#?}");
}

#[test]
fn a_new_file_system_serves_pods_in_every_zone() {
    let files = "---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: efs}
provisioner: efs.csi.aws.com
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: files}
spec: {accessModes: [ReadWriteMany], storageClassName: efs, resources: {requests: {storage: 1Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      containers: [{name: web, image: web}]
      volumes: [{name: files, persistentVolumeClaim: {claimName: files}}]
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: topology.kubernetes.io/zone, labelSelector: {matchLabels: {app: web}}}
";
    let ran = simulate(&[POOL, files], timeline("events: []"), &["--for", "5m"]);
    assert_eq!(ran.code, 0, "{ran:#?}");
    assert_eq!(ran.json()["launches"], 2);
}

#[test]
fn a_pod_that_could_have_a_node_and_still_waits_is_a_finding() {
    for (length, code, waiting) in [("20s", 1, &["default/web-0"][..]), ("5m", 0, &[])] {
        let ran = simulate(&[POOL, WEB], timeline("events: []"), &["--for", length]);
        let outcome = ran.json();
        assert_eq!(ran.code, code, "{ran:#?}");
        assert_eq!(outcome["stillWaiting"], serde_json::json!(waiting));
        assert_eq!(outcome["unschedulable"], serde_json::json!([]));
        assert_eq!(outcome["rejectedPlans"], 0);
    }
}
