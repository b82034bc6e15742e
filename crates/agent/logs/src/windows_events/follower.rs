//! Follows one channel on a thread of its own, so that a slow Event Log holds up no other source.

use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use super::xml::WindowsEvent;
use super::{Bookmark, Channel, PAGE, RenderedEvent};

/// A follower waits this long for an event before it looks whether its source still exists.
const IDLE: Duration = Duration::from_secs(5);

/// What a follower tells its source.
pub enum Update {
    Event(Box<(WindowsEvent, RenderedEvent)>),
    /// The channel wrapped before this many events were read.
    Overwritten(u64),
    Damaged {
        xml: String,
        error: String,
    },
    /// Every event so far has been passed on.
    CaughtUp,
    /// The follower will subscribe again, and go on where it was.
    Failed(String),
}

struct Follower<C> {
    channel: C,
    /// The last event that was passed on.
    last: Option<Bookmark>,
    updates: SyncSender<Update>,
}

/// Starts to follow `channel` after `bookmark`. The thread ends once the receiver is dropped.
pub fn start(channel: impl Channel, bookmark: Option<Bookmark>) -> Receiver<Update> {
    let (updates, receiver) = mpsc::sync_channel(PAGE);
    let failures = updates.clone();
    let mut follower = Follower {
        channel,
        last: bookmark,
        updates,
    };
    let follow = move || {
        while let Err(error) = follower.follow()
            && follower.send(Update::Failed(format!("{error:#}")))
        {
            follower.channel.wait(IDLE);
        }
    };
    if let Err(error) = thread::Builder::new().name("channel".into()).spawn(follow) {
        let _ = failures.send(Update::Failed(error.to_string()));
    }
    receiver
}

impl<C: Channel> Follower<C> {
    fn send(&self, update: Update) -> bool {
        self.updates.send(update).is_ok()
    }

    /// Passes on events until the subscription fails or the source has gone.
    fn follow(&mut self) -> anyhow::Result<()> {
        let after = self.resume_after()?;
        self.channel.subscribe(after)?;
        let mut damaged = 0;
        loop {
            let Some(rendered) = self.channel.next_event()? else {
                if !self.send(Update::CaughtUp) {
                    return Ok(());
                }
                self.channel.wait(IDLE);
                continue;
            };
            let update = match WindowsEvent::parse(&rendered.xml) {
                Ok(event) => {
                    let bookmark = event.bookmark();
                    let accounted_for = std::mem::take(&mut damaged) + 1;
                    let missed = self.last.as_ref().map_or(0, |last| {
                        (bookmark.record.saturating_sub(last.record)).saturating_sub(accounted_for)
                    });
                    if missed > 0 {
                        self.send(Update::Overwritten(missed));
                    }
                    self.last = Some(bookmark);
                    Update::Event(Box::new((event, rendered)))
                }
                Err(error) => {
                    damaged += 1;
                    Update::Damaged {
                        xml: rendered.xml,
                        error: error.to_string(),
                    }
                }
            };
            if !self.send(update) {
                return Ok(());
            }
        }
    }

    /// Returns the record to subscribe after, or `None` to start at the oldest. Windows takes any
    /// record of that number for the bookmark, even in a channel that has since been cleared.
    fn resume_after(&mut self) -> anyhow::Result<Option<u64>> {
        let Some(last) = self.last.clone() else {
            return Ok(None);
        };
        let first = self.channel.first_from(last.record)?;
        match first.map(|first| WindowsEvent::parse(&first.xml).map(|event| event.bookmark())) {
            Some(Ok(first)) if first == last => Ok(Some(last.record)),
            Some(Err(_)) => Ok(Some(last.record)),
            // The channel has wrapped, and the gap is counted when its oldest event is read.
            Some(Ok(first)) if first.record > last.record => Ok(None),
            _ => {
                self.last = None;
                Ok(None)
            }
        }
    }
}
