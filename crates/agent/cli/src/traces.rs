//! Traces and Application Signals, from this node's pods to X-Ray and CloudWatch.
//!
//! ```text
//! OTLP spans ──> segment ──> queue ──> X-Ray       OTLP metrics ──> signals ──> embedded metrics
//! UDP segments ────────────> queue ──> X-Ray       sampling calls <──────────> X-Ray
//! ```

pub mod attributes;
pub mod config;
pub mod daemon;
mod endpoint;
pub mod otlp;
mod queue;
mod sampling;
pub mod segment;
pub(crate) mod server;
pub mod signals;
mod spans;
pub mod tally;
mod xray;

use std::sync::Arc;

use anyhow::Context as _;
use axum::Router;

use self::config::Listeners;
use self::endpoint::Handler;
use self::queue::Queue;
use self::server::Door;
use self::signals::Signals;
use self::signals::workloads::Workloads;
use self::spans::Spans;
use self::tally::Tally;
use self::xray::XRay;
use crate::aws;
use crate::config::stated;
use crate::listen::{Address, Gate, Limits};
use crate::logs::parcel::Destination;
use crate::parts::Context;

/// The CloudWatch agent's defaults for `traces.concurrency` and `traces.buffer_size_mb`.
const DEFAULT_CALLS: u8 = 8;
const DEFAULT_BUFFER_MIB: u8 = 3;
const RECORDS_BYTES: usize = 4 << 20;

pub async fn start(context: &Context) -> anyhow::Result<()> {
    let listeners = Listeners::new(&context.file);
    let tally = Arc::new(Tally::new(&context.status));
    let xray = Arc::new(XRay { client: client(context).await?, status: context.status.clone(), tally });
    let part = Part { context, xray };
    if listeners.signal_spans || listeners.signal_metrics {
        let signals = part.signals()?;
        for (name, address) in ["signals-grpc", "signals-http"].into_iter().zip(listeners.signals) {
            let queue = listeners.signal_spans.then(|| part.queue(name));
            let metrics = listeners.signal_metrics.then(|| Handler::Metrics(signals.clone()));
            let handlers = queue.iter().map(|queue| part.spans(queue, Some(&signals))).chain(metrics).collect();
            part.serve(name, address, endpoint::LIMITS, queue, |door| endpoint::routes(door, handlers));
        }
    }
    for (name, address) in ["otlp-grpc", "otlp-http"].into_iter().zip(listeners.otlp.into_iter().flatten()) {
        let queue = part.queue(name);
        let handlers = vec![part.spans(&queue, None)];
        part.serve(name, address, endpoint::LIMITS, Some(queue), |door| endpoint::routes(door, handlers));
    }
    if let Some(address) = listeners.daemon {
        part.daemon(address);
    }
    if let Some(address) = listeners.proxy {
        part.serve("sampling", address, sampling::LIMITS, None, |door| sampling::routes(door, part.xray.clone()));
    }
    Ok(())
}

async fn client(context: &Context) -> anyhow::Result<Option<aws::Client>> {
    if context.args.dry_run {
        return Ok(None);
    }
    let traces = &context.file.traces;
    let agent = &context.file.agent;
    let role_arn = stated(&traces.credentials.role_arn).or_else(|| stated(&agent.credentials.role_arn));
    let access = aws::Access { endpoint: stated(&traces.endpoint_override), role_arn };
    let region = stated(&traces.region_override).unwrap_or_else(|| context.host.region.clone());
    aws::Client::new(xray::SERVICE, &region, &access).await.map(Some).context("traces")
}

struct Part<'a> {
    context: &'a Context,
    xray: Arc<XRay>,
}

impl Part<'_> {
    fn signals(&self) -> anyhow::Result<Arc<Signals>> {
        let Context { args, file, host, status, outbox, hosting, .. } = self.context;
        let settings = file.logs.metrics_collected.application_signals.clone().unwrap_or_default();
        let workloads =
            Workloads::new(args.cluster_agent_url.as_ref(), status.clone()).context("--cluster-agent-url")?;
        let stream = if host.node.is_empty() { &host.cluster } else { &host.node };
        let output =
            (outbox.sink("Application Signals", RECORDS_BYTES), Destination::for_metrics(signals::LOG_GROUP, stream));
        Ok(Arc::new(Signals::new(settings, hosting.clone(), workloads, output, self.xray.tally.clone())))
    }

    fn spans(&self, queue: &Arc<Queue>, signals: Option<&Arc<Signals>>) -> Handler {
        let hosting = self.context.hosting.clone();
        let tally = self.xray.tally.clone();
        Handler::Spans(Arc::new(Spans { queue: queue.clone(), hosting, signals: signals.cloned(), tally }))
    }

    /// A queue that is being delivered.
    fn queue(&self, listener: &str) -> Arc<Queue> {
        let traces = &self.context.file.traces;
        let calls = usize::from(traces.concurrency.map_or(DEFAULT_CALLS, u8::from));
        let queue = Queue::new(
            self.xray.clone(),
            usize::from(traces.buffer_size_mb.map_or(DEFAULT_BUFFER_MIB, u8::from)) << 20,
        );
        let delivered = queue.clone();
        self.context.supervise(&format!("delivery for {listener}"), move |context| {
            let queue = delivered.clone();
            async move {
                queue.deliver(calls, &context.stop).await;
                Ok(())
            }
        });
        queue
    }

    fn gate(&self, name: &'static str, limits: Limits) -> Arc<Gate> {
        Gate::new(name, self.context.file.joiner.listeners.apply(limits), self.context.status.clone())
    }

    fn serve(
        &self,
        name: &'static str,
        address: Address,
        limits: Limits,
        queue: Option<Arc<Queue>>,
        routes: impl FnOnce(Door) -> Router,
    ) {
        let gate = self.gate(name, limits);
        let routes = routes(Door::new(gate.clone()));
        self.context.supervise(&format!("the {name} listener"), move |context| {
            let gate = gate.clone();
            let routes = routes.clone();
            let writing = queue.as_ref().map(|it| it.writers.token());
            async move {
                let _writing = writing;
                server::serve(address.on(context.args.bind), gate, routes, &context.stop).await
            }
        });
    }

    fn daemon(&self, address: Address) {
        let gate = self.gate("xray", daemon::LIMITS);
        let queue = self.queue("xray");
        self.context.supervise_until_stop("the xray listener", move |context| {
            let gate = gate.clone();
            let queue = queue.clone();
            async move {
                let _writing = queue.writers.token();
                daemon::serve(address.on(context.args.bind), &gate, &queue).await
            }
        });
    }
}
