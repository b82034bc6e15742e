//! Decides which pods are instrumented without an annotation.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use serde::Deserialize;

use crate::language::Language;
use crate::settings::from_json;

const SYSTEM_NAMESPACES: [&str; 3] = ["kube-system", "kube-public", "kube-node-lease"];

/// The value of `--auto-monitor-config`, which selects the workloads to instrument.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "an object"
)]
pub struct AutoMonitorConfig {
    pub(crate) monitor_all_services: bool,
    /// The languages that pods behind a Service get. An empty set means all of them.
    languages: BTreeSet<Language>,
    custom_selector: AutoAnnotationConfig,
    exclude: AutoAnnotationConfig,
    pub(crate) restart_pods: bool,
    pub(crate) dry_run: bool,
}

/// The namespaces and workloads that are listed for each language, as in
/// `--auto-annotation-config`.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct AutoAnnotationConfig(BTreeMap<Language, List>);

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
struct List {
    namespaces: Vec<String>,
    deployments: Vec<WorkloadName>,
    daemonsets: Vec<WorkloadName>,
    statefulsets: Vec<WorkloadName>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
struct WorkloadName {
    namespace: String,
    name: String,
}

impl TryFrom<String> for WorkloadName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (namespace, name) = text
            .split_once('/')
            .ok_or_else(|| format!("{text:?} is not NAMESPACE/NAME"))?;
        Ok(Self {
            namespace: namespace.into(),
            name: name.into(),
        })
    }
}

/// A workload, or one of its pods, as the selection sees it.
#[derive(Clone, Copy)]
pub(crate) struct SelectionTarget<'a> {
    pub namespace: &'a str,
    pub kind: &'a str,
    pub name: &'a str,
    /// Whether it uses the host's network, has a system priority, or runs in the agents' namespace.
    pub is_infrastructure: bool,
    pub is_behind_a_service: bool,
}

impl AutoAnnotationConfig {
    fn has(&self, language: Language, target: SelectionTarget) -> bool {
        let Some(list) = self.0.get(&language) else {
            return false;
        };
        let workloads = match target.kind {
            "Deployment" => &list.deployments[..],
            "DaemonSet" => &list.daemonsets,
            "StatefulSet" => &list.statefulsets,
            _ => &[],
        };
        list.namespaces
            .iter()
            .any(|namespace| namespace == target.namespace)
            || workloads
                .iter()
                .any(|listed| listed.namespace == target.namespace && listed.name == target.name)
    }
}

impl AutoMonitorConfig {
    pub fn with_listed(mut self, AutoAnnotationConfig(lists): AutoAnnotationConfig) -> Self {
        for (language, list) in lists {
            let own = self.custom_selector.0.entry(language).or_default();
            own.namespaces.extend(list.namespaces);
            own.deployments.extend(list.deployments);
            own.daemonsets.extend(list.daemonsets);
            own.statefulsets.extend(list.statefulsets);
        }
        self
    }

    pub(crate) fn excludes(&self, language: Language, target: SelectionTarget) -> bool {
        self.exclude.has(language, target)
    }

    pub(crate) fn selects(&self, language: Language, target: SelectionTarget) -> bool {
        let as_a_service = self.monitor_all_services
            && (self.languages.is_empty() || self.languages.contains(&language))
            && target.is_behind_a_service
            && !target.is_infrastructure
            && matches!(target.kind, "Deployment" | "DaemonSet" | "StatefulSet");
        (as_a_service || self.custom_selector.has(language, target))
            && !self.excludes(language, target)
            && !SYSTEM_NAMESPACES.contains(&target.namespace)
    }
}

impl FromStr for AutoMonitorConfig {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        from_json(text)
    }
}

impl FromStr for AutoAnnotationConfig {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        from_json(text)
    }
}
