//! Parses one line of StatsD.

use std::collections::BTreeMap;

use joiner_agent_base::emf::is_name;

/// CloudWatch allows 30 dimensions, and the agent adds up to three.
const MAX_TAGS: usize = 27;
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

/// Parses a line of the form `NAME[,TAG=VALUE...]:VALUE|TYPE[|@RATE][|#TAG:VALUE,...]`.
pub fn parse(line: &str) -> Option<(&str, Tags, SeriesUpdate<'_>)> {
    let mut fields = line.split('|');
    let (bucket, value) = fields.next()?.split_once(':')?;
    let kind = fields.next()?;
    let mut bucket = bucket.split(',');
    let name = bucket.next()?;
    let mut rate = 1.0;
    let mut tags: Vec<_> = bucket
        .map(|tag| tag.split_once('='))
        .collect::<Option<_>>()?;
    for field in fields {
        if let Some(text) = field.strip_prefix('@') {
            rate = text
                .parse()
                .ok()
                .filter(|rate| (1e-9..=1.0).contains(rate))?;
        } else if let Some(list) = field.strip_prefix('#') {
            let named = list.split(',').filter(|tag| !tag.is_empty());
            tags.extend(named.map(|tag| tag.split_once(':').unwrap_or((tag, ""))));
        }
    }
    let number = || {
        value
            .parse()
            .ok()
            .filter(|number: &f64| number.abs() < LARGEST)
    };
    let (kind, update) = match kind {
        "c" => ("counter", SeriesUpdate::Count(number()? / rate)),
        "g" if value.starts_with(['+', '-']) => ("gauge", SeriesUpdate::Adjust(number()?)),
        "g" => ("gauge", SeriesUpdate::Gauge(number()?)),
        "s" => ("set", SeriesUpdate::Member(value)),
        "ms" => ("timing", SeriesUpdate::Sample(number()?, 1.0 / rate)),
        "h" | "d" => ("histogram", SeriesUpdate::Sample(number()?, 1.0 / rate)),
        _ => return None,
    };
    tags.push(("metric_type", kind));
    let usable = is_name(name)
        && tags.len() <= MAX_TAGS + 1
        && tags.iter().all(|(key, _)| is_name(key) && *key != name);
    let owned = |(key, value): (&str, &str)| {
        (
            key.to_owned(),
            if value.trim().is_empty() {
                "<empty>"
            } else {
                value
            }
            .to_owned(),
        )
    };
    if !usable {
        return None;
    }
    Some((
        name,
        BTreeMap::from_iter(tags).into_iter().map(owned).collect(),
        update,
    ))
}
