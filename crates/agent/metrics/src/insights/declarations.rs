//! Declares which numbers of a record become CloudWatch metrics, with the names, units and
//! dimension sets that AWS's Container Insights console looks for.

use joiner_agent_base::emf::EmfRecord;

type DimensionSets = &'static [&'static [&'static str]];

const C: &str = "ClusterName";
const CLUSTER: &[&str] = &[C];
const NODE: &[&str] = &[C, "NodeName", "InstanceId"];
const NAMESPACE: &[&str] = &[C, "Namespace"];
const SERVICE: &[&str] = &[C, "Namespace", "Service"];
const WORKLOAD: &[&str] = &[C, "Namespace", "PodName"];
const POD: &[&str] = &[C, "Namespace", "PodName", "FullPodName"];
const WORKLOAD_CONTAINER: &[&str] = &[C, "Namespace", "PodName", "ContainerName"];
const CONTAINER: &[&str] = &[C, "Namespace", "PodName", "FullPodName", "ContainerName"];
const ULTRASERVER: &[&str] = &[C, "UltraServer"];

const OF_NODE: DimensionSets = &[CLUSTER, NODE];
const OF_POD_USAGE: DimensionSets = &[CLUSTER, NAMESPACE, SERVICE, WORKLOAD, POD];
const OF_POD_STATE: DimensionSets = &[CLUSTER, SERVICE, WORKLOAD, POD];
const OF_CONTAINER: DimensionSets = &[CLUSTER, WORKLOAD_CONTAINER, CONTAINER];

/// CloudWatch has no unit for millicores, degrees or watts.
const NO_UNIT: &str = "";
const PERCENT: &str = "Percent";
const BYTES: &str = "Bytes";
const COUNT: &str = "Count";
const SECONDS: &str = "Seconds";
const BYTE_RATE: &str = "Bytes/Second";
const RATE: &str = "Count/Second";

/// Metrics that share their dimension sets.
struct MetricDeclaration {
    /// Each entry has a unit and the names of its metrics, separated by spaces and without the
    /// level's prefix.
    metrics: &'static [(&'static str, &'static str)],
    /// The dimension sets without enhanced observability. With none, the numbers are only logged.
    basic: DimensionSets,
    /// The dimension sets with enhanced observability.
    enhanced: DimensionSets,
}

const NODE_GROUPS: &[MetricDeclaration] = &[
    MetricDeclaration {
        metrics: &[
            (
                PERCENT,
                "cpu_utilization memory_utilization cpu_reserved_capacity memory_reserved_capacity",
            ),
            (PERCENT, "filesystem_utilization"),
            (BYTE_RATE, "network_total_bytes"),
            (COUNT, "number_of_running_pods number_of_running_containers"),
        ],
        basic: OF_NODE,
        enhanced: OF_NODE,
    },
    MetricDeclaration {
        metrics: &[
            (NO_UNIT, "cpu_limit cpu_usage_total"),
            (BYTES, "memory_limit memory_working_set"),
        ],
        basic: &[CLUSTER],
        enhanced: OF_NODE,
    },
    MetricDeclaration {
        metrics: &[
            (
                COUNT,
                "status_condition_ready status_condition_disk_pressure \
                 status_condition_memory_pressure",
            ),
            (
                COUNT,
                "status_condition_pid_pressure status_condition_network_unavailable \
                 status_condition_unknown",
            ),
            (
                COUNT,
                "status_capacity_pods status_allocatable_pods filesystem_inodes \
                 filesystem_inodes_free",
            ),
            (
                RATE,
                "interface_network_rx_dropped interface_network_tx_dropped \
                 diskio_io_serviced_total",
            ),
            (BYTE_RATE, "diskio_io_service_bytes_total"),
            (COUNT, "gpu_limit gpu_usage_total gpu_available_capacity"),
            (
                COUNT,
                "neuroncore_limit neuroncore_usage_total neuroncore_available_capacity",
            ),
            (COUNT, "efa_limit efa_usage_total efa_available_capacity"),
            (
                PERCENT,
                "gpu_reserved_capacity neuroncore_reserved_capacity efa_reserved_capacity",
            ),
            (
                PERCENT,
                "gpu_unreserved_capacity neuroncore_unreserved_capacity efa_unreserved_capacity",
            ),
        ],
        basic: &[],
        enhanced: OF_NODE,
    },
];

const POD_GROUPS: &[MetricDeclaration] = &[
    MetricDeclaration {
        metrics: &[
            (PERCENT, "cpu_utilization cpu_utilization_over_pod_limit"),
            (
                PERCENT,
                "memory_utilization memory_utilization_over_pod_limit",
            ),
            (BYTE_RATE, "network_rx_bytes network_tx_bytes"),
        ],
        basic: &[CLUSTER, NAMESPACE, SERVICE, WORKLOAD],
        enhanced: OF_POD_USAGE,
    },
    MetricDeclaration {
        metrics: &[(PERCENT, "cpu_reserved_capacity memory_reserved_capacity")],
        basic: &[CLUSTER, WORKLOAD],
        enhanced: OF_POD_STATE,
    },
    MetricDeclaration {
        metrics: &[(COUNT, "number_of_container_restarts")],
        basic: &[WORKLOAD],
        enhanced: OF_POD_STATE,
    },
    MetricDeclaration {
        metrics: &[
            (NO_UNIT, "cpu_request cpu_limit cpu_usage_total"),
            (BYTES, "memory_request memory_limit memory_working_set"),
            (
                COUNT,
                "number_of_containers number_of_running_containers status_ready status_scheduled",
            ),
            (
                COUNT,
                "status_running status_pending status_failed status_unknown status_succeeded",
            ),
            (
                COUNT,
                "container_status_running container_status_terminated container_status_waiting",
            ),
            (
                COUNT,
                "container_status_terminated_reason_oom_killed \
                 container_status_waiting_reason_start_error",
            ),
            (COUNT, "container_status_waiting_reason_crash_loop_back_off"),
            (COUNT, "container_status_waiting_reason_image_pull_error"),
            (
                COUNT,
                "container_status_waiting_reason_create_container_error",
            ),
            (
                COUNT,
                "container_status_waiting_reason_create_container_config_error",
            ),
            (
                COUNT,
                "gpu_request gpu_limit gpu_usage_total efa_request efa_limit efa_usage_total",
            ),
            (
                COUNT,
                "neuroncore_request neuroncore_limit neuroncore_usage_total",
            ),
            (
                PERCENT,
                "gpu_reserved_capacity neuroncore_reserved_capacity efa_reserved_capacity",
            ),
        ],
        basic: &[],
        enhanced: OF_POD_STATE,
    },
    MetricDeclaration {
        metrics: &[(
            RATE,
            "interface_network_rx_dropped interface_network_tx_dropped",
        )],
        basic: &[],
        enhanced: &[CLUSTER, NAMESPACE, WORKLOAD, POD],
    },
];

const CONTAINER_GROUPS: &[MetricDeclaration] = &[MetricDeclaration {
    metrics: &[
        (
            PERCENT,
            "cpu_utilization cpu_utilization_over_container_limit filesystem_utilization",
        ),
        (
            PERCENT,
            "memory_utilization memory_utilization_over_container_limit",
        ),
        (NO_UNIT, "cpu_limit cpu_request"),
        (
            BYTES,
            "memory_limit memory_request filesystem_usage filesystem_available",
        ),
        (RATE, "memory_failures_total"),
    ],
    basic: &[],
    enhanced: OF_CONTAINER,
}];

/// What a record describes. The level is the prefix of the record's type and of its metrics' names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MetricLevel {
    Node,
    Pod,
    Container,
}

impl MetricLevel {
    /// Returns the start of a record's `Type`.
    pub fn name(self) -> &'static str {
        ["Node", "Pod", "Container"][self as usize]
    }

    /// Returns a metric's full name, such as `pod_cpu_limit` for `cpu_limit`.
    pub fn metric(self, name: &str) -> String {
        format!("{}_{name}", ["node", "pod", "container"][self as usize])
    }

    /// Declares as metrics those numbers of the record that this level's table lists.
    pub fn declare(self, record: &mut EmfRecord, enhanced: bool) {
        for group in [NODE_GROUPS, POD_GROUPS, CONTAINER_GROUPS][self as usize] {
            self.declare_all(
                record,
                group.metrics,
                if enhanced {
                    group.enhanced
                } else {
                    group.basic
                },
            );
        }
    }

    fn declare_all(
        self,
        record: &mut EmfRecord,
        metrics: &[(&'static str, &str)],
        sets: &[impl AsRef<[&'static str]>],
    ) {
        if sets.is_empty() {
            return;
        }
        for (unit, names) in metrics {
            for name in names.split(' ').map(|name| self.metric(name)) {
                if record.has(&name) {
                    record.declare(&name, unit, sets);
                }
            }
        }
    }
}

/// A kind of device. Its metrics exist only with enhanced observability. They have the dimension
/// sets of their level, and one more that names the device.
#[derive(Debug)]
pub struct DeviceKind {
    /// The end of a record's `Type`.
    pub name: &'static str,
    metrics: &'static [(&'static str, &'static str)],
    /// The dimensions that tell one device from another.
    keys: &'static [&'static str],
    /// At the node's level, the set that names the device also has these dimensions.
    node_keys: &'static [&'static str],
}

impl DeviceKind {
    pub fn declare(&self, record: &mut EmfRecord, level: MetricLevel) {
        let (sets, finest) = [
            (OF_NODE, NODE),
            (OF_POD_USAGE, POD),
            (OF_CONTAINER, CONTAINER),
        ][level as usize];
        let mut sets: Vec<_> = sets.iter().map(|set| set.to_vec()).collect();
        if level == MetricLevel::Node {
            sets.extend([
                ULTRASERVER.to_vec(),
                [finest, self.keys, self.node_keys].concat(),
            ]);
        } else {
            sets.push([finest, self.keys].concat());
        }
        level.declare_all(record, self.metrics, &sets);
    }
}

pub const GPU: DeviceKind = DeviceKind {
    name: "GPU",
    metrics: &[
        (
            PERCENT,
            "gpu_utilization gpu_memory_utilization gpu_tensor_core_utilization",
        ),
        (BYTES, "gpu_memory_used gpu_memory_total"),
        (NO_UNIT, "gpu_temperature gpu_power_draw"),
    ],
    keys: &["GpuDevice"],
    node_keys: &["InstanceType"],
};

pub const NEURON_CORE: DeviceKind = DeviceKind {
    name: "AWSNeuronCore",
    metrics: &[
        (PERCENT, "neuroncore_utilization"),
        (
            BYTES,
            "neuroncore_memory_usage_total neuroncore_memory_usage_constants \
             neuroncore_memory_usage_model_code",
        ),
        (
            BYTES,
            "neuroncore_memory_usage_model_shared_scratchpad \
             neuroncore_memory_usage_runtime_memory",
        ),
        (BYTES, "neuroncore_memory_usage_tensors"),
    ],
    keys: &["NeuronDevice", "NeuronCore"],
    node_keys: &["InstanceType"],
};

pub const NEURON_DEVICE: DeviceKind = DeviceKind {
    name: "AWSNeuronDevice",
    metrics: &[(COUNT, "neurondevice_hw_ecc_events_total")],
    keys: &["NeuronDevice"],
    node_keys: &[],
};

pub const NEURON_RUNTIME: DeviceKind = DeviceKind {
    name: "AWSNeuron",
    metrics: &[
        (COUNT, "neuron_execution_errors_total"),
        (SECONDS, "neuron_execution_latency"),
        (BYTES, "neurondevice_runtime_memory_used_bytes"),
    ],
    keys: &[],
    node_keys: &[],
};

pub const EFA: DeviceKind = DeviceKind {
    name: "EFA",
    metrics: &[
        (
            BYTE_RATE,
            "efa_rx_bytes efa_tx_bytes efa_rdma_read_bytes efa_rdma_write_bytes \
             efa_rdma_write_recv_bytes",
        ),
        (BYTE_RATE, "efa_retrans_bytes"),
        (
            RATE,
            "efa_rx_dropped efa_retrans_pkts efa_retrans_timeout_events",
        ),
        (
            RATE,
            "efa_impaired_remote_conn_events efa_unresponsive_remote_events",
        ),
    ],
    keys: &["NetworkInterfaceId"],
    node_keys: &["InstanceType"],
};

pub const EBS: DeviceKind = DeviceKind {
    name: "EBS",
    metrics: &[
        (
            COUNT,
            "diskio_ebs_total_read_ops diskio_ebs_total_write_ops diskio_ebs_volume_queue_length",
        ),
        (
            BYTES,
            "diskio_ebs_total_read_bytes diskio_ebs_total_write_bytes",
        ),
        (
            SECONDS,
            "diskio_ebs_total_read_time diskio_ebs_total_write_time",
        ),
        (
            SECONDS,
            "diskio_ebs_volume_performance_exceeded_iops diskio_ebs_volume_performance_exceeded_tp",
        ),
        (
            SECONDS,
            "diskio_ebs_ec2_instance_performance_exceeded_iops \
             diskio_ebs_ec2_instance_performance_exceeded_tp",
        ),
    ],
    keys: &["VolumeId"],
    node_keys: &[],
};

pub const INSTANCE_STORE: DeviceKind = DeviceKind {
    name: "InstanceStore",
    metrics: &[
        (
            COUNT,
            "diskio_instance_store_total_read_ops diskio_instance_store_total_write_ops",
        ),
        (COUNT, "diskio_instance_store_volume_queue_length"),
        (
            BYTES,
            "diskio_instance_store_total_read_bytes diskio_instance_store_total_write_bytes",
        ),
        (
            SECONDS,
            "diskio_instance_store_total_read_time diskio_instance_store_total_write_time",
        ),
        (
            SECONDS,
            "diskio_instance_store_ec2_instance_performance_exceeded_iops",
        ),
        (
            SECONDS,
            "diskio_instance_store_ec2_instance_performance_exceeded_tp",
        ),
    ],
    keys: &["VolumeId"],
    node_keys: &[],
};
