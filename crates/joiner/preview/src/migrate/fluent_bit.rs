//! Carries a Fluent Bit over: the files in its container, and the nodes that it runs on.

use std::collections::BTreeMap;

use joiner_apimachinery::json::entries;
use joiner_fluent_bit::{self as fluent_bit, Finding, Shipper, harmless_part};
use joiner_model::secrets::MASK;
use serde_json::{Value, json};

use super::Severity::{Blocker, Note, Warning};
use super::carried::{Carried, add};
use super::cloudwatch_agent::log_mount;
use super::container::{Container, Variable};
use super::mounted_file::MountedFile;
use super::stack::Cluster;
use super::{MigrationFinding, items, kind, name, namespace_or_default, text};

const CONFIG: &str = "fluent-bit-config";
pub(super) const NODES: &str = "fluent-bit-nodes";

const OS_LABELS: [&str; 2] = ["kubernetes.io/os", "beta.kubernetes.io/os"];
/// Charts use these to keep a DaemonSet off nodes where it cannot run.
const PLATFORM_LABELS: [&str; 2] = ["eks.amazonaws.com/compute-type", "kubernetes.io/arch"];

pub(super) fn convert(container: &Container, cluster: &Cluster) -> Carried {
    let files = container.files().iter();
    let files = files.map(|(path, file)| (path.as_str(), file.text.as_str()));
    let files: BTreeMap<_, _> = files.collect();
    let selector = &container.pod["nodeSelector"];
    let conversion = if OS_LABELS.iter().any(|key| selector[key] == "windows") {
        (!files.is_empty()).then(|| fluent_bit::convert_windows(&files))
    } else {
        let object = container.object;
        fluent_bit::convert(&Shipper {
            name: &format!("{}.{}", namespace_or_default(object), name(object)),
            command: container.command_line(),
            files,
            variable: &|name| variable(container, name),
            node_path: &|path| container.host_path(path),
            region: cluster.region.as_deref(),
        })
    };
    let Some(conversion) = conversion else {
        let mut carried = Carried::not_found(container);
        // With nothing mounted it can read no log of its node, so the switch loses none.
        if items(&container.spec["volumeMounts"]).next().is_none() {
            (carried.findings.iter_mut()).for_each(|finding| finding.severity = Warning);
        }
        return carried;
    };
    let mut findings = quote(container, &conversion.findings);
    if !conversion.config.is_null() {
        findings.extend(fewer_nodes(container));
    }
    let mut values = Value::Null;
    for route in items(&conversion.config["joiner"]["logs"]["routes"]) {
        let mounts = items(&route["files"]["paths"]).map(|path| log_mount(text(path)));
        for mount in mounts.filter(|mount| !mount.is_null()) {
            add(&mut values, &json!({"agent": mount}));
        }
    }
    Carried {
        config: conversion.config,
        values,
        findings,
    }
}

fn variable(container: &Container, name: &str) -> Option<fluent_bit::Variable> {
    use fluent_bit::Variable::{Hidden, NodeAddress, NodeName, PodName, Text};

    // The runtime sets this variable, so no Secret that the pod takes whole is likely to.
    if name == "HOSTNAME" && !container.variables().contains_key(name) {
        let on_host = container.pod["hostNetwork"] == true;
        return Some(if on_host { NodeName } else { PodName });
    }
    Some(match container.variable(name)? {
        Variable::Text(text) => Text(text),
        Variable::Field(path) => match path.as_str() {
            "spec.nodeName" => NodeName,
            "status.hostIP" => NodeAddress,
            "metadata.name" => PodName,
            "metadata.namespace" => Text(namespace_or_default(container.object).to_owned()),
            _ => Hidden,
        },
        Variable::Hidden => Hidden,
    })
}

/// Makes findings that quote the harmless part of their lines.
fn quote(container: &Container, findings: &[Finding]) -> Vec<MigrationFinding> {
    let masked = |file: &MountedFile| {
        let lines = file.text.lines().map(|line| match harmless_part(line) {
            whole if whole == line.trim() => whole.to_owned(),
            start => format!("{start} {MASK}"),
        });
        MountedFile {
            origin: file.origin.clone(),
            text: lines.collect::<Vec<_>>().join("\n"),
        }
    };
    let files = container.files().iter();
    let files: BTreeMap<_, _> = files.map(|(path, it)| (&**path, masked(it))).collect();
    let finding = |it: &Finding| {
        let severity = match it.severity {
            fluent_bit::Severity::Blocker => Blocker,
            fluent_bit::Severity::Warning => Warning,
            fluent_bit::Severity::Note => Note,
        };
        let place = it.line.as_ref();
        match place.and_then(|line| Some((files.get(&*line.file)?, line.number))) {
            Some((file, number)) => file.finding(severity, CONFIG, number, &it.message),
            None => {
                let message = format!("{}: {}", container.workload(), it.message);
                MigrationFinding::new(severity, CONFIG, message)
            }
        }
    };
    findings.iter().map(finding).collect()
}

/// Finds what keeps Fluent Bit off some nodes. The agent runs on all, so their pods would start to
/// ship.
fn fewer_nodes(container: &Container) -> Option<MigrationFinding> {
    let pod = container.pod;
    let required =
        &pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let terms = items(&required["nodeSelectorTerms"]);
    let by_affinity = terms.flat_map(|term| items(&term["matchExpressions"]));
    let by_selector = entries(&pod["nodeSelector"]).map(|(key, _)| key.as_str());
    let mut labels = by_selector.chain(by_affinity.map(|it| text(&it["key"])));
    let chosen_by = labels.find(|key| !OS_LABELS.contains(key) && !PLATFORM_LABELS.contains(key));
    let tolerates_all = items(&pod["tolerations"]).any(|it| {
        let has_any_key = it["operator"] == "Exists" && text(&it["key"]).is_empty();
        has_any_key && ["", "NoSchedule"].contains(&text(&it["effect"]))
    });
    let (severity, only, step) = match chosen_by {
        _ if kind(container.object) != "DaemonSet" => return None,
        Some(label) => (
            Blocker,
            format!("chosen by the label {label}"),
            "set agent.nodeSelector or agent.affinity, or let those pods ship, and check your \
             choice with --with-values",
        ),
        None if tolerates_all => return None,
        None => (
            Warning,
            "whose taints it tolerates".to_owned(),
            "if there are such nodes and they must stay silent, set agent.tolerations",
        ),
    };
    let message = format!(
        "{} runs only on nodes {only}, so the pods of other nodes would start to ship logs",
        container.workload()
    );
    Some(MigrationFinding::new(severity, NODES, message).with_step(step))
}
