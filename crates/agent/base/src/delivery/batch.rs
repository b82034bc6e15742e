//! A batch is the body of one PutLogEvents request, along with its destination.

use std::collections::VecDeque;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// CloudWatch counts this many bytes for each event, besides its message.
pub(super) const EVENT_OVERHEAD: usize = 26;
/// AWS gives the limit of an event as "1 MB". This is within it whether that means 10^6 or 2^20
/// bytes.
pub const MAX_MESSAGE_BYTES: usize = 1_000_000 - EVENT_OVERHEAD;
const MAX_NAME_CHARS: usize = 512;

/// The log group and log stream that events go to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Destination {
    pub log_group_name: String,
    pub log_stream_name: String,
    /// The service or resource that the events belong to, as PutLogEvents takes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entity: Option<Value>,
    /// The events are in the embedded metric format.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub metrics: bool,
}

impl Destination {
    /// Replaces the characters that a stream's name may not have. A name that is too long is cut,
    /// and ends in a hash that keeps it distinct.
    pub fn new(group: &str, stream: &str) -> Arc<Self> {
        let mut name = stream.replace([':', '*'], "_");
        if name.chars().count() > MAX_NAME_CHARS {
            let hash = format!("-{:016x}", xxhash_rust::xxh3::xxh3_64(stream.as_bytes()));
            name = name
                .chars()
                .take(MAX_NAME_CHARS - hash.len())
                .chain(hash.chars())
                .collect();
        }
        Arc::new(Self {
            log_group_name: group.to_owned(),
            log_stream_name: name,
            ..Self::default()
        })
    }

    pub fn for_metrics(group: &str, stream: &str) -> Arc<Self> {
        Arc::new(Self {
            metrics: true,
            ..Arc::unwrap_or_clone(Self::new(group, stream))
        })
    }

    pub fn with_entity(&self, entity: Value) -> Arc<Self> {
        Arc::new(Self {
            entity: Some(entity),
            ..self.clone()
        })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "{}:{}",
            self.log_group_name, self.log_stream_name
        )
    }
}

/// A log stream, known by its name and its group's whatever entity its events have.
#[derive(Clone)]
pub(super) struct Stream(Arc<Destination>);

impl Stream {
    pub fn of(destination: &Arc<Destination>) -> Self {
        Self(destination.clone())
    }

    pub fn group(&self) -> &str {
        &self.0.log_group_name
    }

    fn names(&self) -> (&str, &str) {
        (&self.0.log_stream_name, self.group())
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.names() == other.names()
    }
}

impl Eq for Stream {}

impl Hash for Stream {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.names().hash(hasher);
    }
}

impl fmt::Display for Stream {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// One PutLogEvents request, ready to be signed. Clones share the body.
#[derive(Clone, Debug)]
pub struct Batch {
    pub destination: Arc<Destination>,
    pub body: Bytes,
    pub events: usize,
    /// The size of the events as CloudWatch counts it.
    pub bytes: usize,
}

/// The batches that one read of a source yields. The source's checkpoint moves when all of them
/// have been acknowledged.
pub type BatchSet = VecDeque<Batch>;

pub(super) fn write_json(out: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) {
    serde_json::to_writer(out, value)
        .expect("strings, numbers and string-keyed maps always serialise");
}

/// One event of a batch, decoded again so that it can be printed or packed anew.
#[derive(Debug, Serialize, Deserialize)]
pub struct LogEvent {
    pub timestamp: i64,
    pub message: String,
}

impl Batch {
    pub fn decode(&self) -> serde_json::Result<Vec<LogEvent>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Body {
            log_events: Vec<LogEvent>,
        }
        serde_json::from_slice::<Body>(&self.body).map(|body| body.log_events)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_stream_names_stay_distinct() {
        let name = |end| {
            Destination::new("g", &format!("a:*{}{end}", "é".repeat(600)))
                .log_stream_name
                .clone()
        };
        assert!(name(1).starts_with("a__é") && name(1).chars().count() == 512);
        assert_ne!(name(1), name(2));
    }
}
