//! Receives traces and Application Signals from this node's pods, and sends them to X-Ray and
//! CloudWatch.
//!
//! ```text
//! OTLP spans ──> segment ──> queue ──> X-Ray       OTLP metrics ──> signals ──> embedded metrics
//! UDP segments ────────────> queue ──> X-Ray       sampling calls <──────────> X-Ray
//! ```

pub mod attributes;
mod batch;
pub mod daemon;
pub mod listeners;
pub mod metrics;
pub mod otlp;
mod queue;
mod receiver;
mod resource;
mod sampling;
pub mod segment;
pub mod signals;
mod spans;
mod xray;

use std::sync::Arc;

use anyhow::Context as _;
use axum::Router;
use joiner_agent_base::aws;
use joiner_agent_base::config::non_empty;
use joiner_agent_base::context::AgentContext;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::listen::http::{self, BodyReader};
use joiner_agent_base::listen::{ListenAddress, ListenerLimits, RateLimiter};

use self::listeners::ListenerAddresses;
use self::metrics::TraceMetrics;
use self::queue::SegmentQueue;
use self::receiver::OtlpHandler;
use self::signals::ApplicationSignals;
use self::signals::workloads::WorkloadResolver;
use self::spans::SpanExporter;
use self::xray::XRayExporter;

/// These are the CloudWatch agent's defaults for `traces.concurrency` and `traces.buffer_size_mb`.
const DEFAULT_CALLS: u8 = 8;
const DEFAULT_BUFFER_MIB: u8 = 3;
const RECORDS_BYTES: usize = 4 << 20;

/// Starts each listener that the configuration asks for.
pub async fn start(context: &AgentContext) -> anyhow::Result<()> {
    let listeners = ListenerAddresses::new(&context.config);
    let metrics = Arc::new(TraceMetrics::new(&context.status));
    let xray = Arc::new(XRayExporter {
        client: client(context).await?,
        status: context.status.clone(),
        metrics,
    });
    let component = TraceComponent { context, xray };
    if listeners.signal_spans || listeners.signal_metrics {
        let signals = component.signals();
        for (name, address) in ["signals-grpc", "signals-http"]
            .into_iter()
            .zip(listeners.signals)
        {
            let mut queue = None;
            let mut handlers = Vec::new();
            if listeners.signal_spans {
                handlers.push(component.spans(queue.insert(component.queue(name)), Some(&signals)));
            }
            if listeners.signal_metrics {
                handlers.push(OtlpHandler::Metrics(signals.clone()));
            }
            component.serve(name, address, receiver::LIMITS, queue, |body_reader| {
                receiver::routes(body_reader, handlers)
            });
        }
    }
    for (name, address) in ["otlp-grpc", "otlp-http"]
        .into_iter()
        .zip(listeners.otlp.into_iter().flatten())
    {
        let queue = component.queue(name);
        let handlers = vec![component.spans(&queue, None)];
        component.serve(
            name,
            address,
            receiver::LIMITS,
            Some(queue),
            |body_reader| receiver::routes(body_reader, handlers),
        );
    }
    if let Some(address) = listeners.daemon {
        component.daemon(address);
    }
    if let Some(address) = listeners.proxy {
        component.serve("sampling", address, sampling::LIMITS, None, |body_reader| {
            sampling::routes(body_reader, component.xray.clone())
        });
    }
    Ok(())
}

/// Returns the client for X-Ray. A dry run has none.
async fn client(context: &AgentContext) -> anyhow::Result<Option<aws::Client>> {
    if context.options.dry_run {
        return Ok(None);
    }
    let traces = &context.config.traces;
    let agent = &context.config.agent;
    let role_arn =
        non_empty(&traces.credentials.role_arn).or_else(|| non_empty(&agent.credentials.role_arn));
    let access = aws::ClientOptions {
        endpoint: non_empty(&traces.endpoint_override),
        role_arn,
    };
    let region = non_empty(&traces.region_override).unwrap_or_else(|| context.host.region.clone());
    aws::Client::new(xray::SERVICE, &region, &access)
        .await
        .map(Some)
        .context("traces")
}

/// Starts the listeners and their queues, which share one X-Ray exporter.
struct TraceComponent<'a> {
    context: &'a AgentContext,
    xray: Arc<XRayExporter>,
}

impl TraceComponent<'_> {
    fn signals(&self) -> Arc<ApplicationSignals> {
        let AgentContext {
            cluster_agent,
            config,
            host,
            status,
            sinks,
            entities,
            ..
        } = self.context;
        let settings = config
            .logs
            .metrics_collected
            .application_signals
            .clone()
            .unwrap_or_default();
        let workloads = WorkloadResolver::new(cluster_agent.clone(), status.clone());
        let stream = if host.node.is_empty() {
            &host.cluster
        } else {
            &host.node
        };
        let output = (
            sinks.sink("Application Signals", RECORDS_BYTES),
            Destination::for_metrics(signals::LOG_GROUP, stream),
        );
        Arc::new(ApplicationSignals::new(
            settings,
            entities.clone(),
            workloads,
            output,
            self.xray.metrics.clone(),
        ))
    }

    fn spans(
        &self,
        queue: &Arc<SegmentQueue>,
        signals: Option<&Arc<ApplicationSignals>>,
    ) -> OtlpHandler {
        let entities = self.context.entities.clone();
        let metrics = self.xray.metrics.clone();
        OtlpHandler::Spans(Arc::new(SpanExporter {
            queue: queue.clone(),
            entities,
            signals: signals.cloned(),
            metrics,
        }))
    }

    /// Creates a listener's queue, and starts the task that delivers it.
    fn queue(&self, listener: &str) -> Arc<SegmentQueue> {
        let traces = &self.context.config.traces;
        let calls = usize::from(traces.concurrency.map_or(DEFAULT_CALLS, u8::from));
        let queue = SegmentQueue::new(
            self.xray.clone(),
            usize::from(traces.buffer_size_mb.map_or(DEFAULT_BUFFER_MIB, u8::from)) << 20,
        );
        let delivered = queue.clone();
        self.context
            .supervise(&format!("delivery for {listener}"), move |context| {
                let queue = delivered.clone();
                async move {
                    queue.deliver(calls, &context.stop).await;
                    Ok(())
                }
            });
        queue
    }

    fn rate_limiter(&self, name: &'static str, limits: ListenerLimits) -> Arc<RateLimiter> {
        RateLimiter::new(
            name,
            self.context.config.joiner.listeners.apply(limits),
            self.context.status.clone(),
        )
    }

    /// Starts an HTTP or gRPC listener. At shutdown, the last flush of its queue waits until the
    /// listener has ended.
    fn serve(
        &self,
        name: &'static str,
        address: ListenAddress,
        limits: ListenerLimits,
        queue: Option<Arc<SegmentQueue>>,
        routes: impl FnOnce(BodyReader) -> Router,
    ) {
        let rate_limiter = self.rate_limiter(name, limits);
        let routes = routes(BodyReader::new(rate_limiter.clone()));
        self.context
            .supervise(&format!("the {name} listener"), move |context| {
                let rate_limiter = rate_limiter.clone();
                let routes = routes.clone();
                let writing = queue.as_ref().map(|it| it.writers.token());
                async move {
                    let _writing = writing;
                    http::serve(
                        address.on(context.options.bind),
                        rate_limiter,
                        routes,
                        &context.stop,
                    )
                    .await
                }
            });
    }

    fn daemon(&self, address: ListenAddress) {
        let rate_limiter = self.rate_limiter("xray", daemon::LIMITS);
        let queue = self.queue("xray");
        self.context
            .supervise_until_stop("the xray listener", move |context| {
                let rate_limiter = rate_limiter.clone();
                let queue = queue.clone();
                async move {
                    let _writing = queue.writers.token();
                    daemon::serve(address.on(context.options.bind), &rate_limiter, &queue).await
                }
            });
    }
}
