//! Measures a Linux node through `/proc` and its cgroups. It reads cgroups of version 1 and 2,
//! under the cgroupfs and the systemd driver.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use joiner_agent_base::host::Host;
use joiner_agent_base::pod::LocalPod;

use super::kernel;
use super::usage::{DeviceUsage, FilesystemSize, ResourceUsage, UsageMeter};
use crate::rates::CounterHistory;

/// The search for pods' cgroups goes this deep. The deepest layout in use is
/// `kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-burstable.slice/POD`.
const POD_DEPTH: usize = 5;
/// containerd keeps the containers' writable layers here.
const CONTAINER_LAYERS: &str = "/var/lib/containerd";
/// The agent's pod mounts these folders when it does not see the node's whole file system.
const FOLDERS: [&str; 3] = [
    "/var/log",
    "/var/lib/kubelet/pod-resources",
    "/var/lib/containerd",
];

/// Samples the resource usage of a Linux node, its pods and their containers.
pub struct LinuxSampler {
    host: Arc<Host>,
    /// Returns the number of the device that holds a folder, and that file system's size. Tests
    /// replace it.
    pub space: fn(&Path) -> Option<(String, FilesystemSize)>,
    /// For each pod's uid, a process in the pod's network namespace.
    processes: HashMap<String, u32>,
}

/// The roots of the cgroup trees that account for memory and for CPU. In version 2 they are one.
struct CgroupHierarchy {
    unified: bool,
    memory: PathBuf,
    cpu: PathBuf,
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read(path)
        .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
        .unwrap_or_default()
}

pub(crate) fn folders(parent: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_file()));
    folders.filter_map(|entry| entry.file_name().into_string().ok())
}

impl CgroupHierarchy {
    fn find(root: PathBuf) -> Self {
        if root.join("cgroup.controllers").exists() {
            return Self {
                unified: true,
                memory: root.clone(),
                cpu: root,
            };
        }
        let cpu = ["cpu,cpuacct", "cpuacct,cpu"]
            .into_iter()
            .find(|name| root.join(name).is_dir());
        Self {
            unified: false,
            memory: root.join("memory"),
            cpu: root.join(cpu.unwrap_or("cpuacct")),
        }
    }

    /// Adds the cgroup of each pod below `parent` to `pods`, under the pod's uid.
    fn find_pods(&self, parent: &Path, pods: &mut HashMap<String, PathBuf>) {
        for name in folders(&self.memory.join(parent)) {
            let inside = parent.to_string_lossy().contains("kubepods");
            if inside && let Some(uid) = kernel::pod_uid(&name) {
                pods.insert(uid, parent.join(name));
            } else if (inside || name.contains("kube")) && parent.iter().count() < POD_DEPTH {
                self.find_pods(&parent.join(name), pods);
            }
        }
    }

    fn measure(&self, cgroup: &Path, rates: &mut CounterHistory, seconds: f64) -> ResourceUsage {
        let file = |name: &str| {
            read(
                if name.starts_with("cpu") {
                    &self.cpu
                } else {
                    &self.memory
                }
                .join(cgroup)
                .join(name),
            )
        };
        let mut meter = UsageMeter::new(rates, cgroup, seconds);
        if self.unified {
            kernel::cgroup_v2(file, &mut meter)
        } else {
            kernel::cgroup_v1(file, &mut meter)
        }
        ResourceUsage {
            values: meter.values,
            ..Default::default()
        }
    }

    fn measure_pod(
        &self,
        cgroup: &Path,
        pod: &LocalPod,
        rates: &mut CounterHistory,
        seconds: f64,
    ) -> ResourceUsage {
        let mut usage = self.measure(cgroup, rates, seconds);
        for folder in folders(&self.memory.join(cgroup)) {
            let id = kernel::container_id(&folder);
            if let Some(container) = pod
                .containers
                .iter()
                .find(|container| id == Some(&container.id))
            {
                usage.children.insert(
                    container.name.clone(),
                    self.measure(&cgroup.join(folder), rates, seconds),
                );
            }
        }
        usage
    }
}

impl LinuxSampler {
    pub fn new(host: Arc<Host>) -> Self {
        Self {
            host,
            space,
            processes: HashMap::new(),
        }
    }

    /// Takes one sample. `seconds` must come from a monotonic clock.
    pub fn measure(
        &mut self,
        pods: &[Arc<LocalPod>],
        rates: &mut CounterHistory,
        seconds: f64,
    ) -> anyhow::Result<ResourceUsage> {
        let proc = self.host.path("/proc");
        let stat = proc.join("stat");
        let stat =
            fs::read_to_string(&stat).with_context(|| format!("cannot read {}", stat.display()))?;
        let mut meter = UsageMeter::new(rates, "node", seconds);
        kernel::node_cpu(&stat, &mut meter);
        kernel::node_memory(&read(proc.join("meminfo")), &mut meter);
        ensure!(
            meter.values.contains_key("memory_limit"),
            "{} is not a node's /proc",
            proc.display()
        );
        let mounts = read(proc.join("1/mountinfo"));
        let mut node = ResourceUsage {
            values: meter.values,
            filesystems: self.filesystems(&mounts),
            container_device: kernel::device_of(&mounts, CONTAINER_LAYERS).to_owned(),
            ..Default::default()
        };
        // `/proc/net` would show the agent's own network namespace, so that of process 1 is read.
        node.interfaces = kernel::interfaces(&read(proc.join("1/net/dev")), "node", rates, seconds);
        let is_disk = |name: &str| {
            self.host
                .path("/sys/block")
                .join(name)
                .join("device")
                .exists()
        };
        node.disks = kernel::disks(&read(proc.join("diskstats")), is_disk, rates, seconds);

        let hierarchy = CgroupHierarchy::find(self.host.path("/sys/fs/cgroup"));
        let mut cgroups = HashMap::new();
        hierarchy.find_pods(Path::new(""), &mut cgroups);
        let live = |pod: &&LocalPod| cgroups.contains_key(&pod.node_uid) && !pod.is_terminal();
        let pods: Vec<_> = pods.iter().map(|pod| &**pod).filter(live).collect();
        self.find_processes(&proc, &pods);
        for pod in pods {
            let mut usage = hierarchy.measure_pod(&cgroups[&pod.node_uid], pod, rates, seconds);
            if pod.host_network {
                usage.interfaces = node.interfaces.clone();
            } else if let Some(process) = self.processes.get(&pod.node_uid) {
                let table = read(proc.join(format!("{process}/net/dev")));
                usage.interfaces = kernel::interfaces(
                    &table,
                    &format!("{} {process}", pod.node_uid),
                    rates,
                    seconds,
                );
            }
            node.children.insert(pod.node_uid.clone(), usage);
        }
        Ok(node)
    }

    /// Finds a process of each pod. `/proc` is searched, because `cgroup.procs` hides the processes
    /// outside the agent's own PID namespace.
    fn find_processes(&mut self, proc: &Path, pods: &[&LocalPod]) {
        let cgroups = |process: u32| read(proc.join(format!("{process}/cgroup")));
        self.processes.retain(|uid, process| {
            kernel::membership(&cgroups(*process)).is_some_and(|(own, _)| own == *uid)
        });
        let lacking = pods
            .iter()
            .filter(|pod| !pod.host_network && !self.processes.contains_key(&pod.node_uid));
        let lacking: HashMap<_, _> = lacking.map(|pod| (&pod.node_uid, pod)).collect();
        if lacking.is_empty() {
            return;
        }
        let mut best = HashMap::new();
        for process in folders(proc).filter_map(|name| name.parse().ok()) {
            let table = cgroups(process);
            let Some((uid, id)) = kernel::membership(&table) else {
                continue;
            };
            let Some(pod) = lacking.get(&uid) else {
                continue;
            };
            // The sandbox's process is preferred: it outlives the containers, and never enters
            // another network namespace.
            let rank = (
                pod.containers.iter().any(|container| container.id == id),
                process,
            );
            best.entry(uid)
                .and_modify(|best: &mut (bool, u32)| *best = rank.min(*best))
                .or_insert(rank);
        }
        self.processes
            .extend(best.into_iter().map(|(uid, (_, process))| (uid, process)));
    }

    /// Measures each disk that holds a folder which the agent can see.
    fn filesystems(&self, table: &str) -> Vec<DeviceUsage> {
        let mounts: Vec<_> = kernel::mounts(table).collect();
        // If a mount point is not passed into the agent's pod, the folder at its path is on another
        // device. Results are therefore matched by device number.
        let points = mounts.iter().map(|mount| mount.point).chain(FOLDERS);
        let spaces: HashMap<_, _> = points
            .filter_map(|point| (self.space)(&self.host.path(point)))
            .collect();
        let devices: BTreeMap<_, _> = mounts
            .iter()
            .filter_map(|mount| Some((mount.device, *spaces.get(mount.number)?)))
            .collect();
        devices
            .into_iter()
            .map(|(device, space)| space.into_device(device))
            .collect()
    }
}

#[cfg(target_os = "linux")]
fn space(folder: &Path) -> Option<(String, FilesystemSize)> {
    use nix::sys::stat::{major, minor, stat};
    let device = stat(folder).ok()?.st_dev;
    let figures = nix::sys::statvfs::statvfs(folder).ok()?;
    let bytes = |blocks| blocks as f64 * figures.fragment_size() as f64;
    let space = FilesystemSize {
        capacity: bytes(figures.blocks()),
        used: bytes(figures.blocks().saturating_sub(figures.blocks_free())),
        available: bytes(figures.blocks_available()),
        inodes: Some((figures.files() as f64, figures.files_free() as f64)),
    };
    Some((format!("{}:{}", major(device), minor(device)), space))
}

#[cfg(not(target_os = "linux"))]
fn space(_: &Path) -> Option<(String, FilesystemSize)> {
    None
}
