//! Builds the Container Insights records of a typical cluster, with names and numbers of typical
//! length.

use std::sync::Arc;

use joiner_agent_base::config::InsightsConfig;
use joiner_agent_base::emf::{EmfFormat, EmfRecord};
use joiner_agent_base::host::Host;
use joiner_agent_base::pod::LocalPod;
use serde_json::{Value, json};

use crate::insights::usage::{DeviceUsage, FilesystemSize, ResourceUsage};
use crate::insights::{InsightsReport, PodServices};
use crate::rates::CounterHistory;

const MILLIS: i64 = 1_800_000_000_000;
const NUMBER: f64 = 1000.0 / 3.0;
const UID: &str = "00000000-0000-0000-0000-000000000000";
const COMPUTE: &str = "cpu_usage_total cpu_usage_user cpu_usage_system memory_usage \
                       memory_working_set memory_rss memory_cache memory_mapped_file memory_swap \
                       memory_max_usage memory_pgfault memory_pgmajfault memory_failures_total";
const NETWORK: &str = "network_rx_bytes network_rx_packets network_rx_errors network_rx_dropped \
                       network_tx_bytes network_tx_packets network_tx_errors network_tx_dropped \
                       network_total_bytes";
const DISK: &str = "diskio_io_serviced_read diskio_io_serviced_write diskio_io_serviced_total \
                    diskio_io_service_bytes_read diskio_io_service_bytes_write \
                    diskio_io_service_bytes_total";

fn part(names: &'static str) -> DeviceUsage {
    DeviceUsage {
        name: "device".to_owned(),
        values: names.split(' ').map(|name| (name, NUMBER)).collect(),
    }
}

/// Builds a Pod whose containers have requests, and a limit only for memory.
fn pod(names: &[String]) -> Value {
    let resources =
        json!({"requests": {"cpu": "250m", "memory": "512Mi"}, "limits": {"memory": "512Mi"}});
    let status = |name| {
        json!({
            "name": name,
            "containerID": format!("containerd://{:064}", 0),
            "state": {"running": {}},
        })
    };
    let labels = json!({
        "app.kubernetes.io/name": "checkout",
        "app.kubernetes.io/instance": "shop",
        "pod-template-hash": "5d9c7b6f4d",
    });
    let owners = json!([{"kind": "ReplicaSet", "name": "checkout-5d9c7b6f4d"}]);
    let containers = names
        .iter()
        .map(|name| json!({"name": name, "resources": resources}));
    let statuses = Value::from_iter(names.iter().map(status));
    json!({
        "metadata": {
            "namespace": "shop",
            "name": "checkout-5d9c7b6f4d-x7k2p",
            "uid": UID,
            "labels": labels,
            "ownerReferences": owners,
        },
        "spec": {"containers": Value::from_iter(containers)},
        "status": {"phase": "Running", "containerStatuses": statuses},
    })
}

fn usage(containers: Vec<String>, enhanced: bool) -> ResourceUsage {
    let space = FilesystemSize {
        capacity: 8e10,
        used: 1e10,
        available: 7e10,
        inodes: Some((4e7, 3e7)),
    }
    .into_device("/dev/nvme0n1p1");
    let plain = ResourceUsage {
        values: part(COMPUTE).values,
        ..Default::default()
    };
    let mut container = plain.clone();
    if enhanced {
        container.filesystems.push(space.clone());
    }
    let children = containers
        .into_iter()
        .map(|name| (name, container.clone()))
        .collect();
    let pod = ResourceUsage {
        interfaces: vec![part(NETWORK)],
        children,
        ..plain.clone()
    };
    let interfaces = vec![part(NETWORK); 2];
    let disks = vec![part(DISK)];
    let filesystems = vec![space];
    ResourceUsage {
        interfaces,
        disks,
        filesystems,
        children: [(UID.to_owned(), pod)].into(),
        ..plain
    }
}

/// Returns the records of one node, and those of one pod with this many containers.
pub fn node_and_pod(settings: &InsightsConfig, containers: u8) -> (Vec<EmfRecord>, Vec<EmfRecord>) {
    let names: Vec<_> = (0..containers)
        .map(|index| format!("container-{index}"))
        .collect();
    let pod = Arc::new(LocalPod::from(pod(&names)));
    let conditions = ["Ready", "DiskPressure", "MemoryPressure", "PIDPressure"]
        .map(|kind| json!({"type": kind, "status": "True"}));
    let size = json!({"cpu": "8", "memory": "32Gi", "pods": "110"});
    let report = InsightsReport {
        host: &Host {
            cluster: "production".into(),
            node: "ip-10-0-100-100.ec2.internal".into(),
            ..Default::default()
        },
        settings,
        node: &json!({"status": {"capacity": size, "allocatable": size, "conditions": conditions}}),
        pods: std::slice::from_ref(&pod),
        services: &PodServices(
            [(format!("shop/{}", pod.name), vec!["checkout".to_owned()])].into(),
        ),
        usage: &usage(names, settings.enhanced_container_insights),
        millis: MILLIS,
    };
    // Restarts are counted from the second report on.
    let mut counts = CounterHistory::default();
    report.pod_records(&pod, &mut counts);
    (
        report.node_records(true),
        report.pod_records(&pod, &mut counts),
    )
}

/// Returns the cluster agent's records: those of the cluster, of one namespace, and of one workload
/// with its Service.
pub fn of_cluster(settings: &InsightsConfig) -> [Vec<EmfRecord>; 3] {
    let record = |keys: &[&str], basic: &str, enhanced: &str| {
        let mut record = EmfRecord::new(EmfFormat::Insights, "ContainerInsights", MILLIS);
        let keys = [&["ClusterName"], keys].concat();
        for key in &keys {
            record.text(key, "production");
        }
        let mut names: Vec<_> = basic.split_whitespace().collect();
        if settings.enhanced_container_insights {
            names.extend(enhanced.split_whitespace());
        }
        for name in &names {
            record.metric(name, "Count", 10.0, &[&keys[..1], &keys]);
        }
        if settings.disable_metric_extraction {
            record.undeclare();
        }
        (!names.is_empty()).then_some(record)
    };
    let replicas =
        "replicas_desired replicas_ready status_replicas_available status_replicas_unavailable";
    let service = record(
        &["Namespace", "Service"],
        "service_number_of_running_pods",
        "",
    );
    [
        Vec::from_iter(record(
            &[],
            "cluster_node_count cluster_failed_node_count",
            "cluster_number_of_running_pods",
        )),
        Vec::from_iter(record(
            &["Namespace"],
            "namespace_number_of_running_pods",
            "namespace_ingress_count",
        )),
        service
            .into_iter()
            .chain(record(&["Namespace", "PodName"], "", replicas))
            .collect(),
    ]
}
