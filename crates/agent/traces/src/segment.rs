//! Spans become X-Ray segments, by the rules of the CloudWatch agent's X-Ray exporter.

mod calls;
mod cause;
pub mod document;
pub mod source;
pub mod stack;

use std::borrow::Cow;

use joiner_agent_base::config::signal_rules::Dimension;
use joiner_agent_base::delivery::escaped::Escaped;
use joiner_agent_base::listen::Refusal;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::trace::v1::Span;
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use self::document::Document;
use self::source::{RESOURCE_PREFIX, Source};
use crate::attributes::{Attributes, Key, cut, find, pairs, text, texts};
use crate::signals::dimensions::Dimensions;

/// AWS says "64 kB"; this is within either reading of it.
pub const MAX_DOCUMENT_BYTES: usize = 64_000;
const MAX_NAME_CHARS: usize = 200;
const MAX_ANNOTATIONS: usize = 50;
const MAX_ANNOTATION_KEY_BYTES: usize = 500;
const MAX_ANNOTATION_BYTES: usize = 1000;
const METADATA_PREFIX: &str = "aws.xray.metadata.";

/// A span, with what is known about it.
pub struct SpanView<'a> {
    pub span: &'a Span,
    pub attributes: Attributes<'a>,
    pub dimensions: Dimensions<'a>,
    pub source: &'a Source,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// The span as it is.
    Whole,
    /// A call that starts a service's work has no segment to hang from, so it is given one.
    Caller,
    /// That call.
    Call,
}

struct Segment {
    role: Role,
    trace: u128,
    id: u64,
    parent: Option<u64>,
    is_subsegment: bool,
}

impl<'a> SpanView<'a> {
    pub fn new(span: &'a Span, source: &'a Source) -> Self {
        let attributes = Attributes::new(&span.attributes);
        Self { span, dimensions: Dimensions::take_from(&attributes), attributes, source }
    }

    /// Hands each document of the span to `emit`, with its id. `document` is a buffer to reuse.
    pub fn write(&self, document: &mut Document, mut emit: impl FnMut(u64, &Escaped)) -> Result<(), Refusal> {
        for segment in self.segments().ok_or(Refusal::Malformed)?.iter().flatten() {
            let fits = [false, true].into_iter().any(|lean| {
                document.restart(lean);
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
            // Derived, so that a span that is sent twice is not stored twice.
            let caller = xxh3_64_with_seed(&span.trace_id, id);
            let call = Segment { role: Role::Call, trace, id, parent: Some(caller), is_subsegment: true };
            let caller = Segment { role: Role::Caller, trace, id: caller, parent, is_subsegment: false };
            return Some([Some(call), Some(caller)]);
        }
        let is_subsegment = span.kind() != SpanKind::Server && parent.is_some() && !self.is_local_root();
        Some([Some(Segment { role: Role::Whole, trace, id, parent, is_subsegment }), None])
    }

    fn is_local_root(&self) -> bool {
        self.attributes.text(Key::SpanKind) == Some("LOCAL_ROOT")
    }

    fn is_dependency(&self) -> bool {
        matches!(self.span.kind(), SpanKind::Client | SpanKind::Producer | SpanKind::Consumer)
    }

    fn is_aws_call(&self) -> bool {
        self.attributes.text(Key::RpcSystem) == Some("aws-api")
    }

    fn fill(&self, document: &mut Document, segment: &Segment) {
        let span = self.span;
        let describes_call = segment.role != Role::Caller;
        document.string("name", &*legal_name(&self.name(segment.role)));
        document.id("id", segment.id);
        document.trace_id(segment.trace);
        document.seconds("start_time", span.start_time_unix_nano);
        document.seconds("end_time", span.end_time_unix_nano.max(span.start_time_unix_nano));
        segment.parent.into_iter().for_each(|parent| document.id("parent_id", parent));
        document.string("type", segment.is_subsegment.then_some("subsegment"));
        document.string("namespace", self.namespace(segment));
        document.string("user", self.attributes.take_text(Key::User));
        document.members(&self.source.members);
        cause::write(document, self, segment);
        if describes_call {
            calls::http(document, self);
            calls::sql(document, self);
        }
        if self.source.on_aws {
            document.object("aws", |aws| {
                aws.members(&self.source.aws);
                if describes_call {
                    calls::aws(aws, self);
                }
            });
        }
        // A consumer's links say what set its work off; a producer's or a client's belong to the call.
        if segment.role == Role::Whole || (segment.role == Role::Caller) == (span.kind() == SpanKind::Consumer) {
            self.links(document);
        }
        let mut indexed = self.attributes.take(Key::Annotations).map(texts).unwrap_or_default();
        indexed.truncate(MAX_ANNOTATIONS);
        document.object("annotations", |annotations| self.annotations(annotations, &indexed, describes_call));
        if !document.lean {
            document.object("metadata", |metadata| self.metadata(metadata, &indexed, segment));
        }
    }

    /// X-Ray names a segment for a service, where OpenTelemetry names a span for an operation.
    fn name(&self, role: Role) -> Cow<'_, str> {
        let is_server = self.span.kind() == SpanKind::Server;
        let text = |key| self.attributes.text(key);
        let stated = if role == Role::Caller {
            self.dimensions.get(Dimension::Service).or(self.source.service.as_deref())
        } else if self.is_dependency() {
            self.dimensions.get(Dimension::RemoteService).map(|name| {
                let bare = name.strip_prefix("AWS.SDK.").or_else(|| name.strip_prefix("AWS::"));
                bare.filter(|_| self.is_aws_call()).unwrap_or(name)
            })
        } else {
            self.dimensions.get(Dimension::Service).filter(|_| is_server || self.is_local_root())
        };
        if let Some(name) = stated.or_else(|| text(Key::PeerService)).or_else(|| text(Key::AwsService)) {
            return name.into();
        }
        if let Some(database) = text(Key::DbName) {
            let url = text(Key::DbConnection).and_then(|url| reqwest::Url::parse(url.trim_start_matches("jdbc:")).ok());
            let host = url.as_ref().and_then(|url| url.host_str());
            return host.map_or(database.into(), |host| format!("{database}@{host}").into());
        }
        let service = self.source.service.as_deref().filter(|_| is_server);
        let peer = || [Key::RpcService, Key::HttpHost, Key::PeerName].into_iter().find_map(text);
        service.or_else(peer).unwrap_or(&self.span.name).into()
    }

    fn namespace(&self, segment: &Segment) -> Option<&'static str> {
        let names_remote = self.is_dependency() && self.dimensions.get(Dimension::RemoteService).is_some();
        if self.is_local_root() && segment.role != Role::Call {
            None
        } else if self.is_aws_call() || self.attributes.text(Key::AwsService).is_some() {
            Some("aws")
        } else {
            let is_call = segment.role == Role::Call || segment.is_subsegment && names_remote;
            (is_call || self.span.kind() == SpanKind::Client).then_some("remote")
        }
    }

    fn links(&self, document: &mut Document) {
        let valid = self.span.links.iter().filter_map(|to| Some((trace_id(&to.trace_id)?, span_id(&to.span_id)?, to)));
        document.objects("links", valid, |link, (trace, id, to)| {
            link.trace_id(trace);
            link.id("id", id);
            if !link.lean {
                link.object("attributes", |all| pairs(&to.attributes).for_each(|(key, it)| all.attribute(key, it)));
            }
        });
    }

    fn annotations(&self, annotations: &mut Document, indexed: &[&str], with_remote: bool) {
        for (dimension, value) in self.dimensions.iter().filter(|(it, _)| with_remote || !it.is_remote()) {
            annotations.string(dimension.attribute(), cut(value, MAX_ANNOTATION_BYTES));
        }
        for name in indexed.iter().filter(|name| Dimension::ALL.iter().all(|it| it.attribute() != **name)) {
            let value = match name.strip_prefix(RESOURCE_PREFIX) {
                Some(name) => find(&self.source.attributes, name),
                None => find(&self.span.attributes, name),
            };
            let is_illegal = |letter: char| !letter.is_ascii_alphanumeric() && letter != '.';
            let key = cut(name, MAX_ANNOTATION_KEY_BYTES).replace(is_illegal, "_");
            match value {
                Some(Value::StringValue(text)) => annotations.string(&key, cut(text, MAX_ANNOTATION_BYTES)),
                Some(value) if is_indexable(value) => annotations.attribute(&key, value),
                _ => {}
            }
        }
    }

    fn metadata(&self, metadata: &mut Document, indexed: &[&str], segment: &Segment) {
        let mut namespaces = Vec::new();
        metadata.object("default", |default| {
            if !segment.is_subsegment {
                default.members(&self.source.resource_metadata);
            }
            if segment.role == Role::Caller {
                return;
            }
            default.members(&self.source.added_metadata);
            for (key, value) in self.attributes.leftovers() {
                match key.strip_prefix(METADATA_PREFIX).and_then(|name| Some((name, object_members(text(value)?)?))) {
                    Some((name, members)) if name.eq_ignore_ascii_case("default") => default.raw_members(members),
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
    matches!(value, Value::StringValue(_) | Value::BoolValue(_) | Value::IntValue(_))
        || matches!(value, Value::DoubleValue(number) if number.is_finite())
}

/// What is between the braces, if `json` is an object.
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

fn legal_name(name: &str) -> Cow<'_, str> {
    let is_legal = |letter: &char| letter.is_alphanumeric() || r" _.:/%&#=+\-@".contains(*letter);
    if (1..=MAX_NAME_CHARS).contains(&name.len()) && name.chars().all(|letter| is_legal(&letter)) {
        return name.into();
    }
    let cleaned: String = name.chars().filter(is_legal).take(MAX_NAME_CHARS).collect();
    if cleaned.is_empty() { "span".into() } else { cleaned.into() }
}
