//! `joiner migrate check`: whether Joiner can take over from Karpenter and the CloudWatch stack.

mod addresses;
mod alarm_metrics;
mod alarms;
mod carried;
mod chart;
mod cloudwatch;
mod cloudwatch_agent;
mod container;
mod fluent_bit;
mod foreign_values;
mod hazards;
mod installation;
mod kops;
mod mounted_file;
mod release;
mod repack;
mod scrape_secrets;
mod stack;
mod startup_taints;
mod switch;
mod telemetry;
mod unsupported;
mod values;
mod version;
mod xray_daemon;

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_apimachinery::json::{items, name, text};
use joiner_engine::Index;
use joiner_model::{Catalog, Object, Settings, Timestamp};
use serde::Serialize;
use serde_json::Value;

pub use alarms::Monitors;
pub use chart::overlay;
pub use cloudwatch::CloudWatchComponent;
pub use installation::Installation;
pub use release::{ReleaseName, current_release};
pub use repack::RepackEstimate;

/// How serious a finding is. The most serious sorts first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Severity {
    /// The user must fix this before switching.
    Blocker,
    Warning,
    Note,
}

/// One thing that the user should know or do before switching to Joiner.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct MigrationFinding {
    pub severity: Severity,
    /// A stable identifier, such as `karpenter-version`.
    pub id: &'static str,
    pub message: String,
    /// The steps that fix it, in order.
    pub steps: Vec<String>,
}

impl MigrationFinding {
    fn new(severity: Severity, id: &'static str, message: impl Into<String>) -> Self {
        Self {
            severity,
            id,
            message: message.into(),
            steps: Vec::new(),
        }
    }

    fn with_step(mut self, step: impl Into<String>) -> Self {
        self.steps.push(step.into());
        self
    }
}

/// The answer of `joiner migrate check`.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MigrationReport {
    /// No finding is a blocker.
    pub ready: bool,
    pub karpenter: Option<Installation>,
    pub cloud_watch: Vec<CloudWatchComponent>,
    pub findings: Vec<MigrationFinding>,
    pub repack: Option<RepackEstimate>,
    /// The values with which to install Joiner's chart, with any password masked.
    pub values: Value,
    /// The same values with their passwords, for a file.
    #[serde(skip)]
    pub whole_values: Value,
}

/// The cluster to check, as it was listed or dumped.
pub struct MigrationInput {
    /// The raw objects that [`needs_raw_json`] picks.
    pub objects: Vec<Value>,
    pub records: Vec<Object>,
    /// The error of each object that could not be decoded into a record.
    pub unread: Vec<String>,
    pub settings: Settings,
    pub catalog: Catalog,
    /// The values that the user will install, if they are not those that the check works out.
    pub chosen_values: Option<Value>,
    /// The account's alarms and metric filters, if they were read.
    pub monitors: Option<Monitors>,
}

/// Whether the check needs this object's raw JSON.
pub fn needs_raw_json(object: &Value) -> bool {
    match kind(object) {
        "CustomResourceDefinition" => !version::ours_like(object).is_null(),
        "Deployment" | "DaemonSet" | "StatefulSet" | "AmazonCloudWatchAgent" => true,
        "ConfigMap" | "Service" | "ServiceAccount" | "Namespace" => true,
        "Secret" => release::is_deployed_release(object),
        _ if addresses::is_top_workload(object) => true,
        // NodeClaims are many, and for v1 their decoded records are enough.
        "NodeClaim" => object["apiVersion"] != "karpenter.sh/v1",
        "CapacityBuffer" => true,
        _ => text(&object["apiVersion"]).starts_with("karpenter."),
    }
}

pub fn check(cluster: MigrationInput, now: Timestamp) -> MigrationReport {
    let MigrationInput {
        objects,
        mut records,
        unread,
        mut settings,
        catalog,
        chosen_values,
        monitors,
    } = cluster;
    // Sorting makes the result independent of the input's order. Of an object that is given twice,
    // the last copy counts.
    let key = |object: &Value| {
        [kind(object), namespace_or_default(object), name(object)].map(str::to_owned)
    };
    let by_key: BTreeMap<_, _> = objects
        .into_iter()
        .map(|object| (key(&object), object))
        .collect();
    let objects: Vec<_> = by_key.into_values().collect();
    let mut found = installation::find(&objects);
    let other_installations = found.split_off(found.len().min(1));
    let karpenter = found.pop();
    karpenter
        .iter()
        .for_each(|karpenter| karpenter.copy_settings_to(&mut settings));
    repack::opt_in(&mut records);
    let index = Index::of(Arc::new(catalog), Arc::new(settings), records);
    let components = cloudwatch::find(&objects);

    let mut findings = version::findings(karpenter.as_ref(), &objects, &index);
    // The objects of an older Karpenter mean something else, so they are not checked any further.
    let is_readable = !findings
        .iter()
        .any(|finding| finding.id == version::TOO_OLD);
    if is_readable {
        findings.extend(unsupported::objects(&objects, &unread, &index));
        findings.extend(karpenter.as_ref().and_then(kops::finding));
        findings.extend(karpenter.iter().flat_map(unsupported::settings));
        findings.extend(hazards::findings(
            karpenter.as_ref(),
            &other_installations,
            &objects,
            &index,
            now,
        ));
    }
    findings.extend(cloudwatch::findings(&components, &index));

    let stored = release::stored_values(&objects);
    findings.extend((chosen_values.as_ref().or(stored.as_ref())).and_then(foreign_values::finding));
    let is_installed = release::joiner_workloads(&objects).next().is_some();
    let installed =
        is_installed.then(|| stored.unwrap_or_else(|| release::running_values(&objects)));
    let own = [&chosen_values, &installed].map(|it| it.as_ref().map(chart::ChartValues::new));
    let option = |flag| karpenter.as_ref().and_then(|it| it.option(flag));
    let named = own.iter().flatten().find_map(|it| it.cluster_name());
    let nodes_region = || {
        let mut nodes = index.nodes();
        nodes.find_map(|node| node.labels.get("topology.kubernetes.io/region"))
    };
    let input = switch::SwitchInput {
        cluster: stack::Cluster {
            name: option("cluster-name").or(named).map(str::to_owned),
            region: (nodes_region().map(ToString::to_string))
                .or(option("aws-region").map(str::to_owned)),
        },
        installed: installed.as_ref(),
        chosen: chosen_values.as_ref(),
        monitors: monitors.as_ref(),
    };
    let (agent_values, of_stack) = switch::check(&objects, input);
    findings.extend(of_stack);
    let mut values = values::values(karpenter.as_ref(), own[1].as_ref(), &objects);
    carried::add(&mut values, &agent_values);
    findings.sort_by_key(|finding| finding.severity);
    let mut shown_values = switch::without_secrets(&values);
    if let Some(scraping) = shown_values.pointer_mut("/agent/prometheus") {
        scrape_secrets::hide(scraping);
    }
    MigrationReport {
        ready: findings
            .iter()
            .all(|finding| finding.severity != Severity::Blocker),
        repack: if is_readable {
            repack::estimate(&index, now)
        } else {
            None
        },
        values: shown_values,
        whole_values: values,
        karpenter,
        cloud_watch: components,
        findings,
    }
}

impl MigrationReport {
    /// Whether Karpenter must be upgraded first. Objects that cannot be read are then expected.
    pub fn needs_upgrade(&self) -> bool {
        self.findings
            .iter()
            .any(|finding| finding.id == version::TOO_OLD)
    }
}

fn kind(object: &Value) -> &str {
    text(&object["kind"])
}

/// Returns the namespace. A manifest that names none is taken to be in `default`.
fn namespace_or_default(object: &Value) -> &str {
    object["metadata"]["namespace"]
        .as_str()
        .unwrap_or("default")
}

fn of_kind<'a>(objects: &'a [Value], wanted: &'a str) -> impl Iterator<Item = &'a Value> {
    objects.iter().filter(move |object| kind(object) == wanted)
}

/// Returns the Helm release that an object belongs to. kOps keeps the labels of the charts that its
/// addons were made from, but makes no release.
fn release(object: &Value) -> Option<&str> {
    if kops::manages(object) {
        return None;
    }
    let metadata = &object["metadata"];
    let by_helm = metadata["annotations"]["meta.helm.sh/release-name"].as_str();
    by_helm.or(metadata["labels"]["app.kubernetes.io/instance"].as_str())
}

/// Lists the first three names, and says how many more there are.
fn list_first_few<T: AsRef<str>>(names: &[T]) -> String {
    let first: Vec<_> = names.iter().take(3).map(AsRef::as_ref).collect();
    let first = first.join(", ");
    if names.len() > 3 {
        format!("{first} and {} more", names.len() - 3)
    } else {
        first
    }
}
