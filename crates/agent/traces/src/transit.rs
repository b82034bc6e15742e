//! Packs a span for X-Ray as it is, for `traces.transit_spans_in_otlp_format`. X-Ray then makes the
//! segment itself. The format is that of the CloudWatch agent's exporter.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use joiner_agent_base::config::signal_rules::Dimension;
use joiner_agent_base::listen::Refusal;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue, KeyValue};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans};
use prost::Message;

use crate::attributes::pair;
use crate::segment::{MAX_DOCUMENT_BYTES, SpanView};

/// By this start PutTraceSegments tells such a document from JSON.
const PREFIX: &str = "T1S";

fn any(value: Value) -> AnyValue {
    AnyValue { value: Some(value) }
}

/// Returns the span's id and its document. The span gets its resolved dimensions and the `added`
/// attributes, and its resource tells X-Ray to index the dimensions.
pub fn document(view: &SpanView, added: &[(&str, String)]) -> Result<(u64, String), Refusal> {
    let mut span = view.span.clone();
    let id = <[u8; 8]>::try_from(&*span.span_id)
        .ok()
        .filter(|_| span.trace_id.len() == 16)
        .ok_or(Refusal::Malformed)?;
    let dimensions = view.dimensions.iter();
    let dimensions = dimensions.map(|(dimension, text)| (dimension.attribute(), text));
    for (key, text) in dimensions.chain(added.iter().map(|(key, text)| (*key, &**text))) {
        span.attributes.retain(|stated| stated.key != key);
        span.attributes.push(pair(key, text));
    }
    let name = |dimension: Dimension| any(Value::StringValue(dimension.attribute().to_owned()));
    let values = Dimension::ALL.map(name).into();
    let settings = [
        ("index_all_attributes", Value::BoolValue(false)),
        (
            "indexed_attributes",
            Value::ArrayValue(ArrayValue { values }),
        ),
    ];
    let mut attributes = view.resource.attributes.clone();
    attributes.extend(settings.map(|(key, value)| KeyValue {
        value: Some(any(value)),
        ..pair(&format!("aws.xray.exporter.config.{key}"), "")
    }));
    let request = ExportTraceServiceRequest {
        resource_spans: vec![ResourceSpans {
            resource: Some(Resource {
                attributes,
                ..Default::default()
            }),
            scope_spans: vec![ScopeSpans {
                spans: vec![span],
                ..Default::default()
            }],
            ..Default::default()
        }],
    };
    let mut document = PREFIX.to_owned();
    BASE64_STANDARD.encode_string(request.encode_to_vec(), &mut document);
    if document.len() > MAX_DOCUMENT_BYTES {
        return Err(Refusal::Oversized);
    }
    Ok((u64::from_be_bytes(id), document))
}
