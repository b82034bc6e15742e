//! `joiner infra`: manages the AWS resources that Joiner needs. This module has the flags and
//! `render`. The `account` module has the subcommands that call AWS.

#[cfg(feature = "aws")]
mod account;

use anyhow::{Context, Result};
use joiner_aws_infra::{ClusterLocation, InfraPart, Options, PodCredentials, render};

use crate::exit::ExitStatus;
use crate::output;

const RENDER_EXAMPLES: &str = r"Examples:
  joiner infra render --format terraform \
    --cluster-name prod --region eu-west-1 --account-id 111122223333 > joiner.tf
  joiner infra render --format helm-values \
    --cluster-name prod --region eu-west-1 --account-id 111122223333 > values.yaml";
#[cfg(feature = "aws")]
const EXAMPLES: &str = r"Examples:
  joiner infra plan --cluster-name prod
  joiner infra apply --cluster-name prod
  joiner infra render --format cloudformation \
    --cluster-name prod --region eu-west-1 --account-id 111122223333";
#[cfg(not(feature = "aws"))]
const EXAMPLES: &str = RENDER_EXAMPLES;

/// The arguments of `joiner infra`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    #[cfg(feature = "aws")]
    #[command(flatten)]
    Account(account::Command),
    /// Write the same resources as a template, or the values for the chart, with no call to AWS
    #[command(after_help = RENDER_EXAMPLES)]
    Render {
        /// What to write
        #[arg(long, value_enum)]
        format: RenderFormat,
        #[command(flatten)]
        infra: InfraArgs,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum RenderFormat {
    Cloudformation,
    Terraform,
    HelmValues,
    /// The node roles' entries for mapRoles in the aws-auth ConfigMap
    AwsAuth,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PartName {
    Queue,
    ControllerRole,
    NodeRoles,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum IdentityName {
    PodIdentity,
    Irsa,
}

#[derive(clap::Args)]
struct InfraArgs {
    /// The cluster's name
    #[arg(long, env = "CLUSTER_NAME")]
    cluster_name: String,
    /// The cluster's region
    #[arg(long, env = "AWS_REGION")]
    region: Option<String>,
    /// The account's 12 digits. Needed by render; the others refuse credentials of another account
    #[arg(long)]
    account_id: Option<String>,
    /// Only these parts
    #[arg(long, value_enum, value_delimiter = ',', value_name = "PARTS")]
    only: Vec<PartName>,
    /// The cluster is not EKS, but kOps or the like
    #[arg(long)]
    self_managed: bool,
    /// How pods come by their roles [default: irsa with --oidc-issuer, else pod-identity]
    #[arg(long, value_enum)]
    identity: Option<IdentityName>,
    /// The cluster's OIDC issuer, for IRSA. On EKS, plan and apply look it up
    #[arg(long, value_name = "URL")]
    oidc_issuer: Option<String>,
    /// Where Joiner is installed
    #[arg(long, default_value_t = Options::default().namespace)]
    namespace: String,
    /// The controller's service account
    #[arg(long, value_name = "NAME", default_value_t = Options::default().service_account)]
    service_account: String,
    /// Give the agent with this service account a role of its own, in place of the nodes' role
    #[arg(long, value_name = "NAME")]
    agent_service_account: Option<String>,
    /// Where the agents run
    #[arg(long, value_name = "NAMESPACE", default_value_t = Options::default().agent_namespace)]
    agent_namespace: String,
    /// Nodes are let in by the aws-auth ConfigMap, so create no access entries
    #[arg(long, conflicts_with = "self_managed")]
    aws_auth: bool,
    /// Pods have IPv6 addresses
    #[arg(long)]
    ipv6: bool,
    /// Let the controller read a failed machine's logs through SSM, and so run commands on any node
    /// as root
    #[arg(long)]
    diagnose_with_ssm: bool,
    /// Another role that node classes may use; repeats
    #[arg(long, value_name = "NAME|ARN")]
    pass_role: Vec<String>,
    /// Another managed policy for the controller's role; repeats
    #[arg(long, value_name = "ARN")]
    controller_policy: Vec<String>,
    /// Another managed policy for the node roles; repeats
    #[arg(long, value_name = "ARN")]
    node_policy: Vec<String>,
    /// Another log group that the agent may write, in which * stands for any text; repeats
    #[arg(long, value_name = "NAME")]
    log_group: Vec<String>,
    /// A tag of your own for everything that is created; repeats
    #[arg(long, value_name = "KEY=VALUE", value_parser = tag)]
    tag: Vec<(String, String)>,
    /// The managed policy that is the permissions boundary of the roles
    #[arg(long, value_name = "ARN")]
    permissions_boundary: Option<String>,
}

fn tag(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

impl InfraArgs {
    /// Decides between Pod Identity and IRSA. `issuer` is the OIDC issuer that EKS reports, if EKS
    /// was asked.
    fn identity(&self, issuer: Option<&String>) -> Result<PodCredentials> {
        match (self.identity, &self.oidc_issuer) {
            (Some(IdentityName::PodIdentity), Some(_)) => {
                anyhow::bail!("--oidc-issuer is for --identity irsa")
            }
            (Some(IdentityName::PodIdentity) | None, None) => Ok(PodCredentials::PodIdentity),
            (_, given) => Ok(PodCredentials::Irsa(
                given
                    .as_ref()
                    .or(issuer)
                    .context("--identity irsa needs --oidc-issuer")?
                    .clone(),
            )),
        }
    }

    fn options(&self, identity: PodCredentials) -> Options {
        let chosen = self.only.iter().map(|name| match name {
            PartName::Queue => InfraPart::Queue,
            PartName::ControllerRole => InfraPart::ControllerRole,
            PartName::NodeRoles => InfraPart::NodeRoles,
        });
        Options {
            parts: if self.only.is_empty() {
                InfraPart::ALL.into()
            } else {
                chosen.collect()
            },
            self_managed: self.self_managed,
            identity,
            namespace: self.namespace.clone(),
            service_account: self.service_account.clone(),
            agent_service_account: self.agent_service_account.clone(),
            agent_namespace: self.agent_namespace.clone(),
            aws_auth: self.aws_auth,
            ipv6: self.ipv6,
            diagnose_with_ssm: self.diagnose_with_ssm,
            pass_roles: self.pass_role.clone(),
            controller_policies: self.controller_policy.clone(),
            node_policies: self.node_policy.clone(),
            log_groups: self.log_group.clone(),
            tags: self.tag.iter().cloned().collect(),
            permissions_boundary: self.permissions_boundary.clone(),
        }
    }
}

pub fn run(args: Args) -> Result<ExitStatus> {
    match args.command {
        #[cfg(feature = "aws")]
        Command::Account(command) => tokio::runtime::Runtime::new()?.block_on(command.run()),
        Command::Render { format, infra } => write(format, &infra),
    }
}

fn write(format: RenderFormat, infra: &InfraArgs) -> Result<ExitStatus> {
    let needed = |flag| format!("render makes no call to AWS, so it needs {flag}");
    let region = infra.region.as_ref().with_context(|| needed("--region"))?;
    let account = infra
        .account_id
        .as_ref()
        .with_context(|| needed("--account-id"))?;
    let location = ClusterLocation::new(&infra.cluster_name, region, account)?;
    let desired = joiner_aws_infra::describe(location, infra.options(infra.identity(None)?))?;
    output::print(&match format {
        RenderFormat::Cloudformation => render::cloudformation(&desired),
        RenderFormat::Terraform => render::terraform(&desired),
        RenderFormat::HelmValues => render::helm_values(&desired),
        RenderFormat::AwsAuth => render::aws_auth(&desired),
    })?;
    Ok(ExitStatus::Success)
}
