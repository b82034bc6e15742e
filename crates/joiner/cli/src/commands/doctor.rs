//! `joiner doctor`: runs the preflight checks of each EC2NodeClass and of the interruption queue.
//! This module gathers the facts, and `joiner-diagnose-preflight` checks them.

#[cfg(feature = "aws")]
mod account;
mod objects;
mod report;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use joiner_diagnose_preflight::{
    AccountFacts, ClassFacts, ClusterSettings, Fact, QueueFacts, UnknownFact, check_class,
    check_queue,
};
use joiner_engine::{Index, preflight_subject};
use joiner_model::Timestamp;
use joiner_model::preflight::PreflightSubject;

use self::objects::DoctorInput;
#[cfg(feature = "aws")]
pub use self::objects::cluster_facts;
use self::report::DoctorReport;
use crate::exit::ExitStatus;
use crate::input::ClusterArgs;
use crate::output::OutputArgs;

const EXAMPLES: &str = "Examples:
  joiner doctor                    # every class of the cluster, against its account
  joiner doctor windows -o json    # one class
  joiner doctor -f nodepools/      # what files alone can show
  joiner doctor -f nodepools/ --from-account --cluster-name prod    # before they are applied

Nothing is created or changed. The exit status is 1 if a check fails.";

/// The arguments of `joiner doctor`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The EC2NodeClasses to check [default: all]
    #[arg(value_name = "CLASS")]
    classes: Vec<String>,
    /// A file, a folder, or - for standard input; may be repeated. Without it, the current cluster
    /// is read
    #[arg(
        short = 'f',
        long = "filename",
        value_name = "PATH",
        conflicts_with_all = ["kubeconfig", "context"]
    )]
    files: Vec<PathBuf>,
    /// With -f, also ask AWS
    #[arg(long, conflicts_with = "without_account")]
    from_account: bool,
    /// Read the cluster, but do not ask AWS
    #[arg(long)]
    without_account: bool,
    /// Exit with 1 also for a warning, or a check that could not be made
    #[arg(long)]
    strict: bool,
    /// The AWS region [default: the SDK's]
    #[arg(long)]
    region: Option<String>,
    /// The controller's IAM role, to check its use of EBS keys. If these credentials are its own, a
    /// denied dry run fails
    #[arg(long, value_name = "NAME")]
    controller_role: Option<String>,
    /// The control plane's version, such as 1.34 [default: the API server's, else EKS's]
    #[arg(long, value_name = "VERSION", value_parser = version)]
    kubernetes_version: Option<String>,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    controller: ControllerArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The controller's settings [default: those of its Deployment]")]
struct ControllerArgs {
    /// The cluster's name
    #[arg(long, env, value_name = "NAME")]
    cluster_name: Option<String>,
    /// The API server's URL, as nodes reach it
    #[arg(long, env, value_name = "URL")]
    cluster_endpoint: Option<String>,
    /// The API server's CA, as base64 of the PEM
    #[arg(long, env, value_name = "BASE64")]
    cluster_ca_bundle: Option<String>,
    /// The range of Service addresses
    #[arg(long, env, value_name = "CIDR")]
    cluster_cidr: Option<String>,
    /// The name or URL of the SQS queue
    #[arg(long, env, value_name = "QUEUE")]
    interruption_queue: Option<String>,
}

fn version(text: &str) -> Result<String, &'static str> {
    let minor = text
        .trim_start_matches('v')
        .strip_prefix("1.")
        .and_then(|rest| rest.split('.').next()?.parse::<u8>().ok());
    minor
        .map(|minor| format!("1.{minor}"))
        .ok_or("expected a version such as 1.34")
}

/// The facts for the checks of each EC2NodeClass, and for the check of the interruption queue.
struct CheckInputs {
    classes: Vec<ClassFacts>,
    queue: Fact<Option<QueueFacts>>,
}

pub fn run(args: Args) -> Result<ExitStatus> {
    let runtime = tokio::runtime::Runtime::new()?;
    let mut objects = if args.files.is_empty() {
        runtime.block_on(DoctorInput::of_cluster(&args.cluster))?
    } else {
        DoctorInput::of_files(&args.files)?
    };
    let subjects = args.subjects(&mut objects)?;
    let setting = |flag, given: &Option<String>| {
        given
            .clone()
            .filter(|it| !it.is_empty())
            .or_else(|| objects.setting(flag))
    };
    let flags = &args.controller;
    let cluster_settings = ClusterSettings {
        cluster_name: setting("cluster-name", &flags.cluster_name),
        endpoint: setting("cluster-endpoint", &flags.cluster_endpoint),
        ca_bundle: setting("cluster-ca-bundle", &flags.cluster_ca_bundle)
            .or_else(|| objects.cluster_settings.ca_bundle.clone()),
        service_cidr: setting("cluster-cidr", &flags.cluster_cidr),
        dns_ip: objects.cluster_settings.dns_ip.clone(),
        kubernetes_version: args
            .kubernetes_version
            .clone()
            .or_else(|| objects.cluster_settings.kubernetes_version.clone()),
    };
    let queue = setting("interruption-queue", &flags.interruption_queue);
    let gathered = if args.from_account || args.files.is_empty() && !args.without_account {
        runtime.block_on(account::gather(
            &args,
            &cluster_settings,
            &objects.cluster,
            &subjects,
            queue.as_deref(),
        ))?
    } else {
        let unknown_fact = UnknownFact::new("AWS was not asked");
        let facts = |subject: &Arc<PreflightSubject>| ClassFacts {
            subject: PreflightSubject::clone(subject),
            now: Timestamp::now(),
            cluster_settings: cluster_settings.clone(),
            cluster: objects.cluster.clone(),
            account: AccountFacts::unknown(&unknown_fact),
        };
        CheckInputs {
            classes: subjects.iter().map(facts).collect(),
            queue: Err(unknown_fact.clone()),
        }
    };

    let mut report = DoctorReport::default();
    for facts in &gathered.classes {
        report.add(Some(&facts.subject.class.name), check_class(facts));
    }
    let queue_name = if queue.is_some() || objects.controller.is_some() {
        Ok(queue.as_deref())
    } else {
        Err(UnknownFact::new(
            "the controller's Deployment was not found; name its queue with --interruption-queue",
        ))
    };
    report.add(None, [check_queue(queue_name, &gathered.queue)]);
    args.output.print(&report, || report.text())?;
    Ok(objects.status.max(if report.has_findings(args.strict) {
        ExitStatus::Findings
    } else {
        ExitStatus::Success
    }))
}

impl Args {
    fn subjects(&self, objects: &mut DoctorInput) -> Result<Vec<Arc<PreflightSubject>>> {
        let catalog = joiner_catalog::built_in(joiner_catalog::DEFAULT_REGION)?;
        let index = Index::of(
            Arc::new(catalog),
            Arc::default(),
            std::mem::take(&mut objects.records),
        );
        let names: Vec<_> = index.classes().map(|class| class.name.as_str()).collect();
        if names.is_empty() {
            bail!("there is no EC2NodeClass to check");
        }
        if let Some(name) = self
            .classes
            .iter()
            .find(|name| !names.contains(&name.as_str()))
        {
            bail!(
                "there is no EC2NodeClass {name}; there are {}",
                names.join(", ")
            );
        }
        let chosen = index
            .classes()
            .filter(|class| self.classes.is_empty() || self.classes.contains(&class.name));
        Ok(chosen
            .map(|class| preflight_subject(&index, class))
            .collect())
    }
}

#[cfg(not(feature = "aws"))]
mod account {
    use super::*;

    pub(super) async fn gather(
        args: &Args,
        _: &ClusterSettings,
        _: &joiner_diagnose_preflight::ClusterFacts,
        _: &[Arc<PreflightSubject>],
        _: Option<&str>,
    ) -> Result<CheckInputs> {
        let flags = [
            ("--region", &args.region),
            ("--controller-role", &args.controller_role),
        ];
        let needs = flags
            .iter()
            .find(|(_, value)| value.is_some())
            .map_or("asking AWS", |(flag, _)| flag);
        bail!(
            "{needs} needs AWS support, which this build of joiner leaves out; see -f and \
             --without-account"
        )
    }
}
