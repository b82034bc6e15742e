//! The files that say what happens during a run: a timeline of events, and a table of pod arrivals.

mod arrivals;
mod play;
mod timeline;

use std::io::Read;
use std::sync::Arc;

pub use arrivals::Arrivals;
use encoding_rs_io::DecodeReaderBytesBuilder;
use jiff::{Span, SpanRelativeTo};
use joiner_model::{PodSpec, Resources, SignedDuration, Toleration, Workload, keys};
pub use timeline::Timeline;

pub const MAX_SCRIPT_BYTES: u64 = 64 << 20;
/// The most pods that Kubernetes supports in one cluster.
pub const MAX_PODS: u32 = 150_000;
/// No time in a file may exceed ten years.
pub const MAX_DURATION: SignedDuration = SignedDuration::from_hours(3650 * 24);

/// What is wrong with a timeline or a table of arrivals. The caller adds the file's name.
#[derive(Debug, thiserror::Error)]
pub enum ScriptError {
    #[error("line {line}: {message}")]
    At { line: u64, message: String },
    #[error("{0}")]
    Whole(String),
}

fn at(line: u64, message: impl Into<String>) -> ScriptError {
    ScriptError::At {
        line,
        message: message.into(),
    }
}

/// Reads `90s`, `1h30m` or `7d`.
pub fn parse_duration(text: &str) -> Result<SignedDuration, String> {
    let span = if text == "0" {
        Ok(Span::new())
    } else {
        text.parse::<Span>()
    };
    let length = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    match length {
        Ok(length) if length > MAX_DURATION => {
            Err(format!("{text:?} is beyond the limit of 3650d"))
        }
        Ok(length) if !length.is_negative() => Ok(length),
        _ => Err(format!(
            "{text:?} is not a duration such as 90s, 1h30m or 7d"
        )),
    }
}

fn read_text(file: impl Read) -> Result<String, ScriptError> {
    let mut text = String::new();
    let mut decoded = DecodeReaderBytesBuilder::new()
        .strip_bom(true)
        .build(file)
        .take(MAX_SCRIPT_BYTES + 1);
    decoded
        .read_to_string(&mut text)
        .map_err(|error| ScriptError::Whole(error.to_string()))?;
    if text.len() as u64 > MAX_SCRIPT_BYTES {
        return Err(ScriptError::Whole(format!(
            "it is larger than the limit of {} MiB",
            MAX_SCRIPT_BYTES >> 20
        )));
    }
    Ok(text)
}

/// Builds a pod with no scheduling constraints. One that asks for a GPU tolerates the taint that
/// GPU pools usually have.
fn plain_pod(cpu: i64, memory: i64, gpus: i64) -> PodSpec {
    let mut requests = Resources {
        cpu,
        memory,
        pods: 1,
        ..Resources::default()
    };
    requests.set(keys::NVIDIA_GPU, gpus);
    let gpu = Toleration {
        key: Some(keys::NVIDIA_GPU.into()),
        ..Toleration::default()
    };
    let tolerations = if gpus > 0 { vec![gpu] } else { Vec::new() };
    PodSpec {
        requests,
        tolerations,
        termination_grace: SignedDuration::from_secs(30),
        ..PodSpec::default()
    }
}

fn workload(kind: &str, name: String, replicas: u32, template: Arc<PodSpec>) -> Workload {
    Workload {
        kind: kind.into(),
        namespace: "default".into(),
        name,
        replicas,
        template,
        ..Workload::default()
    }
}
