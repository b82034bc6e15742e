//! The keys of the CloudWatch agent's JSON that concern traces and Application Signals.

use std::num::{NonZeroU8, NonZeroU32};
use std::path::PathBuf;
use std::time::Duration;

use jiff::SignedDuration;
use serde::Deserialize;

use super::signal_rules::SignalRules;
use super::{ConfigFile, Credentials};
use crate::listen::ListenAddress;

/// The keys under `traces`.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Traces {
    pub traces_collected: TracesCollected,
    pub concurrency: Option<NonZeroU8>,
    pub buffer_size_mb: Option<NonZeroU8>,
    pub endpoint_override: Option<String>,
    pub region_override: Option<String>,
    pub credentials: Credentials,
    pub transit_spans_in_otlp_format: bool,
}

/// The keys under `traces.traces_collected`. Each turns a listener on.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct TracesCollected {
    pub application_signals: Option<SignalSpans>,
    /// This older name counts only in a file that lacks the newer one.
    pub(super) app_signals: Option<SignalSpans>,
    pub xray: Option<XrayDaemon>,
    pub otlp: Option<Otlp>,
}

impl TracesCollected {
    /// Turns on every listener for spans, at its default address.
    pub fn all() -> Self {
        Self {
            application_signals: Some(SignalSpans::default()),
            app_signals: None,
            xray: Some(XrayDaemon::default()),
            otlp: Some(Otlp::default()),
        }
    }
}

/// The keys under `traces.traces_collected.application_signals`.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct SignalSpans {
    pub tls: Option<Tls>,
}

/// The PEM files with which a listener speaks TLS.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(expecting = "an object")]
pub struct Tls {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

/// The keys under `xray`, for the listener that takes the X-Ray daemon's place.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct XrayDaemon {
    pub bind_address: Option<ListenAddress>,
    pub tcp_proxy: SamplingProxy,
}

/// The keys under `xray.tcp_proxy`, for the listener that signs the SDKs' sampling calls.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct SamplingProxy {
    pub bind_address: Option<ListenAddress>,
}

/// The keys under `otlp`.
#[derive(Clone, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Otlp {
    pub tls: Option<Tls>,
    pub grpc_endpoint: Option<ListenAddress>,
    pub http_endpoint: Option<ListenAddress>,
}

/// The keys under `logs.metrics_collected.application_signals`.
#[derive(Clone, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct SignalsConfig {
    pub tls: Option<Tls>,
    pub hosted_in: Option<String>,
    pub limiter: LimiterConfig,
    pub rules: SignalRules,
}

/// The keys of the limiter that bounds each service's number of series.
#[derive(Clone, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct LimiterConfig {
    pub disabled: bool,
    pub drop_threshold: Option<NonZeroU32>,
    pub log_dropped_metrics: bool,
    rotation_interval: Option<Rotation>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "SignedDuration")]
struct Rotation(Duration);

impl TryFrom<SignedDuration> for Rotation {
    type Error = &'static str;

    fn try_from(stated: SignedDuration) -> Result<Self, Self::Error> {
        if stated.is_positive() {
            Ok(Self(stated.unsigned_abs()))
        } else {
            Err("expected a time above zero, such as 1h")
        }
    }
}

impl LimiterConfig {
    pub fn rotation(&self) -> Duration {
        self.rotation_interval
            .map_or(Duration::from_secs(3600), |stated| stated.0)
    }
}

/// The keys under `joiner.traces`.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct JoinerTraces {
    pub platform: Platform,
    pub application_signals: SignalsAddresses,
}

/// The addresses of Application Signals' listeners, for which the CloudWatch agent has no keys.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct SignalsAddresses {
    pub grpc_endpoint: Option<ListenAddress>,
    pub http_endpoint: Option<ListenAddress>,
    pub proxy_endpoint: Option<ListenAddress>,
}

/// Says whether the file turns on any listener for traces or Application Signals.
pub fn asks_for_traces(config: &ConfigFile) -> bool {
    let TracesCollected {
        application_signals,
        xray,
        otlp,
        ..
    } = &config.traces.traces_collected;
    let metrics = &config.logs.metrics_collected.application_signals;
    application_signals.is_some() || xray.is_some() || otlp.is_some() || metrics.is_some()
}

/// The kind of cluster, which Application Signals shows for each service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Platform {
    #[default]
    Eks,
    /// This is any other Kubernetes, such as that of kOps.
    K8s,
}
