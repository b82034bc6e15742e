//! A log's encoding. Files are cut into lines as they lie on disk, so that checkpoints stay plain
//! offsets.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use serde::Deserialize;

/// The character encoding of a log file. The default is UTF-8.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Charset(&'static Encoding);

impl Default for Charset {
    fn default() -> Self {
        Self(UTF_8)
    }
}

impl TryFrom<String> for Charset {
    type Error = String;

    fn try_from(label: String) -> Result<Self, String> {
        let known = Encoding::for_label_no_replacement(label.as_bytes()).map(Self);
        known.ok_or_else(|| {
            format!(
                "{label:?} is not an encoding, such as utf-8, utf-16, windows-1252 or shift_jis"
            )
        })
    }
}

impl Charset {
    #[inline]
    pub fn is_utf8(self) -> bool {
        self.0 == UTF_8
    }

    /// Returns the bytes of a newline, which is one code unit. Outside UTF-16, no other character
    /// contains that byte.
    #[inline]
    pub fn newline(self) -> &'static [u8] {
        match self.0 {
            encoding if encoding == UTF_16LE => b"\n\0",
            encoding if encoding == UTF_16BE => b"\0\n",
            _ => b"\n",
        }
    }

    /// Iterates over the offsets at which the newlines in `bytes` start.
    pub fn newlines(self, bytes: &[u8]) -> impl DoubleEndedIterator<Item = usize> {
        let newline = self.newline();
        memchr::memchr_iter(b'\n', bytes).filter_map(move |at| match newline {
            [_] => Some(at),
            _ => Some(at & !1).filter(|unit| bytes[*unit..].starts_with(newline)),
        })
    }

    /// Returns the offset at which to cut a line that is too long, so that it lies between two
    /// characters. `bytes` must begin with a whole one.
    pub fn last_boundary(self, bytes: &[u8]) -> usize {
        let is_whole = |end: &usize| {
            !self
                .decode(&bytes[..*end])
                .ends_with(char::REPLACEMENT_CHARACTER)
        };
        (bytes.len().saturating_sub(3)..=bytes.len())
            .rev()
            .find(is_whole)
            .unwrap_or(bytes.len())
    }

    /// Ends a line that lacks its newline, and perhaps half of its last code unit.
    pub fn end_line(self, bytes: &mut Vec<u8>) {
        bytes.resize(bytes.len().next_multiple_of(self.newline().len()), 0);
        bytes.extend_from_slice(self.newline());
    }

    /// Decodes text. What is malformed becomes U+FFFD.
    pub fn decode(self, bytes: &[u8]) -> Cow<'_, str> {
        self.0.decode_without_bom_handling(bytes).0
    }
}
