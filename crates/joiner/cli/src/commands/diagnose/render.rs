//! Formats a diagnosis as text.

use joiner_diagnose_logs::{Diagnosis, Finding, JoinOutcome, TimelineEntry};

use crate::output;

pub fn text(diagnosis: &Diagnosis) -> String {
    let headline = match (diagnosis.outcome, diagnosis.stage) {
        (JoinOutcome::Failed, Some(stage)) => {
            format!("The node stopped at the {} stage.", stage.as_str())
        }
        (JoinOutcome::Joined, _) => "The node joined, and no failure stands.".to_owned(),
        _ => {
            "No failure shows, but the evidence does not reach the node's registration.".to_owned()
        }
    };
    let mut parts = vec![headline];
    parts.extend(timeline(diagnosis));
    // Causes that were found by the same log lines share their evidence, which is shown once.
    for alike in diagnosis.causes.chunk_by(|a, b| a.evidence == b.evidence) {
        parts.extend(alike.iter().map(cause));
        parts.extend(alike.first().and_then(evidence));
    }
    parts.join("\n\n")
}

fn timeline(diagnosis: &Diagnosis) -> Option<String> {
    if diagnosis.timeline.is_empty() {
        return None;
    }
    let start = diagnosis.timeline.iter().filter_map(|step| step.time).min();
    let row = |step: &TimelineEntry| {
        let time = step.time.map(|time| format!("{time:.0}"));
        let after = step
            .time
            .zip(start)
            .map(|(time, start)| format!("+{}s", time.duration_since(start).as_secs()));
        [
            step.milestone.describe().to_owned(),
            time.unwrap_or_default(),
            after.unwrap_or_default(),
        ]
    };
    let columns = if start.is_some() { 3 } else { 1 };
    let rows = diagnosis
        .timeline
        .iter()
        .map(|step| row(step)[..columns].to_vec());
    Some(output::table(
        &["TIMELINE", "TIME", "AFTER"][..columns],
        rows,
    ))
}

fn cause(finding: &Finding) -> String {
    format!(
        "{} ({}): {}.\n  Fix: {}",
        finding.id,
        finding.confidence.as_str(),
        finding.title,
        finding.fix
    )
}

fn evidence(finding: &Finding) -> Option<String> {
    let line = |(number, text)| match finding.locations.get(number) {
        Some(location) => format!("  {location}: {text}"),
        None => format!("  {text}"),
    };
    let lines = output::lines(finding.evidence.iter().enumerate().map(line));
    if lines.is_empty() {
        None
    } else {
        Some(format!("Evidence:\n{lines}"))
    }
}
