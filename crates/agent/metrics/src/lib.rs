//! A node's metrics. All of them reach CloudWatch as log events in the embedded metric format.

pub mod bill;

pub mod devices;
pub mod embedded;
pub mod insights;
pub mod prometheus;
pub mod rates;
pub mod statsd;
mod surroundings;

use std::time::Duration;

use joiner_agent_base::config::ConfigFile;
use joiner_agent_base::context::AgentContext;
use tokio::time::{Instant, Interval, MissedTickBehavior};

/// Rates need two samples. The second comes early, so that a new node shows soon.
const FIRST_PAUSE: Duration = Duration::from_secs(10);
const PAUSE_ONCE: Duration = Duration::from_secs(1);
/// How many intervals may pass without data before it is stale.
const PATIENCE: u32 = 3;

pub fn is_configured(config: &ConfigFile) -> bool {
    config.logs.metrics_collected.kubernetes.is_some() || has_own_sources(config)
}

fn has_own_sources(config: &ConfigFile) -> bool {
    let collected = &config.logs.metrics_collected;
    collected.prometheus.is_some() || collected.emf.is_some() || config.metrics.metrics_collected.statsd.is_some()
}

/// Container Insights has a thread to itself, so that its reading of files delays no datagram.
pub async fn start(context: &AgentContext) -> anyhow::Result<()> {
    let config = &context.config;
    if config.logs.metrics_collected.kubernetes.is_some() || !has_own_sources(config) {
        context.start_component("insights", insights::start).await?;
    }
    if config.logs.metrics_collected.prometheus.is_some() {
        context.start_component("prometheus", prometheus::start).await?;
    }
    let listens = config.logs.metrics_collected.emf.is_some() || config.metrics.metrics_collected.statsd.is_some();
    if listens && !context.options.once {
        context.start_component("listeners", start_listeners).await?;
    }
    Ok(())
}

async fn start_listeners(context: &AgentContext) -> anyhow::Result<()> {
    statsd::start(context);
    embedded::start(context);
    Ok(())
}

/// Ticks for the samples that follow a first one.
fn later_samples(interval: Duration, once: bool) -> Interval {
    let first = if once { PAUSE_ONCE } else { FIRST_PAUSE.min(interval) };
    let mut ticks = tokio::time::interval_at(Instant::now() + first, interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

fn now_millis() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

/// For what is inside the cluster, which no proxy should see.
fn direct_client() -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder().user_agent(joiner_agent_base::aws::USER_AGENT).no_proxy();
    builder.redirect(reqwest::redirect::Policy::none()).pool_max_idle_per_host(0)
}

/// An IPv6 address is put in brackets.
fn socket_address(ip: &str, port: impl std::fmt::Display) -> String {
    if ip.contains(':') { format!("[{ip}]:{port}") } else { format!("{ip}:{port}") }
}
