//! Joins physical lines into records: first the partial lines of a container runtime into whole
//! lines, and then the lines of a stack trace or another multiline record.
//!
//! Nothing is carried from one window to the next. Records are emitted only up to a point where
//! neither stdout nor stderr has one open, and the rest is read again. So a single offset is all
//! that a checkpoint needs.

use std::sync::Arc;

use joiner_agent_base::config::charset::Charset;
use regex::bytes::Regex;

use super::line::Line;
use super::stack_traces::StackTraceState;
use crate::routes::multiline::LineRules;

const MAX_JOINED_BYTES: usize = 512 << 10;
/// At most this many finished records wait behind an open record of the other stream.
const MAX_WAITING: usize = 2000;
/// A stack trace is written all at once, so output that comes this much later is not part of it.
pub const STACK_TRACE_MILLIS: i64 = 1000;

/// How whole lines are joined into records.
#[derive(Clone, Debug, Default)]
pub enum Multiline {
    #[default]
    None,
    StackTraces,
    /// Lines that do not match belong to the record before.
    StartPattern(Regex),
    /// A route has its own rules.
    Rules(Arc<LineRules>),
}

/// Which of the records that are still open at the end of a window are emitted.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Flush {
    /// None is emitted, because more lines follow and any of them may continue the last.
    Nothing,
    /// Only those that show no sign of going on are emitted.
    Likely,
    /// All are emitted, except a line that lacks its last piece.
    WholeLines,
    All,
}

/// A record that may still grow. `start` and `end` are its offsets in the window.
struct OpenRecord<'a> {
    line: Line<'a>,
    trace: StackTraceState,
    /// The state under [`Multiline::Rules`].
    state: usize,
    start: usize,
    end: usize,
    last_millis: Option<i64>,
}

/// Turns one window of a log into records.
pub struct Framer<'a, E> {
    multiline: &'a Multiline,
    charset: Charset,
    /// This takes a record, and says whether there is room for more.
    emit: E,
    /// The partial line of each stream, stdout first.
    pieces: [Option<OpenRecord<'a>>; 2],
    /// The multiline record of each stream, stdout first.
    records: [Option<OpenRecord<'a>>; 2],
    closed: Vec<OpenRecord<'a>>,
    closed_end: usize,
    consumed: usize,
    room: bool,
}

impl<'a, E: FnMut(&Line) -> bool> Framer<'a, E> {
    pub fn new(multiline: &'a Multiline, emit: E) -> Self {
        Self {
            multiline,
            charset: Charset::default(),
            emit,
            pieces: [None, None],
            records: [None, None],
            closed: Vec::new(),
            closed_end: 0,
            consumed: 0,
            room: true,
        }
    }

    pub fn in_charset(self, charset: Charset) -> Self {
        Self { charset, ..self }
    }

    /// Emits the records of `window`, and returns how many of its bytes they cover.
    ///
    /// At the window's end it flushes as much as `always` says. If nothing has been emitted by
    /// then, it flushes the least that makes progress, up to `if_stuck`.
    pub fn run(
        mut self,
        window: &'a [u8],
        mut parse: impl FnMut(&'a [u8]) -> Line<'a>,
        always: Flush,
        if_stuck: Flush,
    ) -> usize {
        let mut start = 0;
        let width = self.charset.newline().len();
        for newline in self.charset.newlines(window) {
            self.push(parse(&window[start..newline]), start, newline + width);
            start = newline + width;
            if self.closed.len() >= MAX_WAITING {
                self.close(Flush::All);
            }
            self.release(start);
            if !self.room {
                return self.consumed;
            }
        }
        for flush in [Flush::Likely, Flush::WholeLines, Flush::All] {
            if flush <= always || flush <= if_stuck && self.consumed == 0 {
                self.close(flush);
                self.release(start);
            }
        }
        self.consumed
    }

    fn push(&mut self, line: Line<'a>, start: usize, end: usize) {
        let stream = line.stream as usize;
        let last_millis = line.millis;
        let whole = match self.pieces[stream].take() {
            Some(mut open) => {
                open.line.text.to_mut().extend_from_slice(&line.text);
                open.line.partial = line.partial;
                OpenRecord {
                    end,
                    last_millis,
                    ..open
                }
            }
            None => OpenRecord {
                line,
                trace: StackTraceState::Single,
                state: 0,
                start,
                end,
                last_millis,
            },
        };
        let is_over = |other: &mut OpenRecord| {
            let gap = last_millis
                .zip(other.last_millis)
                .map_or(0, |(now, then)| now - then);
            gap > STACK_TRACE_MILLIS || !expects_more(self.multiline, other)
        };
        let other = self.records[1 - stream].take_if(is_over);
        self.finish(other);
        if whole.line.partial {
            self.pieces[stream] = Some(whole);
        } else {
            self.join(whole);
        }
    }

    fn join(&mut self, mut next: OpenRecord<'a>) {
        let slot = &mut self.records[next.line.stream as usize];
        if let Some(open) = slot
            .as_mut()
            .filter(|open| open.line.text.len() < MAX_JOINED_BYTES)
        {
            let continued = match self.multiline {
                Multiline::None => None,
                Multiline::StackTraces => open.trace.next(&next.line.text),
                Multiline::StartPattern(start) => {
                    (!start.is_match(&next.line.text)).then_some(StackTraceState::Single)
                }
                Multiline::Rules(rules) => rules.next(open.state, &next.line.text).map(|state| {
                    open.state = state;
                    StackTraceState::Single
                }),
            };
            if let Some(trace) = continued {
                open.line.text.to_mut().push(b'\n');
                open.line.text.to_mut().extend_from_slice(&next.line.text);
                open.trace = trace;
                open.end = next.end;
                open.last_millis = next.last_millis;
                return;
            }
        }
        match self.multiline {
            Multiline::Rules(rules) => next.state = rules.begin(&next.line.text),
            _ => next.trace = StackTraceState::begin(&next.line.text),
        }
        let previous = slot.replace(next);
        self.finish(previous);
    }

    fn close(&mut self, flush: Flush) {
        for stream in 0..2 {
            let over = |open: &mut OpenRecord| {
                flush >= Flush::WholeLines || !expects_more(self.multiline, open)
            };
            let record = self.records[stream].take_if(over);
            self.finish(record);
            if flush == Flush::All {
                let pieces = self.pieces[stream].take();
                self.finish(pieces);
            }
        }
    }

    fn finish(&mut self, record: Option<OpenRecord<'a>>) {
        if let Some(record) = record {
            self.closed_end = self.closed_end.max(record.end);
            self.closed.push(record);
        }
    }

    /// Emits the closed records, unless an open one began before one of them ended.
    fn release(&mut self, position: usize) {
        let open = self.pieces.iter().chain(&self.records).flatten();
        let cut = open.map(|open| open.start).min().unwrap_or(position);
        if self.closed_end <= cut {
            self.closed.sort_by_key(|record| record.start);
            for record in self.closed.drain(..) {
                self.room = (self.emit)(&record.line);
            }
            self.consumed = cut;
        }
    }
}

fn expects_more(multiline: &Multiline, open: &OpenRecord) -> bool {
    match multiline {
        Multiline::None => false,
        Multiline::StackTraces => open.trace.expects_more(&open.line.text),
        Multiline::StartPattern(_) => true,
        Multiline::Rules(rules) => rules.expects_more(open.state),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(window: &[u8], flush: Flush) -> (Vec<String>, usize) {
        let mut records = Vec::new();
        let emit = |line: &Line| {
            records.push(String::from_utf8_lossy(&line.text).into_owned());
            true
        };
        let consumed = Framer::new(&Multiline::StackTraces, emit).run(
            window,
            |bytes| Line::container(bytes, &mut Default::default()),
            flush,
            flush,
        );
        (records, consumed)
    }

    fn cri(lines: &[&str]) -> String {
        lines
            .iter()
            .map(|line| format!("2026-01-01T00:00:00Z {line}\n"))
            .collect()
    }

    const TRACES: [&str; 6] = [
        "java.lang.IllegalStateException: no\n\tat a.B.c(B.java:1)\nCaused by: \
         java.io.IOException\n\tat a.D.e(D.java:2)\n\t... 3 more",
        "Unhandled exception. System.Exception: no\n ---> System.IO.IOException: x\n   at A.B() \
         in /a.cs:line 1\n   --- End of inner exception stack trace ---\n--- End of stack trace \
         from previous location ---\n   at A.Main()",
        "Error: ENOENT\n    at open (node:fs:1:2)\n    at /app.js:3:4 {\n  code: 'ENOENT'\n}",
        "Traceback (most recent call last):\n  File \"a.py\", line 1, in <module>\n    \
         f()\nKeyError: 'a'\n\nDuring handling of the above exception, another exception \
         occurred:\n\nTraceback (most recent call last):\n  File \"a.py\", line 3, in \
         <module>\nmy.Stop",
        "panic: nil map\n[signal SIGSEGV: segmentation violation]\n\ngoroutine 1 \
         [running]:\nmain.(*T).f(0x1, {0x2, 0x3})\n\t/a.go:5 +0x1d\ncreated by main.main in \
         goroutine 1\n\t/a.go:9 +0x2\nexit status 2",
        "2026/01/01 http: panic serving 10.0.0.1:1: no\ngoroutine 7 \
         [running]:\nnet/http.(*conn).serve.func1()\n\t/server.go:1 +0xb",
    ];

    #[test]
    fn traces_are_joined_across_the_other_stream_wherever_the_window_ends() {
        for trace in TRACES {
            let mut lines = vec!["stderr F before it".to_owned()];
            lines.extend(
                trace
                    .lines()
                    .flat_map(|line| [format!("stderr F {line}"), "stdout F noise".to_owned()]),
            );
            lines.push("stderr F after it".to_owned());
            let log = cri(&lines.iter().map(String::as_str).collect::<Vec<_>>());
            for (end, _) in log.match_indices('\n') {
                let (mut records, consumed) = frame(&log.as_bytes()[..=end], Flush::Likely);
                records.extend(frame(&log.as_bytes()[consumed..], Flush::WholeLines).0);
                assert_eq!(
                    records.iter().filter(|record| *record == "noise").count(),
                    trace.lines().count()
                );
                records.retain(|record| record != "noise");
                assert_eq!(records, ["before it", trace, "after it"]);
            }
        }
    }

    #[test]
    fn pieces_are_joined_by_stream_and_a_missing_one_is_waited_for() {
        let done = cri(&[
            "stdout P a",
            "stderr P x",
            "stdout F b",
            "stderr F y",
            "stdout F",
        ]);
        let log = done.clone() + &cri(&["stdout P c", "stderr F z"]);
        assert_eq!(
            frame(log.as_bytes(), Flush::WholeLines),
            (vec!["ab".into(), "xy".into(), String::new()], done.len())
        );
        assert_eq!(frame(log.as_bytes(), Flush::All).0[3..], ["c", "z"]);
    }

    #[test]
    fn docker_lines_split_characters_and_unframed_lines_all_come_through() {
        let log = [
            br#"{"log":"a","stream":"stdout","time":"2026-01-01T00:00:00Z"}"#.as_slice(),
            br#"{"log":"b\r\n","stream":"stdout","time":"2026-01-01T00:00:00Z"}"#,
            b"2026-01-01T01:00:00+01:00 stdout P caf\xc3",
            b"2026-01-01T01:00:00+01:00 stdout F \xa9 \xff\r",
            b"not a container line\n",
        ];
        assert_eq!(
            frame(&log.join(&b'\n'), Flush::Likely).0,
            ["ab", "café \u{fffd}", "not a container line"]
        );
    }
}
