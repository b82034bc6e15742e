//! Reads Windows event logs (`.evtx`), one chunk at a time. A record's id serves as its line
//! number.

use std::io::{self, Read};
use std::sync::Arc;

use evtx::{EvtxChunkData, EvtxRecord, ParserSettings};
use serde::Deserialize;
use serde_json::Value;

use super::text::message;
use crate::evidence::SourceScan;

const HEADER_BYTES: u64 = 4096;
const CHUNK_BYTES: u64 = 65_536;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct EventRecord {
    event: WindowsEvent,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct WindowsEvent {
    system: EventSystem,
    #[serde(default, alias = "UserData")]
    event_data: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct EventSystem {
    #[serde(default)]
    provider: Value,
}

pub fn read(scan: &mut SourceScan, reader: &mut dyn Read) -> io::Result<()> {
    if io::copy(&mut reader.take(HEADER_BYTES), &mut io::sink())? < HEADER_BYTES {
        return Err(io::Error::other("the event log ends within its header"));
    }
    let settings = Arc::new(ParserSettings::new().indent(false));
    let mut good = 0;
    let mut damaged = 0;
    loop {
        let mut bytes = Vec::with_capacity(CHUNK_BYTES as usize);
        if reader.take(CHUNK_BYTES).read_to_end(&mut bytes)? == 0 {
            break;
        }
        // Windows allocates chunks ahead of use.
        if bytes.iter().any(|byte| *byte != 0) {
            match chunk(scan, bytes, &settings) {
                Some(1..) => good += 1,
                Some(0) => {}
                None => damaged += 1,
            }
        }
    }
    // A log that was copied while in use often has a torn chunk, which is no reason to complain.
    if good == 0 && damaged > 0 {
        Err(io::Error::other("the event log is damaged"))
    } else {
        Ok(())
    }
}

/// Scans a chunk, and returns how many records were read. Returns `None` if it has records and none
/// can be read.
fn chunk(scan: &mut SourceScan, bytes: Vec<u8>, settings: &Arc<ParserSettings>) -> Option<usize> {
    let mut data = EvtxChunkData::new(bytes, false).ok()?;
    let mut chunk = data.parse(Arc::clone(settings)).ok()?;
    let results: Vec<_> = chunk
        .iter()
        .map(|found| record(scan, found.ok()?))
        .collect();
    let read = results.iter().flatten().count();
    if read > 0 || results.is_empty() {
        Some(read)
    } else {
        None
    }
}

fn record(scan: &mut SourceScan, record: EvtxRecord) -> Option<()> {
    let record = record.into_json_bytes().ok()?;
    let EventRecord { event } = serde_json::from_slice(&record.data).ok()?;
    let provider = event.system.provider["#attributes"]["Name"]
        .as_str()
        .unwrap_or_default();
    let mut parts = Vec::new();
    texts(&event.event_data, &mut parts);
    let prefix = format!("{:.0} {provider}: ", record.timestamp);
    message(
        scan,
        record.event_record_id,
        &prefix,
        parts.join(" ").as_bytes(),
    );
    Some(())
}

fn texts<'a>(value: &'a Value, found: &mut Vec<&'a str>) {
    match value {
        Value::String(text) => found.push(text),
        Value::Array(items) => items.iter().for_each(|item| texts(item, found)),
        Value::Object(members) => members.values().for_each(|member| texts(member, found)),
        _ => {}
    }
}
