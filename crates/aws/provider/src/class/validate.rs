//! Finds out before any launch whether a class can launch.

use aws_sdk_ec2::operation::run_instances::builders::RunInstancesFluentBuilder;
use aws_sdk_ec2::types::{InstanceNetworkInterfaceSpecification, LaunchTemplateSpecification, ResourceType};
use backon::Retryable;
use joiner_model::cloud::{CloudError, ErrorKind, ResolvedClass};
use joiner_model::{Labels, NodeClass, Subnet, keys};

use super::{Problem, Resolved};
use crate::error::{Result, is_transient};
use crate::launch::{Choice, Template, Variant, fleet_request};
use crate::{Aws, tags};

/// Karpenter's policy asks for a pool's tag on everything that is created.
const POOL: &str = "dry-run";
const NOT_READY: &str = "DependenciesNotReady";

/// A launch to try a class with.
pub(crate) struct Sample {
    pub template: Template,
    pub subnet: Subnet,
    pub instance_type: &'static str,
}

impl Aws {
    pub(super) async fn validate(&self, class: &NodeClass, resolved: &ResolvedClass) -> Resolved<()> {
        if let Some(fault) = tags::fault(&class.spec.tags) {
            return Err(Problem::new("TagValidationFailed", fault));
        }
        if !resolved.problems.is_empty() {
            let waiting = resolved.problems.keys().copied().collect::<Vec<_>>().join(", ");
            let mut problem = Problem::new(NOT_READY, format!("waiting for {waiting}"));
            problem.shown.transient = resolved.problems.values().all(|problem| problem.transient);
            return Err(problem);
        }
        let class = NodeClass { status: resolved.status.clone(), ..class.clone() };
        let sample = self.sample(&class, resolved.placement_group_id.clone()).await?;
        if self.settings.disable_dry_run || self.settings.read_only {
            return Ok(());
        }
        self.validations
            .get(&format!("{} {}", sample.template.name, sample.subnet.id), self.dry_runs(&class, &sample))
            .await
            .map_err(|error| if is_transient(&error) { error.into() } else { Problem::new(&error.code, error.message) })
    }

    /// Of a class with its status.
    pub(crate) async fn sample(&self, class: &NodeClass, placement_group_id: Option<String>) -> Resolved<Sample> {
        let (Some(image), Some(subnet)) = (class.status.amis.first(), class.status.subnets.first()) else {
            return Err(Problem::new(NOT_READY, "waiting for an image and a subnet"));
        };
        let cluster = self.cluster(class.family()).await?;
        let labels = Labels::from([(keys::NODE_POOL.to_owned(), POOL.to_owned())]);
        let variant = Variant { image_id: image.id.clone(), placement_group_id, ..Variant::default() };
        let template = Template::new(&self.settings, &cluster, class, &labels, &[], variant)
            .map_err(|error| Problem::new("UserDataInvalid", error.message))?;
        let is_arm = image.requirements.iter().any(|rule| rule.key == keys::ARCH && rule.accepts(Some("arm64")));
        Ok(Sample { template, subnet: subnet.clone(), instance_type: if is_arm { "m6g.large" } else { "m5.large" } })
    }

    /// An error's code is the reason for the condition.
    async fn dry_runs(&self, class: &NodeClass, sample: &Sample) -> Result<()> {
        let Sample { template, subnet, instance_type } = sample;
        // The other two need a template that exists.
        self.ensure_template(template).await.map_err(|error| failed_check("CreateLaunchTemplate", error))?;
        let choice = Choice::new(instance_type, subnet, template);
        let fleet = fleet_request(&self.session.ec2, class, &[choice], &template.tags).dry_run(true);
        let fleet = || async { self.session.send("ec2:CreateFleet", || fleet.clone().send()).await.map(drop) };
        self.dry_run("CreateFleet", template, fleet).await?;

        let from = LaunchTemplateSpecification::builder().launch_template_name(&template.name).build();
        let run = self.run_request(class, sample).launch_template(from);
        let run = || async { self.session.send("ec2:RunInstances", || run.clone().send()).await.map(drop) };
        self.dry_run("RunInstances", template, run).await
    }

    /// A dry run that lacks what the template holds.
    pub(crate) fn run_request(&self, class: &NodeClass, sample: &Sample) -> RunInstancesFluentBuilder {
        let interface = InstanceNetworkInterfaceSpecification::builder().device_index(0).subnet_id(&sample.subnet.id);
        let groups = class.status.security_groups.iter().map(|group| group.id.clone()).collect();
        (self.session.ec2.run_instances().dry_run(true).min_count(1).max_count(1))
            .instance_type(sample.instance_type.into())
            .network_interfaces(interface.set_groups(Some(groups)).build())
            .set_tag_specifications(tags::specifications(
                &[ResourceType::Instance, ResourceType::Volume, ResourceType::NetworkInterface],
                &sample.template.tags,
            ))
    }

    async fn dry_run<F>(&self, action: &str, template: &Template, call: impl Fn() -> F) -> Result<()>
    where
        F: Future<Output = Result<()>>,
    {
        // EC2 learns of a new template or profile with a delay.
        let is_missing = |error: &CloudError| {
            error.kind == ErrorKind::NotFound || error.message.to_lowercase().contains("instance profile")
        };
        match call.retry(self.session.limits.backoff()).when(is_missing).await {
            Err(error) if is_missing(&error) => {
                self.launches.templates.forget(&template.name);
                Err(failed_check(action, error))
            }
            Err(error) if error.kind != ErrorKind::Invalid => Err(failed_check(action, error)),
            // The sample instance type may be what EC2 objects to, so this does not stop real launches.
            Err(error) if error.code != "DryRunOperation" => {
                self.session.warn_once(&format!("{action} {}", error.code), &format!("a dry run says {error}"));
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

fn failed_check(action: &str, error: CloudError) -> CloudError {
    let check = if error.kind == ErrorKind::Denied { "AuthCheckFailed" } else { "Failed" };
    CloudError::new(error.kind, &format!("{action}{check}"), error.to_string())
}
