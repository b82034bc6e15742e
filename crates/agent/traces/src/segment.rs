//! Translates OpenTelemetry spans into X-Ray segments, by the rules of the CloudWatch agent's X-Ray
//! exporter.

mod calls;
mod cause;
pub mod document;
pub mod resource;
pub mod stack;

use std::borrow::Cow;

use joiner_agent_base::config::signal_rules::Dimension;
use joiner_agent_base::delivery::escaped::Escaped;
use joiner_agent_base::listen::Refusal;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::trace::v1::Span;
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use self::document::DocumentWriter;
use self::resource::{RESOURCE_PREFIX, SegmentResource};
use crate::attributes::{AttributeIndex, AttributeKey, find, pairs, text, texts, truncate};
use crate::signals::dimensions::Dimensions;

/// AWS gives the limit as "64 kB". This value is within it whether a kB is 1,000 or 1,024 bytes.
pub const MAX_DOCUMENT_BYTES: usize = 64_000;
const MAX_NAME_CHARS: usize = 200;
const MAX_ANNOTATIONS: usize = 50;
const MAX_ANNOTATION_KEY_BYTES: usize = 500;
const MAX_ANNOTATION_BYTES: usize = 1000;
const METADATA_PREFIX: &str = "aws.xray.metadata.";

/// A span with its indexed attributes and its resource, ready to be written as segments.
pub struct SpanView<'a> {
    pub span: &'a Span,
    pub attributes: AttributeIndex<'a>,
    pub dimensions: Dimensions<'a>,
    pub resource: &'a SegmentResource,
}

/// Says which part of a span a segment stands for.
///
/// A local root span that is also a call to a dependency has no segment to hang from, so it becomes
/// two: a segment for the service, and a subsegment for the call.
#[derive(Clone, Copy, PartialEq)]
enum SegmentRole {
    /// The segment stands for the whole span.
    Whole,
    /// The segment stands for the service that makes the call.
    Service,
    /// The subsegment stands for the call.
    Dependency,
}

/// The ids and the role of one segment or subsegment.
struct Segment {
    role: SegmentRole,
    trace: u128,
    id: u64,
    parent: Option<u64>,
    is_subsegment: bool,
}

impl<'a> SpanView<'a> {
    pub fn new(span: &'a Span, resource: &'a SegmentResource) -> Self {
        let attributes = AttributeIndex::new(&span.attributes);
        Self {
            span,
            dimensions: Dimensions::take_from(&attributes),
            attributes,
            resource,
        }
    }

    /// Passes each document of the span to `emit`, with its id. `document` is a buffer to reuse. A
    /// document that is too large is written again with its long parts truncated.
    pub fn write(
        &self,
        document: &mut DocumentWriter,
        mut emit: impl FnMut(u64, &Escaped),
    ) -> Result<(), Refusal> {
        for segment in self.segments().ok_or(Refusal::Malformed)?.iter().flatten() {
            let fits = [false, true].into_iter().any(|truncated| {
                document.restart(truncated);
                document.braces(|document| self.fill(document, segment));
                document.text.size() <= MAX_DOCUMENT_BYTES
            });
            if !fits {
                return Err(Refusal::Oversized);
            }
            emit(segment.id, &document.text);
        }
        Ok(())
    }

    fn segments(&self) -> Option<[Option<Segment>; 2]> {
        let span = self.span;
        let trace = trace_id(&span.trace_id)?;
        let id = span_id(&span.span_id)?;
        let parent = span_id(&span.parent_span_id);
        if self.is_local_root() && self.is_dependency() {
            // The id is derived from the span's, so that a span that is sent twice is not stored
            // twice.
            let caller = xxh3_64_with_seed(&span.trace_id, id);
            let call = Segment {
                role: SegmentRole::Dependency,
                trace,
                id,
                parent: Some(caller),
                is_subsegment: true,
            };
            let caller = Segment {
                role: SegmentRole::Service,
                trace,
                id: caller,
                parent,
                is_subsegment: false,
            };
            return Some([Some(call), Some(caller)]);
        }
        let is_subsegment =
            span.kind() != SpanKind::Server && parent.is_some() && !self.is_local_root();
        Some([
            Some(Segment {
                role: SegmentRole::Whole,
                trace,
                id,
                parent,
                is_subsegment,
            }),
            None,
        ])
    }

    fn is_local_root(&self) -> bool {
        self.attributes.text(AttributeKey::SpanKind) == Some("LOCAL_ROOT")
    }

    fn is_dependency(&self) -> bool {
        matches!(
            self.span.kind(),
            SpanKind::Client | SpanKind::Producer | SpanKind::Consumer
        )
    }

    fn is_aws_call(&self) -> bool {
        self.attributes.text(AttributeKey::RpcSystem) == Some("aws-api")
    }

    fn fill(&self, document: &mut DocumentWriter, segment: &Segment) {
        let span = self.span;
        let describes_call = segment.role != SegmentRole::Service;
        document.string("name", &*legal_name(&self.name(segment.role)));
        document.id("id", segment.id);
        document.trace_id(segment.trace);
        document.seconds("start_time", span.start_time_unix_nano);
        document.seconds(
            "end_time",
            span.end_time_unix_nano.max(span.start_time_unix_nano),
        );
        if let Some(parent) = segment.parent {
            document.id("parent_id", parent);
        }
        document.string("type", segment.is_subsegment.then_some("subsegment"));
        document.string("namespace", self.namespace(segment));
        document.string("user", self.attributes.take_text(AttributeKey::User));
        document.members(&self.resource.members);
        cause::write(document, self, segment);
        if describes_call {
            calls::http(document, self);
            calls::sql(document, self);
        }
        if self.resource.on_aws {
            document.object("aws", |aws| {
                aws.members(&self.resource.aws);
                if describes_call {
                    calls::aws(aws, self);
                }
            });
        }
        // A consumer's links say what triggered the service's work. Those of a producer or a client
        // belong to the call.
        if segment.role == SegmentRole::Whole
            || (segment.role == SegmentRole::Service) == (span.kind() == SpanKind::Consumer)
        {
            self.links(document);
        }
        let mut indexed = self
            .attributes
            .take(AttributeKey::Annotations)
            .map(texts)
            .unwrap_or_default();
        indexed.truncate(MAX_ANNOTATIONS);
        document.object("annotations", |annotations| {
            self.annotations(annotations, &indexed, describes_call)
        });
        if !document.truncated {
            document.object("metadata", |metadata| {
                self.metadata(metadata, &indexed, segment)
            });
        }
    }

    /// Chooses the segment's name. X-Ray names a segment after a service, whereas OpenTelemetry
    /// names a span after an operation.
    fn name(&self, role: SegmentRole) -> Cow<'_, str> {
        let is_server = self.span.kind() == SpanKind::Server;
        let text = |key| self.attributes.text(key);
        let stated = if role == SegmentRole::Service {
            self.dimensions
                .get(Dimension::Service)
                .or(self.resource.service.as_deref())
        } else if self.is_dependency() {
            self.dimensions.get(Dimension::RemoteService).map(|name| {
                let bare = name
                    .strip_prefix("AWS.SDK.")
                    .or_else(|| name.strip_prefix("AWS::"));
                if self.is_aws_call() {
                    bare.unwrap_or(name)
                } else {
                    name
                }
            })
        } else if is_server || self.is_local_root() {
            self.dimensions.get(Dimension::Service)
        } else {
            None
        };
        if let Some(name) = stated
            .or_else(|| text(AttributeKey::PeerService))
            .or_else(|| text(AttributeKey::AwsService))
        {
            return name.into();
        }
        if let Some(database) = text(AttributeKey::DbName) {
            let url = text(AttributeKey::DbConnection)
                .and_then(|url| reqwest::Url::parse(url.trim_start_matches("jdbc:")).ok());
            let host = url.as_ref().and_then(|url| url.host_str());
            return host.map_or(database.into(), |host| format!("{database}@{host}").into());
        }
        let service = if is_server {
            self.resource.service.as_deref()
        } else {
            None
        };
        let peer = || {
            [
                AttributeKey::RpcService,
                AttributeKey::HttpHost,
                AttributeKey::PeerName,
            ]
            .into_iter()
            .find_map(text)
        };
        service.or_else(peer).unwrap_or(&self.span.name).into()
    }

    fn namespace(&self, segment: &Segment) -> Option<&'static str> {
        let names_remote =
            self.is_dependency() && self.dimensions.get(Dimension::RemoteService).is_some();
        if self.is_local_root() && segment.role != SegmentRole::Dependency {
            None
        } else if self.is_aws_call() || self.attributes.text(AttributeKey::AwsService).is_some() {
            Some("aws")
        } else {
            let is_call =
                segment.role == SegmentRole::Dependency || segment.is_subsegment && names_remote;
            (is_call || self.span.kind() == SpanKind::Client).then_some("remote")
        }
    }

    fn links(&self, document: &mut DocumentWriter) {
        let valid = self
            .span
            .links
            .iter()
            .filter_map(|to| Some((trace_id(&to.trace_id)?, span_id(&to.span_id)?, to)));
        document.objects("links", valid, |link, (trace, id, to)| {
            link.trace_id(trace);
            link.id("id", id);
            if !link.truncated {
                link.object("attributes", |all| {
                    pairs(&to.attributes).for_each(|(key, it)| all.attribute(key, it))
                });
            }
        });
    }

    fn annotations(&self, annotations: &mut DocumentWriter, indexed: &[&str], with_remote: bool) {
        for (dimension, value) in self
            .dimensions
            .iter()
            .filter(|(it, _)| with_remote || !it.is_remote())
        {
            annotations.string(dimension.attribute(), truncate(value, MAX_ANNOTATION_BYTES));
        }
        for name in indexed
            .iter()
            .filter(|name| Dimension::ALL.iter().all(|it| it.attribute() != **name))
        {
            let value = match name.strip_prefix(RESOURCE_PREFIX) {
                Some(name) => find(&self.resource.attributes, name),
                None => find(&self.span.attributes, name),
            };
            let is_illegal = |letter: char| !letter.is_ascii_alphanumeric() && letter != '.';
            let key = truncate(name, MAX_ANNOTATION_KEY_BYTES).replace(is_illegal, "_");
            match value {
                Some(Value::StringValue(text)) => {
                    annotations.string(&key, truncate(text, MAX_ANNOTATION_BYTES))
                }
                Some(value) if is_indexable(value) => annotations.attribute(&key, value),
                _ => {}
            }
        }
    }

    fn metadata(&self, metadata: &mut DocumentWriter, indexed: &[&str], segment: &Segment) {
        let mut namespaces = Vec::new();
        metadata.object("default", |default| {
            if !segment.is_subsegment {
                default.members(&self.resource.resource_metadata);
            }
            if segment.role == SegmentRole::Service {
                return;
            }
            default.members(&self.resource.added_metadata);
            for (key, value) in self.attributes.remaining() {
                match key
                    .strip_prefix(METADATA_PREFIX)
                    .and_then(|name| Some((name, object_members(text(value)?)?)))
                {
                    Some((name, members)) if name.eq_ignore_ascii_case("default") => {
                        default.raw_members(members)
                    }
                    Some(namespace) => namespaces.push(namespace),
                    None if indexed.contains(&key) && is_indexable(value) => {}
                    None => default.attribute(key, value),
                }
            }
        });
        for (name, members) in namespaces {
            metadata.object(name, |namespace| namespace.raw_members(members));
        }
    }
}

fn is_indexable(value: &Value) -> bool {
    matches!(
        value,
        Value::StringValue(_) | Value::BoolValue(_) | Value::IntValue(_)
    ) || matches!(value, Value::DoubleValue(number) if number.is_finite())
}

/// Returns the text between the braces, if `json` is an object.
fn object_members(json: &str) -> Option<&str> {
    serde_json::from_str::<serde_json::Value>(json).ok()?;
    json.trim().strip_prefix('{')?.strip_suffix('}')
}

fn trace_id(bytes: &[u8]) -> Option<u128> {
    Some(u128::from_be_bytes(bytes.try_into().ok()?)).filter(|id| *id != 0)
}

fn span_id(bytes: &[u8]) -> Option<u64> {
    Some(u64::from_be_bytes(bytes.try_into().ok()?)).filter(|id| *id != 0)
}

/// Removes the characters that X-Ray refuses in a name, and shortens it to X-Ray's limit.
fn legal_name(name: &str) -> Cow<'_, str> {
    let is_legal = |letter: &char| letter.is_alphanumeric() || r" _.:/%&#=+\-@".contains(*letter);
    if (1..=MAX_NAME_CHARS).contains(&name.len()) && name.chars().all(|letter| is_legal(&letter)) {
        return name.into();
    }
    let cleaned: String = name.chars().filter(is_legal).take(MAX_NAME_CHARS).collect();
    if cleaned.is_empty() {
        "span".into()
    } else {
        cleaned.into()
    }
}
