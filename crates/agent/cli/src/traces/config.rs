//! The keys of the CloudWatch agent's JSON that concern traces and Application Signals.

use std::num::{NonZeroU8, NonZeroU32};
use std::time::Duration;

use jiff::SignedDuration;
use serde::Deserialize;

use super::signals::hosting::Platform;
use super::signals::rules::Rules;
use crate::config::file::{Credentials, File};
use crate::listen::Address;

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Traces {
    traces_collected: Collected,
    pub concurrency: Option<NonZeroU8>,
    pub buffer_size_mb: Option<NonZeroU8>,
    pub endpoint_override: Option<String>,
    pub region_override: Option<String>,
    pub credentials: Credentials,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
struct Collected {
    #[serde(alias = "app_signals")]
    application_signals: Option<Empty>,
    xray: Option<Daemon>,
    otlp: Option<Otlp>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Empty {}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, expecting = "an object")]
struct Daemon {
    bind_address: Option<Address>,
    tcp_proxy: Proxy,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, expecting = "an object")]
struct Proxy {
    bind_address: Option<Address>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, expecting = "an object")]
struct Otlp {
    grpc_endpoint: Option<Address>,
    http_endpoint: Option<Address>,
}

/// `logs.metrics_collected.application_signals`
#[derive(Clone, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Signals {
    pub hosted_in: Option<String>,
    pub limiter: Limiter,
    pub rules: Rules,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Limiter {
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
        stated.is_positive().then(|| Self(stated.unsigned_abs())).ok_or("expected a time above zero, such as 1h")
    }
}

impl Limiter {
    pub fn rotation(&self) -> Duration {
        self.rotation_interval.map_or(Duration::from_secs(3600), |stated| stated.0)
    }
}

/// `joiner.traces`
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct JoinerTraces {
    pub platform: Platform,
    application_signals: SignalsAddresses,
}

/// The CloudWatch agent has no keys for these.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
struct SignalsAddresses {
    grpc_endpoint: Option<Address>,
    http_endpoint: Option<Address>,
    proxy_endpoint: Option<Address>,
}

/// What is listened for, and where. Each pair is for gRPC and for HTTP.
pub struct Listeners {
    pub signals: [Address; 2],
    pub signal_spans: bool,
    pub signal_metrics: bool,
    pub otlp: Option<[Address; 2]>,
    pub daemon: Option<Address>,
    pub proxy: Option<Address>,
}

pub fn asks_for_traces(file: &File) -> bool {
    let Collected { application_signals, xray, otlp } = &file.traces.traces_collected;
    let metrics = &file.logs.metrics_collected.application_signals;
    application_signals.is_some() || xray.is_some() || otlp.is_some() || metrics.is_some()
}

impl Listeners {
    /// A file that asks for none gets all.
    pub fn new(file: &File) -> Self {
        let collected = &file.traces.traces_collected;
        let own = &file.joiner.traces.application_signals;
        let all = !asks_for_traces(file);
        let or = |address: Option<Address>, port| address.unwrap_or(Address::port(port));
        let signal_spans = all || collected.application_signals.is_some();
        let daemon = collected.xray.or(all.then(Daemon::default));
        let otlp = collected.otlp.or(all.then(Otlp::default));
        let proxy = daemon.and_then(|daemon| daemon.tcp_proxy.bind_address).or(own.proxy_endpoint);
        Self {
            signals: [or(own.grpc_endpoint, 4315), or(own.http_endpoint, 4316)],
            signal_spans,
            signal_metrics: all || file.logs.metrics_collected.application_signals.is_some(),
            otlp: otlp.map(|otlp| [or(otlp.grpc_endpoint, 4317), or(otlp.http_endpoint, 4318)]),
            daemon: daemon.map(|daemon| or(daemon.bind_address, 2000)),
            proxy: (signal_spans || daemon.is_some()).then(|| or(proxy, 2000)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ports(json: &str) -> Vec<u16> {
        let Listeners { signals, signal_spans, signal_metrics, otlp, daemon, proxy } =
            Listeners::new(&File::parse(json).unwrap().0);
        let pairs = (signal_spans || signal_metrics).then_some(signals).into_iter().chain(otlp).flatten();
        pairs.chain(daemon).chain(proxy).map(|address| address.port).collect()
    }

    #[test]
    fn a_rotation_that_would_switch_the_limiter_off_is_refused() {
        let read = |text: &str| serde_json::from_value::<Limiter>(serde_json::json!({"rotation_interval": text}));
        let seconds = ["10m", "0s", "-1h"].map(|text| read(text).ok().map(|limiter| limiter.rotation().as_secs()));
        assert_eq!(seconds, [Some(600), None, None]);
    }

    #[test]
    fn only_what_a_file_names_is_listened_for() {
        assert_eq!(ports("{}"), [4315, 4316, 4317, 4318, 2000, 2000]);
        assert_eq!(ports(r#"{"traces":{"traces_collected":{"app_signals":{}}}}"#), [4315, 4316, 2000]);
        assert_eq!(ports(r#"{"logs":{"metrics_collected":{"application_signals":{}}}}"#), [4315, 4316]);
        assert_eq!(ports(r#"{"traces":{"traces_collected":{"otlp":{"http_endpoint":":1"}}}}"#), [4317, 1]);
        assert_eq!(ports(r#"{"traces":{"traces_collected":{"xray":{"tcp_proxy":{"bind_address":":2"}}}}}"#), [2000, 2]);
    }
}
