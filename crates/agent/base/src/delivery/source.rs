//! What the collector needs of anything that yields logs.
//!
//! A source is its own buffer. It is read from its acknowledged position each time, so a failed
//! call costs no memory.

use std::collections::HashSet;
use std::fmt::Display;
use std::time::Instant;

use serde_json::Value;

use super::batcher::Batcher;
use crate::status::{AgentStatus, DropReason};

/// A container's log, a journal, a queue of metrics, or anything else that yields log events.
pub trait Source: Send {
    /// Looks for new data. It is called several times a second, so it must be cheap.
    fn poll(&mut self, context: &SourceContext) -> anyhow::Result<Backlog>;

    /// Adds what follows the acknowledged position to the batcher, until that is full. Returns
    /// whether more is left.
    fn read(&mut self, batcher: &mut Batcher, context: &SourceContext) -> anyhow::Result<bool>;

    /// Moves the position past the last `read`, and returns it if it is to be stored.
    fn commit(&mut self) -> Option<Value>;

    /// Tells the source that the last `read` was not delivered and will be repeated.
    fn rewind(&mut self) {}

    /// Returns the position if the last `poll` learned something that must outlive a crash, such as
    /// how much of a deleted file is unsent. The collector stores it.
    fn take_unsaved_position(&mut self) -> Option<Value> {
        None
    }
}

/// What the collector tells a source with each call.
#[derive(Clone, Copy)]
pub struct SourceContext<'a> {
    pub now: Instant,
    /// The agent is stopping, so an incomplete record should not wait for its continuation.
    pub closing: bool,
    pub status: &'a AgentStatus,
}

/// What a source has waiting, and how urgent that is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Backlog {
    /// Roughly this many bytes can be read now.
    pub bytes: u64,
    /// This many of those bytes are in deleted files, which exist only while this process holds
    /// them open.
    pub orphaned_bytes: u64,
    /// The source waits for something of its own, so it is neither read nor spooled until a later
    /// poll says otherwise. Its bytes still count as unsent.
    pub blocked: bool,
    /// The oldest part of the backlog will soon be overwritten or deleted.
    pub at_risk: bool,
    /// The backlog is not spooled while its log group is refused, because it would hold up the logs
    /// behind it in the spool.
    pub expendable: bool,
    /// The source will never have more.
    pub ended: bool,
}

impl Backlog {
    pub fn of(bytes: u64) -> Self {
        Self {
            bytes,
            ..Self::default()
        }
    }
}

/// Counts each damaged entry of a source as dropped only once, although reads overlap and are
/// repeated.
#[derive(Default)]
pub struct DamagedEntries(HashSet<u64>);

impl DamagedEntries {
    const REMEMBERED: usize = 4096;

    pub fn report(&mut self, identity: &str, detail: impl Display, status: &AgentStatus) {
        if self.0.len() >= Self::REMEMBERED {
            self.0.clear();
        }
        if self
            .0
            .insert(xxhash_rust::xxh3::xxh3_64(identity.as_bytes()))
        {
            status.dropped(DropReason::Unreadable, 1, detail);
        }
    }
}
