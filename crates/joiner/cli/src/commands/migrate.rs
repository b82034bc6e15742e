//! `joiner migrate check`: says whether Joiner can take over from Karpenter. `joiner-preview` makes
//! the checks, and this module prints them.

use std::path::PathBuf;

use anyhow::{Context, Result};
use joiner_k8s_client::Collection;
use joiner_model::Timestamp;
use joiner_preview::migrate::{
    self, Installation, MigrationFinding, MigrationInput, MigrationReport, RepackEstimate, Severity,
};

use crate::exit::ExitStatus;
use crate::input::InputArgs;
use crate::output::OutputArgs;
use crate::units::HOURS_A_MONTH;

const EXAMPLES: &str = "Examples:
  joiner migrate check --values joiner-values.yaml    # the current cluster
  joiner migrate check -f dump.yaml -o json           # a dump, as docs/migrate.md describes

Nothing in the cluster is changed. The exit status is 1 if something blocks the switch.";

/// The subcommands of `joiner migrate`.
#[derive(clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// Say what is unsupported, what a repack would save, what would clash, and which chart values
    /// to use
    #[command(after_help = EXAMPLES)]
    Check(CheckArgs),
}

/// The arguments of `joiner migrate check`.
#[derive(clap::Args)]
pub struct CheckArgs {
    /// Also write the chart values to this file
    #[arg(long, value_name = "FILE")]
    values: Option<PathBuf>,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    input: InputArgs,
}

pub fn run(Command::Check(args): Command) -> Result<ExitStatus> {
    let crds = Collection::new(
        "apiextensions.k8s.io",
        "v1",
        "CustomResourceDefinition",
        "customresourcedefinitions",
    );
    // Only Joiner's CRDs are listed, by name, because all of a cluster's CRDs can take a hundred
    // megabytes.
    let ours = joiner_k8s_manifests::crds()
        .into_iter()
        .filter_map(|crd| Some(crds.clone().named(crd["metadata"]["name"].as_str()?)));
    let accounts = Collection::new("", "v1", "ServiceAccount", "serviceaccounts");
    let (input, objects) = args.input.load_with_raw(
        migrate::needs_raw_json,
        &ours.chain([accounts]).collect::<Vec<_>>(),
    )?;
    let cluster = MigrationInput {
        objects,
        records: input.objects,
        unread: input.errors,
        settings: input.settings,
        catalog: input.catalog,
    };
    let report = migrate::check(cluster, Timestamp::now());
    let values = serde_saphyr::to_string(&report.values)?;
    if let Some(path) = &args.values {
        std::fs::write(path, &values)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    args.output.print(&report, || text(&report, &values))?;
    Ok(match report.ready {
        true => ExitStatus::Success,
        false if report.needs_upgrade() || args.input.files.is_empty() => ExitStatus::Findings,
        false => input.status.max(ExitStatus::Findings),
    })
}

fn text(report: &MigrationReport, values: &str) -> String {
    let mut parts = Vec::from_iter(report.karpenter.as_ref().map(installation));
    parts.extend(report.findings.iter().map(finding));
    parts.extend(report.repack.as_ref().map(repack));
    if !report.needs_upgrade() {
        let indented: Vec<_> = values.lines().map(|line| format!("  {line}")).collect();
        parts.push(format!("Chart values:\n{}", indented.join("\n")));
    }
    parts.push(
        match report
            .findings
            .iter()
            .filter(|finding| finding.severity == Severity::Blocker)
            .count()
        {
            0 => "Nothing blocks the switch. docs/migrate.md has the procedure.".to_owned(),
            1 => "1 finding blocks the switch.".to_owned(),
            count => format!("{count} findings block the switch."),
        },
    );
    parts.join("\n\n")
}

fn installation(karpenter: &Installation) -> String {
    let lease = karpenter
        .lease
        .as_ref()
        .map(|lease| format!("{}/{}", lease.namespace, lease.name));
    let facts = [
        ("Karpenter", karpenter.version.as_deref()),
        ("Namespace", Some(&karpenter.namespace)),
        if karpenter.managed_by_kops {
            ("Managed by", Some("kOps"))
        } else {
            ("Release", karpenter.release.as_deref())
        },
        ("ServiceAccount", Some(&karpenter.service_account)),
        ("Lease", lease.as_deref()),
    ];
    facts
        .map(|(name, value)| format!("{:16}{}", format!("{name}:"), value.unwrap_or("none found")))
        .join("\n")
}

fn finding(finding: &MigrationFinding) -> String {
    let word = match finding.severity {
        Severity::Blocker => "BLOCKER",
        Severity::Warning => "warning",
        Severity::Note => "note",
    };
    let steps: String = (1..)
        .zip(&finding.steps)
        .map(|(number, step)| format!("\n  {number}. {step}"))
        .collect();
    format!("{word} {}: {}{steps}", finding.id, finding.message)
}

fn repack(repack: &RepackEstimate) -> String {
    let RepackEstimate {
        nodes,
        hourly_cost,
        hourly_saving,
        launched_nodes,
        ..
    } = repack;
    let mut text = format!("Pools have {nodes} nodes for ${hourly_cost:.4} an hour. ");
    text += &match (repack.removed_nodes.len(), repack.evicted_pods.len()) {
        (0, _) => "A repack would save nothing.".to_owned(),
        (removed, evicted) => format!(
            "Once they opt in, a repack would save {}${hourly_saving:.4} an hour (${:.2} a \
             month).\nIt would remove {removed} nodes, launch {launched_nodes} and evict \
             {evicted} pods.",
            if repack.complete { "" } else { "at least " },
            hourly_saving * HOURS_A_MONTH,
        ),
    };
    if let Some(first) = repack.blocked_nodes.first() {
        text += &format!(
            "\nNodes that must stay: {}. {} stays, as {}.",
            repack.blocked_nodes.len(),
            first.node,
            first.reason
        );
    }
    text
}
