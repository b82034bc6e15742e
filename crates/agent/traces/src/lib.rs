//! Receives traces and Application Signals from this node's pods, and sends them to X-Ray and
//! CloudWatch. Custom metrics that come over OTLP share these listeners.
//!
//! ```text
//! OTLP spans ──> segment ──> queue ──> X-Ray       OTLP metrics ──> signals ──> embedded metrics
//! UDP segments ────────────> queue ──> X-Ray       sampling calls <──────────> X-Ray
//! ```

pub mod attributes;
mod batch;
mod cumulative;
mod custom_metrics;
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
mod transit;
mod xray;

use std::sync::Arc;

use anyhow::Context as _;
use axum::Router;
use joiner_agent_base::aws;
use joiner_agent_base::config::traces::Tls;
use joiner_agent_base::config::{ConfigFile, non_empty};
use joiner_agent_base::context::AgentContext;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::listen::http::{self, BodyReader};
use joiner_agent_base::listen::{ListenAddress, ListenerLimits, RateLimiter};

use self::custom_metrics::CustomMetrics;
use self::listeners::{ListenerAddresses, OTLP};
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

/// Says which of the listeners' signals an agent runs. Spans and custom metrics may share a port, so
/// both are served from here.
#[derive(Clone, Copy)]
pub struct Signals {
    pub traces: bool,
    pub custom_metrics: bool,
}

/// One plain OTLP port, with what it takes.
struct OtlpPort<'a> {
    name: &'static str,
    address: ListenAddress,
    tls: Option<&'a Tls>,
    takes_spans: bool,
    custom_metrics: Vec<Arc<CustomMetrics>>,
}

/// Starts each listener that the configuration asks for.
pub async fn start(context: &AgentContext, signals: Signals) -> anyhow::Result<()> {
    let config = &*context.config;
    let nothing = ConfigFile::default();
    let listeners = ListenerAddresses::new(if signals.traces { config } else { &nothing });
    let collected = &config.traces.traces_collected;
    let metrics = Arc::new(TraceMetrics::new(&context.status));
    let xray = Arc::new(XRayExporter {
        client: client(context).await?,
        status: context.status.clone(),
        metrics,
    });
    let component = TraceComponent { context, xray };
    let mut ports = Vec::new();
    for ((name, _), address) in OTLP.into_iter().zip(listeners.otlp.into_iter().flatten()) {
        ports.push(OtlpPort {
            name,
            address,
            tls: collected.otlp.as_ref().and_then(|otlp| otlp.tls.as_ref()),
            takes_spans: true,
            custom_metrics: Vec::new(),
        });
    }
    if signals.custom_metrics {
        component.add_custom_metrics(&mut ports);
    }
    ports.into_iter().for_each(|port| component.otlp(port));
    if listeners.signal_spans || listeners.signal_metrics {
        let for_metrics = config.logs.metrics_collected.application_signals.as_ref();
        let tls = (for_metrics.and_then(|section| section.tls.as_ref()))
            .or_else(|| collected.application_signals.as_ref()?.tls.as_ref());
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
            component.serve(
                name,
                (address, tls),
                receiver::LIMITS,
                queue,
                |body_reader| receiver::routes(body_reader, handlers),
            );
        }
    }
    if let Some(address) = listeners.daemon {
        component.daemon(address);
    }
    if let Some(address) = listeners.proxy {
        component.serve(
            "sampling",
            (address, None),
            sampling::LIMITS,
            None,
            |body_reader| sampling::routes(body_reader, component.xray.clone()),
        );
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

    /// Adds the ports of custom metrics. One that spans have too is shared, and speaks TLS if any of
    /// its sections asks for that.
    fn add_custom_metrics<'a>(&'a self, ports: &mut Vec<OtlpPort<'a>>) {
        let bind = self.context.options.bind;
        let all = listeners::for_custom_metrics(&self.context.config);
        for section in all.chunk_by(|one, other| one.section == other.section) {
            let metrics = self.xray.metrics.clone();
            let handler = Arc::new(CustomMetrics::new(
                self.context,
                section[0].section,
                metrics,
            ));
            for listener in section {
                let is_same = |port: &OtlpPort| port.address.on(bind) == listener.address.on(bind);
                let index = ports.iter().position(is_same).unwrap_or_else(|| {
                    ports.push(OtlpPort {
                        name: listener.name,
                        address: listener.address,
                        tls: None,
                        takes_spans: false,
                        custom_metrics: Vec::new(),
                    });
                    ports.len() - 1
                });
                let port = &mut ports[index];
                port.tls = port.tls.or(listener.tls);
                // A section may state one address for both protocols.
                if !port
                    .custom_metrics
                    .iter()
                    .any(|it| Arc::ptr_eq(it, &handler))
                {
                    port.custom_metrics.push(handler.clone());
                }
            }
        }
    }

    fn otlp(&self, port: OtlpPort) {
        let queue = port.takes_spans.then(|| self.queue(port.name));
        let mut handlers = Vec::from_iter(queue.as_ref().map(|queue| self.spans(queue, None)));
        if !port.custom_metrics.is_empty() {
            handlers.push(OtlpHandler::CustomMetrics(port.custom_metrics));
        }
        let socket = (port.address, port.tls);
        self.serve(port.name, socket, receiver::LIMITS, queue, |body_reader| {
            receiver::routes(body_reader, handlers)
        });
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
            in_otlp_format: self.context.config.traces.transit_spans_in_otlp_format,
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
        (address, tls): (ListenAddress, Option<&Tls>),
        limits: ListenerLimits,
        queue: Option<Arc<SegmentQueue>>,
        routes: impl FnOnce(BodyReader) -> Router,
    ) {
        let rate_limiter = self.rate_limiter(name, limits);
        let tls = tls.cloned();
        let routes = routes(BodyReader::new(rate_limiter.clone()));
        self.context
            .supervise(&format!("the {name} listener"), move |context| {
                let rate_limiter = rate_limiter.clone();
                let routes = routes.clone();
                let tls = tls.clone();
                let writing = queue.as_ref().map(|it| it.writers.token());
                async move {
                    let _writing = writing;
                    http::serve_with(
                        address.on(context.options.bind),
                        rate_limiter,
                        routes,
                        tls.as_ref(),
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
