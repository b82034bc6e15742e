//! Recognises the lines of Java, .NET, Node, Python and Go stack traces.

use std::sync::LazyLock;

use regex::bytes::Regex;

const PYTHON_HEADER: &[u8] = b"Traceback (most recent call last):";

fn pattern(text: &str) -> Regex {
    Regex::new(&format!("(?-u){text}")).expect("the patterns below are valid")
}

static HEADLINE: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(Exception|Error|Throwable)\b|panic"));
static PYTHON_ERROR: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[A-Za-z_][\w.]*(: |:?$)"));
static GOROUTINE: LazyLock<Regex> = LazyLock::new(|| pattern(r"^goroutine \d+ .*\]:$"));
static GO_LINE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"^(\t|\[signal |created by |exit status \d|runtime stack:|\.\.\..*frames elided|[^\s]+\(.*\)$|$)",
    )
});

/// What kind of stack trace the lines of a record have been so far.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StackTraceState {
    /// The record is a JSON line, which nothing continues.
    Json,
    /// The record is one line, which is a trace's headline if frames follow.
    Single,
    /// The record is a trace of Java, .NET or Node, whose frames begin with `at`.
    Frames,
    Python,
    /// Python's line with the exception has been seen. A chained exception may follow.
    PythonRaised,
    PythonChained,
    Go,
}

impl StackTraceState {
    pub fn begin(line: &[u8]) -> Self {
        if line.starts_with(b"{") && line.ends_with(b"}") {
            Self::Json
        } else if line.ends_with(PYTHON_HEADER) {
            Self::Python
        } else if line.starts_with(b"panic: ")
            || line.starts_with(b"fatal error: ")
            || is_goroutine(line)
        {
            Self::Go
        } else {
            Self::Single
        }
    }

    /// Returns the state after `line`, if that line belongs to the same trace.
    pub fn next(self, line: &[u8]) -> Option<Self> {
        let trimmed = line.trim_ascii_start();
        let indented = trimmed.len() < line.len();
        let starts = |prefixes: &[&str]| {
            prefixes
                .iter()
                .any(|prefix| trimmed.starts_with(prefix.as_bytes()))
        };
        match self {
            Self::Single if indented && starts(&["at ", "---> "]) => Some(Self::Frames),
            Self::Single | Self::Go if is_goroutine(line) => Some(Self::Go),
            Self::Frames if indented || line == b"}" || starts(&["Caused by: ", "--- End of "]) => {
                Some(Self::Frames)
            }
            Self::Python if indented => Some(Self::Python),
            Self::Python if PYTHON_ERROR.is_match(line) => Some(Self::PythonRaised),
            Self::PythonRaised | Self::PythonChained if line.is_empty() => Some(self),
            Self::PythonRaised
                if starts(&["During handling of the above", "The above exception was"]) =>
            {
                Some(Self::PythonChained)
            }
            Self::PythonChained if line == PYTHON_HEADER => Some(Self::Python),
            Self::Go if GO_LINE.is_match(line) => Some(Self::Go),
            _ => None,
        }
    }

    /// Says whether another line is likely enough to be worth waiting for.
    pub fn expects_more(self, text: &[u8]) -> bool {
        match self {
            Self::Json => false,
            Self::Single => HEADLINE.is_match(text),
            _ => true,
        }
    }
}

fn is_goroutine(line: &[u8]) -> bool {
    line.starts_with(b"goroutine ") && GOROUTINE.is_match(line)
}
