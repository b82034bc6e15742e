//! Delivers batches to CloudWatch Logs, and creates the groups and streams that they need.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Mutex;

use super::batch::{Batch, Destination};
use super::collector::Failure;
pub use super::groups::{GroupSettings, LogGroups};
use crate::aws::{self, Service};
use crate::status::{AgentStatus, DropReason};

pub const SERVICE: Service = Service {
    name: "logs",
    target_prefix: "Logs_20140328",
    endpoint_variable: "AWS_ENDPOINT_URL_CLOUDWATCH_LOGS",
};
const SETTINGS_RETRY: Duration = Duration::from_secs(60);
/// Senders of embedded metrics name their own log groups, so the number that is remembered needs a
/// bound.
const REMEMBERED_GROUPS: usize = 4096;

/// A client of CloudWatch Logs.
pub struct CloudWatch {
    client: aws::Client,
    groups: LogGroups,
    /// A group maps to `None` once its settings have been applied in this run, and otherwise to the
    /// time of the next attempt.
    configured: Mutex<HashMap<String, Option<Instant>>>,
    status: Arc<AgentStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PutResponse {
    rejected_log_events_info: Rejected,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Rejected {
    too_new_log_event_start_index: Option<usize>,
    too_old_log_event_end_index: Option<usize>,
    expired_log_event_end_index: Option<usize>,
}

impl CloudWatch {
    pub fn new(client: aws::Client, groups: LogGroups, status: Arc<AgentStatus>) -> Self {
        Self {
            client,
            groups,
            configured: Mutex::default(),
            status,
        }
    }

    /// Sends one batch. Its stream is created only when the call finds it missing, because
    /// CreateLogStream has a hundredth of the quota of PutLogEvents.
    pub async fn send(&self, batch: &Batch) -> Result<(), Failure> {
        let group = &batch.destination.log_group_name;
        self.configure(group).await;
        let mut response = self.put(batch).await;
        if response.as_ref().is_err_and(is_missing) {
            self.create_stream(&batch.destination)
                .await
                .map_err(|error| failure(&error))?;
            self.configure(group).await;
            response = self.put(batch).await;
        }
        match response {
            Ok(response) => {
                self.count(batch, &response);
                Ok(())
            }
            Err(error) if matches!(error.code.as_str(), "InvalidParameter" | "Http413") => {
                Err(Failure::Invalid)
            }
            Err(error) => Err(failure(&error)),
        }
    }

    async fn put(&self, batch: &Batch) -> Result<Bytes, aws::Error> {
        let feature = self.groups.features.get(&batch.destination.log_group_name);
        let user_agent = feature.map(|feature| format!("{} ({feature})", aws::USER_AGENT));
        let format = batch
            .destination
            .metrics
            .then_some(("x-amzn-logs-format", "json/emf"));
        let headers: Vec<_> = format
            .into_iter()
            .chain(user_agent.as_deref().map(|text| ("user-agent", text)))
            .collect();
        let outcome = self
            .client
            .call("PutLogEvents", &headers, batch.body.clone())
            .await;
        self.record_outcome("PutLogEvents", &batch.destination.log_group_name, outcome)
    }

    /// Counts the events that CloudWatch stored, and those that it rejected for their time.
    fn count(&self, batch: &Batch, response: &[u8]) {
        let rejected = serde_json::from_slice::<PutResponse>(response)
            .unwrap_or_default()
            .rejected_log_events_info;
        let end = rejected
            .too_new_log_event_start_index
            .unwrap_or(batch.events)
            .min(batch.events);
        let too_old = rejected.too_old_log_event_end_index.unwrap_or(0).min(end);
        let first = rejected
            .expired_log_event_end_index
            .unwrap_or(0)
            .clamp(too_old, end);
        for (reason, events, why) in [
            (DropReason::TooOld, too_old, "over 14 days old"),
            (
                DropReason::Expired,
                first - too_old,
                "older than the group's retention",
            ),
            (DropReason::TooNew, batch.events - end, "over 2 hours ahead"),
        ] {
            if events > 0 {
                let stream = &batch.destination.log_stream_name;
                self.status.dropped(
                    reason,
                    events as u64,
                    format_args!("CloudWatch found them {why}, in {stream}"),
                );
            }
        }
        self.status.sent_events.inc_by((end - first) as u64);
        self.status.sent_bytes.inc_by(batch.bytes as u64);
    }

    async fn create_stream(&self, destination: &Destination) -> Result<(), aws::Error> {
        let group = &destination.log_group_name;
        let stream = json!({"logGroupName": group, "logStreamName": destination.log_stream_name});
        let mut outcome = self.create("CreateLogStream", group, &stream).await;
        if outcome.as_ref().is_err_and(is_missing) {
            self.create_group(destination).await?;
            self.configured.lock().await.remove(group);
            outcome = self.create("CreateLogStream", group, &stream).await;
        }
        outcome.map(drop)
    }

    async fn create_group(&self, destination: &Destination) -> Result<bool, aws::Error> {
        let group = &destination.log_group_name;
        let settings = self.groups.settings(group);
        // CloudWatch extracts metrics in the standard class alone.
        let class = if destination.metrics {
            None
        } else {
            settings.class.clone()
        };
        let mut request = json!({"logGroupName": group});
        for (key, value) in [
            ("logGroupClass", &class),
            ("kmsKeyId", &settings.kms_key_id),
        ] {
            if let Some(value) = value {
                request[key] = json!(value);
            }
        }
        self.create("CreateLogGroup", group, &request).await
    }

    /// Returns whether the group or stream was created, and did not exist already.
    async fn create(
        &self,
        action: &str,
        group: &str,
        request: &impl Serialize,
    ) -> Result<bool, aws::Error> {
        match self
            .call(action, group, json!(request).to_string().into())
            .await
        {
            Err(error) if error.code == "ResourceAlreadyExists" => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    /// Sets a group's retention and key, once in a run. A failure is reported and retried, and
    /// holds no logs back.
    async fn configure(&self, group: &str) {
        let mut configured = self.configured.lock().await;
        if configured
            .get(group)
            .is_some_and(|retry| retry.is_none_or(|at| Instant::now() < at))
        {
            return;
        }
        let settings = self.groups.settings(group);
        let requests = [
            settings.kms_key_id.as_ref().map(|key| {
                (
                    "AssociateKmsKey",
                    json!({"logGroupName": group, "kmsKeyId": key}),
                )
            }),
            (settings.retention_days).map(|days| {
                (
                    "PutRetentionPolicy",
                    json!({"logGroupName": group, "retentionInDays": days}),
                )
            }),
        ];
        let mut retry = None;
        for (action, request) in requests.into_iter().flatten() {
            if self
                .call(action, group, request.to_string().into())
                .await
                .is_err()
            {
                retry = Some(Instant::now() + SETTINGS_RETRY);
            }
        }
        if configured.len() >= REMEMBERED_GROUPS {
            configured.clear();
        }
        configured.insert(group.to_owned(), retry);
    }

    async fn call(&self, action: &str, group: &str, body: Bytes) -> Result<Bytes, aws::Error> {
        self.record_outcome(action, group, self.client.call(action, &[], body).await)
    }

    /// Opens or closes the problem for this action and group, and passes the outcome on.
    fn record_outcome(
        &self,
        action: &str,
        group: &str,
        outcome: Result<Bytes, aws::Error>,
    ) -> Result<Bytes, aws::Error> {
        let iam_action = format!("logs:{action}");
        let topic = format!("{iam_action} on {group}");
        match &outcome {
            Err(error) if !is_missing(error) && error.code != "ResourceAlreadyExists" => {
                self.status.aws_error(&iam_action, &error.code);
                if error.is_denied() {
                    self.status.aws_denied(&iam_action);
                    self.status.report_problem(
                        &topic,
                        format_args!("{topic} is denied; allow it in the agent's role: {error}"),
                    );
                } else {
                    self.status.report_problem(
                        &topic,
                        format_args!("{topic} failed and will be retried: {error}"),
                    );
                }
            }
            _ => self.status.resolve_problem(&topic),
        }
        outcome
    }
}

fn is_missing(error: &aws::Error) -> bool {
    error.code == "ResourceNotFound"
}

fn failure(error: &aws::Error) -> Failure {
    let of_this_group = [
        "ResourceNotFound",
        "InvalidParameter",
        "LimitExceeded",
        "OperationAborted",
    ];
    if error.is_denied() || of_this_group.contains(&error.code.as_str()) {
        Failure::Refused
    } else {
        Failure::Unavailable
    }
}
