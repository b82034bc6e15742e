//! Parses, defaults and validates the Instrumentation resource.
//!
//! The API server refuses a pod that a patch has made invalid, whatever the failure policy. So an
//! Instrumentation is checked again when it is used: it may have been stored while the webhook was
//! down.

use std::collections::BTreeMap;

use joiner_k8s_client::json::text;
use joiner_model::quantity;
use k8s_openapi::api::core::v1::EnvVar;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::fields::{self, TextMap};
use crate::kinds::OperatorKind;
use crate::language::Language;
use crate::settings::InjectionSettings;
use crate::variables;

const PROPAGATORS: [&str; 8] = [
    "tracecontext",
    "baggage",
    "b3",
    "b3multi",
    "jaeger",
    "xray",
    "ottrace",
    "none",
];
const PLAIN_SAMPLERS: [&str; 5] = [
    "always_on",
    "always_off",
    "parentbased_always_on",
    "parentbased_always_off",
    "xray",
];

/// The spec of an Instrumentation, which says how OpenTelemetry is injected.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Instrumentation {
    pub exporter: Exporter,
    pub resource: Resource,
    pub propagators: Vec<String>,
    pub sampler: Sampler,
    pub env: Vec<EnvVar>,
    java: LanguageSpec,
    nodejs: LanguageSpec,
    python: LanguageSpec,
    dotnet: LanguageSpec,
}

/// Where the telemetry is sent.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Exporter {
    pub endpoint: String,
}

/// The OpenTelemetry resource attributes to add.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Resource {
    #[serde(rename = "resourceAttributes")]
    pub attributes: TextMap,
    #[serde(rename = "addK8sUIDAttributes")]
    pub add_uids: bool,
}

/// The sampler of traces, and its argument.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Sampler {
    #[serde(rename = "type")]
    pub kind: String,
    pub argument: String,
}

/// The settings of one language, such as `spec.java`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "an object")]
pub struct LanguageSpec {
    /// The init container's image, which is empty for the default one.
    pub image: String,
    pub env: Vec<EnvVar>,
    pub volume_limit_size: Option<Value>,
    /// Only Java has this field, which the other languages call `resourceRequirements`.
    resources: Resources,
    resource_requirements: Resources,
}

/// The requests and limits of an init container.
#[derive(Debug, Clone, Default, Deserialize, Serialize)]
#[serde(default, expecting = "an object")]
pub struct Resources {
    pub limits: BTreeMap<String, Value>,
    pub requests: BTreeMap<String, Value>,
}

impl Instrumentation {
    pub fn read(object: &Value) -> Result<Self, String> {
        let spec = object
            .get("spec")
            .filter(|spec| !spec.is_null())
            .cloned()
            .unwrap_or(json!({}));
        let mut own: Self = fields::parse(spec).map_err(|error| format!("spec.{error}"))?;
        own.check()?;
        for language in Language::ALL
            .into_iter()
            .filter(|language| has_default_image(object, *language))
        {
            own.runtime_mut(language).image.clear();
        }
        Ok(own)
    }

    /// Returns the Instrumentation that applies in a namespace that has none.
    pub fn built_in(
        language: Option<Language>,
        settings: &InjectionSettings,
        windows: bool,
    ) -> Self {
        let mut own = Self {
            propagators: ["tracecontext", "baggage", "xray"].map(String::from).into(),
            ..Self::default()
        };
        if let Some(language) = language {
            let env = language.application_signals(
                &settings.agent_host(windows),
                settings.runtime_metrics(language),
            );
            let variable = |(name, value): (&str, _)| EnvVar {
                name: name.into(),
                value: Some(value),
                value_from: None,
            };
            own.runtime_mut(language).env = env.into_iter().map(variable).collect();
        }
        own
    }

    pub fn runtime(&self, language: Language) -> &LanguageSpec {
        [&self.java, &self.nodejs, &self.python, &self.dotnet][language as usize]
    }

    fn runtime_mut(&mut self, language: Language) -> &mut LanguageSpec {
        match language {
            Language::Java => &mut self.java,
            Language::NodeJs => &mut self.nodejs,
            Language::Python => &mut self.python,
            Language::DotNet => &mut self.dotnet,
        }
    }

    fn check(&self) -> Result<(), String> {
        if let Some(unknown) = self
            .propagators
            .iter()
            .find(|name| !PROPAGATORS.contains(&name.as_str()))
        {
            return Err(format!(
                "spec.propagators: {unknown:?} is none of {}",
                PROPAGATORS.join(", ")
            ));
        }
        self.sampler.check()?;
        variables::check("spec.env", &self.env)?;
        Language::ALL.into_iter().try_for_each(|language| {
            self.runtime(language)
                .check(&format!("spec.{}", language.name()))
        })
    }
}

impl LanguageSpec {
    pub fn resources(&self) -> Option<&Resources> {
        [&self.resources, &self.resource_requirements]
            .into_iter()
            .find(|resources| !resources.is_empty())
    }

    fn check(&self, field: &str) -> Result<(), String> {
        if self.image.contains(char::is_whitespace) {
            return Err(format!("{field}.image: it has white space in it"));
        }
        if let Some(size) = &self.volume_limit_size {
            amount("storage", size).map_err(|error| format!("{field}.volumeLimitSize: {error}"))?;
        }
        self.resources.check(&format!("{field}.resources"))?;
        self.resource_requirements
            .check(&format!("{field}.resourceRequirements"))?;
        variables::check(&format!("{field}.env"), &self.env)
    }
}

impl Resources {
    pub fn default_of(language: Language) -> Self {
        let amounts = |cpu: &str| {
            [
                ("cpu".into(), cpu.into()),
                ("memory".into(), language.default_memory().into()),
            ]
            .into()
        };
        Self {
            limits: amounts("500m"),
            requests: amounts("50m"),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.limits.is_empty() && self.requests.is_empty()
    }

    pub fn check(&self, field: &str) -> Result<(), String> {
        let read =
            |side: &str, amounts: &BTreeMap<String, Value>| -> Result<BTreeMap<_, _>, String> {
                let one = |(name, value): (&String, _)| match name.as_str() {
                    "cpu" | "memory" | "ephemeral-storage" => {
                        amount(name, value).map(|amount| (name.clone(), amount))
                    }
                    _ => Err("expected cpu, memory or ephemeral-storage".into()),
                };
                amounts
                    .iter()
                    .map(|entry| {
                        one(entry).map_err(|error| format!("{field}.{side}.{}: {error}", entry.0))
                    })
                    .collect()
            };
        let limits = read("limits", &self.limits)?;
        let requests = read("requests", &self.requests)?;
        match requests
            .iter()
            .find(|(name, request)| limits.get(*name).is_some_and(|limit| limit < request))
        {
            Some((name, _)) => Err(format!("{field}.requests.{name}: it is over the limit")),
            None => Ok(()),
        }
    }
}

fn amount(resource: &str, value: &Value) -> Result<i64, String> {
    let written = value
        .as_str()
        .map_or_else(|| value.to_string(), String::from);
    quantity::parse(resource, &written).map_err(|error| error.to_string())
}

impl Sampler {
    fn check(&self) -> Result<(), String> {
        let is_ratio = |text: &str| {
            text.parse()
                .is_ok_and(|ratio: f64| (0.0..=1.0).contains(&ratio))
        };
        let is_remote_setting = |setting: &str| match setting.split_once('=') {
            Some(("endpoint", endpoint)) => !endpoint.is_empty(),
            Some(("pollingIntervalMs", interval)) => interval.parse::<u32>().is_ok(),
            Some(("initialSamplingRate", ratio)) => is_ratio(ratio),
            other => other.is_some(),
        };
        let (fits, expected) = match self.kind.as_str() {
            "traceidratio" | "parentbased_traceidratio" => {
                (is_ratio(&self.argument), "a number from 0 to 1")
            }
            "jaeger_remote" | "parentbased_jaeger_remote" => (
                self.argument.split(',').all(is_remote_setting),
                "endpoint=URL,pollingIntervalMs=NUMBER,initialSamplingRate=RATIO",
            ),
            kind if kind.is_empty() || PLAIN_SAMPLERS.contains(&kind) => return Ok(()),
            kind => {
                return Err(format!(
                    "spec.sampler.type: {kind:?} is no sampler of OpenTelemetry"
                ));
            }
        };
        if fits || self.argument.is_empty() {
            Ok(())
        } else {
            Err(format!("spec.sampler.argument: expected {expected}"))
        }
    }
}

/// Names the annotation that records that an image was defaulted, so that it follows the default
/// from release to release.
fn image_annotation(language: Language) -> String {
    format!(
        "instrumentation.opentelemetry.io/default-auto-instrumentation-{}-image",
        language.name()
    )
}

fn has_default_image(object: &Value, language: Language) -> bool {
    let image = text(&object["spec"][language.name()]["image"]);
    image.is_empty() || object["metadata"]["annotations"][image_annotation(language)] == image
}

/// Returns a merge patch that fills in the defaults.
pub fn defaults(object: &Value, settings: &InjectionSettings) -> Value {
    let mut patch = json!({});
    let Ok(own) = Instrumentation::read(object) else {
        return patch;
    };
    for language in Language::ALL {
        if has_default_image(object, language) {
            patch["spec"][language.name()]["image"] = settings.image(language).into();
            patch["metadata"]["annotations"][image_annotation(language)] =
                settings.image(language).into();
        }
        if own.runtime(language).resources().is_none() {
            let field = if language == Language::Java {
                "resources"
            } else {
                "resourceRequirements"
            };
            patch["spec"][language.name()][field] = json!(settings.resources(language));
        }
    }
    patch
}

/// Returns the warnings about an Instrumentation, or the reason to refuse it.
pub fn validate(object: &Value) -> Result<Vec<String>, String> {
    Instrumentation::read(object)?;
    // The CloudWatch operator fills these in on every Instrumentation. A pod that asks for them
    // gets an Event.
    let is_filled_in =
        |field: &String| ["spec.go", "spec.apacheHttpd", "spec.nginx"].contains(&field.as_str());
    let ignored = OperatorKind::Instrumentation
        .ignored_fields(&object["spec"])
        .into_iter()
        .filter(|field| !is_filled_in(field));
    Ok(ignored
        .map(|field| format!("{field} is not supported, and is ignored"))
        .collect())
}
