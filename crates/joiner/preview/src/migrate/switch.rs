//! The CloudWatch half of the check: the values that carry the old stack over, and what would break
//! with them.

use joiner_diagnose_logs::{MASK, sounds_secret};
use serde_json::{Value, json};

use super::Severity::{Blocker, Note, Warning};
use super::addresses::OldAddresses;
use super::alarms::{Comparison, Monitors};
use super::carried::{NOT_FOUND, add};
use super::chart::ChartValues;
use super::container::ConfigMaps;
use super::stack::{Cluster, OldStack};
use super::telemetry::Telemetry;
use super::{MigrationFinding, fluent_bit, items, startup_taints, text};

/// What the comparison takes beside the cluster's objects.
pub(super) struct SwitchInput<'a> {
    pub cluster: Cluster,
    /// The values of a Joiner that is installed already.
    pub installed: Option<&'a Value>,
    /// Values that the user wants checked, in place of those that are worked out.
    pub chosen: Option<&'a Value>,
    pub monitors: Option<&'a Monitors>,
}

/// Returns the chart values for the agents, and the findings.
pub(super) fn check(objects: &[Value], input: SwitchInput) -> (Value, Vec<MigrationFinding>) {
    let config_maps = ConfigMaps::of(objects);
    let stack = OldStack::find(objects, &config_maps, input.cluster);
    let addresses = OldAddresses::find(&stack, objects);
    let cluster = stack.cluster_name.as_deref().unwrap_or("any");
    let installed = input.installed.map(ChartValues::new);
    let mut values = stack.values(installed.as_ref());
    if let Ok(carried) = Telemetry::new(&values, cluster) {
        let kept = addresses.kept_services(&carried);
        if !kept.is_empty() {
            add(&mut values, &json!({"agent": {"services": kept}}));
        }
    }
    if let Some(installed) = input.installed {
        keep_list_entries(&mut values, installed);
    }

    let mut findings = stack.carried.findings.clone();
    if input.chosen.is_some() {
        // The user's own values stand in for a configuration that cannot be read, and say on
        // which nodes the agent runs.
        let unread = findings
            .iter_mut()
            .filter(|it| [NOT_FOUND, fluent_bit::NODES].contains(&it.id));
        unread.for_each(|finding| finding.severity = Warning);
    }
    findings.extend(startup_taints::findings(&stack, objects));
    let new = match Telemetry::new(input.chosen.unwrap_or(&values), cluster) {
        Ok(new) => new,
        Err(why) => {
            let message = format!("the agent would refuse agent.config: {why}");
            findings.push(MigrationFinding::new(Blocker, "agent-config", message));
            return (values, findings);
        }
    };
    findings.extend(addresses.findings(objects, &config_maps, &new));
    match input.monitors {
        Some(_) if stack.cluster_name.is_none() => {
            let message = "no alarm was checked, since the cluster's name is not known";
            let finding = MigrationFinding::new(Blocker, "alarms-unchecked", message);
            findings.push(finding.with_step("give settings.clusterName with --with-values"));
        }
        Some(monitors) => {
            let old = Telemetry::of_share(&stack.carried.config, &stack.carried.values, cluster);
            let is_on = |signal| installed.as_ref().is_some_and(|it| it.is_on(signal));
            let comparison = Comparison {
                stack: &stack,
                addresses: &addresses,
                old: old.as_ref(),
                new: &new,
                is_switched: is_on("containerInsights"),
                ships_logs: is_on("containerLogs"),
            };
            findings.extend(comparison.findings(monitors));
        }
        None if stack.programs.is_empty() => {}
        None => {
            let message = "alarms and metric filters were not checked; add --from-account";
            findings.push(MigrationFinding::new(Note, "alarms-unchecked", message));
        }
    }
    (values, findings)
}

/// Helm replaces a list as a whole, so the release's own entries are repeated in the new values.
fn keep_list_entries(values: &mut Value, installed: &Value) {
    for list in [
        "env",
        "services",
        "linux/extraVolumes",
        "linux/extraVolumeMounts",
    ] {
        let pointer = format!("/agent/{list}");
        let earlier = items(installed.pointer(&pointer).unwrap_or(&Value::Null));
        let is_same =
            |a: &Value, b: &Value| ["name", "namespace"].iter().all(|key| a[key] == b[key]);
        let missing = |now: &[Value]| {
            let missing = earlier.filter(|old| !now.iter().any(|new| is_same(old, new)));
            Vec::from_iter(missing.cloned())
        };
        match values.pointer_mut(&pointer) {
            Some(Value::Array(now)) => now.extend(missing(now)),
            // The new configuration is judged with them, so they must be there.
            _ if matches!(list, "env" | "services") => {
                let all = missing(&[]);
                if !all.is_empty() {
                    values["agent"][list] = all.into();
                }
            }
            _ => {}
        }
    }
}

/// Returns the values without the passwords that a Prometheus job or a variable may hold.
pub(super) fn without_secrets(values: &Value) -> Value {
    fn hide(value: &mut Value, is_secret: bool) {
        match value {
            Value::Object(map) => {
                for (key, value) in map {
                    let is_path = key.ends_with("_file");
                    hide(value, !is_path && (is_secret || sounds_secret(key)));
                }
            }
            Value::Array(list) => list.iter_mut().for_each(|it| hide(it, is_secret)),
            Value::String(text) if is_secret => *text = MASK.to_owned(),
            Value::String(text) => *text = joiner_diagnose_logs::mask(text).into_owned(),
            _ => {}
        }
    }

    /// Hides what the steps of routes put in records under the name of a secret.
    fn hide_fields(value: &mut Value) {
        match value {
            Value::Object(map) => {
                for (key, value) in map {
                    match key.as_str() {
                        "set" | "add" => hide(value, false),
                        _ => hide_fields(value),
                    }
                }
            }
            Value::Array(list) => list.iter_mut().for_each(hide_fields),
            _ => {}
        }
    }

    let mut shown = values.clone();
    if let Some(routes) = shown.pointer_mut("/agent/config/joiner/logs/routes") {
        hide_fields(routes);
    }
    if let Some(scraping) = shown.pointer_mut("/agent/prometheus") {
        hide(scraping, false);
    }
    let variables = shown
        .pointer_mut("/agent/env")
        .and_then(Value::as_array_mut);
    for variable in variables.into_iter().flatten() {
        let is_secret = sounds_secret(text(&variable["name"]));
        if let Some(value) = variable.get_mut("value") {
            hide(value, is_secret);
        }
    }
    shown
}
