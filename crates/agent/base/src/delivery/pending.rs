//! A read that is not yet acknowledged, with its batches sorted by stream.

use super::batch::{Batch, BatchSet, Stream};
use super::batcher::repack;
use super::calls::CallId;
use super::suspects::{Suspects, Verdict};

/// What is left of one read. The source's checkpoint moves when nothing is.
pub struct PendingRead {
    pub parts: Vec<Part>,
    /// Some of it has been delivered or spooled, which reading it again would repeat.
    pub has_progressed: bool,
}

impl PendingRead {
    pub fn new(batches: BatchSet) -> Self {
        let mut parts = Vec::<Part>::new();
        for batch in batches {
            let stream = Stream::of(&batch.destination);
            match parts.iter_mut().find(|part| part.stream == stream) {
                Some(part) => part.batches.push_back(batch),
                None => parts.push(Part::new(stream, batch)),
            }
        }
        Self {
            parts,
            has_progressed: false,
        }
    }

    /// Notes that a part has moved on, which frees those that were held back for it.
    pub fn progress(&mut self) {
        self.has_progressed = true;
        self.parts.retain(|part| !part.batches.is_empty());
        self.parts.iter_mut().for_each(|part| part.is_held = false);
    }

    /// Returns the parts that could be sent if their streams allowed it, with their places.
    pub fn waiting(&self) -> impl Iterator<Item = (usize, &Part)> {
        let parts = self.parts.iter().enumerate();
        parts.filter(|(_, part)| part.call.is_none() && !part.is_held)
    }

    pub fn is_in_flight(&self) -> bool {
        self.parts.iter().any(|part| part.call.is_some())
    }

    pub fn bytes(&self) -> usize {
        self.parts.iter().map(Part::bytes).sum()
    }

    pub fn events(&self) -> usize {
        let batches = self.parts.iter().flat_map(|part| &part.batches);
        batches.map(|batch| batch.events).sum()
    }
}

/// How far the search for a bad event has come in a part.
#[derive(Clone, Copy, PartialEq)]
pub enum Search {
    NotNeeded,
    Running,
    /// Every event has been refused on its own, so only later ones can show who is to blame.
    NeedsOtherEvents,
}

/// What became of a batch that CloudWatch called invalid.
pub enum SearchStep {
    /// It was cut in two.
    Split,
    /// It is one event, which may be to blame or not, and is kept.
    Unknown,
    /// It is one event that is probably bad, and is kept for more attempts.
    Likely {
        was_last: bool,
    },
    Dropped {
        events: usize,
    },
}

/// The batches of one read for one stream. They are sent one after the other.
pub struct Part {
    pub stream: Stream,
    pub batches: BatchSet,
    pub call: Option<CallId>,
    /// An earlier read delivered these events already. They wait for the stream that failed then,
    /// so that they are not repeated with each of its retries.
    pub is_held: bool,
    pub search: Search,
    /// The batches before this one are single events that were refused in this round.
    next: usize,
    /// The last event that was accepted. If only refused events are left, it is sent again to show
    /// that the stream works.
    witness: Option<Batch>,
}

impl Part {
    fn new(stream: Stream, batch: Batch) -> Self {
        Self {
            stream,
            batches: [batch].into(),
            call: None,
            is_held: false,
            search: Search::NotNeeded,
            next: 0,
            witness: None,
        }
    }

    pub fn bytes(&self) -> usize {
        self.batches.iter().map(|batch| batch.body.len()).sum()
    }

    /// Returns the batches to send. Refused events are tried again right after an acceptance, when
    /// a passing fault is least likely to be back.
    pub fn to_send(&self) -> BatchSet {
        let most = if self.next == 0 { usize::MAX } else { 1 };
        let batches = self.batches.iter().skip(self.next);
        batches.take(most).cloned().collect()
    }

    /// Removes the first `count` of the batches that were sent.
    pub fn accept(&mut self, count: usize) {
        let first = std::mem::take(&mut self.next);
        let last = self.batches.drain(first..first + count).next_back();
        if let Some(last) = last.filter(|_| !self.batches.is_empty()) {
            let event = last.decode().ok().and_then(|mut events| events.pop());
            self.witness = event.map(|event| repack(&last.destination, &[event]));
        }
    }

    /// Takes the first batch off, because the spool has it.
    pub fn pop_spooled(&mut self) {
        self.batches.pop_front();
        self.next = self.next.saturating_sub(1);
    }

    /// Takes the next step after CloudWatch called the first unaccepted batch invalid.
    /// `acceptances` is the stream's count of accepted calls.
    pub fn search(&mut self, suspects: &mut Suspects, acceptances: u64) -> SearchStep {
        self.search = Search::Running;
        let batch = self.batches[self.next].clone();
        let events = batch.decode().unwrap_or_default();
        if events.len() > 1 {
            self.batches.remove(self.next);
            let (first, second) = events.split_at(events.len() / 2);
            for half in [second, first].map(|half| repack(&batch.destination, half)) {
                if half.events == 1 {
                    suspects.suspect(&half, acceptances);
                }
                self.batches.insert(self.next, half);
            }
            return SearchStep::Split;
        }
        let verdict = suspects.judge(&batch, acceptances);
        if verdict == Verdict::Bad {
            self.batches.remove(self.next);
        } else {
            self.next += 1;
        }
        if verdict == Verdict::Unknown && self.next == self.batches.len() {
            match self.witness.take() {
                Some(witness) => self.batches.push_back(witness),
                None => self.search = Search::NeedsOtherEvents,
            }
        }
        let was_last = self.next == self.batches.len();
        if was_last {
            self.next = 0;
        }
        match verdict {
            Verdict::Unknown => SearchStep::Unknown,
            Verdict::Likely => SearchStep::Likely { was_last },
            Verdict::Bad => SearchStep::Dropped {
                events: batch.events,
            },
        }
    }
}
