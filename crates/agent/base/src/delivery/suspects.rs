//! Decides whether an event that CloudWatch calls invalid is really to blame.
//!
//! CloudWatch gives the same error for a bad event and for a fault of its own. So an event is
//! dropped only if it was refused, its stream then accepted another call, and it was then refused
//! on its own several times more.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::batch::{Batch, Stream};

/// If CloudWatch refuses every second call at random, one good event in 256 that is refused on its
/// own is then taken for bad.
const CONFIRMATIONS: u32 = 8;
const FORGET_AFTER: Duration = Duration::from_secs(600);

/// Counts the accepted calls of each stream that has had a batch called invalid.
#[derive(Default)]
pub struct Acceptances(HashMap<Stream, (u64, Instant)>);

impl Acceptances {
    /// Returns the stream's count, and goes on counting for a while.
    pub fn watch(&mut self, stream: &Stream, now: Instant) -> u64 {
        let (count, asked) = self.0.entry(stream.clone()).or_insert((0, now));
        *asked = now;
        *count
    }

    pub fn count(&mut self, stream: &Stream) {
        if let Some((count, _)) = self.0.get_mut(stream) {
            *count += 1;
        }
    }

    pub fn forget_old(&mut self, now: Instant) {
        self.0.retain(|_, (_, asked)| now - *asked < FORGET_AFTER);
    }
}

/// What one more refusal says about an event.
#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    /// Its stream has accepted nothing since it was first refused, so the fault may be CloudWatch's.
    Unknown,
    Likely,
    Bad,
}

struct Suspect {
    /// Its stream's count of accepted calls when it was first refused.
    acceptances: u64,
    confirmations: u32,
}

/// The events of one source that have been refused. They are known by their text, since a read may
/// be repeated and give them another time.
#[derive(Default)]
pub struct Suspects(HashMap<u64, Suspect>);

impl Suspects {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Notes that a batch with this event and one or two others was refused.
    pub fn suspect(&mut self, event: &Batch, acceptances: u64) {
        self.entry(event, acceptances);
    }

    /// Notes that the event was refused on its own.
    pub fn judge(&mut self, event: &Batch, acceptances: u64) -> Verdict {
        let suspect = self.entry(event, acceptances);
        if acceptances <= suspect.acceptances {
            return Verdict::Unknown;
        }
        suspect.confirmations += 1;
        if suspect.confirmations < CONFIRMATIONS {
            Verdict::Likely
        } else {
            Verdict::Bad
        }
    }

    fn entry(&mut self, event: &Batch, acceptances: u64) -> &mut Suspect {
        let seed = xxh3_64(event.destination.to_string().as_bytes());
        let decoded = event.decode().ok().and_then(|mut events| events.pop());
        let text = decoded
            .as_ref()
            .map_or(&event.body[..], |it| it.message.as_bytes());
        self.0
            .entry(xxh3_64_with_seed(text, seed))
            .or_insert(Suspect {
                acceptances,
                confirmations: 0,
            })
    }
}
