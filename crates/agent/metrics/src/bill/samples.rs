//! The records of a typical cluster, with names and numbers of typical length.

use std::sync::Arc;

use joiner_agent_base::config::InsightsConfig;
use joiner_agent_base::emf::{EmfFormat, EmfRecord};
use joiner_agent_base::host::Host;
use joiner_agent_base::pod::LocalPod;
use serde_json::{Value, json};

use crate::insights::usage::{Part, Space, Usage};
use crate::insights::{Report, Services};
use crate::rates::Rates;

const MILLIS: i64 = 1_800_000_000_000;
const NUMBER: f64 = 1000.0 / 3.0;
const UID: &str = "00000000-0000-0000-0000-000000000000";
const COMPUTE: &str = "cpu_usage_total cpu_usage_user cpu_usage_system memory_usage memory_working_set memory_rss \
    memory_cache memory_mapped_file memory_swap memory_max_usage memory_pgfault memory_pgmajfault memory_failures_total";
const NETWORK: &str = "network_rx_bytes network_rx_packets network_rx_errors network_rx_dropped network_tx_bytes \
    network_tx_packets network_tx_errors network_tx_dropped network_total_bytes";
const DISK: &str = "diskio_io_serviced_read diskio_io_serviced_write diskio_io_serviced_total \
    diskio_io_service_bytes_read diskio_io_service_bytes_write diskio_io_service_bytes_total";

fn part(names: &'static str) -> Part {
    Part { name: "device".to_owned(), values: names.split(' ').map(|name| (name, NUMBER)).collect() }
}

/// It has requests, and a limit for memory alone.
fn pod(names: &[String]) -> Value {
    let resources = json!({"requests": {"cpu": "250m", "memory": "512Mi"}, "limits": {"memory": "512Mi"}});
    let status =
        |name| json!({"name": name, "containerID": format!("containerd://{:064}", 0), "state": {"running": {}}});
    let labels = json!({"app.kubernetes.io/name": "checkout", "app.kubernetes.io/instance": "shop", "pod-template-hash": "5d9c7b6f4d"});
    let owners = json!([{"kind": "ReplicaSet", "name": "checkout-5d9c7b6f4d"}]);
    json!({
        "metadata": {"namespace": "shop", "name": "checkout-5d9c7b6f4d-x7k2p", "uid": UID, "labels": labels, "ownerReferences": owners},
        "spec": {"containers": Value::from_iter(names.iter().map(|name| json!({"name": name, "resources": resources})))},
        "status": {"phase": "Running", "containerStatuses": Value::from_iter(names.iter().map(status))},
    })
}

fn usage(containers: Vec<String>, enhanced: bool) -> Usage {
    let space =
        Space { capacity: 8e10, used: 1e10, available: 7e10, inodes: Some((4e7, 3e7)) }.into_part("/dev/nvme0n1p1");
    let plain = Usage { values: part(COMPUTE).values, ..Default::default() };
    let container = Usage { filesystems: Vec::from_iter(enhanced.then(|| space.clone())), ..plain.clone() };
    let children = containers.into_iter().map(|name| (name, container.clone())).collect();
    let pod = Usage { interfaces: vec![part(NETWORK)], children, ..plain.clone() };
    let interfaces = vec![part(NETWORK); 2];
    let disks = vec![part(DISK)];
    let filesystems = vec![space];
    Usage { interfaces, disks, filesystems, children: [(UID.to_owned(), pod)].into(), ..plain }
}

pub fn node_and_pod(settings: &InsightsConfig, containers: u8) -> (Vec<EmfRecord>, Vec<EmfRecord>) {
    let names: Vec<_> = (0..containers).map(|index| format!("container-{index}")).collect();
    let pod = Arc::new(LocalPod::from(pod(&names)));
    let conditions =
        ["Ready", "DiskPressure", "MemoryPressure", "PIDPressure"].map(|kind| json!({"type": kind, "status": "True"}));
    let size = json!({"cpu": "8", "memory": "32Gi", "pods": "110"});
    let report = Report {
        host: &Host { cluster: "production".into(), node: "ip-10-0-100-100.ec2.internal".into(), ..Default::default() },
        settings,
        node: &json!({"status": {"capacity": size, "allocatable": size, "conditions": conditions}}),
        pods: std::slice::from_ref(&pod),
        services: &Services([(format!("shop/{}", pod.name), vec!["checkout".to_owned()])].into()),
        usage: &usage(names, settings.enhanced_container_insights),
        millis: MILLIS,
    };
    // Restarts are counted from the second report on.
    let mut counts = Rates::default();
    report.pod_records(&pod, &mut counts);
    (report.node_records(true), report.pod_records(&pod, &mut counts))
}

/// The cluster agent's: for the cluster, for each namespace, and for each workload with its Service.
pub fn of_cluster(settings: &InsightsConfig) -> [Vec<EmfRecord>; 3] {
    let record = |keys: &[&str], basic: &str, enhanced: &str| {
        let mut record = EmfRecord::new(EmfFormat::Insights, "ContainerInsights", MILLIS);
        let keys = [&["ClusterName"], keys].concat();
        for key in &keys {
            record.text(key, "production");
        }
        let enhanced = enhanced.split_whitespace().filter(|_| settings.enhanced_container_insights);
        let names: Vec<_> = basic.split_whitespace().chain(enhanced).collect();
        for name in &names {
            record.metric(name, "Count", 10.0, &[&keys[..1], &keys]);
        }
        if settings.disable_metric_extraction {
            record.undeclare();
        }
        (!names.is_empty()).then_some(record)
    };
    let replicas = "replicas_desired replicas_ready status_replicas_available status_replicas_unavailable";
    let service = record(&["Namespace", "Service"], "service_number_of_running_pods", "");
    [
        Vec::from_iter(record(&[], "cluster_node_count cluster_failed_node_count", "cluster_number_of_running_pods")),
        Vec::from_iter(record(&["Namespace"], "namespace_number_of_running_pods", "namespace_ingress_count")),
        service.into_iter().chain(record(&["Namespace", "PodName"], "", replicas)).collect(),
    ]
}
