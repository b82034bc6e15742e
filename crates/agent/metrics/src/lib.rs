//! Collects a node's metrics: Container Insights, Prometheus, StatsD and the embedded metric format
//! (EMF). All of them reach CloudWatch as EMF log events.

pub mod bill;
mod clock;
pub mod embedded;
mod http;
pub mod insights;
mod kubernetes;
pub mod prometheus;
pub mod rates;
pub mod sent;
pub mod statsd;

use joiner_agent_base::config::ConfigFile;
use joiner_agent_base::context::AgentContext;

/// Says whether the configuration asks for any of a node's metrics.
pub fn is_configured(config: &ConfigFile) -> bool {
    config.logs.metrics_collected.kubernetes.is_some() || has_custom_metrics(config)
}

/// Says whether the configuration asks for metrics that CloudWatch bills as custom metrics.
fn has_custom_metrics(config: &ConfigFile) -> bool {
    let collected = &config.logs.metrics_collected;
    collected.prometheus.is_some()
        || collected.emf.is_some()
        || config.has_otlp_metrics()
        || config.metrics.metrics_collected.statsd.is_some()
}

/// Starts each configured source. Container Insights gets a thread of its own, so that its reading
/// of files delays no datagram.
pub async fn start(context: &AgentContext) -> anyhow::Result<()> {
    let config = &context.config;
    if config.logs.metrics_collected.kubernetes.is_some() || !has_custom_metrics(config) {
        context.start_component("insights", insights::start).await?;
    }
    if config.logs.metrics_collected.prometheus.is_some() {
        context
            .start_component("prometheus", prometheus::start)
            .await?;
    }
    let listens = config.logs.metrics_collected.emf.is_some()
        || config.metrics.metrics_collected.statsd.is_some();
    if listens && !context.options.once {
        context
            .start_component("listeners", start_listeners)
            .await?;
    }
    Ok(())
}

async fn start_listeners(context: &AgentContext) -> anyhow::Result<()> {
    statsd::start(context);
    embedded::start(context);
    Ok(())
}
