//! Helpers that run an injection without a cluster.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_webhook::InjectionSettings;
use joiner_webhook::inject::{Namespace, PodContext, SkipReason, inject};
use joiner_webhook::instrumentation::Instrumentation;
use serde_json::{Value, json};

/// Turns `name=value` pairs, with spaces between them, into annotations under OpenTelemetry's
/// prefix.
pub fn annotations(pairs: &str) -> BTreeMap<String, String> {
    let pairs = pairs.split(' ').filter_map(|pair| pair.split_once('='));
    pairs
        .map(|(name, value)| {
            (
                format!("instrumentation.opentelemetry.io/{name}"),
                value.into(),
            )
        })
        .collect()
}

/// Returns a pod of the Deployment `web`.
pub fn pod(annotated: &str) -> Value {
    let owner = json!({
        "apiVersion": "apps/v1",
        "kind": "ReplicaSet",
        "name": "web-5d9c",
        "uid": "1",
        "controller": true,
    });
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "generateName": "web-5d9c-",
            "labels": {"pod-template-hash": "5d9c"},
            "ownerReferences": [owner],
            "annotations": annotations(annotated),
        },
        "spec": {"containers": [{"name": "app", "image": "registry:5000/web:1.2@sha256:ab"}]},
    })
}

pub fn with(mut object: Value, pointer: &str, fields: Value) -> Value {
    json_patch::merge(object.pointer_mut(pointer).unwrap(), &fields);
    object
}

pub fn with_env(pod: Value, env: Value) -> Value {
    with(pod, "/spec/containers/0", json!({"env": env}))
}

pub fn variables(pairs: &[(&str, &str)]) -> Value {
    pairs
        .iter()
        .map(|(name, value)| json!({"name": name, "value": value}))
        .collect()
}

/// Returns the variables of the first container. One with `valueFrom` reads as its field's path.
pub fn env(pod: &Value) -> BTreeMap<&str, &str> {
    let all = pod["spec"]["containers"][0]["env"]
        .as_array()
        .into_iter()
        .flatten();
    let value = |variable: &'_ Value| variable.get("value").is_some();
    all.map(|own| {
        let shown = if value(own) {
            &own["value"]
        } else {
            &own["valueFrom"]["fieldRef"]["fieldPath"]
        };
        (
            own["name"].as_str().unwrap(),
            shown.as_str().unwrap_or_default(),
        )
    })
    .collect()
}

/// Returns the languages whose init containers the pod has.
pub fn languages(pod: &Value) -> Vec<&str> {
    let names = pod["spec"]["initContainers"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|own| own["name"].as_str());
    names
        .filter_map(|name| name.strip_prefix("opentelemetry-auto-instrumentation-"))
        .collect()
}

/// The namespace `shop`, with the webhook's settings.
pub struct Shop {
    pub context: PodContext,
    pub settings: InjectionSettings,
}

impl Shop {
    pub fn new(annotated: &str) -> Self {
        let namespace = Arc::new(Namespace {
            annotations: annotations(annotated),
            is_restricted: false,
        });
        Self {
            context: PodContext {
                name: "shop".into(),
                namespace,
                ..Default::default()
            },
            settings: InjectionSettings::default(),
        }
    }

    pub fn instrumentation(mut self, namespace: &str, name: &str, spec: Value) -> Self {
        let all = Arc::make_mut(&mut self.context.instrumentations);
        all.insert(
            (namespace.into(), name.into()),
            Instrumentation::read(&json!({"spec": spec})),
        );
        self
    }

    pub fn admit(&self, pod: &Value) -> (Value, Vec<SkipReason>) {
        let outcome = inject(
            &serde_json::from_value(pod.clone()).unwrap(),
            &self.context,
            &self.settings,
        );
        let mut patched = pod.clone();
        let patch: json_patch::Patch = serde_json::from_value(outcome.patch.into()).unwrap();
        json_patch::patch(&mut patched, &patch).unwrap();
        (
            patched,
            outcome.skips.iter().map(|skip| skip.reason).collect(),
        )
    }

    /// Returns the injected pod. It also checks that nothing was skipped, and that a second
    /// injection changes nothing.
    #[track_caller]
    pub fn injected(&self, pod: &Value) -> Value {
        let (once, skips) = self.admit(pod);
        assert_eq!(skips, []);
        assert_eq!(self.admit(&once).0, once);
        once
    }
}
