//! Works out which listeners the configuration asks for, and their addresses.

use joiner_agent_base::config::ConfigFile;
use joiner_agent_base::config::traces::Tls;
use joiner_agent_base::listen::ListenAddress;

/// The addresses to listen on. Each pair has one for gRPC and one for HTTP.
pub struct ListenerAddresses {
    pub signals: [ListenAddress; 2],
    pub signal_spans: bool,
    pub signal_metrics: bool,
    pub otlp: Option<[ListenAddress; 2]>,
    /// The X-Ray daemon's UDP address.
    pub daemon: Option<ListenAddress>,
    /// The address of the proxy for sampling rules.
    pub proxy: Option<ListenAddress>,
}

impl ListenerAddresses {
    /// Reads the configuration.
    pub fn new(config: &ConfigFile) -> Self {
        let collected = &config.traces.traces_collected;
        let own = &config.joiner.traces.application_signals;
        let or =
            |address: Option<ListenAddress>, port| address.unwrap_or(ListenAddress::port(port));
        let signal_spans = collected.application_signals.is_some();
        let daemon = collected.xray;
        let proxy = daemon
            .and_then(|daemon| daemon.tcp_proxy.bind_address)
            .or(own.proxy_endpoint);
        Self {
            signals: [or(own.grpc_endpoint, 4315), or(own.http_endpoint, 4316)],
            signal_spans,
            signal_metrics: config.logs.metrics_collected.application_signals.is_some(),
            otlp: collected
                .otlp
                .as_ref()
                .map(|otlp| [or(otlp.grpc_endpoint, 4317), or(otlp.http_endpoint, 4318)]),
            daemon: daemon.map(|daemon| or(daemon.bind_address, 2000)),
            proxy: if signal_spans || daemon.is_some() {
                Some(or(proxy, 2000))
            } else {
                None
            },
        }
    }
}

/// The section of the configuration that asks for custom metrics over OTLP.
#[derive(Clone, Copy, PartialEq)]
pub enum MetricsSection {
    Metrics,
    Logs,
}

/// One address on which a section takes custom metrics.
pub struct MetricsListener<'a> {
    pub section: MetricsSection,
    pub name: &'static str,
    pub address: ListenAddress,
    pub tls: Option<&'a Tls>,
}

/// The names and default ports of the plain OTLP listeners.
pub const OTLP: [(&str, u16); 2] = [("otlp-grpc", 4317), ("otlp-http", 4318)];

/// Returns the listeners for custom metrics. As in the CloudWatch agent, a section that states one
/// endpoint does not get the other.
pub fn for_custom_metrics(config: &ConfigFile) -> Vec<MetricsListener<'_>> {
    let sections = [
        (
            MetricsSection::Metrics,
            &config.metrics.metrics_collected.otlp,
        ),
        (MetricsSection::Logs, &config.logs.metrics_collected.otlp),
    ];
    let mut listeners = Vec::new();
    for (section, otlp) in sections {
        let Some(otlp) = otlp else { continue };
        let addresses = match [otlp.grpc_endpoint, otlp.http_endpoint] {
            [None, None] => OTLP.map(|(_, port)| Some(ListenAddress::port(port))),
            stated => stated,
        };
        for ((name, _), address) in OTLP.into_iter().zip(addresses) {
            listeners.extend(address.map(|address| MetricsListener {
                section,
                name,
                address,
                tls: otlp.tls.as_ref(),
            }));
        }
    }
    listeners
}

#[cfg(test)]
mod tests {
    use joiner_agent_base::config::traces::LimiterConfig;

    use super::*;

    fn ports(json: &str) -> Vec<u16> {
        let ListenerAddresses {
            signals,
            signal_spans,
            signal_metrics,
            otlp,
            daemon,
            proxy,
        } = ListenerAddresses::new(&ConfigFile::parse(json).unwrap().0);
        let pairs = (signal_spans || signal_metrics)
            .then_some(signals)
            .into_iter()
            .chain(otlp)
            .flatten();
        pairs
            .chain(daemon)
            .chain(proxy)
            .map(|address| address.port)
            .collect()
    }

    #[test]
    fn a_rotation_that_would_switch_the_limiter_off_is_refused() {
        let read = |text: &str| {
            serde_json::from_value::<LimiterConfig>(serde_json::json!({"rotation_interval": text}))
        };
        let seconds = ["10m", "0s", "-1h"]
            .map(|text| read(text).ok().map(|limiter| limiter.rotation().as_secs()));
        assert_eq!(seconds, [Some(600), None, None]);
    }

    #[test]
    fn only_what_a_file_names_is_listened_for() {
        assert_eq!(ports("{}"), [0; 0]);
        assert_eq!(
            ports(r#"{"traces":{"traces_collected":{"app_signals":{}}}}"#),
            [4315, 4316, 2000]
        );
        assert_eq!(
            ports(r#"{"logs":{"metrics_collected":{"application_signals":{}}}}"#),
            [4315, 4316]
        );
        assert_eq!(
            ports(r#"{"traces":{"traces_collected":{"otlp":{"http_endpoint":":1"}}}}"#),
            [4317, 1]
        );
        assert_eq!(
            ports(
                r#"{"traces":{"traces_collected":{"xray":{"tcp_proxy":{"bind_address":":2"}}}}}"#
            ),
            [2000, 2]
        );
    }
}
