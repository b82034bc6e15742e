//! Which log groups a configuration writes to, and which fields their records can have, for
//! `joiner migrate check`. Where that depends on the pods or on what they print, the answer is yes.

use std::collections::BTreeSet;

use joiner_agent_base::config::ConfigFile;
use joiner_agent_base::config::routes::RouteEntry;
use joiner_agent_base::config::routes::field::{FieldPath, FieldSelector};
use joiner_agent_base::config::routes::step::Step;
use joiner_agent_base::config::routes::template::{Part, Placeholder, Template};
use joiner_agent_base::host::Host;
use regex::Regex;

/// The fields with which a container's record begins.
const CONTAINER_FIELDS: [&str; 4] = ["time", "stream", "_p", "log"];
/// Each step can double the fields that a wanted one may have come from, so the search has a bound.
const MAX_ORIGINS: usize = 1000;

/// The keys that lead to a field.
type Keys = Vec<String>;

/// Says whether a record in `group` can have the JSON field `path`. An empty path asks only whether
/// anything is written there.
pub fn may_write(config: &ConfigFile, host: &Host, group: &str, path: &[String]) -> bool {
    let own = &config.joiner.logs;
    let containers = &own.containers;
    let is_on = |switch: Option<bool>| switch.unwrap_or(true);
    let is_default = |name, is_on: bool| is_on && group == host.group(name);
    let lists = &config.logs.logs_collected;
    let has_lists =
        lists.files.is_some() || lists.journald.is_some() || lists.windows_events.is_some();
    let settings = has_lists.then(|| crate::settings::LogSettings::new(config, host).ok());
    let is_listed = settings.flatten().is_some_and(|settings| {
        let files = settings.files.iter().map(|input| &*input.group);
        let channels = settings
            .channels
            .iter()
            .map(|it| &*it.destination.log_group_name);
        let journals = settings
            .journals
            .iter()
            .filter_map(|(input, _)| match input {
                crate::journal::JournalInput::Units { destination, .. } => {
                    Some(&*destination.log_group_name)
                }
                _ => None,
            });
        files.chain(channels).chain(journals).any(|it| it == group)
    });
    let by_route = |route: &RouteEntry| {
        let mut names = route.log_group_name.0.iter();
        (is_on(containers.enabled) || !route.reads_containers())
            && names.any(|template| may_become(template, host, group))
            && route_may_have(config, route, path)
    };
    is_listed
        || is_default("dataplane", own.dataplane.is_on(host.windows))
        || is_default("host", own.host.is_on(host.windows))
        || is_on(containers.enabled)
            && is_default("application", is_on(containers.default_route))
            && default_record_may_have(config, path)
        || own.routes.iter().any(by_route)
}

fn may_become(template: &Template, host: &Host, group: &str) -> bool {
    let pattern = template.0.iter().map(|part| match part {
        Part::Text(text) => regex::escape(text),
        Part::Placeholder(Placeholder::Host(name)) if name == "{cluster_name}" => {
            regex::escape(&host.cluster)
        }
        Part::Placeholder(_) => ".+".to_owned(),
    });
    let pattern = format!("^{}$", String::from_iter(pattern));
    Regex::new(&pattern).is_ok_and(|pattern| pattern.is_match(group))
}

fn kubernetes_may_have(inner: &[String], labels: bool, annotations: bool) -> bool {
    match inner.first().map(String::as_str) {
        Some("labels") => labels,
        Some("annotations") => annotations,
        _ => true,
    }
}

fn default_record_may_have(config: &ConfigFile, path: &[String]) -> bool {
    let containers = &config.joiner.logs.containers;
    let Some((top, inner)) = path.split_first() else {
        return true;
    };
    match top.as_str() {
        "kubernetes" => kubernetes_may_have(inner, containers.add_labels, false),
        "log_processed" => containers.parse_json.unwrap_or(true),
        _ => inner.is_empty() && CONTAINER_FIELDS.contains(&top.as_str()),
    }
}

fn route_may_have(config: &ConfigFile, route: &RouteEntry, path: &[String]) -> bool {
    let Some(top) = path.first() else {
        return true;
    };
    if route.log_key.is_some() {
        return is_the_programs(top);
    }
    let reads_containers = route.reads_containers();
    if route.steps.is_none() && reads_containers {
        return default_record_may_have(config, path);
    }
    let steps = route.steps.as_deref().unwrap_or_default();
    let Some(origins) = origins(steps, [path.to_vec()].into()) else {
        return true;
    };
    origins.iter().any(|keys| match &keys[..] {
        [_] if route.journal.is_some() => true,
        [key] if reads_containers && !route.raw_lines => CONTAINER_FIELDS.contains(&key.as_str()),
        [key] => key == "log",
        _ => false,
    })
}

/// Says whether a program may print this key in its own JSON.
fn is_the_programs(key: &str) -> bool {
    key != "kubernetes"
}

/// Says whether one path is the other, or lies inside it.
fn overlap(one: &[String], other: &[String]) -> bool {
    one.iter().zip(other).all(|(a, b)| a == b)
}

fn covers(selector: &FieldSelector, keys: &[String]) -> bool {
    let inside = keys.strip_prefix(&selector.parent[..]);
    inside.is_some_and(|inside| inside.first().is_some_and(|key| selector.picks(key)))
}

/// Walks the steps backwards, and returns the fields before them that may become one of `wanted`.
/// Returns `None` if the steps themselves may write one.
fn origins(steps: &[Step], mut wanted: BTreeSet<Keys>) -> Option<BTreeSet<Keys>> {
    for step in steps.iter().rev() {
        if let Step::If(choice) = step {
            let mut either = origins(&choice.then, wanted.clone())?;
            either.extend(origins(&choice.otherwise, wanted)?);
            wanted = either;
        } else {
            let before = wanted.into_iter().map(|keys| before_step(step, keys));
            let before: Vec<_> = before.collect::<Option<_>>()?;
            wanted = before.into_iter().flatten().collect();
        }
        if wanted.len() > MAX_ORIGINS {
            return None;
        }
    }
    Some(wanted)
}

fn before_step(step: &Step, keys: Keys) -> Option<Vec<Keys>> {
    let touches = |field: &FieldPath| overlap(&keys, field.keys());
    let mut sources = Vec::new();
    let mut stays = true;
    match step {
        Step::Parse(parse) => {
            let into = parse.into.as_ref();
            if into.map_or(is_the_programs(&keys[0]), touches) {
                return None;
            }
        }
        Step::AddKubernetes(added) if keys[0] == "kubernetes" => {
            if kubernetes_may_have(&keys[1..], added.labels, added.annotations) {
                return None;
            }
            stays = false;
        }
        Step::Set(fields) | Step::Add(fields) if fields.keys().any(touches) => return None,
        Step::Nest(nest) if touches(&nest.under) => return None,
        Step::Nest(nest) => stays = !nest.fields.iter().any(|it| covers(it, &keys)),
        Step::Remove(fields) => stays = !fields.iter().any(|it| covers(it, &keys)),
        Step::Keep(fields) => {
            let mut fields = fields.iter();
            stays = fields.any(|it| covers(it, &keys) || it.parent.starts_with(&keys));
        }
        Step::Rename(transfer) | Step::Copy(transfer) => {
            if touches(&transfer.to) {
                let inner = keys.get(transfer.to.keys().len()..).unwrap_or_default();
                sources.push([transfer.from.keys(), inner].concat());
            }
            stays = matches!(step, Step::Copy(_)) || !keys.starts_with(transfer.from.keys());
        }
        Step::Lift(lift) => {
            if let Some(bare) = keys[0].strip_prefix(&lift.add_prefix) {
                for key in [bare.to_owned(), format!("{}{bare}", lift.remove_prefix)] {
                    sources.push([lift.field.keys(), &[key], &keys[1..]].concat());
                }
            }
            stays = !keys.starts_with(lift.field.keys());
        }
        _ => {}
    }
    sources.extend(stays.then_some(keys));
    Some(sources)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn has(logs: &Value, group: &str, path: &str) -> bool {
        let text = json!({"joiner": {"logs": logs}}).to_string();
        let host = Host {
            cluster: "c".into(),
            ..Host::default()
        };
        let path: Vec<_> = path.split_terminator('.').map(str::to_owned).collect();
        may_write(&ConfigFile::parse(&text).unwrap().0, &host, group, &path)
    }

    #[test]
    fn the_default_record_has_labels_only_on_request() {
        let group = "/aws/containerinsights/c/application";
        let labelled = json!({"containers": {"add_labels": true}});
        assert!(has(&json!({}), group, "log_processed.level"));
        assert!(has(&json!({}), group, "kubernetes.pod_name"));
        assert!(!has(&json!({}), group, "kubernetes.labels.app"));
        assert!(!has(&json!({}), group, "level"));
        assert!(has(&labelled, group, "kubernetes.labels.app"));
        let off = json!({"containers": {"default_route": false}});
        assert!(!has(&off, group, ""));
    }

    #[test]
    fn a_field_is_followed_through_the_steps() {
        let logs = json!({"routes": [{
            "name": "apps",
            "log_group_name": "/eks/{cluster_name}/{namespace}",
            "log_stream_name": "{pod}",
            "steps": [
                {"parse": {"into": "data"}},
                {"add_kubernetes": {"labels": true}},
                {"lift": {"field": "kubernetes", "add_prefix": "k_"}},
                {"rename": {"from": "log", "to": "message"}},
                {"remove": ["stream"]},
            ],
        }]});
        for path in ["", "data.level", "k_labels.app", "message", "time"] {
            assert!(has(&logs, "/eks/c/shop", path), "{path}");
        }
        for path in ["level", "kubernetes.host", "k_annotations", "log", "stream"] {
            assert!(!has(&logs, "/eks/c/shop", path), "{path}");
        }
        assert!(!has(&logs, "/eks/other/shop", ""));
    }
}
