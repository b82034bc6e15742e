//! Scrapes Prometheus targets, and turns the declared series into CloudWatch metrics.
//!
//! Every target is scraped once for the cluster. A node's agent takes the pods, kubelet and
//! loopback addresses of its node, and the cluster agent takes what is on no one node.

pub mod cluster_objects;
pub mod config;
pub mod convert;
mod kueue;
pub mod relabel;
mod scraper;
pub mod targets;

use std::sync::{Arc, Mutex};

use anyhow::Context as _;
use futures::future::{join, join_all};
use joiner_agent_base::config::metrics::Prometheus;
use joiner_agent_base::config::{check_group_name, non_empty};
use joiner_agent_base::context::AgentContext;
use joiner_agent_base::host::Host;
use joiner_agent_base::leader::while_leading;

use self::cluster_objects::ClusterObjects;
use self::config::{GlobalConfig, PrometheusConfig, ScrapeConfig};
use self::scraper::Scraper;
use self::targets::Scope;

const LEASE: &str = "joiner-agent-prometheus";
const QUEUE_BYTES: usize = 2 << 20;

/// Returns the log group that the records go to.
pub fn log_group(settings: &Prometheus, host: &Host) -> anyhow::Result<String> {
    let group = non_empty(&settings.log_group_name)
        .map_or_else(|| host.group("prometheus"), |name| host.expand(&name));
    check_group_name(&group).context("logs.metrics_collected.prometheus.log_group_name")?;
    Ok(group)
}

/// A job with the settings that declare its metrics, and the log group that they go to.
type Job = (ScrapeConfig, Arc<Prometheus>, String);

/// Reads the Prometheus configuration's jobs and their defaults.
fn configured_jobs(context: &AgentContext) -> anyhow::Result<(GlobalConfig, Vec<Job>)> {
    let Some(settings) = context.config.logs.metrics_collected.prometheus.clone() else {
        return Ok(Default::default());
    };
    let (config, warnings) = PrometheusConfig::read(&settings.prometheus_config_path)?;
    warnings
        .iter()
        .for_each(|warning| tracing::warn!("{warning}"));
    let group = log_group(&settings, &context.host)?;
    let settings = Arc::new(settings);
    let jobs = config.scrape_configs.into_iter();
    let jobs = jobs.map(|job| (job, settings.clone(), group.clone()));
    Ok((config.global, jobs.collect()))
}

/// Returns a scraper for each job that `scope` has a part in.
fn scrapers(context: &AgentContext, scope: Scope) -> anyhow::Result<Vec<Arc<Scraper>>> {
    let (global, jobs) = configured_jobs(context)?;
    let mut jobs: Vec<_> = jobs.into_iter().map(|job| (job, &global)).collect();
    let insights = context.config.insights();
    let defaults = GlobalConfig::default();
    if scope == Scope::Cluster && insights.kueue_container_insights {
        let (job, settings) = kueue::job(insights.disable_metric_extraction)?;
        let group = context.host.group("performance");
        jobs.push(((job, Arc::new(settings), group), &defaults));
    }
    let objects = Arc::<Mutex<ClusterObjects>>::default();
    let owner = if scope == Scope::Cluster {
        "the cluster's"
    } else {
        "the"
    };
    let mut scrapers = Vec::new();
    for ((job, settings, group), global) in jobs {
        let name = &job.job_name;
        if scope == Scope::Alone && job.roles().any(|role| !role.is_on_nodes()) {
            tracing::warn!(
                "the job {name} discovers Services or Ingresses, which only a cluster agent scrapes"
            );
        }
        if scope != Scope::Cluster && context.pods.is_none() && job.roles().next().is_some() {
            tracing::warn!(
                "without --kubeconfig or --kubelet-url, the job {name} discovers no targets"
            );
        }
        if !scope.has_part_in(&job) {
            continue;
        }
        scrapers.push(Arc::new(Scraper {
            topic: format!("{owner} Prometheus job {name}"),
            interval: job.interval(global),
            timeout: job.timeout(global),
            sink: context.sinks.sink("Prometheus", QUEUE_BYTES),
            context: context.clone(),
            settings,
            group,
            objects: objects.clone(),
            scope,
            job,
        }));
    }
    Ok(scrapers)
}

/// Starts a task for each job that can have targets on this node.
pub async fn start(context: &AgentContext) -> anyhow::Result<()> {
    let scope = if context.options.has_cluster_agent {
        Scope::Node
    } else {
        Scope::Alone
    };
    for scraper in scrapers(context, scope)? {
        context.supervise_until_stop(&format!("scraping for {}", scraper.topic), move |_| {
            scraper.clone().run()
        });
    }
    Ok(())
}

/// Starts the cluster agent's part. Of several replicas, the one that holds the Lease scrapes.
pub async fn start_for_cluster(context: &AgentContext) -> anyhow::Result<()> {
    let scrapers = scrapers(context, Scope::Cluster)?;
    let Some(client) = context.kubernetes.clone().filter(|_| !scrapers.is_empty()) else {
        return Ok(());
    };
    context.supervise("scraping for the cluster", move |context| {
        let scrapers = scrapers.clone();
        let client = client.clone();
        async move {
            let topics: Vec<_> = scrapers.iter().map(|scraper| &*scraper.topic).collect();
            let roles: Vec<_> = scrapers.iter().flat_map(|one| one.job.roles()).collect();
            let work = || async {
                let watching =
                    cluster_objects::follow(&context, &client, &roles, &scrapers[0].objects);
                join(watching, join_all(scrapers.iter().map(keep_scraping))).await;
            };
            while_leading(&context, &client, LEASE, &topics, work).await;
            Ok(())
        }
    });
    Ok(())
}

/// Runs a job again whenever it fails, so that it stops none of the others that share its task.
async fn keep_scraping(scraper: &Arc<Scraper>) {
    while let Err(error) = scraper.clone().run().await {
        let topic = &scraper.topic;
        let message = format!("scraping for {topic} failed: {error:#}");
        scraper.context.status.report_problem(topic, message);
        tokio::time::sleep(scraper.interval).await;
    }
}
