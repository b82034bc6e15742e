//! Runs the routes of `joiner.logs.routes`.
//!
//! `compile` checks each entry and makes a [`Route`] of it. Every log that a route takes is a
//! source of its own, so that routes share no checkpoint and no failure. For each turn of such a
//! source, a `writer` builds the `record`, runs the `steps` and picks the `destination`. What is the
//! same for all lines of a log is worked out once, in its `origin`.

mod annotations;
pub(crate) mod compile;
pub(crate) mod destination;
pub(crate) mod files;
pub(crate) mod journal;
pub mod multiline;
pub(crate) mod origin;
mod parsers;
mod record;
mod steps;
mod value;
pub(crate) mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_agent_base::config::routes::step::Step;
use joiner_agent_base::config::routes::{RouteEntry, Selector};
use joiner_agent_base::config::values::Names;

use self::parsers::Parsers;
use crate::files::containers::name::LogFileName;
use crate::files::framing::Multiline;
use crate::files::listing::PathGlob;
use crate::rules::has_label;

/// A pod's labels.
pub type Labels = BTreeMap<String, String>;

/// A checked route, with its defaults and the node's names filled in.
#[derive(Debug)]
pub struct Route {
    pub entry: RouteEntry,
    pub multiline: Multiline,
    steps: Vec<Step>,
    paths: Vec<PathGlob>,
    parsers: Arc<Parsers>,
}

impl Route {
    /// Returns the key of this route's source, for the log that `log` names.
    pub(crate) fn key(&self, log: &str) -> String {
        format!("route/{}/{log}", self.entry.name)
    }

    /// Says whether the route takes a container. Returns `None` if that depends on labels which
    /// are not known.
    pub(crate) fn takes(&self, name: &LogFileName, labels: Option<&Labels>) -> Option<bool> {
        let excluding = self.entry.exclude.iter();
        let mut verdict = Some(true);
        for test in excluding
            .map(|selector| selects(selector, name, labels).map(|excluded| !excluded))
            .chain([selects(&self.entry.selector, name, labels)])
        {
            match test {
                Some(false) => return Some(false),
                Some(true) => {}
                None => verdict = None,
            }
        }
        verdict
    }

    /// Says whether the route takes a record with this text.
    pub(crate) fn takes_text(&self, text: &str) -> bool {
        let pattern = self.entry.selector.text.as_ref();
        pattern.is_none_or(|pattern| pattern.is_match(text))
    }

    /// Says whether nothing is left for the default route of a container that this one takes.
    pub(crate) fn replaces_default(&self) -> bool {
        !self.entry.copy && self.entry.selector.text.is_none()
    }

    /// Says whether a pod's labels or annotations decide if its logs are shipped.
    pub fn needs_pods(&self) -> bool {
        let mut selectors = self.entry.exclude.iter().chain([&self.entry.selector]);
        self.entry.exclude_annotation || selectors.any(|selector| !selector.labels.is_empty())
    }
}

/// Returns the part of a checkpoint's key that names the log, whatever its route.
pub(crate) fn log_of_key(key: &str) -> &str {
    let routed = key.strip_prefix("route/");
    routed
        .and_then(|rest| rest.split_once('/'))
        .map_or(key, |(_, log)| log)
}

fn selects(selector: &Selector, name: &LogFileName, labels: Option<&Labels>) -> Option<bool> {
    let has = |names: &Option<Names>, name: &str| {
        names.as_ref().is_none_or(|names| names.0.is_match(name))
    };
    let named = has(&selector.namespaces, &name.namespace)
        && has(&selector.pods, &name.pod)
        && has(&selector.containers, &name.container)
        && has(&selector.file_names, &name.file);
    if !named || selector.labels.is_empty() {
        return Some(named);
    }
    labels.map(|labels| selector.labels.iter().all(|label| has_label(labels, label)))
}
