//! Has the real kube-scheduler judge Joiner on a range of random clusters, or prints one of them.

use anyhow::ensure;
use joiner_judge::{Case, Examination, Scheduler};
use serde_json::json;

/// The arguments of `joiner-bench judge`.
#[derive(clap::Args)]
pub struct Judge {
    /// The first seed
    first: u64,
    /// The seed after the last. Without it, the first seed's cluster is printed as manifests, cut
    /// down to what makes it fail if it does
    end: Option<u64>,
}

impl Judge {
    pub fn run(&self) -> anyhow::Result<()> {
        let Some(end) = self.end else {
            print_case(Case::generate(self.first));
            return Ok(());
        };
        let report = joiner_judge::judge(&Scheduler::start(), self.first..end);
        print!("{report}");
        ensure!(report.findings.is_empty(), "the scheduler found faults");
        Ok(())
    }
}

fn print_case(mut case: Case) {
    if let Some(finding) = Examination::of(&case).expected_findings().first() {
        case = case.shrink(finding);
    }
    for finding in Examination::of(&case).expected_findings() {
        eprintln!("{finding}");
    }
    println!(
        "{:#}",
        json!({"apiVersion": "v1", "kind": "List", "items": case.manifests()})
    );
}
