//! Buffers segment documents as finished PutTraceSegments requests, and delivers them. Each
//! listener has a queue of its own, so a flood on one takes no room from the others.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use joiner_agent_base::sync::lock;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::batch::{BatchBuilder, SegmentBatch};
use crate::xray::XRayExporter;

/// A batch that is not full is sent after this long.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Default)]
struct QueueState {
    open: BatchBuilder,
    /// The open batch is sent at this time, even if it is not full.
    due: Option<Instant>,
    ready: VecDeque<SegmentBatch>,
    /// The size of the batches that are ready or being sent.
    bytes: usize,
}

/// A bounded queue of segment documents between one listener and X-Ray.
pub struct SegmentQueue {
    state: Mutex<QueueState>,
    limit_bytes: usize,
    /// This wakes the delivery task when a batch is started or sealed.
    batch_added: Notify,
    /// This wakes the writers that wait for room when a batch has left the queue.
    room_freed: Notify,
    xray: Arc<XRayExporter>,
    /// The listeners that write to this queue. The last flush waits until they have ended.
    pub writers: TaskTracker,
}

impl SegmentQueue {
    pub fn new(xray: Arc<XRayExporter>, limit_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            limit_bytes,
            batch_added: Notify::new(),
            room_freed: Notify::new(),
            xray,
            writers: TaskTracker::new(),
        })
    }

    pub fn has_room(&self) -> bool {
        lock(&self.state).bytes < self.limit_bytes
    }

    /// Waits until the queue has room, and returns false if that takes longer than `limit`.
    pub async fn room(&self, limit: Duration) -> bool {
        let waiting = async {
            loop {
                let room_freed = self.room_freed.notified();
                if self.has_room() {
                    return;
                }
                room_freed.await;
            }
        };
        self.has_room() || timeout(limit, waiting).await.is_ok()
    }

    /// Adds a document. The caller must have checked that there is room.
    pub fn push(&self, id: u64, document: &[u8]) {
        let mut state = lock(&self.state);
        if state.due.is_none() {
            state.due = Some(Instant::now() + LINGER);
            state.open.reserve_for(document.len());
            self.batch_added.notify_one();
        }
        state.open.push(id, document);
        if state.open.is_full() {
            self.seal(&mut state);
        }
    }

    /// Closes the open batch, if there is one, and makes it ready to send.
    fn seal(&self, state: &mut QueueState) {
        if state.due.take().is_some() {
            let batch = std::mem::take(&mut state.open).finish();
            state.bytes += batch.body.len();
            self.xray
                .metrics
                .buffered_bytes
                .inc_by(batch.body.len() as i64);
            state.ready.push_back(batch);
            self.batch_added.notify_one();
        }
    }

    /// Sends batches, up to `calls` at a time, until `stop` is cancelled. Then it sends what is
    /// left.
    pub async fn deliver(&self, calls: usize, stop: &CancellationToken) {
        let mut ended = pin!(async {
            stop.cancelled().await;
            self.writers.close();
            self.writers.wait().await;
        });
        let mut sending = FuturesUnordered::new();
        let mut closing = false;
        loop {
            let due = {
                let mut state = lock(&self.state);
                if closing || state.due.is_some_and(|due| due <= Instant::now()) {
                    self.seal(&mut state);
                }
                let count = state.ready.len().min(calls - sending.len());
                sending.extend(state.ready.drain(..count).map(|batch| self.send(batch)));
                state.due
            };
            if closing && sending.is_empty() {
                return;
            }
            tokio::select! {
                Some(()) = sending.next() => {}
                () = self.batch_added.notified() => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
                () = &mut ended, if !closing => closing = true,
            }
        }
    }

    async fn send(&self, batch: SegmentBatch) {
        let bytes = batch.body.len();
        self.xray.put(batch).await;
        lock(&self.state).bytes -= bytes;
        self.xray.metrics.buffered_bytes.dec_by(bytes as i64);
        self.room_freed.notify_waiters();
    }
}
