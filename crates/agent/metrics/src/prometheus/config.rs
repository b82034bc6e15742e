//! Prometheus' own configuration file, as far as one node's scraping needs it.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use joiner_agent_base::config::{key_name, read_text};
use serde::Deserialize;

use super::relabel::{Labels, Rule};
use super::targets::{base_url, is_scheme};

const DEFAULT_INTERVAL: Duration = Duration::from_secs(60);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Config {
    pub global: Global,
    pub scrape_configs: Vec<Job>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Global {
    scrape_interval: Option<Span>,
    scrape_timeout: Option<Span>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Job {
    pub job_name: String,
    scrape_interval: Option<Span>,
    scrape_timeout: Option<Span>,
    pub metrics_path: Option<String>,
    pub scheme: Option<String>,
    pub params: BTreeMap<String, Vec<String>>,
    pub honor_labels: bool,
    pub sample_limit: usize,
    pub bearer_token_file: Option<PathBuf>,
    pub authorization: Authorization,
    pub basic_auth: Option<BasicAuth>,
    pub tls_config: Tls,
    pub static_configs: Vec<Static>,
    pub kubernetes_sd_configs: Vec<Discovery>,
    pub relabel_configs: Vec<Rule>,
    pub metric_relabel_configs: Vec<Rule>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Authorization {
    #[serde(rename = "type")]
    pub scheme: Option<String>,
    pub credentials: Option<String>,
    pub credentials_file: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct BasicAuth {
    pub username: String,
    pub password: Option<String>,
    pub password_file: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Tls {
    pub ca_file: Option<PathBuf>,
    pub insecure_skip_verify: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Static {
    pub targets: Vec<String>,
    pub labels: Labels,
}

#[derive(Deserialize)]
pub struct Discovery {
    pub role: Role,
    #[serde(default)]
    pub namespaces: Namespaces,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Pod,
    Node,
    Endpoints,
    EndpointSlice,
    Service,
    Ingress,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Namespaces {
    pub names: Vec<String>,
}

/// `30s` or `1m30s`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
struct Span(Duration);

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let allowed = Duration::from_millis(100)..=Duration::from_secs(24 * 3600);
        let span = text.parse::<jiff::SignedDuration>().ok().and_then(|span| Duration::try_from(span).ok());
        span.filter(|span| allowed.contains(span)).map(Self).ok_or(format!("{text:?} is not a time from 100ms to 24h"))
    }
}

impl Job {
    /// Refuses what would leave the job without targets. Relabelling may make an address of any text.
    fn check_targets(&self) -> anyhow::Result<()> {
        if let Some(scheme) = &self.scheme {
            ensure!(is_scheme(scheme), "scheme: {scheme:?} is neither http nor https");
        }
        let targets = self.static_configs.iter().flat_map(|group| &group.targets);
        for (index, target) in targets.enumerate().filter(|_| self.relabel_configs.is_empty()) {
            // It is not quoted, as a URL may hold a password.
            ensure!(base_url("http", target).is_some(), "static_configs: target {} is not HOST:PORT", index + 1);
        }
        Ok(())
    }

    pub fn interval(&self, global: &Global) -> Duration {
        self.scrape_interval.or(global.scrape_interval).map_or(DEFAULT_INTERVAL, |span| span.0)
    }

    pub fn timeout(&self, global: &Global) -> Duration {
        self.scrape_timeout.or(global.scrape_timeout).map_or(DEFAULT_TIMEOUT, |span| span.0)
    }
}

fn variable(path: &Path) -> Option<&str> {
    path.to_str()?.strip_prefix("env:")
}

pub fn is_at_hand(path: &Path) -> bool {
    variable(path).map_or(path.exists(), |name| std::env::var_os(name).is_some())
}

impl Config {
    /// Returns the configuration, and a warning for each thing in it that is not supported.
    pub fn read(path: &Path) -> anyhow::Result<(Self, Vec<String>)> {
        let text = match variable(path) {
            Some(variable) => std::env::var(variable).map_err(Into::into),
            None => read_text(path),
        };
        let (config, warnings) =
            text.and_then(|text| Self::parse(&text)).with_context(|| path.display().to_string())?;
        Ok((config, warnings.iter().map(|warning| format!("{}: {warning}", path.display())).collect()))
    }

    pub fn parse(text: &str) -> anyhow::Result<(Self, Vec<String>)> {
        let mut warnings = Vec::new();
        let note =
            |key: serde_ignored::Path| warnings.push(format!("{} is not supported, and is ignored", key_name(&key)));
        // Templates leave keys with nothing under them. A snippet in an error could quote a password.
        let options = serde_saphyr::options! { null_as_string: true, with_snippet: false };
        let config: Self = serde_saphyr::with_deserializer_from_str_with_options(text, options, |yaml| {
            serde_ignored::deserialize(yaml, note)
        })?;
        ensure!(!config.scrape_configs.is_empty(), "it has no scrape_configs");
        let mut names = HashSet::new();
        for (index, job) in config.scrape_configs.iter().enumerate() {
            let place = format!("scrape_configs[{index}]");
            ensure!(!job.job_name.is_empty() && names.insert(&job.job_name), "{place} needs a job_name of its own");
            job.check_targets().context(place.clone())?;
            let foreign = |discovery: &&Discovery| matches!(discovery.role, Role::Service | Role::Ingress);
            for discovery in job.kubernetes_sd_configs.iter().filter(foreign) {
                let role = format!("{:?}", discovery.role).to_lowercase();
                warnings.push(format!("{place}: the role {role} is not supported, as its targets are on no one node"));
            }
        }
        Ok((config, warnings))
    }
}
