//! Validates an EC2NodeClass with dry runs, to find out before any launch whether it can launch.

use aws_sdk_ec2::operation::run_instances::builders::RunInstancesFluentBuilder;
use aws_sdk_ec2::types::{
    InstanceNetworkInterfaceSpecification, LaunchTemplateSpecification, ResourceType,
};
use backon::Retryable;
use joiner_model::cloud::{CloudError, ErrorKind, ResolvedClass};
use joiner_model::{DryRunFailure, Labels, NodeClass, Subnet, keys};

use super::{ResolveError, Resolved};
use crate::error::{Result, is_transient};
use crate::launch::{DesiredTemplate, FleetOverride, TemplateVariant, create_fleet};
use crate::{Aws, tags};

/// Karpenter's IAM policy requires a NodePool tag on everything that is created.
const POOL: &str = "dry-run";
const NOT_READY: &str = "DependenciesNotReady";

/// A made-up launch with which a class is tried.
pub(crate) struct SampleLaunch {
    pub template: DesiredTemplate,
    pub subnet: Subnet,
    pub instance_type: &'static str,
}

impl Aws {
    pub(super) async fn validate(
        &self,
        class: &NodeClass,
        resolved: &ResolvedClass,
    ) -> Resolved<()> {
        if let Some(fault) = tags::fault(&class.spec.tags) {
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
        let sample = self
            .sample(&class, resolved.placement_group_id.clone())
            .await?;
        if self.settings.disable_dry_run || self.settings.read_only {
            return Ok(());
        }
        self.validations
            .get(
                &format!("{} {}", sample.template.name, sample.subnet.id),
                self.dry_runs(&class, &sample),
            )
            .await
            .map_err(|error| {
                if is_transient(&error) {
                    error.into()
                } else {
                    ResolveError::new(&error.code, error.message)
                }
            })
    }

    /// Makes up a launch for a class, which must have its resolved status.
    pub(crate) async fn sample(
        &self,
        class: &NodeClass,
        placement_group_id: Option<String>,
    ) -> Resolved<SampleLaunch> {
        let (Some(image), Some(subnet)) = (class.status.amis.first(), class.status.subnets.first())
        else {
            return Err(ResolveError::new(
                NOT_READY,
                "waiting for an image and a subnet",
            ));
        };
        let cluster = self.cluster(class.family()).await?;
        let labels = Labels::from([(keys::NODE_POOL.to_owned(), POOL.to_owned())]);
        let variant = TemplateVariant {
            image_id: image.id.clone(),
            placement_group_id,
            ..TemplateVariant::default()
        };
        let template = DesiredTemplate::new(&self.settings, &cluster, class, &labels, &[], variant)
            .map_err(|error| ResolveError::new("UserDataInvalid", error.message))?;
        let is_arm = image
            .requirements
            .iter()
            .any(|rule| rule.key == keys::ARCH && rule.accepts(Some("arm64")));
        Ok(SampleLaunch {
            template,
            subnet: subnet.clone(),
            instance_type: if is_arm { "m6g.large" } else { "m5.large" },
        })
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
        let fleet = create_fleet(&self.session.ec2, class, &[choice], &template.tags).dry_run(true);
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
        .instance_type(sample.instance_type.into())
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
