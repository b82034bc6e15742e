//! Faults are planted in Joiner's decisions, to show that the judge can fail.

use joiner_judge::{
    Binding, Case, Decisions, Examination, Fault, Plugin, Report, Scheduler, Trial,
};

/// Replaces the end of Joiner's decisions by a binding that only this plugin refuses, if the case has
/// one.
fn with_wrong_binding(case: &Case, honest: &Examination, plugin: Plugin) -> Option<Examination> {
    let refusals = honest.trial.expected_refusals();
    let mut steps = refusals
        .iter()
        .enumerate()
        .take(honest.decisions.bindings.len() + 1);
    let (step, node) = steps
        .find_map(|(step, nodes)| Some((step, nodes.iter().position(|it| *it == [plugin])?)))?;
    let node = honest.trial.case.nodes[node].name.clone();
    let pod = honest.trial.steps[step].pod.name.clone();
    let mut decisions = Decisions {
        left: Vec::new(),
        unplaced: Vec::new(),
        faults: Vec::new(),
        ..Decisions::of(case)
    };
    decisions.bindings.truncate(step);
    decisions.bindings.push(Binding {
        pod,
        allowed: [node.clone()].into(),
        node,
    });
    Some(Examination::of_decisions(case, decisions))
}

/// Has Joiner give up on the last pod of a plan that it could carry out alone.
fn with_stranded_pod(case: &Case) -> Option<Examination> {
    let mut decisions = Decisions::of(case);
    if decisions.bindings.len() < 5 || decisions.bindings.len() < case.pending().count() {
        return None;
    }
    let Binding { pod, .. } = decisions.bindings.pop()?;
    decisions.unplaced.push((pod, "planted".to_owned()));
    Some(Examination::of_decisions(case, decisions))
}

#[test]
fn a_wrong_binding_for_each_plugin_and_a_stranded_pod_are_found() {
    let mut cases = (0..2000).map(Case::generate);
    let mut wanted = Plugin::ALL.to_vec();
    let (mut plugins, mut planted) = (Vec::new(), Vec::new());
    while !wanted.is_empty() {
        let case = cases
            .next()
            .unwrap_or_else(|| panic!("no case is refused by {wanted:?} alone"));
        let honest = Examination::of(&case);
        let mut wrong = wanted
            .iter()
            .enumerate()
            .filter_map(|(at, plugin)| Some((at, with_wrong_binding(&case, &honest, *plugin)?)));
        if let Some((at, examination)) = wrong.next() {
            plugins.push(wanted.remove(at));
            planted.push(examination);
        }
    }
    planted.extend(cases.find_map(|case| with_stranded_pod(&case)));

    let scheduler = Scheduler::start();
    let mut report = Report::default();
    report.hear(&scheduler, &planted);
    let found: Vec<_> = report
        .findings
        .iter()
        .map(|it| (&it.case, it.fault))
        .collect();
    let faults = plugins
        .iter()
        .map(|_| Fault::WrongBinding)
        .chain([Fault::Stranded]);
    let expected: Vec<_> = planted
        .iter()
        .map(|it| &it.trial.case.name)
        .zip(faults)
        .collect();
    assert_eq!(
        (found, planted.len()),
        (expected, Plugin::ALL.len() + 1),
        "{report}"
    );

    // The scheduler accepts each of those bindings once its plugin is turned off.
    let without = |(examination, plugin): (&Examination, &Plugin)| Trial {
        without: Some(*plugin),
        ..examination.trial.clone()
    };
    let trials: Vec<_> = planted.iter().zip(&plugins).map(without).collect();
    for (trial, answers) in trials.iter().zip(scheduler.hear(&Vec::from_iter(&trials))) {
        let mut steps = trial.steps.iter().zip(&answers);
        assert!(
            !steps.any(|(step, feasible)| step.is_refused(feasible)),
            "{:?}",
            trial.without
        );
    }
}
