//! The HTML page that `--report` writes for a plan or a simulation. It is self-contained: it has no
//! script, and loads nothing.

mod chart;
mod page;
mod plan;

use joiner_model::{CapacityType, Resources};

/// The contents of the page. A part that is empty is left out.
#[derive(Debug, Clone, Default)]
pub struct HtmlReport {
    pub title: String,
    /// The headline figures at the top of the page, each with its label.
    pub figures: Vec<(&'static str, String)>,
    /// The points of the charts, oldest first. Each holds until the next, and the last one ends the
    /// charts.
    pub history: Vec<HistoryPoint>,
    pub nodes: Vec<NodeRow>,
    pub decisions: Vec<DecisionRow>,
    pub waiting: Vec<PendingPods>,
    /// Notes for the reader, such as which prices are estimates.
    pub notes: Vec<String>,
}

/// The size and cost of the cluster at one time in a simulation.
#[derive(Debug, Clone, Copy, Default)]
pub struct HistoryPoint {
    /// The time since the simulation began.
    pub seconds: f64,
    pub hourly_cost: f64,
    pub nodes: usize,
    pub waiting_pods: usize,
}

/// One row of the table of nodes.
#[derive(Debug, Clone, Default)]
pub struct NodeRow {
    pub name: String,
    pub pool: String,
    pub instance_type: String,
    pub zone: String,
    pub capacity_type: CapacityType,
    /// The price in USD an hour.
    pub price: f64,
    /// The number of pods, not counting DaemonSet pods.
    pub pods: usize,
    pub requests: Resources,
    pub allocatable: Resources,
}

/// One row of the table of decisions, such as a launch or a consolidation.
#[derive(Debug, Clone, Default)]
pub struct DecisionRow {
    /// The time since the simulation began. A plan has no times.
    pub seconds: Option<f64>,
    pub reason: String,
    pub message: String,
    /// The change of the cluster's cost, in USD an hour.
    pub cost_change: f64,
}

/// A group of pods that have no node for the same reason.
#[derive(Debug, Clone, Default)]
pub struct PendingPods {
    pub first_pod: String,
    pub count: usize,
    pub reason: String,
}
