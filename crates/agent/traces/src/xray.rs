//! Calls to X-Ray.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Bytes;
use joiner_agent_base::aws::{self, Response, Service};
use joiner_agent_base::status::AgentStatus;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::attributes::cut;
use crate::queue::Batch;
use crate::tally::Tally;

pub const SERVICE: Service = Service { name: "xray", target_prefix: "", endpoint_variable: "AWS_ENDPOINT_URL_XRAY" };
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How often a segment is sent that X-Ray leaves unprocessed.
const ATTEMPTS: usize = 5;

pub struct XRay {
    /// Without one, segments are printed.
    pub client: Option<aws::Client>,
    pub status: Arc<AgentStatus>,
    pub tally: Arc<Tally>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct PutAnswer {
    unprocessed_trace_segments: Vec<Unprocessed>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Unprocessed {
    id: Option<String>,
    error_code: Option<String>,
}

impl Unprocessed {
    fn code(&self) -> &str {
        cut(self.error_code.as_deref().unwrap_or("no reason"), 100)
    }

    /// Its id, unless the fault lies in the document. AWS does not list the codes, so they are told by their words.
    fn worth_retrying(&self) -> Option<u64> {
        let long_running_containers =
            ["Invalid", "Missing", "Parse", "Format", "TooLarge"].iter().any(|word| self.code().contains(word));
        u64::from_str_radix(self.id.as_deref().filter(|_| !long_running_containers)?, 16).ok()
    }
}

impl XRay {
    /// Returns once every document has been stored or refused. While X-Ray is out of reach, that is not soon.
    pub async fn put(&self, mut batch: Batch) {
        let Some(client) = &self.client else { return drop(print(&batch)) };
        let pauses = ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_delay(LONGEST_PAUSE);
        let mut attempts = 0;
        for pause in pauses.without_max_times().with_jitter().build() {
            match self
                .call(client, "PutTraceSegments", "TraceSegments", batch.body.clone())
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
                Err(error) if is_invalid(&error) => return self.tally.drop_segments("rejected", batch.count(), error),
                Err(_) => {}
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// Counts what became of the documents, and returns those to send again.
    fn unprocessed(&self, batch: &Batch, answer: &[u8], may_retry: bool) -> Batch {
        let unprocessed = serde_json::from_slice::<PutAnswer>(answer).unwrap_or_default().unprocessed_trace_segments;
        self.tally.sent_segments.inc_by(batch.count().saturating_sub(unprocessed.len()) as u64);
        let mut again = Vec::new();
        for segment in &unprocessed {
            match segment.worth_retrying() {
                Some(id) if may_retry => again.push(id),
                id => {
                    let reason = if id.is_some() { "unprocessed" } else { "rejected" };
                    self.tally.drop_segments(reason, 1, format_args!("X-Ray answered {:?}", segment.code()));
                }
            }
        }
        batch.only(&again)
    }

    pub async fn call(
        &self,
        client: &aws::Client,
        action: &str,
        path: &str,
        body: Bytes,
    ) -> Result<Response, aws::Error> {
        let outcome = client.post(path, &[("content-type", "application/json")], body).await;
        let action = format!("xray:{action}");
        let error = outcome.as_ref().map_or_else(Some, |answer| answer.error.as_ref());
        error.inspect(|error| self.status.aws_error(&action, &error.code));
        // An invalid request is the fault of a pod, and says nothing of the agent's health.
        match error.filter(|error| !is_invalid(error)) {
            Some(error) if error.is_denied() => {
                self.status.aws_denied(&action);
                self.status
                    .report_problem(&action, format_args!("{action} is denied; allow it in the agent's role: {error}"));
            }
            Some(error) => self.status.report_problem(&action, format_args!("{action} failed: {error}")),
            None => self.status.resolve_problem(&action),
        }
        outcome
    }
}

fn is_invalid(error: &aws::Error) -> bool {
    matches!(error.code.as_str(), "InvalidRequest" | "Validation" | "Serialization" | "Http413")
}

fn print(batch: &Batch) -> std::io::Result<()> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Body {
        trace_segment_documents: Vec<String>,
    }
    let mut out = std::io::stdout().lock();
    for document in serde_json::from_slice::<Body>(&batch.body)?.trace_segment_documents {
        let segment: Value = serde_json::from_str(&document)?;
        writeln!(out, "{}", json!({"apiVersion": joiner_agent_base::API_VERSION, "segment": segment}))?;
    }
    Ok(())
}
