//! Turns Joiner's decisions about a case into trials, and the scheduler's answers into findings.

use std::collections::BTreeSet;
use std::fmt;

use crate::case::{Case, Claim, FOREIGN_DEVICES, Pod};
use crate::filters::{Cluster, Plugin};
use crate::joiner::Decisions;
use crate::search::{GaveUp, find_assignment, find_order};
use crate::trial::{Answers, Step, Trial};

/// A kind of fault.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// The scheduler refuses a pod on a node to which Joiner would bind it.
    WrongBinding,
    /// The scheduler accepts the placements of the plan in no order.
    WrongPlan,
    /// The packer's plan fails Joiner's own verification.
    Unverified,
    /// Joiner leaves a pod out, and the scheduler accepts a way to run it with those that it placed.
    Stranded,
    /// The judge's own filters differ from the scheduler's, so its search cannot be trusted.
    WrongJudge,
}

/// A fault in one case.
#[derive(Debug, Clone)]
pub struct Finding {
    pub case: String,
    pub fault: Fault,
    /// The plugins that refuse a pod, according to the judge's own filters.
    pub plugins: Vec<Plugin>,
    pub detail: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {:?}: {}", self.case, self.fault, self.detail)
    }
}

/// What can keep a plan that is sound by Joiner's policies from being carried out in full.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Spoiler {
    /// It could be carried out, but no longer after Joiner's own bindings.
    OrderOfBinding,
    /// A spread counts the DaemonSet pods of the new nodes.
    NewDaemons,
}

/// The trials of one case.
pub struct Examination {
    pub decisions: Decisions,
    /// It has Joiner's bindings, then the rest of the plan, and then questions about the other pods.
    pub trial: Trial,
    /// A way to run one more pod than Joiner does.
    pub counterexample: Option<Trial>,
    /// Why a pod of the plan would have to be planned again, if one would.
    pub spoiled_by: Option<Spoiler>,
    /// How many unschedulable pods the search has shown to be so.
    pub proven: usize,
    pub gave_up: usize,
}

impl Examination {
    pub fn of(case: &Case) -> Self {
        Self::of_decisions(case, Decisions::of(case))
    }

    pub fn of_decisions(case: &Case, decisions: Decisions) -> Self {
        let (steps, spoiled_by) = steps(&decisions);
        let mut examination = Self {
            trial: Trial {
                case: decisions.launched.clone(),
                steps,
                without: None,
            },
            decisions,
            counterexample: None,
            spoiled_by,
            proven: 0,
            gave_up: 0,
        };
        examination.search(case);
        examination
    }

    fn search(&mut self, case: &Case) {
        let is_unplaced = |pod: &&Pod| {
            self.decisions
                .unplaced
                .iter()
                .any(|(name, _)| *name == pod.name)
        };
        let unplaced: Vec<_> = case.pods.iter().filter(is_unplaced).collect();
        if unplaced.is_empty() {
            return;
        }
        let is_placed = |pod: &Pod| unplaced.iter().all(|other| other.name != pod.name);
        let launchable = case.launchable(&self.decisions.types);
        // Joiner says that it plans resource claims only for NVIDIA and Neuron devices. The claim of
        // a running pod stays allocated on its node.
        let is_planned = |pod: &&&Pod| {
            (pod.template.devices.as_ref())
                .is_none_or(|(class, _)| class != FOREIGN_DEVICES && pod.node.is_none())
        };
        for name in unplaced.iter().filter(is_planned).map(|pod| &pod.name) {
            let case = &case.drained(|pod| is_placed(pod) || pod.name == *name);
            let placed: Vec<_> = case.pending().filter(|pod| is_placed(pod)).collect();
            let pod = case.pending().find(|pod| pod.name == *name);
            let pod = pod.expect("an unplaced pod is pending or on a leaving node");
            match find_assignment(case, &launchable, pod, &placed) {
                Err(GaveUp) => self.gave_up += 1,
                Ok(None) => self.proven += 1,
                Ok(Some(found)) => {
                    let mut case = case.clone();
                    case.nodes.extend(found.new_nodes);
                    let steps = found.bindings.into_iter().map(|(pod, node)| Step {
                        pod: pod.clone(),
                        node: Some(node),
                    });
                    self.counterexample = Some(Trial {
                        case,
                        steps: steps.collect(),
                        without: None,
                    });
                    return;
                }
            }
        }
    }

    /// `answers` are for the trial, and `confirmation` for the counterexample if there is one.
    pub fn findings(&self, answers: &Answers, confirmation: Option<&Answers>) -> Vec<Finding> {
        let mut found = Vec::new();
        if let Some(violation) = self.decisions.faults.first() {
            found.push((Fault::Unverified, Vec::new(), violation.to_string()));
        }
        let refusals = self.trial.expected_refusals();
        for (at, (step, feasible)) in self.trial.steps.iter().zip(answers).enumerate() {
            let (fault, nodes) = match self.decisions.bindings.get(at) {
                Some(binding) => (Fault::WrongBinding, binding.allowed.clone()),
                None => (Fault::WrongPlan, BTreeSet::from_iter(step.node.clone())),
            };
            if let Some(node) = nodes.difference(feasible).next() {
                let position = self.trial.case.nodes.iter().position(|it| it.name == *node);
                let plugins = refusals
                    .get(at)
                    .zip(position)
                    .map_or(&[][..], |(step, node)| &step[node]);
                found.push((
                    fault,
                    plugins.to_vec(),
                    format!(
                        "{} is refused on {node} by {plugins:?}; the plan is {}",
                        step.pod.name,
                        describe(&self.trial)
                    ),
                ));
            }
        }
        let counterexample = self.counterexample.as_ref().zip(confirmation);
        for (trial, answers) in [(&self.trial, answers)].into_iter().chain(counterexample) {
            let expected = trial.expected_answers();
            let mut steps = trial.steps.iter().zip(expected.iter().zip(answers));
            if let Some((step, (expected, actual))) =
                steps.find(|(_, (expected, actual))| expected != actual)
            {
                found.push((
                    Fault::WrongJudge,
                    Vec::new(),
                    format!(
                        "{} passes on {actual:?}, not on {expected:?}",
                        step.pod.name
                    ),
                ));
            }
        }
        if let Some((trial, answers)) = counterexample
            && !trial
                .steps
                .iter()
                .zip(answers)
                .any(|(step, feasible)| step.is_refused(feasible))
        {
            let is_run = |pod: &String| trial.steps.iter().any(|step| step.pod.name == *pod);
            let stranded = self
                .decisions
                .unplaced
                .iter()
                .filter(|(pod, _)| is_run(pod));
            found.extend(stranded.map(|(pod, reason)| {
                let (planned, better) = (describe(&self.trial), describe(trial));
                (Fault::Stranded, Vec::new(), format!("{pod} is left out of {planned}, but runs in {better}; the reason given: {reason}"))
            }));
        }
        let finding = |(fault, plugins, detail)| Finding {
            plugins,
            case: self.trial.case.name.clone(),
            fault,
            detail,
        };
        found.into_iter().map(finding).collect()
    }

    /// Returns what would be found if the scheduler agreed with the judge's own filters.
    pub fn expected_findings(&self) -> Vec<Finding> {
        let confirmation = self.counterexample.as_ref().map(Trial::expected_answers);
        self.findings(&self.trial.expected_answers(), confirmation.as_ref())
    }
}

/// Returns the steps of Joiner's trial, and what keeps a sound plan from being finished.
fn steps(decisions: &Decisions) -> (Vec<Step>, Option<Spoiler>) {
    let case = &decisions.launched;
    let empty = Cluster::new(case);
    let placement = |pod: &str, node: &str| {
        let pod = case
            .pending()
            .find(|it| it.name == pod)
            .expect("a pending pod");
        (pod, empty.position(node).expect("a node of the case"))
    };
    let bound: Vec<_> = decisions
        .bindings
        .iter()
        .map(|it| placement(&it.pod, &it.node))
        .collect();
    let left: Vec<_> = decisions
        .left
        .iter()
        .map(|(pod, node)| placement(pod, node))
        .collect();
    let mut landed = empty.clone();
    landed.pods.extend(&bound);
    // Joiner may plan for a pod whose claim is about to be confirmed or freed, but must not bind it yet.
    let is_awaited = |claim: &Claim| {
        claim.unconfirmed
            || case
                .pods
                .iter()
                .any(|pod| pod.terminating && pod.claims.contains(&claim.name))
    };
    let is_early = left
        .iter()
        .any(|(pod, _)| case.claims_of(pod).any(is_awaited));
    let all = [&bound[..], &left].concat();
    let as_planned = Cluster {
        spares_new_daemons: true,
        ..empty.clone()
    };
    let (rest, spoiled_by) = match find_order(&landed, &left) {
        Some(order) => (order, None),
        None if is_early => (Vec::new(), None),
        None if find_order(&empty, &all).is_some() => (Vec::new(), Some(Spoiler::OrderOfBinding)),
        None if find_order(&as_planned, &all).is_some() => (Vec::new(), Some(Spoiler::NewDaemons)),
        None => (left, None),
    };
    let mut steps: Vec<_> = (bound.iter().chain(&rest))
        .map(|&(pod, node)| Step {
            pod: pod.clone(),
            node: Some(case.nodes[node].name.clone()),
        })
        .collect();
    let mut others: Vec<_> = case
        .pending()
        .filter(|pod| steps.iter().all(|step| step.pod.name != pod.name))
        .collect();
    others.dedup_by_key(|pod| &pod.template);
    steps.extend(others.into_iter().map(|pod| Step {
        pod: pod.clone(),
        node: None,
    }));
    (steps, spoiled_by)
}

/// Lists the bindings of a trial, with the type and the topology domains of each node.
fn describe(trial: &Trial) -> String {
    let keys = [joiner_model::keys::INSTANCE_TYPE]
        .into_iter()
        .chain(crate::case::TOPOLOGY_KEYS.into_iter().skip(1));
    let binding = |step: &Step| {
        let node = trial
            .case
            .nodes
            .iter()
            .find(|node| Some(&node.name) == step.node.as_ref())?;
        let labels: Vec<_> = keys.clone().filter_map(|key| node.label(key)).collect();
        Some(format!(
            "{} on {} ({})",
            step.pod.name,
            node.name,
            labels.join(" ")
        ))
    };
    format!(
        "[{}]",
        trial
            .steps
            .iter()
            .filter_map(binding)
            .collect::<Vec<_>>()
            .join(", ")
    )
}
