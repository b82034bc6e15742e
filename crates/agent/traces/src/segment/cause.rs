//! A segment's `error`, `fault`, `throttle` and `cause`.

use opentelemetry_proto::tonic::trace::v1::span::{Event, SpanKind};
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::document::Document;
use super::stack::{self, Exception};
use super::{Segment, SpanView};
use crate::attributes::{Key, find, find_text, integer, scalar};

const LEAN_FRAMES: usize = 16;
const LEAN_EXCEPTIONS: usize = 8;

pub fn write(document: &mut Document, view: &SpanView, segment: &Segment) {
    let status = view.span.status.as_ref().filter(|status| status.code() == StatusCode::Error);
    let code = view.attributes.get(Key::Status).and_then(integer).unwrap_or(0);
    let error = (400..500).contains(&code);
    document.flag("fault", (500..600).contains(&code) || !error && status.is_some());
    document.flag("error", error);
    document.flag("throttle", code == 429);

    let retries: Vec<_> = view.span.events.iter().filter(|_| view.is_aws_call()).filter_map(failed_attempt).collect();
    let mut chains: Vec<_> = view.span.events.iter().filter_map(|event| thrown(event, view)).collect();
    chains.extend(retries.iter().map(|message| alone("aws.http.error.event", message)));
    if let Some(status) = status.filter(|_| chains.is_empty()) {
        let message = Some(status.message.as_str()).filter(|message| !message.is_empty());
        chains.extend(message.or_else(|| view.attributes.take_text(Key::StatusText)).map(|text| alone("", text)));
    }
    if !chains.is_empty() {
        let remote = matches!(view.span.kind(), SpanKind::Client | SpanKind::Producer);
        document.object("cause", |cause| exceptions(cause, &chains, segment.id, remote));
    }
}

fn exceptions(cause: &mut Document, chains: &[Vec<Exception>], segment: u64, remote: bool) {
    let (most, frames) = if cause.lean { (LEAN_EXCEPTIONS, LEAN_FRAMES) } else { (usize::MAX, usize::MAX) };
    let id = |number: usize| xxh3_64_with_seed(&number.to_le_bytes(), segment);
    let linked = chains.iter().flat_map(|chain| chain.iter().zip((0..chain.len()).rev()));
    cause.objects("exceptions", linked.enumerate().take(most), |object, (number, (exception, causes))| {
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
        object.objects("stack", exception.frames.iter().take(frames), |object, frame| {
            object.string("path", frame.path);
            object.number("line", frame.line);
            object.string("label", frame.label);
        });
    });
}

fn alone<'a>(kind: &'a str, message: &'a str) -> Vec<Exception<'a>> {
    vec![Exception { kind, message, frames: Vec::new() }]
}

/// An exception, and then its causes.
fn thrown<'a>(event: &'a Event, view: &SpanView) -> Option<Vec<Exception<'a>>> {
    (event.name == "exception").then(|| {
        let text = |name| find_text(&event.attributes, name).unwrap_or_default();
        let mut chain = stack::parse(&view.source.language, text("exception.stacktrace"));
        if let Some(first) = chain.first_mut() {
            first.kind = text("exception.type");
            first.message = text("exception.message");
        }
        chain
    })
}

/// An attempt that an AWS SDK went on to repeat, in the form that the X-Ray console takes apart.
fn failed_attempt(event: &Event) -> Option<String> {
    let code = scalar(find(&event.attributes, "http.response.status_code")?)?;
    let message = find_text(&event.attributes, "aws.http.error_message")?;
    let seconds = (event.time_unix_nano / 1000) as f64 / 1e6;
    (event.name == "HTTP request failure").then(|| format!("{code}@{seconds:.6}@{message}"))
}
