//! `joiner migrate check`: says whether Joiner can take over from Karpenter. `joiner-preview` makes
//! the checks, and this module prints them.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use joiner_k8s_client::Collection;
use joiner_model::Timestamp;
use joiner_preview::migrate::{
    self, Installation, MigrationFinding, MigrationInput, MigrationReport, Monitors,
    RepackEstimate, Severity,
};
use serde_json::{Value, json};

use crate::exit::ExitStatus;
use crate::input::InputArgs;
use crate::output::{OutputArgs, one_line};
use crate::units::HOURS_A_MONTH;

const EXAMPLES: &str = "Examples:
  joiner migrate check --values joiner-values.yaml    # the current cluster
  joiner migrate check --from-account                 # and the account's alarms and metric filters
  joiner migrate check -f dump.yaml -o json           # a dump, as docs/migrate.md describes

Nothing in the cluster is changed. The exit status is 1 if something blocks the switch.";

/// The subcommands of `joiner migrate`.
#[derive(clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// Say what is unsupported, what a repack would save, what would clash or lose its data, and
    /// which chart values carry the configuration over
    #[command(after_help = EXAMPLES)]
    Check(CheckArgs),
}

/// The arguments of `joiner migrate check`.
#[derive(clap::Args)]
pub struct CheckArgs {
    /// Also write the chart values to this file
    #[arg(long, value_name = "FILE")]
    values: Option<PathBuf>,
    /// Check pods and alarms against these chart values, in place of those that are worked out; may
    /// be repeated, as with Helm
    #[arg(long, value_name = "FILE")]
    with_values: Vec<PathBuf>,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    input: InputArgs,
}

/// Returns the collections that the check reads beside those that every command does.
fn collections() -> Vec<Collection> {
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
    let others = [
        Collection::new("", "v1", "ServiceAccount", "serviceaccounts"),
        Collection::new("", "v1", "Service", "services"),
        Collection::new("", "v1", "ConfigMap", "configmaps"),
        Collection::new(
            "cloudwatch.aws.amazon.com",
            "v1alpha1",
            "AmazonCloudWatchAgent",
            "amazoncloudwatchagents",
        ),
    ];
    ours.chain(others).collect()
}

/// Reads the files of `--with-values`, each laid over those before it.
fn read_values(paths: &[PathBuf]) -> Result<Option<Value>> {
    let mut all = None;
    for path in paths {
        let read = || {
            let text = joiner_agent_base::config::read_text(path)?;
            // A snippet could quote a password.
            let options = serde_saphyr::options! { with_snippet: false };
            let values: Value = serde_saphyr::from_str_with_options(&text, options)?;
            ensure!(values.is_object() || values.is_null(), "it is not a map");
            anyhow::Ok(values)
        };
        let values = read().with_context(|| format!("cannot read {}", path.display()))?;
        let all = all.get_or_insert_with(|| json!({}));
        if values.is_object() {
            migrate::overlay(all, &values);
        }
    }
    Ok(all)
}

/// Writes the file of `--values`. A new one that holds secrets can be read only by its owner.
fn write_values(path: &Path, report: &MigrationReport) -> Result<()> {
    let text = serde_saphyr::to_string(&report.whole_values)?;
    let mut options = std::fs::File::options();
    options.write(true).create(true).truncate(true);
    #[cfg(unix)]
    if report.whole_values != report.values {
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    }
    Ok(options.open(path)?.write_all(text.as_bytes())?)
}

#[cfg(feature = "aws")]
fn read_monitors(region: &str) -> Result<Monitors> {
    use joiner_aws_provider::monitors;

    let both =
        async { tokio::try_join!(monitors::alarms(region), monitors::metric_filters(region)) };
    let both = tokio::runtime::Runtime::new()?.block_on(both);
    let (alarms, metric_filters) = both.context(crate::exit::ExternalFailure::AWS)?;
    Ok(Monitors {
        alarms,
        metric_filters,
    })
}

#[cfg(not(feature = "aws"))]
fn read_monitors(_region: &str) -> Result<Monitors> {
    anyhow::bail!("--from-account needs AWS support, which this build of joiner leaves out")
}

pub fn run(Command::Check(args): Command) -> Result<ExitStatus> {
    let chosen_values = read_values(&args.with_values)?;
    let (input, mut objects) = args
        .input
        .load_with_raw(migrate::needs_raw_json, &collections())?;
    if let Some(release) =
        migrate::current_release(&objects).filter(|_| args.input.files.is_empty())
    {
        // Of all Secrets, only the one with this release's values is read.
        let labels = format!("owner=helm,status=deployed,name={}", release.name);
        let secrets = Collection::new("", "v1", "Secret", "secrets")
            .in_namespace(&release.namespace)
            .with_labels(&labels);
        let cluster = &args.input.cluster;
        cluster.for_each_of(&[secrets], |secret| objects.push(secret))?;
    }
    let from_account = args.input.catalog.from_account;
    let monitors = from_account.then(|| read_monitors(&input.catalog.region));
    let cluster = MigrationInput {
        objects,
        records: input.objects,
        unread: input.errors,
        settings: input.settings,
        catalog: input.catalog,
        chosen_values,
        monitors: monitors.transpose()?,
    };
    let report = migrate::check(cluster, Timestamp::now());
    if let Some(path) = &args.values {
        write_values(path, &report).with_context(|| format!("cannot write {}", path.display()))?;
    }
    let values = serde_saphyr::to_string(&report.values)?;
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
        .map(|(name, value)| {
            let value = one_line(value.unwrap_or("none found"));
            format!("{:16}{value}", format!("{name}:"))
        })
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
        .map(|(number, step)| format!("\n  {number}. {}", one_line(step)))
        .collect();
    format!(
        "{word} {}: {}{steps}",
        finding.id,
        one_line(&finding.message)
    )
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
            one_line(&first.node),
            one_line(&first.reason.to_string())
        );
    }
    text
}
