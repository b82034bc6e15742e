//! Parses one line of StatsD.

use std::collections::BTreeMap;

use joiner_agent_base::emf::is_name;

/// CloudWatch allows 30 dimensions, and the agent usually adds up to three.
const MAX_TAGS: usize = 27;
const TYPE_TAG: &str = "metric_type";
const LARGEST: f64 = 1e100;

/// Pairs of key and value, sorted by key.
pub type Tags = Vec<(String, String)>;

/// What one line does to its series.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SeriesUpdate<'a> {
    Count(f64),
    Gauge(f64),
    Adjust(f64),
    Member(&'a str),
    /// A timing or histogram value, and its weight, which is the inverse of the sample rate.
    Sample(f64, f64),
}

/// The updates that one line makes to one series, which its tags name.
pub type SeriesUpdates<'a> = (Tags, Vec<SeriesUpdate<'a>>);

/// The `VALUE|TYPE[|@RATE]` of a line. DogStatsD packs several numbers into one, as `1:2:3|ms`.
struct Measurement<'a> {
    values: &'a str,
    kind: &'a str,
    rate: f64,
}

impl<'a> Measurement<'a> {
    /// Returns the value of the tag `metric_type`, and an update for each value.
    fn updates(&self) -> Option<(&'static str, Vec<SeriesUpdate<'a>>)> {
        let kind = match self.kind {
            "s" => return Some(("set", vec![SeriesUpdate::Member(self.values)])),
            "c" => "counter",
            "g" => "gauge",
            "ms" => "timing",
            "h" | "d" => "histogram",
            _ => return None,
        };
        let update = |text: &str| {
            let number = text.parse().ok().filter(|it: &f64| it.abs() < LARGEST)?;
            Some(match self.kind {
                "c" => SeriesUpdate::Count(number / self.rate),
                "g" if text.starts_with(['+', '-']) => SeriesUpdate::Adjust(number),
                "g" => SeriesUpdate::Gauge(number),
                _ => SeriesUpdate::Sample(number, 1.0 / self.rate),
            })
        };
        let updates = self.values.split(':').map(update).collect::<Option<_>>()?;
        Some((kind, updates))
    }
}

/// Splits a field at the colon after which the line's next value starts.
fn before_next_value(field: &str) -> (&str, Option<&str>) {
    field
        .split_once(':')
        .map_or((field, None), |(own, next)| (own, Some(next)))
}

/// Parses `NAME[,TAG=VALUE...]:VALUE|TYPE[|@RATE][:VALUE|TYPE[|@RATE]...][|#TAG:VALUE,...]`.
pub fn parse(line: &str) -> Option<(&str, Vec<SeriesUpdates<'_>>)> {
    let mut fields = line.split('|');
    let (bucket, first) = fields.next()?.split_once(':')?;
    let mut bucket = bucket.split(',');
    let name = bucket.next()?;
    let mut tags: Vec<_> = bucket
        .map(|tag| tag.split_once('='))
        .collect::<Option<_>>()?;
    let mut measurements = Vec::<Measurement>::new();
    let mut untyped = Some(first);
    for field in fields {
        if let Some(list) = field.strip_prefix('#') {
            let named = list.split(',').filter(|tag| !tag.is_empty());
            tags.extend(named.map(|tag| tag.split_once(':').unwrap_or((tag, ""))));
        } else if let Some(values) = untyped {
            let (kind, next) = before_next_value(field);
            let rate = 1.0;
            measurements.push(Measurement { values, kind, rate });
            untyped = next;
        } else if let Some(field) = field.strip_prefix('@') {
            let (rate, next) = before_next_value(field);
            let rate = rate.parse().ok();
            measurements.last_mut()?.rate = rate.filter(|rate| (1e-9..=1.0).contains(rate))?;
            untyped = next;
        }
    }
    let usable = untyped.is_none()
        && is_name(name)
        && name != TYPE_TAG
        && tags.len() <= MAX_TAGS
        && tags.iter().all(|(key, _)| is_name(key) && *key != name);
    if !usable {
        return None;
    }
    // Updates are grouped so that the tags are copied once for each type, not for each value.
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    for measurement in measurements {
        let (kind, updates) = measurement.updates()?;
        by_kind.entry(kind).or_default().extend(updates);
    }
    let series = by_kind
        .into_iter()
        .map(|(kind, updates)| (owned(&tags, kind), updates));
    Some((name, series.collect()))
}

/// Returns a series' tags. CloudWatch refuses a blank dimension, so such a value gets a stand-in.
fn owned(tags: &[(&str, &str)], kind: &str) -> Tags {
    let sorted = BTreeMap::from_iter(tags.iter().copied().chain([(TYPE_TAG, kind)]));
    let pair = |(key, value): (&str, &str)| {
        let blank = value.trim().is_empty();
        let value = if blank { "<empty>" } else { value };
        (key.to_owned(), value.to_owned())
    };
    sorted.into_iter().map(pair).collect()
}
