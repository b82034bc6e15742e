//! Windows event channels. Only `api` calls Windows; the bookmark and the records are worked out
//! here.

#[cfg(windows)]
pub mod api;
pub mod xml;

use std::sync::Arc;
use std::time::{Duration, Instant};

use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::delivery::batcher::Batcher;
use joiner_agent_base::delivery::escaped::Escaped;
use joiner_agent_base::delivery::source::{Backlog, DamagedEntries, Source, SourceContext};
use joiner_agent_base::status::DropReason;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::xml::WindowsEvent;
use crate::rules::LogRules;

/// The names of levels 1 to 5.
pub const LEVELS: [&str; 5] = ["CRITICAL", "ERROR", "WARNING", "INFORMATION", "VERBOSE"];
const PAGE: usize = 500;
const PAUSE: Duration = Duration::from_secs(2);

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
pub trait Channel: Send {
    /// Returns up to `limit` events, oldest first, whose record number is `first` or higher.
    fn read(&mut self, first: u64, limit: usize) -> anyhow::Result<Vec<RenderedEvent>>;
}

/// The last acknowledged event. Clearing a channel restarts its record numbers, and the time shows
/// when that has happened.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bookmark {
    record: u64,
    time: jiff::Timestamp,
}

/// One event channel as a source for the collector.
pub struct ChannelSource<C> {
    channel: C,
    input: ChannelInput,
    suffix: Escaped,
    bookmark: Option<Bookmark>,
    caught_up: Option<Instant>,
    pending: Option<(Option<Bookmark>, Option<Instant>)>,
    /// Overwritten events up to this record number have been counted as dropped.
    counted_to: u64,
    damage: DamagedEntries,
}

impl<C: Channel> ChannelSource<C> {
    pub fn new(
        channel: C,
        input: ChannelInput,
        suffix: Escaped,
        bookmark: Option<Bookmark>,
    ) -> Self {
        Self {
            channel,
            input,
            suffix,
            bookmark,
            caught_up: None,
            pending: None,
            counted_to: 0,
            damage: DamagedEntries::default(),
        }
    }

    fn page(
        &mut self,
        first: u64,
        context: &SourceContext,
    ) -> anyhow::Result<(Vec<(WindowsEvent, RenderedEvent)>, bool)> {
        let page = self.channel.read(first, PAGE)?;
        let full = page.len() == PAGE;
        let parse = |rendered: RenderedEvent| {
            let report = |error: &_| {
                let detail = format!(
                    "an event of the channel {} is damaged: {error}",
                    self.input.channel
                );
                self.damage.report(&rendered.xml, detail, context.status);
            };
            WindowsEvent::parse(&rendered.xml)
                .inspect_err(report)
                .ok()
                .map(|event| (event, rendered))
        };
        Ok((page.into_iter().filter_map(parse).collect(), full))
    }

    /// Returns the events after the bookmark, and whether more may follow.
    fn unread(
        &mut self,
        context: &SourceContext,
    ) -> anyhow::Result<(Vec<(WindowsEvent, RenderedEvent)>, bool)> {
        let Some(bookmark) = self.bookmark.clone() else {
            return self.page(0, context);
        };
        let (mut events, full) = self.page(bookmark.record, context)?;
        match events.first().map(|(event, _)| event.bookmark()) {
            Some(first) if first == bookmark => {
                events.remove(0);
            }
            Some(first) if first.record > bookmark.record => {
                let missed =
                    first.record - 1 - bookmark.record.max(self.counted_to).min(first.record - 1);
                if missed > 0 {
                    context.status.dropped(
                        DropReason::Overwritten,
                        missed,
                        format_args!("the channel {} wrapped", self.input.channel),
                    );
                    self.counted_to = first.record - 1;
                }
            }
            _ => {
                self.counted_to = 0;
                return self.page(0, context);
            }
        }
        Ok((events, full))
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

impl<C: Channel> Source for ChannelSource<C> {
    fn poll(&mut self, context: &SourceContext) -> anyhow::Result<Backlog> {
        Ok(Backlog::of(
            (context.closing || self.caught_up.is_none_or(|at| context.now - at >= PAUSE)).into(),
        ))
    }

    fn read(&mut self, batcher: &mut Batcher, context: &SourceContext) -> anyhow::Result<bool> {
        let (events, mut more) = self.unread(context)?;
        let mut reached = None;
        for (event, rendered) in &events {
            if batcher.is_full() {
                more = true;
                break;
            }
            self.write(event, rendered, batcher);
            reached = Some(event.bookmark());
        }
        more &= reached.is_some();
        self.pending = Some((reached, if more { None } else { Some(context.now) }));
        Ok(more)
    }

    fn commit(&mut self) -> Option<Value> {
        let (reached, caught_up) = self.pending.take()?;
        self.caught_up = caught_up;
        Some(json!(self.bookmark.insert(reached?)))
    }
}

#[cfg(test)]
mod tests;
