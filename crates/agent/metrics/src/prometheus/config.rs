//! Reads the parts of a Prometheus configuration file that scraping needs. The types have
//! the names of Prometheus's own sections.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use joiner_agent_base::config::{key_name, read_text};
use serde::Deserialize;

use super::relabel::{Labels, RelabelConfig};
use super::targets::static_targets;
use crate::http::{base_url, is_scheme};

const DEFAULT_INTERVAL: Duration = Duration::from_secs(60);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// A Prometheus configuration file.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PrometheusConfig {
    pub global: GlobalConfig,
    pub scrape_configs: Vec<ScrapeConfig>,
}

/// The `global` section, which has the defaults of all jobs.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct GlobalConfig {
    scrape_interval: Option<PrometheusDuration>,
    scrape_timeout: Option<PrometheusDuration>,
    /// This is for rules, which neither this agent nor the CloudWatch agent evaluates.
    #[serde(rename = "evaluation_interval")]
    _evaluation_interval: Option<String>,
}

/// One job: how its targets are found, relabelled and scraped.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ScrapeConfig {
    pub job_name: String,
    scrape_interval: Option<PrometheusDuration>,
    scrape_timeout: Option<PrometheusDuration>,
    pub metrics_path: Option<String>,
    pub scheme: Option<String>,
    pub params: BTreeMap<String, Vec<String>>,
    pub honor_labels: bool,
    pub sample_limit: usize,
    pub bearer_token: Option<String>,
    pub bearer_token_file: Option<PathBuf>,
    pub authorization: Authorization,
    pub basic_auth: Option<BasicAuth>,
    pub tls_config: TlsConfig,
    pub static_configs: Vec<StaticConfig>,
    pub kubernetes_sd_configs: Vec<KubernetesSdConfig>,
    pub relabel_configs: Vec<RelabelConfig>,
    pub metric_relabel_configs: Vec<RelabelConfig>,
}

/// The `Authorization` header of a job's requests.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Authorization {
    #[serde(rename = "type")]
    pub scheme: Option<String>,
    pub credentials: Option<String>,
    pub credentials_file: Option<PathBuf>,
}

/// The credentials for HTTP basic authentication.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct BasicAuth {
    pub username: String,
    pub password: Option<String>,
    pub password_file: Option<PathBuf>,
}

/// Says how a target's certificate is checked.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct TlsConfig {
    pub ca_file: Option<PathBuf>,
    pub insecure_skip_verify: bool,
}

/// A fixed list of targets, and the labels that they share.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct StaticConfig {
    pub targets: Vec<String>,
    pub labels: Labels,
}

/// An entry of `kubernetes_sd_configs`, which discovers targets in Kubernetes.
#[derive(Deserialize)]
pub struct KubernetesSdConfig {
    pub role: DiscoveryRole,
    #[serde(default)]
    pub namespaces: Namespaces,
}

/// The kind of Kubernetes object from which targets are discovered.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DiscoveryRole {
    Pod,
    Node,
    Endpoints,
    EndpointSlice,
    Service,
    Ingress,
}

impl DiscoveryRole {
    /// Says whether the role can have targets that belong to one node.
    pub fn is_on_nodes(self) -> bool {
        !matches!(self, Self::Service | Self::Ingress)
    }

    /// Says whether the role can have targets that belong to no node.
    pub fn is_off_nodes(self) -> bool {
        !matches!(self, Self::Pod | Self::Node)
    }
}

/// Limits discovery to these namespaces, unless the list is empty.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Namespaces {
    pub names: Vec<String>,
}

impl Namespaces {
    pub fn include(&self, namespace: &str) -> bool {
        self.names.is_empty() || self.names.iter().any(|name| name == namespace)
    }
}

/// A duration such as `30s` or `1m30s`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
struct PrometheusDuration(Duration);

impl TryFrom<String> for PrometheusDuration {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let allowed = Duration::from_millis(100)..=Duration::from_secs(24 * 3600);
        let span = text
            .parse::<jiff::SignedDuration>()
            .ok()
            .and_then(|span| Duration::try_from(span).ok());
        span.filter(|span| allowed.contains(span))
            .map(Self)
            .ok_or(format!("{text:?} is not a time from 100ms to 24h"))
    }
}

impl ScrapeConfig {
    /// Refuses a scheme or a static target that could never be scraped.
    fn check_targets(&self) -> anyhow::Result<()> {
        if let Some(scheme) = &self.scheme {
            ensure!(
                is_scheme(scheme),
                "scheme: {scheme:?} is neither http nor https"
            );
        }
        // Relabelling can turn any text into an address.
        if !self.relabel_configs.is_empty() {
            return Ok(());
        }
        let targets = self.static_configs.iter().flat_map(|group| &group.targets);
        for (index, target) in targets.enumerate() {
            // The message leaves the target out, because a URL may hold a password.
            ensure!(
                base_url("http", target).is_some(),
                "static_configs: target {} is not HOST:PORT",
                index + 1
            );
        }
        Ok(())
    }

    pub fn roles(&self) -> impl Iterator<Item = DiscoveryRole> {
        self.kubernetes_sd_configs.iter().map(|one| one.role)
    }

    pub fn interval(&self, global: &GlobalConfig) -> Duration {
        self.scrape_interval
            .or(global.scrape_interval)
            .map_or(DEFAULT_INTERVAL, |span| span.0)
    }

    pub fn timeout(&self, global: &GlobalConfig) -> Duration {
        self.scrape_timeout
            .or(global.scrape_timeout)
            .map_or(DEFAULT_TIMEOUT, |span| span.0)
    }
}

/// Returns `NAME` for the path `env:NAME`, which stands for the text of a variable.
fn variable(path: &Path) -> Option<&str> {
    path.to_str()?.strip_prefix("env:")
}

/// Says whether the file or variable that `path` names exists here.
pub fn exists(path: &Path) -> bool {
    variable(path).map_or(path.exists(), |name| std::env::var_os(name).is_some())
}

impl PrometheusConfig {
    /// Returns the configuration, and a warning for each key in it that is not supported and each
    /// job that can find nothing.
    pub fn read(path: &Path) -> anyhow::Result<(Self, Vec<String>)> {
        let text = match variable(path) {
            Some(variable) => std::env::var(variable).map_err(Into::into),
            None => read_text(path),
        };
        let (config, warnings) = text
            .and_then(|text| Self::parse(&text))
            .with_context(|| path.display().to_string())?;
        Ok((
            config,
            warnings
                .iter()
                .map(|warning| format!("{}: {warning}", path.display()))
                .collect(),
        ))
    }

    pub fn parse(text: &str) -> anyhow::Result<(Self, Vec<String>)> {
        let mut warnings = Vec::new();
        let note = |key: serde_ignored::Path| {
            warnings.push(format!(
                "{} is not supported, and is ignored",
                key_name(&key)
            ))
        };
        // Templates often leave a key without a value. Errors have no snippet, because it could
        // quote a password.
        let options = serde_saphyr::options! { null_as_string: true, with_snippet: false };
        let config: Self =
            serde_saphyr::with_deserializer_from_str_with_options(text, options, |yaml| {
                serde_ignored::deserialize(yaml, note)
            })?;
        ensure!(
            !config.scrape_configs.is_empty(),
            "it has no scrape_configs"
        );
        let mut names = HashSet::new();
        for (index, job) in config.scrape_configs.iter().enumerate() {
            let place = format!("scrape_configs[{index}]");
            ensure!(
                !job.job_name.is_empty() && names.insert(&job.job_name),
                "{place} needs a job_name of its own"
            );
            job.check_targets().context(place.clone())?;
            if job.roles().next().is_none() && static_targets(job).next().is_none() {
                warnings.push(format!(
                    "{place}: the job {} can find no target, as it has no kubernetes_sd_configs \
                     and keeps none of static_configs",
                    job.job_name
                ));
            }
        }
        Ok((config, warnings))
    }
}
