//! Plain text logs: the node's own, and those that the configuration names.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use joiner_agent_base::config::charset::Charset;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::delivery::batcher::Batcher;
use joiner_agent_base::delivery::collector::{Discovery, Sources};
use joiner_agent_base::delivery::escaped::Escaped;
use joiner_agent_base::delivery::source::SourceContext;
use joiner_agent_base::host::Host;
use regex::Regex;
use serde_json::json;

use super::framing::Multiline;
use super::line::{Line, TimeParser};
use super::listing::{LogFiles, PathGlob};
use super::pool::FilePool;
use super::source::{FilePosition, FileSource, RecordFormat};
use super::timestamps::TimestampFormat;
use crate::rules::LogRules;

const KEY_PREFIX: &str = "file/";
const RELIST: Duration = Duration::from_secs(2);

static SYSLOG: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"^(?:[A-Z][a-z]{2} +[0-9]+ [0-9:]+|[0-9-]+T[^ ]+) ([^ ]+) ([^ \[:]+)(?:\[([0-9]+)\])?: ",
    )
    .expect("it is valid")
});

/// One entry of plain text logs: which files are read, how, and where their records go.
#[derive(Clone, Debug)]
pub struct FileInput {
    pub pattern: PathGlob,
    pub charset: Charset,
    pub group: String,
    pub stream: StreamName,
    pub wrapping: Wrapping,
    pub multiline: Multiline,
    pub timestamps: Option<TimestampFormat>,
    pub rules: LogRules,
}

/// How the log stream of a [`FileInput`] is named.
#[derive(Clone, Debug)]
pub enum StreamName {
    Fixed(String),
    /// Each file has a stream, named by the prefix and then the file's path on the node, with
    /// `separator` between the path's parts.
    ForEachFile {
        prefix: String,
        separator: &'static str,
    },
}

/// What the message of a log event is made of.
#[derive(Clone, Copy, Debug)]
pub enum Wrapping {
    /// The message is the text itself, as the CloudWatch agent sends it.
    None,
    /// The message is `{"log": TEXT}`.
    Log,
    /// The message is an object with `host`, `ident`, `pid` and `message`, parsed from a syslog
    /// line.
    Syslog,
}

/// Adds a source to the collector for each [`FileInput`], or for each of its files.
pub struct PlainFileDiscovery {
    host: Host,
    inputs: Vec<Arc<FileInput>>,
    pool: FilePool,
    listed: Option<Instant>,
    /// The listing that begins the last flush has been made.
    closing: bool,
}

impl PlainFileDiscovery {
    pub fn new(host: Host, inputs: Vec<FileInput>, pool: FilePool) -> Self {
        Self {
            host,
            inputs: inputs.into_iter().map(Arc::new).collect(),
            pool,
            listed: None,
            closing: false,
        }
    }

    fn key(&self, input: &FileInput, listing: &LogFiles, stream: &str) -> String {
        let on_node = listing
            .to_string()
            .replacen(&*self.host.root.to_string_lossy(), "", 1);
        format!(
            "{KEY_PREFIX}{} to {}:{stream}",
            on_node.trim_start_matches(['/', '\\']),
            input.group
        )
    }

    fn stream_of(&self, path: &Path, prefix: &str, separator: &str) -> String {
        let parts = path.strip_prefix(&self.host.root).unwrap_or(path).iter();
        let parts: Vec<_> = parts.map(|part| part.to_string_lossy()).collect();
        format!("{prefix}{}", parts.join(separator))
    }

    /// Adds the logs that only a checkpoint still knows of, so that what they had not sent is
    /// counted as lost.
    fn add_vanished(&self, sources: &mut Sources, now: Instant) {
        let stored = |key: &str| {
            let path = sources.checkpoints.get::<FilePosition>(key)?.path?;
            (!path.exists()).then(|| (key.to_owned(), path))
        };
        let vanished: Vec<_> = (sources.checkpoints.keys())
            .filter(|key| key.starts_with(KEY_PREFIX) && !sources.has(key))
            .filter_map(stored)
            .collect();
        for (key, path) in vanished {
            for input in &self.inputs {
                if let StreamName::ForEachFile { prefix, separator } = &input.stream
                    && let stream = self.stream_of(&path, prefix, separator)
                    && self.key(input, &LogFiles::File(path.clone()), &stream) == key
                {
                    self.add(input, &stream, Some(path.clone()), sources, now);
                }
            }
        }
    }

    fn add(
        &self,
        input: &Arc<FileInput>,
        stream: &str,
        path: Option<PathBuf>,
        sources: &mut Sources,
        now: Instant,
    ) {
        let listing = path
            .clone()
            .map_or_else(|| LogFiles::Glob(input.pattern.clone()), LogFiles::File);
        let key = self.key(input, &listing, stream);
        if !sources.has(&key) {
            let position: FilePosition = sources.checkpoints.get(&key).unwrap_or_default();
            let suffix = match input.wrapping {
                Wrapping::None => Escaped::default(),
                _ => Escaped::members(&self.host.instance),
            };
            let record_format = PlainLog {
                input: input.clone(),
                destination: Destination::new(&input.group, stream),
                suffix,
                path,
            };
            sources.add(
                key,
                FileSource::new(
                    listing,
                    position,
                    record_format,
                    input.multiline.clone(),
                    self.pool.clone(),
                    now,
                ),
                now,
            );
        }
    }
}

impl Discovery for PlainFileDiscovery {
    fn discover(&mut self, sources: &mut Sources, context: &SourceContext) {
        let starts_closing = context.closing && !std::mem::replace(&mut self.closing, true);
        if !starts_closing && self.listed.is_some_and(|at| context.now - at < RELIST) {
            return;
        }
        let first = self.listed.replace(context.now).is_none();
        for input in &self.inputs {
            match &input.stream {
                StreamName::Fixed(stream) => self.add(input, stream, None, sources, context.now),
                StreamName::ForEachFile { prefix, separator } => {
                    let report = |error: &_| {
                        context.status.report_problem(
                            prefix,
                            format_args!("cannot list files for {prefix}: {error}"),
                        )
                    };
                    for (named, path) in input
                        .pattern
                        .live_paths()
                        .inspect_err(report)
                        .unwrap_or_default()
                    {
                        let stream = self.stream_of(&named, prefix, separator);
                        self.add(input, &stream, Some(path), sources, context.now);
                    }
                }
            }
        }
        if first {
            self.add_vanished(sources, context.now);
        }
    }
}

struct PlainLog {
    input: Arc<FileInput>,
    destination: Arc<Destination>,
    suffix: Escaped,
    /// The live file, if this log has a stream for each file.
    path: Option<PathBuf>,
}

impl RecordFormat for PlainLog {
    fn parse<'a>(bytes: &'a [u8], _: &mut TimeParser) -> Line<'a> {
        Line::plain(bytes)
    }

    fn charset(&self) -> Charset {
        self.input.charset
    }

    fn is_over(&self) -> bool {
        self.path.as_deref().is_some_and(|path| !Path::exists(path))
    }

    fn writer(&mut self) -> impl FnMut(&mut Batcher, &Line) {
        let Self {
            input,
            destination,
            suffix,
            ..
        } = &*self;
        move |batcher, line| {
            let text = line.lossy_text();
            let stated = input
                .timestamps
                .as_ref()
                .and_then(|format| format.find(&text, batcher.now()));
            let millis = stated.unwrap_or(batcher.now());
            let Some(text) = input.rules.apply(&text) else {
                batcher.filtered += 1;
                return;
            };
            match input.wrapping {
                Wrapping::None => {
                    batcher.push_split(destination, millis, &text, suffix, &str::to_owned)
                }
                Wrapping::Log => {
                    batcher.push_object(destination, millis, json!({}), ("log", &text), suffix)
                }
                Wrapping::Syslog => {
                    let header = SYSLOG.captures(&text);
                    let field = |(key, index)| Some((key, header.as_ref()?.get(index)?.as_str()));
                    let fields = [("host", 1), ("ident", 2), ("pid", 3)]
                        .into_iter()
                        .filter_map(field)
                        .collect();
                    let message = &text[header.as_ref().map_or(0, |header| header[0].len())..];
                    batcher.push_object(destination, millis, fields, ("message", message), suffix);
                }
            }
        }
    }
}
