//! Calls X-Ray, and retries the segments that it does not take.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Bytes;
use joiner_agent_base::aws::{self, Response, Service};
use joiner_agent_base::status::AgentStatus;
use joiner_k8s_client::json::sorted;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::attributes::truncate;
use crate::batch::SegmentBatch;
use crate::metrics::TraceMetrics;

pub const SERVICE: Service = Service {
    name: "xray",
    target_prefix: "",
    endpoint_variable: "AWS_ENDPOINT_URL_XRAY",
};
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A segment that X-Ray leaves unprocessed is sent this many times in all.
const ATTEMPTS: usize = 5;

/// Sends segments and sampling calls to X-Ray.
pub struct XRayExporter {
    /// A dry run has no client, and prints the segments.
    pub client: Option<aws::Client>,
    pub status: Arc<AgentStatus>,
    pub metrics: Arc<TraceMetrics>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct PutTraceSegmentsResponse {
    unprocessed_trace_segments: Vec<UnprocessedSegment>,
}

/// A segment that X-Ray did not store.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct UnprocessedSegment {
    id: Option<String>,
    error_code: Option<String>,
}

impl UnprocessedSegment {
    fn code(&self) -> &str {
        truncate(self.error_code.as_deref().unwrap_or("no reason"), 100)
    }

    /// Returns the segment's id, unless the document itself is at fault. AWS does not list the
    /// error codes, so they are classified by the words in them.
    fn retryable_id(&self) -> Option<u64> {
        let is_permanent = ["Invalid", "Missing", "Parse", "Format", "TooLarge"]
            .iter()
            .any(|word| self.code().contains(word));
        if is_permanent {
            return None;
        }
        u64::from_str_radix(self.id.as_deref()?, 16).ok()
    }
}

impl XRayExporter {
    /// Sends a batch, and returns once every document has been stored or refused. It keeps retrying
    /// while X-Ray cannot be reached.
    pub async fn put(&self, mut batch: SegmentBatch) {
        let Some(client) = &self.client else {
            // A dry run goes on when its output is closed.
            let _ = print(&batch);
            return;
        };
        let pauses = ExponentialBuilder::new()
            .with_min_delay(FIRST_PAUSE)
            .with_max_delay(LONGEST_PAUSE);
        let mut attempts = 0;
        for pause in pauses.without_max_times().with_jitter().build() {
            match self
                .call(
                    client,
                    "PutTraceSegments",
                    "TraceSegments",
                    batch.body.clone(),
                )
                .await
                .and_then(Response::into_result)
            {
                Ok(answer) => {
                    attempts += 1;
                    batch = self.unprocessed(&batch, &answer, attempts < ATTEMPTS);
                    if batch.count() == 0 {
                        return;
                    }
                }
                Err(error) if is_invalid(&error) => {
                    return self.metrics.drop_segments("rejected", batch.count(), error);
                }
                Err(_) => {}
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// Counts the stored and the dropped documents, and returns those to send again.
    fn unprocessed(&self, batch: &SegmentBatch, answer: &[u8], may_retry: bool) -> SegmentBatch {
        let unprocessed = serde_json::from_slice::<PutTraceSegmentsResponse>(answer)
            .unwrap_or_default()
            .unprocessed_trace_segments;
        self.metrics
            .sent_segments
            .inc_by(batch.count().saturating_sub(unprocessed.len()) as u64);
        let mut again = Vec::new();
        for segment in &unprocessed {
            match segment.retryable_id() {
                Some(id) if may_retry => again.push(id),
                id => {
                    let reason = if id.is_some() {
                        "unprocessed"
                    } else {
                        "rejected"
                    };
                    self.metrics.drop_segments(
                        reason,
                        1,
                        format_args!("X-Ray answered {:?}", segment.code()),
                    );
                }
            }
        }
        batch.only(&again)
    }

    /// Makes one call, and records its outcome in the agent's metrics and health.
    pub async fn call(
        &self,
        client: &aws::Client,
        action: &str,
        path: &str,
        body: Bytes,
    ) -> Result<Response, aws::Error> {
        let outcome = client
            .post(path, &[("content-type", "application/json")], body)
            .await;
        let action = format!("xray:{action}");
        let error = outcome
            .as_ref()
            .map_or_else(Some, |answer| answer.error.as_ref());
        error.inspect(|error| self.status.aws_error(&action, &error.code));
        // An invalid request is a pod's fault, and says nothing about the agent's health.
        match error.filter(|error| !is_invalid(error)) {
            Some(error) if error.is_denied() => {
                self.status.aws_denied(&action);
                self.status.report_problem(
                    &action,
                    format_args!("{action} is denied; allow it in the agent's role: {error}"),
                );
            }
            Some(error) => self
                .status
                .report_problem(&action, format_args!("{action} failed: {error}")),
            None => self.status.resolve_problem(&action),
        }
        outcome
    }
}

fn is_invalid(error: &aws::Error) -> bool {
    matches!(
        error.code.as_str(),
        "InvalidRequest" | "Validation" | "Serialization" | "Http413"
    )
}

fn print(batch: &SegmentBatch) -> std::io::Result<()> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct PutTraceSegmentsRequest {
        trace_segment_documents: Vec<String>,
    }
    let mut out = std::io::stdout().lock();
    for document in
        serde_json::from_slice::<PutTraceSegmentsRequest>(&batch.body)?.trace_segment_documents
    {
        let segment: Value = serde_json::from_str(&document)?;
        writeln!(
            out,
            "{}",
            sorted(json!({"apiVersion": joiner_agent_base::API_VERSION, "segment": segment}))
        )?;
    }
    Ok(())
}
