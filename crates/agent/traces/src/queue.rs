//! Segment documents wait here, in finished PutTraceSegments requests. Each listener has a queue of its own, so a flood
//! on one takes no room from the others.

use std::collections::VecDeque;
use std::ops::Range;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use joiner_agent_base::sync::lock;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::xray::XRay;

/// As the X-Ray daemon sends.
const MAX_DOCUMENTS: usize = 50;
const FULL_BYTES: usize = 512 << 10;
/// How long a document waits for company.
const LINGER: Duration = Duration::from_secs(1);
const OPENING: &[u8] = br#"{"TraceSegmentDocuments":["#;

#[derive(Default)]
pub struct Draft {
    body: Vec<u8>,
    documents: Vec<(u64, Range<usize>)>,
}

impl Draft {
    /// `document` is escaped already, as the inside of a JSON string.
    pub fn push(&mut self, id: u64, document: &[u8]) {
        self.body.extend_from_slice(if self.body.is_empty() { OPENING } else { b"," });
        self.body.push(b'"');
        self.documents.push((id, self.body.len()..self.body.len() + document.len()));
        self.body.extend_from_slice(document);
        self.body.push(b'"');
    }

    pub fn finish(mut self) -> Batch {
        self.body.extend_from_slice(b"]}");
        Batch { body: self.body.into_boxed_slice().into(), documents: self.documents }
    }
}

pub struct Batch {
    pub body: Bytes,
    /// Each document's id, and its place in the body.
    documents: Vec<(u64, Range<usize>)>,
}

impl Batch {
    pub fn count(&self) -> usize {
        self.documents.len()
    }

    /// The request for the documents with these ids.
    pub fn only(&self, ids: &[u64]) -> Self {
        let mut draft = Draft::default();
        for (id, place) in self.documents.iter().filter(|(id, _)| ids.contains(id)) {
            draft.push(*id, &self.body[place.clone()]);
        }
        draft.finish()
    }
}

#[derive(Default)]
struct State {
    draft: Draft,
    /// When the draft is sent, full or not.
    due: Option<Instant>,
    ready: VecDeque<Batch>,
    /// Of batches that are ready or on their way.
    bytes: usize,
}

pub struct Queue {
    state: Mutex<State>,
    limit_bytes: usize,
    news: Notify,
    left: Notify,
    xray: Arc<XRay>,
    /// The last flush waits for these.
    pub writers: TaskTracker,
}

impl Queue {
    pub fn new(xray: Arc<XRay>, limit_bytes: usize) -> Arc<Self> {
        let (state, news, left, writers) = Default::default();
        Arc::new(Self { state, limit_bytes, news, left, xray, writers })
    }

    pub fn has_room(&self) -> bool {
        lock(&self.state).bytes < self.limit_bytes
    }

    /// Returns whether there was room in time.
    pub async fn room(&self, patience: Duration) -> bool {
        let waiting = async {
            loop {
                let left = self.left.notified();
                if self.has_room() {
                    return;
                }
                left.await;
            }
        };
        self.has_room() || timeout(patience, waiting).await.is_ok()
    }

    /// The caller has seen that there is room.
    pub fn push(&self, id: u64, document: &[u8]) {
        let mut state = lock(&self.state);
        if state.due.is_none() {
            state.due = Some(Instant::now() + LINGER);
            state.draft.body.reserve(FULL_BYTES.min(document.len() * MAX_DOCUMENTS));
            self.news.notify_one();
        }
        state.draft.push(id, document);
        if state.draft.documents.len() == MAX_DOCUMENTS || state.draft.body.len() >= FULL_BYTES {
            self.seal(&mut state);
        }
    }

    fn seal(&self, state: &mut State) {
        if state.due.take().is_some() {
            let batch = std::mem::take(&mut state.draft).finish();
            state.bytes += batch.body.len();
            self.xray.tally.buffered_bytes.inc_by(batch.body.len() as i64);
            state.ready.push_back(batch);
            self.news.notify_one();
        }
    }

    /// Sends batches until `stop`, and then what is left.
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
                () = self.news.notified() => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
                () = &mut ended, if !closing => closing = true,
            }
        }
    }

    async fn send(&self, batch: Batch) {
        let bytes = batch.body.len();
        self.xray.put(batch).await;
        lock(&self.state).bytes -= bytes;
        self.xray.tally.buffered_bytes.dec_by(bytes as i64);
        self.left.notify_waiters();
    }
}
