//! The first few hundred cases. `joiner-bench judge` runs any others.

use joiner_judge::{Plugin, Scheduler, judge};

#[test]
fn the_scheduler_refuses_no_binding_and_no_pod_is_stranded() {
    let report = judge(&Scheduler::start(), 0..300);
    assert!(
        report.findings.is_empty() && report.gave_up == 0,
        "{report}"
    );
    assert!(
        report.bindings > report.cases && report.proven > 0,
        "{report}"
    );
    let is_exercised =
        |plugin| (report.refusals.get(plugin)).is_some_and(|it| it.alone > 0 && it.mixed > 0);
    assert!(Plugin::ALL.iter().all(is_exercised), "{report}");
}
