//! Reads lines of JSON: the journal's export, and the output of the AWS CLI, kubectl and
//! PowerShell.

use std::borrow::Cow;
use std::fmt::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::Timestamp;
use memchr::memmem;
use serde::Deserialize;
use serde_json::Value;

use super::text::message;
use crate::evidence::SourceScan;

/// A line up to this length is one record. A longer one may be a whole document.
const LONGEST_RECORD: usize = 4096;
/// Text that is shorter than this and valid base64 is an id or a word, so it is not decoded.
const SHORTEST_ENCODED: usize = 200;

#[derive(Deserialize)]
struct JournalEntry<'a> {
    /// The journal writes this as a list of bytes if it has control characters.
    #[serde(rename = "MESSAGE")]
    message: Value,
    #[serde(rename = "__REALTIME_TIMESTAMP", borrow, default)]
    microseconds: Cow<'a, str>,
    #[serde(rename = "SYSLOG_IDENTIFIER", borrow, default)]
    program: Cow<'a, str>,
    #[serde(rename = "_SYSTEMD_UNIT", borrow, default)]
    unit: Cow<'a, str>,
}

/// Scans the text inside a line of JSON. Returns false if the caller should scan the line as it is.
pub fn read(scan: &mut SourceScan, number: u64, line: &[u8]) -> bool {
    let line = line.strip_prefix(b"\x1e").unwrap_or(line);
    let hides_text = || {
        line.len() > LONGEST_RECORD
            || [br"\n", br"\u"]
                .iter()
                .any(|it| memmem::find(line, *it).is_some())
    };
    let value = match line {
        [b'{', ..] if journal(scan, number, line).is_some() => return true,
        [b'{', ..] | [b'[', b'{', ..] if hides_text() => serde_json::from_slice(line),
        // This is one member of a pretty-printed document.
        [b'"', ..] if hides_text() || line.len() > SHORTEST_ENCODED => {
            serde_json::from_slice(&[b"{", line.strip_suffix(b",").unwrap_or(line), b"}"].concat())
        }
        _ => return encoded(scan, number, line),
    };
    value.map(|value| document(scan, number, &value)).is_ok()
}

fn journal(scan: &mut SourceScan, number: u64, line: &[u8]) -> Option<()> {
    memmem::find(line, b"\"MESSAGE\"")?;
    let entry: JournalEntry = serde_json::from_slice(line).ok()?;
    let time = entry
        .microseconds
        .parse()
        .ok()
        .and_then(|it| Timestamp::from_microsecond(it).ok());
    let program = if entry.program.is_empty() {
        entry.unit
    } else {
        entry.program
    };
    let prefix = time.map_or_else(
        || format!("{program}: "),
        |time| format!("{time:.0} {program}: "),
    );
    let text = match entry.message {
        Value::String(text) => text.into_bytes(),
        bytes => serde_json::from_value(bytes).ok()?,
    };
    message(scan, number, &prefix, &text);
    Some(())
}

/// Scans every string in a document. An object's one-line strings are joined into one line, so that
/// an error's code stays with its message.
fn document(scan: &mut SourceScan, number: u64, value: &Value) {
    match value {
        Value::String(text) if !encoded(scan, number, text.as_bytes()) => {
            message(scan, number, "", text.as_bytes())
        }
        Value::Array(items) => items.iter().for_each(|item| document(scan, number, item)),
        Value::Object(members) => {
            let mut line = String::new();
            for (key, member) in members {
                match member {
                    Value::String(text) if text.contains('\n') => document(scan, number, member),
                    Value::String(text) if encoded(scan, number, text.as_bytes()) => {}
                    Value::String(text) => {
                        let _ = write!(line, "\"{key}\": {text} ");
                    }
                    _ => document(scan, number, member),
                }
            }
            message(scan, number, "", line.as_bytes());
        }
        _ => {}
    }
}

/// Scans text that is base64, as EC2's console output is. Returns false for any other text.
fn encoded(scan: &mut SourceScan, number: u64, text: &[u8]) -> bool {
    if text.len() < SHORTEST_ENCODED || memchr::memchr(b' ', text).is_some() {
        return false;
    }
    let decoded = BASE64_STANDARD
        .decode(text)
        .ok()
        .filter(|bytes| bytes.contains(&b'\n'));
    decoded
        .map(|bytes| message(scan, number, "", &bytes))
        .is_some()
}
