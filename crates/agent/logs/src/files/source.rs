//! A log on disk as a source: its files, its framing and the layout of its records.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use joiner_agent_base::config::charset::Charset;
use joiner_agent_base::delivery::batcher::Batcher;
use joiner_agent_base::delivery::source::{Backlog, Source, SourceContext};
use serde::Deserialize;
use serde_json::{Value, json};

use super::framing::{Flush, Framer, Joining, TRACE_MILLIS};
use super::line::{Clock, Line};
use super::listing::Listing;
use super::segment::{InflaterPermit, Mark};
use super::set::{Advance, FileSet, LINE_PATIENCE, Origin, Window};

/// About what fills one batch of container records.
const WINDOW_BYTES: usize = 320 << 10;
/// Holds the longest line that fits in one event, with the headers of its pieces.
const WIDE_WINDOW_BYTES: usize = 1088 << 10;
const TRACE_PATIENCE: Duration = Duration::from_millis(TRACE_MILLIS as u64);

/// Turns the records of one log into events.
pub trait Layout: Send {
    /// Reads a line of UTF-8. A log in another charset is plain text.
    fn parse<'a>(bytes: &'a [u8], clock: &mut Clock) -> Line<'a>;

    fn charset(&self) -> Charset {
        Charset::default()
    }

    /// Whether reading may begin.
    fn is_ready(&mut self, _turn: &SourceContext) -> bool {
        true
    }

    /// Whether the log is over once its files are.
    fn is_over(&self) -> bool;

    /// Returns what writes the records of one turn.
    fn writer(&mut self) -> impl FnMut(&mut Batcher, &Line);
}

/// What is stored of a log.
#[derive(Default, Deserialize)]
pub struct Position {
    /// The live file, which a container's link may no longer tell.
    pub path: Option<PathBuf>,
    pub files: Vec<Mark>,
}

pub struct FileSource<L> {
    files: FileSet,
    path: Option<String>,
    layout: L,
    joining: Joining,
    permit: InflaterPermit,
    held: Option<Held>,
    pending: Option<(Vec<Advance>, Option<Held>)>,
}

/// The end of the log, left unread because its last record may go on.
#[derive(Clone, Copy)]
struct Held {
    origin: Origin,
    bytes: u64,
    since: Instant,
    checked: Instant,
}

impl<L: Layout> FileSource<L> {
    pub fn new(
        listing: Listing,
        marks: Vec<Mark>,
        layout: L,
        joining: Joining,
        permit: InflaterPermit,
        now: Instant,
    ) -> Self {
        let path = matches!(listing, Listing::File(_)).then(|| listing.to_string());
        let files = FileSet::new(listing, layout.charset(), marks, now);
        Self { files, path, layout, joining, permit, held: None, pending: None }
    }

    fn frame(&mut self, window: &Window, wide: bool, batcher: &mut Batcher, context: &SourceContext) -> usize {
        let after = |waited| match waited {
            _ if context.closing || waited >= LINE_PATIENCE => Flush::All,
            _ if waited >= TRACE_PATIENCE => Flush::WholeLines,
            _ => Flush::Likely,
        };
        let (always, if_stuck) = if window.more {
            (Flush::Nothing, if wide { Flush::All } else { Flush::Nothing })
        } else {
            (after(self.files.quiet(context.now)), after(context.now - self.held_since(window.origin(0), context)))
        };
        batcher.expect_raw_bytes(window.bytes.len());
        let mut clock = Clock::default();
        let charset = self.layout.charset();
        let parse = |bytes| {
            let line = if charset.is_utf8() { L::parse(bytes, &mut clock) } else { Line::decoded(bytes, charset) };
            Line { partial: line.partial || window.cut, ..line }
        };
        let mut write = self.layout.writer();
        let emit = |line: &Line| {
            write(batcher, line);
            !batcher.is_full()
        };
        Framer::new(&self.joining, emit).in_charset(charset).run(&window.bytes, parse, always, if_stuck)
    }

    fn held_since(&self, origin: Origin, context: &SourceContext) -> Instant {
        self.held.filter(|held| held.origin == origin).map_or(context.now, |held| held.since)
    }
}

impl<L: Layout> Source for FileSource<L> {
    fn poll(&mut self, context: &SourceContext) -> anyhow::Result<Backlog> {
        self.files.refresh(context);
        let backlog = self.files.backlog();
        let resting = |held: Held| held.bytes == backlog.bytes && context.now - held.checked < TRACE_PATIENCE;
        if !self.layout.is_ready(context) || !context.closing && self.held.is_some_and(resting) {
            return Ok(Backlog::default());
        }
        Ok(Backlog { ended: self.files.is_gone() && self.layout.is_over(), ..backlog })
    }

    fn read(&mut self, batcher: &mut Batcher, context: &SourceContext) -> anyhow::Result<bool> {
        let mut window = self.files.window(WINDOW_BYTES, false, &self.permit, context)?;
        let mut consumed = self.frame(&window, false, batcher, context);
        if consumed == 0 && window.more {
            window = self.files.window(WIDE_WINDOW_BYTES, true, &self.permit, context)?;
            consumed = self.frame(&window, true, batcher, context);
        }
        let advances = window.advances(consumed);
        let taken: u64 = advances.iter().map(|advance| advance.bytes as u64).sum();
        let left = self.files.backlog().bytes.saturating_sub(taken);
        let more = window.more || batcher.is_full() && left > 0;
        let origin = window.origin(consumed);
        let held = Held { origin, bytes: left, since: self.held_since(origin, context), checked: context.now };
        let held = (!more && left > 0).then_some(held);
        self.pending = Some((advances, held));
        Ok(more)
    }

    fn commit(&mut self) -> Option<Value> {
        let (advances, held) = self.pending.take()?;
        self.held = held;
        self.files.advance(&advances);
        advances.iter().any(Advance::moves).then(|| json!({"path": self.path, "files": self.files.marks()}))
    }

    fn rewind(&mut self) {
        self.pending = None;
        self.files.forget_inflaters();
    }
}
