//! Tests the metrics of devices, with stand-ins for the exporters, sysfs, NVML and the kubelet's
//! PodResources API.

use std::path::Path;
use std::process::Command;

use axum::Router;
use axum::routing::{get, post, put};
use joiner_agent_base::exposition::{Parser, Sample};
use joiner_agent_metrics::insights::devices::pod_resources::{
    ContainerDevices, ContainerResources, DeviceAllocations, ListResponse, PodResources,
};
use joiner_agent_metrics::insights::devices::{Device, efa, gpu, neuron, volumes};
use joiner_testbed::{Loopback, eventually};
use serde_json::{Value, json};

use super::machine::{self, InsightsRig, System, UID, WEB, running, write};
use super::{Agent, points, wait_for};
use crate::running::Site;

fn dcgm_page(labels: &str, values: &[(&str, f64)]) -> String {
    String::from_iter(values.iter().map(|(name, value)| {
        format!("# TYPE DCGM_FI_{name} gauge\nDCGM_FI_{name}{{{labels}}} {value}\n")
    }))
}

fn neuron_page(cores: u64, step: u64) -> String {
    let counter = |each: u64| 100 + each * step;
    let memory = [
        ("constants", 1),
        ("model_code", 20),
        ("model_shared_scratchpad", 300),
        ("runtime_memory", 4000),
        ("tensors", 50_000),
    ];
    let memory = memory.map(|(part, bytes)| {
        format!("neuroncore_memory_usage_{part}{{neuroncore=\"0\",runtime_tag=\"a\"}} {bytes}\n")
    });
    format!(
        r#"neuroncore_utilization_ratio{{neuroncore="0",runtime_tag="a",ultraserver_id="u-1"}} 0.25
neuroncore_utilization_ratio{{neuroncore="0",runtime_tag="b"}} 0.5
hardware_ecc_events_total{{event_type="mem_ecc_corrected",neuron_device_index="0"}} {}
hardware_ecc_events_total{{event_type="sram_ecc_uncorrected",neuron_device_index="0"}} {}
execution_errors_total{{error_type="model",runtime_tag="a"}} {}
execution_errors_total{{error_type="hardware",runtime_tag="a"}} {}
execution_latency_seconds{{percentile="p50",runtime_tag="a"}} 0.02
execution_latency_seconds{{percentile="p99",runtime_tag="a"}} 0.9
neuron_runtime_memory_used_bytes{{memory_location="host",runtime_tag="a"}} 5
neuron_runtime_memory_used_bytes{{memory_location="neuron_device",runtime_tag="a"}} 7000
neuron_hardware_info{{neuron_device_count="1",neuroncore_per_device_count="{cores}"}} 1
{}"#,
        counter(1),
        counter(2),
        counter(4),
        counter(5),
        memory.concat()
    )
}

fn volume_page(prefix: &str, counters: usize, step: u64) -> String {
    let names = "read_ops write_ops read_bytes write_bytes read_seconds write_seconds \
                 ec2_exceeded_iops_seconds ec2_exceeded_tp_seconds exceeded_iops_seconds \
                 exceeded_tp_seconds";
    let lines = names
        .split(' ')
        .take(counters)
        .zip(1..)
        .map(|(name, each)| {
            format!(
                "{prefix}_{name}_total{{volume_id=\"vol-1\"}} {}\n",
                50 + each * step
            )
        });
    String::from_iter(lines) + &format!("{prefix}_volume_queue_length{{volume_id=\"vol-1\"}} 12\n")
}

fn write_adapters(root: &Path, step: u64) {
    let counters = "rx_bytes tx_bytes rx_drops rdma_read_bytes rdma_write_bytes \
                    rdma_write_recv_bytes retrans_bytes retrans_pkts retrans_timeout_events \
                    impaired_remote_conn_events unresponsive_remote_events";
    for (device, vendor) in [("rdmap0s6", "0x1d0f\n"), ("mlx5_0", "0x15b3\n")] {
        write(
            root,
            &format!("sys/class/infiniband/{device}/device/vendor"),
            vendor,
        );
        for (counter, each) in counters.split(' ').zip(1..) {
            write(
                root,
                &format!("sys/class/infiniband/{device}/ports/1/hw_counters/{counter}"),
                format!("{}\n", each * 1000 * step),
            );
        }
    }
}

/// Allocates one device of each kind to the container `app` of the pod `web`.
fn allocations() -> ListResponse {
    let held = [
        ("nvidia.com/gpu.shared", "GPU-0::3"),
        ("aws.amazon.com/neuron", "0"),
        ("vpc.amazonaws.com/efa", "rdmap0s6"),
    ];
    let devices = held
        .map(|(resource, id)| ContainerDevices {
            resource: resource.into(),
            ids: vec![id.into()],
        })
        .into();
    let containers = vec![ContainerResources {
        name: "app".into(),
        devices,
    }];
    ListResponse {
        pods: vec![PodResources {
            name: WEB.into(),
            namespace: "default".into(),
            containers,
        }],
    }
}

fn feed(page: &str, mut take: impl FnMut(Sample)) {
    let mut parser = Parser::default();
    parser.feed(page.as_bytes(), &mut take);
    assert_eq!(parser.bad_lines, 0);
}

pub fn read_all(bench: &mut InsightsRig, step: u64) -> Vec<Device> {
    write_adapters(bench.root.path(), step);
    let rates = &mut bench.rates;
    let mut adapters = efa::EfaReader::default();
    let mut devices =
        futures::executor::block_on(adapters.read(&bench.host, rates, step as f64 * 10.0));
    let mut gpus = gpu::DcgmScrape::default();
    let mut neurons = neuron::NeuronScrape::default();
    let values = [
        ("DEV_GPU_UTIL", 87.0),
        ("DEV_FB_USED_PERCENT", 0.25),
        ("DEV_FB_USED", 4096.0),
        ("DEV_FB_TOTAL", 16384.0),
        ("DEV_GPU_TEMP", 61.0),
        ("DEV_POWER_USAGE", 70.5),
        ("PROF_PIPE_TENSOR_ACTIVE", 0.5),
    ];
    feed(
        &dcgm_page(r#"gpu="0",UUID="GPU-0",device="nvidia0""#, &values),
        |sample| gpus.add_sample(&sample),
    );
    feed(&neuron_page(1, step), |sample| {
        neurons.add_sample(&sample, rates)
    });
    devices.extend(gpus.devices().into_iter().chain(neurons.devices()));
    for (driver, (prefix, counters)) in volumes::DRIVERS
        .iter()
        .zip([("aws_ebs_csi", 10), ("aws_ec2_instance_store_csi", 8)])
    {
        let mut page = volumes::VolumeScrape::new(driver);
        feed(&volume_page(prefix, counters, step), |sample| {
            page.add_sample(&sample, rates)
        });
        devices.extend(page.devices());
    }
    let holders = DeviceAllocations::from(allocations());
    devices
        .iter_mut()
        .for_each(|device| holders.attribute(device));
    devices
}

struct Lister;

impl tonic::server::UnaryService<()> for Lister {
    type Response = ListResponse;
    type Future = std::future::Ready<Result<tonic::Response<ListResponse>, tonic::Status>>;

    fn call(&mut self, _: tonic::Request<()>) -> Self::Future {
        std::future::ready(Ok(tonic::Response::new(allocations())))
    }
}

/// Serves the PodResources API until the returned runtime is dropped.
fn serve_pod_resources(root: &Path) -> tokio::runtime::Runtime {
    write(root, "var/lib/kubelet/pod-resources/placeholder", "");
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .unwrap();
    let list = async |request: axum::extract::Request| {
        tonic::server::Grpc::new(tonic_prost::ProstCodec::default())
            .unary(Lister, request)
            .await
    };
    let listener = runtime.block_on(async {
        tokio::net::UnixListener::bind(root.join("var/lib/kubelet/pod-resources/kubelet.sock"))
    });
    runtime.spawn(
        axum::serve(
            listener.unwrap(),
            Router::new().route("/v1.PodResourcesLister/List", post(list)),
        )
        .into_future(),
    );
    runtime
}

/// Builds a library that answers as NVML does for two GPUs, of which the second has fallen off the
/// bus.
fn build_nvml(root: &Path) {
    let source = r#"
        #include <string.h>
        struct memory { unsigned version; unsigned long long total, reserved, free, used; };
        int nvmlInit_v2(void) { return 0; }
        int nvmlShutdown(void) { return 0; }
        int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "580.1"); return 0; }
        int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
        int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **gpu) { *gpu = gpu; return index ? 15 : 0; }
        int nvmlDeviceGetMinorNumber(void *gpu, unsigned *minor) { *minor = 3; return 0; }
        int nvmlDeviceGetUUID(void *gpu, char *text, unsigned size) { strcpy(text, "GPU-0"); return 0; }
        int nvmlDeviceGetUtilizationRates(void *gpu, unsigned *rates) { rates[0] = 42; rates[1] = 7; return 0; }
        int nvmlDeviceGetMemoryInfo_v2(void *gpu, struct memory *m) { m->total = 800; m->used = 200; return 0; }
        int nvmlDeviceGetTemperature(void *gpu, int sensor, unsigned *degrees) { *degrees = 55; return 0; }
        int nvmlDeviceGetPowerUsage(void *gpu, unsigned *milliwatts) { *milliwatts = 120500; return 0; }
    "#;
    write(root, "usr/lib64/nvml.c", source);
    let mut compile = Command::new("cc");
    compile.current_dir(root.join("usr/lib64")).args([
        "-shared",
        "-fPIC",
        "-o",
        "libnvidia-ml.so.1",
        "nvml.c",
    ]);
    assert!(compile.status().unwrap().success());
    write(root, "sys/bus/pci/devices/0000:00:1e.0/vendor", "0x10de\n");
    write(root, "sys/bus/pci/devices/0000:00:1e.0/class", "0x030200\n");
}

/// Returns a DaemonSet's pod, and a server that answers with `page` on the pod's port `metrics`.
fn exporter(name: &str, page: String) -> (Value, Loopback) {
    let server = Loopback::serve(Router::new().route("/metrics", get(page)));
    let port: u16 = server
        .endpoint()
        .rsplit(':')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    let pod = json!({
        "metadata": {
            "namespace": "system",
            "name": name,
            "uid": name,
            "ownerReferences": [{"kind": "DaemonSet", "name": name}],
        },
        "spec": {
            "containers": [{"name": "main", "ports": [{"name": "metrics", "containerPort": port}]}],
        },
        "status": {
            "phase": "Running",
            "podIP": "127.0.0.1",
            "containerStatuses": [running("main", name, 0)],
        },
    });
    (pod, server)
}

fn start(site: &Site, pods: &[Value], variables: &[(&str, &str)]) -> (Agent, Loopback) {
    machine::write_node(site.node.root(), 1);
    machine::write_web(site.node.root(), System::CgroupV2, UID, 1);
    let routes = Router::new()
        .route("/pods", get(json!({"items": pods}).to_string()))
        .route("/stats/summary", get("{}"));
    let kubelet = Loopback::serve(routes);
    let config = json!({
        "logs": {
            "metrics_collected": {
                "kubernetes": {
                    "enhanced_container_insights": true,
                    "metrics_collection_interval": 1,
                },
            },
        },
    });
    (
        Agent::start_with(
            site,
            &config,
            &["--kubelet-url", &kubelet.endpoint()],
            variables,
        ),
        kubelet,
    )
}

const APP: [(&str, &str); 5] = [
    ("ClusterName", "c"),
    ("Namespace", "default"),
    ("PodName", "web"),
    ("FullPodName", WEB),
    ("ContainerName", "app"),
];

fn of_app(site: &Site, name: &str, device: &[(&str, &str)]) -> Value {
    wait_for(site, name, &[&APP, device].concat()).value
}

#[test]
fn gpus_and_adapters_are_found_by_their_devices_and_attributed_by_the_kubelet() {
    let site = Site::new();
    let root = site.node.root();
    let _pod_resources = serve_pod_resources(site.node.root());
    build_nvml(root);
    write_adapters(root, 1);
    write(
        root,
        "sys/class/infiniband/rdmap0s6/ports/1/gids/0",
        "fe80:0000:0000:0000:0812:34ff:fe56:789a\n",
    );
    write(
        root,
        "sys/devices/virtual/neuron_device/neuron0/core_count",
        "2",
    );
    let metadata = Router::new()
        .route(
            "/latest/api/token",
            put(([("x-aws-ec2-metadata-token-ttl-seconds", "21600")], "token")),
        )
        .route(
            "/latest/meta-data/network/interfaces/macs/0a:12:34:56:78:9a/interface-id",
            get("eni-7"),
        );
    let metadata = Loopback::serve(metadata);
    let variables = [
        ("AWS_EC2_METADATA_SERVICE_ENDPOINT", &*metadata.endpoint()),
        ("AWS_EC2_METADATA_DISABLED", "false"),
    ];
    let (agent, _kubelet) = start(&site, &[machine::web(0)], &variables);

    let names = [
        "utilization",
        "memory_utilization",
        "memory_used",
        "memory_total",
        "temperature",
        "power_draw",
    ];
    let values = names.map(|name| {
        of_app(
            &site,
            &format!("container_gpu_{name}"),
            &[("GpuDevice", "nvidia3")],
        )
    });
    assert_eq!(json!(values), json!([42, 25, 200, 800, 55, 120.5]));
    assert_eq!(
        of_app(
            &site,
            "container_efa_rx_bytes",
            &[("NetworkInterfaceId", "eni-7")]
        ),
        0
    );
    let problems = agent.health()["problems"].clone();
    assert_eq!(
        problems,
        json!({
            "Neuron metrics": "Neuron metrics are missing: this node has Neuron devices, but runs no neuron-monitor",
        })
    );
}

#[test]
fn exporters_are_scraped_where_they_run_and_one_that_dies_costs_only_its_own() {
    let site = Site::new();
    let _pod_resources = serve_pod_resources(site.node.root());
    // These are NVIDIA's default counters, with the labels by which the exporter itself names the
    // pod.
    let labels = format!(
        r#"gpu="1",UUID="GPU-1",device="nvidia1",namespace="default",pod="{WEB}",container="app""#
    );
    let (dcgm, dcgm_server) = exporter(
        "nvidia-dcgm-exporter",
        dcgm_page(&labels, &[("DEV_FB_USED", 100.0), ("DEV_FB_FREE", 900.0)]),
    );
    let (neuron, _neuron_server) = exporter("neuron-monitor", neuron_page(2, 1));
    let (ebs, _ebs_server) = exporter("ebs-csi-node", volume_page("aws_ebs_csi", 10, 1));
    let (agent, _kubelet) = start(&site, &[machine::web(0), dcgm, neuron, ebs], &[]);

    assert_eq!(
        of_app(
            &site,
            "container_gpu_memory_utilization",
            &[("GpuDevice", "nvidia1")]
        ),
        10
    );
    let core = |core| {
        of_app(
            &site,
            "container_neuroncore_utilization",
            &[("NeuronDevice", "device0"), ("NeuronCore", core)],
        )
    };
    assert_eq!([core("core0"), core("core1")], [75, 0]);
    let queue = || {
        points(
            &site,
            "node_diskio_ebs_volume_queue_length",
            &[("ClusterName", "c")],
        )
        .len()
    };
    assert_eq!(
        wait_for(
            &site,
            "node_diskio_ebs_volume_queue_length",
            &[("ClusterName", "c")]
        )
        .value,
        12
    );
    assert_eq!(agent.health()["problems"], json!({}));

    drop(dcgm_server);
    let problem = eventually("the problem", || {
        agent.health()["problems"]["GPU metrics"]
            .as_str()
            .map(String::from)
    });
    assert!(
        problem.contains("cannot scrape http://127.0.0.1"),
        "{problem}"
    );
    let before = queue();
    joiner_testbed::until("the other devices' metrics", || queue() > before + 1);
}

#[test]
fn gpus_that_are_sampled_between_reports_are_sent_as_distributions() {
    let site = crate::running::Site::new();
    super::machine::write_node(site.node.root(), 1);
    let scrapes = std::sync::Arc::new(std::sync::atomic::AtomicU64::new(0));
    let page = move || async move {
        let busy = scrapes.fetch_add(1, std::sync::atomic::Ordering::Relaxed) % 2;
        let labels = r#"gpu="0",UUID="GPU-0",device="nvidia0""#;
        format!("DCGM_FI_DEV_GPU_UTIL{{{labels}}} {}\n", 10 + 80 * busy)
    };
    let exporter = joiner_testbed::Loopback::serve(axum::Router::new().fallback(page));
    let insights = serde_json::json!({
        "enhanced_container_insights": true,
        "metrics_collection_interval": 3,
        "accelerated_compute_gpu_metrics_collection_interval": 1,
    });
    let config = serde_json::json!({
        "logs": {"metrics_collected": {"kubernetes": insights}},
        "joiner": {"metrics": {"exporters": {"dcgm": exporter.endpoint()}}},
    });
    let _agent = super::Agent::start(&site, &config, &[]);
    joiner_testbed::until("a report with both readings", || {
        let points = super::points(&site, "node_gpu_utilization", &[("ClusterName", "c")]);
        (points.iter()).any(|point| point.value["Values"] == serde_json::json!([10, 90]))
    });
}
