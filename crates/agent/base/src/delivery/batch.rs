//! PutLogEvents requests, built so that they break none of its rules.

use std::collections::VecDeque;
use std::fmt;
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::escaped::Escaped;

const MAX_BATCH_BYTES: usize = 1_048_576;
const MAX_BATCH_EVENTS: usize = 10_000;
const EVENT_OVERHEAD: usize = 26;
/// AWS says "1 MB"; this is within either reading of it.
pub const MAX_MESSAGE_BYTES: usize = 1_000_000 - EVENT_OVERHEAD;
const MAX_NAME_CHARS: usize = 512;

const HOUR: i64 = 3_600_000;
const MAX_SPAN: i64 = 24 * HOUR - 1;
/// CloudWatch's limits are 14 days and 2 hours. The margins cover retries and clock differences.
const OLDEST: i64 = 14 * 24 * HOUR - HOUR;
const NEWEST: i64 = 2 * HOUR - HOUR / 6;

/// Sources stop a little short of the limits, so that their last record seldom needs a call of its own.
const FULL_BYTES: usize = 960 * 1024;
const FULL_EVENTS: usize = 9_900;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Destination {
    pub log_group_name: String,
    pub log_stream_name: String,
    /// The service or resource that the events belong to, as PutLogEvents takes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entity: Option<Value>,
    /// Its events are in the embedded metric format.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub metrics: bool,
}

impl Destination {
    pub fn new(group: &str, stream: &str) -> Arc<Self> {
        let mut name = stream.replace([':', '*'], "_");
        if name.chars().count() > MAX_NAME_CHARS {
            let hash = format!("-{:016x}", xxhash_rust::xxh3::xxh3_64(stream.as_bytes()));
            name = name.chars().take(MAX_NAME_CHARS - hash.len()).chain(hash.chars()).collect();
        }
        Arc::new(Self { log_group_name: group.to_owned(), log_stream_name: name, ..Self::default() })
    }

    pub fn for_metrics(group: &str, stream: &str) -> Arc<Self> {
        Arc::new(Self { metrics: true, ..Arc::unwrap_or_clone(Self::new(group, stream)) })
    }

    pub fn with_entity(&self, entity: Value) -> Arc<Self> {
        Arc::new(Self { entity: Some(entity), ..self.clone() })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}:{}", self.log_group_name, self.log_stream_name)
    }
}

/// One request, ready to be signed.
#[derive(Debug)]
pub struct Batch {
    pub destination: Arc<Destination>,
    pub body: Bytes,
    pub events: usize,
    /// As CloudWatch counts them.
    pub bytes: usize,
}

/// What one turn of a source yields. Its checkpoint moves when all of it has been acknowledged.
pub type BatchSet = VecDeque<Batch>;

pub fn write_json(out: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) {
    serde_json::to_writer(out, value).expect("strings, numbers and string-keyed maps always serialise");
}

/// Packs events into the batches of a parcel.
pub struct Batcher {
    now: i64,
    open: Vec<OpenBatch>,
    done: BatchSet,
    bytes: usize,
    events: usize,
    /// For the next batch.
    capacity: usize,
    pub restamped: u64,
    pub filtered: u64,
}

impl Batcher {
    pub fn new(now_millis: i64) -> Self {
        Self {
            now: now_millis,
            open: Vec::new(),
            done: BatchSet::new(),
            bytes: 0,
            events: 0,
            capacity: 0,
            restamped: 0,
            filtered: 0,
        }
    }

    #[inline]
    pub fn now(&self) -> i64 {
        self.now
    }

    /// Spares a large batch the copying that its growth would take.
    pub fn expect_raw_bytes(&mut self, bytes: usize) {
        self.capacity = (bytes * 5).min(MAX_BATCH_BYTES / 4 * 5);
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.bytes >= FULL_BYTES || self.events >= FULL_EVENTS || !self.done.is_empty()
    }

    /// The longest message that may go before `ending`.
    #[inline]
    pub fn room(ending: &Escaped) -> usize {
        MAX_MESSAGE_BYTES.saturating_sub(ending.size())
    }

    /// Adds one event, of at most `Batcher::room(ending)` bytes before the `ending` that many share.
    pub fn push(&mut self, destination: &Arc<Destination>, millis: i64, message: &Escaped, ending: &Escaped) {
        let size = message.size() + ending.size() + EVENT_OVERHEAD;
        if size == EVENT_OVERHEAD {
            return;
        }
        let stamp = if millis > self.now + NEWEST { self.now } else { millis.max(self.now - OLDEST) };
        self.restamped += u64::from(stamp != millis);
        self.batch_for(destination, stamp, size).push(stamp, message, ending, size);
        self.bytes += size;
        self.events += 1;
    }

    /// Adds `text` as `render` wraps it, in as many events as it needs.
    pub fn push_split(
        &mut self,
        destination: &Arc<Destination>,
        millis: i64,
        text: &str,
        ending: &Escaped,
        render: &impl Fn(&str) -> String,
    ) {
        let message = (text.len() <= Self::room(ending)).then(|| render(text));
        if let Some(message) = message.filter(|message| message.len() <= Self::room(ending)) {
            return self.push(destination, millis, &Escaped::new(&message), ending);
        }
        if render("").len() > Self::room(ending) / 2 {
            // The wrapping is what is too long, so it is cut as text.
            return self.push_split(destination, millis, &render(text), &Escaped::default(), &str::to_owned);
        }
        let (first, second) = halves(text);
        self.push_split(destination, millis, first, ending, render);
        self.push_split(destination, millis, second, ending, render);
    }

    /// Adds the JSON object of `fields`, `text` under its key, and the members in `ending`. Only `text` is split.
    pub fn push_object(
        &mut self,
        destination: &Arc<Destination>,
        millis: i64,
        fields: Value,
        (key, text): (&str, &str),
        ending: &Escaped,
    ) {
        let render = |piece: &str| {
            let mut object = fields.clone();
            object[key] = piece.into();
            let mut unclosed = object.to_string();
            unclosed.pop();
            unclosed
        };
        self.push_split(destination, millis, text, ending, &render);
    }

    pub fn push_batch(&mut self, batch: Batch) {
        self.done.push_back(batch);
    }

    fn batch_for(&mut self, destination: &Arc<Destination>, stamp: i64, size: usize) -> &mut OpenBatch {
        let found = self.open.iter().position(|batch| batch.destination == *destination);
        if let Some(index) = found {
            if self.open[index].takes(stamp, size) {
                return &mut self.open[index];
            }
            self.done.push_back(self.open.remove(index).close());
        }
        self.open.push_mut(OpenBatch::new(destination.clone(), stamp, std::mem::take(&mut self.capacity)))
    }

    pub fn finish(mut self) -> BatchSet {
        self.done.extend(self.open.into_iter().map(OpenBatch::close));
        self.done
    }
}

pub fn halves(text: &str) -> (&str, &str) {
    text.split_at(text.ceil_char_boundary(text.len() / 2))
}

struct OpenBatch {
    destination: Arc<Destination>,
    body: Vec<u8>,
    /// Each event's time and its place in `body`, trailing comma included.
    events: Vec<(i64, Range<usize>)>,
    bytes: usize,
    earliest: i64,
    latest: i64,
}

impl OpenBatch {
    fn new(destination: Arc<Destination>, stamp: i64, capacity: usize) -> Self {
        let mut body = Vec::with_capacity(capacity);
        write_json(&mut body, &Destination { metrics: false, ..Destination::clone(&destination) });
        body.pop();
        body.extend_from_slice(br#","logEvents":["#);
        Self { destination, body, events: Vec::new(), bytes: 0, earliest: stamp, latest: stamp }
    }

    fn takes(&self, stamp: i64, size: usize) -> bool {
        self.bytes + size <= MAX_BATCH_BYTES
            && self.events.len() < MAX_BATCH_EVENTS
            && self.latest.max(stamp) - self.earliest.min(stamp) <= MAX_SPAN
    }

    fn push(&mut self, stamp: i64, message: &Escaped, ending: &Escaped, size: usize) {
        let start = self.body.len();
        write!(self.body, r#"{{"timestamp":{stamp},"message":""#).expect("a vector takes every write");
        self.body.extend_from_slice(message.bytes());
        self.body.extend_from_slice(ending.bytes());
        self.body.extend_from_slice(br#""},"#);
        self.events.push((stamp, start..self.body.len()));
        self.bytes += size;
        self.earliest = self.earliest.min(stamp);
        self.latest = self.latest.max(stamp);
    }

    fn close(mut self) -> Batch {
        if !self.events.is_sorted_by_key(|(stamp, _)| *stamp) {
            let mut sorted = Vec::with_capacity(self.body.len() + 1);
            sorted.extend_from_slice(&self.body[..self.events[0].1.start]);
            self.events.sort_by_key(|(stamp, _)| *stamp);
            self.events.iter().for_each(|(_, place)| sorted.extend_from_slice(&self.body[place.clone()]));
            self.body = sorted;
        }
        self.body.pop();
        self.body.extend_from_slice(b"]}");
        Batch { destination: self.destination, body: self.body.into(), events: self.events.len(), bytes: self.bytes }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Event {
    pub timestamp: i64,
    pub message: String,
}

impl Batch {
    pub fn decode(&self) -> serde_json::Result<Vec<Event>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Body {
            log_events: Vec<Event>,
        }
        serde_json::from_slice::<Body>(&self.body).map(|body| body.log_events)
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
            assert_eq!(batches.iter().map(|batch| batch.events).sum::<usize>(), count);
            for events in batches.iter().map(|batch| batch.decode().unwrap()) {
                let first = events[0].timestamp;
                let last = events[events.len() - 1].timestamp;
                assert!(events.len() <= 10_000 && events.is_sorted_by_key(|event| event.timestamp));
                assert!(events.iter().map(|event| event.message.len() + 26).sum::<usize>() <= 1_048_576);
                assert!(last - first < 24 * HOUR && first > NOW - 14 * 24 * HOUR && last < NOW + 2 * HOUR);
            }
        }
    }

    #[test]
    fn long_stream_names_stay_distinct() {
        let name = |end| Destination::new("g", &format!("a:*{}{end}", "é".repeat(600))).log_stream_name.clone();
        assert!(name(1).starts_with("a__é") && name(1).chars().count() == 512);
        assert_ne!(name(1), name(2));
    }
}
