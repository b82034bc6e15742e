//! A folder that stands for a booting instance, in which user data runs under the real bash or
//! PowerShell.

mod services;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Output};

use tempfile::TempDir;

pub use self::services::Call;
use self::services::InstanceServices;
use crate::{aws_variables, tool, until};

/// Stand-ins for programs that user data calls. `journalctl` prints the file of a unit in
/// `journal/`. On Windows, `journal/kubelet` stands for the EKS event log.
const PROGRAMS: [(&str, &str); 2] = [
    (
        "journalctl",
        r#"for unit; do :; done; cat "$JOINER_ROOT/journal/$unit""#,
    ),
    ("sleep", "PATH=/usr/bin:/bin exec sleep 0.2"),
];

/// The file system of a booting instance, and the services that it can reach.
pub struct BootingInstance {
    root: TempDir,
    services: InstanceServices,
    windows: bool,
}

impl BootingInstance {
    /// Creates the folder. Calls to CloudWatch Logs that are correctly signed are passed on to
    /// `logs_endpoint`.
    pub fn new(windows: bool, instance_id: &str, logs_endpoint: &str) -> Self {
        let root = TempDir::with_prefix("a machine").expect("a temporary folder");
        let machine = Self {
            root,
            services: InstanceServices::start(instance_id, logs_endpoint),
            windows,
        };
        ["dev/console", "journal/kubelet", "proc/1/comm", "run/.keep"]
            .iter()
            .for_each(|path| machine.append(path, ""));
        machine.append("windows.ps1", include_str!("boot/windows.ps1"));
        machine.append(
            "Program Files/Amazon/EKS/Start-EKSBootstrap.ps1",
            "'bootstrapped'",
        );
        for (name, script) in PROGRAMS {
            let path = format!("bin/{name}");
            machine.append(&path, format!("#!/bin/sh\n{script}\n"));
            fs::set_permissions(machine.path(&path), PermissionsExt::from_mode(0o755))
                .expect("the mode is set");
        }
        machine
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    pub fn append(&self, path: &str, text: impl AsRef<[u8]>) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().expect("it is in the root")).expect("the folder is made");
        let file = File::options().create(true).append(true).open(path);
        file.and_then(|mut file| file.write_all(text.as_ref()))
            .expect("the file is written");
    }

    pub fn read(&self, path: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(path)).unwrap_or_default()).into_owned()
    }

    /// Runs a script, and waits for it and for whatever keeps its outputs open, as cloud-init and
    /// EC2Launch do.
    pub fn run(&self, script: &str) -> Output {
        let tools = tool(if self.windows { "powershell" } else { "curl" });
        let mut command = Command::new(if self.windows {
            tools.join("pwsh")
        } else {
            "bash".into()
        });
        if self.windows {
            command
                .args(["-NoProfile", "-NonInteractive", "-File"])
                .arg(self.path("windows.ps1"));
        }
        fs::write(self.path("user-data.ps1"), script).expect("the script is written");
        let folders = [
            ("ProgramData", "ProgramData"),
            ("ProgramFiles", "Program Files"),
            ("SystemRoot", "Windows"),
        ];
        let path = [
            self.path("bin"),
            tools.clone(),
            "/usr/bin".into(),
            "/bin".into(),
        ];
        (command.arg(self.path("user-data.ps1")).env_clear())
            .envs(aws_variables(&self.services.server.endpoint()))
            .env(
                "AWS_EC2_METADATA_SERVICE_ENDPOINT",
                self.services.server.endpoint(),
            )
            .envs(folders.map(|(name, folder)| (name, self.path(folder))))
            .envs([
                ("JOINER_ROOT", self.root.path()),
                ("HOME", self.root.path()),
            ])
            .envs([
                ("DOTNET_SYSTEM_GLOBALIZATION_INVARIANT", "1"),
                ("POWERSHELL_TELEMETRY_OPTOUT", "1"),
            ])
            .envs([("POWERSHELL_UPDATECHECK", "Off"), ("TZ", "Asia/Tokyo")])
            .env("DOTNET_ROOT", tools.join("../lib/dotnet"))
            .env(
                "PATH",
                std::env::join_paths(path).expect("no folder has a colon"),
            );
        command.output().expect("the shell runs")
    }

    pub fn calls(&self) -> Vec<Call> {
        self.services.calls.lock().expect("no call panics").clone()
    }

    pub fn start_agent(&self) {
        fs::write(self.path("proc/1/comm"), "joiner-agent\n").expect("the file is written");
    }

    /// Returns whether the script that ships boot logs has run and ended.
    pub fn has_ended(&self) -> bool {
        let is_empty = |mut files: fs::ReadDir| files.next().is_none();
        self.path("ended").exists()
            || fs::read_dir(self.path("run/joiner-boot-logs")).is_ok_and(is_empty)
    }
}

impl Drop for BootingInstance {
    fn drop(&mut self) {
        self.start_agent();
        if std::thread::panicking() {
            eprintln!("{}{}", self.read("shipper.log"), self.read("dev/console"));
            std::thread::sleep(std::time::Duration::from_secs(3));
        } else if !self.calls().is_empty() {
            until("the shipper to end", || self.has_ended());
        }
    }
}
