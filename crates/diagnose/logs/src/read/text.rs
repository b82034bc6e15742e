//! Splits plain text into log lines. Terminal codes are removed, and lines that PowerShell or YAML
//! wrapped are joined again.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, Read};
use std::sync::LazyLock;

use regex::bytes::{Captures, Regex};

use super::json;
use crate::evidence::SourceScan;

/// A line that is longer than this is read in pieces.
const LONGEST_LINE: u64 = 4 << 20;
const LONGEST_WRAPPED: usize = 8 << 10;
/// The last column of a PowerShell table starts at least this far in, and its first does not.
const TABLE_INDENT: usize = 20;

pub fn read(scan: &mut SourceScan, reader: &mut dyn Read) -> io::Result<()> {
    let mut reader = BufReader::with_capacity(64 << 10, reader);
    let mut line = Vec::new();
    let mut record = WrappedLine::default();
    let mut number = 1;
    let result = loop {
        line.clear();
        let read = reader
            .by_ref()
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut line);
        let plain = plain(&line);
        for part in split(plain.trim_ascii_end(), b'\r') {
            if !record.continues_with(part) {
                record.hand_over(scan);
                record.start(number, part);
            }
        }
        match read {
            Ok(1..) => number += u64::from(line.ends_with(b"\n")),
            end => break end,
        }
    };
    record.hand_over(scan);
    result.map(drop)
}

/// Scans a message that came out of JSON or an event log, and may have many lines.
pub fn message(scan: &mut SourceScan, number: u64, prefix: &str, message: &[u8]) {
    for line in split(&plain(message), b'\n').filter(|line| !line.trim_ascii().is_empty()) {
        scan.line(number, &[prefix.as_bytes(), line].concat());
    }
}

fn split(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    let ends = memchr::memchr_iter(separator, text).chain([text.len()]);
    ends.map(move |end| &text[std::mem::replace(&mut start, end + 1)..end])
}

/// Removes the colours and the padding zeros of a serial console, and replaces the no-break spaces
/// of text copied from a web page.
fn plain(line: &[u8]) -> Cow<'_, [u8]> {
    static CODES: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\x1b\[[0-9;?]*[A-Za-z]|\x00+|\xa0")
            .expect("the pattern of terminal codes is valid")
    });
    let replacement = |code: &Captures| if code[0].ends_with(b"\xa0") { " " } else { "" };
    if memchr::memchr3(0x1b, 0, 0xa0, line).is_none() {
        Cow::Borrowed(line)
    } else {
        CODES.replace_all(line, replacement)
    }
}

/// A line, together with the wrapped lines that continue it.
#[derive(Default)]
struct WrappedLine {
    number: u64,
    text: Vec<u8>,
}

fn indent(line: &[u8]) -> usize {
    line.iter().take_while(|byte| **byte == b' ').count()
}

impl WrappedLine {
    fn start(&mut self, number: u64, line: &[u8]) {
        self.number = number;
        line.clone_into(&mut self.text);
    }

    fn continues_with(&mut self, line: &[u8]) -> bool {
        let own = indent(&self.text);
        let next = indent(line);
        if next <= own || self.text.len() > LONGEST_WRAPPED {
            return false;
        }
        let start = &self.text[own..];
        let is_message = start
            .get(..7)
            .is_some_and(|word| word.eq_ignore_ascii_case(b"message"));
        let is_row = own < TABLE_INDENT
            && next >= TABLE_INDENT
            && start.first().is_some_and(u8::is_ascii_digit);
        if is_message || is_row {
            self.text.push(b' ');
            self.text.extend(&line[next..]);
        }
        is_message || is_row
    }

    fn hand_over(&self, scan: &mut SourceScan) {
        if !json::read(scan, self.number, self.text.trim_ascii()) {
            scan.line(self.number, &self.text);
        }
    }
}
