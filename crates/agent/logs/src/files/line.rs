//! Parses one physical line of a log, which is in the CRI format, in Docker's JSON format, or plain
//! text.

use std::borrow::Cow;

use joiner_agent_base::config::charset::Charset;
use serde::Deserialize;

use crate::record::Stream;

/// The longest time is one like `2026-12-25T14:00:00.123456789+00:00`.
const MAX_TIME_BYTES: usize = 35;

/// A line's text, and what the container runtime wrote before it.
#[derive(Debug)]
pub struct Line<'a> {
    /// This is empty if the line states no time.
    pub time: Cow<'a, str>,
    pub millis: Option<i64>,
    pub stream: Stream,
    pub partial: bool,
    /// The text is kept as bytes, because a runtime may split a line inside a character.
    pub text: Cow<'a, [u8]>,
}

impl<'a> Line<'a> {
    pub fn plain(bytes: &'a [u8]) -> Self {
        let text = bytes.strip_suffix(b"\r").unwrap_or(bytes);
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        Self {
            time: "".into(),
            millis: None,
            stream: Stream::Stdout,
            partial: false,
            text: text.into(),
        }
    }

    /// Reads a plain line in another charset, and turns it into UTF-8.
    pub fn decoded(bytes: &[u8], charset: Charset) -> Self {
        let text = Line::plain(charset.decode(bytes).as_bytes())
            .text
            .into_owned();
        Self {
            text: text.into(),
            ..Self::plain(&[])
        }
    }

    /// Reads a line in the CRI or the Docker format. A line in neither is taken as plain text.
    pub fn container(bytes: &'a [u8], time_parser: &mut TimeParser) -> Self {
        let parsed = if bytes.starts_with(b"{") {
            Self::docker(bytes, time_parser)
        } else {
            Self::cri(bytes, time_parser)
        };
        parsed.unwrap_or_else(|| Self::plain(bytes))
    }

    /// Returns the text, in which bytes that are not UTF-8 become U+FFFD.
    pub fn lossy_text(&self) -> Cow<'_, str> {
        // The strict check is several times faster, and nearly always passes.
        str::from_utf8(&self.text)
            .map_or_else(|_| String::from_utf8_lossy(&self.text), Cow::Borrowed)
    }

    fn cri(bytes: &'a [u8], time_parser: &mut TimeParser) -> Option<Self> {
        let (time, rest) = split_word(bytes);
        let (stream, rest) = rest.split_first_chunk::<7>()?;
        let stream = stream.strip_suffix(b" ")?;
        let (tags, text) = match rest {
            [b'F' | b'P', b' ', ..] => (&rest[..1], &rest[2..]),
            _ => split_word(rest),
        };
        let partial = match tags {
            [b'P'] | [b'P', b':', ..] => true,
            [b'F'] | [b'F', b':' | b'\r', ..] => false,
            _ => return None,
        };
        let text = if partial {
            text
        } else {
            text.strip_suffix(b"\r").unwrap_or(text)
        };
        let time = str::from_utf8(time).ok()?;
        let millis = Some(time_parser.millis(time)?);
        let stream = parse_stream(stream)?;
        Some(Self {
            time: time.into(),
            millis,
            stream,
            partial,
            text: text.into(),
        })
    }

    fn docker(bytes: &[u8], time_parser: &mut TimeParser) -> Option<Self> {
        #[derive(Deserialize)]
        struct Entry {
            log: String,
            stream: String,
            time: String,
        }
        let Entry {
            mut log,
            stream,
            time,
        } = serde_json::from_str(&String::from_utf8_lossy(bytes)).ok()?;
        let whole = log
            .strip_suffix('\n')
            .map(|text| text.strip_suffix('\r').unwrap_or(text).len());
        log.truncate(whole.unwrap_or(log.len()));
        let millis = Some(time_parser.millis(&time)?);
        let stream = parse_stream(stream.as_bytes())?;
        Some(Self {
            time: time.into(),
            millis,
            stream,
            partial: whole.is_none(),
            text: log.into_bytes().into(),
        })
    }
}

fn split_word(bytes: &[u8]) -> (&[u8], &[u8]) {
    memchr::memchr(b' ', bytes).map_or((bytes, &[]), |space| (&bytes[..space], &bytes[space + 1..]))
}

/// Parses the times of lines. It caches the last whole second, which the lines of a busy log share.
#[derive(Default)]
pub struct TimeParser(Option<([u8; 20], i64)>);

impl TimeParser {
    fn millis(&mut self, time: &str) -> Option<i64> {
        if time.len() > MAX_TIME_BYTES {
            return None;
        }
        let parse = || time.parse().ok().map(jiff::Timestamp::as_millisecond);
        let utc = time
            .strip_suffix('Z')
            .and_then(|time| time.as_bytes().split_first_chunk::<20>());
        let fractional = |(second, digits): &(&[u8; 20], &[u8])| {
            second[19] == b'.'
                && (3..=9).contains(&digits.len())
                && digits.iter().all(u8::is_ascii_digit)
        };
        let Some((second, digits)) = utc.filter(fractional) else {
            return parse();
        };
        let fraction = digits[..3]
            .iter()
            .fold(0, |number, digit| number * 10 + i64::from(digit - b'0'));
        if self.0.is_none_or(|(last, _)| last != *second) {
            self.0 = Some((*second, parse()? - fraction));
        }
        self.0.map(|(_, start)| start + fraction)
    }
}

fn parse_stream(name: &[u8]) -> Option<Stream> {
    match name {
        b"stdout" => Some(Stream::Stdout),
        b"stderr" => Some(Stream::Stderr),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remembered_second_gives_the_same_times_as_parsing() {
        let mut time_parser = TimeParser::default();
        for end in [
            "00.123456789Z",
            "00.987Z",
            "00.5Z",
            "00.12xZ",
            "00.123+01:00",
            "00Z",
            "01.001Z",
            "61.000Z",
            "00.000Z",
        ] {
            let time = format!("2026-01-01T10:00:{end}");
            assert_eq!(
                time_parser.millis(&time),
                time.parse().ok().map(jiff::Timestamp::as_millisecond),
                "{time}"
            );
        }
    }
}
