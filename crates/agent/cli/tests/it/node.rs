//! A node's log tree, kept as the kubelet and the runtime keep it.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use flate2::{Compression, write::GzEncoder};
use serde_json::Value;
use tempfile::TempDir;

pub struct Node(TempDir);

pub struct Container {
    pub log: PathBuf,
    link: PathBuf,
    rotations: u32,
}

/// What `--dry-run` printed for one event.
#[derive(Debug)]
pub struct Printed {
    pub group: String,
    pub stream: String,
    pub timestamp: i64,
    pub message: String,
}

impl Printed {
    pub fn record(&self) -> Value {
        serde_json::from_str(&self.message).unwrap()
    }
}

pub fn append(path: &Path, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    File::options()
        .create(true)
        .append(true)
        .open(path)
        .unwrap()
        .write_all(bytes.as_ref())
        .unwrap();
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn cri(tag: &str, text: &str) -> String {
    format!("{:.9} stdout {tag} {text}\n", jiff::Timestamp::now())
}

/// Returns a command for the agent that cannot reach the developer's AWS account or cluster.
pub fn agent() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_joiner-agent"));
    for (name, _) in std::env::vars().filter(|(name, _)| {
        ["AWS_", "KUBE", "RUST_LOG"]
            .iter()
            .any(|start| name.starts_with(start))
    }) {
        command.env_remove(name);
    }
    command
        .env("AWS_EC2_METADATA_DISABLED", "true")
        .env("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
        .env("NO_PROXY", "127.0.0.1");
    command
        .env("AWS_ACCESS_KEY_ID", "test")
        .env("AWS_SECRET_ACCESS_KEY", "test");
    command
}

impl Node {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.root().join(relative)
    }

    /// Adds the container `app`, with the id `c0ffee`, of a pod whose uid is `uid-1`.
    pub fn container(&self, namespace: &str, pod: &str) -> Container {
        self.container_of(namespace, pod, "uid-1")
    }

    /// Adds a container whose link is absolute as the node sees it. Wine has no links, so there the
    /// log lies where its link would.
    pub fn container_of(&self, namespace: &str, pod: &str, uid: &str) -> Container {
        let link = self.path(&format!(
            "var/log/containers/{pod}_{namespace}_app-c0ffee.log"
        ));
        let on_node = format!("var/log/pods/{namespace}_{pod}_{uid}/app/0.log");
        let log = if cfg!(unix) {
            self.path(&on_node)
        } else {
            link.clone()
        };
        append(&log, "");
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        #[cfg(unix)]
        std::os::unix::fs::symlink(format!("/{on_node}"), &link).unwrap();
        Container {
            log,
            link,
            rotations: 0,
        }
    }

    pub fn run(&self) -> Command {
        let mut command = agent();
        command
            .args([
                "run",
                "--cluster-name",
                "c",
                "--node-name",
                "n",
                "--host-root",
            ])
            .arg(self.root());
        command.arg("--state-dir").arg(self.path("state"));
        command
    }

    pub fn config(&self, config: &Value) -> PathBuf {
        fs::write(self.path("config.json"), config.to_string()).unwrap();
        self.path("config.json")
    }

    pub fn dry_run(&self, config: &Value) -> Vec<Printed> {
        let mut command = self.run();
        command.args([
            "--dry-run",
            "--once",
            "--zone",
            "us-east-1a",
            "--instance-id",
            "i-1",
            "--config",
        ]);
        let output = command.arg(self.config(config)).output().unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        let printed = |line: &str| {
            let line: Value = serde_json::from_str(line).unwrap();
            let text = |key: &str| line[key].as_str().unwrap().to_owned();
            let timestamp = line["timestamp"].as_i64().unwrap();
            Printed {
                group: text("logGroupName"),
                stream: text("logStreamName"),
                timestamp,
                message: text("message"),
            }
        };
        String::from_utf8(output.stdout)
            .unwrap()
            .lines()
            .map(printed)
            .collect()
    }
}

impl Container {
    pub fn write(&self, text: &str) {
        append(&self.log, cri("F", text));
    }

    /// Lists the rotated files, oldest first.
    pub fn rotated(&self) -> Vec<PathBuf> {
        let prefix = format!("{}.", self.log.file_name().unwrap().to_str().unwrap());
        let entries = fs::read_dir(self.log.parent().unwrap())
            .unwrap()
            .map(Result::unwrap);
        let own = entries.filter(|entry| entry.file_name().to_str().unwrap().starts_with(&prefix));
        // Windows goes on listing a deleted file for as long as it is open.
        let mut paths: Vec<_> = own
            .map(|entry| entry.path())
            .filter(|path| File::open(path).is_ok())
            .collect();
        paths.sort();
        paths
    }

    pub fn next_name(&mut self) -> PathBuf {
        self.rotations += 1;
        self.log
            .with_added_extension(format!("20260101-{:06}", self.rotations))
    }

    /// Prunes to five files, gzips earlier rotations and renames the live file, whose new name it
    /// returns.
    pub fn rename(&mut self) -> PathBuf {
        self.rotated()
            .iter()
            .rev()
            .skip(3)
            .for_each(|path| fs::remove_file(path).unwrap());
        for path in self
            .rotated()
            .iter()
            .filter(|path| path.extension().unwrap() != "gz")
        {
            fs::write(
                path.with_added_extension("tmp"),
                gzip(&fs::read(path).unwrap()),
            )
            .unwrap();
            fs::rename(
                path.with_added_extension("tmp"),
                path.with_added_extension("gz"),
            )
            .unwrap();
            fs::remove_file(path).unwrap();
        }
        let name = self.next_name();
        fs::rename(&self.log, &name).unwrap();
        name
    }

    pub fn rotate(&mut self) {
        self.rename();
        append(&self.log, "");
    }

    pub fn delete(&self) {
        self.rotated()
            .iter()
            .chain([&self.log])
            .for_each(|path| fs::remove_file(path).unwrap());
        if self.link != self.log {
            fs::remove_file(&self.link).unwrap();
            fs::remove_dir(self.log.parent().unwrap()).unwrap();
        }
    }
}
