//! The MIME multipart archive that cloud-init and nodeadm read.
//!
//! Parts are joined here and not by a mail library, because the user's parts must pass through with
//! their headers as written, and a script must keep its Unix line ends.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use mail_parser::{MessageParser, MessagePart, MimeHeaders, PartType};

use crate::Error;

pub const NODE_CONFIG: &str = "application/node.eks.aws";
pub const BOOTHOOK: &str = "text/cloud-boothook";
pub const SCRIPT: &str = "text/x-shellscript";

/// The first lines by which cloud-init recognises the type of a `text/plain` part.
const CLOUD_INIT_MARKS: [&str; 4] = ["#cloud-", "#include", "#part-handler", "## template:"];

/// One part of an archive: its headers, an empty line and its body.
pub struct MimePart(String);

impl MimePart {
    pub fn new(content_type: &str, body: &str) -> Self {
        Self::with_headers(
            &format!("Content-Type: {content_type}"),
            body,
            content_type == NODE_CONFIG,
        )
    }

    /// Makes a part, and encodes a body beyond ASCII in base64 because cloud-init would garble it
    /// otherwise. `as_is` prevents that for nodeadm, whose older releases decode nothing.
    fn with_headers(headers: &str, body: &str, as_is: bool) -> Self {
        if as_is || body.is_ascii() {
            return Self(format!("{headers}\n\n{body}"));
        }
        let kept = headers.lines().filter(|line| {
            !line
                .to_ascii_lowercase()
                .starts_with("content-transfer-encoding")
        });
        let headers: String = kept.map(|line| format!("{line}\n")).collect();
        let lines: String = body
            .as_bytes()
            .chunks(57)
            .map(|bytes| BASE64_STANDARD.encode(bytes) + "\n")
            .collect();
        Self(format!(
            "{headers}Content-Transfer-Encoding: base64\n\n{lines}"
        ))
    }
}

/// Splits `spec.userData` into parts. If it is not an archive, it becomes one script or cloud-init
/// document.
pub fn custom_parts(text: &str) -> Result<Vec<MimePart>, Error> {
    let text = text.trim_start();
    Ok(if text.is_empty() {
        Vec::new()
    } else if is_archive(text) {
        split(text)?
    } else if CLOUD_INIT_MARKS.iter().any(|mark| text.starts_with(mark)) {
        vec![MimePart::new("text/plain", text)]
    } else if text.starts_with("#!") {
        vec![MimePart::new(SCRIPT, text)]
    } else {
        vec![MimePart::new(SCRIPT, &format!("#!/bin/bash\n{text}"))]
    })
}

pub fn is_archive(text: &str) -> bool {
    let header = text.trim_start().split(':').next().unwrap_or_default();
    ["MIME-Version", "Content-Type"]
        .iter()
        .any(|name| header.eq_ignore_ascii_case(name))
}

fn split(text: &str) -> Result<Vec<MimePart>, Error> {
    let broken = |why: &str| Error::Unreadable(format!("starts as a MIME archive, but {why}"));
    let message = MessageParser::default()
        .parse(text)
        .ok_or_else(|| broken("has no headers"))?;
    let leaves = |ids: &[u32]| {
        ids.iter()
            .filter_map(|id| message.part(*id))
            .collect::<Vec<_>>()
    };
    let root = message.root_part();
    let parts = match &root.body {
        PartType::Multipart(ids) if !ids.is_empty() => leaves(ids),
        _ if has_type(root, "multipart") => {
            return Err(broken("no part follows a line with its boundary"));
        }
        _ => vec![root],
    };
    if parts.iter().any(|part| part.is_encoding_problem) {
        return Err(broken(
            "a part cannot be decoded, or its last boundary is missing",
        ));
    }
    let copy = |part: &MessagePart| {
        let headers = text.get(part.offset_header as usize..part.offset_body as usize)?;
        let body = text.get(part.offset_body as usize..part.offset_end as usize)?;
        let as_is =
            has_type(part, "multipart") || part.is_content_type("application", "node.eks.aws");
        Some(MimePart::with_headers(headers.trim_end(), body, as_is))
    };
    parts
        .into_iter()
        .map(|part| copy(part).ok_or_else(|| broken("a part is cut short")))
        .collect()
}

fn has_type(part: &MessagePart, wanted: &str) -> bool {
    part.content_type()
        .is_some_and(|found| found.ctype().eq_ignore_ascii_case(wanted))
}

pub fn join(parts: &[MimePart]) -> String {
    let mut boundary = String::from("joiner");
    while parts
        .iter()
        .any(|part| part.0.contains(&format!("--{boundary}")))
    {
        boundary.push('0');
    }
    let bodies: String = parts
        .iter()
        .map(|part| format!("--{boundary}\n{}\n", part.0))
        .collect();
    format!(
        "MIME-Version: 1.0\nContent-Type: multipart/mixed; \
         boundary=\"{boundary}\"\n\n{bodies}--{boundary}--\n"
    )
}
