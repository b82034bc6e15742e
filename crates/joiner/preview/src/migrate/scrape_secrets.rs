//! Masks a Prometheus file for printing. A parameter, a header or a URL may hold a secret under any
//! name, so the keys that are safe are listed.

use joiner_diagnose_logs::{MASK, is_harmless_value};
use serde_json::Value;

/// The keys that say what is scraped, and how it is labelled.
const SHOWN: [&str; 9] = [
    "job_name",
    "kubernetes_sd_configs",
    "metric_relabel_configs",
    "metrics_path",
    "relabel_configs",
    "scheme",
    "scrape_interval",
    "scrape_timeout",
    "static_configs",
];

/// Masks each text that is neither under a listed key, nor a file's path, nor plainly harmless.
pub(super) fn hide(value: &mut Value) {
    match value {
        Value::Object(map) => {
            for (key, value) in map {
                if !SHOWN.contains(&key.as_str()) && !key.ends_with("_file") {
                    hide(value);
                }
            }
        }
        Value::Array(list) => list.iter_mut().for_each(hide),
        Value::String(text) if !is_harmless_value(text) => *text = MASK.to_owned(),
        _ => {}
    }
}
