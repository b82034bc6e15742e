//! Who waits after a failed call.
//!
//! Only a stream whose own call has failed ever waits. An error's code cannot be trusted to say who
//! else would fail, and the price of finding out is one call for each stream.
//!
//! The code does say which streams probably wait for the same thing: their group, an action, or the
//! service. Each stream has its own backoff, and those of one scope also share the scope's, so that
//! they probe it one at a time. The first success frees them all.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::batch::Stream;
use super::calls::OVERDUE_AFTER;
use super::retry::Retry;

/// A failure is forgotten after this long without another. That bounds the memory for streams that
/// are gone, and the time for which a stream waits for its turn to probe.
const FORGET_AFTER: Duration = Duration::from_secs(60);
/// Refusals that go on for this long are no passing conflict, and waiting seconds will not end them.
const DENIED_AFTER: Duration = Duration::from_secs(2);

/// Why a call failed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    /// PutLogEvents is throttled or cannot be reached, or there are no credentials.
    Unavailable,
    /// The stream does not exist yet, and this action, which creates it or its group, is throttled
    /// or unavailable.
    Action(&'static str),
    /// IAM or a quota refuses the stream or its group.
    Refused,
    /// CloudWatch objects to the batch itself.
    Invalid,
}

/// What several failing streams may be waiting for.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Scope {
    Group(String),
    Action(&'static str),
    Service,
}

impl Scope {
    fn of(stream: &Stream, failure: Failure) -> Self {
        match failure {
            Failure::Unavailable => Self::Service,
            Failure::Action(action) => Self::Action(action),
            Failure::Refused | Failure::Invalid => Self::Group(stream.group().to_owned()),
        }
    }

    fn longest_pause(&self) -> Duration {
        Duration::from_millis(match self {
            Self::Group(_) => 1000,
            // The quotas for creating are small, and every node of the account shares them.
            Self::Action(_) => 2000,
            // A probe may meet a stream that has a fault of its own, so the next must follow soon.
            Self::Service => 250,
        })
    }
}

struct FailingStream {
    retry: Retry,
    /// This is `None` while the stream is being searched for a bad event.
    scope: Option<Scope>,
    /// CloudWatch has objected to this very stream since its last success. An outage does not
    /// change that.
    refused: bool,
    /// Every call since then has ended in [`Failure::Refused`].
    denied_since: Option<Instant>,
    failed_at: Instant,
}

struct FailingScope {
    retry: Retry,
    /// A probe is in flight, and no other starts until it ends or this time comes.
    probing_until: Option<Instant>,
    failed_at: Instant,
}

/// The backoff of each stream and each scope whose last call failed.
#[derive(Default)]
pub struct Backoffs {
    streams: HashMap<Stream, FailingStream>,
    scopes: HashMap<Scope, FailingScope>,
}

impl Backoffs {
    pub fn is_failing(&self, stream: &Stream) -> bool {
        self.streams.contains_key(stream)
    }

    /// Says whether the stream's trouble is its own or its group's, and so may last for ever.
    pub fn is_refused(&self, stream: &Stream) -> bool {
        self.streams.get(stream).is_some_and(|it| it.refused)
    }

    /// Says whether IAM or a quota has refused the stream more than briefly.
    pub fn is_denied(&self, stream: &Stream, now: Instant) -> bool {
        let since = self.streams.get(stream).and_then(|it| it.denied_since);
        since.is_some_and(|since| now - since >= DENIED_AFTER)
    }

    /// Returns how many of the stream's calls have failed in a row.
    pub fn failures(&self, stream: &Stream) -> u32 {
        self.streams.get(stream).map_or(0, |it| it.retry.failures())
    }

    /// Says whether a call for the stream may start.
    pub fn allows(&self, stream: &Stream, now: Instant) -> bool {
        let Some(failing) = self.streams.get(stream) else {
            return true;
        };
        let scope = failing.scope.as_ref().and_then(|it| self.scopes.get(it));
        failing.retry.allows(now)
            && scope.is_none_or(|scope| {
                scope.retry.allows(now) && scope.probing_until.is_none_or(|until| now >= until)
            })
    }

    /// Notes that a call starts. If the stream is failing, the call is its scope's probe.
    pub fn start(&mut self, stream: &Stream, now: Instant) {
        let scope = self.streams.get(stream).and_then(|it| it.scope.as_ref());
        if let Some(scope) = scope.and_then(|it| self.scopes.get_mut(it)) {
            scope.probing_until = Some(now + OVERDUE_AFTER);
        }
    }

    pub fn succeed(&mut self, stream: &Stream) {
        if let Some(scope) = self.streams.remove(stream).and_then(|it| it.scope) {
            self.scopes.remove(&scope);
        }
        if !self.scopes.is_empty() {
            self.scopes.remove(&Scope::Service);
            self.scopes.remove(&Scope::Group(stream.group().to_owned()));
        }
    }

    pub fn fail(&mut self, stream: &Stream, failure: Failure, now: Instant) {
        let scope = Scope::of(stream, failure);
        let longest = Duration::from_secs(if failure == Failure::Refused { 10 } else { 2 });
        let failing = self.failing_stream(stream, failure, now);
        failing.retry.fail(now, longest);
        failing.scope = Some(scope.clone());
        let longest = scope.longest_pause();
        let failing = self.scopes.entry(scope).or_insert(FailingScope {
            retry: Retry::default(),
            probing_until: None,
            failed_at: now,
        });
        failing.retry.fail(now, longest);
        failing.probing_until = None;
        failing.failed_at = now;
    }

    /// Notes a refusal that brought the search for a bad event a step further. The stream waits for
    /// `pause` only, and holds up no other.
    pub fn search_on(&mut self, stream: &Stream, pause: Duration, now: Instant) {
        let failing = self.failing_stream(stream, Failure::Invalid, now);
        failing.retry.pause_until(now + pause);
        failing.scope = None;
    }

    fn failing_stream(
        &mut self,
        stream: &Stream,
        failure: Failure,
        now: Instant,
    ) -> &mut FailingStream {
        if failure != Failure::Unavailable {
            // The service has answered.
            self.scopes.remove(&Scope::Service);
        }
        let failing = self.streams.entry(stream.clone()).or_insert(FailingStream {
            retry: Retry::default(),
            scope: None,
            refused: false,
            denied_since: None,
            failed_at: now,
        });
        failing.refused |= matches!(failure, Failure::Refused | Failure::Invalid);
        failing.denied_since =
            (failure == Failure::Refused).then(|| failing.denied_since.unwrap_or(now));
        failing.failed_at = now;
        failing
    }

    pub fn forget_old(&mut self, now: Instant) {
        self.streams
            .retain(|_, it| now - it.failed_at < FORGET_AFTER);
        self.scopes
            .retain(|_, it| now - it.failed_at < FORGET_AFTER);
    }
}
