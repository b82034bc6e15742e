//! The stored form of failed joins, and of the count of all joins. Each value is `v1`, a space, and
//! JSON.

use std::collections::BTreeMap;

use jiff::civil::Date;
use jiff::tz::TimeZone;
use joiner_diagnose_logs::{Diagnosis, Facts};
use joiner_model::annotations::{self, decode_json, json_payload};
use joiner_model::cloud::instance_id;
use joiner_model::join::Texts;
use joiner_model::{NodeClaim, Operator, Timestamp, keys};
use serde::{Deserialize, Serialize};

use super::JoinEvidence;
use crate::time::{later, seconds};

pub(super) const RECORD_PREFIX: &str = "claim.";
pub(super) const TALLY_KEY: &str = "tally";
/// With the tally, the records stay well under the megabyte that a ConfigMap may hold.
pub(super) const MAX_RECORDS: usize = 40;
const RECORD_BYTES: usize = 12 * 1024;
const TALLY_BYTES: usize = 256 * 1024;
/// The tally covers this many days, including today.
pub const TALLY_DAYS: i64 = 7;

fn encode(value: &impl Serialize) -> String {
    annotations::encode(json_payload(value))
}

/// What was launched, or was to be. Failures are compared by these fields to find what they have in
/// common.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct LaunchShape {
    pub node_class: String,
    pub image: String,
    pub instance_type: String,
    pub zone: String,
}

impl LaunchShape {
    pub fn of(claim: &NodeClaim) -> Self {
        let value = |key: &str| {
            let asked = claim
                .template
                .requirements
                .iter()
                .find(|it| it.key == key && it.operator == Operator::In);
            claim
                .labels
                .get(key)
                .or_else(|| asked?.values.first())
                .cloned()
                .unwrap_or_default()
        };
        Self {
            node_class: claim.template.node_class.clone(),
            image: claim.status.image_id.clone().unwrap_or_default(),
            instance_type: value(keys::INSTANCE_TYPE),
            zone: value(keys::ZONE),
        }
    }
}

/// One failed join.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct JoinFailureRecord {
    pub cluster: String,
    pub claim: String,
    pub uid: String,
    pub node_pool: String,
    pub instance: Option<String>,
    #[serde(flatten)]
    pub shape: LaunchShape,
    /// When the failure was diagnosed.
    pub time: Timestamp,
    /// The id of the likeliest cause.
    pub cause: String,
    pub diagnosis: Diagnosis,
    pub facts: Facts,
    pub gaps: Texts,
    /// The last lines of each source, with secrets masked.
    pub excerpts: Texts,
}

impl JoinFailureRecord {
    pub(super) fn new(
        now: Timestamp,
        cluster: &str,
        claim: &NodeClaim,
        evidence: &JoinEvidence,
        diagnosis: Diagnosis,
    ) -> Self {
        let mut record = Self {
            cluster: cluster.to_owned(),
            claim: claim.name.clone(),
            uid: claim.uid.clone(),
            node_pool: claim.pool().unwrap_or_default().to_owned(),
            instance: claim
                .status
                .provider_id
                .as_deref()
                .and_then(instance_id)
                .map(str::to_owned),
            shape: LaunchShape::of(claim),
            time: now,
            cause: diagnosis
                .causes
                .first()
                .map(|first| first.id.clone())
                .unwrap_or_default(),
            diagnosis,
            facts: evidence.facts.clone(),
            gaps: evidence.gaps.clone(),
            excerpts: Texts::new(),
        };
        while record.encode().len() > RECORD_BYTES && record.shorten() {}
        // Quoting may make a text up to six times as long.
        let room = RECORD_BYTES.saturating_sub(record.encode().len());
        for bytes in [room * 3 / 4, room / 8, 0] {
            record.excerpts = evidence.excerpts(bytes);
            if record.encode().len() <= RECORD_BYTES {
                break;
            }
        }
        record
    }

    /// Drops the least useful part, if any is left.
    fn shorten(&mut self) -> bool {
        let causes = &mut self.diagnosis.causes;
        if let Some(last) = causes.iter_mut().rfind(|cause| cause.evidence.len() > 1) {
            last.evidence.pop();
            last.locations.truncate(last.evidence.len());
            return true;
        }
        self.gaps.pop_last().is_some()
            || self.facts.confirmed.pop_last().is_some()
            || self.diagnosis.timeline.pop().is_some()
            || causes.len() > 1 && causes.pop().is_some()
    }

    pub(super) fn key(&self) -> String {
        // A ConfigMap's key may have at most 253 characters.
        format!("{RECORD_PREFIX}{}", self.claim)
            .chars()
            .take(253)
            .collect()
    }

    pub(super) fn encode(&self) -> String {
        encode(self)
    }

    pub(super) fn decode(text: &str) -> Option<Self> {
        decode_json(text)
    }

    /// Returns the readable records in the ConfigMap's data, newest first.
    pub fn all(data: &Texts) -> Vec<Self> {
        let stored = data
            .iter()
            .filter(|(key, _)| key.starts_with(RECORD_PREFIX));
        let mut records: Vec<Self> = stored.filter_map(|(_, text)| decode_json(text)).collect();
        records.sort_by_key(|record| std::cmp::Reverse(record.time));
        records
    }
}

/// The joins of one day, in UTC, that had the same shape and the same outcome.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TallyGroup {
    pub day: Date,
    #[serde(flatten)]
    pub shape: LaunchShape,
    /// This is `None` for joins that worked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
}

/// How many joins each group had. It is stored as a list of pairs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct JoinTally(pub BTreeMap<TallyGroup, u32>);

fn day_of(time: Timestamp) -> Date {
    TimeZone::UTC.to_datetime(time).date()
}

impl JoinTally {
    /// Reads the last [`TALLY_DAYS`] days from the ConfigMap's data.
    pub fn read(now: Timestamp, data: &Texts) -> Self {
        let pairs: Vec<(TallyGroup, u32)> = data
            .get(TALLY_KEY)
            .and_then(|text| decode_json(text))
            .unwrap_or_default();
        let first = day_of(later(now, seconds((1 - TALLY_DAYS) * 24 * 3600)));
        Self(
            pairs
                .into_iter()
                .filter(|(group, _)| group.day >= first)
                .collect(),
        )
    }

    pub(super) fn count(&mut self, time: Timestamp, shape: LaunchShape, cause: Option<String>) {
        self.add(
            TallyGroup {
                day: day_of(time),
                shape,
                cause,
            },
            1,
        );
    }

    pub(super) fn add(&mut self, group: TallyGroup, count: u32) {
        let sum = self.0.entry(group).or_default();
        *sum = sum.saturating_add(count);
    }

    /// Encodes the tally. If it is too large, the oldest groups are left out.
    pub(super) fn encode(&self) -> String {
        let mut room = TALLY_BYTES;
        let fits = |pair: &(&TallyGroup, &u32)| {
            room = room.saturating_sub(encode(pair).len());
            room > 0
        };
        encode(&self.0.iter().rev().take_while(fits).collect::<Vec<_>>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_format_is_read() {
        let record = concat!(
            r#"v1 {"claim":"win-a","uid":"u","nodePool":"win","instance":"i-1","nodeClass":"c","image":"ami-1","#,
            r#""instanceType":"m5.large","zone":"z","time":"2026-01-08T00:00:00Z","cause":"A1","diagnosis":{"outcome":"#,
            r#""failed","stage":"identity","causes":[{"id":"A1","stage":"identity","title":"t","confidence":"certain","#,
            r#""fatal":true,"evidence":["e"],"locations":["l"],"fix":"f"}],"timeline":[{"milestone":"launched","#,
            r#""time":null,"text":""}]},"facts":{"overdue":true},"gaps":{"ssm":"g"},"excerpts":{"console":"x"}}"#,
        );
        let tally = r#"v1 [[{"day":"2026-01-02","zone":"z","cause":"A1"},2],[{"day":"2026-01-01","zone":"z"},9]]"#;
        let data = [
            ("claim.win-a", record),
            ("claim.newer", "v2 {}"),
            ("tally", tally),
        ];
        let data: Texts = data
            .map(|(key, text)| (key.to_owned(), text.to_owned()))
            .into();
        let [record] = &JoinFailureRecord::all(&data)[..] else {
            panic!("one record can be read")
        };
        assert_eq!(
            (
                &*record.shape.image,
                &*record.diagnosis.causes[0].evidence[0]
            ),
            ("ami-1", "e")
        );
        assert_eq!(
            JoinFailureRecord::decode(&record.encode()).as_ref(),
            Some(record)
        );
        assert_eq!(
            Vec::from_iter(JoinTally::read(record.time, &data).0.into_values()),
            [2],
            "the eighth day is dropped"
        );
    }

    #[test]
    fn no_evidence_makes_a_record_too_long() {
        let unauthorized = format!(
            "E0101 kubelet.go:1] \"Unable to register node\" err=\"Unauthorized\" {}\n",
            "\"é".repeat(400)
        );
        for line in [&unauthorized, "\u{1}\u{1}\u{1}\n", "é"] {
            let mut evidence = JoinEvidence::default();
            evidence.facts.overdue = true;
            evidence
                .texts
                .extend((0..12).map(|source| (format!("boot/{source}"), line.repeat(60))));
            evidence.gaps.insert("ssm".into(), "x".repeat(20_000));
            let record = JoinFailureRecord::new(
                Timestamp::UNIX_EPOCH,
                "demo",
                &NodeClaim::default(),
                &evidence,
                evidence.diagnose(),
            );
            assert!(
                record.encode().len() <= RECORD_BYTES && !record.cause.is_empty(),
                "{record:?}"
            );
        }
    }

    #[test]
    fn a_long_tally_keeps_its_newest_groups() {
        let mut tally = JoinTally::default();
        let time = |day: i64| later(Timestamp::UNIX_EPOCH, seconds(day * 24 * 3600));
        (0..5000).for_each(|n| {
            tally.count(
                time(n / 1000),
                LaunchShape {
                    image: n.to_string(),
                    ..LaunchShape::default()
                },
                None,
            )
        });
        let data = Texts::from([(TALLY_KEY.to_owned(), tally.encode())]);
        let kept = JoinTally::read(time(4), &data).0;
        assert!(
            data[TALLY_KEY].len() <= TALLY_BYTES
                && kept.keys().all(|group| group.day > day_of(time(0)))
        );
        assert_eq!(
            kept.keys()
                .filter(|group| group.day == day_of(time(4)))
                .count(),
            1000
        );
    }
}
