//! The first few hundred cases. `JUDGE_SEEDS=300..5000` runs others.

use joiner_judge::{Case, Examination, Plugin, Scheduler, judge};

#[test]
fn the_scheduler_refuses_no_binding_and_no_pod_is_stranded() {
    let seeds = std::env::var("JUDGE_SEEDS").unwrap_or("0..300".to_owned());
    let (first, end) = seeds.split_once("..").expect("a range");
    let seeds = first.parse().unwrap()..end.parse().unwrap();
    let report = judge(&Scheduler::start(), seeds);
    println!("{report}");
    for finding in &report.findings {
        let case = Case::generate(finding.case[1..].parse().unwrap()).shrink(finding);
        println!("{}", serde_json::json!(case));
        for finding in Examination::of(&case).expected_findings() {
            println!("{finding}");
        }
    }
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
