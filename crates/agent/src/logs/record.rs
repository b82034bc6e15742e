//! The container record, with the keys that Fluent Bit gives it under Container Insights.

use std::sync::Arc;

use serde::de::IgnoredAny;

use super::parcel::{Destination, Ending, Packer, escaped_len, halves, write_json};

/// Room for the keys, `time`, `stream` and `_p`.
const FRAME_BYTES: usize = 160;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub millis: i64,
    /// A valid RFC 3339 time, so it needs no escaping; or empty.
    pub time: &'a str,
    pub stream: Stream,
    /// The line goes on in the next record.
    pub partial: bool,
    pub log: &'a str,
}

pub struct RecordWriter {
    destination: Arc<Destination>,
    ending: Ending,
    parse_json: bool,
    message: Vec<u8>,
}

impl RecordWriter {
    pub fn new(destination: Arc<Destination>, ending: Ending, parse_json: bool) -> Self {
        Self { destination, ending, parse_json, message: Vec::new() }
    }

    /// A line too long for one event is split, and all its pieces but the last are marked partial.
    pub fn write(&mut self, packer: &mut Packer, record: Record) {
        let room = Packer::room(&self.ending).saturating_sub(FRAME_BYTES);
        let log = record.log;
        let size = if log.len() < room / 8 { log.len() * 6 } else { escaped_len(log) };
        if size > room && log.len() > char::MAX_LEN_UTF8 * 2 {
            let (first, second) = halves(log);
            self.write(packer, Record { log: first, partial: true, ..record });
            return self.write(packer, Record { log: second, ..record });
        }
        let message = &mut self.message;
        message.clear();
        message.push(b'{');
        if !record.time.is_empty() {
            let stream = if record.stream == Stream::Stdout { "stdout" } else { "stderr" };
            for part in [r#""time":""#, record.time, r#"","stream":""#, stream, r#"","#] {
                message.extend_from_slice(part.as_bytes());
            }
        }
        message.extend_from_slice(if record.partial { br#""_p":"P","log":"# } else { br#""_p":"F","log":"# });
        write_json(message, log);
        if self.parse_json && size + log.len() <= room && is_json_object(log) {
            message.extend_from_slice(br#","log_processed":"#);
            message.extend_from_slice(log.as_bytes());
        }
        let message = str::from_utf8(message).expect("it was put together from strings");
        packer.push(&self.destination, record.millis, message, &self.ending);
    }
}

fn is_json_object(text: &str) -> bool {
    text.trim_ascii_start().starts_with('{') && serde_json::from_str::<IgnoredAny>(text).is_ok()
}
