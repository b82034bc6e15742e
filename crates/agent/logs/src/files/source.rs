//! A log on disk as a source for the collector. It ties together the log's files, their framing and
//! the format of their records.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use joiner_agent_base::config::charset::Charset;
use joiner_agent_base::delivery::batcher::Batcher;
use joiner_agent_base::delivery::source::{Backlog, Source, SourceContext};
use serde::Deserialize;
use serde_json::{Value, json};

use super::fingerprint::FileCheckpoint;
use super::framing::{Flush, Framer, Multiline, STACK_TRACE_MILLIS};
use super::line::{Line, TimeParser};
use super::listing::LogFiles;
use super::pool::FilePool;
use super::set::{FileSet, LINE_TIMEOUT};
use super::split_characters::SplitCharacters;
use super::window::{Advance, GenerationOffset, ReadWindow};

/// This much raw log fills about one batch of container records.
const WINDOW_BYTES: usize = 320 << 10;
/// This holds the longest line that fits in one event, along with the headers of its pieces.
const WIDE_WINDOW_BYTES: usize = 1088 << 10;
const STACK_TRACE_TIMEOUT: Duration = Duration::from_millis(STACK_TRACE_MILLIS as u64);

/// Parses the lines of one log, and turns its records into events.
pub trait RecordFormat: Send {
    /// Parses a line of UTF-8. A log in another charset is always read as plain text.
    fn parse<'a>(bytes: &'a [u8], time_parser: &mut TimeParser) -> Line<'a>;

    fn charset(&self) -> Charset {
        Charset::default()
    }

    /// Says whether reading may begin.
    fn is_ready(&mut self, _turn: &SourceContext) -> bool {
        true
    }

    /// Says whether the log has ended for good once its files are gone.
    fn is_over(&self) -> bool;

    /// Returns the function that writes the records of one turn.
    fn writer(&mut self) -> impl FnMut(&mut Batcher, &Line);
}

/// What the checkpoint file stores for one log.
#[derive(Default, Deserialize)]
pub struct FilePosition {
    /// The path of the live file. It is stored because a container's link is deleted before its
    /// files are.
    pub path: Option<PathBuf>,
    pub files: Vec<FileCheckpoint>,
    #[serde(default, rename = "splitCharacters")]
    split_characters: SplitCharacters,
}

/// One log on disk, whose records have the format `L`.
pub struct FileSource<L> {
    files: FileSet,
    path: Option<String>,
    record_format: L,
    multiline: Multiline,
    held: Option<HeldTail>,
    split_characters: SplitCharacters,
    pending: Option<PendingRead>,
}

/// What changes once the last read is acknowledged.
struct PendingRead {
    advances: Vec<Advance>,
    held: Option<HeldTail>,
    split_characters: SplitCharacters,
}

/// The end of the log, left unread because its last record may go on.
#[derive(Clone, Copy)]
struct HeldTail {
    origin: GenerationOffset,
    bytes: u64,
    since: Instant,
    checked: Instant,
}

impl<L: RecordFormat> FileSource<L> {
    pub fn new(
        listing: LogFiles,
        position: FilePosition,
        record_format: L,
        multiline: Multiline,
        pool: FilePool,
        now: Instant,
    ) -> Self {
        let path = match listing {
            LogFiles::File(_) => Some(listing.to_string()),
            LogFiles::Glob(_) => None,
        };
        let files = FileSet::new(listing, record_format.charset(), position.files, pool, now);
        Self {
            files,
            path,
            record_format,
            multiline,
            held: None,
            split_characters: position.split_characters,
            pending: None,
        }
    }

    fn frame(
        &mut self,
        window: &ReadWindow,
        wide: bool,
        split_characters: &mut SplitCharacters,
        batcher: &mut Batcher,
        context: &SourceContext,
    ) -> usize {
        let after = |waited| match waited {
            _ if context.closing || waited >= LINE_TIMEOUT => Flush::All,
            _ if waited >= STACK_TRACE_TIMEOUT => Flush::WholeLines,
            _ => Flush::Likely,
        };
        let always = if window.more {
            Flush::Nothing
        } else {
            after(self.files.idle_time(context.now))
        };
        let if_stuck = if !window.more {
            after(context.now - self.held_since(window.origin(0), context))
        } else if wide {
            Flush::All
        } else {
            Flush::Nothing
        };
        batcher.expect_raw_bytes(window.bytes.len());
        let mut time_parser = TimeParser::default();
        let charset = self.record_format.charset();
        let parse = |bytes| {
            let bytes = without_leading_nuls(bytes, charset);
            let line = if charset.is_utf8() {
                L::parse(bytes, &mut time_parser)
            } else {
                Line::decoded(bytes, charset)
            };
            Line {
                partial: line.partial || window.cut,
                ..line
            }
        };
        let mut write = self.record_format.writer();
        let emit = |line: &Line| {
            write(
                batcher,
                split_characters.mend(line).as_ref().unwrap_or(line),
            );
            !batcher.is_full()
        };
        Framer::new(&self.multiline, emit).in_charset(charset).run(
            &window.bytes,
            parse,
            always,
            if_stuck,
        )
    }

    fn position(&self) -> Value {
        let mut position = json!({"path": self.path, "files": self.files.checkpoints()});
        if !self.split_characters.is_empty() {
            position["splitCharacters"] = json!(self.split_characters);
        }
        position
    }

    fn held_since(&self, origin: GenerationOffset, context: &SourceContext) -> Instant {
        self.held
            .filter(|held| held.origin == origin)
            .map_or(context.now, |held| held.since)
    }
}

/// Leaves out the NULs that a truncation or a crash has left before a line.
fn without_leading_nuls(line: &[u8], charset: Charset) -> &[u8] {
    match line.iter().take_while(|byte| **byte == 0).count() {
        0 => line,
        nuls => &line[nuls - nuls % charset.newline().len()..],
    }
}

impl<L: RecordFormat> Source for FileSource<L> {
    fn poll(&mut self, context: &SourceContext) -> anyhow::Result<Backlog> {
        self.files.refresh(context);
        let backlog = self.files.backlog();
        let unchanged = |held: HeldTail| {
            held.bytes == backlog.bytes && context.now - held.checked < STACK_TRACE_TIMEOUT
        };
        if !self.record_format.is_ready(context)
            || !context.closing && self.held.is_some_and(unchanged)
        {
            return Ok(Backlog::default());
        }
        // A deleted file would go with the process, so at the end it is read at any cost.
        let last_chance = context.closing && backlog.orphaned_bytes > 0;
        Ok(Backlog {
            blocked: self.files.waits_for_gzip_reader(context.now) && !last_chance,
            ended: self.files.is_gone() && self.record_format.is_over(),
            ..backlog
        })
    }

    fn read(&mut self, batcher: &mut Batcher, context: &SourceContext) -> anyhow::Result<bool> {
        let mut window =
            self.files
                .window(WINDOW_BYTES.min(batcher.free_bytes()), false, context)?;
        let mut split_characters = self.split_characters.clone();
        let mut consumed = self.frame(&window, false, &mut split_characters, batcher, context);
        if consumed == 0 && window.more {
            window = self.files.window(WIDE_WINDOW_BYTES, true, context)?;
            consumed = self.frame(&window, true, &mut split_characters, batcher, context);
        }
        let advances = window.advances(consumed);
        let taken: u64 = advances.iter().map(|advance| advance.bytes as u64).sum();
        let left = self.files.backlog().bytes.saturating_sub(taken);
        let more = window.more || batcher.is_full() && left > 0;
        let origin = window.origin(consumed);
        let held = HeldTail {
            origin,
            bytes: left,
            since: self.held_since(origin, context),
            checked: context.now,
        };
        let held = if !more && left > 0 { Some(held) } else { None };
        self.pending = Some(PendingRead {
            advances,
            held,
            split_characters,
        });
        Ok(more)
    }

    fn commit(&mut self) -> Option<Value> {
        let read = self.pending.take()?;
        self.held = read.held;
        self.split_characters = read.split_characters;
        self.files.advance(&read.advances);
        let moved = read.advances.iter().any(Advance::moves);
        moved.then(|| self.position())
    }

    fn rewind(&mut self) {
        self.pending = None;
    }

    fn take_unsaved_position(&mut self) -> Option<Value> {
        self.files.take_unsaved().then(|| self.position())
    }
}
