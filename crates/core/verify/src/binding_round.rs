//! Decides which of the pods that wait on landing nodes are bound now, and in what order.

use std::sync::Arc;

use joiner_model::{Pod, Snapshot};

use crate::{BindingChecker, Rule};

/// The name of a node, and a pod that was planned for it.
type Planned = (String, Arc<Pod>);

/// What comes of trying to bind some pods. Each of them is in one of the lists.
#[derive(Debug, Default)]
pub struct BindingRound<'a> {
    /// In this order, each binding passes kube-scheduler's filters.
    pub bound: Vec<&'a Planned>,
    /// A topology spread or an affinity does not hold for these, but may once other pods are there.
    pub blocked: Vec<&'a Planned>,
    /// These do not fit their node.
    pub misfits: Vec<&'a Planned>,
}

impl<'a> BindingRound<'a> {
    pub fn of(snapshot: &'a Snapshot, planned: &'a [Planned]) -> Self {
        // A spread or an affinity can stop holding when another pod arrives, but never keeps that pod
        // out afterwards. So the pods that carry one go first.
        let (carriers, others): (Vec<_>, Vec<_>) = planned.iter().partition(|(_, pod)| {
            !pod.spec.affinity.is_empty() || pod.spec.spread.iter().any(|spread| spread.required)
        });
        let mut checker = BindingChecker::new(snapshot);
        let mut round = Self::default();
        for pods in [carriers, others] {
            round.blocked.extend(pods);
            while round.pass(&mut checker) {}
        }
        round
    }

    /// Tries each blocked pod once, and returns whether another pass may help.
    fn pass(&mut self, checker: &mut BindingChecker<'a>) -> bool {
        let before = self.bound.len();
        // The replicas of a workload come in a row, and what blocks one of them blocks the next.
        let mut blocked = None;
        self.blocked.retain(|&planned| {
            let (node, pod) = planned;
            let attempt = Some((node, Arc::as_ptr(&pod.spec)));
            if blocked != attempt {
                match checker.bind(node, pod).map_err(|fault| fault.rule) {
                    Err(Rule::Spread { .. } | Rule::Affinity(_) | Rule::AntiAffinity(_)) => {
                        blocked = attempt
                    }
                    Err(_) => self.misfits.push(planned),
                    Ok(()) => self.bound.push(planned),
                }
            }
            blocked == attempt
        });
        self.bound.len() > before
    }
}
