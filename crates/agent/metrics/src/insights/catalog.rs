//! Which numbers of a record become metrics: the names, units and dimension sets that AWS's console looks for.

use joiner_agent_base::emf::EmfRecord;

type Sets = &'static [&'static [&'static str]];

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

const OF_NODE: Sets = &[CLUSTER, NODE];
const OF_POD_USAGE: Sets = &[CLUSTER, NAMESPACE, SERVICE, WORKLOAD, POD];
const OF_POD_STATE: Sets = &[CLUSTER, SERVICE, WORKLOAD, POD];
const OF_CONTAINER: Sets = &[CLUSTER, WORKLOAD_CONTAINER, CONTAINER];

/// Millicores, degrees and watts, for which CloudWatch has no unit.
const BARE: &str = "";
const PERCENT: &str = "Percent";
const BYTES: &str = "Bytes";
const COUNT: &str = "Count";
const SECONDS: &str = "Seconds";
const BYTE_RATE: &str = "Bytes/Second";
const RATE: &str = "Count/Second";

/// Metrics that share their dimension sets. Names lack the level, and those of one unit are parted by spaces.
struct Group {
    metrics: &'static [(&'static str, &'static str)],
    basic: Sets,
    enhanced: Sets,
}

const NODE_GROUPS: &[Group] = &[
    Group {
        metrics: &[
            (PERCENT, "cpu_utilization memory_utilization cpu_reserved_capacity memory_reserved_capacity"),
            (PERCENT, "filesystem_utilization"),
            (BYTE_RATE, "network_total_bytes"),
            (COUNT, "number_of_running_pods number_of_running_containers"),
        ],
        basic: OF_NODE,
        enhanced: OF_NODE,
    },
    Group {
        metrics: &[(BARE, "cpu_limit cpu_usage_total"), (BYTES, "memory_limit memory_working_set")],
        basic: &[CLUSTER],
        enhanced: OF_NODE,
    },
    Group {
        metrics: &[
            (COUNT, "status_condition_ready status_condition_disk_pressure status_condition_memory_pressure"),
            (COUNT, "status_condition_pid_pressure status_condition_network_unavailable status_condition_unknown"),
            (COUNT, "status_capacity_pods status_allocatable_pods filesystem_inodes filesystem_inodes_free"),
            (RATE, "interface_network_rx_dropped interface_network_tx_dropped diskio_io_serviced_total"),
            (BYTE_RATE, "diskio_io_service_bytes_total"),
            (COUNT, "gpu_limit gpu_usage_total gpu_available_capacity"),
            (COUNT, "neuroncore_limit neuroncore_usage_total neuroncore_available_capacity"),
            (COUNT, "efa_limit efa_usage_total efa_available_capacity"),
            (PERCENT, "gpu_reserved_capacity neuroncore_reserved_capacity efa_reserved_capacity"),
            (PERCENT, "gpu_unreserved_capacity neuroncore_unreserved_capacity efa_unreserved_capacity"),
        ],
        basic: &[],
        enhanced: OF_NODE,
    },
];

const POD_GROUPS: &[Group] = &[
    Group {
        metrics: &[
            (PERCENT, "cpu_utilization cpu_utilization_over_pod_limit"),
            (PERCENT, "memory_utilization memory_utilization_over_pod_limit"),
            (BYTE_RATE, "network_rx_bytes network_tx_bytes"),
        ],
        basic: &[CLUSTER, NAMESPACE, SERVICE, WORKLOAD],
        enhanced: OF_POD_USAGE,
    },
    Group {
        metrics: &[(PERCENT, "cpu_reserved_capacity memory_reserved_capacity")],
        basic: &[CLUSTER, WORKLOAD],
        enhanced: OF_POD_STATE,
    },
    Group { metrics: &[(COUNT, "number_of_container_restarts")], basic: &[WORKLOAD], enhanced: OF_POD_STATE },
    Group {
        metrics: &[
            (BARE, "cpu_request cpu_limit cpu_usage_total"),
            (BYTES, "memory_request memory_limit memory_working_set"),
            (COUNT, "number_of_containers number_of_running_containers status_ready status_scheduled"),
            (COUNT, "status_running status_pending status_failed status_unknown status_succeeded"),
            (COUNT, "container_status_running container_status_terminated container_status_waiting"),
            (COUNT, "container_status_terminated_reason_oom_killed container_status_waiting_reason_start_error"),
            (COUNT, "container_status_waiting_reason_crash_loop_back_off"),
            (COUNT, "container_status_waiting_reason_image_pull_error"),
            (COUNT, "container_status_waiting_reason_create_container_error"),
            (COUNT, "container_status_waiting_reason_create_container_config_error"),
            (COUNT, "gpu_request gpu_limit gpu_usage_total efa_request efa_limit efa_usage_total"),
            (COUNT, "neuroncore_request neuroncore_limit neuroncore_usage_total"),
            (PERCENT, "gpu_reserved_capacity neuroncore_reserved_capacity efa_reserved_capacity"),
        ],
        basic: &[],
        enhanced: OF_POD_STATE,
    },
    Group {
        metrics: &[(RATE, "interface_network_rx_dropped interface_network_tx_dropped")],
        basic: &[],
        enhanced: &[CLUSTER, NAMESPACE, WORKLOAD, POD],
    },
];

const CONTAINER_GROUPS: &[Group] = &[Group {
    metrics: &[
        (PERCENT, "cpu_utilization cpu_utilization_over_container_limit filesystem_utilization"),
        (PERCENT, "memory_utilization memory_utilization_over_container_limit"),
        (BARE, "cpu_limit cpu_request"),
        (BYTES, "memory_limit memory_request filesystem_usage filesystem_available"),
        (RATE, "memory_failures_total"),
    ],
    basic: &[],
    enhanced: OF_CONTAINER,
}];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Level {
    Node,
    Pod,
    Container,
}

impl Level {
    /// What a record's `Type` starts with.
    pub fn name(self) -> &'static str {
        ["Node", "Pod", "Container"][self as usize]
    }

    pub fn metric(self, name: &str) -> String {
        format!("{}_{name}", ["node", "pod", "container"][self as usize])
    }

    pub fn declare(self, record: &mut EmfRecord, enhanced: bool) {
        for group in [NODE_GROUPS, POD_GROUPS, CONTAINER_GROUPS][self as usize] {
            self.declare_all(record, group.metrics, if enhanced { group.enhanced } else { group.basic });
        }
    }

    fn declare_all(
        self,
        record: &mut EmfRecord,
        metrics: &[(&'static str, &str)],
        sets: &[impl AsRef<[&'static str]>],
    ) {
        for (unit, names) in metrics.iter().filter(|_| !sets.is_empty()) {
            for name in names.split(' ').map(|name| self.metric(name)) {
                if record.has(&name) {
                    record.declare(&name, unit, sets);
                }
            }
        }
    }
}

/// A kind of device. Its metrics are enhanced ones, with the sets of their level and a finest one for the device.
#[derive(Debug)]
pub struct Family {
    /// What a record's `Type` ends with.
    pub name: &'static str,
    metrics: &'static [(&'static str, &'static str)],
    /// The dimensions that tell one device from another.
    keys: &'static [&'static str],
    /// The node's finest set has these as well.
    node_keys: &'static [&'static str],
}

impl Family {
    pub fn declare(&self, record: &mut EmfRecord, level: Level) {
        let (sets, finest) = [(OF_NODE, NODE), (OF_POD_USAGE, POD), (OF_CONTAINER, CONTAINER)][level as usize];
        let mut sets: Vec<_> = sets.iter().map(|set| set.to_vec()).collect();
        if level == Level::Node {
            sets.extend([ULTRASERVER.to_vec(), [finest, self.keys, self.node_keys].concat()]);
        } else {
            sets.push([finest, self.keys].concat());
        }
        level.declare_all(record, self.metrics, &sets);
    }
}

pub const GPU: Family = Family {
    name: "GPU",
    metrics: &[
        (PERCENT, "gpu_utilization gpu_memory_utilization gpu_tensor_core_utilization"),
        (BYTES, "gpu_memory_used gpu_memory_total"),
        (BARE, "gpu_temperature gpu_power_draw"),
    ],
    keys: &["GpuDevice"],
    node_keys: &["InstanceType"],
};

pub const NEURON_CORE: Family = Family {
    name: "AWSNeuronCore",
    metrics: &[
        (PERCENT, "neuroncore_utilization"),
        (BYTES, "neuroncore_memory_usage_total neuroncore_memory_usage_constants neuroncore_memory_usage_model_code"),
        (BYTES, "neuroncore_memory_usage_model_shared_scratchpad neuroncore_memory_usage_runtime_memory"),
        (BYTES, "neuroncore_memory_usage_tensors"),
    ],
    keys: &["NeuronDevice", "NeuronCore"],
    node_keys: &["InstanceType"],
};

pub const NEURON_DEVICE: Family = Family {
    name: "AWSNeuronDevice",
    metrics: &[(COUNT, "neurondevice_hw_ecc_events_total")],
    keys: &["NeuronDevice"],
    node_keys: &[],
};

pub const NEURON_RUNTIME: Family = Family {
    name: "AWSNeuron",
    metrics: &[
        (COUNT, "neuron_execution_errors_total"),
        (SECONDS, "neuron_execution_latency"),
        (BYTES, "neurondevice_runtime_memory_used_bytes"),
    ],
    keys: &[],
    node_keys: &[],
};

pub const EFA: Family = Family {
    name: "EFA",
    metrics: &[
        (BYTE_RATE, "efa_rx_bytes efa_tx_bytes efa_rdma_read_bytes efa_rdma_write_bytes efa_rdma_write_recv_bytes"),
        (BYTE_RATE, "efa_retrans_bytes"),
        (RATE, "efa_rx_dropped efa_retrans_pkts efa_retrans_timeout_events"),
        (RATE, "efa_impaired_remote_conn_events efa_unresponsive_remote_events"),
    ],
    keys: &["NetworkInterfaceId"],
    node_keys: &["InstanceType"],
};

pub const EBS: Family = Family {
    name: "EBS",
    metrics: &[
        (COUNT, "diskio_ebs_total_read_ops diskio_ebs_total_write_ops diskio_ebs_volume_queue_length"),
        (BYTES, "diskio_ebs_total_read_bytes diskio_ebs_total_write_bytes"),
        (SECONDS, "diskio_ebs_total_read_time diskio_ebs_total_write_time"),
        (SECONDS, "diskio_ebs_volume_performance_exceeded_iops diskio_ebs_volume_performance_exceeded_tp"),
        (SECONDS, "diskio_ebs_ec2_instance_performance_exceeded_iops diskio_ebs_ec2_instance_performance_exceeded_tp"),
    ],
    keys: &["VolumeId"],
    node_keys: &[],
};

pub const INSTANCE_STORE: Family = Family {
    name: "InstanceStore",
    metrics: &[
        (COUNT, "diskio_instance_store_total_read_ops diskio_instance_store_total_write_ops"),
        (COUNT, "diskio_instance_store_volume_queue_length"),
        (BYTES, "diskio_instance_store_total_read_bytes diskio_instance_store_total_write_bytes"),
        (SECONDS, "diskio_instance_store_total_read_time diskio_instance_store_total_write_time"),
        (SECONDS, "diskio_instance_store_ec2_instance_performance_exceeded_iops"),
        (SECONDS, "diskio_instance_store_ec2_instance_performance_exceeded_tp"),
    ],
    keys: &["VolumeId"],
    node_keys: &[],
};
