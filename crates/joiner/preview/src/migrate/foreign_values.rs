//! Lists the keys of a release's values that Joiner's chart takes but does not read, or that it
//! would refuse as misspelt.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use joiner_apimachinery::json::{entries, items, text};
use serde_json::Value;

use super::MigrationFinding;
use super::Severity::{Blocker, Note};

/// The chart's `own` and `ignored` keys, by the path of each parent that takes foreign ones.
static KNOWN: LazyLock<Value> = LazyLock::new(|| {
    serde_json::from_str(include_str!(
        "../../../../../charts/joiner/files/known-values.json"
    ))
    .expect("the chart's list of values is JSON")
});

pub(super) fn finding(values: &Value) -> Option<MigrationFinding> {
    let mut foreign = Vec::new();
    let mut misspelt = Vec::new();
    for (parent, known) in entries(&KNOWN) {
        let steps = parent.split_terminator('.');
        let prefix: String = steps.clone().flat_map(|step| [step, "."]).collect();
        let own = || items(&known["own"]).map(text);
        let ignored = || items(&known["ignored"]).map(text);
        for (key, _) in entries(steps.fold(values, |at, step| &at[step])) {
            if own().chain(ignored()).any(|known| known == key) {
                continue;
            }
            match own().find(|own| is_misspelling(key, own)) {
                Some(own) => misspelt.push(format!("{prefix}{key} (for {own})")),
                None => foreign.push(format!("{prefix}{key}")),
            }
        }
    }
    let (severity, fate, keys) = match misspelt.is_empty() {
        true => (Note, "takes but does not read", foreign),
        false => (Blocker, "refuses as misspelt", misspelt),
    };
    let message = format!(
        "the values have keys that Joiner's chart {fate}: {}",
        keys.join(", ")
    );
    (!keys.is_empty()).then(|| MigrationFinding::new(severity, "foreign-values", message))
}

/// The rule of the chart's template `joiner.isMisspelling`, which says why.
fn is_misspelling(key: &str, own: &str) -> bool {
    let key = key.to_lowercase().replace(['-', '_'], "");
    let own = own.to_lowercase();
    if own.len() < 5 {
        return key.strip_suffix('s').unwrap_or(&key) == own.strip_suffix('s').unwrap_or(&own);
    }
    let shortened = |word: &str| -> BTreeSet<Vec<u8>> {
        let bytes = word.as_bytes();
        let without = |at: usize| [&bytes[..at], &bytes[at + 1..]].concat();
        let all = (0..bytes.len()).map(without);
        all.chain([bytes.to_vec()]).collect()
    };
    key.len().abs_diff(own.len()) <= 1 && !shortened(&key).is_disjoint(&shortened(&own))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_key_that_the_chart_would_refuse_blocks_the_switch() {
        let gates = json!({"warpDrive": true, "drift": true, "nodeRepair": true});
        let mut values = json!({"rds": 1, "stage": "a", "settings": {"featureGates": gates}});
        let listed = finding(&values).unwrap();
        assert_eq!(listed.severity, Note);
        let keys = ": rds, stage, settings.featureGates.warpDrive";
        assert!(listed.message.ends_with(keys), "{}", listed.message);

        values["dry_run"] = true.into();
        values["settings"]["intteruptionQueue"] = "q".into();
        let refused = finding(&values).unwrap();
        assert_eq!(refused.severity, Blocker);
        let keys = ": dry_run (for dryRun), settings.intteruptionQueue (for interruptionQueue)";
        assert!(refused.message.ends_with(keys), "{}", refused.message);
    }
}
