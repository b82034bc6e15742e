//! The container record, with the keys that Fluent Bit gives it under Container Insights.

use std::sync::Arc;

use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::delivery::batcher::{Batcher, halves};
use joiner_agent_base::delivery::escaped::{Escaped, quoted_size};
use serde::de::IgnoredAny;

/// A record's keys and its `time`, `stream` and `_p` take up at most this many bytes.
const FRAME_BYTES: usize = 160;

/// The stream of a container that a line was written to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];

    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }
}

/// One record of a container's log, without its pod's metadata.
#[derive(Clone, Copy)]
pub struct ContainerRecord<'a> {
    pub millis: i64,
    /// The time in RFC 3339, or nothing if the line stated none.
    pub time: &'a str,
    pub stream: Stream,
    /// The line goes on in the next record.
    pub partial: bool,
    pub log: &'a str,
}

/// Renders the records of one container as JSON, each with the same metadata as its suffix.
pub struct RecordWriter {
    destination: Arc<Destination>,
    suffix: Escaped,
    parse_json: bool,
    message: Escaped,
    keys: Keys,
}

/// The fixed text between a record's values, escaped once in advance.
struct Keys {
    time: Escaped,
    by_stream: [Escaped; 2],
    timeless: Escaped,
    by_partial: [Escaped; 2],
    end: Escaped,
    processed: Escaped,
}

impl Keys {
    fn new() -> Self {
        Self {
            time: Escaped::new(r#"{"time":""#),
            by_stream: [r#"","stream":"stdout","#, r#"","stream":"stderr","#].map(Escaped::new),
            timeless: Escaped::new("{"),
            by_partial: [r#""_p":"F","log":""#, r#""_p":"P","log":""#].map(Escaped::new),
            end: Escaped::new("\""),
            processed: Escaped::new(r#","log_processed":"#),
        }
    }
}

impl RecordWriter {
    pub fn new(destination: Arc<Destination>, suffix: Escaped, parse_json: bool) -> Self {
        Self {
            destination,
            suffix,
            parse_json,
            message: Escaped::default(),
            keys: Keys::new(),
        }
    }

    /// Adds a record to the batch. A line too long for one event is split, and all its pieces but
    /// the last are marked partial.
    pub fn write(&mut self, batcher: &mut Batcher, record: ContainerRecord) {
        let room = Batcher::room(&self.suffix).saturating_sub(FRAME_BYTES);
        let log = record.log;
        let size = if log.len() < room / 8 {
            log.len() * 6
        } else {
            quoted_size(log)
        };
        if size > room && log.len() > char::MAX_LEN_UTF8 * 2 {
            let (first, second) = halves(log);
            self.write(
                batcher,
                ContainerRecord {
                    log: first,
                    partial: true,
                    ..record
                },
            );
            return self.write(
                batcher,
                ContainerRecord {
                    log: second,
                    ..record
                },
            );
        }
        let Self { message, keys, .. } = self;
        message.clear();
        if record.time.is_empty() {
            message.append(&keys.timeless);
        } else {
            message.append(&keys.time);
            message.push_quoted(record.time);
            message.append(&keys.by_stream[record.stream as usize]);
        }
        message.append(&keys.by_partial[usize::from(record.partial)]);
        message.push_quoted(log);
        message.append(&keys.end);
        if self.parse_json && size + log.len() <= room && is_json_object(log) {
            message.append(&keys.processed);
            message.push(log);
        }
        batcher.push(&self.destination, record.millis, message, &self.suffix);
    }
}

pub(crate) fn is_json_object(text: &str) -> bool {
    text.trim_ascii_start().starts_with('{') && serde_json::from_str::<IgnoredAny>(text).is_ok()
}
