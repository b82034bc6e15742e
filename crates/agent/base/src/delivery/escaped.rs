//! Log messages, escaped as they appear in the body of a request.
//!
//! A message is JSON inside a JSON string, so a log line is escaped twice. Doing both in one pass,
//! eight bytes at a time, saves a fifth of the agent's work.

use serde::Serialize;

/// A message, or a part of one, that can be copied into a JSON string as it is.
#[derive(Clone, Default)]
pub struct Escaped {
    bytes: Vec<u8>,
    /// The length of the message before escaping, which is what CloudWatch counts.
    size: usize,
}

impl Escaped {
    pub fn new(text: &str) -> Self {
        let mut escaped = Self::default();
        escaped.push(text);
        escaped
    }

    /// Returns the suffix that adds the members of `object` to an unclosed JSON object, and closes
    /// it.
    pub fn members(object: &impl Serialize) -> Self {
        let text = serde_json::to_string(object).unwrap_or_default();
        Self::new(
            &text
                .strip_prefix('{')
                .filter(|rest| *rest != "}")
                .map_or("}".to_owned(), |rest| format!(",{rest}")),
        )
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.size = 0;
    }

    #[inline]
    pub fn append(&mut self, other: &Self) {
        self.bytes.extend_from_slice(&other.bytes);
        self.size += other.size;
    }

    /// Adds `text` to the message.
    pub fn push(&mut self, text: &str) {
        self.size += text.len();
        copy_with(&mut self.bytes, text, |out, special| {
            match short_escape(special) {
                Some(letter) => out.extend_from_slice(&[b'\\', letter]),
                None => out.extend_from_slice(&long_escape(special)),
            }
        });
    }

    /// Adds bytes that need no escape, such as digits.
    #[inline]
    pub fn push_plain(&mut self, ascii: &[u8]) {
        self.bytes.extend_from_slice(ascii);
        self.size += ascii.len();
    }

    /// Adds `text` to the message as a whole JSON string.
    pub fn push_string(&mut self, text: &str) {
        self.bytes.extend_from_slice(br#"\""#);
        self.push_quoted(text);
        self.bytes.extend_from_slice(br#"\""#);
        self.size += 2;
    }

    /// Returns a position that [`Escaped::rewind`] can go back to.
    #[inline]
    pub fn mark(&self) -> (usize, usize) {
        (self.bytes.len(), self.size)
    }

    #[inline]
    pub fn rewind(&mut self, (length, size): (usize, usize)) {
        self.bytes.truncate(length);
        self.size = size;
    }

    /// Adds `text` to the message as the inside of a JSON string.
    pub fn push_quoted(&mut self, text: &str) {
        let size = &mut self.size;
        *size += text.len();
        copy_with(&mut self.bytes, text, |out, special| {
            match short_escape(special) {
                Some(letter) => {
                    *size += 1;
                    if letter == special {
                        out.extend_from_slice(&[b'\\', b'\\', b'\\', letter]);
                    } else {
                        out.extend_from_slice(&[b'\\', b'\\', letter]);
                    }
                }
                None => {
                    *size += 5;
                    out.push(b'\\');
                    out.extend_from_slice(&long_escape(special));
                }
            }
        });
    }
}

/// Returns how much `push_quoted` adds to a message's size.
pub fn quoted_size(text: &str) -> usize {
    let size = |byte| {
        if is_special(byte) {
            short_escape(byte).map_or(6, |_| 2)
        } else {
            1
        }
    };
    text.bytes().map(size).sum()
}

fn is_special(byte: u8) -> bool {
    byte < 0x20 || byte == b'"' || byte == b'\\'
}

fn short_escape(special: u8) -> Option<u8> {
    match special {
        b'"' | b'\\' => Some(special),
        b'\n' => Some(b'n'),
        b'\r' => Some(b'r'),
        b'\t' => Some(b't'),
        _ => None,
    }
}

fn long_escape(control: u8) -> [u8; 6] {
    [
        b'\\',
        b'u',
        b'0',
        b'0',
        b'0' + (control >> 4),
        b"0123456789abcdef"[usize::from(control & 15)],
    ]
}

fn copy_with(out: &mut Vec<u8>, text: &str, mut escape: impl FnMut(&mut Vec<u8>, u8)) {
    let mut rest = text.as_bytes();
    while let Some(chunk) = rest.first_chunk::<8>() {
        out.extend_from_slice(chunk);
        let ordinary = leading_ordinary(*chunk);
        if ordinary == 8 {
            rest = &rest[8..];
        } else {
            out.truncate(out.len() - 8 + ordinary);
            escape(out, chunk[ordinary]);
            rest = &rest[ordinary + 1..];
        }
    }
    for &byte in rest {
        if is_special(byte) {
            escape(out, byte)
        } else {
            out.push(byte)
        }
    }
}

/// Counts the bytes before the first one that needs an escape. A subtraction can borrow, and so
/// mark a byte falsely, only above a true match. The lowest match is therefore exact.
fn leading_ordinary(chunk: [u8; 8]) -> usize {
    let word = u64::from_le_bytes(chunk);
    let each = |byte: u8| u64::from_le_bytes([byte; 8]);
    let below = |word: u64, limit| word.wrapping_sub(each(limit)) & !word;
    let special = below(word, 0x20) | below(word ^ each(b'"'), 1) | below(word ^ each(b'\\'), 1);
    (special & each(0x80)).trailing_zeros() as usize / 8
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unescape(bytes: &[u8]) -> String {
        serde_json::from_slice(&[b"\"", bytes, b"\""].concat()).unwrap()
    }

    #[test]
    fn serde_json_reads_back_any_text_at_the_size_that_was_counted() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let highest = ['#', '\u{7f}', '\u{ff}', char::MAX][random.usize(..4)];
            let text: String = (0..random.usize(..40))
                .map(|_| random.char(..=highest))
                .collect();
            assert_eq!(unescape(Escaped::new(&text).bytes()), text);
            let mut quoted = Escaped::default();
            quoted.push_quoted(&text);
            let message = unescape(quoted.bytes());
            assert_eq!(
                (quoted.size(), quoted_size(&text)),
                (message.len(), message.len())
            );
            assert_eq!(unescape(message.as_bytes()), text);
        }
    }
}
