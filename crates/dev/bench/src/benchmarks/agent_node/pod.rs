//! One instrumented pod: its object, cgroups and process, its log, and its exports.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::PathBuf;

use anyhow::ensure;
use joiner_testbed::otlp_samples;
use prost::Message;
use serde_json::{Value, json};

use super::machine::{INTERFACES, Machine};
use super::{TICKS_BETWEEN_EXPORTS, TICKS_IN_A_MINUTE};

const REQUESTS_IN_AN_EXPORT: u64 = 6;
/// Each operation has one series as it is served, and one for a call that it makes.
const OPERATIONS: usize = 10;
const PODS_OF_A_WORKLOAD: usize = 5;

/// A connection that is kept open, as an SDK's is.
pub struct Connection(BufReader<TcpStream>);

impl Connection {
    pub fn open(port: u16) -> anyhow::Result<Self> {
        Ok(Self(BufReader::new(TcpStream::connect((
            "127.0.0.1",
            port,
        ))?)))
    }

    pub fn post(&mut self, path: &str, body: &[u8]) -> anyhow::Result<()> {
        let kind = "content-type: application/x-protobuf";
        let head = format!(
            "POST {path} HTTP/1.1\r\nhost: agent\r\n{kind}\r\ncontent-length: {}\r\n\r\n",
            body.len()
        );
        self.0
            .get_mut()
            .write_all(&[head.as_bytes(), body].concat())?;
        let mut answer = String::new();
        while !answer.ends_with("\r\n\r\n") && self.0.read_line(&mut answer)? > 0 {}
        ensure!(
            answer.starts_with("HTTP/1.1 200") && answer.contains("content-length: 0"),
            "{path}: {answer}"
        );
        Ok(())
    }
}

/// A made-up pod that writes logs and exports spans and metrics.
pub struct Pod {
    pub number: usize,
    log: File,
    link: PathBuf,
    folders: [String; 3],
    spans: Vec<u8>,
    metrics: Vec<u8>,
    connection: Option<Connection>,
}

impl Pod {
    pub fn start(machine: &Machine, number: usize) -> anyhow::Result<Self> {
        let workload = format!("service-{}", number / PODS_OF_A_WORKLOAD);
        let name = format!("{workload}-7d9c5b6f4-{number:05}");
        let uid = format!("{number:036}");
        let id = format!("{number:064}");
        let cgroup =
            format!("kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{uid}.slice");
        let container = format!("{cgroup}/cri-containerd-{id}.scope");
        let memory = "anon 90000000\nfile 20000000\nfile_mapped 800000\ninactive_file \
                      5000000\npgfault 900\npgmajfault 3\n";
        for folder in [&cgroup, &container] {
            machine.write(
                &format!("sys/fs/cgroup/{folder}/cpu.stat"),
                "usage_usec 9000\nuser_usec 6000\nsystem_usec 3000\n",
            )?;
            machine.write(&format!("sys/fs/cgroup/{folder}/memory.stat"), memory)?;
            machine.write(
                &format!("sys/fs/cgroup/{folder}/memory.current"),
                "110000000\n",
            )?;
        }
        let process = format!("proc/{}", 1000 + number);
        let logs = format!("var/log/pods/shop_{name}_{uid}");
        machine.write(&format!("{process}/cgroup"), format!("0::/{container}\n"))?;
        machine.write(&format!("{process}/net/dev"), INTERFACES)?;
        let listed = [
            object(&workload, &name, &uid, &id, number),
            summary(&name, &uid),
        ]
        .map(|json| json.to_string());
        machine.listed().insert(number, listed);

        let log = format!("{logs}/app/0.log");
        let link = machine.path(&format!("var/log/containers/{name}_shop_app-{id}.log"));
        machine.write(&log, "")?;
        std::os::unix::fs::symlink(machine.path(&log), &link)?;
        let resource = otlp_samples::resource(&workload, &name);
        let callee = format!("{}:8080", address(number + 1));
        let operations = (0..OPERATIONS).map(|operation| format!("GET /v2/orders/{operation}"));
        let series = operations.flat_map(|it| {
            [
                otlp_samples::served(&workload, &it),
                otlp_samples::called(&workload, &it, &callee),
            ]
        });
        Ok(Self {
            number,
            log: File::options().append(true).open(machine.path(&log))?,
            link,
            folders: [format!("sys/fs/cgroup/{cgroup}"), process, logs],
            spans: otlp_samples::spans(
                &resource,
                &otlp_samples::requests(&workload, REQUESTS_IN_AN_EXPORT),
            )
            .encode_to_vec(),
            metrics: otlp_samples::metrics(
                &resource,
                &otlp_samples::red(&series.collect::<Vec<_>>()),
            )
            .encode_to_vec(),
            connection: None,
        })
    }

    /// Writes a line of about 200 bytes. Half of the lines are JSON.
    pub fn log(&mut self, order: usize) -> std::io::Result<()> {
        let words = "the basket was priced, reserved and handed to the warehouse without any need \
                     to ask the customer again";
        let text = match order % 2 {
            0 => format!(
                r#"{{"level":"info","order":{order},"msg":"{words}","path":"/v2/checkout","ms":41}}"#
            ),
            _ => {
                format!(r#"INFO [pool-3] order {order}: {words} "POST /v2/checkout HTTP/1.1" 201"#)
            }
        };
        self.log
            .write_all(format!("{:.9} stdout F {text}\n", jiff::Timestamp::now()).as_bytes())
    }

    /// Sends what is due, and returns how many spans that was.
    pub fn export(&mut self, port: u16, tick: usize) -> anyhow::Result<u64> {
        let own_time = tick + self.number * 27;
        if !own_time.is_multiple_of(TICKS_BETWEEN_EXPORTS) {
            return Ok(0);
        }
        let mut connection = self
            .connection
            .take()
            .map_or_else(|| Connection::open(port), Ok)?;
        connection.post("/v1/traces", &self.spans)?;
        if own_time.is_multiple_of(TICKS_IN_A_MINUTE) {
            connection.post("/v1/metrics", &self.metrics)?;
        }
        self.connection = Some(connection);
        Ok(REQUESTS_IN_AN_EXPORT * 4)
    }

    pub fn delete(self, machine: &Machine) -> std::io::Result<()> {
        machine.listed().remove(&self.number);
        fs::remove_file(&self.link)?;
        self.folders
            .iter()
            .try_for_each(|folder| fs::remove_dir_all(machine.path(folder)))
    }
}

fn address(number: usize) -> String {
    format!("10.1.{}.{}", number / 250 % 250, number % 250 + 1)
}

/// Makes the pod's object, which has about 5 kB like a real one.
fn object(workload: &str, name: &str, uid: &str, id: &str, number: usize) -> Value {
    let variables = (0..40).map(|count| {
        json!({
            "name": format!("SETTING_NUMBER_{count}"),
            "value": "some-value-of-a-usual-length",
        })
    });
    let fields: Value = (0..60)
        .map(|count| (format!("f:someField{count}"), json!({})))
        .collect();
    let amounts = json!({"cpu": "250m", "memory": "256Mi"});
    let image = format!("123456789012.dkr.ecr.us-east-1.amazonaws.com/{workload}");
    let conditions = ["Ready", "PodScheduled", "ContainersReady"]
        .map(|kind| json!({"type": kind, "status": "True"}));
    json!({
        "metadata": {
            "namespace": "shop",
            "name": name,
            "uid": uid,
            "labels": {"app": workload, "pod-template-hash": "7d9c5b6f4"},
            "ownerReferences": [
                {"kind": "ReplicaSet", "name": format!("{workload}-7d9c5b6f4"), "controller": true}
            ],
            "managedFields": [{"manager": "kube-controller-manager", "fieldsV1": fields}],
        },
        "spec": {
            "containers": [
                {
                    "name": "app",
                    "image": format!("{image}:1.4.2"),
                    "env": variables.collect::<Value>(),
                    "resources": {"requests": amounts, "limits": amounts},
                }
            ],
        },
        "status": {
            "phase": "Running",
            "podIP": address(number),
            "conditions": conditions,
            "containerStatuses": [
                {
                    "name": "app",
                    "containerID": format!("containerd://{id}"),
                    "image": format!("{image}:1.4.2"),
                    "imageID": format!("{image}@sha256:{id}"),
                    "restartCount": 0,
                    "state": {"running": {}},
                }
            ],
        },
    })
}

fn summary(name: &str, uid: &str) -> Value {
    let space =
        json!({"capacityBytes": 8e10 as u64, "availableBytes": 6e10 as u64, "usedBytes": 40_960});
    json!({
        "podRef": {"namespace": "shop", "name": name, "uid": uid},
        "containers": [{"name": "app", "rootfs": space}],
    })
}
