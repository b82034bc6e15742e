//! The systemd journal, read from its files.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::delivery::batcher::Batcher;
use joiner_agent_base::delivery::escaped::Escaped;
use joiner_agent_base::delivery::source::{Backlog, DamagedEntries, Source, SourceContext};
use joiner_agent_base::host::Host;
use sdjournal::{EntryRef, Journal, JournalConfig, SdJournalError};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use walkdir::WalkDir;

use crate::routes::Route;
use crate::routes::destination::Destinations;
use crate::routes::journal::write_entry;
use crate::routes::origin::Origin;
use crate::routes::writer::RouteWriter;
use crate::rules::LogRules;

const RUNTIME_UNITS: [&str; 3] = ["kubelet.service", "containerd.service", "docker.service"];
const MAX_ENTRIES_A_TURN: usize = 4000;
const MAX_FIELD_BYTES: usize = 4 << 20;
/// The journal is read this often even if it looks unchanged, because journald writes through a
/// memory map, which need not move a file's modification time.
const REREAD: Duration = Duration::from_secs(30);
/// The journal is polled less often than files are, because opening it costs more.
const PAUSE: Duration = Duration::from_secs(1);
/// Reading starts this many microseconds before the position, or more if the clock has been set
/// back.
const OVERLAP: u64 = 1_000_000;
const OVERLAP_AFTER_STEP: u64 = 600_000_000;

/// Which entries of the journal a source ships, and where to.
#[derive(Clone, Debug)]
pub enum JournalInput {
    /// The entries of the kubelet and of the container runtime go to a stream for each.
    Dataplane,
    /// The entries that syslog would write to `/var/log/{dmesg,messages,secure}` go to a stream for
    /// each.
    Host,
    /// The entries of these units go to one destination. An empty list means all units.
    Units {
        units: Vec<String>,
        max_priority: u8,
        destination: Arc<Destination>,
    },
    /// A route picks the entries, and says where they go.
    Route(Arc<Route>),
}

/// The last acknowledged entry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JournalPosition {
    boot: String,
    monotonic: u64,
    sequence: u64,
    realtime: u64,
}

impl JournalPosition {
    fn of(entry: &EntryRef) -> Self {
        let boot = format!("{:032x}", u128::from_be_bytes(entry.boot_id()));
        Self {
            boot,
            monotonic: entry.monotonic_usec(),
            sequence: entry.seqnum(),
            realtime: entry.realtime_usec(),
        }
    }

    /// Orders two entries. Within one boot the monotonic clock decides, because the wall clock can
    /// be set back.
    fn is_after(&self, other: &Self) -> bool {
        if self.boot == other.boot {
            (self.monotonic, self.sequence) > (other.monotonic, other.sequence)
        } else {
            self.realtime > other.realtime
        }
    }
}

/// The entries of one [`JournalInput`], as a source for the collector.
pub struct JournalSource {
    host: Host,
    input: JournalInput,
    rules: LogRules,
    position: Option<JournalPosition>,
    damage: DamagedEntries,
    routed_to: Destinations,
    caught_up: Option<CaughtUp>,
    pending: Option<(Option<JournalPosition>, Option<CaughtUp>)>,
}

/// The files' latest modification time when they were last read to their end, and when that was.
type CaughtUp = (SystemTime, Instant);

fn folders(host: &Host) -> [PathBuf; 2] {
    ["/var/log/journal", "/run/log/journal"].map(|folder| host.path(folder))
}

/// Returns when the node's journal was last written, if the node has one.
pub fn last_modified(host: &Host) -> Option<SystemTime> {
    let files = folders(host)
        .into_iter()
        .flat_map(|folder| WalkDir::new(folder).max_depth(2))
        .flatten();
    let journals = files.filter(|file| {
        file.path()
            .extension()
            .is_some_and(|end| end == "journal" || end == "journal~")
    });
    journals
        .filter_map(|file| file.metadata().ok()?.modified().ok())
        .max()
}

impl JournalSource {
    pub fn new(
        host: Host,
        input: JournalInput,
        rules: LogRules,
        position: Option<JournalPosition>,
    ) -> Self {
        Self {
            host,
            input,
            rules,
            position,
            damage: DamagedEntries::default(),
            routed_to: Destinations::default(),
            caught_up: None,
            pending: None,
        }
    }

    fn entries(
        &self,
        now_millis: i64,
    ) -> sdjournal::Result<impl Iterator<Item = sdjournal::Result<EntryRef>> + use<>> {
        let config = JournalConfig {
            include_journal_tilde: true,
            max_decompressed_bytes: MAX_FIELD_BYTES,
            max_fields_per_entry: 1100,
            ..Default::default()
        };
        let mut query = Journal::open_dirs_with_config(&folders(&self.host), config)?.query();
        if let Some(JournalPosition { realtime, .. }) = self.position {
            let now = now_millis.unsigned_abs() * 1000;
            let stepped = realtime > now + OVERLAP;
            query.since_realtime(if stepped {
                now.saturating_sub(OVERLAP_AFTER_STEP)
            } else {
                realtime.saturating_sub(OVERLAP)
            });
        }
        query.iter()
    }

    fn destinations(&self, entry: &EntryRef) -> Vec<Arc<Destination>> {
        let field = |name| entry.get(name).and_then(|value| str::from_utf8(value).ok());
        let number = |name| field(name)?.parse::<u8>().ok();
        let node = &self.host.node;
        let unit = field("_SYSTEMD_UNIT").unwrap_or_default();
        match &self.input {
            JournalInput::Dataplane if RUNTIME_UNITS.contains(&unit) => {
                vec![Destination::new(
                    &self.host.group("dataplane"),
                    &format!("{node}-dataplane.systemd.{unit}"),
                )]
            }
            JournalInput::Host => {
                let priority = number("PRIORITY");
                let facility = number("SYSLOG_FACILITY");
                let streams = [
                    ("dmesg", field("_TRANSPORT") == Some("kernel")),
                    (
                        "messages",
                        matches!(priority, Some(0..=6)) && !matches!(facility, Some(2 | 9 | 10)),
                    ),
                    ("secure", facility == Some(10)),
                ];
                let destination = |(name, _)| {
                    Destination::new(&self.host.group("host"), &format!("{node}.host.{name}"))
                };
                streams
                    .into_iter()
                    .filter(|(_, applies)| *applies)
                    .map(destination)
                    .collect()
            }
            JournalInput::Units {
                units,
                max_priority,
                destination,
            } => {
                let named = units.is_empty()
                    || units
                        .iter()
                        .any(|name| name == unit || unit.strip_suffix(".service") == Some(name));
                let severe = number("PRIORITY").is_none_or(|priority| priority <= *max_priority);
                if named && severe {
                    vec![destination.clone()]
                } else {
                    Vec::new()
                }
            }
            JournalInput::Dataplane | JournalInput::Route(_) => Vec::new(),
        }
    }

    fn write(&self, entry: &EntryRef, suffix: &Escaped, batcher: &mut Batcher) {
        let text = |name| entry.get(name).map(String::from_utf8_lossy);
        let keys: &[_] = match self.input {
            JournalInput::Host => &[
                ("host", "_HOSTNAME"),
                ("ident", "SYSLOG_IDENTIFIER"),
                ("pid", "SYSLOG_PID"),
            ],
            _ => &[("hostname", "_HOSTNAME"), ("systemd_unit", "_SYSTEMD_UNIT")],
        };
        for destination in self.destinations(entry) {
            let message = text("MESSAGE").unwrap_or_default();
            let Some(message) = self.rules.apply(&message) else {
                batcher.filtered += 1;
                return;
            };
            let fields = keys
                .iter()
                .filter_map(|(key, name)| Some((*key, text(name)?)))
                .collect();
            batcher.push_object(
                &destination,
                (entry.realtime_usec() / 1000) as i64,
                fields,
                ("message", &message),
                suffix,
            );
        }
    }
}

impl Source for JournalSource {
    /// Reports a backlog of one byte if there may be new entries, since the real size is not known
    /// without reading them.
    fn poll(&mut self, context: &SourceContext) -> anyhow::Result<Backlog> {
        if !context.closing
            && self
                .caught_up
                .is_some_and(|(_, at)| context.now - at < PAUSE)
        {
            return Ok(Backlog::default());
        }
        let has_changed = |modified| {
            self.caught_up
                .is_none_or(|(then, at)| then != modified || context.now - at >= REREAD)
        };
        Ok(Backlog::of(
            last_modified(&self.host)
                .is_some_and(|modified| context.closing || has_changed(modified))
                .into(),
        ))
    }

    fn read(&mut self, batcher: &mut Batcher, context: &SourceContext) -> anyhow::Result<bool> {
        let modified = last_modified(&self.host);
        let suffix = Escaped::members(&self.host.instance);
        let mut reached = self.position.clone();
        let mut count = 0;
        let mut more = false;
        let mut routed_to = std::mem::take(&mut self.routed_to);
        let mut routed = match &self.input {
            JournalInput::Route(route) => route.entry.journal.as_ref().map(|selector| {
                let writer = RouteWriter::new(route, Origin::default(), &mut routed_to);
                (writer, selector)
            }),
            _ => None,
        };
        for entry in self.entries(batcher.now())? {
            let entry = match entry {
                Ok(entry) => entry,
                // journald is in the middle of writing it.
                Err(SdJournalError::Transient { .. }) => break,
                Err(error) => {
                    self.damage.report(
                        &error.to_string(),
                        format_args!("the journal is damaged: {error}"),
                        context.status,
                    );
                    continue;
                }
            };
            let entry_position = JournalPosition::of(&entry);
            if self
                .position
                .as_ref()
                .is_some_and(|position| !entry_position.is_after(position))
            {
                continue;
            }
            more = batcher.is_full() || count == MAX_ENTRIES_A_TURN;
            if more {
                break;
            }
            match &mut routed {
                Some((writer, selector)) => {
                    write_entry(writer, batcher, &entry, selector, &self.rules);
                }
                None => self.write(&entry, &suffix, batcher),
            }
            count += 1;
            reached = reached
                .filter(|reached| !entry_position.is_after(reached))
                .or(Some(entry_position));
        }
        drop(routed);
        self.routed_to = routed_to;
        let reached = if count > 0 { reached } else { None };
        let caught_up = if more {
            None
        } else {
            modified.map(|time| (time, context.now))
        };
        self.pending = Some((reached, caught_up));
        Ok(more)
    }

    fn commit(&mut self) -> Option<Value> {
        let (reached, caught_up) = self.pending.take()?;
        self.caught_up = caught_up;
        Some(json!(self.position.insert(reached?)))
    }
}
