//! The plain files that routes read. Each file is a source for each of its routes.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use joiner_agent_base::delivery::batcher::Batcher;
use joiner_agent_base::delivery::collector::{Discovery, Sources};
use joiner_agent_base::delivery::source::SourceContext;
use joiner_agent_base::host::Host;

use super::Route;
use super::destination::Destinations;
use super::origin::Origin;
use super::writer::{Event, RouteWriter};
use crate::files::line::{Line, TimeParser};
use crate::files::listing::LogFiles;
use crate::files::pool::FilePool;
use crate::files::source::{FilePosition, FileSource, RecordFormat};
use crate::rules::LogRules;

const RELIST: Duration = Duration::from_secs(2);

/// Adds a source to the collector for each file of one route.
pub struct RoutedFileDiscovery {
    host: Host,
    route: Arc<Route>,
    rules: LogRules,
    pool: FilePool,
    listed: Option<Instant>,
    /// The listing that begins the last flush has been made.
    closing: bool,
}

impl RoutedFileDiscovery {
    pub fn new(host: Host, route: Arc<Route>, rules: LogRules, pool: FilePool) -> Self {
        Self {
            host,
            route,
            rules,
            pool,
            listed: None,
            closing: false,
        }
    }

    /// Adds the logs that only a checkpoint still knows of, so that what they had not sent is
    /// counted as lost.
    fn add_vanished(&self, sources: &mut Sources, now: Instant) {
        let prefix = self.route.key("file/");
        let stored = |key: &str| {
            let on_node = key.strip_prefix(&prefix)?.to_owned();
            let path = sources.checkpoints.get::<FilePosition>(key)?.path?;
            (!path.exists()).then_some((on_node, path))
        };
        let vanished: Vec<_> = sources.checkpoints.keys().filter_map(stored).collect();
        for (on_node, path) in vanished {
            self.add(on_node, path, sources, now);
        }
    }

    fn add(&self, on_node: String, path: PathBuf, sources: &mut Sources, now: Instant) {
        let key = self.route.key(&format!("file/{on_node}"));
        let input = self.route.entry.files.as_ref();
        let excluded = input.is_some_and(|input| input.exclude.0.is_match(&on_node));
        if excluded || sources.has(&key) {
            return;
        }
        let record_format = RoutedFile {
            route: self.route.clone(),
            rules: self.rules.clone(),
            path: path.clone(),
            on_node,
            destinations: Destinations::default(),
        };
        let source = FileSource::new(
            LogFiles::File(path),
            sources.checkpoints.get(&key).unwrap_or_default(),
            record_format,
            self.route.multiline.clone(),
            self.pool.clone(),
            now,
        );
        sources.add(key, source, now);
    }
}

impl Discovery for RoutedFileDiscovery {
    fn discover(&mut self, sources: &mut Sources, context: &SourceContext) {
        let starts_closing = context.closing && !std::mem::replace(&mut self.closing, true);
        if !starts_closing && self.listed.is_some_and(|at| context.now - at < RELIST) {
            return;
        }
        if self.listed.replace(context.now).is_none() {
            self.add_vanished(sources, context.now);
        }
        let name = &self.route.entry.name;
        for pattern in &self.route.paths {
            match pattern.live_paths() {
                Ok(paths) => {
                    for (named, path) in paths {
                        self.add(path_on_node(&self.host, &named), path, sources, context.now);
                    }
                }
                Err(error) => context.status.report_problem(
                    &self.route.key("files"),
                    format_args!("cannot list files for the route {name}: {error}"),
                ),
            }
        }
    }
}

/// Undoes [`Host::path`].
fn path_on_node(host: &Host, path: &Path) -> String {
    let (drive, separator) = if host.windows {
        ("C:", "\\")
    } else {
        ("", "/")
    };
    let Ok(relative) = path.strip_prefix(&host.root) else {
        return path.to_string_lossy().replace('/', separator);
    };
    relative.iter().fold(drive.to_owned(), |path, part| {
        path + separator + &part.to_string_lossy()
    })
}

struct RoutedFile {
    route: Arc<Route>,
    rules: LogRules,
    path: PathBuf,
    on_node: String,
    destinations: Destinations,
}

impl RecordFormat for RoutedFile {
    fn parse<'a>(bytes: &'a [u8], _: &mut TimeParser) -> Line<'a> {
        Line::plain(bytes)
    }

    fn is_over(&self) -> bool {
        !self.path.exists()
    }

    fn writer(&mut self) -> impl FnMut(&mut Batcher, &Line) {
        let origin = Origin::of_file(&self.on_node);
        let mut writer = RouteWriter::new(&self.route, origin, &mut self.destinations);
        let rules = &self.rules;
        move |batcher, line| {
            let text = line.lossy_text();
            let text = rules.redact(&text);
            let event = Event::at(batcher.now());
            writer.write(batcher, event, &text, &[("log", &text)]);
        }
    }
}
