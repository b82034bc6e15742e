//! Windows event channels. Only `api` calls Windows; the bookmark and the records are worked out
//! here, and `follower` keeps the subscription.

#[cfg(windows)]
pub mod api;
mod follower;
pub mod xml;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::delivery::batcher::Batcher;
use joiner_agent_base::delivery::escaped::Escaped;
use joiner_agent_base::delivery::source::{Backlog, DamagedEntries, Source, SourceContext};
use joiner_agent_base::status::DropReason;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::follower::Update;
use self::xml::WindowsEvent;
use crate::rules::LogRules;

/// The names of levels 1 to 5.
pub const LEVELS: [&str; 5] = ["CRITICAL", "ERROR", "WARNING", "INFORMATION", "VERBOSE"];
/// A source holds this many unacknowledged events, and its follower reads as many ahead.
const PAGE: usize = 250;

/// Which events of one channel are shipped, in which format, and where to.
#[derive(Clone, Debug)]
pub struct ChannelInput {
    pub channel: String,
    pub destination: Arc<Destination>,
    /// An empty list of levels or of ids means all.
    pub levels: Vec<u8>,
    pub ids: Vec<u16>,
    pub format: EventFormat,
    pub rules: LogRules,
}

/// How an event is written as a log message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EventFormat {
    /// The message has the keys of Fluent Bit's record.
    Json,
    Xml,
    Text,
}

/// An event as Windows renders it.
#[derive(Clone, Debug)]
pub struct RenderedEvent {
    pub xml: String,
    /// This is empty if the event's provider has no text for it.
    pub message: String,
}

/// Reads an event channel. It is a trait so that everything else can be tested without Windows.
pub trait Channel: Send + 'static {
    /// Returns the oldest event whose record number is `record` or higher.
    fn first_from(&mut self, record: u64) -> anyhow::Result<Option<RenderedEvent>>;

    /// Subscribes to the events after this record number, or to all.
    fn subscribe(&mut self, after: Option<u64>) -> anyhow::Result<()>;

    /// Returns the subscription's next event, if it has one now.
    fn next_event(&mut self) -> anyhow::Result<Option<RenderedEvent>>;

    /// Blocks until the subscription may have an event, or for at most this long.
    fn wait(&mut self, longest: Duration);
}

/// The last acknowledged event. Clearing a channel restarts its record numbers, and the time shows
/// when that has happened.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bookmark {
    record: u64,
    time: jiff::Timestamp,
}

/// One event channel as a source for the collector.
pub struct ChannelSource {
    input: ChannelInput,
    suffix: Escaped,
    updates: Receiver<Update>,
    unacknowledged: VecDeque<Box<(WindowsEvent, RenderedEvent)>>,
    /// The number of events that the last read took.
    taken: usize,
    /// The follower has more to pass on than the source has got.
    behind: bool,
    damage: DamagedEntries,
}

impl ChannelSource {
    pub fn new(
        channel: impl Channel,
        input: ChannelInput,
        suffix: Escaped,
        bookmark: Option<Bookmark>,
    ) -> Self {
        Self {
            input,
            suffix,
            updates: follower::start(channel, bookmark),
            unacknowledged: VecDeque::new(),
            taken: 0,
            behind: true,
            damage: DamagedEntries::default(),
        }
    }

    fn receive(&mut self, update: Update, context: &SourceContext) {
        let status = context.status;
        let channel = &self.input.channel;
        self.behind = !matches!(update, Update::CaughtUp | Update::Failed(_));
        match update {
            Update::Event(event) => self.unacknowledged.push_back(event),
            Update::Overwritten(count) => status.dropped(
                DropReason::Overwritten,
                count,
                format_args!("the channel {channel} wrapped"),
            ),
            Update::Damaged { xml, error } => self.damage.report(
                &xml,
                format_args!("an event of the channel {channel} is damaged: {error}"),
                status,
            ),
            Update::CaughtUp => status.resolve_problem(&format!("channel/{channel}")),
            Update::Failed(error) => status.report_problem(
                &format!("channel/{channel}"),
                format_args!("cannot read channel/{channel}, and will try again: {error}"),
            ),
        }
    }

    fn write(&self, event: &WindowsEvent, rendered: &RenderedEvent, batcher: &mut Batcher) {
        let ChannelInput {
            destination,
            levels,
            ids,
            format,
            rules,
            ..
        } = &self.input;
        let wanted = (levels.is_empty() || levels.contains(&event.level()))
            && (ids.is_empty() || ids.contains(&event.id()));
        if !wanted {
            batcher.filtered += 1;
            return;
        }
        // The kubelet and kube-proxy register no message text: their line is the event's only
        // insert.
        let message = if rendered.message.is_empty() {
            event.inserts().join(" ")
        } else {
            rendered.message.clone()
        };
        let Some(message) = rules.apply(&message) else {
            batcher.filtered += 1;
            return;
        };
        let millis = event.bookmark().time.as_millisecond();
        let text = match format {
            EventFormat::Json => {
                return batcher.push_object(
                    destination,
                    millis,
                    event.fields(rules),
                    ("Message", &message),
                    &self.suffix,
                );
            }
            EventFormat::Xml => rules
                .redact(&xml::with_message(&rendered.xml, &message))
                .into_owned(),
            EventFormat::Text => event.text(&message),
        };
        batcher.push_split(
            destination,
            millis,
            &text,
            &Escaped::default(),
            &str::to_owned,
        );
    }
}

impl Source for ChannelSource {
    fn poll(&mut self, context: &SourceContext) -> anyhow::Result<Backlog> {
        while self.unacknowledged.len() < PAGE
            && let Ok(update) = self.updates.try_recv()
        {
            self.receive(update, context);
        }
        let bytes: usize = (self.unacknowledged.iter())
            .map(|event| event.1.xml.len())
            .sum();
        // The last flush must not end before the follower has caught up.
        let blocked = self.behind && bytes == 0;
        Ok(Backlog {
            blocked,
            ..Backlog::of(bytes as u64 + u64::from(blocked))
        })
    }

    fn read(&mut self, batcher: &mut Batcher, _: &SourceContext) -> anyhow::Result<bool> {
        let mut taken = 0;
        for event in &self.unacknowledged {
            if batcher.is_full() {
                break;
            }
            self.write(&event.0, &event.1, batcher);
            taken += 1;
        }
        self.taken = taken;
        Ok(self.behind || taken < self.unacknowledged.len())
    }

    fn commit(&mut self) -> Option<Value> {
        let taken = std::mem::take(&mut self.taken);
        let last = self.unacknowledged.drain(..taken).next_back()?;
        Some(json!(last.0.bookmark()))
    }
}

#[cfg(test)]
mod tests;
