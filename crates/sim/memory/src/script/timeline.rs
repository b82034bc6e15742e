//! The format of a timeline file.

use std::io::Read;

use joiner_model::{CapacityType, IntOrPercent, SignedDuration, keys, quantity};
use serde::Deserialize;
use serde_saphyr::{MessageFormatter, Spanned, UserMessageFormatter};

use super::{MAX_PODS, ScriptError, at, parse_duration, read_text};

const API_VERSION: &str = "joiner.sh/v1";
const SHORTEST_PERIOD: SignedDuration = SignedDuration::from_secs(10);

/// The events of a timeline file, in the order in which they are written.
#[derive(Debug, Clone, Default)]
pub struct Timeline {
    pub(super) events: Vec<TimelineEvent>,
}

/// One entry of a timeline: what happens, when it first does, and how often it repeats.
#[derive(Debug, Clone)]
pub(super) struct TimelineEvent {
    pub line: u64,
    pub at: SignedDuration,
    pub every: Option<SignedDuration>,
    pub action: TimelineAction,
}

/// What an event does.
#[derive(Debug, Clone)]
pub(super) enum TimelineAction {
    Scale(Scale),
    Rollout(Rollout),
    Job(Job),
    Interrupt(Interrupt),
    Shortage(Shortage),
    BootFailures(BootFailures),
    ReleaseImage,
    StopController(StopController),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Document {
    api_version: Option<Spanned<String>>,
    #[serde(rename = "kind")]
    _kind: Option<DocumentKind>,
    events: Vec<Spanned<Entry>>,
}

#[derive(Deserialize)]
enum DocumentKind {
    Timeline,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Entry {
    at: Length,
    every: Option<Length>,
    scale: Option<Scale>,
    rollout: Option<Rollout>,
    job: Option<Job>,
    interrupt: Option<Interrupt>,
    shortage: Option<Shortage>,
    boot_failures: Option<BootFailures>,
    #[serde(default)]
    release_image: bool,
    stop_controller: Option<StopController>,
}

/// Sets a workload's number of replicas.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Scale {
    pub workload: String,
    pub replicas: PodCount,
}

/// Replaces a workload's pods, with new requests if any are given.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Rollout {
    pub workload: String,
    pub cpu: Option<Cpu>,
    pub memory: Option<Memory>,
}

/// Starts a Job whose pods each run for `length`.
#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Job {
    pub name: String,
    pub pods: PodCount,
    pub cpu: Cpu,
    pub memory: Memory,
    #[serde(default)]
    pub gpus: u16,
    #[serde(rename = "for")]
    pub length: Length,
    #[serde(default)]
    pub do_not_disrupt: bool,
}

/// Sends spot interruption warnings to randomly chosen spot nodes.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Interrupt {
    pub nodes: Share,
    pub zone: Option<String>,
}

/// Makes launches of the matching offerings fail with insufficient capacity, for `length`.
#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Shortage {
    pub instance_type: Option<String>,
    pub zone: Option<String>,
    pub capacity_type: Option<CapacityType>,
    #[serde(rename = "for")]
    pub length: Length,
}

/// Makes a share of new instances never join the cluster, for `length`.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct BootFailures {
    pub percent: u8,
    #[serde(rename = "for")]
    pub length: Length,
}

/// Keeps the controller down for `length`.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct StopController {
    #[serde(rename = "for")]
    pub length: Length,
}

/// Defines a value that is parsed while it is deserialized, so that an error in it gets its line
/// number.
macro_rules! scalar {
    ($name:ident($inner:ty), $parse:expr) => {
        #[derive(Debug, Clone, Copy, Deserialize)]
        #[serde(try_from = "String")]
        pub(super) struct $name(pub $inner);

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                $parse(text.as_str()).map(Self)
            }
        }
    };
}

scalar!(Length(SignedDuration), parse_duration);
scalar!(Cpu(i64), |text| quantity::parse(keys::CPU, text)
    .map_err(|error| format!("cpu: {error}")));
scalar!(Memory(i64), |text| quantity::parse(keys::MEMORY, text)
    .map_err(|error| format!("memory: {error}")));
scalar!(PodCount(u32), pod_count);
scalar!(Share(IntOrPercent), share);

fn pod_count(text: &str) -> Result<u32, String> {
    let count = text.parse().ok().filter(|count| *count <= MAX_PODS);
    count.ok_or_else(|| {
        format!("{text:?} is not a number of pods from 0 to the limit of {MAX_PODS}")
    })
}

fn share(text: &str) -> Result<IntOrPercent, String> {
    let share = match text.strip_suffix('%') {
        Some(percent) => percent
            .parse()
            .ok()
            .filter(|percent| *percent <= 100)
            .map(IntOrPercent::Percent),
        None => text.parse().ok().map(IntOrPercent::Count),
    };
    share.ok_or_else(|| format!("nodes: {text:?} is neither a count nor a percentage up to 100%"))
}

impl Timeline {
    /// Reads YAML or JSON. The events of several documents are joined.
    pub fn read(file: impl Read) -> Result<Self, ScriptError> {
        let documents: Vec<Document> =
            serde_saphyr::from_multiple(&read_text(file)?).map_err(|error| {
                let message = UserMessageFormatter
                    .format_message(error.original_error())
                    .into_owned();
                error
                    .location()
                    .map_or(ScriptError::Whole(message.clone()), |place| {
                        at(place.line(), message)
                    })
            })?;
        if documents.is_empty() {
            return Err(ScriptError::Whole(
                "it is empty; a timeline has a list of `events`".into(),
            ));
        }
        let mut versions = documents
            .iter()
            .filter_map(|document| document.api_version.as_ref());
        if let Some(other) = versions.find(|version| version.value != API_VERSION) {
            return Err(at(
                other.referenced.line(),
                format!("apiVersion: {:?} is not {API_VERSION}", other.value),
            ));
        }
        let entries = documents.into_iter().flat_map(|document| document.events);
        Ok(Self {
            events: entries
                .map(|entry| entry.value.into_event(entry.referenced.line()))
                .collect::<Result<_, _>>()?,
        })
    }
}

impl Entry {
    fn into_event(self, line: u64) -> Result<TimelineEvent, ScriptError> {
        let every = self.every.map(|every| every.0);
        if every.is_some_and(|every| every < SHORTEST_PERIOD) {
            return Err(at(
                line,
                format!("every: the shortest period is {SHORTEST_PERIOD:#}"),
            ));
        }
        if self
            .boot_failures
            .as_ref()
            .is_some_and(|failures| failures.percent > 100)
        {
            return Err(at(line, "bootFailures.percent: it is over 100"));
        }
        let actions = [
            self.scale.map(TimelineAction::Scale),
            self.rollout.map(TimelineAction::Rollout),
            self.job.map(TimelineAction::Job),
            self.interrupt.map(TimelineAction::Interrupt),
            self.shortage.map(TimelineAction::Shortage),
            self.boot_failures.map(TimelineAction::BootFailures),
            self.release_image.then_some(TimelineAction::ReleaseImage),
            self.stop_controller.map(TimelineAction::StopController),
        ];
        let mut actions = actions.into_iter().flatten();
        match (actions.next(), actions.next()) {
            (Some(action), None) => Ok(TimelineEvent {
                line,
                at: self.at.0,
                every,
                action,
            }),
            _ => Err(at(
                line,
                "an event has exactly one of scale, rollout, job, interrupt, shortage, \
                 bootFailures, releaseImage and stopController",
            )),
        }
    }
}
