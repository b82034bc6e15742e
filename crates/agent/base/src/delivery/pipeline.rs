//! Runs the collector on a thread of its own, and its deliveries on the async runtime.

use std::io::{self, Write};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use joiner_k8s_client::json::sorted;
use serde_json::json;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::batch::Batch;
use super::cloudwatch::CloudWatch;
use super::collector::{Collector, Delivery, Failure};

/// Where batches go: to CloudWatch, or to standard output in a dry run.
pub enum LogSink {
    CloudWatch(Arc<CloudWatch>),
    Stdout,
}

/// The signals that end [`run`].
pub struct Shutdown {
    /// Cancelling this ends the waits for the flush interval, since the process may soon be killed.
    pub hurry: CancellationToken,
    /// Cancelling this starts the last flush.
    pub stop: CancellationToken,
    /// The flush that `stop` starts may take this long. It does not wait for denied streams.
    pub grace: Duration,
    /// Cancelling this starts a last flush that may take as long as it needs.
    pub finish: CancellationToken,
}

/// Blocks until the last flush is over, and returns whether it was complete.
pub fn run(
    mut collector: Collector,
    sink: &LogSink,
    runtime: &Handle,
    shutdown: &Shutdown,
) -> io::Result<bool> {
    let (outcomes, finished) = mpsc::channel();
    let mut hurried = false;
    let mut closed = false;
    let mut stopped_at = None;
    loop {
        let now = Instant::now();
        if !hurried && shutdown.hurry.is_cancelled() {
            hurried = true;
            collector.hurry(now);
        }
        if stopped_at.is_none() && shutdown.stop.is_cancelled() {
            stopped_at = Some(now);
        }
        if !closed && (shutdown.finish.is_cancelled() || stopped_at.is_some()) {
            closed = true;
            collector.close(now);
        }
        let (deliveries, wait) = collector.step(now);
        let is_over = |stopped_at: Instant| {
            now - stopped_at >= shutdown.grace || collector.has_only_denied_left(now)
        };
        if closed && collector.is_drained() || stopped_at.is_some_and(is_over) {
            let complete = collector.is_drained();
            collector.give_up(now);
            collector.sources.checkpoints.rewrite();
            return Ok(complete);
        }
        for mut delivery in deliveries {
            let outcomes = outcomes.clone();
            match sink {
                LogSink::CloudWatch(cloudwatch) => {
                    let cloudwatch = cloudwatch.clone();
                    runtime.spawn(async move {
                        let outcome = deliver(&cloudwatch, &mut delivery).await;
                        let _ = outcomes.send((delivery, outcome));
                    });
                }
                LogSink::Stdout => {
                    delivery
                        .batches
                        .drain(..)
                        .try_for_each(|batch| print(&batch))?;
                    let _ = outcomes.send((delivery, Ok(())));
                }
            }
        }
        for (delivery, outcome) in finished
            .recv_timeout(wait)
            .into_iter()
            .chain(finished.try_iter())
        {
            collector.delivered(delivery, outcome, Instant::now());
        }
    }
}

async fn deliver(cloudwatch: &Arc<CloudWatch>, delivery: &mut Delivery) -> Result<(), Failure> {
    while let Some(batch) = delivery.batches.front() {
        cloudwatch.send(batch).await?;
        delivery.batches.pop_front();
    }
    Ok(())
}

fn print(batch: &Batch) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    for event in batch.decode()? {
        let line = json!({
            "apiVersion": crate::API_VERSION,
            "logGroupName": batch.destination.log_group_name,
            "logStreamName": batch.destination.log_stream_name,
            "timestamp": event.timestamp,
            "message": event.message,
        });
        writeln!(out, "{}", sorted(line))?;
    }
    out.flush()
}
