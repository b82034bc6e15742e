//! The node's files, and one server that is both its kubelet and the cluster agent.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fs, io};

use axum::routing::{get, post};
use axum::{Json, Router};
use joiner_agent_base::lookup::{self, WorkloadsRequest};
use joiner_testbed::Loopback;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const INTERFACES: &str = "Inter-|   Receive\n face |bytes\n    lo: 1 1 0 0 0 0 0 0 1 1 0 0 0 \
                              0 0 0\n  eth0: 900000 900 0 0 0 0 0 0 700000 700 0 0 0 0 0 0\n";

/// For each pod's number, its object and its part of the kubelet's summary.
type Listed = BTreeMap<usize, [String; 2]>;

/// A made-up node: its `/proc`, cgroups and logs in a folder, and its kubelet.
pub struct Machine {
    root: TempDir,
    listed: Arc<Mutex<Listed>>,
    server: Loopback,
}

impl Machine {
    pub fn new() -> anyhow::Result<Self> {
        let listed = Arc::<Mutex<Listed>>::default();
        let list = |opening: &'static str, part: usize| {
            let listed = listed.clone();
            get(async move || {
                let listed = listed.lock().unwrap();
                format!(
                    "{opening}[{}]}}",
                    listed
                        .values()
                        .map(|pod| &*pod[part])
                        .collect::<Vec<_>>()
                        .join(",")
                )
            })
        };
        let workloads = async |Json(question): Json<WorkloadsRequest>| {
            let known = |address| (address, json!({"name": "prices", "namespace": "billing"}));
            Json(json!({"workloads": question.addresses.into_iter().map(known).collect::<Value>()}))
        };
        let routes = Router::new()
            .route("/pods", list(r#"{"items":"#, 0))
            .route("/stats/summary", list(r#"{"node":{},"pods":"#, 1))
            .route(lookup::WORKLOADS_ROUTE, post(workloads))
            .route(
                lookup::SERVICES_ROUTE,
                post(async || Json(json!({"services": {}}))),
            );
        let machine = Self {
            root: TempDir::new()?,
            listed,
            server: Loopback::serve(routes),
        };
        let cores: String = (0..16)
            .map(|core| format!("cpu{core} 1 0 1 9 0 0 0 0\n"))
            .collect();
        machine.write("proc/stat", format!("cpu  16 0 16 144 0 0 0 0\n{cores}"))?;
        let memory = [
            "MemTotal",
            "AnonPages",
            "Cached",
            "Buffers",
            "Inactive(file)",
        ]
        .into_iter()
        .zip([64, 20, 9, 1, 4]);
        machine.write(
            "proc/meminfo",
            memory
                .map(|(key, gib)| format!("{key}: {} kB\n", gib << 20))
                .collect::<String>(),
        )?;
        machine.write("proc/1/net/dev", INTERFACES)?;
        machine.write("sys/fs/cgroup/cgroup.controllers", "cpu memory")?;
        fs::create_dir_all(machine.path("var/log/containers"))?;
        Ok(machine)
    }

    pub fn endpoint(&self) -> String {
        self.server.endpoint()
    }

    pub fn listed(&self) -> MutexGuard<'_, Listed> {
        self.listed.lock().unwrap()
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.path().join(relative)
    }

    pub fn write(&self, relative: &str, text: impl AsRef<[u8]>) -> io::Result<()> {
        let path = self.path(relative);
        path.parent().map(fs::create_dir_all).transpose()?;
        fs::write(path, text)
    }
}
