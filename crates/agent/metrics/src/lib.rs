//! Collects a node's metrics: Container Insights, Prometheus, StatsD and the embedded metric format
//! (EMF). All of them reach CloudWatch as EMF log events.

pub mod bill;
pub mod embedded;
pub mod insights;
mod kubernetes;
pub mod prometheus;
pub mod rates;
pub mod statsd;

use std::time::Duration;

use joiner_agent_base::config::ConfigFile;
use joiner_agent_base::context::AgentContext;
use tokio::time::{Instant, Interval, MissedTickBehavior};

/// A rate needs two samples. The second is taken early, so that a new node has metrics soon.
const SECOND_SAMPLE_DELAY: Duration = Duration::from_secs(10);
/// With `--once`, the second sample follows after this long.
const SECOND_SAMPLE_DELAY_ONCE: Duration = Duration::from_secs(1);
/// A source counts as stale when this many intervals have passed without data.
const STALE_AFTER_INTERVALS: u32 = 3;

/// Says whether the configuration asks for any of a node's metrics.
pub fn is_configured(config: &ConfigFile) -> bool {
    config.logs.metrics_collected.kubernetes.is_some() || has_custom_metrics(config)
}

/// Says whether the configuration asks for metrics that CloudWatch bills as custom metrics.
fn has_custom_metrics(config: &ConfigFile) -> bool {
    let collected = &config.logs.metrics_collected;
    collected.prometheus.is_some()
        || collected.emf.is_some()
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

/// Returns a timer that ticks for each sample after the first.
fn sample_timer(interval: Duration, once: bool) -> Interval {
    let first = if once {
        SECOND_SAMPLE_DELAY_ONCE
    } else {
        SECOND_SAMPLE_DELAY.min(interval)
    };
    let mut ticks = tokio::time::interval_at(Instant::now() + first, interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

fn now_millis() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

/// Starts a client for addresses inside the cluster, whose requests no proxy should see.
fn in_cluster_client() -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder()
        .user_agent(joiner_agent_base::aws::USER_AGENT)
        .no_proxy();
    builder
        .redirect(reqwest::redirect::Policy::none())
        .pool_max_idle_per_host(0)
}

/// Joins an address and a port. An IPv6 address is put in brackets.
fn socket_address(ip: &str, port: impl std::fmt::Display) -> String {
    if ip.contains(':') {
        format!("[{ip}]:{port}")
    } else {
        format!("{ip}:{port}")
    }
}
