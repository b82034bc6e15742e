//! Delivers batches to CloudWatch Logs, and creates the groups and streams that they need.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::batch::{Batch, Destination};
use super::collector::Failure;
pub use super::groups::{GroupPattern, GroupSettings, LogGroups};
use crate::aws::{self, Service};
use crate::status::{AgentStatus, DropReason};
use crate::sync::lock;

pub const SERVICE: Service = Service {
    name: "logs",
    target_prefix: "Logs_20140328",
    endpoint_variable: "AWS_ENDPOINT_URL_CLOUDWATCH_LOGS",
};
const SETTINGS_RETRY: Duration = Duration::from_secs(60);
/// A group's first logs wait this long for its key and retention.
const SETTINGS_WAIT: Duration = Duration::from_secs(2);
/// Senders of embedded metrics name their own log groups, so the number that is remembered needs a
/// bound.
const REMEMBERED_GROUPS: usize = 4096;

/// A client of CloudWatch Logs.
pub struct CloudWatch {
    client: aws::Client,
    groups: LogGroups,
    configured: Mutex<HashMap<String, SettingsAttempt>>,
    /// The groups that this agent has created, and that still lack their initial retention.
    created: Mutex<HashSet<String>>,
    status: Arc<AgentStatus>,
}

/// The last attempt to apply a group's settings.
#[derive(Clone)]
struct SettingsAttempt {
    ended: CancellationToken,
    /// Logs wait for the attempt's end until this time.
    wait_until: Instant,
    /// This is set once the attempt has failed.
    retry_at: Option<Instant>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PutResponse {
    rejected_log_events_info: Rejected,
    rejected_entity_info: Option<RejectedEntity>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RejectedEntity {
    error_type: String,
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
            created: Mutex::default(),
            status,
        }
    }

    /// Sends one batch. Its stream is created only when the call finds it missing, because
    /// CreateLogStream has a hundredth of the quota of PutLogEvents.
    pub async fn send(self: &Arc<Self>, batch: &Batch) -> Result<(), Failure> {
        let group = &batch.destination.log_group_name;
        self.configure(group).await;
        let mut response = self.put(batch).await;
        if response.as_ref().is_err_and(is_missing) {
            self.create_stream(&batch.destination).await?;
            self.configure(group).await;
            response = self.put(batch).await;
        }
        match response {
            Ok(response) => {
                self.count(batch, &response);
                Ok(())
            }
            Err(error) if is_invalid(&error) => Err(Failure::Invalid),
            Err(error) => Err(failure(&error, Failure::Unavailable)),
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
        self.status
            .clock_skew_seconds
            .set(self.client.clock_skew_seconds());
        self.record_outcome("PutLogEvents", &batch.destination.log_group_name, outcome)
    }

    /// Counts the events that CloudWatch stored, and what it rejected.
    fn count(&self, batch: &Batch, response: &[u8]) {
        let response = serde_json::from_slice::<PutResponse>(response).unwrap_or_default();
        if let Some(RejectedEntity { error_type }) = &response.rejected_entity_info {
            self.status.entity_rejected(format_args!(
                "CloudWatch stores the events of {} without their entity: {error_type}",
                batch.destination
            ));
        }
        let rejected = response.rejected_log_events_info;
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

    async fn create_stream(&self, destination: &Destination) -> Result<(), Failure> {
        let group = &destination.log_group_name;
        let stream = json!({"logGroupName": group, "logStreamName": destination.log_stream_name});
        let mut outcome = self.create("CreateLogStream", group, &stream).await;
        if outcome.as_ref().is_err_and(is_missing) {
            self.create_group(destination)
                .await
                .map_err(|error| failure(&error, Failure::Action("CreateLogGroup")))?;
            lock(&self.configured).remove(group);
            outcome = self.create("CreateLogStream", group, &stream).await;
        }
        outcome.map_err(|error| failure(&error, Failure::Action("CreateLogStream")))?;
        // Somebody else may have created the group that this agent could not.
        self.status.resolve_problem(&topic("CreateLogGroup", group));
        Ok(())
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
        let is_new = self.create("CreateLogGroup", group, &request).await?;
        let mut created = lock(&self.created);
        if is_new && settings.initial_retention_days.is_some() && created.len() < REMEMBERED_GROUPS
        {
            created.insert(group.clone());
        }
        Ok(is_new)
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

    /// Has a group's retention and key set, once in a run. A failure is reported and retried. Only
    /// that group's logs wait, only for the first attempt, and only briefly.
    async fn configure(self: &Arc<Self>, group: &str) {
        let now = Instant::now();
        let attempt = {
            let mut configured = lock(&self.configured);
            match configured.get(group) {
                Some(last) if last.retry_at.is_none_or(|at| now < at) => last.clone(),
                last => {
                    let attempt = SettingsAttempt {
                        ended: CancellationToken::new(),
                        wait_until: last.map_or(now + SETTINGS_WAIT, |last| last.wait_until),
                        retry_at: None,
                    };
                    if configured.len() >= REMEMBERED_GROUPS {
                        configured.clear();
                    }
                    configured.insert(group.to_owned(), attempt.clone());
                    tokio::spawn(
                        self.clone()
                            .apply_settings(group.to_owned(), attempt.ended.clone()),
                    );
                    attempt
                }
            }
        };
        let _ = timeout_at(attempt.wait_until, attempt.ended.cancelled()).await;
    }

    async fn apply_settings(self: Arc<Self>, group: String, ended: CancellationToken) {
        let group = group.as_str();
        let settings = self.groups.settings(group);
        let is_new = lock(&self.created).contains(group);
        let initial_days = settings.initial_retention_days.filter(|_| is_new);
        let requests = [
            settings.kms_key_id.as_ref().map(|key| {
                (
                    "AssociateKmsKey",
                    json!({"logGroupName": group, "kmsKeyId": key}),
                )
            }),
            (settings.retention_days.or(initial_days)).map(|days| {
                (
                    "PutRetentionPolicy",
                    json!({"logGroupName": group, "retentionInDays": days}),
                )
            }),
        ];
        let mut has_failed = false;
        for (action, request) in requests.into_iter().flatten() {
            has_failed |= self
                .call(action, group, request.to_string().into())
                .await
                .is_err();
        }
        if is_new && !has_failed {
            lock(&self.created).remove(group);
        }
        if let Some(attempt) = lock(&self.configured).get_mut(group).filter(|_| has_failed) {
            attempt.retry_at = Some(Instant::now() + SETTINGS_RETRY);
        }
        ended.cancel();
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
        let topic = topic(action, group);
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

fn is_invalid(error: &aws::Error) -> bool {
    matches!(
        error.code.as_str(),
        "InvalidParameter" | "Validation" | "Serialization" | "Http413"
    )
}

/// Returns the name of the problem of one action on one group.
fn topic(action: &str, group: &str) -> String {
    format!("logs:{action} on {group}")
}

/// Sorts an error into a refusal, or else what a passing fault of its action means.
fn failure(error: &aws::Error, passing: Failure) -> Failure {
    let of_this_group = [
        "ResourceNotFound",
        "InvalidParameter",
        "LimitExceeded",
        "OperationAborted",
    ];
    if error.is_denied() || of_this_group.contains(&error.code.as_str()) {
        Failure::Refused
    } else {
        passing
    }
}
