//! Reads, creates and deletes the SQS interruption queue.

use std::collections::HashMap;

use aws_sdk_sqs::types::QueueAttributeName as Name;
use joiner_aws_infra::{ExistingResource, InfraResource, Queue};

use super::{Account, Tags, document, retry_while_failing_with, tag_map, tags_of};
use crate::error::{Result, failed, optional};

impl Account {
    pub(super) async fn read_queue(&self, name: &str) -> Result<Option<ExistingResource>> {
        let url = optional(
            self.sqs
                .get_queue_url()
                .queue_name(name)
                .send()
                .await
                .map_err(failed),
        )?;
        let Some(url) = url.and_then(|reply| reply.queue_url) else {
            return Ok(None);
        };
        let attributes = self
            .sqs
            .get_queue_attributes()
            .queue_url(&url)
            .attribute_names(Name::All)
            .send()
            .await;
        // A deleted queue keeps its URL for up to a minute.
        let Some(attributes) = optional(attributes.map_err(failed))? else {
            return Ok(None);
        };
        let attributes = attributes.attributes.unwrap_or_default();
        let text = |name| attributes.get(&name).map_or("", String::as_str);
        let number = |name| text(name).parse().unwrap_or_default();
        let queue = Queue {
            name: name.to_owned(),
            retention_seconds: number(Name::MessageRetentionPeriod),
            delay_seconds: number(Name::DelaySeconds),
            visibility_seconds: number(Name::VisibilityTimeout),
            max_message_bytes: number(Name::MaximumMessageSize),
            encrypted: text(Name::SqsManagedSseEnabled) == "true"
                && text(Name::KmsMasterKeyId).is_empty(),
            policy: document(Some(text(Name::Policy))),
        };
        let tags = self
            .sqs
            .list_queue_tags()
            .queue_url(&url)
            .send()
            .await
            .map_err(failed)?
            .tags;
        Ok(Some(ExistingResource {
            handle: url,
            ..ExistingResource::new(InfraResource::Queue(queue), tags_of(tags))
        }))
    }

    pub(super) async fn put_queue(
        &self,
        queue: &Queue,
        url: Option<&str>,
        tags: &Tags,
    ) -> Result<()> {
        let attributes = Some(HashMap::from([
            (
                Name::MessageRetentionPeriod,
                queue.retention_seconds.to_string(),
            ),
            (Name::DelaySeconds, queue.delay_seconds.to_string()),
            (
                Name::VisibilityTimeout,
                queue.visibility_seconds.to_string(),
            ),
            (
                Name::MaximumMessageSize,
                queue.max_message_bytes.to_string(),
            ),
            (Name::SqsManagedSseEnabled, queue.encrypted.to_string()),
            (Name::Policy, queue.policy.to_string()),
        ]));
        if let Some(url) = url {
            let update = self
                .sqs
                .set_queue_attributes()
                .queue_url(url)
                .set_attributes(attributes);
            return update
                .attributes(Name::KmsMasterKeyId, "")
                .send()
                .await
                .map(drop)
                .map_err(failed);
        }
        let create = self
            .sqs
            .create_queue()
            .queue_name(&queue.name)
            .set_attributes(attributes)
            .set_tags(tag_map(tags));
        retry_while_failing_with("QueueDeletedRecently", || async {
            create.clone().send().await.map(drop).map_err(failed)
        })
        .await
    }

    pub(super) async fn tag_queue(&self, url: &str, tags: &Tags) -> Result<()> {
        let request = self.sqs.tag_queue().queue_url(url).set_tags(tag_map(tags));
        request.send().await.map(drop).map_err(failed)
    }

    pub(super) async fn delete_queue(&self, url: &str) -> Result<()> {
        self.sqs
            .delete_queue()
            .queue_url(url)
            .send()
            .await
            .map(drop)
            .map_err(failed)
    }
}
