//! What the collector needs of anything that yields logs.
//!
//! A source is its own buffer. It is read from its acknowledged position each time, so a failed call costs no memory.

use std::collections::HashSet;
use std::fmt::Display;
use std::time::Instant;

use serde_json::Value;

use super::batch::Batcher;
use crate::status::AgentStatus;

pub trait Source: Send {
    /// Looks for news. Called several times a second, so it must be cheap.
    fn poll(&mut self, context: &SourceContext) -> anyhow::Result<Backlog>;

    /// Packs what follows the acknowledged position, until the packer is full. Returns whether more is left.
    fn read(&mut self, batcher: &mut Batcher, context: &SourceContext) -> anyhow::Result<bool>;

    /// Moves the position past the last `read`, and returns it if it is to be stored.
    fn commit(&mut self) -> Option<Value>;

    /// The last `read` was not delivered and will be repeated.
    fn rewind(&mut self) {}
}

#[derive(Clone, Copy)]
pub struct SourceContext<'a> {
    pub now: Instant,
    /// The agent is stopping, so nothing should wait for its continuation.
    pub closing: bool,
    pub status: &'a AgentStatus,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Backlog {
    /// Roughly how much can be read now.
    pub bytes: u64,
    /// Of those, the bytes that only this process still holds.
    pub orphaned_bytes: u64,
    /// The oldest of the backlog will soon be overwritten or deleted.
    pub at_risk: bool,
    /// Not worth spooling while its group is refused: it would stand in the way of the logs behind it.
    pub expendable: bool,
    /// There will never be more.
    pub ended: bool,
}

impl Backlog {
    pub fn of(bytes: u64) -> Self {
        Self { bytes, ..Self::default() }
    }
}

/// Counts damaged entries once, although reads overlap and are repeated.
#[derive(Default)]
pub struct Damage(HashSet<u64>);

impl Damage {
    const REMEMBERED: usize = 4096;

    pub fn report(&mut self, identity: &str, detail: impl Display, status: &AgentStatus) {
        if self.0.len() >= Self::REMEMBERED {
            self.0.clear();
        }
        if self.0.insert(xxhash_rust::xxh3::xxh3_64(identity.as_bytes())) {
            status.dropped("unreadable", 1, detail);
        }
    }
}
