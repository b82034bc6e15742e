//! `joiner infra plan`, `apply` and `destroy`, which read and change the AWS account.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::{Context, Result, bail, ensure};
use joiner_aws_infra::{
    ClusterLocation, DesiredState, InfraPart, InfraPlan, OidcProvider, PodCredentials, render,
};
use joiner_aws_provider::Session;
use joiner_aws_provider::infra::{Account, EksCluster};
use serde::Serialize;

use super::InfraArgs;
use crate::exit::{ExitStatus, ExternalFailure};
use crate::output::{self, Format, OutputArgs};

/// The subcommands of `joiner infra` that call AWS.
#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show how the account differs from what Joiner needs; exit 1 if it does
    #[command(after_help = "Examples:
  joiner infra plan --cluster-name prod
  joiner infra plan --cluster-name prod --only queue -o json")]
    Plan(AccountArgs),
    /// Create what is missing and undo drift. It can be repeated
    #[command(after_help = "Examples:
  joiner infra apply --cluster-name prod
  joiner infra apply --cluster-name prod --identity irsa --yes")]
    Apply {
        #[command(flatten)]
        common: AccountArgs,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
    },
    /// Delete what apply created
    #[command(after_help = "Examples:
  joiner infra destroy --cluster-name prod
  joiner infra destroy --cluster-name prod --only queue --yes")]
    Destroy {
        #[command(flatten)]
        common: AccountArgs,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
        /// Also delete node roles that instance profiles still hold
        #[arg(long)]
        force: bool,
    },
}

/// The flags that `plan`, `apply` and `destroy` share.
#[derive(clap::Args)]
pub(super) struct AccountArgs {
    #[command(flatten)]
    infra: InfraArgs,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct InfraReport<'a> {
    #[serde(flatten)]
    plan: &'a InfraPlan,
    applied: bool,
    outputs: BTreeMap<&'static str, String>,
}

impl Command {
    pub(super) async fn run(self) -> Result<ExitStatus> {
        match self {
            Self::Plan(common) => {
                let (_, desired, plan) = common.plan().await?;
                let report = InfraReport {
                    plan: &plan,
                    applied: false,
                    outputs: desired.outputs().into_iter().collect(),
                };
                common.output.print(&report, || plan.to_string())?;
                Ok(if plan.changes.is_empty() {
                    ExitStatus::Success
                } else {
                    ExitStatus::Findings
                })
            }
            Self::Apply { common, yes } => {
                let (account, desired, plan) = common.plan().await?;
                common.carry_out(&account, &plan, yes, Some(&desired)).await
            }
            Self::Destroy { common, yes, force } => {
                let (account, cluster) = common.connect().await?;
                let scope = account
                    .location
                    .scope(&common.infra.options(PodCredentials::default()));
                let found = account
                    .read(&scope, cluster.as_ref())
                    .await
                    .context(ExternalFailure::AWS)?;
                common
                    .carry_out(
                        &account,
                        &InfraPlan::to_destroy(&account.location, &scope, &found, force),
                        yes,
                        None,
                    )
                    .await
            }
        }
    }
}

impl AccountArgs {
    fn needs_eks(&self) -> bool {
        let options = self.infra.options(PodCredentials::default());
        !options.self_managed && options.parts.iter().any(|part| *part != InfraPart::Queue)
    }

    async fn connect(&self) -> Result<(Account, Option<EksCluster>)> {
        let InfraArgs {
            cluster_name,
            region,
            account_id,
            ..
        } = &self.infra;
        ClusterLocation::check_cluster(cluster_name)?;
        let session = Session::connect(region.as_deref(), 1.0).await?;
        let id = Account::id(&session).await.context(ExternalFailure::AWS)?;
        if let Some(expected) = account_id {
            ensure!(
                *expected == id,
                "--account-id is {expected}, but the credentials belong to {id}"
            );
        }
        let account = Account::new(
            &session,
            ClusterLocation::new(cluster_name, session.region(), &id)?,
        );
        let cluster = if self.needs_eks() {
            account.eks_cluster().await.context(ExternalFailure::AWS)?
        } else {
            None
        };
        Ok((account, cluster))
    }

    async fn plan(&self) -> Result<(Account, DesiredState, InfraPlan)> {
        let (account, cluster) = self.connect().await?;
        let ClusterLocation {
            cluster: name,
            region,
            ..
        } = &account.location;
        if self.needs_eks() && cluster.is_none() {
            bail!(
                "{region} has no EKS cluster {name}; for another kind of cluster, give \
                 --self-managed"
            );
        }
        let options = self.infra.options(
            self.infra
                .identity(cluster.as_ref().and_then(|eks| eks.oidc_issuer.as_ref()))?,
        );
        let wants_entries = options.parts.contains(&InfraPart::NodeRoles) && !options.aws_auth;
        if wants_entries && cluster.as_ref().is_some_and(|eks| !eks.has_access_entries) {
            bail!(
                "{name} takes no access entries; give --aws-auth, or set its authentication mode \
                 to API_AND_CONFIG_MAP"
            );
        }
        let scope = account.location.scope(&options);
        let desired = joiner_aws_infra::describe(account.location.clone(), options)?;
        let mut plan = InfraPlan::to_apply(
            &desired,
            &account
                .read(&scope, cluster.as_ref())
                .await
                .context(ExternalFailure::AWS)?,
        );
        if let Some(provider) = OidcProvider::of(&desired) {
            plan.notes
                .extend(match account.oidc_audiences(&provider.arn).await {
                    Ok(registered) => provider.problem(registered.as_deref()),
                    Err(error) => Some(format!(
                        "the OIDC provider {} was not checked: {error}",
                        provider.arn
                    )),
                });
        }
        Ok((account, desired, plan))
    }

    /// Shows the plan, asks for confirmation unless `yes` is set, and applies it. `goal` is `None`
    /// for a destroy.
    async fn carry_out(
        &self,
        account: &Account,
        plan: &InfraPlan,
        yes: bool,
        goal: Option<&DesiredState>,
    ) -> Result<ExitStatus> {
        let as_text = self.output.format == Format::Table;
        if as_text {
            self.output.print(plan, || plan.to_string())?;
        } else if !yes {
            output::print_labeled_lines("plan", &format!("\n{plan}"));
        }
        let is_blocked = plan.blocked().next().is_some();
        let applied =
            !is_blocked && (plan.changes.is_empty() || yes || confirmed(&account.location)?);
        if applied {
            let result = account
                .carry_out(plan, |change| output::print_labeled("done", change))
                .await;
            result
                .context("running the command again goes on from here")
                .context(ExternalFailure::AWS)?;
        } else {
            output::note(if is_blocked {
                "nothing was changed, since a change is blocked"
            } else {
                "nothing was changed"
            });
        }
        let goal = if applied { goal } else { None };
        if !as_text {
            let outputs = goal.into_iter().flat_map(DesiredState::outputs).collect();
            self.output.print(
                &InfraReport {
                    plan,
                    applied,
                    outputs,
                },
                String::new,
            )?;
        } else if let Some(desired) = goal {
            output::print(&next_steps(desired))?;
        }
        Ok(if applied {
            ExitStatus::Success
        } else {
            ExitStatus::Findings
        })
    }
}

fn confirmed(
    ClusterLocation {
        account, region, ..
    }: &ClusterLocation,
) -> Result<bool> {
    write!(
        io::stderr(),
        "Make these changes to the account {account} in {region}? [y/N] "
    )?;
    let mut answer = String::new();
    let read = io::stdin()
        .read_line(&mut answer)
        .context("cannot read the answer")?;
    ensure!(
        read > 0,
        "there is no answer on standard input; give --yes to go ahead without one"
    );
    Ok(["y", "yes"].contains(&answer.trim().to_ascii_lowercase().as_str()))
}

fn next_steps(desired: &DesiredState) -> String {
    let mut text: String = desired
        .outputs()
        .iter()
        .map(|(name, value)| format!("\n{name}: {value}"))
        .collect();
    if desired.options.aws_auth && desired.options.parts.contains(&InfraPart::NodeRoles) {
        text += "\n\nAdd to mapRoles in the ConfigMap kube-system/aws-auth:\n";
        text += &render::aws_auth(desired);
    }
    text
}
