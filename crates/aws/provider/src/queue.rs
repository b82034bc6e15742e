//! Reads the SQS interruption queue, and makes the other calls that report or answer an
//! interruption.

mod health;
mod hooks;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use aws_sdk_sqs::types::{DeleteMessageBatchRequestEntry, MessageSystemAttributeName};
use jiff::Timestamp;
use joiner_model::cloud::{CloudError, ErrorKind};
use joiner_model::interruption::{BATCH, Call, Message, Reply};
use tokio::sync::OnceCell;

use crate::error::{Result, failed};
use crate::session::{Session, during, without_retries};
use crate::{AwsSettings, lock};

/// This is the longest poll that SQS allows.
const WAIT_SECONDS: i32 = 20;
/// This is short, so that a spot interruption warning that a dying controller had received comes
/// again with most of its two minutes left.
const VISIBILITY_SECONDS: i32 = 20;

/// The clients for interruption handling.
pub(crate) struct InterruptionClients {
    session: Arc<Session>,
    cluster: String,
    sqs: aws_sdk_sqs::Client,
    autoscaling: aws_sdk_autoscaling::Client,
    zonal_shift: aws_sdk_arczonalshift::Client,
    /// The URL of each queue, by its name.
    urls: Mutex<HashMap<String, String>>,
    cluster_arn: OnceCell<Option<String>>,
}

impl InterruptionClients {
    pub fn new(session: &Arc<Session>, settings: &AwsSettings) -> Self {
        let single = without_retries(&session.config);
        Self {
            session: Arc::clone(session),
            cluster: settings.cluster_name.clone(),
            // SQS has no request rate to keep to, so its calls wait for no limiter.
            sqs: aws_sdk_sqs::Client::new(&session.config),
            autoscaling: aws_sdk_autoscaling::Client::new(&single),
            zonal_shift: aws_sdk_arczonalshift::Client::new(&single),
            urls: Mutex::default(),
            cluster_arn: OnceCell::new(),
        }
    }

    pub async fn call(&self, call: Call) -> Result<Reply> {
        match call {
            Call::Receive { queue } => self.receive(&queue).await.map(Reply::Messages),
            Call::Delete { queue, receipts } => {
                self.delete(&queue, receipts).await.map(Reply::Deleted)
            }
            Call::Inspect { instance_ids } => {
                self.inspect(&instance_ids).await.map(Reply::Instances)
            }
            Call::Statuses => self.statuses().await.map(Reply::Notices),
            Call::ZonalShifts => self.shifted_zones().await.map(Reply::ShiftedZones),
            Call::WaitingHooks { instance_ids } => {
                self.waiting_hooks(&instance_ids).await.map(Reply::Notices)
            }
            Call::Heartbeat { instance_id, hook } => self.heartbeat(&instance_id, &hook).await,
            Call::CompleteHook { instance_id, hook } => self.complete(&instance_id, &hook).await,
            // The controller posts notifications itself, whatever the cloud.
            Call::Notify(_) => Ok(Reply::Done),
        }
    }

    async fn url(&self, queue: &str) -> Result<String> {
        if queue.contains("://") {
            return Ok(queue.to_owned());
        }
        if let Some(url) = lock(&self.urls).get(queue) {
            return Ok(url.clone());
        }
        let reply = self.sqs.get_queue_url().queue_name(queue).send().await;
        let url = reply
            .map_err(|error| during("sqs:GetQueueUrl", failed(error)))?
            .queue_url;
        let url = url.ok_or_else(|| {
            CloudError::new(ErrorKind::Unavailable, "NoAnswer", "SQS gave no URL")
        })?;
        lock(&self.urls).insert(queue.to_owned(), url.clone());
        Ok(url)
    }

    async fn receive(&self, queue: &str) -> Result<Vec<Message>> {
        let request = (self.sqs.receive_message().queue_url(self.url(queue).await?))
            .max_number_of_messages(BATCH as i32)
            .wait_time_seconds(WAIT_SECONDS)
            .visibility_timeout(VISIBILITY_SECONDS)
            .message_system_attribute_names(MessageSystemAttributeName::SentTimestamp);
        let reply = request
            .send()
            .await
            .map_err(|error| during("sqs:ReceiveMessage", failed(error)))?;
        let convert = |message: aws_sdk_sqs::types::Message| {
            let sent = message
                .attributes()
                .and_then(|all| all.get(&MessageSystemAttributeName::SentTimestamp));
            Some(Message {
                sent: sent.and_then(|text| Timestamp::from_millisecond(text.parse().ok()?).ok()),
                receipt: message.receipt_handle?,
                body: message.body.unwrap_or_default(),
            })
        };
        Ok(reply
            .messages
            .into_iter()
            .flatten()
            .filter_map(convert)
            .collect())
    }

    async fn delete(&self, queue: &str, receipts: Vec<String>) -> Result<usize> {
        let entries = receipts
            .into_iter()
            .enumerate()
            .filter_map(|(index, receipt)| {
                DeleteMessageBatchRequestEntry::builder()
                    .id(index.to_string())
                    .receipt_handle(receipt)
                    .build()
                    .ok()
            });
        let request = self
            .sqs
            .delete_message_batch()
            .queue_url(self.url(queue).await?)
            .set_entries(Some(entries.collect()));
        let reply = request
            .send()
            .await
            .map_err(|error| during("sqs:DeleteMessage", failed(error)))?;
        Ok(reply.successful.len())
    }
}
