//! A plan as JSON or YAML. Programs read these keys, so a key may be added but never renamed or
//! removed.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{CapacityType, Labels, Plan, PlannedNode, Pod};
use serde::Serialize;

use crate::input::Input;
use crate::units::{HOURS_A_MONTH, rounded};

/// The top level of the output of `joiner plan -o json`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PlanDocument<'a> {
    region: &'a str,
    hourly_cost: f64,
    monthly_cost: f64,
    lower_bound: f64,
    /// The part of the cost that spreading spot over zones and instance types adds.
    spot_shares_cost: f64,
    extras: CostAdjustments,
    nodes: Vec<NewNodeEntry<'a>>,
    existing_nodes: Vec<ExistingNodeEntry<'a>>,
    unschedulable: Vec<UnschedulableEntry<'a>>,
    notes: &'a [String],
    warnings: Vec<String>,
    errors: &'a [String],
}

/// Costs and discounts on top of the instances' prices, in USD an hour.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CostAdjustments {
    pub node_cost: f64,
    pub burst_surcharge: f64,
    pub committed: f64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NewNodeEntry<'a> {
    name: &'a str,
    node_pool: &'a str,
    instance_type: &'a str,
    zone: &'a str,
    capacity_type: CapacityType,
    #[serde(skip_serializing_if = "Option::is_none")]
    reservation: Option<&'a str>,
    hourly_cost: f64,
    extras: CostAdjustments,
    alternatives: &'a [String],
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    fallback_zones: &'a [String],
    #[serde(skip_serializing_if = "Labels::is_empty")]
    labels: &'a Labels,
    allocatable: BTreeMap<String, String>,
    requests: BTreeMap<String, String>,
    pods: Vec<String>,
}

#[derive(Serialize)]
struct ExistingNodeEntry<'a> {
    name: &'a str,
    pods: Vec<String>,
}

#[derive(Serialize)]
struct UnschedulableEntry<'a> {
    pod: String,
    reason: &'a str,
}

impl<'a> PlanDocument<'a> {
    pub fn new(plan: &'a Plan, input: &'a Input) -> Self {
        let unschedulable = (plan.unplaced.iter()).flat_map(|group| {
            group.pods.iter().map(|pod| UnschedulableEntry {
                pod: pod.id(),
                reason: &group.reason,
            })
        });
        Self {
            region: &input.catalog.region,
            hourly_cost: rounded(plan.hourly_cost()),
            monthly_cost: (plan.hourly_cost() * HOURS_A_MONTH * 100.0).round() / 100.0,
            lower_bound: rounded(plan.lower_bound.min(plan.hourly_cost())),
            spot_shares_cost: rounded(plan.spot_shares_cost),
            extras: CostAdjustments::of(&plan.nodes),
            nodes: plan.nodes.iter().map(NewNodeEntry::new).collect(),
            existing_nodes: plan
                .placements
                .iter()
                .map(|it| ExistingNodeEntry {
                    name: &it.state_node,
                    pods: ids(&it.pods),
                })
                .collect(),
            unschedulable: unschedulable.collect(),
            notes: &input.notes,
            warnings: input
                .warnings
                .iter()
                .cloned()
                .chain(plan.warnings.iter().map(ToString::to_string))
                .collect(),
            errors: &input.errors,
        }
    }
}

impl CostAdjustments {
    pub fn of(nodes: &[PlannedNode]) -> Self {
        let sum = |part: fn(&PlannedNode) -> f64| {
            rounded(nodes.iter().fold(0.0, |sum, node| sum + part(node)))
        };
        Self {
            node_cost: sum(|node| node.extras.node_cost),
            burst_surcharge: sum(|node| node.extras.burst_surcharge),
            committed: sum(|node| node.extras.committed),
        }
    }
}

impl<'a> NewNodeEntry<'a> {
    fn new(node: &'a PlannedNode) -> Self {
        Self {
            name: &node.name,
            node_pool: &node.pool,
            instance_type: &node.instance_type,
            zone: &node.offering.zone,
            capacity_type: node.offering.capacity_type,
            reservation: node
                .offering
                .reservation
                .as_ref()
                .map(|reservation| reservation.id.as_str()),
            hourly_cost: rounded(node.offering.price),
            extras: CostAdjustments::of(std::slice::from_ref(node)),
            alternatives: &node.alternatives,
            fallback_zones: &node.fallback_zones,
            labels: &node.chosen_labels,
            allocatable: node.allocatable.to_quantities(),
            requests: node.requests.to_quantities(),
            pods: ids(&node.pods),
        }
    }
}

fn ids(pods: &[Arc<Pod>]) -> Vec<String> {
    pods.iter().map(|pod| pod.id()).collect()
}
