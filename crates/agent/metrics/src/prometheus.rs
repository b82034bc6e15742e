//! Scrapes the Prometheus targets on this node, and turns the declared series into CloudWatch
//! metrics.

pub mod config;
pub mod convert;
pub mod relabel;
mod scraper;
pub mod targets;

use std::sync::Arc;

use anyhow::Context as _;
use joiner_agent_base::config::metrics::Prometheus;
use joiner_agent_base::config::{check_group_name, non_empty};
use joiner_agent_base::context::AgentContext;
use joiner_agent_base::host::Host;

use self::config::PrometheusConfig;
use self::scraper::Scraper;

const QUEUE_BYTES: usize = 2 << 20;

/// Returns the log group that the records go to.
pub fn log_group(settings: &Prometheus, host: &Host) -> anyhow::Result<String> {
    let group = non_empty(&settings.log_group_name)
        .map_or_else(|| host.group("prometheus"), |name| host.expand(&name));
    check_group_name(&group).context("logs.metrics_collected.prometheus.log_group_name")?;
    Ok(group)
}

/// Starts a task for each job of the Prometheus configuration.
pub async fn start(context: &AgentContext) -> anyhow::Result<()> {
    let Some(settings) = context.config.logs.metrics_collected.prometheus.clone() else {
        return Ok(());
    };
    let (config, warnings) = PrometheusConfig::read(&settings.prometheus_config_path)?;
    warnings
        .iter()
        .for_each(|warning| tracing::warn!("{warning}"));
    let group = log_group(&settings, &context.host)?;
    let settings = Arc::new(settings);
    for job in config.scrape_configs {
        if context.pods.is_none() && !job.kubernetes_sd_configs.is_empty() {
            tracing::warn!(
                "without --kubeconfig or --kubelet-url, the job {} discovers no targets",
                job.job_name
            );
        }
        let scraper = Arc::new(Scraper {
            topic: format!("the Prometheus job {}", job.job_name),
            interval: job.interval(&config.global),
            timeout: job.timeout(&config.global),
            sink: context.sinks.sink("Prometheus", QUEUE_BYTES),
            context: context.clone(),
            settings: settings.clone(),
            group: group.clone(),
            job,
        });
        context
            .status
            .expect_data(&scraper.topic, scraper.stale_after());
        context.supervise_until_stop(&format!("scraping for {}", scraper.topic), move |_| {
            scraper.clone().run()
        });
    }
    Ok(())
}
