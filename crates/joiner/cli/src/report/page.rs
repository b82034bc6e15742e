//! Fills the template `templates/report.html`.

use std::collections::BTreeMap;

use askama::Template;
use joiner_model::keys;

use super::chart::{self, Chart, Tick};
use super::{DecisionRow, HtmlReport, NodeRow};
use crate::units;

#[derive(Template)]
#[template(path = "report.html")]
struct Page<'a> {
    report: &'a HtmlReport,
    charts: Vec<Chart>,
    ticks: Vec<Tick>,
    spending: Vec<TypeCost<'a>>,
    /// The resources that the table of nodes has a column for, with their titles.
    resources: Vec<(&'static str, &'static str)>,
    timed: bool,
}

/// The cost of all nodes that share an instance type and a capacity type.
struct TypeCost<'a> {
    sample: &'a NodeRow,
    nodes: usize,
    hourly: f64,
    /// Their share of the total cost.
    percent: u8,
}

impl HtmlReport {
    pub fn html(&self) -> String {
        let has_gpus = self
            .nodes
            .iter()
            .any(|node| node.allocatable.get(keys::NVIDIA_GPU) > 0);
        let mut resources = vec![
            (keys::CPU, "CPU"),
            (keys::MEMORY, "Memory"),
            (keys::PODS, "Pod slots"),
        ];
        if has_gpus {
            resources.push((keys::NVIDIA_GPU, "GPUs"));
        }
        let page = Page {
            report: self,
            charts: chart::charts(&self.history),
            ticks: chart::ticks(&self.history),
            spending: spending(&self.nodes),
            resources,
            timed: self
                .decisions
                .iter()
                .any(|decision| decision.seconds.is_some()),
        };
        page.render()
            .expect("no value of the page can fail to format")
    }
}

fn spending(nodes: &[NodeRow]) -> Vec<TypeCost<'_>> {
    let total: f64 = nodes.iter().map(|node| node.price).sum();
    let mut by_type = BTreeMap::new();
    for node in nodes {
        let nothing = TypeCost {
            sample: node,
            nodes: 0,
            hourly: 0.0,
            percent: 0,
        };
        let sum = by_type
            .entry((&node.instance_type, node.capacity_type))
            .or_insert(nothing);
        sum.nodes += 1;
        sum.hourly += node.price;
        sum.percent = units::percent(sum.hourly, total);
    }
    let mut spending: Vec<_> = by_type.into_values().collect();
    spending.sort_by(|left, right| right.hourly.total_cmp(&left.hourly));
    spending
}

impl NodeRow {
    /// Returns the pods' requests as a percentage of the node's allocatable amount.
    pub fn fullness(&self, resource: &str) -> u8 {
        units::percent(
            self.requests.get(resource) as f64,
            self.allocatable.get(resource) as f64,
        )
    }
}

impl DecisionRow {
    fn time(&self) -> String {
        self.seconds.map(units::clock).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use crate::report::{DecisionRow, HtmlReport, NodeRow, PendingPods};

    #[test]
    fn names_stay_text() {
        let name = || r#""><script>alert(1)</script>"#.to_owned();
        let html = HtmlReport {
            title: name(),
            figures: vec![("Cost", name())],
            nodes: vec![NodeRow {
                name: name(),
                pool: name(),
                instance_type: name(),
                zone: name(),
                ..NodeRow::default()
            }],
            decisions: vec![DecisionRow {
                reason: name(),
                message: name(),
                ..DecisionRow::default()
            }],
            waiting: vec![PendingPods {
                first_pod: name(),
                count: 2,
                reason: name(),
            }],
            notes: vec![name()],
            ..HtmlReport::default()
        }
        .html();
        assert_eq!(
            (html.matches("alert(1)").count(), html.contains("<script")),
            (13, false)
        );
    }
}
