//! Formats a plan as text: a table of nodes, the total cost, and the pods that have no node.

use std::collections::BTreeMap;

use joiner_model::{Plan, PlannedNode, Resources, Snapshot, Unplaced};

use super::document::CostAdjustments;
use crate::output::{self, table};
use crate::units::{HOURS_A_MONTH, count_with_noun};

/// A plan with more nodes is summarized by instance type, unless `--all-nodes` is given.
const MAX_NODES_LISTED: usize = 40;
const MAX_WORKLOADS_NAMED: usize = 12;

pub fn render(plan: &Plan, snapshot: &Snapshot, all_nodes: bool) -> String {
    let nodes = match plan.nodes.len() {
        0 => String::new(),
        count if all_nodes || count <= MAX_NODES_LISTED => by_node(&plan.nodes),
        _ => by_type(&plan.nodes),
    };
    let sections = [nodes, totals(plan, snapshot), unplaced(&plan.unplaced)];
    sections
        .into_iter()
        .filter(|section| !section.is_empty())
        .collect::<Vec<_>>()
        .join("\n\n")
}

fn by_node(nodes: &[PlannedNode]) -> String {
    let usage = UsageColumns::of(nodes);
    let row = |node: &PlannedNode| {
        let zone = node.offering.zone.clone();
        let capacity_type = node.offering.capacity_type.to_string();
        [
            vec![
                node.name.clone(),
                node.instance_type.clone(),
                zone,
                capacity_type,
            ],
            usage.cells(&[node]),
        ]
        .concat()
    };
    table(
        &[&["NODE", "TYPE", "ZONE", "CAPACITY"], usage.header()].concat(),
        nodes.iter().map(row),
    )
}

/// Formats one row for each NodePool, instance type and capacity type, most expensive first.
fn by_type(nodes: &[PlannedNode]) -> String {
    let usage = UsageColumns::of(nodes);
    let mut groups: BTreeMap<_, Vec<&PlannedNode>> = BTreeMap::new();
    for node in nodes {
        groups
            .entry([
                &node.pool,
                &node.instance_type,
                node.offering.capacity_type.as_str(),
            ])
            .or_default()
            .push(node);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by(|(_, a), (_, b)| price(b).total_cmp(&price(a)));
    let rows = groups.iter().map(|(names, nodes)| {
        [
            names.map(str::to_owned).to_vec(),
            vec![nodes.len().to_string()],
            usage.cells(nodes),
        ]
        .concat()
    });
    table(
        &[&["POOL", "TYPE", "CAPACITY", "NODES"], usage.header()].concat(),
        rows,
    )
}

/// The columns that say how full nodes are, and what they cost.
struct UsageColumns {
    with_devices: bool,
}

impl UsageColumns {
    fn of(nodes: &[PlannedNode]) -> Self {
        Self {
            with_devices: nodes.iter().any(|node| !node.requests.extended.is_empty()),
        }
    }

    fn header(&self) -> &'static [&'static str] {
        &["PODS", "CPU", "MEMORY", "USD/HOUR", "DEVICES"][..4 + usize::from(self.with_devices)]
    }

    fn cells(&self, nodes: &[&PlannedNode]) -> Vec<String> {
        let used: Resources = nodes.iter().map(|node| &node.requests).sum();
        let room: Resources = nodes.iter().map(|node| &node.allocatable).sum();
        let percent =
            |used: i64, room: i64| format!("{:.0}%", 100.0 * used as f64 / room.max(1) as f64);
        let device = |(name, count): (&String, &i64)| {
            format!(
                "{} {count}/{}",
                name.rsplit('/').next().unwrap_or(name),
                room.get(name)
            )
        };
        let mut cells = vec![
            nodes
                .iter()
                .map(|node| node.pods.len())
                .sum::<usize>()
                .to_string(),
            percent(used.cpu, room.cpu),
            percent(used.memory, room.memory),
            format!("{:.4}", price(nodes)),
        ];
        if self.with_devices {
            cells.push(
                used.extended
                    .iter()
                    .map(device)
                    .collect::<Vec<_>>()
                    .join(", "),
            );
        }
        cells
    }
}

fn price(nodes: &[&PlannedNode]) -> f64 {
    nodes.iter().map(|node| node.offering.price).sum()
}

fn totals(plan: &Plan, snapshot: &Snapshot) -> String {
    let mut lines = Vec::new();
    let cost = plan.hourly_cost();
    if !plan.nodes.is_empty() {
        let pods = count_with_noun(plan.nodes.iter().map(|node| node.pods.len()).sum(), "pod");
        lines.push(format!(
            "{} for {pods}: {}",
            count_with_noun(plan.nodes.len(), "new node"),
            hourly_and_monthly(cost)
        ));
        lines.extend(bound(plan));
        lines.extend(spot_shares(plan));
        lines.extend(extras(plan));
    }
    let settled: usize = plan
        .placements
        .iter()
        .map(|placement| placement.pods.len())
        .sum();
    if settled > 0 {
        lines.push(format!(
            "Existing nodes have room for {}.",
            count_with_noun(settled, "pod")
        ));
    }
    if plan.nodes.is_empty() && plan.unplaced.is_empty() {
        let why = if snapshot.pending.is_empty() {
            "No pod is waiting, so no"
        } else {
            "No"
        };
        lines.push(format!("{why} new node is needed."));
    }
    output::lines(lines)
}

fn bound(plan: &Plan) -> Option<String> {
    let cost = plan.hourly_cost();
    let bound = plan.lower_bound;
    let gap = 100.0 * (cost - bound).max(0.0) / cost;
    if bound > 0.0 {
        Some(format!(
            "Lower bound: ${bound:.4} an hour, so no plan could save more than {gap:.1}%"
        ))
    } else {
        None
    }
}

fn spot_shares(plan: &Plan) -> Option<String> {
    let cost = plan.spot_shares_cost;
    (cost >= 0.00005).then(|| {
        format!(
            "Spreading spot over zones and instance types adds ${cost:.4} an hour; a pool's \
             joiner.sh/spot-zone-share and spot-type-share loosen it"
        )
    })
}

fn extras(plan: &Plan) -> Vec<String> {
    let CostAdjustments {
        node_cost,
        burst_surcharge,
        committed,
    } = CostAdjustments::of(&plan.nodes);
    let parts = [
        ("plus", node_cost, "of costs for each node"),
        (
            "plus",
            burst_surcharge,
            "for CPU above the baseline of burstable types, if the requests are used",
        ),
        (
            "less",
            committed,
            "that Savings Plans and Reserved Instances have paid",
        ),
    ];
    let mut lines: Vec<_> = (parts.iter().filter(|(_, amount, _)| *amount > 0.0))
        .map(|(sign, amount, what)| format!("  {sign} ${amount:.4} an hour {what}"))
        .collect();
    if !lines.is_empty() {
        let net = (plan.hourly_cost() + node_cost + burst_surcharge - committed).max(0.0);
        lines.insert(0, format!("With extras: {}", hourly_and_monthly(net)));
    }
    lines
}

fn hourly_and_monthly(hourly: f64) -> String {
    format!(
        "${hourly:.4} an hour, ${:.2} a month",
        hourly * HOURS_A_MONTH
    )
}

/// Lists the unschedulable pods by workload. Each reason is printed once, under the workloads that
/// it applies to.
fn unplaced(groups: &[Unplaced]) -> String {
    let mut by_reason: BTreeMap<&str, BTreeMap<String, usize>> = BTreeMap::new();
    for group in groups {
        for pod in &group.pods {
            let workload = pod.owner.as_ref().map_or(&pod.name, |owner| &owner.name);
            *by_reason
                .entry(&group.reason)
                .or_default()
                .entry(format!("{}/{workload}", pod.namespace))
                .or_default() += 1;
        }
    }
    let mut lines = Vec::new();
    for (reason, workloads) in by_reason {
        let named = workloads.iter().take(MAX_WORKLOADS_NAMED);
        lines.extend(
            named.map(|(workload, pods)| {
                format!("  {workload} ({})", count_with_noun(*pods, "pod"))
            }),
        );
        if workloads.len() > MAX_WORKLOADS_NAMED {
            lines.push(format!(
                "  and {}",
                count_with_noun(workloads.len() - MAX_WORKLOADS_NAMED, "more workload")
            ));
        }
        lines.push(format!("    {reason}"));
    }
    if !lines.is_empty() {
        lines.insert(
            0,
            format!(
                "No node for {}:",
                count_with_noun(groups.iter().map(|group| group.pods.len()).sum(), "pod")
            ),
        );
    }
    output::lines(lines)
}
