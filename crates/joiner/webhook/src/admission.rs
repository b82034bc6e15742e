//! Serves the admission routes that the API server calls. A pod is always allowed, whether or not
//! it can be instrumented.

use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{MethodRouter, post};
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use joiner_k8s_client::json;
use joiner_k8s_server::BodyBudget;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::inject::inject;
use crate::inject::pod::IncomingPod;
use crate::{WebhookState, instrumentation, workloads};

/// The largest request. An update holds two objects of at most 3 MiB each.
const MAX_BODY_BYTES: usize = 7 << 20;
const RESOURCE: &str = "cloudwatch-aws-amazon-com-v1alpha1";

#[derive(Deserialize)]
struct Review<'a> {
    #[serde(borrow)]
    request: Request<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request<'a> {
    uid: String,
    #[serde(default)]
    namespace: String,
    #[serde(default)]
    operation: String,
    #[serde(default)]
    dry_run: bool,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
}

#[derive(Default)]
struct AdmissionResponse {
    patch: Vec<Value>,
    warnings: Vec<String>,
    refusal: Option<String>,
}

#[derive(Clone, Copy)]
enum Hook {
    Pod,
    /// The function returns a merge patch of the defaults.
    Default(fn(&Value, &WebhookState) -> Value),
    Validate(fn(&Value) -> Result<Vec<String>, String>),
}

pub fn routes(shared: Arc<WebhookState>) -> Router {
    let instrumentation_defaults =
        |object: &Value, shared: &WebhookState| instrumentation::defaults(object, &shared.settings);
    let bodies = Arc::new(BodyBudget::new(MAX_BODY_BYTES));
    let route = |name, hook| route(name, hook, bodies.clone());
    let mut routes = Router::new().route("/mutate-v1-pod", route("mutate-pod".into(), Hook::Pod));
    for (verb, kind, hook) in [
        (
            "mutate",
            "instrumentation",
            Hook::Default(instrumentation_defaults),
        ),
        (
            "validate",
            "instrumentation",
            Hook::Validate(instrumentation::validate),
        ),
        (
            "mutate",
            "amazoncloudwatchagent",
            Hook::Default(|object, _| workloads::agent::defaults(object)),
        ),
        (
            "validate",
            "amazoncloudwatchagent",
            Hook::Validate(workloads::agent::validate),
        ),
    ] {
        routes = routes.route(
            &format!("/{verb}-{RESOURCE}-{kind}"),
            route(format!("{verb}-{kind}"), hook),
        );
    }
    routes.with_state(shared)
}

fn route(name: String, hook: Hook, bodies: Arc<BodyBudget>) -> MethodRouter<Arc<WebhookState>> {
    post(
        move |State(shared): State<Arc<WebhookState>>, body: Body| async move {
            let read = bodies.read(body).await;
            let (body, _memory) = read.map_err(|error| (error.status(), error.to_string()))?;
            let started = Instant::now();
            let answer = review(&shared, hook, &body).await;
            shared
                .metrics
                .admitted(&name, started.elapsed().as_secs_f64());
            answer
        },
    )
}

async fn review(
    shared: &WebhookState,
    hook: Hook,
    body: &[u8],
) -> Result<Json<Value>, (StatusCode, String)> {
    let Review { request } = serde_json::from_slice(body).map_err(|error| {
        (
            StatusCode::BAD_REQUEST,
            format!(
                "not an AdmissionReview, at line {} column {}",
                error.line(),
                error.column()
            ),
        )
    })?;
    let text = request.object.map_or("null", RawValue::get);
    // An object that is being deleted is not checked, so that its finalizers can always be removed.
    let resource = || {
        let object = serde_json::from_str::<Value>(text)
            .ok()
            .filter(Value::is_object);
        object.filter(|object| !json::is_deleting(object))
    };
    let response = match hook {
        Hook::Pod if request.operation == "CREATE" => Some(admit_pod(shared, &request, text).await),
        Hook::Pod => None,
        Hook::Default(defaults) => {
            resource().map(|object| with_defaults(&object, &defaults(&object, shared)))
        }
        Hook::Validate(validate) => resource().map(|object| match validate(&object) {
            Ok(warnings) => AdmissionResponse {
                warnings,
                ..AdmissionResponse::default()
            },
            Err(refusal) => AdmissionResponse {
                refusal: Some(refusal),
                ..AdmissionResponse::default()
            },
        }),
    };
    Ok(Json(response.unwrap_or_default().answer(&request.uid)))
}

async fn admit_pod(shared: &WebhookState, request: &Request<'_>, text: &str) -> AdmissionResponse {
    let WebhookState {
        cache,
        settings,
        metrics,
        events,
        ..
    } = shared;
    let unchanged = |why: &str| {
        tracing::warn!(
            namespace = request.namespace,
            "a pod was admitted as it is: {why}"
        );
        AdmissionResponse {
            warnings: vec![format!("nothing was injected: {why}")],
            ..AdmissionResponse::default()
        }
    };
    let Ok(pod) = serde_json::from_str::<IncomingPod>(text) else {
        return unchanged("the pod cannot be read");
    };
    if !cache.is_listed() {
        return unchanged("the webhook has not listed the cluster yet");
    }
    let outcome = inject(
        &pod,
        &cache.pod_context(&request.namespace, &pod, settings).await,
        settings,
    );
    let warnings = outcome
        .skips
        .iter()
        .map(|skip| skip.message.clone())
        .collect();
    if !request.dry_run {
        outcome
            .injected
            .iter()
            .for_each(|language| metrics.injected(language));
        for skip in outcome.skips {
            metrics.skipped(skip.reason.as_str());
            events.report(&request.namespace, &pod, skip);
        }
    }
    AdmissionResponse {
        patch: outcome.patch,
        warnings,
        refusal: None,
    }
}

fn with_defaults(object: &Value, defaults: &Value) -> AdmissionResponse {
    let mut defaulted = object.clone();
    json_patch::merge(&mut defaulted, defaults);
    AdmissionResponse {
        patch: json_patch::diff(object, &defaulted)
            .iter()
            .map(|step| json!(step))
            .collect(),
        ..AdmissionResponse::default()
    }
}

impl AdmissionResponse {
    fn answer(self, uid: &str) -> Value {
        let mut response =
            json!({"uid": uid, "allowed": self.refusal.is_none(), "warnings": self.warnings});
        if let Some(message) = self.refusal {
            response["status"] = json!({"code": 400, "message": message});
        }
        if !self.patch.is_empty() {
            response["patchType"] = "JSONPatch".into();
            response["patch"] = BASE64_STANDARD
                .encode(Value::from(self.patch).to_string())
                .into();
        }
        json!({
            "apiVersion": "admission.k8s.io/v1",
            "kind": "AdmissionReview",
            "response": response,
        })
    }
}
