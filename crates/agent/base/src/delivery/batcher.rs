//! Packs log events into batches that break none of PutLogEvents' rules on size, count, order and
//! age.

use std::ops::Range;
use std::sync::Arc;

use joiner_k8s_client::json::sorted;
use serde_json::Value;

use super::batch::{
    Batch, BatchSet, Destination, EVENT_OVERHEAD, LogEvent, MAX_MESSAGE_BYTES, write_json,
};
use super::buffers::BodyBuffer;
use super::escaped::Escaped;

const MAX_BATCH_BYTES: usize = 1_048_576;
const MAX_BATCH_EVENTS: usize = 10_000;
const HOUR: i64 = 3_600_000;
/// The events of one batch must lie within 24 hours of each other.
const MAX_SPAN: i64 = 24 * HOUR - 1;
/// CloudWatch rejects events that are over 14 days old or 2 hours ahead. The margins cover retries
/// and clock differences.
const OLDEST: i64 = 14 * 24 * HOUR - HOUR;
const NEWEST: i64 = 2 * HOUR - HOUR / 6;

/// Sources stop a little short of the limits, so that their last record seldom needs a call of its
/// own.
const FULL_BYTES: usize = 960 * 1024;
const FULL_EVENTS: usize = 9_900;
/// Each batch takes a call of its own, and a source's checkpoint waits for all of them.
const FULL_BATCHES: usize = 32;

/// Collects the events of one read of a source, in a batch for each destination.
pub struct Batcher {
    now: i64,
    /// The time by AWS's clock, which is what CloudWatch judges an event's age by.
    true_now: i64,
    open: Vec<OpenBatch>,
    done: BatchSet,
    bytes: usize,
    events: usize,
    /// The read ends once it has this many bytes of events.
    limit: usize,
    /// The number of bytes to allocate for the next batch.
    capacity: usize,
    /// The number of events whose time was moved into the range that CloudWatch accepts.
    pub restamped: u64,
    /// The number of records that the source left out because of a filter.
    pub filtered: u64,
}

impl Batcher {
    pub fn new(now_millis: i64) -> Self {
        Self {
            now: now_millis,
            true_now: now_millis,
            open: Vec::new(),
            done: BatchSet::new(),
            bytes: 0,
            events: 0,
            limit: FULL_BYTES,
            capacity: 0,
            restamped: 0,
            filtered: 0,
        }
    }

    /// Takes into account that AWS's clock is this far ahead of the node's.
    pub fn with_clock_skew(mut self, seconds: i64) -> Self {
        self.true_now = self.now + seconds * 1000;
        self
    }

    /// Makes the read end at about this many bytes of events.
    pub fn limited_to(mut self, bytes: usize) -> Self {
        self.limit = self.limit.min(bytes);
        self
    }

    /// Ends the read early, as when it has taken too long.
    pub fn end_turn(&mut self) {
        self.limit = 0;
    }

    /// Returns the size of the events so far, as CloudWatch counts it.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns how many more bytes of events make the read full.
    pub fn free_bytes(&self) -> usize {
        self.limit.saturating_sub(self.bytes)
    }

    #[inline]
    pub fn now(&self) -> i64 {
        self.now
    }

    /// Sizes the next batch for this many bytes of raw log, so that it need not be copied as it
    /// grows.
    pub fn expect_raw_bytes(&mut self, bytes: usize) {
        self.capacity = (bytes * 5).min(self.limit / 3 * 4);
    }

    /// Says whether the source should stop reading for this turn.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.bytes >= self.limit
            || self.events >= FULL_EVENTS
            || self.open.len() + self.done.len() >= FULL_BATCHES
    }

    /// Returns the size of the longest message that fits in an event before `suffix`.
    #[inline]
    pub fn room(suffix: &Escaped) -> usize {
        MAX_MESSAGE_BYTES.saturating_sub(suffix.size())
    }

    /// Adds one event, made of `message` and a `suffix` that many events share, such as a pod's
    /// metadata. The message may have at most `Batcher::room(suffix)` bytes.
    pub fn push(
        &mut self,
        destination: &Arc<Destination>,
        millis: i64,
        message: &Escaped,
        suffix: &Escaped,
    ) {
        let size = message.size() + suffix.size() + EVENT_OVERHEAD;
        if size == EVENT_OVERHEAD {
            return;
        }
        let timestamp = if millis > self.true_now + NEWEST {
            self.true_now
        } else {
            millis.max(self.true_now - OLDEST)
        };
        self.restamped += u64::from(timestamp != millis);
        self.batch_for(destination, timestamp, size)
            .push(timestamp, message, suffix, size);
        self.bytes += size;
        self.events += 1;
    }

    /// Adds `render(text)` as an event. If that is too long, `text` is split and each piece is
    /// rendered as an event of its own.
    pub fn push_split(
        &mut self,
        destination: &Arc<Destination>,
        millis: i64,
        text: &str,
        suffix: &Escaped,
        render: &impl Fn(&str) -> String,
    ) {
        if text.len() <= Self::room(suffix) {
            let message = render(text);
            if message.len() <= Self::room(suffix) {
                return self.push(destination, millis, &Escaped::new(&message), suffix);
            }
        }
        if render("").len() > Self::room(suffix) / 2 {
            // What `render` adds is itself too long, so its whole output is split as plain text.
            return self.push_split(
                destination,
                millis,
                &render(text),
                &Escaped::default(),
                &str::to_owned,
            );
        }
        let (first, second) = halves(text);
        self.push_split(destination, millis, first, suffix, render);
        self.push_split(destination, millis, second, suffix, render);
    }

    /// Adds a JSON object made of `fields`, `text` under its key, and the members in `suffix`. Only
    /// `text` is split if the object is too long.
    pub fn push_object(
        &mut self,
        destination: &Arc<Destination>,
        millis: i64,
        fields: Value,
        (key, text): (&str, &str),
        suffix: &Escaped,
    ) {
        let render = |piece: &str| {
            let mut object = fields.clone();
            object[key] = piece.into();
            let mut unclosed = sorted(object).to_string();
            unclosed.pop();
            unclosed
        };
        self.push_split(destination, millis, text, suffix, &render);
    }

    /// Adds a batch that was packed earlier.
    pub fn push_batch(&mut self, batch: Batch) {
        self.bytes += batch.bytes;
        self.events += batch.events;
        self.done.push_back(batch);
    }

    fn batch_for(
        &mut self,
        destination: &Arc<Destination>,
        timestamp: i64,
        size: usize,
    ) -> &mut OpenBatch {
        let found = self
            .open
            .iter()
            .position(|batch| batch.destination == *destination);
        if let Some(index) = found {
            if self.open[index].takes(timestamp, size) {
                return &mut self.open[index];
            }
            self.done.push_back(self.open.remove(index).close());
        }
        self.open.push_mut(OpenBatch::new(
            destination.clone(),
            timestamp,
            std::mem::take(&mut self.capacity),
        ))
    }

    pub fn finish(mut self) -> BatchSet {
        self.done
            .extend(self.open.into_iter().map(OpenBatch::close));
        self.done
    }
}

/// Packs some of the events of one batch into a batch of their own. There must be at least one.
pub(super) fn repack(destination: &Arc<Destination>, events: &[LogEvent]) -> Batch {
    let mut batch = OpenBatch::new(destination.clone(), events[0].timestamp, 0);
    for event in events {
        let message = Escaped::new(&event.message);
        let size = message.size() + EVENT_OVERHEAD;
        batch.push(event.timestamp, &message, &Escaped::default(), size);
    }
    batch.close()
}

/// Splits text in the middle, between two characters.
pub fn halves(text: &str) -> (&str, &str) {
    text.split_at(text.ceil_char_boundary(text.len() / 2))
}

struct OpenBatch {
    destination: Arc<Destination>,
    body: BodyBuffer,
    /// Each event's time and its range in `body`, including the trailing comma.
    events: Vec<(i64, Range<usize>)>,
    /// Where the last event's text before its message is. Busy logs have many lines in each
    /// millisecond, and copying that text is cheaper than writing the time again.
    last_prefix: Range<usize>,
    bytes: usize,
    earliest: i64,
    latest: i64,
}

impl OpenBatch {
    fn new(destination: Arc<Destination>, timestamp: i64, capacity: usize) -> Self {
        let mut body = BodyBuffer::with_capacity(capacity);
        write_json(
            &mut body,
            &Destination {
                metrics: false,
                ..Destination::clone(&destination)
            },
        );
        body.pop();
        body.extend_from_slice(br#","logEvents":["#);
        Self {
            destination,
            body,
            events: Vec::new(),
            last_prefix: 0..0,
            bytes: 0,
            earliest: timestamp,
            latest: timestamp,
        }
    }

    fn takes(&self, timestamp: i64, size: usize) -> bool {
        self.bytes + size <= MAX_BATCH_BYTES
            && self.events.len() < MAX_BATCH_EVENTS
            && self.latest.max(timestamp) - self.earliest.min(timestamp) <= MAX_SPAN
    }

    fn push(&mut self, timestamp: i64, message: &Escaped, suffix: &Escaped, size: usize) {
        let start = self.body.len();
        if self
            .events
            .last()
            .is_some_and(|(last, _)| *last == timestamp)
        {
            self.body.extend_from_within(self.last_prefix.clone());
        } else {
            self.body.extend_from_slice(br#"{"timestamp":"#);
            write_json(&mut self.body, &timestamp);
            self.body.extend_from_slice(br#","message":""#);
            self.last_prefix = start..self.body.len();
        }
        self.body.extend_from_slice(message.bytes());
        self.body.extend_from_slice(suffix.bytes());
        self.body.extend_from_slice(br#""},"#);
        self.events.push((timestamp, start..self.body.len()));
        self.bytes += size;
        self.earliest = self.earliest.min(timestamp);
        self.latest = self.latest.max(timestamp);
    }

    fn close(mut self) -> Batch {
        if !self.events.is_sorted_by_key(|(timestamp, _)| *timestamp) {
            let mut sorted = BodyBuffer::with_capacity(self.body.len() + 1);
            sorted.extend_from_slice(&self.body[..self.events[0].1.start]);
            self.events.sort_by_key(|(timestamp, _)| *timestamp);
            self.events
                .iter()
                .for_each(|(_, place)| sorted.extend_from_slice(&self.body[place.clone()]));
            self.body = sorted;
        }
        self.body.pop();
        self.body.extend_from_slice(b"]}");
        Batch {
            destination: self.destination,
            body: self.body.finish(),
            events: self.events.len(),
            bytes: self.bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: i64 = 1_800_000_000_000;

    #[test]
    fn random_events_are_all_packed_within_the_rules() {
        for seed in 0..6 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut batcher = Batcher::new(NOW);
            let destination = Destination::new("g", "s");
            let (count, longest, spread) =
                [(12_000, 3, 1), (300, 20_000, HOUR), (300, 9, 480 * HOUR)][seed as usize % 3];
            for _ in 0..count {
                let message = "\"é".repeat(random.usize(1..longest));
                batcher.push(
                    &destination,
                    NOW + random.i64(-spread..spread),
                    &Escaped::new(&message),
                    &Escaped::new("\n"),
                );
            }
            let batches = batcher.finish();
            assert_eq!(
                batches.iter().map(|batch| batch.events).sum::<usize>(),
                count
            );
            for events in batches.iter().map(|batch| batch.decode().unwrap()) {
                let first = events[0].timestamp;
                let last = events[events.len() - 1].timestamp;
                assert!(events.len() <= 10_000 && events.is_sorted_by_key(|event| event.timestamp));
                assert!(
                    events
                        .iter()
                        .map(|event| event.message.len() + 26)
                        .sum::<usize>()
                        <= 1_048_576
                );
                assert!(
                    last - first < 24 * HOUR
                        && first > NOW - 14 * 24 * HOUR
                        && last < NOW + 2 * HOUR
                );
            }
        }
    }
}
