//! Serves the X-Ray daemon's UDP protocol, in which a datagram has a header line and one segment
//! document.

use std::borrow::Cow;
use std::net::SocketAddr;

use joiner_agent_base::delivery::escaped::Escaped;
use joiner_agent_base::listen::{self, ListenerLimits, RateLimiter, Refusal};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::queue::SegmentQueue;
use crate::segment::MAX_DOCUMENT_BYTES;

pub const LIMITS: ListenerLimits = ListenerLimits {
    max_bytes: MAX_DOCUMENT_BYTES,
    messages_per_second: 20_000,
    bytes_per_second: 32 << 20,
    connections: 0,
};

#[derive(Deserialize)]
struct DatagramHeader<'a> {
    #[serde(borrow)]
    format: Cow<'a, str>,
    version: u32,
}

/// The fields that X-Ray requires of a segment document.
#[derive(Deserialize)]
struct RequiredFields<'a> {
    #[serde(borrow)]
    id: Cow<'a, str>,
    name: Option<IgnoredAny>,
    trace_id: Option<IgnoredAny>,
    start_time: Option<f64>,
    end_time: Option<f64>,
    in_progress: Option<bool>,
}

/// Validates a datagram, and returns the segment's id and its document.
pub fn parse(datagram: &[u8]) -> Result<(u64, &str), &'static str> {
    let text = str::from_utf8(datagram).map_err(|_| "it is not UTF-8")?;
    let (header, document) = text.split_once('\n').ok_or("it has no header line")?;
    let is_known =
        |header: DatagramHeader| header.format.eq_ignore_ascii_case("json") && header.version == 1;
    if !serde_json::from_str(header).is_ok_and(is_known) {
        return Err(r#"its header is not {"format":"json","version":1}"#);
    }
    let document = Some(document.trim_ascii()).filter(|document| document.starts_with('{'));
    let parsed = document.and_then(|document| {
        Some((
            document,
            serde_json::from_str::<RequiredFields>(document).ok()?,
        ))
    });
    let (document, required) = parsed.ok_or("it is not a segment document")?;
    let has_times = required.start_time.is_some()
        && (required.end_time.is_some() || required.in_progress == Some(true));
    if !has_times || required.name.is_none() || required.trace_id.is_none() {
        return Err("the segment lacks name, trace_id, start_time or end_time");
    }
    let is_id =
        required.id.len() == 16 && required.id.bytes().all(|digit| digit.is_ascii_hexdigit());
    match u64::from_str_radix(&required.id, 16) {
        Ok(id) if is_id => Ok((id, document)),
        _ => Err("the segment's id is not 16 hexadecimal digits"),
    }
}

pub async fn serve(
    address: SocketAddr,
    rate_limiter: &RateLimiter,
    queue: &SegmentQueue,
) -> anyhow::Result<()> {
    let socket = listen::udp(address).await?;
    let mut escaped = Escaped::default();
    let handle = |datagram: &[u8], _| {
        let (id, document) = parse(datagram)?;
        if queue.has_room() {
            escaped.clear();
            escaped.push(document);
            queue.push(id, escaped.bytes());
        } else {
            rate_limiter.refuse(
                Refusal::Overloaded,
                "segments come faster than X-Ray takes them",
            );
        }
        Ok::<_, &str>(())
    };
    Ok(rate_limiter.receive(&socket, handle).await?)
}
