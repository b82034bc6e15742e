//! `joiner explain`: says why a pod is Pending, or why a node is or is not disrupted.
//! `joiner-preview` works out the answer, and this module prints it.

use std::sync::Arc;

use anyhow::{Context, Result};
use joiner_engine::Index;
use joiner_model::Timestamp;
use joiner_preview::{DisruptionState, NodeReport, PodReport, PodState, explain_node, explain_pod};

use crate::exit::ExitStatus;
use crate::input::InputArgs;
use crate::output::{self, OutputArgs};

#[derive(Clone, Copy, clap::ValueEnum)]
enum ExplainKind {
    /// Why it is Pending
    #[value(aliases = ["pods", "po"])]
    Pod,
    /// Why it stays, drifts or leaves, where its pods would go, and what blocks that
    #[value(aliases = ["nodes", "no", "nodeclaim"])]
    Node,
}

const EXAMPLES: &str = "Examples:
  joiner explain pod shop/web-0
  joiner explain node ip-10-0-1-23.ec2.internal
  joiner explain node default-x7k2p -f dump.yaml --at 2026-06-01T22:00:00Z

The exit status is 1 if the pod can have no node, or if something blocks the node.";

/// The arguments of `joiner explain`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// What to explain
    #[arg(value_enum)]
    kind: ExplainKind,
    /// A pod's NAME or NAMESPACE/NAME; a Node's or NodeClaim's name
    name: String,
    /// Judge budgets, expiry and consolidateAfter at this time, such as 2026-06-01T22:00:00Z
    /// [default: now]
    #[arg(long, value_name = "TIME")]
    at: Option<Timestamp>,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    input: InputArgs,
}

pub fn run(args: Args) -> Result<ExitStatus> {
    let input = args.input.load()?;
    let mut index = Index::of(
        Arc::new(input.catalog),
        Arc::new(input.settings),
        input.objects,
    );
    let stuck = match args.kind {
        ExplainKind::Pod => {
            let (namespace, name) = args
                .name
                .split_once('/')
                .unwrap_or((&args.input.namespace, &args.name));
            let pod = index.pod(namespace, name).cloned().with_context(|| {
                format!(
                    "there is no pod {namespace}/{name}; a workload's pods in files are named \
                     WORKLOAD-0 and so on"
                )
            })?;
            let report = explain_pod(&mut index, &pod);
            args.output.print(&report, || pod_text(&report))?;
            report.state == PodState::Unschedulable
        }
        ExplainKind::Node => {
            let report = explain_node(&index, args.at.unwrap_or_else(Timestamp::now), &args.name)
                .with_context(|| format!("there is no Node or NodeClaim {}", args.name))?;
            report.warnings.iter().for_each(output::warn);
            args.output.print(&report, || node_text(&report))?;
            report.state == DisruptionState::Blocked
        }
    };
    Ok(input.status.max(if stuck {
        ExitStatus::Findings
    } else {
        ExitStatus::Success
    }))
}

fn pod_text(report: &PodReport) -> String {
    let mut paragraphs = vec![output::one_line(&format!(
        "Pod {} {}.",
        report.pod, report.summary
    ))];
    if !report.refused_by.is_empty() {
        let rows = report
            .refused_by
            .iter()
            .map(|(why, nodes)| [nodes.to_string(), why.clone()]);
        paragraphs.push(output::table(&["NODES", "WHY NOT THERE"], rows));
    }
    paragraphs.join("\n\n")
}

fn node_text(report: &NodeReport) -> String {
    let price = report
        .hourly_cost
        .map(|price| format!("${price:.4} an hour"));
    let facts = [
        ("Type", report.instance_type.clone()),
        ("Price", price),
        ("Pool", report.node_pool.clone()),
        (
            "Drift",
            report
                .drift
                .as_ref()
                .map(|drift| format!("{}: {}", drift.reason, drift.message)),
        ),
        ("Health", report.health.clone()),
        ("Expires", report.expires.map(|time| format!("{time:.0}"))),
        ("Budget", report.budget.clone()),
    ];
    let blockers = report
        .blockers
        .iter()
        .map(|blocker| ("Blocker", Some(blocker.clone())));
    let lines: Vec<_> = blockers
        .chain(facts)
        .filter_map(|(name, value)| Some(format!("{:9}{}", format!("{name}:"), value?)))
        .collect();
    let mut paragraphs = vec![
        output::one_line(&format!("Node {} {}.", report.node, report.summary)),
        output::lines(lines),
    ];
    if !report.destinations.is_empty() {
        let rows = report
            .destinations
            .iter()
            .map(|found| [found.pod.clone(), found.place()]);
        paragraphs.push(output::table(&["POD", "WOULD GO TO"], rows));
    }
    paragraphs.join("\n\n")
}
