//! The rules of the CloudWatch Logs API.

use std::collections::{BTreeMap, BTreeSet};

use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::{Value, json};

use super::emf;

const HOUR: i64 = 3_600_000;
const DAY: i64 = 24 * HOUR;
/// AWS refuses a signature whose time is further than this from its own.
const SIGNATURE_LASTS: SignedDuration = SignedDuration::from_mins(5);
const RETENTIONS: [i64; 22] = [
    1, 3, 5, 7, 14, 30, 60, 90, 120, 150, 180, 365, 400, 545, 731, 1096, 1827, 2192, 2557, 2922,
    3288, 3653,
];

/// A log event, as `PutLogEvents` takes it.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Event {
    pub timestamp: i64,
    pub message: String,
}

/// A log group with its streams.
#[derive(Clone, Debug, Default)]
pub struct Group {
    pub streams: BTreeMap<String, Vec<Event>>,
    /// The last entity that was sent for each stream.
    pub entities: BTreeMap<String, Entity>,
    pub retention_days: Option<i64>,
    pub class: Option<String>,
    pub kms_key_id: Option<String>,
}

/// An error that the stand-in answers with.
#[derive(Clone, Debug, PartialEq)]
pub struct ErrorReply {
    /// The error's type, without the suffix `Exception`.
    pub kind: &'static str,
    pub message: &'static str,
}

/// Takes an action and its log group, and may return an error type to answer with.
type FaultHook = Box<dyn FnMut(&str, &str) -> Option<&'static str> + Send>;

/// What the stand-in has received, and how it is set to fail.
#[derive(Default)]
pub struct Service {
    pub groups: BTreeMap<String, Group>,
    /// The calls that broke a rule of the API. A correct client leaves this empty.
    pub violations: Vec<ErrorReply>,
    /// How many calls the fault has failed.
    pub faults: usize,
    /// Calls that are signed with this access key are refused.
    pub revoked_key: Option<&'static str>,
    /// How far the service's clock is ahead of this machine's.
    pub clock_ahead_seconds: i64,
    /// A batch is invalid if one of its events has this text.
    pub poison: Option<&'static str>,
    /// Each batch is stored, and answered with this reason for rejecting its entity.
    pub entity_error: Option<&'static str>,
    /// The region that the last call was signed for.
    pub region: String,
    pub user_agents: BTreeSet<String>,
    /// Every action that was called, with its group.
    pub calls: BTreeSet<(String, String)>,
    /// The metrics extracted from calls that were marked as being in the embedded metric format.
    metrics: Vec<emf::Metric>,
    fault: Option<FaultHook>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct LogsRequest {
    log_group_name: String,
    log_stream_name: String,
    log_group_class: Option<String>,
    kms_key_id: Option<String>,
    retention_in_days: i64,
    log_events: Vec<Event>,
    entity: Option<Entity>,
}

/// The service or resource that a batch of log events is about.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Entity {
    pub key_attributes: BTreeMap<String, String>,
    pub attributes: BTreeMap<String, String>,
}

impl Entity {
    fn is_valid(&self) -> bool {
        let keys = [
            "Type",
            "Name",
            "Environment",
            "AwsAccountId",
            "ResourceType",
            "Identifier",
        ];
        (2..=4).contains(&self.key_attributes.len())
            && self
                .key_attributes
                .keys()
                .all(|key| keys.contains(&key.as_str()))
            && self.attributes.len() <= 10
            && self
                .key_attributes
                .values()
                .chain(self.attributes.values())
                .all(|text| (1..=512).contains(&text.len()))
    }
}

fn require(holds: bool, kind: &'static str, message: &'static str) -> Result<(), ErrorReply> {
    if holds {
        Ok(())
    } else {
        Err(ErrorReply { kind, message })
    }
}

fn valid(holds: bool, message: &'static str) -> Result<(), ErrorReply> {
    require(holds, "InvalidParameter", message)
}

fn found<T>(thing: Option<T>, message: &'static str) -> Result<T, ErrorReply> {
    thing.ok_or(ErrorReply {
        kind: "ResourceNotFound",
        message,
    })
}

impl Service {
    pub fn fail(&mut self, fault: impl FnMut(&str, &str) -> Option<&'static str> + Send + 'static) {
        self.fault = Some(Box::new(fault));
    }

    pub fn recover(&mut self) {
        self.fault = None;
    }

    pub fn events(&self) -> impl Iterator<Item = &Event> {
        self.groups
            .values()
            .flat_map(|group| group.streams.values().flatten())
    }

    pub fn metrics(&self) -> &[emf::Metric] {
        &self.metrics
    }

    /// Drops the extracted metrics, so that a long run does not fill the memory.
    pub fn forget_metrics(&mut self) {
        self.metrics.clear();
    }

    fn extract(&mut self, events: &[Event]) {
        for event in events {
            match emf::validate(&event.message) {
                Ok(metrics) => self.metrics.extend(metrics),
                Err(cause) => {
                    eprintln!("{cause}: {}", event.message);
                    self.violations.push(ErrorReply {
                        kind: "EmbeddedMetrics",
                        message: "A record is invalid.",
                    });
                }
            }
        }
    }

    pub(super) fn now(&self) -> Timestamp {
        Timestamp::now() + SignedDuration::from_secs(self.clock_ahead_seconds)
    }

    /// Checks the key and the time of a call's signature.
    pub(super) fn authenticate(&self, authorization: &str, date: &str) -> Result<(), ErrorReply> {
        let is_revoked = |key| authorization.contains(&format!("Credential={key}/"));
        require(
            !self.revoked_key.is_some_and(is_revoked),
            "UnrecognizedClient",
            "The security token included in the request is invalid.",
        )?;
        let signed = DateTime::strptime("%Y%m%dT%H%M%SZ", date);
        let signed = signed.and_then(|time| Offset::UTC.to_timestamp(time)).ok();
        require(
            signed.is_none_or(|time| time.duration_since(self.now()).abs() <= SIGNATURE_LASTS),
            "InvalidSignature",
            "Signature expired.",
        )
    }

    pub(super) fn call(
        &mut self,
        action: &str,
        authorization: &str,
        embedded: bool,
        body: &[u8],
    ) -> Result<Value, ErrorReply> {
        let request = self
            .admit(authorization, body)
            .inspect_err(|error| self.violations.push(error.clone()))?;
        self.calls
            .insert((action.to_owned(), request.log_group_name.clone()));
        if let Some(kind) = self
            .fault
            .as_mut()
            .and_then(|fault| fault(action, &request.log_group_name))
        {
            self.faults += 1;
            return Err(ErrorReply {
                kind,
                message: "As the test asked.",
            });
        }
        let is_poison = |event: &Event| self.poison.is_some_and(|it| event.message.contains(it));
        valid(
            !request.log_events.iter().any(is_poison),
            "As the test asked.",
        )?;
        let records = if embedded {
            request.log_events.clone()
        } else {
            Vec::new()
        };
        self.act(action, request)
            .inspect(|_| self.extract(&records))
            .inspect_err(|error| {
                if !error.kind.starts_with("Resource") {
                    self.violations.push(error.clone());
                }
            })
    }

    fn admit(&mut self, authorization: &str, body: &[u8]) -> Result<LogsRequest, ErrorReply> {
        let scope = authorization
            .strip_prefix("AWS4-HMAC-SHA256 ")
            .and_then(|rest| rest.split_once("/logs/aws4_request,"));
        require(
            scope.is_some(),
            "IncompleteSignature",
            "The call is not signed for CloudWatch Logs.",
        )?;
        self.region = scope
            .and_then(|(scope, _)| scope.rsplit('/').next())
            .unwrap_or_default()
            .to_owned();
        serde_json::from_slice(body).map_err(|_| ErrorReply {
            kind: "Serialization",
            message: "The body is malformed.",
        })
    }

    fn act(&mut self, action: &str, request: LogsRequest) -> Result<Value, ErrorReply> {
        if action == "CreateLogGroup" {
            return self.create_group(request);
        }
        let now = self.now().as_millisecond();
        let group = found(
            self.groups.get_mut(&request.log_group_name),
            "The log group does not exist.",
        )?;
        let stream = request.log_stream_name;
        if let Some(entity) = request.entity {
            valid(
                action == "PutLogEvents" && entity.is_valid(),
                "Invalid entity.",
            )?;
            group.entities.insert(stream.clone(), entity);
        }
        match action {
            "PutLogEvents" => {
                let mut answer = group.put(&stream, request.log_events, now)?;
                if let Some(error) = self.entity_error {
                    answer["rejectedEntityInfo"] = json!({"errorType": error});
                }
                return Ok(answer);
            }
            "CreateLogStream" => {
                valid(
                    (1..=512).contains(&stream.chars().count()) && !stream.contains([':', '*']),
                    "Invalid stream name.",
                )?;
                require(
                    !group.streams.contains_key(&stream),
                    "ResourceAlreadyExists",
                    "The log stream exists.",
                )?;
                group.streams.insert(stream, Vec::new());
            }
            "PutRetentionPolicy" => {
                valid(
                    RETENTIONS.contains(&request.retention_in_days),
                    "Invalid retention.",
                )?;
                group.retention_days = Some(request.retention_in_days);
            }
            "AssociateKmsKey" => group.kms_key_id = request.kms_key_id,
            _ => {
                return Err(ErrorReply {
                    kind: "UnknownOperation",
                    message: "There is no such action.",
                });
            }
        }
        Ok(json!({}))
    }

    fn create_group(&mut self, request: LogsRequest) -> Result<Value, ErrorReply> {
        let LogsRequest {
            log_group_name: name,
            log_group_class: class,
            kms_key_id,
            ..
        } = request;
        let legal = name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-._/#".contains(&byte));
        valid(
            legal && (1..=512).contains(&name.len()),
            "Invalid group name.",
        )?;
        valid(
            matches!(
                class.as_deref(),
                None | Some("STANDARD" | "INFREQUENT_ACCESS")
            ),
            "Invalid class.",
        )?;
        require(
            !self.groups.contains_key(&name),
            "ResourceAlreadyExists",
            "The log group exists.",
        )?;
        self.groups.insert(
            name,
            Group {
                class,
                kms_key_id,
                ..Default::default()
            },
        );
        Ok(json!({}))
    }
}

impl Group {
    fn put(&mut self, stream: &str, mut events: Vec<Event>, now: i64) -> Result<Value, ErrorReply> {
        let stream = found(
            self.streams.get_mut(stream),
            "The log stream does not exist.",
        )?;
        valid(
            (1..=10_000).contains(&events.len()),
            "A batch has 1 to 10,000 events.",
        )?;
        valid(
            events.iter().all(|event| !event.message.is_empty()),
            "An event is empty.",
        )?;
        valid(
            events
                .iter()
                .map(|event| event.message.len() + 26)
                .sum::<usize>()
                <= 1_048_576,
            "The batch is too large.",
        )?;
        valid(
            events.is_sorted_by_key(|event| event.timestamp),
            "The events are not in order.",
        )?;
        valid(
            events[events.len() - 1].timestamp - events[0].timestamp <= DAY,
            "The batch spans over 24 hours.",
        )?;
        let before = |time: i64| events.partition_point(|event| event.timestamp < time);
        let too_old = before(now - 14 * DAY);
        let end = before(now + 2 * HOUR);
        let expired = self
            .retention_days
            .map_or(0, |days| before(now - days * DAY));
        let indices = [
            ("tooOldLogEventEndIndex", too_old, too_old > 0),
            ("expiredLogEventEndIndex", expired, expired > 0),
            ("tooNewLogEventStartIndex", end, end < events.len()),
        ];
        let mut answer = json!({"nextSequenceToken": "0"});
        for (key, index, _) in indices.into_iter().filter(|(.., applies)| *applies) {
            answer["rejectedLogEventsInfo"][key] = index.into();
        }
        stream.extend(events.drain(too_old.max(expired)..end));
        Ok(answer)
    }
}
