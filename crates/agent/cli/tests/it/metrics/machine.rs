//! Simulates a node with 4 cores and 8 GiB, as Linux and the kubelet show it. Its counters grow
//! evenly with each step of 10 s.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use joiner_agent_base::config::{InsightsConfig, MetricFilter};
use joiner_agent_base::emf::EmfRecord;
use joiner_agent_base::host::{Host, Instance};
use joiner_agent_base::pod::LocalPod;
use joiner_agent_metrics::insights::linux::LinuxSampler;
use joiner_agent_metrics::insights::summary::StatsSummary;
use joiner_agent_metrics::insights::usage::{FilesystemSize, ResourceUsage};
use joiner_agent_metrics::insights::{InsightsReport, PodServices};
use joiner_agent_metrics::rates::CounterHistory;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const UID: &str = "0a1b2c3d-0000-4000-8000-000000000001";
pub const WEB: &str = "web-5d9c-x7k2p";
const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum System {
    /// Linux with cgroups of version 2 and the systemd driver.
    CgroupV2,
    /// Linux with cgroups of version 1 and the cgroupfs driver.
    CgroupV1,
    Windows,
}

/// Replaces a file atomically, so that a running agent never sees half of it.
pub fn write(root: &Path, path: &str, text: impl AsRef<[u8]>) {
    let path = root.join(path);
    let draft = root.join("draft");
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&draft, text).unwrap();
    fs::rename(draft, path).unwrap();
}

/// Returns the text of `net/dev`. Each interface has its growth in one step: bytes received and
/// sent, then drops on receiving and on sending.
pub fn net_dev(interfaces: &[(&str, [u64; 4])], step: u64) -> String {
    let row = |(name, counters): &(&str, [u64; 4])| {
        let [rx, tx, rx_drop, tx_drop] = counters.map(|count| 7_000_000 + count * step);
        format!("{name:>6}: {rx} 9 0 {rx_drop} 0 0 0 0 {tx} 9 0 {tx_drop} 0 0 0 0\n")
    };
    "Inter-|   Receive |  Transmit\n face |bytes packets|bytes packets\n".to_owned()
        + &String::from_iter(interfaces.iter().map(row))
}

pub fn write_node(root: &Path, step: u64) {
    let ticks = [600, 100, 200, 2400, 500, 40, 60, 100]
        .map(|ticks| (90_000 + ticks * step).to_string())
        .join(" ");
    write(
        root,
        "proc/stat",
        format!("cpu  {ticks} 0 0\ncpu0 1\ncpu1 1\ncpu2 1\ncpu3 1\nintr 5\n"),
    );
    let memory = "MemTotal: 8388608 kB\nMemFree: 100 kB\nBuffers: 262144 kB\nCached: 786432 \
                  kB\nSwapCached: 0 kB\nInactive: 9 kB\nInactive(file): 524288 kB\nAnonPages: \
                  2621440 kB\n";
    write(root, "proc/meminfo", memory);
    let mut interfaces = vec![("ens5", [10_000, 20_000, 20, 30])];
    interfaces.extend(
        [
            "lo",
            "eni0a1b2c3d4e5",
            "ifb0",
            "vxlan.calico",
            "pod-id-link0",
        ]
        .map(|name| (name, [777; 4])),
    );
    write(root, "proc/1/net/dev", net_dev(&interfaces, step));
    write(root, "proc/1/cgroup", "0::/init.scope\n");
    let [reads, read, writes, written] = [100, 2000, 300, 4000].map(|count| 5000 + count * step);
    let disk = |name| format!(" 259 0 {name} {reads} 1 {read} 1 {writes} 1 {written} 1 0 1 1\n");
    write(
        root,
        "proc/diskstats",
        ["nvme0n1", "nvme0n1p1", "loop0"].map(disk).concat(),
    );
    write(
        root,
        "sys/block/nvme0n1/device/model",
        "Amazon Elastic Block Store",
    );
    let mounts = "25 1 259:1 / / rw shared:1 - xfs /dev/nvme0n1p1 rw,attr2\n26 25 259:1 /var /var \
                  rw - xfs /dev/nvme0n1p1 rw\n27 25 0:5 / /run rw - tmpfs tmpfs rw\n28 25 7:0 / \
                  /snap ro - squashfs /dev/loop0 ro\n29 25 259:9 / /unseen rw - xfs /dev/nvme1n1 \
                  rw\n";
    write(root, "proc/1/mountinfo", mounts);
}

/// Returns the path of a container's cgroup, or of the pod's own if `container` is empty.
pub fn cgroup(system: System, uid: &str, container: &str) -> String {
    let slice = format!(
        "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{}.slice",
        uid.replace('-', "_")
    );
    match (system, container) {
        (System::CgroupV2, "") => slice,
        (System::CgroupV2, id) => format!("{slice}/cri-containerd-{id}.scope"),
        (_, id) => format!("kubepods/burstable/pod{uid}/{id}"),
    }
}

/// Writes a cgroup's files. In each step the cgroup has 100 minor page faults and 20 major ones.
pub fn write_cgroup(
    root: &Path,
    system: System,
    cgroup: &str,
    (millicores, mebibytes): (u64, u64),
    step: u64,
) {
    let micros = millicores * 10_000 * step;
    let minor = 100 * step;
    let major = 20 * step;
    let idle = 128 * MIB;
    let usage = (mebibytes + 128) * MIB;
    let file = |controller: &str, name: &str, text: String| {
        write(
            root,
            &format!("sys/fs/cgroup/{controller}/{cgroup}/{name}"),
            text,
        )
    };
    if system == System::CgroupV2 {
        write(root, "sys/fs/cgroup/cgroup.controllers", "cpu memory");
        file(
            ".",
            "cpu.stat",
            format!("usage_usec {micros}\nuser_usec {micros}\nsystem_usec 0\n"),
        );
        file(".", "memory.current", format!("{usage}\n"));
        file(
            ".",
            "memory.stat",
            format!(
                "anon 1\nactive_file 5\ninactive_file {idle}\npgfault {minor}\npgmajfault \
                 {major}\n"
            ),
        );
    } else {
        file(
            "cpu,cpuacct",
            "cpuacct.usage",
            format!("{}\n", micros * 1000),
        );
        file("memory", "memory.usage_in_bytes", format!("{usage}\n"));
        let stat = format!(
            "inactive_file 0\npgfault 0\ntotal_inactive_file {idle}\ntotal_pgfault \
             {minor}\ntotal_pgmajfault {major}\n"
        );
        file("memory", "memory.stat", stat);
    }
}

pub fn write_web(root: &Path, system: System, uid: &str, step: u64) {
    for (container, usage) in [
        ("", (400, 512)),
        ("a11", (300, 384)),
        ("b22", (100, 128)),
        ("pause", (0, 0)),
    ] {
        write_cgroup(root, system, &cgroup(system, uid, container), usage, step);
    }
    write(
        root,
        "proc/70/cgroup",
        format!(
            "1:name=systemd:/\n0::/../../{}\n",
            cgroup(system, uid, "pause")
        ),
    );
    write(
        root,
        "proc/70/net/dev",
        net_dev(&[("lo", [555; 4]), ("eth0", [4000, 6000, 10, 50])], step),
    );
}

/// Returns the same figures as the kubelet's `/stats/summary` gives them.
pub fn summary(uid: &str, step: u64) -> Value {
    let time = jiff::Timestamp::from_second(1_800_000_000 + 10 * step as i64).unwrap();
    let stats = |name: &str, millicores: u64, mebibytes: u64, used: u64| {
        let memory = json!({
            "time": time,
            "workingSetBytes": mebibytes * MIB,
            "pageFaults": 100 * step,
            "majorPageFaults": 20 * step,
        });
        let space = json!({"capacityBytes": 1000, "usedBytes": used, "availableBytes": 550});
        let cpu = json!({"time": time, "usageCoreNanoSeconds": millicores * 10_000_000 * step});
        json!({
            "name": name,
            "startTime": "2026-01-01T00:00:00Z",
            "cpu": cpu,
            "memory": memory,
            if name == "n" { "fs" } else { "rootfs" }: space,
        })
    };
    let network = |rx: u64, tx: u64| {
        json!({
            "time": time,
            "interfaces": [{"name": "Ethernet", "rxBytes": rx * step, "txBytes": tx * step}],
        })
    };
    let mut node = stats("n", 1000, 3072, 400);
    node["network"] = network(10_000, 20_000);
    let containers = [stats("app", 300, 384, 50), stats("proxy", 100, 128, 10)];
    json!({
        "node": node,
        "pods": [
            {"podRef": {"uid": uid}, "containers": containers, "network": network(4000, 6000)}
        ],
    })
}

pub fn node() -> Value {
    let condition = |kind: &str, status: &str| json!({"type": kind, "status": status});
    let capacity = json!({
        "cpu": "4",
        "memory": "8Gi",
        "pods": "58",
        "nvidia.com/gpu": "4",
        "vpc.amazonaws.com/efa": "2",
        "aws.amazon.com/neuron": "5",
        "aws.amazon.com/neuroncore": "10",
    });
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": "n", "labels": {"node.kubernetes.io/instance-type": "g9.test"}},
        "spec": {"providerID": "aws:///us-east-1a/i-1"},
        "status": {
            "capacity": capacity,
            "allocatable": {"pods": "50"},
            "conditions": [
                condition("Ready", "True"),
                condition("DiskPressure", "False"),
                condition("MemoryPressure", "True"),
                condition("PIDPressure", "Unknown"),
                condition("NetworkUnavailable", "False"),
            ],
        },
    })
}

pub fn running(name: &str, id: &str, restarts: u64) -> Value {
    json!({
        "name": name,
        "containerID": format!("containerd://{id}"),
        "restartCount": restarts,
        "state": {"running": {}},
        "image": "i",
        "imageID": "i",
        "ready": true,
    })
}

/// Returns the pod `web`, whose sidecar is killed for lack of memory twice in each step.
pub fn web(step: u64) -> Value {
    let limits = json!({
        "cpu": "1",
        "memory": "512Mi",
        "nvidia.com/gpu": "1",
        "vpc.amazonaws.com/efa": "1",
        "aws.amazon.com/neuron": "1",
    });
    let app = json!({
        "name": "app",
        "image": "i",
        "resources": {"requests": {"cpu": "500m", "memory": "256Mi"}, "limits": limits},
    });
    let proxy = json!({
        "name": "proxy",
        "image": "i",
        "restartPolicy": "Always",
        "resources": {
            "requests": {"cpu": "0.1", "memory": "768Mi"},
            "limits": {"cpu": "1000m", "memory": "1.5Gi"},
        },
    });
    let setup = json!({"name": "setup", "image": "i", "resources": {"requests": {"cpu": "3"}}});
    let mut sidecar = running("proxy", "b22", 2 * step);
    sidecar["lastState"] = json!({"terminated": {"reason": "OOMKilled", "exitCode": 137}});
    let owner = json!({
        "apiVersion": "apps/v1",
        "kind": "ReplicaSet",
        "name": "web-5d9c",
        "uid": UID,
        "controller": true,
    });
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "namespace": "default",
            "name": WEB,
            "uid": UID,
            "labels": {"pod-template-hash": "5d9c"},
            "ownerReferences": [owner],
        },
        "spec": {"nodeName": "n", "containers": [app], "initContainers": [setup, proxy]},
        "status": {
            "phase": "Running",
            "containerStatuses": [running("app", "a11", 0)],
            "initContainerStatuses": [sidecar],
            "conditions": [
                {"type": "Ready", "status": "True"},
                {"type": "PodScheduled", "status": "True"},
            ],
        },
    })
}

/// Returns a pod without an owner, whose containers each request 100m and are in these states.
pub fn bare(name: &str, phase: &str, states: &[(&str, &str)]) -> Value {
    let containers = states
        .iter()
        .map(|(_, reason)| json!({"name": reason, "resources": {"requests": {"cpu": "100m"}}}));
    let statuses = states
        .iter()
        .map(|(state, reason)| json!({"name": reason, "state": {*state: {"reason": reason}}}));
    json!({
        "metadata": {"namespace": "jobs", "name": name, "uid": name},
        "spec": {"containers": Value::from_iter(containers)},
        "status": {
            "phase": phase,
            "containerStatuses": Value::from_iter(statuses),
            "conditions": [{"type": "PodScheduled", "status": "True"}],
        },
    })
}

/// Runs Container Insights in this process, on a clock that the test advances.
pub struct InsightsRig {
    pub root: TempDir,
    pub host: Arc<Host>,
    pub settings: InsightsConfig,
    pub rates: CounterHistory,
    linux: LinuxSampler,
}

impl InsightsRig {
    pub fn new(system: System, enhanced: bool) -> Self {
        let root = TempDir::new().unwrap();
        let windows = system == System::Windows;
        let instance = Instance {
            id: Some("i-1".into()),
            ..Default::default()
        };
        let host = Host {
            cluster: "c".into(),
            node: "n".into(),
            instance,
            root: root.path().into(),
            windows,
            ..Default::default()
        };
        let host = Arc::new(host);
        let mut linux = LinuxSampler::new(host.clone());
        linux.space = |_| {
            let space = FilesystemSize {
                capacity: 1000.0,
                used: 400.0,
                available: 550.0,
                inodes: Some((80.0, 70.0)),
            };
            Some(("259:1".to_owned(), space))
        };
        let settings = InsightsConfig {
            enhanced_container_insights: enhanced,
            ..Default::default()
        };
        Self {
            root,
            host,
            settings,
            rates: CounterHistory::default(),
            linux,
        }
    }

    /// Returns the records of the node and its pods, and those that `more` adds.
    pub fn report(
        &mut self,
        step: u64,
        pods: &[Value],
        summary: Value,
        more: impl Fn(&InsightsReport) -> Vec<EmfRecord>,
    ) -> Vec<EmfRecord> {
        let pods: Vec<_> = pods
            .iter()
            .map(|pod| Arc::new(LocalPod::from(pod.clone())))
            .collect();
        let usage = &self.measure(step, &pods, serde_json::from_value(summary).unwrap());
        let services = &PodServices([(format!("default/{WEB}"), vec!["front".to_owned()])].into());
        let host = &*self.host;
        let settings = &self.settings;
        let millis = 1_800_000_000_000;
        let report = InsightsReport {
            host,
            settings,
            node: &node(),
            pods: &pods,
            services,
            usage,
            millis,
        };
        let mut records = report.node_records(true);
        records.extend(
            pods.iter()
                .flat_map(|pod| report.pod_records(pod, &mut self.rates))
                .chain(more(&report)),
        );
        self.rates.evict_unseen();
        records
    }

    fn measure(
        &mut self,
        step: u64,
        pods: &[Arc<LocalPod>],
        summary: StatsSummary,
    ) -> ResourceUsage {
        if self.host.windows {
            return summary.usage(&mut self.rates);
        }
        let mut usage = self
            .linux
            .measure(pods, &mut self.rates, step as f64 * 10.0)
            .unwrap();
        summary.add_filesystems(&mut usage);
        usage
    }
}

pub fn encoded(records: Vec<EmfRecord>, filter: &MetricFilter) -> Vec<String> {
    records
        .into_iter()
        .filter_map(|record| record.encode(filter))
        .collect()
}
