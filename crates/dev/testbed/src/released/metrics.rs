//! Reads the names, types and labels of metrics.

use super::Interface;
use crate::checkout;

impl Interface {
    /// The series of a scrape in Prometheus's text format, and the types of their families.
    pub fn of_scrape(text: &str) -> Self {
        let mut interface = Self::default();
        for line in text.lines() {
            if let Some(rest) = line.strip_prefix("# TYPE ") {
                let (name, kind) = rest.split_once(' ').expect("a name and a type");
                interface.add(name, [kind.to_owned()]);
            } else if !line.starts_with('#') {
                let (name, rest) = line.split_once(['{', ' ']).expect("a name and a value");
                // Every second piece between quotation marks is a label's value.
                let labels = rest
                    .split('"')
                    .step_by(2)
                    .filter_map(|piece| piece.strip_suffix('='));
                interface.add(
                    name,
                    labels.map(|it| format!("label {}", it.trim_matches(','))),
                );
            }
        }
        interface
    }

    /// The metrics in the tables of `docs/PAGE`. No single scrape shows them all, but such a page
    /// is generated from the code, and another test fails when it is stale.
    pub fn of_metrics_page(page: &str) -> Self {
        let text = std::fs::read_to_string(checkout().join("docs").join(page)).expect("the page");
        let mut interface = Self::default();
        for row in text.lines().filter(|line| line.starts_with("| `")) {
            let cells: Vec<_> = row.split('|').map(str::trim).collect();
            let name = cells[1].trim_matches('`');
            interface.add(name, [cells[2].to_lowercase()]);
            interface.add(
                name,
                cells[3]
                    .split('`')
                    .skip(1)
                    .step_by(2)
                    .map(|it| format!("label {it}")),
            );
        }
        interface
    }
}
