//! Scans log lines for signatures. Only a few lines of each are kept, so memory does not grow with
//! the size of the logs.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::signatures::{MatchBuffers, TABLE};
use crate::time::{self, TimeOfYear};
use crate::{Diagnosis, Facts, Milestone, mask};

/// For each signature, this many of a log's first matching lines are kept, and also its last one.
const FIRST_LINES: usize = 3;
/// This many bytes are kept on each side of a match, because masking must see the name that comes
/// before a secret.
const KEPT_AROUND: usize = 4096;
const SHOWN_CHARS: usize = 600;

/// What the logs of one node have shown so far.
#[derive(Debug, Clone, Default)]
pub struct Evidence {
    /// The matches of each signature, by its index in the table.
    pub(crate) matches: BTreeMap<usize, SignatureMatches>,
    pub(crate) facts: Facts,
    sources: usize,
    lines: u64,
}

/// The lines that matched one signature, across all sources.
#[derive(Debug, Clone)]
pub(crate) struct SignatureMatches {
    /// The lines that were kept, oldest first.
    pub lines: Vec<MatchedLine>,
    pub count: u64,
    pub first: LinePosition,
    pub last: LinePosition,
    /// For how many seconds the log went on after the last match.
    pub silence: Option<i64>,
    /// How many lines the log has after the last match.
    pub lines_after: u64,
}

/// A matching line, ready to be shown.
#[derive(Debug, Clone)]
pub(crate) struct MatchedLine {
    pub location: String,
    /// The text, shortened and with secrets masked.
    pub text: String,
    pub time: Option<Timestamp>,
}

/// When a line was written, as far as that is known: by its timestamp, or by its place in its
/// source.
#[derive(Debug, Clone, Copy)]
pub(crate) struct LinePosition {
    pub clock: Option<TimeOfYear>,
    source: usize,
    /// A number that grows with time within one source.
    order: i64,
}

impl LinePosition {
    /// Whether this line is known to be later than `other`. It is false if their order is unknown.
    pub fn is_after(self, other: Self) -> bool {
        match self
            .clock
            .zip(other.clock)
            .map(|(own, other)| own.seconds_after(other))
        {
            Some(seconds) if seconds != 0 => seconds > 0,
            _ => self.source == other.source && self.order > other.order,
        }
    }
}

impl Evidence {
    /// Scans any text: a log, console output, an error from EC2, an Event or a condition.
    pub fn add_text(&mut self, source: &str, text: &str) {
        // Reading from memory cannot fail.
        let _ = crate::read::text::read(&mut SourceScan::new(self, source), &mut text.as_bytes());
    }

    /// Records a milestone that EC2 or the API server reports.
    pub fn reached(&mut self, milestone: Milestone, time: Option<Timestamp>) {
        self.facts.reached.insert(milestone, time);
    }

    /// Whether neither a line of text nor a fact was given.
    pub fn is_empty(&self) -> bool {
        self.lines == 0 && self.facts == Facts::default()
    }

    /// Diagnoses the node from its logs and from `facts`.
    pub fn diagnose(&self, facts: &Facts) -> Diagnosis {
        let mut known = self.facts.clone();
        known.merge(facts);
        crate::ranking::diagnose(&self.matches, &known)
    }

    fn add(&mut self, signature: usize, new: SignatureMatches) {
        let Some(old) = self.matches.get_mut(&signature) else {
            self.matches.insert(signature, new);
            return;
        };
        old.count += new.count;
        old.lines_after = old.lines_after.min(new.lines_after);
        if new.last.is_after(old.last) || (old.last.clock.is_none() && new.last.clock.is_some()) {
            old.last = new.last;
            old.silence = new.silence;
        }
        let at = if old.first.is_after(new.first) {
            0
        } else {
            old.lines.len()
        };
        old.first = if at == 0 { new.first } else { old.first };
        old.lines.splice(at..at, new.lines);
        old.lines.truncate(FIRST_LINES + 1);
    }
}

/// The scan of one source. It adds its matches to the evidence when it is dropped, so a read error
/// half way through loses nothing.
pub(crate) struct SourceScan<'a> {
    evidence: &'a mut Evidence,
    name: &'a str,
    scratch: MatchBuffers,
    /// For each signature, how often it matched, with its first lines and its last.
    seen: Vec<(u64, Vec<RawLine>)>,
    /// The signature that matches this file by its name, and so matches every line of it.
    of_file: Option<usize>,
    edges: LogEdges,
    lines: u64,
}

/// A matching line as it was read. `at` is the offset of the match in `text`.
#[derive(Default)]
struct RawLine {
    number: u64,
    order: u64,
    text: Vec<u8>,
    at: usize,
}

/// The beginnings of a log's first and last lines. Their timestamps tell when the log ends, and
/// whether it runs backwards.
#[derive(Default)]
struct LogEdges {
    first: Vec<Vec<u8>>,
    last: [Vec<u8>; LogEdges::LINES],
}

impl LogEdges {
    const LINES: usize = 32;
    const BYTES: usize = 200;

    fn note(&mut self, order: u64, line: &[u8]) {
        let start = &line[..line.len().min(Self::BYTES)];
        if self.first.len() < Self::LINES {
            self.first.push(start.to_vec());
        }
        start.clone_into(&mut self.last[order as usize % Self::LINES]);
    }

    fn clocks(&self, lines: u64) -> Option<(TimeOfYear, TimeOfYear)> {
        let clock = |line: &Vec<u8>| TimeOfYear::of(&String::from_utf8_lossy(line));
        let mut newest_first = (0..lines)
            .rev()
            .take(Self::LINES)
            .map(|order| &self.last[order as usize % Self::LINES]);
        self.first
            .iter()
            .find_map(clock)
            .zip(newest_first.find_map(clock))
    }
}

impl<'a> SourceScan<'a> {
    pub fn new(evidence: &'a mut Evidence, name: &'a str) -> Self {
        let lower = name.to_lowercase();
        let of_file = TABLE.signatures.iter().position(|signature| {
            signature
                .spec
                .file
                .as_ref()
                .is_some_and(|it| lower.ends_with(it))
        });
        let seen = TABLE.signatures.iter().map(|_| (0, Vec::new())).collect();
        Self {
            evidence,
            name,
            scratch: MatchBuffers::default(),
            seen,
            of_file,
            edges: LogEdges::default(),
            lines: 0,
        }
    }

    pub fn line(&mut self, number: u64, line: &[u8]) {
        let line = line.trim_ascii();
        if line.is_empty() {
            return;
        }
        let order = self.lines;
        self.lines += 1;
        self.edges.note(order, line);
        let mut keep = |signature: usize, at: usize| {
            let (count, kept) = &mut self.seen[signature];
            *count += 1;
            if kept.len() <= FIRST_LINES {
                kept.push(RawLine::default());
            }
            let Some(raw) = kept.last_mut() else { return };
            let start = at.saturating_sub(KEPT_AROUND);
            line[start..line.len().min(at + KEPT_AROUND)].clone_into(&mut raw.text);
            raw.number = number;
            raw.order = order;
            raw.at = at - start;
        };
        TABLE.matches(line, &mut self.scratch, &mut keep);
        if let Some(signature) = self.of_file {
            keep(signature, 0);
        }
    }
}

impl Drop for SourceScan<'_> {
    fn drop(&mut self) {
        self.evidence.sources += 1;
        self.evidence.lines += self.lines;
        let source = self.evidence.sources;
        let clocks = self.edges.clocks(self.lines);
        // Windows lists events newest first.
        let backwards = clocks.is_some_and(|(top, bottom)| top.seconds_after(bottom) > 0);
        let end = clocks.map(|(top, bottom)| if backwards { top } else { bottom });
        let position = |raw: &RawLine| LinePosition {
            clock: TimeOfYear::of(&String::from_utf8_lossy(&raw.text)),
            source,
            order: if backwards {
                -raw.order.cast_signed()
            } else {
                raw.order.cast_signed()
            },
        };
        for (signature, (count, mut kept)) in std::mem::take(&mut self.seen).into_iter().enumerate()
        {
            if backwards {
                kept.reverse();
            }
            let Some((first, last)) = kept.first().map(position).zip(kept.last().map(position))
            else {
                continue;
            };
            let silence = end
                .zip(last.clock)
                .map(|(end, last)| end.seconds_after(last));
            let lines_after =
                if backwards { 0 } else { self.lines - 1 }.abs_diff(last.order.unsigned_abs());
            let lines = kept.iter().map(|raw| raw.shown(self.name)).collect();
            self.evidence.add(
                signature,
                SignatureMatches {
                    lines,
                    count,
                    first,
                    last,
                    silence,
                    lines_after,
                },
            );
        }
    }
}

impl RawLine {
    fn shown(&self, source: &str) -> MatchedLine {
        let whole = String::from_utf8_lossy(&self.text);
        let masked: Vec<char> = mask(&whole)
            .chars()
            .map(|c| if c.is_control() { ' ' } else { c })
            .collect();
        let text = if masked.len() <= SHOWN_CHARS {
            masked.iter().collect()
        } else {
            let before = mask(&String::from_utf8_lossy(&self.text[..self.at]))
                .chars()
                .count();
            shortened(&masked, before)
        };
        MatchedLine {
            location: format!("{source}:{}", self.number),
            text,
            time: time::timestamp(&whole),
        }
    }
}

/// Shortens a long line to its beginning, which says who wrote it and when, and the part around
/// `at`.
fn shortened(line: &[char], at: usize) -> String {
    let head = SHOWN_CHARS / 4;
    let rest = SHOWN_CHARS - head - 2;
    let start = at.saturating_sub(rest / 2).clamp(head, line.len() - rest);
    let mut text: String = line[..head].iter().collect();
    if start > head {
        text.push('…');
    }
    text.extend(&line[start..start + rest]);
    if start + rest < line.len() {
        text.push('…');
    }
    text
}
