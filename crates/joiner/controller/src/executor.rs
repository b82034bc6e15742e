//! Carries out the engine's actions. Each runs as a task that ends in an [`TaskResult`].

use std::sync::Arc;
use std::time::Instant;

use joiner_engine::{CallId, Job, JobResult, KubeEvent, Metric};
use joiner_k8s_client::{Client, NewEvent, Throttle};
use joiner_k8s_manifests::Resource;
use joiner_model::cloud::{CloudCall, CloudError, CloudReply, LaunchOutcome};
use joiner_model::interruption::{Call, Reply};
use joiner_model::join::{Inquiry, Texts};
use joiner_model::metrics::{
    ApiRequestDuration, ApiRequests, CloudProviderDuration, CloudProviderErrors, Counter,
    SchedulingDuration, Timer,
};
use joiner_model::{ApiCall, ApiError, SignedDuration};
use k8s_openapi::api::core::v1::ObjectReference;
use serde_json::Value;

use crate::{Cloud, NotificationWebhook, calls};

/// Dashboards and alerts select Kubernetes Events by this source, so it stays Karpenter's.
const COMPONENT: &str = "karpenter";

/// The result of one action, for the engine.
pub enum ActionResult {
    Api(CallId, Result<Vec<Value>, ApiError>),
    Cloud(CallId, CloudReply),
    Inquiry(CallId, Result<Texts, ApiError>),
    Job(JobResult),
}

/// What a finished task returns: its result, and the metrics that it measured.
pub struct TaskResult {
    pub outcome: ActionResult,
    pub measured: Vec<Metric>,
}

/// The clients through which actions reach the API server, the cloud and the notification webhook.
pub struct Executor {
    pub client: Client,
    /// The controller's own namespace.
    pub namespace: String,
    pub throttle: Throttle,
    pub cloud: Arc<dyn Cloud>,
    pub webhook: Option<NotificationWebhook>,
    pub work: fn(Job) -> JobResult,
}

pub fn elapsed(start: Instant) -> SignedDuration {
    start.elapsed().try_into().unwrap_or(SignedDuration::MAX)
}

impl Executor {
    pub async fn call_api(&self, id: CallId, call: ApiCall, urgent: bool) -> TaskResult {
        let _permit = self.throttle.admit(urgent).await;
        let start = Instant::now();
        // Thousands of calls may wait for their turn, so the state of a request is allocated only
        // when it comes.
        let result = Box::pin(calls::send(&self.client, &call)).await;
        let (verb, kind) = calls::describe(&call);
        let code = match &result {
            Ok(_) => "200".into(),
            Err(error) => {
                tracing::debug!(verb, kind = kind.as_str(), %error, "an API call failed");
                error
                    .code()
                    .map_or("<error>".into(), |code| code.to_string())
            }
        };
        let measured = vec![
            ApiRequests {
                code: &code,
                method: verb,
            }
            .increment(),
            ApiRequestDuration {
                kind: kind.as_str(),
                verb,
            }
            .observe(elapsed(start)),
        ];
        TaskResult {
            outcome: ActionResult::Api(id, result.map_err(calls::classify)),
            measured,
        }
    }

    pub async fn inquire(&self, id: CallId, inquiry: Inquiry) -> TaskResult {
        let _permit = self.throttle.admit(false).await;
        let answer = Box::pin(crate::inquiry::answer(
            &self.client,
            &self.namespace,
            &inquiry,
        ))
        .await;
        TaskResult {
            outcome: ActionResult::Inquiry(id, answer.map_err(calls::classify)),
            measured: Vec::new(),
        }
    }

    pub async fn call_cloud(&self, id: CallId, call: CloudCall) -> TaskResult {
        let start = Instant::now();
        let method = method(&call);
        let reply = match (call, &self.webhook) {
            (CloudCall::Interruption(Call::Notify(_)), None) => {
                CloudReply::Interruption(Reply::Done)
            }
            (CloudCall::Interruption(Call::Notify(notification)), Some(webhook)) => {
                let posted = Box::pin(webhook.post(&notification)).await;
                posted.map_or_else(CloudReply::Failed, |()| {
                    CloudReply::Interruption(Reply::Done)
                })
            }
            (call, _) => self.cloud.call(call).await,
        };
        let provider = self.cloud.name();
        let mut measured = vec![CloudProviderDuration { method, provider }.observe(elapsed(start))];
        if let Some(error) = failure(&reply) {
            tracing::debug!(method, %error, "a cloud call failed");
            measured.push(
                CloudProviderErrors {
                    error: &error.code,
                    method,
                    provider,
                }
                .increment(),
            );
        }
        TaskResult {
            outcome: ActionResult::Cloud(id, reply),
            measured,
        }
    }

    pub async fn record(&self, event: KubeEvent) {
        let KubeEvent {
            object: key,
            uid,
            warning,
            reason,
            message,
        } = event;
        let resource = Resource::of(key.kind);
        let object = ObjectReference {
            api_version: Some(resource.api_version()),
            kind: Some(resource.kind.into()),
            namespace: resource.namespaced.then_some(key.namespace),
            name: Some(key.name),
            uid: Some(uid),
            ..Default::default()
        };
        let _permit = self.throttle.admit(false).await;
        let new_event = NewEvent {
            object,
            warning,
            reason: reason.into(),
            message,
        };
        if let Err(error) = joiner_k8s_client::record(&self.client, COMPONENT, new_event).await {
            tracing::debug!(reason, %error, "an event was not recorded");
        }
    }
}

/// Runs a planning job, and blocks the thread until it is done.
pub fn run_job(work: fn(Job) -> JobResult, job: Job) -> TaskResult {
    let start = Instant::now();
    let name = job.name();
    let result = work(job);
    tracing::debug!(
        job = name,
        seconds = start.elapsed().as_secs_f64(),
        "a job is done"
    );
    let controller = if name == "disruption" {
        name
    } else {
        "provisioner"
    };
    let took = elapsed(start);
    let mut measured = vec![SchedulingDuration { controller }.observe(took)];
    measured.extend(crate::metrics::reconciles::measure(controller, took));
    TaskResult {
        outcome: ActionResult::Job(result),
        measured,
    }
}

/// Returns the `method` label of a call, which is Karpenter's name for it if it has one.
fn method(call: &CloudCall) -> &'static str {
    match call {
        CloudCall::LoadCatalog => "GetInstanceTypes",
        CloudCall::Launch(_) => "Create",
        CloudCall::FindInstance { .. }
        | CloudCall::FindFleet { .. }
        | CloudCall::DescribeInstance { .. } => "Get",
        CloudCall::ListInstances => "List",
        CloudCall::Terminate { .. } => "Delete",
        CloudCall::TagInstance { .. } => "Tag",
        CloudCall::ResolveClass(..) | CloudCall::ReleaseClass(_) => "NodeClass",
        CloudCall::Preflight(_) => "Preflight",
        CloudCall::DeleteUnusedTemplates | CloudCall::DeleteUnusedProfiles { .. } => "Sweep",
        CloudCall::Interruption(_) => "Interruption",
        CloudCall::Gather { .. } => "Diagnose",
    }
}

fn failure(reply: &CloudReply) -> Option<&CloudError> {
    use LaunchOutcome::{NoCapacity, Refused, Unknown};
    match reply {
        CloudReply::Failed(error)
        | CloudReply::Launch {
            outcome: NoCapacity { error, .. } | Refused { error, .. } | Unknown { error, .. },
            ..
        } => Some(error),
        _ => None,
    }
}
