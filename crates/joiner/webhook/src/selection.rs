//! Which pods are instrumented without an annotation.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use serde::Deserialize;

use crate::language::Language;
use crate::settings::from_json;

const SYSTEM_NAMESPACES: [&str; 3] = ["kube-system", "kube-public", "kube-node-lease"];

/// `--auto-monitor-config`
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "an object")]
pub struct Selection {
    pub(crate) monitor_all_services: bool,
    /// Those that pods behind a Service get. Empty means all.
    languages: BTreeSet<Language>,
    custom_selector: Lists,
    exclude: Lists,
    pub(crate) restart_pods: bool,
    pub(crate) dry_run: bool,
}

/// `--auto-annotation-config`
#[derive(Debug, Clone, Default, Deserialize)]
pub struct Lists(BTreeMap<Language, List>);

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
struct List {
    namespaces: Vec<String>,
    deployments: Vec<Qualified>,
    daemonsets: Vec<Qualified>,
    statefulsets: Vec<Qualified>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
struct Qualified {
    namespace: String,
    name: String,
}

impl TryFrom<String> for Qualified {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (namespace, name) = text.split_once('/').ok_or_else(|| format!("{text:?} is not NAMESPACE/NAME"))?;
        Ok(Self { namespace: namespace.into(), name: name.into() })
    }
}

/// A workload, or a pod of it.
#[derive(Clone, Copy)]
pub(crate) struct Candidate<'a> {
    pub namespace: &'a str,
    pub kind: &'a str,
    pub name: &'a str,
    /// It uses the host's network, has a system priority, or runs beside the agents.
    pub is_infrastructure: bool,
    pub is_behind_a_service: bool,
}

impl Lists {
    fn has(&self, language: Language, candidate: Candidate) -> bool {
        let Some(list) = self.0.get(&language) else { return false };
        let workloads = match candidate.kind {
            "Deployment" => &list.deployments[..],
            "DaemonSet" => &list.daemonsets,
            "StatefulSet" => &list.statefulsets,
            _ => &[],
        };
        list.namespaces.iter().any(|namespace| namespace == candidate.namespace)
            || workloads.iter().any(|listed| listed.namespace == candidate.namespace && listed.name == candidate.name)
    }
}

impl Selection {
    pub fn with_listed(mut self, Lists(lists): Lists) -> Self {
        for (language, list) in lists {
            let own = self.custom_selector.0.entry(language).or_default();
            own.namespaces.extend(list.namespaces);
            own.deployments.extend(list.deployments);
            own.daemonsets.extend(list.daemonsets);
            own.statefulsets.extend(list.statefulsets);
        }
        self
    }

    pub(crate) fn excludes(&self, language: Language, candidate: Candidate) -> bool {
        self.exclude.has(language, candidate)
    }

    pub(crate) fn selects(&self, language: Language, candidate: Candidate) -> bool {
        let as_a_service = self.monitor_all_services
            && (self.languages.is_empty() || self.languages.contains(&language))
            && candidate.is_behind_a_service
            && !candidate.is_infrastructure
            && matches!(candidate.kind, "Deployment" | "DaemonSet" | "StatefulSet");
        (as_a_service || self.custom_selector.has(language, candidate))
            && !self.excludes(language, candidate)
            && !SYSTEM_NAMESPACES.contains(&candidate.namespace)
    }
}

impl FromStr for Selection {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        from_json(text)
    }
}

impl FromStr for Lists {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        from_json(text)
    }
}
