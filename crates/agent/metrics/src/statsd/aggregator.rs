//! Aggregates StatsD lines over an interval, in bounded memory, and turns them into EMF records.

use std::collections::{BTreeMap, HashMap, HashSet};

use joiner_agent_base::emf::{EmfFormat, EmfRecord, MetricValue};
use joiner_agent_base::listen::Refusal;

use super::line::{SeriesUpdate, Tags, parse};

/// All the series of one interval may take this much memory.
const MEMORY_BYTES: usize = 4 << 20;
/// These three estimate the memory of a series, a tag and a bucket, beside their text.
const SERIES_BYTES: usize = 200;
const TAG_BYTES: usize = 80;
const BUCKET_BYTES: usize = 48;
/// The bounds of a timer's neighbouring buckets differ by this factor.
const BUCKET_RATIO: f64 = 1.1;

/// The state of one series within an interval.
enum Aggregate {
    Number(f64),
    Members(HashSet<u64>),
    /// Each bucket has the weighted sum and the total weight of its samples.
    Samples {
        buckets: BTreeMap<(bool, i32), (f64, f64)>,
        min: f64,
        max: f64,
    },
}

impl Aggregate {
    fn new(update: SeriesUpdate) -> Self {
        match update {
            SeriesUpdate::Member(_) => Self::Members(HashSet::new()),
            SeriesUpdate::Sample(value, _) => Self::Samples {
                buckets: BTreeMap::new(),
                min: value,
                max: value,
            },
            _ => Self::Number(0.0),
        }
    }

    fn entries(&self) -> usize {
        match self {
            Self::Number(_) => 0,
            Self::Members(members) => members.len(),
            Self::Samples { buckets, .. } => buckets.len(),
        }
    }

    /// Applies an update. Returns false if it needs more memory while there is no `room`.
    fn apply(&mut self, update: SeriesUpdate, room: bool) -> bool {
        match (self, update) {
            (Self::Number(number), SeriesUpdate::Count(value) | SeriesUpdate::Adjust(value)) => {
                *number += value
            }
            (Self::Number(number), SeriesUpdate::Gauge(value)) => *number = value,
            (Self::Members(members), SeriesUpdate::Member(member)) => {
                let member = xxhash_rust::xxh3::xxh3_64(member.as_bytes());
                return members.contains(&member) || room && members.insert(member);
            }
            (Self::Samples { buckets, min, max }, SeriesUpdate::Sample(value, weight)) => {
                let bucket = (value < 0.0, value.abs().log(BUCKET_RATIO).floor() as i32);
                if !room && !buckets.contains_key(&bucket) {
                    return false;
                }
                let (sum, count) = buckets.entry(bucket).or_default();
                *sum += value * weight;
                *count += weight;
                *min = min.min(value);
                *max = max.max(value);
            }
            _ => return false,
        }
        true
    }

    fn into_reading(self) -> MetricValue {
        match self {
            Self::Number(number) => number.into(),
            Self::Members(members) => (members.len() as f64).into(),
            Self::Samples { buckets, min, max } => {
                let sum = buckets.values().map(|(sum, _)| sum).sum();
                let buckets = buckets
                    .into_values()
                    .map(|(sum, count)| (sum / count, count))
                    .collect();
                MetricValue::Distribution {
                    buckets,
                    sum,
                    min,
                    max,
                }
            }
        }
    }
}

/// Aggregates the series of one interval.
#[derive(Default)]
pub struct StatsdAggregator {
    series: HashMap<(String, Tags), Aggregate>,
    bytes: usize,
}

/// Says how series are turned into records.
#[derive(Default)]
pub struct RecordOptions {
    pub namespace: String,
    /// This replaces each dot in a metric's name.
    pub separator: String,
    /// Every series gets these dimensions.
    pub common: Tags,
    /// These further dimension sets come from `aggregation_dimensions`.
    pub rollups: Vec<Vec<String>>,
    pub high_resolution: bool,
}

impl StatsdAggregator {
    /// Adds the lines of a datagram. A line that is refused does not affect the others.
    pub fn add_datagram(&mut self, datagram: &[u8], mut refuse: impl FnMut(Refusal)) {
        for line in datagram
            .split(|byte| *byte == b'\n')
            .map(<[u8]>::trim_ascii)
            .filter(|line| !line.is_empty())
        {
            match str::from_utf8(line).ok().and_then(parse) {
                Some((name, series)) => {
                    for (tags, updates) in series {
                        if !self.apply((name.to_owned(), tags), &updates) {
                            refuse(Refusal::Series);
                        }
                    }
                }
                None => refuse(Refusal::Malformed),
            }
        }
    }

    fn apply(&mut self, key: (String, Tags), updates: &[SeriesUpdate]) -> bool {
        let Some(first) = updates.first() else {
            return true;
        };
        let room = self.bytes < MEMORY_BYTES;
        if !room && !self.series.contains_key(&key) {
            return false;
        }
        let aggregate = self.series.entry(key).or_insert_with_key(|(name, tags)| {
            let tags = tags
                .iter()
                .map(|(key, value)| TAG_BYTES + key.len() + value.len());
            self.bytes += SERIES_BYTES + name.len() + tags.sum::<usize>();
            Aggregate::new(*first)
        });
        let before = aggregate.entries();
        let mut applied = true;
        for update in updates {
            applied &= aggregate.apply(*update, room);
        }
        self.bytes += (aggregate.entries() - before) * BUCKET_BYTES;
        applied
    }

    pub fn into_records(
        self,
        record_options: &RecordOptions,
        millis: i64,
    ) -> impl Iterator<Item = EmfRecord> {
        self.series
            .into_iter()
            .map(move |((name, tags), aggregate)| {
                let mut record =
                    EmfRecord::new(EmfFormat::Standard, &record_options.namespace, millis);
                record.high_resolution = record_options.high_resolution;
                let dimensions = || record_options.common.iter().chain(&tags);
                for (key, value) in dimensions() {
                    record.text(key, value);
                }
                let mut sets = vec![dimensions().map(|(key, _)| key.clone()).collect()];
                sets.extend_from_slice(&record_options.rollups);
                record.metric(
                    &name.replace('.', &record_options.separator),
                    "",
                    aggregate.into_reading(),
                    &sets,
                );
                record
            })
    }
}
