//! A configuration as the agent reads it. The agent's own code says where it would listen.

use std::collections::BTreeSet;

use joiner_agent_base::config::{ConfigFile, variables};
use joiner_agent_base::host::Host;
use joiner_agent_metrics::prometheus::config::{PrometheusConfig, ScrapeConfig};
use joiner_agent_traces::listeners::{ListenerAddresses, for_custom_metrics};
use serde_json::{Value, json};

use super::chart::ChartValues;

/// A port's number, and `TCP` or `UDP`.
pub(super) type Port = (u16, &'static str);

/// Returns a node of the cluster, for the names that have placeholders.
pub(super) fn example_host(cluster: &str) -> Host {
    Host {
        cluster: cluster.to_owned(),
        node: "any".to_owned(),
        region: "any".to_owned(),
        ..Host::default()
    }
}

/// What the agents would run with under some chart values, once every signal is on.
pub(super) struct Telemetry {
    pub values: ChartValues,
    pub config: ConfigFile,
    /// The keys that the agent would ignore.
    pub ignored: Vec<String>,
    pub jobs: Vec<ScrapeConfig>,
    pub host: Host,
}

impl Telemetry {
    /// Fails with the reason for which the agent would refuse the configuration.
    pub fn new(values: &Value, cluster: &str) -> Result<Self, String> {
        let values = ChartValues::new(values);
        let cluster = values.variable("CLUSTER_NAME").unwrap_or(cluster);
        let lookup = |name: &str| match name {
            "CLUSTER_NAME" => Some(cluster.to_owned()),
            _ if values.has_variable(name) => Some(values.variable(name).unwrap_or("any").into()),
            _ => None,
        };
        let (text, _) = variables::expand(&values.agent_config().to_string(), &lookup);
        let (config, ignored) = ConfigFile::parse(&text).map_err(|it| format!("{it:#}"))?;
        let scraping = PrometheusConfig::parse(&values.prometheus_config().to_string());
        Ok(Self {
            host: example_host(cluster),
            jobs: scraping.map_or(Vec::new(), |(file, _)| file.scrape_configs),
            values,
            config,
            ignored,
        })
    }

    /// Reads one program's share, which is null if its configuration could not be read.
    pub fn of_share(config: &Value, values: &Value, cluster: &str) -> Option<Self> {
        let mut all = json!({"agent": {"config": config.as_object()?, "defaultConfig": null}});
        super::carried::add(&mut all, values);
        Self::new(&all, cluster).ok()
    }

    pub fn ports(&self) -> BTreeSet<Port> {
        let traces = ListenerAddresses::new(&self.config);
        let signals = (traces.signal_spans || traces.signal_metrics).then_some(traces.signals);
        let tcp = signals.into_iter().chain(traces.otlp).flatten();
        let custom = for_custom_metrics(&self.config).into_iter();
        let tcp = tcp.chain(custom.map(|listener| listener.address));
        let tcp = tcp.chain(traces.proxy).map(|address| (address.port, "TCP"));
        let udp = traces.daemon.map(|address| (address.port, "UDP"));
        let metrics = joiner_agent_metrics::sent::ports(&self.config);
        tcp.chain(udp).chain(metrics).collect()
    }
}
