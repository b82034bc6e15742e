//! Builds the HTML report of `joiner plan`.

use joiner_model::{Plan, PlannedNode, Unplaced};

use super::{DecisionRow, HtmlReport, NodeRow, PendingPods};
use crate::units;

impl HtmlReport {
    pub fn of_plan(plan: &Plan) -> Self {
        let waiting: Vec<_> = plan.unplaced.iter().map(PendingPods::from).collect();
        let placed = plan
            .nodes
            .iter()
            .map(|node| &node.pods)
            .chain(plan.placements.iter().map(|place| &place.pods));
        let fitted = plan.placements.iter().map(|place| DecisionRow {
            reason: "fits".into(),
            message: format!(
                "{} has room for {}.",
                place.state_node,
                units::count_with_noun(place.pods.len(), "pod")
            ),
            ..DecisionRow::default()
        });
        Self {
            title: "Plan".into(),
            figures: vec![
                ("Cost an hour", units::price(plan.hourly_cost())),
                (
                    "Cost a month",
                    units::money(plan.hourly_cost() * units::HOURS_A_MONTH),
                ),
                ("Lower bound, an hour", units::price(plan.lower_bound)),
                ("New nodes", plan.nodes.len().to_string()),
                (
                    "Pods placed",
                    placed.map(Vec::len).sum::<usize>().to_string(),
                ),
                (
                    "Pods without a node",
                    waiting
                        .iter()
                        .map(|group| group.count)
                        .sum::<usize>()
                        .to_string(),
                ),
            ],
            nodes: plan.nodes.iter().map(row).collect(),
            decisions: plan.nodes.iter().map(purchase).chain(fitted).collect(),
            waiting,
            ..Self::default()
        }
    }
}

impl From<&Unplaced> for PendingPods {
    fn from(unplaced: &Unplaced) -> Self {
        let first_pod = unplaced
            .pods
            .first()
            .map(|pod| pod.id())
            .unwrap_or_default();
        Self {
            first_pod,
            count: unplaced.pods.len(),
            reason: unplaced.reason.clone(),
        }
    }
}

fn row(node: &PlannedNode) -> NodeRow {
    NodeRow {
        name: node.name.clone(),
        pool: node.pool.clone(),
        instance_type: node.instance_type.clone(),
        zone: node.offering.zone.clone(),
        capacity_type: node.offering.capacity_type,
        price: node.offering.price,
        pods: node.pods.len(),
        requests: node.requests.clone(),
        allocatable: node.allocatable.clone(),
    }
}

/// Explains why a node is launched: for which pods, and which resource limits it.
fn purchase(node: &PlannedNode) -> DecisionRow {
    let filled = row(node);
    let fullest = node
        .requests
        .iter()
        .map(|(name, _)| (filled.fullness(name), name))
        .max();
    let (percent, resource) = fullest.unwrap_or_default();
    let first_pod = node
        .pods
        .first()
        .map(|pod| format!(", such as {}", pod.id()))
        .unwrap_or_default();
    let mut message = format!(
        "Buy {} as {} for {}{first_pod}. Its scarcest resource is {resource}, at {percent}%.",
        node.instance_type,
        node.name,
        units::count_with_noun(node.pods.len(), "pod")
    );
    if let Some(others) = node
        .alternatives
        .get(1..)
        .filter(|others| !others.is_empty())
    {
        message += &format!(" EC2 may give instead: {}.", others.join(", "));
    }
    DecisionRow {
        seconds: None,
        reason: "provisioned".into(),
        message,
        cost_change: node.offering.price,
    }
}
