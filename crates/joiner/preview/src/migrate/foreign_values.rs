//! Lists the keys of a release's values that Joiner's chart takes but does not read.

use std::sync::LazyLock;

use joiner_apimachinery::json::entries;
use serde_json::Value;

use super::MigrationFinding;
use super::Severity::Note;

static SCHEMA: LazyLock<Value> = LazyLock::new(|| {
    serde_json::from_str(include_str!(
        "../../../../../charts/joiner/values.schema.json"
    ))
    .expect("the chart's schema is JSON")
});

pub(super) fn finding(values: &Value) -> Option<MigrationFinding> {
    let settings = &SCHEMA["properties"]["settings"];
    let levels = [
        ("", values, &*SCHEMA),
        ("settings.", &values["settings"], settings),
    ];
    let foreign = levels.into_iter().flat_map(|(prefix, given, schema)| {
        let keys = entries(given).map(|(key, _)| key);
        let foreign = keys.filter(|key| schema["properties"].get(key).is_none());
        foreign.map(move |key| format!("{prefix}{key}"))
    });
    let foreign: Vec<_> = foreign.collect();
    let message = format!(
        "the values have keys that Joiner's chart takes but does not read: {}",
        foreign.join(", ")
    );
    (!foreign.is_empty()).then(|| MigrationFinding::new(Note, "foreign-values", message))
}
