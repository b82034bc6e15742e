//! Adds to a preview the nodes that static NodePools (those with `replicas`) lack.
//!
//! They are launched whether or not pods need them, so the planner must see them as nodes that are
//! already starting.

use std::collections::HashMap;
use std::sync::Arc;

use joiner_engine::Index;
use joiner_model::{
    NodeClaim, NodePhase, NodePool, NodeTemplate, Object, Plan, PlanWarning, PlannedNode,
    Requirement, StateNode, keys,
};

/// The nodes that static NodePools would launch, and warnings about those that they cannot.
#[derive(Clone, Default)]
pub struct StaticNodes {
    nodes: Vec<PlannedNode>,
    warnings: Vec<PlanWarning>,
}

impl StaticNodes {
    /// Adds a NodeClaim to the index for each missing replica.
    pub fn launch(index: &mut Index) -> Self {
        let mut launched = Self::default();
        for pool in index
            .pools()
            .filter(|pool| pool.deleted.is_none())
            .cloned()
            .collect::<Vec<_>>()
        {
            let Some(replicas) = pool
                .replicas
                .and_then(|replicas| usize::try_from(replicas).ok())
            else {
                continue;
            };
            let state_nodes = index.snapshot_for(Vec::new()).state_nodes;
            let is_member = |state_node: &&Arc<StateNode>| {
                state_node.pool.as_ref() == Some(&pool.name)
                    && state_node.state != NodePhase::Leaving
            };
            launched.grow(
                index,
                &pool,
                replicas.saturating_sub(state_nodes.iter().filter(is_member).count()),
            );
        }
        launched
    }

    fn grow(&mut self, index: &mut Index, pool: &NodePool, mut missing: usize) {
        while missing > 0 {
            match joiner_engine::disruption::static_nodes(index, pool, missing) {
                Ok(nodes) => {
                    missing = missing.saturating_sub(nodes.len());
                    nodes.iter().for_each(|node| {
                        index.apply(Object::NodeClaim(Arc::new(claim(pool, node))))
                    });
                    self.nodes.extend(nodes);
                }
                Err(reason) => {
                    self.warnings.push(PlanWarning::MissingReplicas {
                        pool: pool.name.clone(),
                        missing,
                        reason,
                    });
                    return;
                }
            }
        }
    }

    /// Lists these nodes among the plan's new nodes, with the pods that the plan put on them.
    pub fn add_to(mut self, plan: &mut Plan) {
        let mut by_name: HashMap<_, _> = self
            .nodes
            .iter_mut()
            .map(|node| (node.name.clone(), node))
            .collect();
        plan.placements.retain(|placement| {
            let Some(node) = by_name.get_mut(&placement.state_node) else {
                return true;
            };
            placement
                .pods
                .iter()
                .for_each(|pod| node.requests += &pod.spec.requests);
            node.pods.extend(placement.pods.iter().cloned());
            false
        });
        plan.lower_bound += self
            .nodes
            .iter()
            .map(|node| node.offering.price)
            .sum::<f64>();
        plan.nodes.extend(self.nodes);
        plan.warnings.extend(self.warnings);
    }
}

fn claim(pool: &NodePool, node: &PlannedNode) -> NodeClaim {
    let bought = node
        .offering
        .labels()
        .chain([(keys::INSTANCE_TYPE, node.instance_type.as_str())]);
    let requirements = bought
        .map(|(key, value)| Requirement::equals(key, value))
        .collect();
    NodeClaim {
        name: node.name.clone(),
        labels: pool.node_labels(&node.chosen_labels),
        template: NodeTemplate {
            requirements,
            ..pool.template.clone()
        },
        ..NodeClaim::default()
    }
}
