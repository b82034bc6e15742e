//! From an OTLP request to queued segments.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use joiner_agent_base::entity::{EntityStore, ServiceIdentity};
use joiner_agent_base::listen::Refusal;
use opentelemetry_proto::tonic::trace::v1::Span;

use crate::otlp::{Encoding, Group, SPANS};
use crate::queue::Queue;
use crate::segment::SpanView;
use crate::segment::document::Document;
use crate::segment::source::Source;
use crate::signals::Signals;
use crate::tally::Tally;

const ROOM_PATIENCE: Duration = Duration::from_secs(2);
/// After so many, the other listeners and the calls to X-Ray get a turn.
const SPANS_IN_A_TURN: usize = 256;

pub struct Spans {
    pub queue: Arc<Queue>,
    pub entities: EntityStore,
    /// On the ports of Application Signals.
    pub signals: Option<Arc<Signals>>,
    pub tally: Arc<Tally>,
}

/// The work on one resource's spans.
struct Job<'a> {
    encoding: Encoding,
    source: Source,
    signals: Option<(&'a Signals, ServiceIdentity)>,
    document: Document,
    rejected: usize,
}

impl Spans {
    /// Returns how many spans were rejected. A refused request may be queued in part: X-Ray stores an id only once.
    pub async fn export(&self, encoding: Encoding, request: &[u8]) -> Result<usize, Refusal> {
        let mut rejected = 0;
        for group in &encoding.groups(request, SPANS)? {
            match self.job(encoding, group) {
                Ok(job) => rejected += self.run(job, &group.items).await?,
                Err(refusal) => {
                    self.tally.drop_segments(refusal.name(), group.items.len(), "their resource cannot be read");
                    rejected += group.items.len();
                }
            }
        }
        Ok(rejected)
    }

    fn job(&self, encoding: Encoding, group: &Group) -> Result<Job<'_>, Refusal> {
        let mut resource = group.resource(encoding)?;
        let signals =
            self.signals.as_deref().map(|signals| (signals, crate::resource::identify(&self.entities, &resource)));
        let added = signals.as_ref().map(|(_, identity)| self.entities.fields(identity)).unwrap_or_default();
        crate::resource::complete(&self.entities, &mut resource, signals.as_ref().map(|(_, identity)| identity));
        Ok(Job { encoding, source: Source::new(resource, &added), signals, document: Document::default(), rejected: 0 })
    }

    /// Spans that name an address which is not yet known wait for one lookup of them all.
    async fn run(&self, mut job: Job<'_>, spans: &[&[u8]]) -> Result<usize, Refusal> {
        let mut waiting = Vec::new();
        let mut unknown = BTreeSet::new();
        for (number, span) in spans.iter().enumerate() {
            self.pace(number).await?;
            if let Some(address) = self.queue_span(&mut job, span, true) {
                waiting.push(span);
                unknown.insert(address);
            }
        }
        if let Some((signals, _)) = job.signals {
            signals.workloads.look_up(unknown).await;
        }
        for (number, span) in waiting.into_iter().enumerate() {
            self.pace(number).await?;
            self.queue_span(&mut job, span, false);
        }
        Ok(job.rejected)
    }

    async fn pace(&self, number: usize) -> Result<(), Refusal> {
        if number % SPANS_IN_A_TURN == SPANS_IN_A_TURN - 1 {
            tokio::task::yield_now().await;
        }
        if self.queue.has_room() || self.queue.room(ROOM_PATIENCE).await { Ok(()) } else { Err(Refusal::Overloaded) }
    }

    /// Returns the address that the span waits for, if it does.
    fn queue_span(&self, job: &mut Job, encoded: &[u8], may_wait: bool) -> Option<String> {
        let outcome = job.encoding.decode::<Span>(encoded).and_then(|span| {
            let mut view = SpanView::new(&span, &job.source);
            if let Some((signals, identity)) = &job.signals {
                if let Some(address) = signals.workloads.unknown(&view.dimensions).filter(|_| may_wait) {
                    return Ok(Some(address.to_owned()));
                }
                signals.name_span(&mut view.dimensions, identity);
            }
            view.write(&mut job.document, |id, document| self.queue.push(id, document.bytes())).map(|()| None)
        });
        outcome.unwrap_or_else(|refusal| {
            job.rejected += 1;
            let service = job.source.service.as_deref().unwrap_or_default();
            let why = if refusal == Refusal::Oversized { "is too large" } else { "is unreadable or lacks its ids" };
            self.tally.drop_segments(
                refusal.name(),
                1,
                format_args!("a span of {:?} {why}", super::attributes::cut(service, 100)),
            );
            None
        })
    }
}
