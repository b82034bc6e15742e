//! Collects and formats the results of `joiner doctor`.

use std::collections::BTreeSet;

use joiner_model::preflight::{CheckResult, CheckStatus};
use serde::Serialize;

use crate::output;

/// The results of all checks, as they are printed.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DoctorReport {
    summary: CheckCounts,
    missing_permissions: BTreeSet<String>,
    results: Vec<CheckEntry>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct CheckCounts {
    passed: usize,
    failed: usize,
    warnings: usize,
    not_checked: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct CheckEntry {
    /// This is `None` for a check of the whole cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    node_class: Option<String>,
    #[serde(flatten)]
    result: CheckResult,
}

impl DoctorReport {
    pub fn add(&mut self, class: Option<&str>, results: impl IntoIterator<Item = CheckResult>) {
        for result in results {
            *match result.status {
                CheckStatus::Passed => &mut self.summary.passed,
                CheckStatus::Failed => &mut self.summary.failed,
                CheckStatus::Warning => &mut self.summary.warnings,
                CheckStatus::NotChecked => &mut self.summary.not_checked,
            } += 1;
            self.missing_permissions.extend(result.permission.clone());
            self.results.push(CheckEntry {
                node_class: class.map(str::to_owned),
                result,
            });
        }
    }

    pub fn has_findings(&self, strict: bool) -> bool {
        self.summary.failed > 0 || strict && self.summary.passed < self.results.len()
    }

    pub fn text(&self) -> String {
        let mut parts: Vec<_> = self
            .results
            .chunk_by(|one, next| one.node_class == next.node_class)
            .map(section)
            .collect();
        let CheckCounts {
            passed,
            failed,
            warnings,
            not_checked,
        } = self.summary;
        let mut last = format!(
            "{failed} failed, {warnings} with a warning, {not_checked} not checked, {passed} \
             passed"
        );
        if !self.missing_permissions.is_empty() {
            last += &format!(
                "\nMissing permissions: {}",
                Vec::from_iter(self.missing_permissions.clone()).join(", ")
            );
        }
        parts.push(last);
        parts.join("\n\n")
    }
}

/// Formats the results of one EC2NodeClass, worst first. Checks that were skipped for the same
/// reason share a row.
fn section(entries: &[CheckEntry]) -> String {
    let mut results: Vec<_> = entries.iter().map(|entry| &entry.result).collect();
    results.sort_by_key(|result| {
        (
            result.status,
            (result.status == CheckStatus::NotChecked).then_some(&result.message),
        )
    });
    let mut rows = Vec::new();
    for same in results.chunk_by(|one, next| {
        [one.status, next.status] == [CheckStatus::NotChecked; 2] && one.message == next.message
    }) {
        let result = same[0];
        let names: Vec<_> = same.iter().map(|result| result.check).collect();
        let word = match result.status {
            CheckStatus::Passed => "passed",
            CheckStatus::Failed => "FAILED",
            CheckStatus::Warning => "warning",
            CheckStatus::NotChecked => "not checked",
        };
        let (check, details) = match (&names[..], &result.fix) {
            ([name], None) => ((*name).to_owned(), vec![result.message.clone()]),
            ([name], Some(advice)) => {
                let causes: String = result.causes.iter().map(|id| format!("{id}: ")).collect();
                let details = vec![causes + &result.message, format!("Fix: {advice}")];
                ((*name).to_owned(), details)
            }
            _ => {
                let lines: Vec<_> = names.chunks(6).map(|names| names.join(", ")).collect();
                let mut details = vec![format!("{}:", result.message)];
                details.extend(lines.join(",\n").lines().map(str::to_owned));
                (format!("{} checks", names.len()), details)
            }
        };
        // Each further line of the detail is a row of its own, since a cell has only one line.
        let mut first = Some([word.to_owned(), check]);
        for detail in details {
            let [word, check] = first.take().unwrap_or_default();
            rows.push([word, check, detail]);
        }
    }
    let title = entries[0]
        .node_class
        .as_ref()
        .map_or("Cluster".to_owned(), |name| format!("EC2NodeClass {name}"));
    format!(
        "{}\n{}",
        output::one_line(&title),
        output::table(&["RESULT", "CHECK", "DETAIL"], rows)
    )
}
