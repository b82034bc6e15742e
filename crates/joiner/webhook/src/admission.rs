//! The routes that the API server calls. A pod is always allowed.

use std::sync::Arc;
use std::time::Instant;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::{MethodRouter, post};
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use joiner_k8s_client::json;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::inject::inject;
use crate::inject::pod::Pod;
use crate::{Shared, instrumentation, workloads};

/// An update holds two objects of at most 3 MiB.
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
struct Verdict {
    patch: Vec<Value>,
    warnings: Vec<String>,
    refusal: Option<String>,
}

#[derive(Clone, Copy)]
enum Hook {
    Pod,
    /// Gives a merge patch.
    Default(fn(&Value, &Shared) -> Value),
    Validate(fn(&Value) -> Result<Vec<String>, String>),
}

pub fn routes(shared: Arc<Shared>) -> Router {
    let instrumentation_defaults =
        |object: &Value, shared: &Shared| instrumentation::defaults(object, &shared.settings);
    let mut routes = Router::new().route("/mutate-v1-pod", route("mutate-pod".into(), Hook::Pod));
    for (verb, kind, hook) in [
        ("mutate", "instrumentation", Hook::Default(instrumentation_defaults)),
        ("validate", "instrumentation", Hook::Validate(instrumentation::validate)),
        ("mutate", "amazoncloudwatchagent", Hook::Default(|object, _| workloads::agent::defaults(object))),
        ("validate", "amazoncloudwatchagent", Hook::Validate(workloads::agent::validate)),
    ] {
        routes = routes.route(&format!("/{verb}-{RESOURCE}-{kind}"), route(format!("{verb}-{kind}"), hook));
    }
    routes.layer(DefaultBodyLimit::max(MAX_BODY_BYTES)).with_state(shared)
}

fn route(name: String, hook: Hook) -> MethodRouter<Arc<Shared>> {
    post(move |State(shared): State<Arc<Shared>>, body: Bytes| async move {
        let started = Instant::now();
        let answer = review(&shared, hook, &body).await;
        shared.metrics.admitted(&name, started.elapsed().as_secs_f64());
        answer
    })
}

async fn review(shared: &Shared, hook: Hook, body: &[u8]) -> Result<Json<Value>, (StatusCode, String)> {
    let Review { request } = serde_json::from_slice(body).map_err(|error| {
        (StatusCode::BAD_REQUEST, format!("not an AdmissionReview, at line {} column {}", error.line(), error.column()))
    })?;
    let text = request.object.map_or("null", RawValue::get);
    // What is being deleted must be free to lose its finalizers.
    let resource = || {
        let object = serde_json::from_str::<Value>(text).ok().filter(Value::is_object);
        object.filter(|object| !json::is_deleting(object))
    };
    let verdict = match hook {
        Hook::Pod if request.operation == "CREATE" => Some(admit_pod(shared, &request, text).await),
        Hook::Pod => None,
        Hook::Default(defaults) => resource().map(|object| with_defaults(&object, &defaults(&object, shared))),
        Hook::Validate(validate) => resource().map(|object| match validate(&object) {
            Ok(warnings) => Verdict { warnings, ..Verdict::default() },
            Err(refusal) => Verdict { refusal: Some(refusal), ..Verdict::default() },
        }),
    };
    Ok(Json(verdict.unwrap_or_default().answer(&request.uid)))
}

async fn admit_pod(shared: &Shared, request: &Request<'_>, text: &str) -> Verdict {
    let Shared { cache, settings, metrics, events, .. } = shared;
    let unchanged = |why: &str| {
        tracing::warn!(namespace = request.namespace, "a pod was admitted as it is: {why}");
        Verdict { warnings: vec![format!("nothing was injected: {why}")], ..Verdict::default() }
    };
    let Ok(pod) = serde_json::from_str::<Pod>(text) else { return unchanged("the pod cannot be read") };
    if !cache.is_listed() {
        return unchanged("the webhook has not listed the cluster yet");
    }
    let outcome = inject(&pod, &cache.surroundings(&request.namespace, &pod, settings).await, settings);
    let warnings = outcome.skips.iter().map(|skip| skip.message.clone()).collect();
    if !request.dry_run {
        outcome.injected.iter().for_each(|language| metrics.injected(language));
        for skip in outcome.skips {
            metrics.skipped(format!("{:?}", skip.reason));
            events.report(&request.namespace, &pod, skip);
        }
    }
    Verdict { patch: outcome.patch, warnings, refusal: None }
}

fn with_defaults(object: &Value, defaults: &Value) -> Verdict {
    let mut defaulted = object.clone();
    json_patch::merge(&mut defaulted, defaults);
    Verdict {
        patch: json_patch::diff(object, &defaulted).iter().map(|step| json!(step)).collect(),
        ..Verdict::default()
    }
}

impl Verdict {
    fn answer(self, uid: &str) -> Value {
        let mut response = json!({"uid": uid, "allowed": self.refusal.is_none(), "warnings": self.warnings});
        if let Some(message) = self.refusal {
            response["status"] = json!({"code": 400, "message": message});
        }
        if !self.patch.is_empty() {
            response["patchType"] = "JSONPatch".into();
            response["patch"] = BASE64_STANDARD.encode(Value::from(self.patch).to_string()).into();
        }
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
    }
}
