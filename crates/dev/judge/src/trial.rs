//! What is put before the scheduler: a cluster, and pods to bind in it one after another.

use std::collections::BTreeSet;

use crate::case::{Case, Pod};
use crate::filters::{Cluster, Plugin};

/// A cluster whose new nodes have all registered, with the bindings to try in it.
#[derive(Debug, Clone)]
pub struct Trial {
    pub case: Case,
    pub steps: Vec<Step>,
    /// The scheduler runs without this plugin, to show that it was the one that refused.
    pub without: Option<Plugin>,
}

/// One pod that is shown to the scheduler.
#[derive(Debug, Clone)]
pub struct Step {
    pub pod: Pod,
    /// The pod is bound here if it passes the filters. Without a node, the step only asks where it
    /// would pass them.
    pub node: Option<String>,
}

/// For each step, the nodes of the case on which its pod passes all filters. The list ends with the
/// first step whose node is not among them.
pub type Answers = Vec<BTreeSet<String>>;

impl Step {
    pub fn is_refused(&self, feasible: &BTreeSet<String>) -> bool {
        self.node
            .as_ref()
            .is_some_and(|node| !feasible.contains(node))
    }
}

impl Trial {
    /// Returns for each step and node the plugins that refuse it, according to the judge's own filters.
    pub fn expected_refusals(&self) -> Vec<Vec<Vec<Plugin>>> {
        let mut cluster = Cluster::new(&self.case);
        let mut steps = Vec::new();
        for step in &self.steps {
            let refusals: Vec<_> = (0..cluster.nodes.len())
                .map(|node| cluster.refusals(&step.pod, node))
                .collect();
            let target = step.node.as_ref().and_then(|node| cluster.position(node));
            let is_refused = target.is_some_and(|node| !refusals[node].is_empty());
            steps.push(refusals);
            if is_refused {
                break;
            }
            cluster.pods.extend(target.map(|node| (&step.pod, node)));
        }
        steps
    }

    /// Returns what the scheduler should answer, according to the judge's own filters.
    pub fn expected_answers(&self) -> Answers {
        let feasible = |refusals: Vec<Vec<Plugin>>| {
            let nodes = self.case.nodes.iter().zip(refusals);
            nodes
                .filter(|(_, plugins)| plugins.is_empty())
                .map(|(node, _)| node.name.clone())
                .collect()
        };
        self.expected_refusals().into_iter().map(feasible).collect()
    }
}
