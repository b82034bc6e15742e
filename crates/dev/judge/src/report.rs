//! Sums up what the scheduler has answered.

use std::collections::BTreeMap;
use std::fmt;

use crate::examination::{Examination, Finding, Spoiler};
use crate::filters::Plugin;
use crate::scheduler::Scheduler;
use crate::trial::{Answers, Trial};

/// The findings of a run, and how much it has put to the test.
#[derive(Debug, Default)]
pub struct Report {
    pub findings: Vec<Finding>,
    pub cases: usize,
    /// The bindings that Joiner would send.
    pub bindings: usize,
    /// The pairs of a pod and a node that the scheduler has judged.
    pub verdicts: usize,
    /// How often each plugin was the only one to refuse such a pair.
    pub refusals: BTreeMap<Plugin, Refusals>,
    /// The unschedulable pods for which the search found no place.
    pub proven: usize,
    /// Those for which it gave up.
    pub gave_up: usize,
    /// The cases in which Joiner's own bindings leave a planned pod to be planned again.
    pub spoiled_by_order: usize,
    /// Those in which a spread does so, which counts the DaemonSet pods of new nodes.
    pub spoiled_by_daemons: usize,
}

/// The refusals of one plugin, by whether their case has rules for other plugins too.
#[derive(Debug, Clone, Copy, Default)]
pub struct Refusals {
    pub alone: usize,
    pub mixed: usize,
}

impl Report {
    /// Puts the trials of some cases before the scheduler, and adds the outcome.
    pub fn hear(&mut self, scheduler: &Scheduler, examinations: &[Examination]) {
        let trials: Vec<_> = examinations.iter().map(|it| &it.trial).collect();
        let counterexamples: Vec<_> = examinations
            .iter()
            .filter_map(|it| it.counterexample.as_ref())
            .collect();
        let mut confirmations = scheduler.hear(&counterexamples).into_iter();
        for (examination, answers) in examinations.iter().zip(scheduler.hear(&trials)) {
            let confirmation = examination
                .counterexample
                .as_ref()
                .and_then(|_| confirmations.next());
            self.findings
                .extend(examination.findings(&answers, confirmation.as_ref()));
            self.count_verdicts(&examination.trial, &answers);
            self.cases += 1;
            self.bindings += examination.decisions.bindings.len();
            self.proven += examination.proven;
            self.gave_up += examination.gave_up;
            match examination.spoiled_by {
                Some(Spoiler::OrderOfBinding) => self.spoiled_by_order += 1,
                Some(Spoiler::NewDaemons) => self.spoiled_by_daemons += 1,
                None => {}
            }
        }
    }

    fn count_verdicts(&mut self, trial: &Trial, answers: &Answers) {
        for (refusals, feasible) in trial.expected_refusals().iter().zip(answers) {
            for (node, plugins) in trial.case.nodes.iter().zip(refusals) {
                self.verdicts += 1;
                if let [plugin] = plugins[..]
                    && !feasible.contains(&node.name)
                {
                    let refusals = self.refusals.entry(plugin).or_default();
                    refusals.alone += usize::from(!trial.case.is_mixed);
                    refusals.mixed += usize::from(trial.case.is_mixed);
                }
            }
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for finding in &self.findings {
            writeln!(f, "{finding}")?;
        }
        writeln!(
            f,
            "{} findings in {} cases",
            self.findings.len(),
            self.cases
        )?;
        writeln!(
            f,
            "{} bindings; a pod is left to be planned again by their order in {} cases, and by a \
             spread that counts new DaemonSet pods in {}",
            self.bindings, self.spoiled_by_order, self.spoiled_by_daemons
        )?;
        writeln!(
            f,
            "{} pods shown to be unschedulable; the search gave up on {}",
            self.proven, self.gave_up
        )?;
        writeln!(
            f,
            "{} verdicts on a pod and a node, with these refusals by just one plugin, in cases for \
             that plugin and in mixed ones:",
            self.verdicts
        )?;
        for plugin in Plugin::ALL {
            let Refusals { alone, mixed } = self.refusals.get(&plugin).copied().unwrap_or_default();
            writeln!(f, "{alone:>8} {mixed:>8} {plugin:?}")?;
        }
        Ok(())
    }
}
