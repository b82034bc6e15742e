//! Runs a pod's first container as a process, with its arguments, variables, volumes and
//! ServiceAccount token.

use std::collections::BTreeMap;
use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;

use joiner_apimachinery::json::{items, text};
use serde_json::Value;

use super::{Kubelets, loopback_address};
use crate::{Process, aws_variables, http};

/// The process that stands for a pod's first container.
pub(super) struct ContainerProcess {
    pub name: String,
    pub process: Process,
    pub stopping: bool,
    address: Ipv4Addr,
    spec: Value,
}

impl ContainerProcess {
    /// Starts the container, or returns `None` while a ConfigMap that it mounts is missing.
    pub fn start(kubelets: &Kubelets, pod: &Value) -> Option<Self> {
        let spec = &pod["spec"]["containers"][0];
        let name = text(&pod["metadata"]["name"]);
        let host = kubelets.address(text(&pod["spec"]["nodeName"]));
        let address = if pod["spec"]["hostNetwork"] == true {
            host
        } else {
            loopback_address()
        };
        let root = kubelets
            .plane
            .folder()
            .join("pods")
            .join(text(&pod["metadata"]["uid"]));
        mount_volumes(kubelets, pod, &root)?;

        let variables = variables(pod, host, address);
        let image = text(&spec["image"])
            .rsplit('/')
            .next()
            .and_then(|name| name.split(':').next());
        let mut command = Command::new(kubelets.programs.join(image.unwrap_or_default()));
        command.args(
            items(&spec["args"])
                .map(|argument| localise(kubelets, text(argument), &variables, &root)),
        );
        let account = text(&pod["spec"]["serviceAccountName"]);
        let kubeconfig = kubelets
            .plane
            .kubeconfig_of(text(&pod["metadata"]["namespace"]), account);
        fs::copy(kubeconfig, root.join("kubeconfig")).expect("the kubeconfig is copied");
        command
            .env_clear()
            .envs(aws_variables("http://127.0.0.1:9"))
            .env("KUBECONFIG", root.join("kubeconfig"));
        command
            .env("HOSTNAME", name)
            .env("BIND_ADDRESS", address.to_string())
            .envs(variables);
        let process = Process::spawn(&mut command, &root.join("log"));
        Some(Self {
            name: name.to_owned(),
            process,
            stopping: false,
            address,
            spec: spec.clone(),
        })
    }

    pub fn get(&self, port: &str, path: &str) -> Option<(u16, String)> {
        let port =
            &items(&self.spec["ports"]).find(|declared| declared["name"] == port)?["containerPort"];
        http::send(|client| client.get(format!("http://{}:{port}{path}", self.address)))
    }

    pub fn passes_its_probes(&self) -> bool {
        ["startupProbe", "livenessProbe", "readinessProbe"]
            .iter()
            .all(|probe| {
                let request = &self.spec[probe]["httpGet"];
                matches!(
                    self.get(text(&request["port"]), text(&request["path"])),
                    Some((200, _))
                )
            })
    }
}

impl Drop for ContainerProcess {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "the end of the log of {}:\n{}",
                self.name,
                self.process.log_tail(30)
            );
        }
    }
}

fn variables(pod: &Value, host: Ipv4Addr, address: Ipv4Addr) -> BTreeMap<String, String> {
    let value = |variable: &Value| match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
        None => text(&variable["value"]).to_owned(),
        Some("status.hostIP") => host.to_string(),
        Some("status.podIP") => address.to_string(),
        Some(path) => text(path.split('.').fold(pod, |value, key| &value[key])).to_owned(),
    };
    let all = items(&pod["spec"]["containers"][0]["env"]);
    all.map(|variable| (text(&variable["name"]).to_owned(), value(variable)))
        .collect()
}

/// Expands `$(NAME)` in an argument, moves a path under the pod's root, and points the URL of any
/// Service at the first node.
fn localise(
    kubelets: &Kubelets,
    argument: &str,
    variables: &BTreeMap<String, String>,
    root: &Path,
) -> String {
    let expand = |argument: String, (name, value): (_, &String)| {
        argument.replace(&format!("$({name})"), value)
    };
    let argument = variables.iter().fold(argument.to_owned(), expand);
    if let Some((flag, path)) = argument.split_once("=/") {
        return format!("{flag}={}", root.join(path).display());
    }
    match (
        argument.split_once("://"),
        argument.split_once(".svc:"),
        kubelets.nodes.values().next(),
    ) {
        (Some((start, _)), Some((_, port)), Some(first)) => format!("{start}://{first}:{port}"),
        _ => argument,
    }
}

fn mount_volumes(kubelets: &Kubelets, pod: &Value, root: &Path) -> Option<()> {
    let mut links = Vec::new();
    for mount in items(&pod["spec"]["containers"][0]["volumeMounts"]) {
        let volume =
            items(&pod["spec"]["volumes"]).find(|volume| volume["name"] == mount["name"])?;
        links.push((
            fill(kubelets, pod, volume, root)?,
            root.join(text(&mount["mountPath"]).trim_start_matches('/')),
        ));
    }
    for (folder, link) in links {
        fs::create_dir_all(link.parent()?).expect("the folder is made");
        std::os::unix::fs::symlink(folder, link).expect("the volume is linked");
    }
    Some(())
}

/// Creates a volume's folder with its files, and returns it.
fn fill(kubelets: &Kubelets, pod: &Value, volume: &Value, root: &Path) -> Option<PathBuf> {
    let folder = match volume["hostPath"]["path"].as_str() {
        Some(path) => kubelets.host_path(text(&pod["spec"]["nodeName"]), path),
        None => root.join("volumes").join(text(&volume["name"])),
    };
    fs::create_dir_all(&folder).expect("the folder is made");
    if let Some(name) = volume["configMap"]["name"].as_str() {
        let namespace = text(&pod["metadata"]["namespace"]);
        let map = kubelets
            .plane
            .get(&format!("/api/v1/namespaces/{namespace}/configmaps/{name}"))?;
        for (file, content) in map["data"].as_object()? {
            fs::write(folder.join(file), text(content)).expect("the file is written");
        }
    }
    Some(folder)
}
