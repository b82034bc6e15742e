//! The reporting loop. Of several cluster agents, the one that holds the Lease
//! reports to CloudWatch.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context as _;
use joiner_agent_base::context::AgentContext;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::leader::while_leading;
use joiner_agent_base::sync::lock;
use joiner_k8s_client::Client;
use tokio::time::{sleep, timeout};

use crate::control_plane::ApiServerScrape;
use crate::index::ClusterIndex;
use crate::insights::ClusterReport;

const LEASE: &str = "joiner-agent-metrics";
const OBJECTS: &str = "the cluster's metrics";
const CONTROL_PLANE: &str = "the control plane's metrics";
const QUEUE_BYTES: usize = 8 << 20;
const POLL: Duration = Duration::from_millis(100);
const SCRAPE_LIMIT: Duration = Duration::from_secs(45);

pub async fn lead(
    context: AgentContext,
    client: Client,
    index: Arc<Mutex<ClusterIndex>>,
) -> anyhow::Result<()> {
    let listed = async {
        while !lock(&index).awaited().is_empty() {
            sleep(POLL).await;
        }
    };
    context.stop.run_until_cancelled(listed).await;
    let report = || keep_reporting(&context, &client, &index);
    while_leading(&context, &client, LEASE, &[OBJECTS, CONTROL_PLANE], report).await;
    Ok(())
}

async fn keep_reporting(context: &AgentContext, client: &Client, index: &Mutex<ClusterIndex>) {
    let AgentContext { host, status, .. } = context;
    let settings = &context.config.insights();
    let interval = context.config.insights_interval();
    let sink = &context.sinks.sink("cluster metrics", QUEUE_BYTES);
    let stream = if host.node.is_empty() {
        "cluster"
    } else {
        &host.node
    };
    let destination = &Destination::for_metrics(&host.group("performance"), stream);
    let lasts = interval * 2 + SCRAPE_LIMIT;
    let mut before = None;
    status.expect_data(OBJECTS, lasts);
    loop {
        let millis = next_period(interval).await;
        let report = ClusterReport {
            host,
            settings,
            sink,
            destination,
            millis,
        };
        report.of_objects(index).await;
        status.mark_fresh(OBJECTS, lasts);
        if !settings.enhanced_container_insights {
            continue;
        }
        status.expect_data(CONTROL_PLANE, lasts);
        match timeout(SCRAPE_LIMIT, ApiServerScrape::fetch(client))
            .await
            .context("no answer in time")
            .flatten()
        {
            Ok(scrape) => {
                report.send(scrape.records(before.as_ref(), &report)).await;
                before = Some(scrape);
                status.mark_fresh(CONTROL_PLANE, lasts);
                status.resolve_problem(CONTROL_PLANE);
            }
            Err(error) => {
                // The next scrape starts afresh, because the growth of two periods would look like
                // a spike.
                before = None;
                status.report_problem(
                    CONTROL_PLANE,
                    format_args!("cannot read the API server's /metrics: {error:#}"),
                );
            }
        }
    }
}

/// Waits for the next multiple of `interval` on the clock, and returns it in milliseconds. Since
/// all agents use the same periods, a new leader does not report one twice.
async fn next_period(interval: Duration) -> i64 {
    let now = || jiff::Timestamp::now().as_millisecond();
    let period = interval.as_millis() as i64;
    let current = now() / period;
    loop {
        let time = now();
        if time / period != current {
            return time - time % period;
        }
        sleep(Duration::from_millis((period - time % period) as u64)).await;
    }
}
