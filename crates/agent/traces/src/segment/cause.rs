//! Writes a segment's `error`, `fault`, `throttle` and `cause`.

use opentelemetry_proto::tonic::trace::v1::span::{Event, SpanKind};
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::document::DocumentWriter;
use super::stack::{self, Exception};
use super::{Segment, SpanView};
use crate::attributes::{AttributeKey, find, find_text, integer, scalar};

/// A document that was too large is written again with at most this many frames and exceptions.
const TRUNCATED_FRAMES: usize = 16;
const TRUNCATED_EXCEPTIONS: usize = 8;

pub fn write(document: &mut DocumentWriter, view: &SpanView, segment: &Segment) {
    let status = view
        .span
        .status
        .as_ref()
        .filter(|status| status.code() == StatusCode::Error);
    let code = view
        .attributes
        .get(AttributeKey::Status)
        .and_then(integer)
        .unwrap_or(0);
    let error = (400..500).contains(&code);
    document.flag(
        "fault",
        (500..600).contains(&code) || !error && status.is_some(),
    );
    document.flag("error", error);
    document.flag("throttle", code == 429);

    let mut retries = Vec::new();
    if view.is_aws_call() {
        retries.extend(view.span.events.iter().filter_map(failed_attempt));
    }
    let mut chains: Vec<_> = view
        .span
        .events
        .iter()
        .filter_map(|event| thrown(event, view))
        .collect();
    chains.extend(
        retries
            .iter()
            .map(|message| alone("aws.http.error.event", message)),
    );
    if chains.is_empty()
        && let Some(status) = status
    {
        let message = Some(status.message.as_str()).filter(|message| !message.is_empty());
        chains.extend(
            message
                .or_else(|| view.attributes.take_text(AttributeKey::StatusText))
                .map(|text| alone("", text)),
        );
    }
    if !chains.is_empty() {
        let remote = matches!(view.span.kind(), SpanKind::Client | SpanKind::Producer);
        document.object("cause", |cause| {
            exceptions(cause, &chains, segment.id, remote)
        });
    }
}

fn exceptions(cause: &mut DocumentWriter, chains: &[Vec<Exception>], segment: u64, remote: bool) {
    let (most, frames) = if cause.truncated {
        (TRUNCATED_EXCEPTIONS, TRUNCATED_FRAMES)
    } else {
        (usize::MAX, usize::MAX)
    };
    let id = |number: usize| xxh3_64_with_seed(&number.to_le_bytes(), segment);
    let linked = chains
        .iter()
        .flat_map(|chain| chain.iter().zip((0..chain.len()).rev()));
    cause.objects(
        "exceptions",
        linked.enumerate().take(most),
        |object, (number, (exception, causes))| {
            object.id("id", id(number));
            object.string("type", Some(exception.kind).filter(|kind| !kind.is_empty()));
            object.string("message", exception.message);
            object.flag("remote", remote);
            if causes > 0 && number + 1 < most {
                object.id("cause", id(number + 1));
            }
            if exception.frames.len() > frames {
                object.number("truncated", exception.frames.len() - frames);
            }
            object.objects(
                "stack",
                exception.frames.iter().take(frames),
                |object, frame| {
                    object.string("path", frame.path);
                    object.number("line", frame.line);
                    object.string("label", frame.label);
                },
            );
        },
    );
}

fn alone<'a>(kind: &'a str, message: &'a str) -> Vec<Exception<'a>> {
    vec![Exception {
        kind,
        message,
        frames: Vec::new(),
    }]
}

/// Returns the exception that an event records, followed by its causes.
fn thrown<'a>(event: &'a Event, view: &SpanView) -> Option<Vec<Exception<'a>>> {
    if event.name != "exception" {
        return None;
    }
    let text = |name| find_text(&event.attributes, name).unwrap_or_default();
    let mut chain = stack::parse(&view.resource.language, text("exception.stacktrace"));
    if let Some(first) = chain.first_mut() {
        first.kind = text("exception.type");
        first.message = text("exception.message");
    }
    Some(chain)
}

/// Describes an attempt that an AWS SDK went on to retry, in the form that the X-Ray console
/// parses.
fn failed_attempt(event: &Event) -> Option<String> {
    if event.name != "HTTP request failure" {
        return None;
    }
    let code = scalar(find(&event.attributes, "http.response.status_code")?)?;
    let message = find_text(&event.attributes, "aws.http.error_message")?;
    let seconds = (event.time_unix_nano / 1000) as f64 / 1e6;
    Some(format!("{code}@{seconds:.6}@{message}"))
}
