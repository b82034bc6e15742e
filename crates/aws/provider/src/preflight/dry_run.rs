//! The dry runs that a person's preflight makes. They create nothing, unlike the controller's,
//! which need a launch template of their own.

use std::sync::Arc;

use aws_sdk_ec2::operation::run_instances::builders::RunInstancesFluentBuilder;
use aws_sdk_ec2::types::{
    BlockDeviceMapping, EbsBlockDevice, IamInstanceProfileSpecification,
    LaunchTemplateBlockDeviceMappingRequest, ResourceType,
};
use joiner_diagnose_preflight::{Fact, UnknownFact};
use joiner_model::cloud::ErrorKind;
use joiner_model::{NodeClass, NodeClassStatus, NodePool, keys};

use super::gap;
use crate::class::{ResolveError, SampleLaunch};
use crate::error::{Result, may_deny_type};
use crate::launch::{DesiredTemplate, FleetOverride, create_fleet};
use crate::{Aws, tags};

/// The result of each dry run, by its IAM action.
type Answers = Vec<(&'static str, Result<()>)>;

fn blocked(problem: ResolveError) -> UnknownFact {
    problem.failed_lookup.map_or_else(
        || {
            UnknownFact::new(format!(
                "nothing can be launched: {}",
                problem.shown.message
            ))
        },
        gap,
    )
}

fn accepted<T>(answer: Result<T>) -> Result<()> {
    match answer {
        Err(error) if error.code != "DryRunOperation" && !error.code.contains("AlreadyExists") => {
            Err(error)
        }
        _ => Ok(()),
    }
}

impl Aws {
    /// Returns the answers for the first sample whose instance type is not denied, or else for the
    /// very first.
    pub(super) async fn try_launching(
        &self,
        class: &NodeClass,
        pools: &[Arc<NodePool>],
    ) -> Fact<Answers> {
        let status = NodeClassStatus {
            subnets: self.subnets(class).await.map_err(blocked)?,
            security_groups: self.security_groups(class).await.map_err(blocked)?,
            amis: self.images(class).await.map_err(blocked)?,
            instance_profile: class
                .spec
                .instance_profile
                .clone()
                .or(class.status.instance_profile.clone()),
            ..NodeClassStatus::default()
        };
        let class = NodeClass {
            status,
            ..class.clone()
        };
        let mut first = None;
        for sample in self.samples(&class, pools, None).await.map_err(blocked)? {
            let answers = self.try_sample(&class, &sample).await;
            let mut errors = answers
                .iter()
                .filter_map(|(_, answer)| answer.as_ref().err());
            if !errors.any(|error| error.kind == ErrorKind::Denied && may_deny_type(&error.message))
            {
                return Ok(answers);
            }
            first.get_or_insert(answers);
        }
        Ok(first.unwrap_or_default())
    }

    /// `CreateFleet` is tried only if the class has a launch template already.
    async fn try_sample(&self, class: &NodeClass, sample: &SampleLaunch) -> Answers {
        let session = &self.session;
        let template = &sample.template;
        let create = (session
            .ec2
            .create_launch_template()
            .dry_run(true)
            .launch_template_name(&template.name))
        .launch_template_data(template.data.clone())
        .set_tag_specifications(tags::specifications(
            &[ResourceType::LaunchTemplate],
            &template.tags,
        ));
        let run = with_template_fields(self.run_request(class, sample), template);
        let creating = "ec2:CreateLaunchTemplate";
        let running = "ec2:RunInstances";
        let fleet = "ec2:CreateFleet";
        let mut answers = vec![
            (
                creating,
                accepted(session.send(creating, || create.clone().send()).await),
            ),
            (
                running,
                accepted(session.send(running, || run.clone().send()).await),
            ),
        ];
        match self.template_of(class).await {
            Ok(Some(name)) => {
                let SampleLaunch {
                    instance_type,
                    subnet,
                    ..
                } = sample;
                let choice = FleetOverride {
                    template: name,
                    ..FleetOverride::new(instance_type, subnet, template)
                };
                let request =
                    create_fleet(&session.ec2, class, &[choice], &template.tags, 1).dry_run(true);
                answers.push((
                    fleet,
                    accepted(session.send(fleet, || request.clone().send()).await),
                ));
            }
            Ok(None) => {}
            Err(error) => answers.push(("ec2:DescribeLaunchTemplates", Err(error))),
        }
        answers
    }

    async fn template_of(&self, class: &NodeClass) -> Result<Option<String>> {
        let mut filters = tags::owned_filters(&self.settings.cluster_name);
        filters.push(tags::filter(
            &format!("tag:{}", keys::NODE_CLASS),
            [&class.name],
        ));
        let request = self
            .session
            .ec2
            .describe_launch_templates()
            .set_filters(Some(filters))
            .max_results(200);
        let page = |token| request.clone().set_next_token(token).send();
        let found = self
            .session
            .list("ec2:DescribeLaunchTemplates", page, |it| {
                (it.launch_templates, it.next_token)
            });
        let newest = found
            .await?
            .into_iter()
            .max_by_key(|template| template.create_time);
        Ok(newest.and_then(|template| template.launch_template_name))
    }
}

/// Adds the fields that the launch template would have supplied.
fn with_template_fields(
    run: RunInstancesFluentBuilder,
    template: &DesiredTemplate,
) -> RunInstancesFluentBuilder {
    let data = &template.data;
    let disk = |mapping: &LaunchTemplateBlockDeviceMappingRequest| {
        let ebs = mapping.ebs.clone().map(|ebs| {
            (EbsBlockDevice::builder()
                .set_volume_size(ebs.volume_size)
                .set_volume_type(ebs.volume_type))
            .set_snapshot_id(ebs.snapshot_id)
            .set_iops(ebs.iops)
            .set_throughput(ebs.throughput)
            .set_encrypted(ebs.encrypted)
            .set_kms_key_id(ebs.kms_key_id)
            .build()
        });
        BlockDeviceMapping::builder()
            .set_device_name(mapping.device_name.clone())
            .set_ebs(ebs)
            .build()
    };
    let profile = data
        .iam_instance_profile()
        .and_then(|profile| profile.name());
    run.set_image_id(data.image_id.clone())
        .set_user_data(data.user_data.clone())
        .set_iam_instance_profile(profile.map(|name| {
            IamInstanceProfileSpecification::builder()
                .name(name)
                .build()
        }))
        .set_block_device_mappings(
            data.block_device_mappings
                .as_ref()
                .map(|all| all.iter().map(disk).collect()),
        )
}
