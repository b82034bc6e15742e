//! Reads, creates and deletes EventBridge rules on the default bus, with their targets.

use aws_sdk_eventbridge::types::{self, RuleState, Tag};
use joiner_aws_infra::{EventRule, ExistingResource, InfraResource, RuleTarget};

use super::{Account, Tags, built, document};
use crate::error::{Result, failed, invalid, optional};

impl Account {
    pub(super) async fn read_rule(&self, name: &str) -> Result<Option<ExistingResource>> {
        let Some(rule) = optional(
            self.events
                .describe_rule()
                .name(name)
                .send()
                .await
                .map_err(failed),
        )?
        else {
            return Ok(None);
        };
        // A rule has at most five targets, so one page holds them.
        let targets = self
            .events
            .list_targets_by_rule()
            .rule(name)
            .limit(100)
            .send()
            .await
            .map_err(failed)?
            .targets;
        let targets = targets.into_iter().flatten().map(|target| {
            let rewrites_input = target.input.is_some()
                || target.input_path.is_some()
                || target.input_transformer.is_some();
            (
                target.id,
                RuleTarget {
                    arn: target.arn,
                    rewrites_input,
                },
            )
        });
        let tags = self
            .events
            .list_tags_for_resource()
            .set_resource_arn(rule.arn.clone())
            .send()
            .await
            .map_err(failed)?
            .tags;
        let arn = rule.arn.unwrap_or_default();
        let rule = EventRule {
            name: name.to_owned(),
            pattern: document(rule.event_pattern.as_deref()),
            enabled: rule.state != Some(RuleState::Disabled),
            targets: targets.collect(),
        };
        let tags = tags.into_iter().flatten().map(|tag| (tag.key, tag.value));
        Ok(Some(ExistingResource {
            arn,
            ..ExistingResource::new(InfraResource::Rule(rule), tags.collect())
        }))
    }

    pub(super) async fn put_rule(
        &self,
        rule: &EventRule,
        old: Option<&EventRule>,
        tags: &Tags,
    ) -> Result<()> {
        let put = self
            .events
            .put_rule()
            .name(&rule.name)
            .event_pattern(rule.pattern.to_string())
            .set_tags(Some(tag_list(tags)?));
        put.state(RuleState::Enabled).send().await.map_err(failed)?;

        // PutTargets may keep fields that it is not given, so a target that differs is removed
        // first.
        let stale = old
            .into_iter()
            .flat_map(|old| &old.targets)
            .filter(|(id, old)| rule.targets.get(*id) != Some(old));
        self.remove_targets(&rule.name, stale.map(|(id, _)| id.clone()).collect())
            .await?;
        let mut put = self.events.put_targets().rule(&rule.name);
        for (id, target) in &rule.targets {
            put = put.targets(built(
                types::Target::builder().id(id).arn(&target.arn).build(),
            )?);
        }
        let reply = put.send().await.map_err(failed)?;
        reply.failed_entries().first().map_or(Ok(()), |entry| {
            refused(entry.error_code(), entry.error_message())
        })
    }

    /// `PutRule` ignores the tags of a rule that exists.
    pub(super) async fn tag_rule(&self, arn: &str, tags: &Tags) -> Result<()> {
        let request = self.events.tag_resource().resource_arn(arn);
        let request = request.set_tags(Some(tag_list(tags)?));
        request.send().await.map(drop).map_err(failed)
    }

    pub(super) async fn delete_rule(&self, rule: &EventRule) -> Result<()> {
        self.remove_targets(&rule.name, rule.targets.keys().cloned().collect())
            .await?;
        self.events
            .delete_rule()
            .name(&rule.name)
            .send()
            .await
            .map(drop)
            .map_err(failed)
    }

    async fn remove_targets(&self, rule: &str, ids: Vec<String>) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        let reply = self
            .events
            .remove_targets()
            .rule(rule)
            .set_ids(Some(ids))
            .send()
            .await
            .map_err(failed)?;
        reply.failed_entries().first().map_or(Ok(()), |entry| {
            refused(entry.error_code(), entry.error_message())
        })
    }
}

fn tag_list(tags: &Tags) -> Result<Vec<Tag>> {
    let tag = |(key, value)| built(Tag::builder().key(key).value(value).build());
    tags.iter().map(tag).collect()
}

/// EventBridge reports a target that it refuses in a reply of status 200.
fn refused(code: Option<&str>, message: Option<&str>) -> Result<()> {
    Err(invalid(
        code.unwrap_or("TargetRefused"),
        message.unwrap_or_default(),
    ))
}
