//! Reads the interruption queue and the EventBridge rules that feed it, for the preflight checks.

use aws_sdk_eventbridge::types::RuleState;
use aws_sdk_sqs::types::QueueAttributeName as Name;
use futures::FutureExt;
use futures::future::BoxFuture;
use joiner_diagnose_preflight::{Fact, QueueFacts, QueueRule};

use super::gap;
use crate::Aws;
use crate::error::{Result, optional};
use crate::session::without_retries;

impl Aws {
    /// `queue` is a name or a URL.
    pub fn queue_facts<'a>(&'a self, queue: &'a str) -> BoxFuture<'a, Fact<Option<QueueFacts>>> {
        async move { optional(self.read_queue(queue).await).map_err(gap) }.boxed()
    }

    async fn read_queue(&self, queue: &str) -> Result<QueueFacts> {
        let session = &self.session;
        let sqs = aws_sdk_sqs::Client::new(&without_retries(&self.session.config));
        let url = if queue.contains("://") {
            Some(queue.to_owned())
        } else {
            session
                .send("sqs:GetQueueUrl", || {
                    sqs.get_queue_url().queue_name(queue).send()
                })
                .await?
                .queue_url
        };
        let request = || {
            sqs.get_queue_attributes()
                .set_queue_url(url.clone())
                .attribute_names(Name::All)
                .send()
        };
        let mut attributes = session
            .send("sqs:GetQueueAttributes", request)
            .await?
            .attributes
            .unwrap_or_default();
        let arn = attributes.remove(&Name::QueueArn).unwrap_or_default();
        Ok(QueueFacts {
            policy: attributes
                .get(&Name::Policy)
                .and_then(|text| serde_json::from_str(text).ok())
                .unwrap_or_default(),
            kms_key: attributes.remove(&Name::KmsMasterKeyId),
            rules: self.rules_of(&arn).await.map_err(gap),
            arn,
        })
    }

    async fn rules_of(&self, queue_arn: &str) -> Result<Vec<QueueRule>> {
        let session = &self.session;
        let events = aws_sdk_eventbridge::Client::new(&without_retries(&self.session.config));
        let page = |token| {
            events
                .list_rule_names_by_target()
                .target_arn(queue_arn)
                .set_next_token(token)
                .send()
        };
        let mut rules = Vec::new();
        for name in session
            .list("events:ListRuleNamesByTarget", page, |page| {
                (page.rule_names, page.next_token)
            })
            .await?
        {
            let found = optional(
                session
                    .send("events:DescribeRule", || {
                        events.describe_rule().name(&name).send()
                    })
                    .await,
            )?;
            rules.extend(found.map(|rule| {
                QueueRule {
                    enabled: rule.state != Some(RuleState::Disabled),
                    pattern: serde_json::from_str(rule.event_pattern().unwrap_or_default())
                        .unwrap_or_default(),
                }
            }));
        }
        Ok(rules)
    }
}
