//! Reads the flags that configure injection, in the JSON that the CloudWatch operator takes.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::fields;
use crate::instrumentation::Resources;
use crate::language::Language;
use crate::selection::AutoMonitorConfig;

/// How pods are instrumented, as the flags say.
#[derive(Debug, Clone)]
pub struct InjectionSettings {
    /// The namespace of the agents' Services, which is also where workloads are made.
    pub agent_namespace: String,
    pub images: BTreeMap<Language, String>,
    pub languages: LanguageSettings,
    pub selection: AutoMonitorConfig,
}

impl Default for InjectionSettings {
    fn default() -> Self {
        Self {
            agent_namespace: "amazon-cloudwatch".into(),
            images: BTreeMap::new(),
            languages: LanguageSettings::default(),
            selection: AutoMonitorConfig::default(),
        }
    }
}

impl InjectionSettings {
    pub(crate) fn image(&self, language: Language) -> String {
        self.images
            .get(&language)
            .cloned()
            .unwrap_or_else(|| language.default_image())
    }

    pub(crate) fn resources(&self, language: Language) -> Resources {
        let stated = self
            .languages
            .0
            .get(&language)
            .map(LanguageSetting::resources);
        stated
            .filter(|resources| !resources.is_empty())
            .unwrap_or_else(|| Resources::default_of(language))
    }

    pub(crate) fn runtime_metrics(&self, language: Language) -> bool {
        let switch = self
            .languages
            .0
            .get(&language)
            .map(|setting| &setting.runtime_metrics.enabled);
        switch.is_none_or(|enabled| enabled != false && enabled != "false")
    }

    /// Returns the agent's DNS name. Windows has its own, since a Windows pod cannot reach a
    /// node-local Service whose pods use the host's network.
    pub(crate) fn agent_host(&self, windows: bool) -> String {
        match windows {
            true => format!(
                "cloudwatch-agent-windows-headless.{}.svc.cluster.local",
                self.agent_namespace
            ),
            false => format!("cloudwatch-agent.{}", self.agent_namespace),
        }
    }
}

/// The value of `--auto-instrumentation-config`, which has the settings of each language.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct LanguageSettings(BTreeMap<Language, LanguageSetting>);

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
struct LanguageSetting {
    limits: BTreeMap<String, Value>,
    requests: BTreeMap<String, Value>,
    runtime_metrics: Switch,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
struct Switch {
    /// This is a boolean or a string, since the observability chart quotes it.
    enabled: Value,
}

impl LanguageSetting {
    fn resources(&self) -> Resources {
        Resources {
            limits: self.limits.clone(),
            requests: self.requests.clone(),
        }
    }
}

impl FromStr for LanguageSettings {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let settings: Self = from_json(text)?;
        for (language, setting) in &settings.0 {
            setting.resources().check(language.name())?;
            let enabled = &setting.runtime_metrics.enabled;
            if !(enabled.is_null()
                || enabled.is_boolean()
                || enabled == "true"
                || enabled == "false")
            {
                return Err(format!(
                    "{}.runtime_metrics.enabled: expected true or false",
                    language.name()
                ));
            }
        }
        Ok(settings)
    }
}

/// Parses a flag's JSON. Charts pass nothing, or `null`, for a value that they lack.
pub(crate) fn from_json<T: DeserializeOwned + Default>(text: &str) -> Result<T, String> {
    match text.trim() {
        "" | "null" => Ok(T::default()),
        text => {
            fields::parse(serde_json::from_str(text).map_err(|error| format!("not JSON: {error}"))?)
        }
    }
}
