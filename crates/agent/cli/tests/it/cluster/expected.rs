//! The metrics and series that the objects of `objects.yaml` should give, worked out from that
//! file.

/// The record's type, its dimension sets besides `ClusterName` alone, and its metrics. Every unit
/// is `Count`.
pub type Row = (
    &'static str,
    &'static [&'static str],
    &'static [(&'static str, u32)],
);

pub const NODES: &[Row] = &[(
    "Cluster",
    &[],
    &[("cluster_node_count", 3), ("cluster_failed_node_count", 2)],
)];

pub const BASIC: &[Row] = &[
    (
        "ClusterNamespace",
        &["Namespace=default"],
        &[("namespace_number_of_running_pods", 3)],
    ),
    (
        "ClusterService",
        &["Namespace=default Service=shop"],
        &[("service_number_of_running_pods", 1)],
    ),
];

pub const ENHANCED: &[Row] = &[
    ("Cluster", &[], &[("cluster_number_of_running_pods", 3)]),
    (
        "ClusterNamespace",
        &["Namespace=default"],
        &[("namespace_ingress_count", 1)],
    ),
    (
        "ClusterDeployment",
        &["Namespace=default PodName=web"],
        &[
            ("replicas_desired", 5),
            ("replicas_ready", 4),
            ("status_replicas_available", 3),
            ("status_replicas_unavailable", 2),
        ],
    ),
    (
        "ClusterReplicaSet",
        &["Namespace=default PodName=web-5d9c"],
        &[
            ("replicas_desired", 6),
            ("replicas_ready", 2),
            ("status_replicas_available", 1),
        ],
    ),
    (
        "ClusterStatefulSet",
        &["Namespace=default PodName=db"],
        &[
            ("replicas_desired", 3),
            ("replicas_ready", 2),
            ("status_replicas_available", 1),
        ],
    ),
    (
        "ClusterDaemonSet",
        &["Namespace=default PodName=proxy"],
        &[
            ("replicas_desired", 9),
            ("replicas_ready", 7),
            ("status_replicas_available", 6),
            ("status_replicas_unavailable", 3),
            ("daemonset_status_number_available", 6),
            ("daemonset_status_number_unavailable", 3),
        ],
    ),
    ("PersistentVolume", &[], &[("persistent_volume_count", 1)]),
    (
        "PersistentVolumeClaim",
        &[
            "Namespace=default",
            "Namespace=default PersistentVolumeClaimName=data",
        ],
        &[
            ("persistent_volume_claim_count", 1),
            ("persistent_volume_claim_status_bound", 1),
            ("persistent_volume_claim_status_lost", 0),
            ("persistent_volume_claim_status_pending", 0),
        ],
    ),
    (
        "Pod",
        &[
            "Namespace=default PodName=web",
            "FullPodName=web-5d9c-c Namespace=default PodName=web",
        ],
        &[
            ("pod_status_pending", 1),
            ("pod_status_running", 0),
            ("pod_status_succeeded", 0),
            ("pod_status_failed", 0),
            ("pod_status_unknown", 0),
            ("pod_status_ready", 0),
            ("pod_status_scheduled", 0),
        ],
    ),
];

/// These are the metrics that a quiet API server has. Unit tests cover the others.
pub const CONTROL_PLANE: &[&str] = &[
    "apiserver_current_inflight_requests",
    "apiserver_flowcontrol_request_concurrency_limit",
    "apiserver_longrunning_requests",
    "apiserver_storage_objects",
    "apiserver_storage_size_bytes",
    "etcd_request_duration_seconds",
    "rest_client_requests_total",
];

const WEB: Option<(&str, &str)> = Some(("Deployment", "web"));

pub const ADDRESSES: [(&str, Option<(&str, &str)>); 11] = [
    ("10.0.1.5", WEB),
    ("10.0.1.6:8080", WEB),
    ("[fd00::5]:80", WEB),
    ("::ffff:10.0.1.5", WEB),
    ("10.96.0.50:80", WEB),
    ("10.96.0.51", Some(("Service", "empty"))),
    ("10.0.0.1:9000", Some(("DaemonSet", "proxy"))),
    ("10.0.0.1", None),
    ("10.0.1.7", None),
    ("shop.default:80", None),
    ("", None),
];

pub const SERIES: &str = r#"# TYPE kube_pod_container_status_restarts_total counter
# TYPE kube_pod_info gauge
kube_pod_info{namespace="default",pod="web-5d9c-a",host_ip="10.0.0.1",pod_ip="10.0.1.5",node="good",created_by_kind="ReplicaSet",created_by_name="web-5d9c",priority_class="",host_network="false"} 1
kube_pod_owner{namespace="default",pod="proxy-x",owner_kind="DaemonSet",owner_name="proxy",owner_is_controller="true"} 1
kube_pod_start_time{namespace="default",pod="web-5d9c-a"} 1704067200
kube_pod_status_phase{namespace="default",pod="done",phase="Succeeded"} 1
kube_pod_status_phase{namespace="default",pod="done",phase="Running"} 0
kube_pod_status_ready{namespace="default",pod="web-5d9c-a",condition="true"} 1
kube_pod_status_unschedulable{namespace="default",pod="web-5d9c-c"} 1
kube_pod_container_info{namespace="default",pod="web-5d9c-a",container="app",image_spec="web:1",image="web:1",image_id="web@sha256:ab",container_id="containerd://c1"} 1
kube_pod_container_resource_requests{namespace="default",pod="web-5d9c-a",container="app",node="good",resource="cpu",unit="core"} 0.25
kube_pod_container_resource_requests{namespace="default",pod="web-5d9c-a",container="app",node="good",resource="memory",unit="byte"} 67108864
kube_pod_container_resource_limits{namespace="default",pod="web-5d9c-b",container="app",node="full",resource="memory",unit="byte"} 1000000000
kube_pod_container_status_restarts_total{namespace="default",pod="web-5d9c-b",container="app"} 7
kube_pod_container_status_running{namespace="default",pod="web-5d9c-b",container="app"} 0
kube_pod_container_status_waiting_reason{namespace="default",pod="web-5d9c-b",container="app",reason="Crash\"Loop"} 1
kube_pod_container_status_last_terminated_reason{namespace="default",pod="web-5d9c-a",container="app",reason="OOMKilled"} 1
kube_pod_container_status_last_terminated_exitcode{namespace="default",pod="web-5d9c-a",container="app"} 137
kube_node_spec_unschedulable{node="good"} 1
kube_node_spec_unschedulable{node="full"} 0
kube_node_spec_taint{node="good",key="node.kubernetes.io/not-ready",value="",effect="NoSchedule"} 1
kube_node_status_allocatable{node="good",resource="cpu",unit="core"} 3.92
kube_node_status_capacity{node="good",resource="memory",unit="byte"} 17179869184
kube_node_status_capacity{node="good",resource="nvidia_com_gpu",unit="integer"} 1
kube_node_status_condition{node="silent",condition="Ready",status="unknown"} 1
kube_node_status_condition{node="silent",condition="Ready",status="true"} 0
kube_namespace_status_phase{namespace="default",phase="Active"} 1
kube_service_info{namespace="default",service="shop",cluster_ip="10.96.0.50",external_name=""} 1
kube_deployment_spec_replicas{namespace="default",deployment="web"} 5
kube_deployment_status_replicas_available{namespace="default",deployment="web"} 3
kube_deployment_status_replicas_updated{namespace="default",deployment="web"} 0
kube_replicaset_owner{namespace="default",replicaset="web-5d9c",owner_kind="Deployment",owner_name="web",owner_is_controller="true"} 1
kube_replicaset_owner{namespace="default",replicaset="web-old",owner_kind="",owner_name="",owner_is_controller=""} 1
kube_statefulset_status_replicas_ready{namespace="default",statefulset="db"} 2
kube_daemonset_status_current_number_scheduled{namespace="default",daemonset="proxy"} 8
kube_job_info{namespace="default",job_name="migrate"} 1
kube_job_status_failed{namespace="default",job_name="migrate"} 2
kube_job_status_start_time{namespace="default",job_name="migrate"} 1704067260
kube_cronjob_spec_suspend{namespace="default",cronjob="nightly"} 1
kube_cronjob_status_last_schedule_time{namespace="default",cronjob="nightly"} 1704078000
kube_persistentvolume_capacity_bytes{persistentvolume="disk"} 2147483648
kube_persistentvolumeclaim_info{namespace="default",persistentvolumeclaim="data",storageclass="gp3",volumename="disk"} 1
kube_persistentvolumeclaim_resource_requests_storage_bytes{namespace="default",persistentvolumeclaim="data"} 1073741824
kube_persistentvolumeclaim_status_phase{namespace="default",persistentvolumeclaim="data",phase="Bound"} 1"#;
