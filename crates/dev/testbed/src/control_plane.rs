//! Runs etcd, kube-apiserver, kube-scheduler and kube-controller-manager on loopback.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use joiner_apimachinery::json::condition_status;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::serve;
use crate::{HeavyTestPermit, Process, free_port, http, http_get, tool, until};

/// A real control plane with no nodes. Its methods block, and panic on failure.
pub struct ControlPlane {
    /// The programs, in the order in which they are stopped: clients before the servers that they
    /// use.
    processes: Vec<Process>,
    bin: PathBuf,
    port: u16,
    etcd_port: u16,
    token: String,
    extra_api_flags: &'static [&'static str],
    folder: TempDir,
    _permit: Option<HeavyTestPermit>,
}

impl ControlPlane {
    /// Waits for a [`HeavyTestPermit`], then starts all four programs. Pods can be created once it
    /// returns.
    pub fn start() -> Self {
        Self::start_api_server().with_controllers()
    }

    /// Starts only etcd and kube-apiserver, which is quicker.
    pub fn start_api_server() -> Self {
        Self::start_api_server_with(&[])
    }

    /// Starts only etcd and kube-apiserver, which gets these flags too.
    pub fn start_api_server_with(flags: &'static [&'static str]) -> Self {
        Self::boot(Some(HeavyTestPermit::take()), flags)
    }

    /// Starts all four programs without taking a [`HeavyTestPermit`], for a cluster that runs for
    /// long and should not hold up tests.
    pub fn start_without_permit() -> Self {
        Self::boot(None, &[]).with_controllers()
    }

    fn boot(permit: Option<HeavyTestPermit>, extra_api_flags: &'static [&'static str]) -> Self {
        let bin = tool("kubernetes");
        let folder = TempDir::new().expect("a temporary folder");
        let token: String = std::iter::repeat_with(fastrand::alphanumeric)
            .take(32)
            .collect();
        fs::write(
            folder.path().join("tokens.csv"),
            format!("{token},admin,admin,system:masters\n"),
        )
        .expect("the token file is written");
        let mut plane = Self {
            processes: Vec::new(),
            bin,
            port: 0,
            etcd_port: 0,
            token,
            extra_api_flags,
            folder,
            _permit: permit,
        };
        let etcd_ready = |port| matches!(http_get(port, "/health"), Some((200, _)));
        let (etcd, etcd_port) = serve("etcd", |port| plane.spawn_etcd(port), etcd_ready);
        let api_ready = |port| matches!(plane.get_from(port, "/readyz"), Some((200, _)));
        let (api, port) = serve(
            "kube-apiserver",
            |port| plane.spawn_api_server(port, etcd_port),
            api_ready,
        );
        plane.processes = vec![api, etcd];
        plane.port = port;
        plane.etcd_port = etcd_port;
        plane.write_kubeconfig(&plane.kubeconfig(), &plane.token, "default");
        plane
    }

    /// Kills kube-apiserver, and starts it again after `pause`. Its watches cannot be resumed from
    /// before.
    pub fn restart_api_server(&mut self, pause: std::time::Duration) {
        self.restart(2, pause, |plane| {
            plane.spawn_api_server(plane.port, plane.etcd_port)
        });
    }

    /// Kills etcd, and starts it again on its data after `pause`.
    pub fn restart_etcd(&mut self, pause: std::time::Duration) {
        self.restart(1, pause, |plane| plane.spawn_etcd(plane.etcd_port));
    }

    fn restart(
        &mut self,
        from_last: usize,
        pause: std::time::Duration,
        spawn: impl FnOnce(&Self) -> Process,
    ) {
        let position = self.processes.len() - from_last;
        drop(self.processes.remove(position));
        std::thread::sleep(pause);
        self.processes.insert(position, spawn(self));
        until("the API server to be back", || {
            matches!(self.get_from(self.port, "/readyz"), Some((200, _)))
        });
    }

    fn spawn(&self, program: &str, flags: &[&str]) -> Process {
        let mut command = Command::new(self.bin.join(program));
        command.args(flags).current_dir(self.folder());
        Process::spawn(&mut command, &self.folder().join(format!("{program}.log")))
    }

    fn spawn_etcd(&self, port: u16) -> Process {
        self.spawn(
            "etcd",
            &[
                &format!("--data-dir=etcd-{port}"),
                &format!("--listen-client-urls=http://127.0.0.1:{port}"),
                &format!("--advertise-client-urls=http://127.0.0.1:{port}"),
                &format!("--listen-peer-urls=http://127.0.0.1:{}", free_port()),
                "--unsafe-no-fsync",
            ],
        )
    }

    fn spawn_api_server(&self, port: u16, etcd_port: u16) -> Process {
        let flags: &[&str] = &[
            &format!("--etcd-servers=http://127.0.0.1:{etcd_port}"),
            &format!("--secure-port={port}"),
            &format!("--service-account-issuer=https://127.0.0.1:{port}"),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--cert-dir=certs",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/16",
            // kube-apiserver generates this key before it reads it, so no tool is needed to
            // make one.
            "--service-account-key-file=certs/apiserver.key",
            "--service-account-signing-key-file=certs/apiserver.key",
            "--allow-privileged",
        ];
        self.spawn("kube-apiserver", &[flags, self.extra_api_flags].concat())
    }

    /// Starts a kube-scheduler with this KubeSchedulerConfiguration. It runs until it is dropped.
    pub fn spawn_scheduler(&self, mut config: Value) -> Process {
        config["clientConnection"]["kubeconfig"] = json!(self.kubeconfig());
        fs::write(self.folder().join("scheduler.json"), config.to_string())
            .expect("the configuration is written");
        self.spawn(
            "kube-scheduler",
            &["--config=scheduler.json", "--secure-port=0"],
        )
    }

    /// Removes every object of a resource from etcd in one step, whatever its finalizers. The
    /// resource is named as in etcd's keys, where Nodes are `minions`.
    pub fn wipe(&self, resource: &str) {
        // The character after the slash is the zero.
        let [key, range_end] =
            ['/', '0'].map(|last| BASE64_STANDARD.encode(format!("/registry/{resource}{last}")));
        let url = format!("http://127.0.0.1:{}/v3/kv/deleterange", self.etcd_port);
        let range = json!({"key": key, "range_end": range_end});
        let answer = http::send(|client| client.post(url).json(&range));
        assert!(matches!(answer, Some((200, _))), "{resource}: {answer:?}");
    }

    fn with_controllers(mut self) -> Self {
        let common = [
            "--kubeconfig=kubeconfig",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=200",
            "--kube-api-burst=400",
        ];
        let own = [
            "--service-account-private-key-file=certs/apiserver.key",
            "--root-ca-file=certs/apiserver.crt",
            "--flex-volume-plugin-dir=flex",
        ];
        let scheduler = self.spawn("kube-scheduler", &common);
        let manager = self.spawn("kube-controller-manager", &[&common[..], &own].concat());
        self.processes.splice(0..0, [scheduler, manager]);
        until("the default ServiceAccount", || {
            self.get("/api/v1/namespaces/default/serviceaccounts/default")
                .is_some()
        });
        self
    }

    /// Returns a temporary folder that holds the programs' logs. Tests may put their own files in
    /// it.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Returns the API server's URL, `https://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    /// Returns the administrator's kubeconfig file.
    pub fn kubeconfig(&self) -> PathBuf {
        self.folder().join("kubeconfig")
    }

    fn write_kubeconfig(&self, path: &Path, token: &str, namespace: &str) {
        let authority = self.folder().join("certs/apiserver.crt");
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "testbed",
            "clusters": [{
                "name": "testbed",
                "cluster": {"server": self.url(), "certificate-authority": authority},
            }],
            "users": [{"name": "testbed", "user": {"token": token}}],
            "contexts": [{
                "name": "testbed",
                "context": {"cluster": "testbed", "user": "testbed", "namespace": namespace},
            }],
        });
        fs::write(path, config.to_string()).expect("the kubeconfig is written");
    }

    /// Writes a kubeconfig file for a ServiceAccount that exists.
    pub fn kubeconfig_of(&self, namespace: &str, account: &str) -> PathBuf {
        let token = self.kubectl(&[
            "create",
            "token",
            account,
            "--namespace",
            namespace,
            "--duration=24h",
        ]);
        let path = self
            .folder()
            .join(format!("kubeconfig-{namespace}-{account}"));
        self.write_kubeconfig(&path, token.trim(), namespace);
        path
    }

    /// Creates a ServiceAccount in `default` that has only these ClusterRole `rules`, and returns
    /// its kubeconfig file.
    pub fn account(&self, name: &str, rules: Value) -> PathBuf {
        let rbac = "rbac.authorization.k8s.io/v1";
        let metadata = json!({"name": name});
        let items = json!([
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata},
            {"apiVersion": rbac, "kind": "ClusterRole", "metadata": metadata, "rules": rules},
            {
                "apiVersion": rbac,
                "kind": "ClusterRoleBinding",
                "metadata": metadata,
                "roleRef": {
                    "apiGroup": "rbac.authorization.k8s.io",
                    "kind": "ClusterRole",
                    "name": name,
                },
                "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": "default"}],
            },
        ]);
        self.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
        self.kubeconfig_of("default", name)
    }

    /// Connects as the administrator.
    pub async fn client(&self) -> kube::Client {
        let file = Kubeconfig::read_from(self.kubeconfig()).expect("the kubeconfig reads");
        let config =
            kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
        kube::Client::try_from(config.expect("the kubeconfig is valid")).expect("the client builds")
    }

    /// Runs kubectl as the administrator with `input` on its standard input, whatever the outcome.
    pub fn try_kubectl(&self, args: &[&str], input: &str) -> Output {
        let mut command = Command::new(self.bin.join("kubectl"));
        command
            .env("KUBECONFIG", self.kubeconfig())
            .env("KUBECACHEDIR", self.folder().join("cache"))
            .args(args);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().expect("kubectl runs");
        let mut stdin = child.stdin.take().expect("standard input is piped");
        std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input.as_bytes()));
            child.wait_with_output().expect("kubectl ends")
        })
    }

    #[track_caller]
    fn checked_kubectl(&self, args: &[&str], input: &str) -> String {
        let output = self.try_kubectl(args, input);
        assert!(
            output.status.success(),
            "kubectl {args:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Runs kubectl as the administrator, and returns what it prints. It panics if kubectl fails.
    #[track_caller]
    pub fn kubectl(&self, args: &[&str]) -> String {
        self.checked_kubectl(args, "")
    }

    /// Applies YAML or JSON.
    #[track_caller]
    pub fn apply(&self, manifests: &str) {
        self.checked_kubectl(
            &["apply", "--server-side", "--force-conflicts", "-f", "-"],
            manifests,
        );
    }

    /// Applies CRDs and waits until they are served.
    #[track_caller]
    pub fn install_crds(&self, manifests: &str) {
        self.apply(manifests);
        until("the CRDs to be established", || {
            let crds = self.list("/apis/apiextensions.k8s.io/v1/customresourcedefinitions");
            crds.iter().all(|crd| has_condition(crd, "Established"))
        });
    }

    fn get_from(&self, port: u16, path: &str) -> Option<(u16, String)> {
        http::send(|client| {
            client
                .get(format!("https://127.0.0.1:{port}{path}"))
                .bearer_auth(&self.token)
        })
    }

    /// Returns the object at an API path such as `/api/v1/nodes/a`, if there is one. This is far
    /// cheaper than kubectl.
    #[track_caller]
    pub fn get(&self, path: &str) -> Option<Value> {
        match self.get_from(self.port, path) {
            Some((200, body)) => {
                Some(serde_json::from_str(&body).expect("the API server answers JSON"))
            }
            Some((404, _)) => None,
            // The cache of a kind that was just defined is still filling.
            Some((429, _)) => {
                std::thread::sleep(std::time::Duration::from_millis(250));
                self.get(path)
            }
            other => panic!("GET {path}: {other:?}"),
        }
    }

    /// Creates, patches or deletes at an API path. An object that has gone meanwhile is no failure.
    #[track_caller]
    pub(crate) fn send(&self, method: reqwest::Method, path: &str, body: &Value) {
        let kind = if method == reqwest::Method::PATCH {
            "strategic-merge-patch+json"
        } else {
            "json"
        };
        let answer = http::send(|client| {
            let request = client
                .request(method, format!("{}{path}", self.url()))
                .bearer_auth(&self.token);
            request
                .header("content-type", format!("application/{kind}"))
                .body(body.to_string())
        });
        assert!(
            matches!(answer, Some((200..=202 | 404, _))),
            "{path}: {answer:?}"
        );
    }

    /// Returns the objects at an API path such as `/api/v1/pods?labelSelector=app%3Dweb`.
    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        match self.get(path).map(|mut list| list["items"].take()) {
            Some(Value::Array(items)) => items,
            _ => panic!("{path} is not a list"),
        }
    }
}

/// Whether an object's status has this condition as `True`.
pub fn has_condition(object: &Value, kind: &str) -> bool {
    condition_status(object, kind) == "True"
}
