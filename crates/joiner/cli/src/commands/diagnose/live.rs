//! `joiner diagnose` against a cluster. It reads the controller's records of failed joins, and
//! gathers fresh evidence from the API server and from AWS.

#[cfg(feature = "aws")]
mod aws;
mod bundle;
mod cluster;
mod summary;

use anyhow::{Result, bail};
use joiner_diagnose_logs::{Diagnosis, JoinOutcome, UNKNOWN};
use joiner_engine::join_failure::{JoinEvidence, JoinFailureRecord, LaunchShape};
use joiner_model::Timestamp;
use joiner_model::join::Texts;
use serde::Serialize;

use self::cluster::{ClusterReader, NodeLookup};
use self::summary::JoinSummary;
use super::render;
use crate::exit::ExitStatus;
use crate::input::ClusterArgs;
use crate::output;

/// The flags of `joiner diagnose` that only apply without `-f`.
#[derive(clap::Args)]
#[group(id = "live")]
#[command(next_help_heading = "Without -f")]
pub struct Args {
    #[command(flatten)]
    cluster: ClusterArgs,
    /// The controller's namespace [default: all are searched]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// The cluster, whose name is part of the boot logs' group [default: from the record, or the
    /// instance's tags]
    #[arg(long, env, value_name = "NAME")]
    cluster_name: Option<String>,
    /// Read the logs of a running machine that sends none, through SSM Run Command
    #[arg(long, requires = "name")]
    ssm: bool,
}

/// The diagnosis of one NodeClaim or instance, as it is printed.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct JoinReport {
    claim: Option<String>,
    instance: Option<String>,
    #[serde(flatten)]
    shape: LaunchShape,
    /// When the controller recorded this diagnosis. It is `None` for a fresh one.
    recorded: Option<Timestamp>,
    #[serde(flatten)]
    diagnosis: Diagnosis,
    /// For each source that gave no evidence, the reason.
    gaps: Texts,
}

pub fn run(args: &super::Args) -> Result<ExitStatus> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let has_failures = match &args.name {
        Some(name) => runtime.block_on(diagnose_one(
            args,
            name.strip_prefix("nodeclaim/").unwrap_or(name),
        ))?,
        None => {
            let data = runtime
                .block_on(async { ClusterReader::connect(&args.live).await?.records().await })?;
            let summary = JoinSummary::new(Timestamp::now(), &data);
            args.output.print(&summary, || summary.text())?;
            summary.failed > 0
        }
    };
    Ok(if has_failures {
        ExitStatus::Findings
    } else {
        ExitStatus::Success
    })
}

fn is_instance_id(name: &str) -> bool {
    name.strip_prefix("i-")
        .is_some_and(|id| [8, 17].contains(&id.len()) && id.bytes().all(|b| b.is_ascii_hexdigit()))
}

/// Prints the diagnosis of one NodeClaim or instance, and returns whether its join failed.
async fn diagnose_one(args: &super::Args, name: &str) -> Result<bool> {
    let found = match async { ClusterReader::connect(&args.live).await?.find(name).await }.await {
        Err(error) if is_instance_id(name) => {
            output::warn(format_args!("{error:#}; going on with what AWS knows"));
            NodeLookup {
                instance: Some(name.to_owned()),
                ..NodeLookup::default()
            }
        }
        found => found?,
    };
    if found.claim.is_none() && found.record.is_none() && found.instance.is_none() {
        bail!(
            "there is no NodeClaim {name}, and no record of one; `joiner diagnose` lists the \
             recent failures"
        );
    }
    let is_explained = found
        .record
        .as_ref()
        .is_some_and(|record| record.cause != UNKNOWN);
    let mut evidence = found.evidence();
    let mut is_not_listed = false;
    if !is_explained || args.bundle.is_some() || args.live.ssm {
        is_not_listed = ask_aws(&args.live, &found, &mut evidence).await;
    }
    if evidence.texts.is_empty()
        && found.claim.is_none()
        && found.record.is_none()
        && found.node.is_none()
    {
        return Err(nothing_known(name, &evidence.gaps, is_not_listed));
    }
    if let Some(path) = &args.bundle {
        bundle::write(path, &evidence)?;
        output::note(format_args!("the evidence is in {}", path.display()));
    }
    let report = JoinReport::new(found, evidence);
    args.output.print(&report, || report.text())?;
    Ok(report.diagnosis.outcome == JoinOutcome::Failed)
}

/// An id that EC2 does not list is bad input. Any other reason to know nothing is a failure of AWS.
fn nothing_known(name: &str, gaps: &Texts, is_not_listed: bool) -> anyhow::Error {
    let why = gaps.get("ec2").map_or("", String::as_str);
    let error = anyhow::anyhow!("nothing is known of {name}: {why}");
    if is_not_listed {
        error
    } else {
        error.context(crate::exit::ExternalFailure::AWS)
    }
}

#[cfg(feature = "aws")]
use self::aws::ask as ask_aws;

#[cfg(not(feature = "aws"))]
async fn ask_aws(args: &Args, found: &NodeLookup, evidence: &mut JoinEvidence) -> bool {
    let _ = (&args.cluster_name, args.ssm, &found.class);
    evidence.gaps.insert(
        "ec2".to_owned(),
        "this build of joiner has no AWS support".to_owned(),
    );
    false
}

impl JoinReport {
    fn new(
        NodeLookup {
            claim,
            instance,
            record,
            ..
        }: NodeLookup,
        evidence: JoinEvidence,
    ) -> Self {
        let fresh = Self {
            shape: claim.as_deref().map(LaunchShape::of).unwrap_or_default(),
            claim: claim.map(|claim| claim.name.clone()),
            instance,
            recorded: None,
            diagnosis: evidence.diagnose(),
            gaps: evidence.gaps,
        };
        let Some(JoinFailureRecord {
            claim,
            shape,
            time,
            cause,
            diagnosis,
            ..
        }) = record
        else {
            return fresh;
        };
        let fresh = Self {
            claim: Some(claim),
            shape,
            ..fresh
        };
        // The user may be allowed to read more than the controller was, so a fresh diagnosis can
        // find a cause where the record has none.
        let knows_more = cause == UNKNOWN
            && fresh
                .diagnosis
                .causes
                .first()
                .is_some_and(|first| first.id != UNKNOWN);
        if knows_more {
            fresh
        } else {
            Self {
                recorded: Some(time),
                diagnosis,
                ..fresh
            }
        }
    }

    fn text(&self) -> String {
        let LaunchShape {
            node_class,
            image,
            instance_type,
            zone,
        } = &self.shape;
        let names = self
            .claim
            .iter()
            .chain(&self.instance)
            .chain([instance_type, zone, image]);
        let mut head = names
            .filter(|name| !name.is_empty())
            .cloned()
            .collect::<Vec<_>>()
            .join("  ");
        head.extend(self.recorded.map(|time| {
            format!("\nThe controller's verdict of {time:.0}, for EC2NodeClass {node_class}")
        }));
        let mut text = format!("{head}\n\n{}\n", render::text(&self.diagnosis).trim_end());
        if self.diagnosis.outcome != JoinOutcome::Joined && !self.gaps.is_empty() {
            text += "\nNo evidence from:\n";
            text.extend(
                self.gaps
                    .iter()
                    .map(|(source, why)| output::one_line(&format!("  {source}: {why}")) + "\n"),
            );
        }
        text
    }
}
