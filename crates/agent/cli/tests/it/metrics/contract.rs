//! Compares every record with `contract.txt`. No metric that it lists may be missing, and no other
//! may appear.

use std::collections::BTreeSet;

use joiner_agent_base::config::MetricFilter;
use joiner_testbed::cloudwatch::emf::validate;
use serde_json::{Value, json};

use super::devices;
use super::machine::{self, InsightsRig, System, UID, WEB, bare, encoded};

const LEVELS: [(&str, &str); 3] = [("Node", ""), ("Pod", " web"), ("Container", " web app")];

fn keys(set: &str) -> BTreeSet<String> {
    let names = |letter| match letter {
        'C' => "",
        'H' => "NodeName InstanceId",
        'S' => "Namespace",
        'V' => "Service",
        'P' => "PodName",
        'F' => "FullPodName",
        'K' => "ContainerName",
        'T' => "InstanceType",
        'G' => "GpuDevice",
        'D' => "NeuronDevice",
        'N' => "NeuronCore",
        'U' => "UltraServer",
        'I' => "VolumeId",
        _ => panic!("{letter} is not a key"),
    };
    set.chars()
        .map(names)
        .flat_map(str::split_whitespace)
        .chain(["ClusterName"])
        .map(String::from)
        .collect()
}

fn point(record: &str, name: &str, unit: &str, value: f64, keys: &BTreeSet<String>) -> String {
    format!("[{record}] {name} {unit} {value:.5} {keys:?}")
}

fn expected(system: System, enhanced: bool) -> Vec<String> {
    let mut points = Vec::new();
    let mut record = None;
    let mut sets = Vec::new();
    for line in include_str!("contract.txt")
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
    {
        let applies = system != System::Windows || !line.starts_with("linux ");
        let line = line.trim_start_matches("linux ");
        if let Some(title) = line.strip_prefix('[') {
            record = if applies {
                Some(title.trim_end_matches(']'))
            } else {
                None
            };
        } else if let Some(columns) = line.strip_prefix("sets") {
            sets = columns.split('|').collect();
        } else if applies
            && let Some(record) = record
            && let [names @ .., unit, value] = &line.split(' ').collect::<Vec<_>>()[..]
        {
            for (index, (level, subject)) in LEVELS
                .into_iter()
                .enumerate()
                .take(if record.contains('*') { 3 } else { 1 })
            {
                let record = record.replace('*', level) + subject;
                for set in sets[if enhanced { index + 1 } else { 0 }].split_whitespace() {
                    let names = names
                        .iter()
                        .map(|name| name.replace('*', &level.to_lowercase()));
                    points.extend(names.map(|name| {
                        point(&record, &name, unit, value.parse().unwrap(), &keys(set))
                    }));
                }
            }
        }
    }
    points
}

fn records(system: System, enhanced: bool, filter: &MetricFilter) -> Vec<String> {
    let mut bench = InsightsRig::new(system, enhanced);
    let reasons = [
        "CrashLoopBackOff",
        "ImagePullBackOff",
        "StartError",
        "CreateContainerError",
        "CreateContainerConfigError",
    ];
    let at = |step| {
        machine::write_node(bench.root.path(), step);
        machine::write_web(bench.root.path(), system, UID, step);
        let pods = [
            machine::web(step),
            bare(
                "stuck",
                "Pending",
                &reasons.map(|reason| ("waiting", reason)),
            ),
            bare("done", "Succeeded", &[("terminated", "Completed")]),
            bare("killed", "Failed", &[("terminated", "OOMKilled")]),
        ];
        let devices = if enhanced && system != System::Windows {
            devices::read_all(&mut bench, step)
        } else {
            Vec::new()
        };
        let of_devices = |report: &joiner_agent_metrics::insights::InsightsReport| {
            devices
                .iter()
                .flat_map(|device| report.device_records(device))
                .collect()
        };
        bench.report(step, &pods, machine::summary(UID, step), of_devices)
    };
    let [_, second] = [5, 6].map(at);
    encoded(second, filter)
}

fn points(records: &[String]) -> Vec<String> {
    let mut points = Vec::new();
    for message in records {
        let record: Value = serde_json::from_str(message).unwrap();
        let title = Vec::from_iter(
            ["Type", "PodName", "ContainerName"]
                .iter()
                .filter_map(|key| record[key].as_str()),
        )
        .join(" ");
        for metric in validate(message).unwrap() {
            assert_eq!(metric.namespace, "ContainerInsights");
            let keys = metric.dimensions.into_keys().collect();
            points.push(point(
                &title,
                &metric.name,
                &metric.unit,
                metric.value.as_f64().unwrap(),
                &keys,
            ));
        }
    }
    points
}

#[test]
fn every_metric_has_its_name_unit_sets_and_value() {
    for system in [System::CgroupV2, System::CgroupV1, System::Windows] {
        for enhanced in [false, true] {
            let found = points(&records(system, enhanced, &MetricFilter::default()));
            let wanted = expected(system, enhanced);
            let missing: Vec<_> = wanted
                .iter()
                .filter(|point| !found.contains(point))
                .collect();
            let surplus: Vec<_> = found
                .iter()
                .filter(|point| !wanted.contains(point))
                .collect();
            assert!(
                missing.is_empty() && surplus.is_empty(),
                "{system:?} {enhanced}: missing {missing:#?}, surplus {surplus:#?}"
            );
            assert_eq!(found.len(), wanted.len(), "{system:?} {enhanced}");
        }
    }
}

#[test]
fn records_have_the_fields_that_queries_use() {
    let find = |system, kind: &str| {
        let records = records(system, true, &MetricFilter::default())
            .into_iter()
            .map(|text| serde_json::from_str::<Value>(&text).unwrap());
        records
            .into_iter()
            .find(|record| record["Type"] == kind)
            .unwrap()
    };
    let container = find(System::CgroupV2, "Container");
    let wanted = json!({
        "ClusterName": "c",
        "NodeName": "n",
        "InstanceId": "i-1",
        "InstanceType": "g9.test",
        "Version": "0",
        "Timestamp": "1800000000000",
        "Namespace": "default",
        "PodName": "web",
        "FullPodName": WEB,
        "Service": "front",
        "ContainerName": "app",
        "container_status": "Running",
        "container_memory_usage": 512 << 20,
        "OperatingSystem": null,
        "kubernetes": {
            "host": "n",
            "namespace_name": "default",
            "pod_name": WEB,
            "pod_id": UID,
            "service_name": "front",
            "container_name": "app",
            "containerd": {"container_id": "a11"},
            "labels": {"pod-template-hash": "5d9c"},
            "pod_owners": [{"owner_kind": "Deployment", "owner_name": "web"}],
        },
    });
    wanted
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(key, value)| assert_eq!(&container[key], value, "{key}"));
    assert_eq!(find(System::Windows, "Node")["OperatingSystem"], "windows");
    assert_eq!(find(System::CgroupV1, "NodeFS")["device"], "/dev/nvme0n1p1");
    assert_eq!(
        find(System::CgroupV2, "ContainerFS")["device"],
        "/dev/nvme0n1p1"
    );
    let core = find(System::CgroupV2, "PodAWSNeuronCore");
    assert_eq!(
        (&core["NeuronCore"], &core["NeuronDevice"]),
        (&json!("core0"), &json!("device0"))
    );
}

#[test]
fn filters_leave_out_namespaces_metrics_and_dimensions_and_nothing_else() {
    let filter = json!({"exclude_namespaces": ["job*"], "include_metrics": ["pod_*", "node_cpu_*"],
        "exclude_metrics": ["*_gpu_*"], "exclude_dimensions": ["FullPodName"]});
    let records = records(
        System::CgroupV2,
        true,
        &serde_json::from_value(filter).unwrap(),
    );
    let passes = |point: &String| {
        let left_out = ["stuck]", "done]", "killed]", "_gpu_", "FullPodName"]
            .iter()
            .any(|part| point.contains(part));
        !left_out && (point.contains("] pod_") || point.contains("] node_cpu_"))
    };
    let wanted: BTreeSet<_> = expected(System::CgroupV2, true)
        .into_iter()
        .filter(passes)
        .collect();
    assert_eq!(BTreeSet::from_iter(points(&records)), wanted);
    assert!(
        !records.concat().contains("jobs")
            && records
                .concat()
                .contains("\"node_memory_utilization\":37.5")
    );
}

#[test]
fn pod_names_follow_the_cloudwatch_agent() {
    for (kind, owner, name, short, full) in [
        (
            "DaemonSet",
            "aws-node",
            "aws-node-x",
            "aws-node",
            "aws-node",
        ),
        ("StatefulSet", "db", "db-0", "db-0", "db-0"),
        (
            "Job",
            "nightly-run-29000000",
            "p",
            "nightly-run",
            "nightly-run",
        ),
        ("Job", "migrate-db", "p", "migrate", "migrate-db"),
        ("Node", "n", "kube-proxy-n", "kube-proxy", "kube-proxy-n"),
        ("Workflow", "w", "w-step", "w-step", "w-step"),
    ] {
        let pod =
            json!({"metadata": {"name": name, "ownerReferences": [{"kind": kind, "name": owner}]}});
        let pod = joiner_agent_base::pod::LocalPod::read(&pod);
        assert_eq!(
            [pod.metric_name(false), pod.metric_name(true)],
            [short, full]
        );
    }
}

#[test]
fn a_kill_for_memory_is_reported_while_it_is_the_last_state_and_records_name_the_group() {
    let mut bench = InsightsRig::new(System::CgroupV2, true);
    let group = &bench.host.instance.details.auto_scaling_group;
    group.set("eks-workers".to_owned()).unwrap();
    machine::write_node(bench.root.path(), 1);
    // The pod is the same each time, so its restart count does not grow.
    for step in 1..4 {
        let records = bench.report(step, &[machine::web(1)], json!({}), |_| Vec::new());
        let records = machine::encoded(records, &MetricFilter::default());
        let records: Vec<Value> = (records.iter())
            .map(|record| serde_json::from_str(record).unwrap())
            .collect();
        let pod = records
            .iter()
            .find(|record| record["Type"] == "Pod")
            .unwrap();
        assert_eq!(pod["pod_container_status_terminated_reason_oom_killed"], 1);
        let has_group = |record: &Value| record["AutoScalingGroupName"] == "eks-workers";
        assert!(records.iter().all(has_group));
    }
}
