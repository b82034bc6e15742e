//! Listens for StatsD, with the tags of DogStatsD and Telegraf. Its metrics get the names and
//! dimensions that the CloudWatch agent gives them.

mod aggregator;
mod line;

use std::sync::Mutex;
use std::time::Duration;

use joiner_agent_base::config::metrics::Statsd;
use joiner_agent_base::context::AgentContext;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::emf::MetricSink;
use joiner_agent_base::emf::custom::with_values;
pub use joiner_agent_base::emf::custom::{common_keys, namespace};
use joiner_agent_base::listen::{self, ListenAddress, ListenerLimits, RateLimiter, Refusal};
use joiner_agent_base::sync::lock;

pub use self::aggregator::{RecordOptions, StatsdAggregator};
use crate::clock::now_millis;

const NAME: &str = "statsd";
pub const PORT: u16 = 8125;
const LIMITS: ListenerLimits = ListenerLimits {
    max_bytes: 32 << 10,
    messages_per_second: 50_000,
    bytes_per_second: 8 << 20,
    connections: 0,
};
const QUEUE_BYTES: usize = 1 << 20;

pub(super) fn start(context: &AgentContext) {
    let Some(settings) = context.config.metrics.metrics_collected.statsd.clone() else {
        return;
    };
    let rate_limiter = RateLimiter::new(
        NAME,
        context.config.joiner.listeners.apply(LIMITS),
        context.status.clone(),
    );
    context.supervise("the StatsD listener", move |context| {
        let settings = settings.clone();
        let rate_limiter = rate_limiter.clone();
        async move { serve(&context, &settings, &rate_limiter).await }
    });
}

async fn serve(
    context: &AgentContext,
    settings: &Statsd,
    rate_limiter: &RateLimiter,
) -> anyhow::Result<()> {
    let socket = listen::udp(
        settings
            .service_address
            .unwrap_or(ListenAddress::port(PORT))
            .on(context.options.bind),
    )
    .await?;
    let seconds = match settings.metrics_aggregation_interval {
        Some(0) => settings.metrics_collection_interval.map_or(10, Into::into),
        stated => stated.unwrap_or(60),
    };
    let aggregator = Mutex::<StatsdAggregator>::default();
    let sink = context.sinks.sink("StatsD", QUEUE_BYTES);
    let receiving = rate_limiter.receive(&socket, |datagram, _| {
        lock(&aggregator).add_datagram(datagram, |refusal| {
            let malformed = refusal == Refusal::Malformed;
            rate_limiter.refuse(
                refusal,
                if malformed {
                    "a line is not StatsD"
                } else {
                    "the series take up over 4 MiB"
                },
            );
        });
        Ok::<_, &str>(())
    });
    let flushing = async {
        let mut ticks = tokio::time::interval(Duration::from_secs(seconds.into()));
        loop {
            let stopping = context
                .stop
                .run_until_cancelled(ticks.tick())
                .await
                .is_none();
            let finished = std::mem::take(&mut *lock(&aggregator));
            // The options are made anew, because the instance's details may become known late.
            let record_options = record_options(context, settings, seconds);
            flush(context, &sink, finished, &record_options).await;
            if stopping {
                return Ok(());
            }
        }
    };
    tokio::select! {
        outcome = receiving => Ok(outcome?),
        outcome = flushing => outcome,
    }
}

async fn flush(
    context: &AgentContext,
    sink: &MetricSink,
    aggregator: StatsdAggregator,
    record_options: &RecordOptions,
) {
    let destination = Destination::for_metrics(&context.host.group(NAME), &context.host.node);
    for record in aggregator.into_records(record_options, now_millis()) {
        sink.room().await;
        sink.send(&destination, record);
    }
}

fn record_options(context: &AgentContext, settings: &Statsd, seconds: u32) -> RecordOptions {
    let keys = common_keys(&context.config, context.options.in_container);
    let metrics = &context.config.metrics;
    RecordOptions {
        namespace: namespace(&context.config).to_owned(),
        separator: settings.metric_separator.clone().unwrap_or("_".to_owned()),
        common: with_values(&keys, &context.host),
        rollups: metrics.aggregation_dimensions.clone(),
        high_resolution: seconds < 60,
    }
}
