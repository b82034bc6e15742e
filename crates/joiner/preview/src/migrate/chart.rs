//! Reads values as Joiner's chart does: what they make the agents run, and which keys are foreign.

use std::sync::LazyLock;

use joiner_apimachinery::json::entries;
use serde_json::{Value, json};

use super::{items, text};

static DEFAULTS: LazyLock<Value> = LazyLock::new(|| {
    serde_saphyr::from_str(include_str!("../../../../../charts/joiner/values.yaml"))
        .expect("the chart's values are YAML")
});

/// The switches of the signals, each with the key `enabled`.
pub(super) const SIGNALS: [&str; 4] = [
    "containerLogs",
    "kubernetesEvents",
    "containerInsights",
    "applicationSignals",
];

/// The Services that the chart gives the node agents whatever `agent.services` says.
pub(super) const OWN_SERVICES: [&str; 4] = [
    "cloudwatch-agent",
    "cloudwatch-agent-headless",
    "cloudwatch-agent-windows",
    "cloudwatch-agent-windows-headless",
];

/// Lays `over` on `under`, as Helm does with a later file: maps are merged, null removes a key, and
/// anything else replaces.
pub fn overlay(under: &mut Value, over: &Value) {
    match (under, over) {
        (Value::Object(under), Value::Object(over)) => {
            for (key, value) in over {
                if value.is_null() {
                    under.remove(key);
                } else {
                    overlay(under.entry(key).or_insert(Value::Null), value);
                }
            }
        }
        (under, over) => *under = over.clone(),
    }
}

pub(super) fn default_config() -> &'static Value {
    &DEFAULTS["agent"]["defaultConfig"]
}

/// A user's values, with the chart's defaults filled in.
pub(super) struct ChartValues(Value);

/// Reads a value that may be given as a map or as its text.
fn map_or_text(value: &Value) -> Value {
    let parse = |text: &str| {
        let yaml = || serde_saphyr::from_str(text).unwrap_or_default();
        serde_json::from_str(text).unwrap_or_else(|_| yaml())
    };
    value.as_str().map_or_else(|| value.clone(), parse)
}

impl ChartValues {
    pub fn new(values: &Value) -> Self {
        let mut all = DEFAULTS.clone();
        if values.is_object() {
            overlay(&mut all, values);
        }
        Self(all)
    }

    pub fn agent(&self) -> &Value {
        &self.0["agent"]
    }

    pub fn is_on(&self, part: &str) -> bool {
        self.0[part]["enabled"] == true
    }

    pub fn cluster_name(&self) -> Option<&str> {
        let names = [&self.0["settings"]["clusterName"], &self.0["clusterName"]];
        names.into_iter().map(text).find(|name| !name.is_empty())
    }

    pub fn has_variable(&self, name: &str) -> bool {
        items(&self.agent()["env"]).any(|entry| entry["name"] == name)
    }

    /// Returns the text that `agent.env` gives a variable.
    pub fn variable(&self, name: &str) -> Option<&str> {
        let mut entries = items(&self.agent()["env"]);
        entries.rfind(|entry| entry["name"] == name)?["value"].as_str()
    }

    /// Returns the JSON that the agents get once every signal is on.
    pub fn agent_config(&self) -> Value {
        let agent = self.agent();
        let mut config = match &agent["config"] {
            stated if stated == "default" => Value::Null,
            stated => map_or_text(stated),
        };
        if config.is_null() || config == json!({}) || config == "" {
            config = agent["defaultConfig"].clone();
        }
        if config.is_object() && entries(&agent["joiner"]).next().is_some() {
            overlay(&mut config, &json!({"joiner": agent["joiner"]}));
        }
        config
    }

    pub fn prometheus_config(&self) -> Value {
        map_or_text(&self.agent()["prometheus"]["config"])
    }
}
