//! Splits an OTLP request into its messages without decoding it.
//!
//! Two bytes of protobuf can decode to hundreds, so a request is never decoded whole. It is cut
//! into its spans or data points, and those are decoded one at a time.

use std::fmt;

use joiner_agent_base::listen::Refusal;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use serde::Deserializer;
use serde::de::{DeserializeOwned, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

/// One encoded span, data point or resource may be this large.
const MAX_ITEM_BYTES: usize = 256 << 10;
/// A request may have this many spans, metrics, scopes or resources, and a metric this many data
/// points.
const MAX_PARTS: usize = 50_000;
/// The fields of a span that are enums, with the names of their values from 0 on.
const ENUMS: [(&str, &[&str]); 2] = [
    (
        "kind",
        &[
            "SPAN_KIND_UNSPECIFIED",
            "SPAN_KIND_INTERNAL",
            "SPAN_KIND_SERVER",
            "SPAN_KIND_CLIENT",
            "SPAN_KIND_PRODUCER",
            "SPAN_KIND_CONSUMER",
        ],
    ),
    (
        "code",
        &["STATUS_CODE_UNSET", "STATUS_CODE_OK", "STATUS_CODE_ERROR"],
    ),
];

/// The two ways in which an OTLP request is encoded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Protobuf,
    Json,
}

/// A field's number in protobuf, and its name in JSON.
#[derive(Clone, Copy)]
pub struct Field(pub u32, pub &'static str);

/// These are the fields that lead from a request to its resources, their scopes, and their spans.
pub const SPANS: [Field; 3] = [
    Field(1, "resourceSpans"),
    Field(2, "scopeSpans"),
    Field(2, "spans"),
];
/// These are the same fields for metrics.
pub const METRICS: [Field; 3] = [
    Field(1, "resourceMetrics"),
    Field(2, "scopeMetrics"),
    Field(2, "metrics"),
];

/// The spans or metrics of one resource, which are still encoded.
pub struct ResourceGroup<'a> {
    resource: Option<&'a [u8]>,
    pub items: Vec<&'a [u8]>,
}

impl ResourceGroup<'_> {
    pub fn resource(&self, encoding: Encoding) -> Result<Vec<KeyValue>, Refusal> {
        self.resource.map_or(Ok(Vec::new()), |bytes| {
            Ok(encoding.decode::<Resource>(bytes)?.attributes)
        })
    }
}

impl Encoding {
    /// Splits a request by resource, and leaves out the resources that have no items.
    pub fn groups(
        self,
        request: &[u8],
        [resources, scopes, items]: [Field; 3],
    ) -> Result<Vec<ResourceGroup<'_>>, Refusal> {
        let mut groups = Vec::new();
        let mut parts = 0;
        for group in self.parts(request, resources)? {
            let resource = self.parts(group, Field(1, "resource"))?.pop();
            let found = groups.push_mut(ResourceGroup {
                resource,
                items: Vec::new(),
            });
            for scope in self.parts(group, scopes)? {
                let items = self.parts(scope, items)?;
                parts += items.len();
                if parts > MAX_PARTS {
                    return Err(Refusal::Oversized);
                }
                found.items.extend(items);
            }
        }
        groups.retain(|group| !group.items.is_empty());
        Ok(groups)
    }

    /// Returns the encoded messages in one field of `message`.
    pub fn parts(self, message: &[u8], Field(number, name): Field) -> Result<Vec<&[u8]>, Refusal> {
        let mut parts = Vec::new();
        let outcome = match self {
            Self::Protobuf => protobuf_parts(message, number, &mut parts),
            Self::Json => json_parts(message, name, &mut parts),
        };
        if parts.len() > MAX_PARTS {
            Err(Refusal::Oversized)
        } else {
            outcome.map(|()| parts).ok_or(Refusal::Malformed)
        }
    }

    /// Decodes one span, data point or resource.
    pub fn decode<T: Message + Default + DeserializeOwned>(
        self,
        item: &[u8],
    ) -> Result<T, Refusal> {
        match self {
            _ if item.len() > MAX_ITEM_BYTES => Err(Refusal::Oversized),
            Self::Protobuf => self.decode_head(item),
            Self::Json => {
                let mut json = serde_json::from_slice(item).map_err(|_| Refusal::Malformed)?;
                normalize_json(&mut json);
                T::deserialize(json).map_err(|_| Refusal::Malformed)
            }
        }
    }

    /// Decodes a message without a limit on its size. `T` must have no repeated fields, so that it
    /// cannot be larger than its encoding.
    pub fn decode_head<T: Message + Default + DeserializeOwned>(
        self,
        item: &[u8],
    ) -> Result<T, Refusal> {
        match self {
            Self::Protobuf => T::decode(item).ok(),
            Self::Json => serde_json::from_slice(item).ok(),
        }
        .ok_or(Refusal::Malformed)
    }
}

/// Spells a field's name as OTLP's JSON does. Protobuf's own libraries can also write it as the
/// schema has it, such as `trace_id`, and the OpenTelemetry collector takes both.
fn camel_case(key: String) -> String {
    if !key.contains('_') {
        return key;
    }
    let mut words = key.split('_');
    let mut camel = words.next().unwrap_or_default().to_owned();
    for word in words {
        let mut letters = word.chars();
        camel.extend(letters.next().map(|first| first.to_ascii_uppercase()));
        camel.push_str(letters.as_str());
    }
    camel
}

/// Rewrites what the OpenTelemetry collector takes and `opentelemetry_proto` does not: names in
/// snake case, an enum's name, an omitted empty list or key, and `NaN` written as a string.
fn normalize_json(json: &mut Value) {
    match json {
        Value::Array(items) => items.iter_mut().for_each(normalize_json),
        Value::Object(fields) => {
            if fields.keys().any(|key| key.contains('_')) {
                let renamed = std::mem::take(fields).into_iter();
                *fields = renamed.map(|(key, it)| (camel_case(key), it)).collect();
            }
            for (key, names) in ENUMS {
                if let Some(value) = fields.get_mut(key)
                    && let Some(number) = names.iter().position(|name| value == name)
                {
                    *value = number.into();
                }
            }
            for kind in ["arrayValue", "kvlistValue"] {
                if let Some(Value::Object(list)) = fields.get_mut(kind) {
                    list.entry("values").or_insert(Value::Array(Vec::new()));
                }
            }
            if fields.contains_key("value") {
                fields.entry("key").or_insert("".into());
            }
            if let Some(text) = fields
                .get("doubleValue")
                .filter(|number| number.is_string())
                .cloned()
            {
                *fields = [("stringValue".to_owned(), text)].into_iter().collect();
            }
            fields.values_mut().for_each(normalize_json);
        }
        _ => {}
    }
}

fn protobuf_parts<'a>(mut rest: &'a [u8], wanted: u32, parts: &mut Vec<&'a [u8]>) -> Option<()> {
    while !rest.is_empty() && parts.len() <= MAX_PARTS {
        match decode_key(&mut rest).ok()? {
            (number, WireType::LengthDelimited) if number == wanted => {
                let length = usize::try_from(decode_varint(&mut rest).ok()?).ok()?;
                parts.push(rest.split_off(..length)?);
            }
            (number, _) if number == wanted => return None,
            (number, wire_type) => {
                skip_field(wire_type, number, &mut rest, DecodeContext::default()).ok()?
            }
        }
    }
    Some(())
}

fn json_parts<'a>(message: &'a [u8], name: &str, parts: &mut Vec<&'a [u8]>) -> Option<()> {
    let mut json = serde_json::Deserializer::from_slice(message);
    let member = json.deserialize_map(Member(name)).ok()?;
    json.end().ok()?;
    match member.map(RawValue::get) {
        None | Some("null") => {}
        Some(object) if object.starts_with('{') => parts.push(object.as_bytes()),
        Some(list) => serde_json::Deserializer::from_str(list)
            .deserialize_seq(Elements(parts))
            .ok()?,
    }
    Some(())
}

/// Finds one member of a JSON object, and leaves its value unparsed.
struct Member<'n>(&'n str);

impl<'a> Visitor<'a> for Member<'_> {
    type Value = Option<&'a RawValue>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut object: M) -> Result<Self::Value, M::Error> {
        let mut found = None;
        while let Some((key, value)) = object.next_entry::<String, &RawValue>()? {
            found = if camel_case(key) == self.0 {
                Some(value)
            } else {
                found
            };
        }
        Ok(found)
    }
}

/// Collects the elements of a JSON list, and leaves them unparsed.
struct Elements<'p, 'a>(&'p mut Vec<&'a [u8]>);

impl<'a> Visitor<'a> for Elements<'_, 'a> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_seq<S: SeqAccess<'a>>(self, mut list: S) -> Result<(), S::Error> {
        while self.0.len() <= MAX_PARTS
            && let Some(element) = list.next_element::<&RawValue>()?
        {
            self.0.push(element.get().as_bytes());
        }
        Ok(())
    }
}
