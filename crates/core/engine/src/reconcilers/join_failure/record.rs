//! The stored form of failed joins, and of the count of all joins. Each value is `v1`, a space, and JSON.

use std::collections::BTreeMap;

use jiff::civil::Date;
use jiff::tz::TimeZone;
use joiner_diagnose_logs::{Diagnosis, Facts};
use joiner_model::cloud::instance_id;
use joiner_model::join::Texts;
use joiner_model::{NodeClaim, Operator, Timestamp, keys};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Dossier;
use crate::time::{later, seconds};

const VERSION: &str = "v1 ";
pub(super) const RECORD_PREFIX: &str = "claim.";
pub(super) const TALLY_KEY: &str = "tally";
/// With the tally, the records stay well under the megabyte that a ConfigMap may hold.
pub(super) const MOST_RECORDS: usize = 40;
const RECORD_BYTES: usize = 12 * 1024;
const TALLY_BYTES: usize = 256 * 1024;
/// Today included.
pub const TALLY_DAYS: i64 = 7;

fn decode<T: DeserializeOwned>(text: &str) -> Option<T> {
    serde_json::from_str(text.strip_prefix(VERSION)?).ok()
}

fn encode(value: &impl Serialize) -> String {
    format!("{VERSION}{}", serde_json::to_string(value).expect("every map has text keys"))
}

/// What was launched, or was to be.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Shape {
    pub node_class: String,
    pub image: String,
    pub instance_type: String,
    pub zone: String,
}

impl Shape {
    pub fn of(claim: &NodeClaim) -> Self {
        let value = |key: &str| {
            let asked = claim.template.requirements.iter().find(|it| it.key == key && it.operator == Operator::In);
            claim.labels.get(key).or_else(|| asked?.values.first()).cloned().unwrap_or_default()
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
pub struct Record {
    pub cluster: String,
    pub claim: String,
    pub uid: String,
    pub node_pool: String,
    pub instance: Option<String>,
    #[serde(flatten)]
    pub shape: Shape,
    /// Of the verdict.
    pub time: Timestamp,
    /// The id of the likeliest cause.
    pub cause: String,
    pub diagnosis: Diagnosis,
    pub facts: Facts,
    pub gaps: Texts,
    /// The last lines of each source, masked.
    pub excerpts: Texts,
}

impl Record {
    pub(super) fn new(
        now: Timestamp,
        cluster: &str,
        claim: &NodeClaim,
        dossier: &Dossier,
        diagnosis: Diagnosis,
    ) -> Self {
        let mut record = Self {
            cluster: cluster.to_owned(),
            claim: claim.name.clone(),
            uid: claim.uid.clone(),
            node_pool: claim.pool().unwrap_or_default().to_owned(),
            instance: claim.status.provider_id.as_deref().and_then(instance_id).map(str::to_owned),
            shape: Shape::of(claim),
            time: now,
            cause: diagnosis.causes.first().map(|first| first.id.clone()).unwrap_or_default(),
            diagnosis,
            facts: dossier.facts.clone(),
            gaps: dossier.gaps.clone(),
            excerpts: Texts::new(),
        };
        while record.encode().len() > RECORD_BYTES && record.shorten() {}
        // Quoting may make a text up to six times as long.
        let room = RECORD_BYTES.saturating_sub(record.encode().len());
        for bytes in [room * 3 / 4, room / 8, 0] {
            record.excerpts = dossier.excerpts(bytes);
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
        // A key may be no longer than a name.
        format!("{RECORD_PREFIX}{}", self.claim).chars().take(253).collect()
    }

    pub(super) fn encode(&self) -> String {
        encode(self)
    }

    pub(super) fn decode(text: &str) -> Option<Self> {
        decode(text)
    }

    /// Those of the ConfigMap's data that can be read, newest first.
    pub fn all(data: &Texts) -> Vec<Self> {
        let stored = data.iter().filter(|(key, _)| key.starts_with(RECORD_PREFIX));
        let mut records: Vec<Self> = stored.filter_map(|(_, text)| decode(text)).collect();
        records.sort_by_key(|record| std::cmp::Reverse(record.time));
        records
    }
}

/// The joins of one day, in UTC, that had the same shape and the same end.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Group {
    pub day: Date,
    #[serde(flatten)]
    pub shape: Shape,
    /// `None` for those that worked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
}

/// It is stored as a list of pairs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tally(pub BTreeMap<Group, u32>);

fn day_of(time: Timestamp) -> Date {
    TimeZone::UTC.to_datetime(time).date()
}

impl Tally {
    /// The last [`TALLY_DAYS`] days of the ConfigMap's data.
    pub fn read(now: Timestamp, data: &Texts) -> Self {
        let pairs: Vec<(Group, u32)> = data.get(TALLY_KEY).and_then(|text| decode(text)).unwrap_or_default();
        let first = day_of(later(now, seconds((1 - TALLY_DAYS) * 24 * 3600)));
        Self(pairs.into_iter().filter(|(group, _)| group.day >= first).collect())
    }

    pub(super) fn count(&mut self, time: Timestamp, shape: Shape, cause: Option<String>) {
        self.add(Group { day: day_of(time), shape, cause }, 1);
    }

    pub(super) fn add(&mut self, group: Group, count: u32) {
        let sum = self.0.entry(group).or_default();
        *sum = sum.saturating_add(count);
    }

    /// Past its limit, the oldest groups are left out.
    pub(super) fn encode(&self) -> String {
        let mut room = TALLY_BYTES;
        let fits = |pair: &(&Group, &u32)| {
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
        let data = [("claim.win-a", record), ("claim.newer", "v2 {}"), ("tally", tally)];
        let data: Texts = data.map(|(key, text)| (key.to_owned(), text.to_owned())).into();
        let [record] = &Record::all(&data)[..] else { panic!("one record can be read") };
        assert_eq!((&*record.shape.image, &*record.diagnosis.causes[0].evidence[0]), ("ami-1", "e"));
        assert_eq!(Record::decode(&record.encode()).as_ref(), Some(record));
        assert_eq!(Vec::from_iter(Tally::read(record.time, &data).0.into_values()), [2], "the eighth day is dropped");
    }

    #[test]
    fn no_evidence_makes_a_record_too_long() {
        let unauthorized =
            format!("E0101 kubelet.go:1] \"Unable to register node\" err=\"Unauthorized\" {}\n", "\"é".repeat(400));
        for line in [&unauthorized, "\u{1}\u{1}\u{1}\n", "é"] {
            let mut dossier = Dossier::default();
            dossier.facts.overdue = true;
            dossier.texts.extend((0..12).map(|source| (format!("boot/{source}"), line.repeat(60))));
            dossier.gaps.insert("ssm".into(), "x".repeat(20_000));
            let record =
                Record::new(Timestamp::UNIX_EPOCH, "demo", &NodeClaim::default(), &dossier, dossier.diagnose());
            assert!(record.encode().len() <= RECORD_BYTES && !record.cause.is_empty(), "{record:?}");
        }
    }

    #[test]
    fn a_long_tally_keeps_its_newest_groups() {
        let mut tally = Tally::default();
        let time = |day: i64| later(Timestamp::UNIX_EPOCH, seconds(day * 24 * 3600));
        (0..5000).for_each(|n| tally.count(time(n / 1000), Shape { image: n.to_string(), ..Shape::default() }, None));
        let data = Texts::from([(TALLY_KEY.to_owned(), tally.encode())]);
        let kept = Tally::read(time(4), &data).0;
        assert!(data[TALLY_KEY].len() <= TALLY_BYTES && kept.keys().all(|group| group.day > day_of(time(0))));
        assert_eq!(kept.keys().filter(|group| group.day == day_of(time(4))).count(), 1000);
    }
}
