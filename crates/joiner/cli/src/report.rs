//! One self-contained HTML page about a plan or a simulation. It has no script, and loads nothing.

mod chart;
mod page;
mod plan;

use joiner_model::{CapacityType, Resources};

/// What the page shows. Each part that is empty is left out.
#[derive(Debug, Clone, Default)]
pub struct Report {
    pub title: String,
    /// Labels with their values, for the top of the page.
    pub figures: Vec<(&'static str, String)>,
    /// In the order of time. Each holds until the next, and the last one ends the charts.
    pub history: Vec<Moment>,
    pub nodes: Vec<NodeRow>,
    pub decisions: Vec<DecisionRow>,
    pub waiting: Vec<Waiting>,
    /// What a reader must know, such as which prices are estimates.
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Moment {
    /// From the start.
    pub seconds: f64,
    pub hourly_cost: f64,
    pub nodes: usize,
    pub waiting_pods: usize,
}

#[derive(Debug, Clone, Default)]
pub struct NodeRow {
    pub name: String,
    pub pool: String,
    pub instance_type: String,
    pub zone: String,
    pub capacity_type: CapacityType,
    /// USD an hour.
    pub price: f64,
    /// Without those of DaemonSets.
    pub pods: usize,
    pub requests: Resources,
    pub allocatable: Resources,
}

#[derive(Debug, Clone, Default)]
pub struct DecisionRow {
    /// From the start. A plan has no time.
    pub seconds: Option<f64>,
    pub reason: String,
    pub message: String,
    /// USD an hour.
    pub cost_change: f64,
}

/// Pods that have no node, for one reason.
#[derive(Debug, Clone, Default)]
pub struct Waiting {
    pub first_pod: String,
    pub count: usize,
    pub reason: String,
}
