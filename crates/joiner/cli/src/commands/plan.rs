//! `joiner plan`: packs the pending pods onto nodes, verifies the plan, and prints the nodes with
//! their cost.

mod document;
mod table;

use std::time::{Duration, Instant};

use anyhow::Result;
use joiner_preview::ClusterDemand;

use crate::exit::ExitStatus;
use crate::input::InputArgs;
use crate::output::{self, OutputArgs, ReportArgs};
use crate::report::HtmlReport;
use document::PlanDocument;

const EXAMPLES: &str = "Examples:
  joiner plan -f manifests/       # from files, with no cluster and no AWS account
  joiner plan --at-max -o json    # the current cluster, with every autoscaler at its maximum
  helm template shop ./chart | joiner plan -f - -f pools/

The exit status is 1 if some pod has no node.";

/// The arguments of `joiner plan`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    output: OutputArgs,
    /// List every node, even of a large plan
    #[arg(long)]
    all_nodes: bool,
    /// Print the times of reading, solving and verifying, and the peak memory, to stderr
    #[arg(long)]
    timings: bool,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    input: InputArgs,
}

#[derive(Default)]
struct Timings {
    read: Duration,
    solve: Duration,
    verify: Duration,
}

pub fn run(args: Args) -> Result<ExitStatus> {
    args.report.check()?;
    let mut timings = Timings::default();
    let start = Instant::now();
    let mut input = args.input.load()?;
    let demand = ClusterDemand::of(&mut input.index());
    timings.read = start.elapsed();
    let verified = demand.packed_by(|snapshot| {
        let plan = joiner_planner::plan_with_bound(snapshot);
        timings.solve = start.elapsed() - timings.read;
        plan
    });
    timings.verify = start.elapsed() - timings.read - timings.solve;
    verified.warning().iter().for_each(output::warn);
    let mut plan = verified.plan;
    if let Some(cause) = &input.no_pool {
        plan.unplaced
            .iter_mut()
            .for_each(|unplaced| unplaced.reason = format!("no NodePool could be read ({cause})"));
    }
    plan.warnings.iter().for_each(output::warn);
    args.output.print(&PlanDocument::new(&plan, &input), || {
        table::render(&plan, &demand.snapshot, args.all_nodes)
    })?;
    let plan_warnings: Vec<_> = plan.warnings.iter().map(ToString::to_string).collect();
    let remarks = [
        &input.errors[..],
        &plan_warnings,
        &input.warnings,
        &input.notes,
    ];
    args.report.write(|| HtmlReport {
        notes: remarks.concat(),
        ..HtmlReport::of_plan(&plan)
    })?;
    if args.timings {
        timings.print();
    }
    Ok(input.status.max(if plan.unplaced.is_empty() {
        ExitStatus::Success
    } else {
        ExitStatus::Findings
    }))
}

impl Timings {
    fn print(&self) {
        for (step, time) in [
            ("read", self.read),
            ("solve", self.solve),
            ("verify", self.verify),
        ] {
            output::print_labeled(step, format_args!("{:.1} ms", time.as_secs_f64() * 1000.0));
        }
        #[cfg(unix)]
        if let Ok(usage) = nix::sys::resource::getrusage(nix::sys::resource::UsageWho::RUSAGE_SELF)
        {
            let per_mebibyte = if cfg!(target_os = "macos") {
                1 << 20
            } else {
                1 << 10
            };
            output::print_labeled(
                "peak memory",
                format_args!("{} MiB", usage.max_rss() / per_mebibyte),
            );
        }
    }
}
