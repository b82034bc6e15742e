//! A strict X-Ray on loopback. It enforces the rules that moto lets pass, serves sampling rules,
//! and fails on request.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::Router;
use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Loopback;

/// Takes a segment, and may return the error code under which it is left unprocessed.
type Unprocessed = Box<dyn FnMut(&Value) -> Option<&'static str> + Send>;

/// What the stand-in has received, and how it is set to fail.
#[derive(Default)]
pub struct Service {
    pub segments: Vec<Value>,
    /// The calls that broke a rule of the API. A correct client leaves this empty.
    pub violations: Vec<String>,
    /// The IAM action of every call.
    pub actions: BTreeSet<&'static str>,
    pub calls: usize,
    /// The headers of the last call.
    pub headers: HeaderMap,
    /// When set, every call is answered with this status and error type.
    pub failure: Option<(u16, &'static str)>,
    pub unprocessed: Option<Unprocessed>,
    /// When set, only one call in this many is parsed and checked, and no segment is kept.
    /// Benchmarks use it.
    pub read_one_in: Option<usize>,
}

/// A running stand-in for X-Ray. It stops when it is dropped.
pub struct XRay {
    service: Arc<Mutex<Service>>,
    server: Loopback,
}

impl XRay {
    pub fn start() -> Self {
        let service = Arc::<Mutex<Service>>::default();
        let shared = service.clone();
        let answer = async move |uri: Uri, headers: HeaderMap, body: Bytes| {
            shared
                .lock()
                .expect("no call has panicked")
                .answer(uri.path(), headers, &body)
        };
        Self {
            service,
            server: Loopback::serve(Router::new().fallback(answer)),
        }
    }

    pub fn endpoint(&self) -> String {
        self.server.endpoint()
    }

    /// Locks the stand-in's data and settings. No call is answered while the guard is held.
    pub fn service(&self) -> MutexGuard<'_, Service> {
        self.service.lock().expect("no call has panicked")
    }
}

impl Service {
    fn answer(&mut self, path: &str, headers: HeaderMap, body: &[u8]) -> Response {
        let refuse = |status, kind: &str| {
            let status = StatusCode::from_u16(status).expect("a status");
            let body = json!({"message": "Refused."});
            (
                status,
                [("x-amzn-errortype", format!("{kind}Exception"))],
                body.to_string(),
            )
                .into_response()
        };
        self.calls += 1;
        self.headers = headers;
        if let Some((status, kind)) = self.failure {
            return refuse(status, kind);
        }
        match self.call(path, body) {
            Ok(answer) => axum::Json(answer).into_response(),
            Err(violation) => {
                self.violations.push(violation);
                refuse(400, "InvalidRequest")
            }
        }
    }

    fn call(&mut self, path: &str, body: &[u8]) -> Result<Value, String> {
        let authorization = self
            .headers
            .get("authorization")
            .and_then(|value| value.to_str().ok());
        require(
            authorization.is_some_and(|text| text.contains("/xray/aws4_request,")),
            "it is not signed for X-Ray",
        )?;
        let (action, answer) = match path {
            "/TraceSegments" => ("xray:PutTraceSegments", self.put(body)?),
            "/GetSamplingRules" => ("xray:GetSamplingRules", sample_everything()),
            "/SamplingTargets" => {
                let answer = json!({
                    "SamplingTargetDocuments": [],
                    "LastRuleModification": 0,
                    "UnprocessedStatistics": [],
                });
                ("xray:GetSamplingTargets", answer)
            }
            _ => return Err(format!("{path} was called")),
        };
        self.actions.insert(action);
        Ok(answer)
    }

    fn put(&mut self, body: &[u8]) -> Result<Value, String> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields, rename_all = "PascalCase")]
        struct Request {
            trace_segment_documents: Vec<String>,
        }
        let mut unprocessed = Vec::new();
        if self
            .read_one_in
            .is_none_or(|count| self.calls.is_multiple_of(count))
        {
            let request: Request =
                serde_json::from_slice(body).map_err(|error| error.to_string())?;
            require(
                (1..=50).contains(&request.trace_segment_documents.len()),
                "a call has 1 to 50 documents",
            )?;
            for document in request.trace_segment_documents {
                if let Some(packed) = document.strip_prefix("T1S") {
                    self.segments.push(unpack(packed)?);
                    continue;
                }
                let segment =
                    validate(&document).map_err(|violation| format!("{violation}: {document}"))?;
                match self
                    .unprocessed
                    .as_mut()
                    .and_then(|unprocessed| unprocessed(&segment))
                {
                    Some(code) => unprocessed
                        .push(json!({"Id": segment["id"], "ErrorCode": code, "Message": "No."})),
                    None if self.read_one_in.is_none() => self.segments.push(segment),
                    None => {}
                }
            }
        }
        Ok(json!({"UnprocessedTraceSegments": unprocessed}))
    }
}

/// Decodes a document in OTLP's format, and returns it as OTLP's JSON.
fn unpack(packed: &str) -> Result<Value, String> {
    use base64::Engine as _;
    use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
    use prost::Message as _;

    let bytes = base64::prelude::BASE64_STANDARD.decode(packed);
    let bytes = bytes.map_err(|error| error.to_string())?;
    let request = ExportTraceServiceRequest::decode(&*bytes).map_err(|error| error.to_string())?;
    Ok(json!(request))
}

fn require(holds: bool, violation: &str) -> Result<(), String> {
    if holds {
        Ok(())
    } else {
        Err(violation.to_owned())
    }
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// Checks a segment document against the rules of X-Ray's developer guide.
pub fn validate(document: &str) -> Result<Value, String> {
    require(document.len() <= 64_000, "it is over 64 kB")?;
    let segment: Value = serde_json::from_str(document).map_err(|error| error.to_string())?;
    let text = |key| segment[key].as_str().unwrap_or_default();
    let is_legal = |letter: char| letter.is_alphanumeric() || r" _.:/%&#=+\-@".contains(letter);
    require(
        (1..=200).contains(&text("name").chars().count()) && text("name").chars().all(is_legal),
        "invalid name",
    )?;
    require(is_hex(text("id"), 16), "invalid id")?;
    require(
        segment.get("parent_id").is_none() || is_hex(text("parent_id"), 16),
        "invalid parent_id",
    )?;
    let trace: Vec<_> = text("trace_id").split('-').collect();
    require(
        matches!(trace[..], ["1", time, rest] if is_hex(time, 8) && is_hex(rest, 24)),
        "invalid trace_id",
    )?;
    let times = segment["start_time"]
        .as_f64()
        .zip(segment["end_time"].as_f64());
    require(
        times.is_some_and(|(start, end)| start <= end) || segment["in_progress"] == true,
        "invalid times",
    )?;
    require(
        text("type") != "subsegment" || !text("parent_id").is_empty(),
        "a subsegment has no parent",
    )?;
    for (key, value) in segment["annotations"].as_object().into_iter().flatten() {
        let is_legal = |letter: char| letter.is_ascii_alphanumeric() || "_.".contains(letter);
        require(
            (1..=500).contains(&key.len()) && key.chars().all(is_legal),
            "invalid annotation key",
        )?;
        require(
            value.is_string() || value.is_number() || value.is_boolean(),
            "invalid annotation",
        )?;
    }
    Ok(segment)
}

fn sample_everything() -> Value {
    let rule = json!({
        "RuleName": "Default",
        "RuleARN": "arn:aws:xray:us-east-1:123456789012:sampling-rule/Default",
        "Priority": 10_000,
        "FixedRate": 1.0,
        "ReservoirSize": 1,
        "Version": 1,
        "Attributes": {},
        "ResourceARN": "*",
        "ServiceName": "*",
        "ServiceType": "*",
        "Host": "*",
        "HTTPMethod": "*",
        "URLPath": "*",
    });
    json!({"SamplingRuleRecords": [{"SamplingRule": rule, "CreatedAt": 0, "ModifiedAt": 0}]})
}
