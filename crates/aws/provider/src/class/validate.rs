//! Validates an EC2NodeClass with dry runs, to find out before any launch whether it can launch.

use std::sync::Arc;

use aws_sdk_ec2::operation::run_instances::builders::RunInstancesFluentBuilder;
use aws_sdk_ec2::types::{
    InstanceNetworkInterfaceSpecification, LaunchTemplateSpecification, ResourceType,
};
use backon::Retryable;
use joiner_model::cloud::{CloudError, ErrorKind, ResolvedClass};
use joiner_model::{DryRunFailure, NodeClass, NodePool};

use super::sample::NOT_READY;
use super::{PlacementGroup, ResolveError, Resolved, SampleLaunch};
use crate::error::{Result, is_transient, may_deny_type};
use crate::launch::{DesiredTemplate, FleetOverride, create_fleet};
use crate::{Aws, tags};

impl Aws {
    pub(super) async fn validate(
        &self,
        class: &NodeClass,
        pools: &[Arc<NodePool>],
        placement: Option<&PlacementGroup>,
        resolved: &ResolvedClass,
    ) -> Resolved<()> {
        if let Some(fault) = tags::fault(&class.spec) {
            return Err(ResolveError::new("TagValidationFailed", fault));
        }
        if !resolved.problems.is_empty() {
            let waiting = resolved
                .problems
                .keys()
                .map(|kind| kind.as_str())
                .collect::<Vec<_>>()
                .join(", ");
            let mut problem = ResolveError::new(NOT_READY, format!("waiting for {waiting}"));
            problem.shown.transient = resolved.problems.values().all(|problem| problem.transient);
            return Err(problem);
        }
        let class = NodeClass {
            status: resolved.status.clone(),
            ..class.clone()
        };
        let samples = self.samples(&class, pools, placement).await?;
        if self.settings.disable_dry_run || self.settings.read_only {
            return Ok(());
        }
        let key: Vec<_> = samples
            .iter()
            .flat_map(|one| [&*one.template.name, &one.subnet.id, &one.instance_type])
            .collect();
        self.validations
            .get(&key.join(" "), self.try_samples(&class, &samples))
            .await
            .map_err(|error| {
                if is_transient(&error) {
                    error.into()
                } else {
                    ResolveError::new(&error.code, error.message)
                }
            })
    }

    /// Tries the samples until one passes, for as long as its type may be what was denied. Returns
    /// the first error if none does.
    async fn try_samples(&self, class: &NodeClass, samples: &[SampleLaunch]) -> Result<()> {
        let mut first_denial = None;
        for sample in samples {
            match self.dry_runs(class, sample).await {
                Err(error) if error.kind == ErrorKind::Denied && may_deny_type(&error.message) => {
                    first_denial.get_or_insert(error);
                }
                other => return other,
            }
        }
        first_denial.map_or(Ok(()), Err)
    }

    /// Tries the three calls of a launch. The code of an error is the reason for the
    /// `ValidationSucceeded` condition.
    async fn dry_runs(&self, class: &NodeClass, sample: &SampleLaunch) -> Result<()> {
        let SampleLaunch {
            template,
            subnet,
            instance_type,
        } = sample;
        // The template is really created, because the other two dry runs need one that exists.
        self.ensure_template(template)
            .await
            .map_err(|error| failed_check(DryRun::CreateLaunchTemplate, error))?;
        let choice = FleetOverride::new(instance_type, subnet, template);
        let fleet =
            create_fleet(&self.session.ec2, class, &[choice], &template.tags, 1).dry_run(true);
        let fleet = || async {
            self.session
                .send("ec2:CreateFleet", || fleet.clone().send())
                .await
                .map(drop)
        };
        self.dry_run(DryRun::CreateFleet, template, fleet).await?;

        let from = LaunchTemplateSpecification::builder()
            .launch_template_name(&template.name)
            .build();
        let run = self.run_request(class, sample).launch_template(from);
        let run = || async {
            self.session
                .send("ec2:RunInstances", || run.clone().send())
                .await
                .map(drop)
        };
        self.dry_run(DryRun::RunInstances, template, run).await
    }

    /// Builds a `RunInstances` dry run, without the fields that the launch template holds.
    pub(crate) fn run_request(
        &self,
        class: &NodeClass,
        sample: &SampleLaunch,
    ) -> RunInstancesFluentBuilder {
        let interface = InstanceNetworkInterfaceSpecification::builder()
            .device_index(0)
            .subnet_id(&sample.subnet.id);
        let groups = class
            .status
            .security_groups
            .iter()
            .map(|group| group.id.clone())
            .collect();
        (self
            .session
            .ec2
            .run_instances()
            .dry_run(true)
            .min_count(1)
            .max_count(1))
        .instance_type(sample.instance_type.as_str().into())
        .network_interfaces(interface.set_groups(Some(groups)).build())
        .set_tag_specifications(tags::specifications(
            &[
                ResourceType::Instance,
                ResourceType::Volume,
                ResourceType::NetworkInterface,
            ],
            &sample.template.tags,
        ))
    }

    async fn dry_run<F>(
        &self,
        action: DryRun,
        template: &DesiredTemplate,
        call: impl Fn() -> F,
    ) -> Result<()>
    where
        F: Future<Output = Result<()>>,
    {
        // EC2 learns of a new template or profile with a delay.
        let is_missing = |error: &CloudError| {
            error.kind == ErrorKind::NotFound
                || error.message.to_lowercase().contains("instance profile")
        };
        match call
            .retry(self.session.limits.backoff())
            .when(is_missing)
            .await
        {
            Err(error) if is_missing(&error) => {
                self.launches.templates.forget(&template.name);
                Err(failed_check(action, error))
            }
            Err(error) if error.kind != ErrorKind::Invalid => Err(failed_check(action, error)),
            // The sample instance type may be what EC2 objects to, so this does not stop real
            // launches.
            Err(error) if error.code != "DryRunOperation" => {
                self.session.warn_once(
                    &format!("{} {}", action.failure(false), error.code),
                    &format!("a dry run says {error}"),
                );
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

/// The EC2 calls that validation tries.
#[derive(Clone, Copy)]
enum DryRun {
    CreateLaunchTemplate,
    CreateFleet,
    RunInstances,
}

impl DryRun {
    fn failure(self, is_denied: bool) -> DryRunFailure {
        match (self, is_denied) {
            (Self::CreateLaunchTemplate, true) => {
                DryRunFailure::CreateLaunchTemplateAuthCheckFailed
            }
            (Self::CreateLaunchTemplate, false) => DryRunFailure::CreateLaunchTemplateFailed,
            (Self::CreateFleet, true) => DryRunFailure::CreateFleetAuthCheckFailed,
            (Self::CreateFleet, false) => DryRunFailure::CreateFleetFailed,
            (Self::RunInstances, true) => DryRunFailure::RunInstancesAuthCheckFailed,
            (Self::RunInstances, false) => DryRunFailure::RunInstancesFailed,
        }
    }
}

fn failed_check(action: DryRun, error: CloudError) -> CloudError {
    let reason = action.failure(error.kind == ErrorKind::Denied);
    CloudError::new(error.kind, reason.as_str(), error.to_string())
}
