//! One physical line of a log, in CRI form, Docker form or none.

use std::borrow::Cow;

use serde::Deserialize;

use crate::logs::record::Stream;

/// `2026-12-25T14:00:00.123456789+00:00`
const MAX_TIME_BYTES: usize = 35;

#[derive(Debug)]
pub struct Line<'a> {
    /// Empty if the line states none.
    pub time: Cow<'a, str>,
    pub millis: Option<i64>,
    pub stream: Stream,
    pub partial: bool,
    /// Bytes, because a runtime may split a line inside a character.
    pub text: Cow<'a, [u8]>,
}

impl<'a> Line<'a> {
    pub fn plain(bytes: &'a [u8]) -> Self {
        let text = bytes.strip_suffix(b"\r").unwrap_or(bytes);
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        Self { time: "".into(), millis: None, stream: Stream::Stdout, partial: false, text: text.into() }
    }

    /// A line in neither form is shipped as it is.
    pub fn container(bytes: &'a [u8]) -> Self {
        let parsed = if bytes.starts_with(b"{") { Self::docker(bytes) } else { Self::cri(bytes) };
        parsed.unwrap_or_else(|| Self::plain(bytes))
    }

    /// Bytes that are not UTF-8 become U+FFFD.
    pub fn lossy_text(&self) -> Cow<'_, str> {
        // The strict check is several times faster, and nearly always passes.
        str::from_utf8(&self.text).map_or_else(|_| String::from_utf8_lossy(&self.text), Cow::Borrowed)
    }

    fn cri(bytes: &'a [u8]) -> Option<Self> {
        let (time, rest) = split_word(bytes);
        let (stream, rest) = split_word(rest);
        let (tags, text) = split_word(rest);
        let partial = match tags {
            [b'P'] | [b'P', b':', ..] => true,
            [b'F'] | [b'F', b':' | b'\r', ..] => false,
            _ => return None,
        };
        let text = text.strip_suffix(b"\r").filter(|_| !partial).unwrap_or(text);
        let time = str::from_utf8(time).ok()?;
        let (millis, stream) = (Some(parse_time(time)?), parse_stream(stream)?);
        Some(Self { time: time.into(), millis, stream, partial, text: text.into() })
    }

    fn docker(bytes: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Entry {
            log: String,
            stream: String,
            time: String,
        }
        let Entry { mut log, stream, time } = serde_json::from_str(&String::from_utf8_lossy(bytes)).ok()?;
        let whole = log.strip_suffix('\n').map(|text| text.strip_suffix('\r').unwrap_or(text).len());
        log.truncate(whole.unwrap_or(log.len()));
        let (millis, stream) = (Some(parse_time(&time)?), parse_stream(stream.as_bytes())?);
        Some(Self { time: time.into(), millis, stream, partial: whole.is_none(), text: log.into_bytes().into() })
    }
}

fn split_word(bytes: &[u8]) -> (&[u8], &[u8]) {
    memchr::memchr(b' ', bytes).map_or((bytes, &[]), |space| (&bytes[..space], &bytes[space + 1..]))
}

fn parse_time(time: &str) -> Option<i64> {
    // Only an annotation in brackets could hold characters that need escaping.
    let bare = time.len() <= MAX_TIME_BYTES && !time.ends_with(']');
    time.parse().ok().filter(|_| bare).map(jiff::Timestamp::as_millisecond)
}

fn parse_stream(name: &[u8]) -> Option<Stream> {
    match name {
        b"stdout" => Some(Stream::Stdout),
        b"stderr" => Some(Stream::Stderr),
        _ => None,
    }
}
