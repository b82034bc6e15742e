//! Creates launch templates when they are needed, and deletes them when they no longer are.

use aws_sdk_ec2::types::{LaunchTemplate, ResourceType};
use jiff::{SignedDuration, Timestamp};
use joiner_model::keys;

use super::template::{DesiredTemplate, NAME_PREFIX};
use crate::error::{Result, optional};
use crate::{Aws, tags, timestamp};

/// A younger template may belong to a launch of the controller that led before this one.
const MIN_AGE_TO_DELETE: SignedDuration = SignedDuration::from_mins(10);

impl Aws {
    pub(crate) async fn ensure_template(&self, template: &DesiredTemplate) -> Result<()> {
        let create = async {
            let request = (self
                .session
                .ec2
                .create_launch_template()
                .launch_template_name(&template.name))
            .launch_template_data(template.data.clone())
            .set_tag_specifications(tags::specifications(
                &[ResourceType::LaunchTemplate],
                &template.tags,
            ));
            match self
                .session
                .send("ec2:CreateLaunchTemplate", || request.clone().send())
                .await
            {
                Err(error) if error.code != "InvalidLaunchTemplateName.AlreadyExistsException" => {
                    Err(error)
                }
                _ => Ok(()),
            }
        };
        self.launches.templates.get(&template.name, create).await
    }

    /// Garbage collects launch templates. A launch that loses its template to this creates it
    /// again.
    pub(crate) async fn delete_unused_templates(&self) -> Result<()> {
        self.delete_templates(|name, template| {
            let age = template
                .create_time
                .and_then(timestamp)
                .map(|created| Timestamp::now().duration_since(created));
            age.is_some_and(|age| age >= MIN_AGE_TO_DELETE) && !self.launches.templates.has(name)
        })
        .await
    }

    pub(crate) async fn delete_templates_of(&self, class: &str) -> Result<()> {
        let is_of_class = |_: &str, template: &LaunchTemplate| {
            tags::from_ec2(template.tags())
                .get(keys::NODE_CLASS)
                .is_some_and(|name| name == class)
        };
        self.delete_templates(is_of_class).await
    }

    async fn delete_templates(&self, is_due: impl Fn(&str, &LaunchTemplate) -> bool) -> Result<()> {
        let session = &self.session;
        let cluster = &self.settings.cluster_name;
        let request = session
            .ec2
            .describe_launch_templates()
            .set_filters(Some(tags::owned_filters(cluster)));
        let page = |token| {
            request
                .clone()
                .max_results(200)
                .set_next_token(token)
                .send()
        };
        let listed = session.list("ec2:DescribeLaunchTemplates", page, |page| {
            (page.launch_templates, page.next_token)
        });
        let mut outcome = Ok(());
        for template in &listed.await? {
            let name = template.launch_template_name().unwrap_or_default();
            let is_ours = name.starts_with(NAME_PREFIX)
                && tags::is_owned(cluster, &tags::from_ec2(template.tags()));
            if is_ours && is_due(name, template) {
                let request = || {
                    session
                        .ec2
                        .delete_launch_template()
                        .launch_template_name(name)
                        .send()
                };
                outcome = outcome.and(
                    optional(session.send("ec2:DeleteLaunchTemplate", request).await).map(drop),
                );
                self.launches.templates.forget(name);
            }
        }
        outcome
    }
}
