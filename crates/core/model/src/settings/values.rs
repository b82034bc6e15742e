//! Reads the values of settings. An error says what was expected.

use std::fmt::Display;
use std::str::FromStr;

use jiff::SignedDuration;

use crate::{Commitment, FeatureGates, Limits, OnDemandFloor, quantity};

type Parsed<T> = Result<T, String>;

/// Parses a duration that is not negative, as Go writes it: `90s`, `1h30m`, `500ms` or `0`.
pub fn parse_duration(text: &str) -> Parsed<SignedDuration> {
    let mut total = SignedDuration::ZERO;
    let mut rest = if text == "0" { "0s" } else { text };
    loop {
        let (part, after) =
            duration_part(rest).ok_or("expected a duration such as 90s or 1h30m")?;
        total = total.saturating_add(part).min(LONGEST_DURATION);
        rest = after;
        if rest.is_empty() {
            return Ok(total);
        }
    }
}

/// Go's longest duration is some 292 years, which can be added to any time of this millennium.
const LONGEST_DURATION: SignedDuration = SignedDuration::from_nanos(i64::MAX);

/// Karpenter's schemas allow units in any order and more than once, which jiff's own reader does
/// not.
fn duration_part(text: &str) -> Option<(SignedDuration, &str)> {
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let (number, rest) = text.split_at(text.find(|c| !is_numeric(c))?);
    let (unit, rest) = rest.split_at(rest.find(is_numeric).unwrap_or(rest.len()));
    let units = [
        ("h", 3600e9),
        ("m", 60e9),
        ("s", 1e9),
        ("ms", 1e6),
        ("us", 1e3),
        ("µs", 1e3),
        ("ns", 1.0),
    ];
    let (_, nanoseconds) = units.into_iter().find(|(name, _)| *name == unit)?;
    Some((
        SignedDuration::from_nanos((number.parse::<f64>().ok()? * nanoseconds).round() as i64),
        rest,
    ))
}

/// Parses a timeout, which must be from ten seconds to a week.
pub fn wait(text: &str) -> Parsed<SignedDuration> {
    let length = Some(parse_duration(text)?)
        .filter(|length| (10..=7 * 24 * 3600).contains(&length.as_secs()));
    length.ok_or_else(|| "expected a duration from 10s to 168h".to_owned())
}

pub fn parsed<T: FromStr<Err: Display>>(text: &str) -> Parsed<T> {
    text.parse().map_err(|error: T::Err| error.to_string())
}

pub fn switch(text: &str) -> Parsed<bool> {
    text.to_ascii_lowercase()
        .parse()
        .map_err(|_| "expected true or false".to_owned())
}

pub fn count(text: &str) -> Parsed<u32> {
    text.parse()
        .map_err(|_| "expected a whole number that is not negative".to_owned())
}

pub fn dollars(text: &str) -> Parsed<f64> {
    let amount = text
        .parse()
        .ok()
        .filter(|amount| (0.0..=1e9).contains(amount));
    amount.ok_or_else(|| "expected USD an hour, such as 0.02".to_owned())
}

/// Parses a percentage into a share of 1. A bare `0.2` could mean either, so it is refused.
pub fn share(text: &str, least: u32, most: u32) -> Parsed<f64> {
    let number = text
        .strip_suffix('%')
        .map(str::trim)
        .map_or_else(|| count(text).map(f64::from), parsed::<f64>);
    let percent = number
        .ok()
        .filter(|percent| (f64::from(least)..=f64::from(most)).contains(percent));
    percent
        .map(|percent| percent / 100.0)
        .ok_or_else(|| format!("expected a percentage from {least}% to {most}%"))
}

/// Parses items that are on lines of their own, or have `separator` between them.
pub fn list<T>(text: &str, separator: char, item: impl Fn(&str) -> Parsed<T>) -> Parsed<Vec<T>> {
    text.split([separator, '\n'])
        .map(str::trim)
        .filter(|part| !part.is_empty())
        .map(item)
        .collect()
}

fn pairs<T>(text: &str, item: impl Fn(&str, &str) -> Parsed<T>) -> Parsed<Vec<T>> {
    list(text, ',', |pair| match pair.split_once('=') {
        Some((name, value)) if !name.is_empty() => item(name.trim(), value.trim()),
        _ => Err(format!("expected NAME=VALUE, not {pair:?}")),
    })
}

pub fn limits(text: &str) -> Parsed<Limits> {
    let limit = |name: &str, amount: &str| {
        if !["cpu", "memory", "pods", "ephemeral-storage", "nodes"].contains(&name)
            && !name.contains('/')
        {
            return Err(format!(
                "{name:?} is not a resource such as cpu, memory, nodes or nvidia.com/gpu"
            ));
        }
        Ok((
            name.to_owned(),
            quantity::parse(name, amount).map_err(|error| error.to_string())?,
        ))
    };
    pairs(text, limit).map(Limits::from_iter)
}

pub fn savings_plans(text: &str) -> Parsed<Vec<Commitment>> {
    pairs(text, |family, hourly| {
        if family.contains('.') {
            return Err(format!(
                "expected compute or an instance family such as m6i, not {family:?}"
            ));
        }
        let family = (family != "compute").then(|| family.to_owned());
        Ok(Commitment::SavingsPlan {
            family,
            hourly: dollars(hourly)?,
        })
    })
}

pub fn reserved_instances(text: &str) -> Parsed<Vec<Commitment>> {
    pairs(text, |place, number| {
        let (instance_type, zone) = place
            .split_once('@')
            .map_or((place, None), |(name, zone)| (name, Some(zone)));
        if !instance_type.contains('.') {
            return Err(format!(
                "expected an instance type such as m6i.large, not {instance_type:?}"
            ));
        }
        Ok(Commitment::ReservedInstances {
            instance_type: instance_type.to_owned(),
            zone: zone.map(str::to_owned),
            count: count(number)?,
        })
    })
}

impl FromStr for OnDemandFloor {
    type Err = String;

    fn from_str(text: &str) -> Parsed<Self> {
        let floor = if text.ends_with('%') {
            share(text, 0, 100).map(Self::Share)
        } else {
            count(text).map(Self::Nodes)
        };
        floor.map_err(|_| "expected a number of nodes, or a percentage up to 100%".to_owned())
    }
}

/// Unknown gates are ignored, as in Karpenter.
impl FromStr for FeatureGates {
    type Err = String;

    fn from_str(text: &str) -> Parsed<Self> {
        let mut gates = Self::default();
        for (name, on) in pairs(text, |name, on| Ok((name.to_owned(), switch(on)?)))? {
            match name.as_str() {
                "ReservedCapacity" => gates.reserved_capacity = on,
                "NodeRepair" => gates.node_repair = on,
                "SpotToSpotConsolidation" => gates.spot_to_spot_consolidation = on,
                "NodeOverlay" => gates.node_overlay = on,
                "StaticCapacity" => gates.static_capacity = on,
                "CapacityBuffer" => gates.capacity_buffer = on,
                _ => {}
            }
        }
        Ok(gates)
    }
}
