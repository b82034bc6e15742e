//! What the logs showed, kept as a few lines for each sign, however long they were.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::clock::{self, Clock};
use crate::signs::{Scratch, TABLE};
use crate::{Diagnosis, Facts, Milestone, mask};

/// Of each sign, this many lines from the start of a log are kept, and its last.
const FIRST_LINES: usize = 3;
/// Bytes kept on each side of a match. Masking needs to see the name of a secret that is near it.
const KEPT_AROUND: usize = 4096;
const SHOWN_CHARS: usize = 600;

#[derive(Debug, Clone, Default)]
pub struct Evidence {
    /// By the number of the sign.
    pub(crate) sightings: BTreeMap<usize, Sighting>,
    pub(crate) facts: Facts,
    sources: usize,
    lines: u64,
}

#[derive(Debug, Clone)]
pub(crate) struct Sighting {
    /// Oldest first.
    pub lines: Vec<Line>,
    pub count: u64,
    pub first: Moment,
    pub last: Moment,
    /// For how many seconds the log went on after the last of them.
    pub silence: Option<i64>,
    pub lines_after: u64,
}

#[derive(Debug, Clone)]
pub(crate) struct Line {
    pub location: String,
    /// Masked and shortened.
    pub text: String,
    pub time: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Moment {
    pub clock: Option<Clock>,
    source: usize,
    /// Grows with time, within a source.
    order: i64,
}

impl Moment {
    /// False if there is no telling.
    pub fn is_after(self, other: Self) -> bool {
        match self.clock.zip(other.clock).map(|(own, other)| own.seconds_after(other)) {
            Some(seconds) if seconds != 0 => seconds > 0,
            _ => self.source == other.source && self.order > other.order,
        }
    }
}

impl Evidence {
    /// Takes any text: a log, console output, an error of EC2, an event or a condition.
    pub fn add_text(&mut self, source: &str, text: &str) {
        // Reading from memory cannot fail.
        let _ = crate::read::text::read(&mut Scan::new(self, source), &mut text.as_bytes());
    }

    /// Records progress that EC2 or the API vouches for.
    pub fn reached(&mut self, milestone: Milestone, time: Option<Timestamp>) {
        self.facts.reached.insert(milestone, time);
    }

    /// Whether neither a line of text nor a fact was given.
    pub fn is_empty(&self) -> bool {
        self.lines == 0 && self.facts == Facts::default()
    }

    pub fn diagnose(&self, facts: &Facts) -> Diagnosis {
        let mut known = self.facts.clone();
        known.merge(facts);
        crate::judge::judge(&self.sightings, &known)
    }

    fn add(&mut self, sign: usize, new: Sighting) {
        let Some(old) = self.sightings.get_mut(&sign) else {
            self.sightings.insert(sign, new);
            return;
        };
        old.count += new.count;
        old.lines_after = old.lines_after.min(new.lines_after);
        if new.last.is_after(old.last) || (old.last.clock.is_none() && new.last.clock.is_some()) {
            old.last = new.last;
            old.silence = new.silence;
        }
        let at = if old.first.is_after(new.first) { 0 } else { old.lines.len() };
        old.first = if at == 0 { new.first } else { old.first };
        old.lines.splice(at..at, new.lines);
        old.lines.truncate(FIRST_LINES + 1);
    }
}

/// The reading of one source. Dropping it hands what it saw to the evidence, so an error half way loses nothing.
pub(crate) struct Scan<'a> {
    evidence: &'a mut Evidence,
    name: &'a str,
    scratch: Scratch,
    /// By the number of the sign: how often it was seen, and its first lines and its last.
    seen: Vec<(u64, Vec<Raw>)>,
    /// The sign that every line of this file is.
    of_file: Option<usize>,
    edges: Edges,
    lines: u64,
}

#[derive(Default)]
struct Raw {
    number: u64,
    order: u64,
    text: Vec<u8>,
    at: usize,
}

/// The starts of the first and the last few lines, which tell when the log ends and which way it runs.
#[derive(Default)]
struct Edges {
    first: Vec<Vec<u8>>,
    last: [Vec<u8>; Edges::LINES],
}

impl Edges {
    const LINES: usize = 32;
    const BYTES: usize = 200;

    fn note(&mut self, order: u64, line: &[u8]) {
        let start = &line[..line.len().min(Self::BYTES)];
        if self.first.len() < Self::LINES {
            self.first.push(start.to_vec());
        }
        start.clone_into(&mut self.last[order as usize % Self::LINES]);
    }

    fn clocks(&self, lines: u64) -> Option<(Clock, Clock)> {
        let clock = |line: &Vec<u8>| Clock::of(&String::from_utf8_lossy(line));
        let mut newest_first = (0..lines).rev().take(Self::LINES).map(|order| &self.last[order as usize % Self::LINES]);
        self.first.iter().find_map(clock).zip(newest_first.find_map(clock))
    }
}

impl<'a> Scan<'a> {
    pub fn new(evidence: &'a mut Evidence, name: &'a str) -> Self {
        let lower = name.to_lowercase();
        let of_file = TABLE.signs.iter().position(|sign| sign.rule.file.as_ref().is_some_and(|it| lower.ends_with(it)));
        let seen = TABLE.signs.iter().map(|_| (0, Vec::new())).collect();
        Self { evidence, name, scratch: Scratch::default(), seen, of_file, edges: Edges::default(), lines: 0 }
    }

    pub fn line(&mut self, number: u64, line: &[u8]) {
        let line = line.trim_ascii();
        if line.is_empty() {
            return;
        }
        let order = self.lines;
        self.lines += 1;
        self.edges.note(order, line);
        let mut keep = |sign: usize, at: usize| {
            let (count, kept) = &mut self.seen[sign];
            *count += 1;
            if kept.len() <= FIRST_LINES {
                kept.push(Raw::default());
            }
            let Some(raw) = kept.last_mut() else { return };
            let start = at.saturating_sub(KEPT_AROUND);
            line[start..line.len().min(at + KEPT_AROUND)].clone_into(&mut raw.text);
            raw.number = number;
            raw.order = order;
            raw.at = at - start;
        };
        TABLE.matches(line, &mut self.scratch, &mut keep);
        if let Some(sign) = self.of_file {
            keep(sign, 0);
        }
    }
}

impl Drop for Scan<'_> {
    fn drop(&mut self) {
        self.evidence.sources += 1;
        self.evidence.lines += self.lines;
        let source = self.evidence.sources;
        let clocks = self.edges.clocks(self.lines);
        // Windows lists events newest first.
        let backwards = clocks.is_some_and(|(top, bottom)| top.seconds_after(bottom) > 0);
        let end = clocks.map(|(top, bottom)| if backwards { top } else { bottom });
        let moment = |raw: &Raw| Moment {
            clock: Clock::of(&String::from_utf8_lossy(&raw.text)),
            source,
            order: if backwards { -raw.order.cast_signed() } else { raw.order.cast_signed() },
        };
        for (sign, (count, mut kept)) in std::mem::take(&mut self.seen).into_iter().enumerate() {
            if backwards {
                kept.reverse();
            }
            let Some((first, last)) = kept.first().map(moment).zip(kept.last().map(moment)) else { continue };
            let silence = end.zip(last.clock).map(|(end, last)| end.seconds_after(last));
            let lines_after = if backwards { 0 } else { self.lines - 1 }.abs_diff(last.order.unsigned_abs());
            let lines = kept.iter().map(|raw| raw.shown(self.name)).collect();
            self.evidence.add(sign, Sighting { lines, count, first, last, silence, lines_after });
        }
    }
}

impl Raw {
    fn shown(&self, source: &str) -> Line {
        let whole = String::from_utf8_lossy(&self.text);
        let masked: Vec<char> = mask(&whole).chars().map(|c| if c.is_control() { ' ' } else { c }).collect();
        let text = if masked.len() <= SHOWN_CHARS {
            masked.iter().collect()
        } else {
            let before = mask(&String::from_utf8_lossy(&self.text[..self.at])).chars().count();
            shortened(&masked, before)
        };
        Line { location: format!("{source}:{}", self.number), text, time: clock::timestamp(&whole) }
    }
}

/// The start of a long line, which says who wrote it and when, and the part around `at`.
fn shortened(line: &[char], at: usize) -> String {
    let head = SHOWN_CHARS / 4;
    let rest = SHOWN_CHARS - head - 2;
    let start = at.saturating_sub(rest / 2).clamp(head, line.len() - rest);
    let gap = |is_there: bool| is_there.then_some(&'…');
    let tail = line[start..start + rest].iter().chain(gap(start + rest < line.len()));
    line[..head].iter().chain(gap(start > head)).chain(tail).collect()
}
