//! Converts the spans of an OTLP request into X-Ray segments, and queues them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use joiner_agent_base::entity::{EntityStore, ServiceIdentity};
use joiner_agent_base::listen::Refusal;
use opentelemetry_proto::tonic::trace::v1::Span;

use crate::metrics::TraceMetrics;
use crate::otlp::{Encoding, ResourceGroup, SPANS};
use crate::queue::SegmentQueue;
use crate::segment::SpanView;
use crate::segment::document::DocumentWriter;
use crate::segment::resource::SegmentResource;
use crate::signals::ApplicationSignals;

/// A request is refused when the queue has had no room for this long.
const ROOM_TIMEOUT: Duration = Duration::from_secs(2);
/// After this many spans the task yields, so that the other listeners and the calls to X-Ray can
/// run.
const SPANS_BETWEEN_YIELDS: usize = 256;

/// Exports the spans that one listener receives to X-Ray.
pub struct SpanExporter {
    pub queue: Arc<SegmentQueue>,
    pub entities: EntityStore,
    /// This is set on the ports of Application Signals, whose spans get the names that their
    /// metrics have.
    pub signals: Option<Arc<ApplicationSignals>>,
    /// Spans are passed on as they are, and not as segments.
    pub in_otlp_format: bool,
    pub metrics: Arc<TraceMetrics>,
}

/// The state of converting one resource's spans.
struct Conversion<'a> {
    encoding: Encoding,
    resource: SegmentResource,
    signals: Option<(&'a ApplicationSignals, ServiceIdentity)>,
    /// The attributes that the agent adds to each span.
    added: Vec<(&'static str, String)>,
    document: DocumentWriter,
    rejected: usize,
}

impl SpanExporter {
    /// Queues a request's spans, and returns how many were rejected. A refused request may have
    /// been queued in part. Its retry is harmless, because X-Ray stores an id only once.
    pub async fn export(&self, encoding: Encoding, request: &[u8]) -> Result<usize, Refusal> {
        let mut rejected = 0;
        for group in &encoding.groups(request, SPANS)? {
            match self.begin(encoding, group) {
                Ok(conversion) => rejected += self.convert(conversion, &group.items).await?,
                Err(refusal) => {
                    self.metrics.drop_segments(
                        refusal.name(),
                        group.items.len(),
                        "their resource cannot be read",
                    );
                    rejected += group.items.len();
                }
            }
        }
        Ok(rejected)
    }

    fn begin(&self, encoding: Encoding, group: &ResourceGroup) -> Result<Conversion<'_>, Refusal> {
        let mut resource = group.resource(encoding)?;
        let signals = self.signals.as_deref().map(|signals| {
            (
                signals,
                crate::resource::identify(&self.entities, &resource),
            )
        });
        let added = signals
            .as_ref()
            .map(|(_, identity)| self.entities.fields(identity))
            .unwrap_or_default();
        crate::resource::complete(
            &self.entities,
            &mut resource,
            signals.as_ref().map(|(_, identity)| identity),
        );
        Ok(Conversion {
            encoding,
            resource: SegmentResource::new(resource, &added),
            signals,
            added,
            document: DocumentWriter::default(),
            rejected: 0,
        })
    }

    /// Converts one resource's spans. Those that call an IP address whose workload is not known yet
    /// are held back, so that all such addresses are looked up together.
    async fn convert(
        &self,
        mut conversion: Conversion<'_>,
        spans: &[&[u8]],
    ) -> Result<usize, Refusal> {
        let mut waiting = Vec::new();
        let mut unknown = BTreeSet::new();
        for (number, span) in spans.iter().enumerate() {
            self.wait_for_room(number).await?;
            if let Some(address) = self.queue_span(&mut conversion, span, true) {
                waiting.push(span);
                unknown.insert(address);
            }
        }
        if let Some((signals, _)) = conversion.signals {
            signals.workloads.look_up(unknown).await;
        }
        for (number, span) in waiting.into_iter().enumerate() {
            self.wait_for_room(number).await?;
            self.queue_span(&mut conversion, span, false);
        }
        Ok(conversion.rejected)
    }

    /// Yields now and then, and waits for room in the queue.
    async fn wait_for_room(&self, number: usize) -> Result<(), Refusal> {
        if number % SPANS_BETWEEN_YIELDS == SPANS_BETWEEN_YIELDS - 1 {
            tokio::task::yield_now().await;
        }
        if self.queue.has_room() || self.queue.room(ROOM_TIMEOUT).await {
            Ok(())
        } else {
            Err(Refusal::Overloaded)
        }
    }

    /// Converts and queues one span. With `may_wait`, a span whose remote address must be looked up
    /// first is not queued, and that address is returned.
    fn queue_span(
        &self,
        conversion: &mut Conversion,
        encoded: &[u8],
        may_wait: bool,
    ) -> Option<String> {
        let outcome = conversion
            .encoding
            .decode::<Span>(encoded)
            .and_then(|span| {
                let mut view = SpanView::new(&span, &conversion.resource);
                if let Some((signals, identity)) = &conversion.signals {
                    if may_wait && let Some(address) = signals.workloads.unknown(&view.dimensions) {
                        return Ok(Some(address.to_owned()));
                    }
                    signals.name_span(&mut view.dimensions, identity);
                }
                if self.in_otlp_format {
                    let (id, document) = crate::transit::document(&view, &conversion.added)?;
                    self.queue.push(id, document.as_bytes());
                    return Ok(None);
                }
                view.write(&mut conversion.document, |id, document| {
                    self.queue.push(id, document.bytes())
                })
                .map(|()| None)
            });
        outcome.unwrap_or_else(|refusal| {
            conversion.rejected += 1;
            let service = conversion.resource.service.as_deref().unwrap_or_default();
            let why = if refusal == Refusal::Oversized {
                "is too large"
            } else {
                "is unreadable or lacks its ids"
            };
            self.metrics.drop_segments(
                refusal.name(),
                1,
                format_args!(
                    "a span of {:?} {why}",
                    super::attributes::truncate(service, 100)
                ),
            );
            None
        })
    }
}
