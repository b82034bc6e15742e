//! Disruption budgets and schedules: when, and how many of, a NodePool's nodes may be disrupted.

use std::fmt;
use std::str::FromStr;

use croner::parser::{CronParser, Seconds, Year};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

/// A NodePool's `spec.disruption`.
#[derive(Debug, Clone, PartialEq)]
pub struct Disruption {
    pub policy: ConsolidationPolicy,
    /// `None` stands for `Never`.
    pub consolidate_after: Option<SignedDuration>,
    pub budgets: Vec<DisruptionBudget>,
}

impl Default for Disruption {
    fn default() -> Self {
        Self {
            policy: ConsolidationPolicy::default(),
            consolidate_after: Some(SignedDuration::ZERO),
            budgets: vec![DisruptionBudget::default()],
        }
    }
}

/// Which of a NodePool's nodes may be consolidated.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ConsolidationPolicy {
    WhenEmpty,
    Balanced,
    #[default]
    WhenEmptyOrUnderutilized,
}

/// A limit on how many of a NodePool's nodes may be disrupted at once.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct DisruptionBudget {
    pub nodes: IntOrPercent,
    /// An empty list covers every reason.
    pub reasons: Vec<DisruptionReason>,
    /// A cron expression, and how long the budget is active after each hit.
    pub schedule: Option<(String, SignedDuration)>,
}

/// A number of nodes or pods, given outright or as a share of all.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IntOrPercent {
    Count(u32),
    Percent(u32),
}

impl Default for IntOrPercent {
    fn default() -> Self {
        Self::Percent(10)
    }
}

/// The reasons for voluntary disruption, which a budget can name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DisruptionReason {
    Empty,
    Drifted,
    Underutilized,
}

impl DisruptionReason {
    pub const ALL: [Self; 3] = [Self::Empty, Self::Drifted, Self::Underutilized];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Empty => "Empty",
            Self::Drifted => "Drifted",
            Self::Underutilized => "Underutilized",
        }
    }
}

impl fmt::Display for DisruptionReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl IntOrPercent {
    /// Returns how many of `total` this is, rounded up.
    pub fn of(self, total: u32) -> u32 {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => {
                u32::try_from((u64::from(total) * u64::from(percent)).div_ceil(100))
                    .unwrap_or(u32::MAX)
            }
        }
    }
}

impl fmt::Display for IntOrPercent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => write!(f, "{count}"),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

impl DisruptionBudget {
    pub fn covers(&self, reason: DisruptionReason) -> bool {
        self.reasons.is_empty() || self.reasons.contains(&reason)
    }

    /// Returns when the budget is active, or `None` if it always is.
    pub fn window(&self) -> Option<Result<Window, ScheduleError>> {
        self.schedule
            .as_ref()
            .map(|(cron, length)| Window::new(cron, *length))
    }
}

/// Joiner's own settings for disrupting one pool.
#[derive(Debug, Clone, PartialEq)]
pub struct DisruptionSettings {
    /// The time zone of the budgets' schedules and of [`Self::only_during`]. `None` stands for UTC.
    pub time_zone: Option<TimeZone>,
    /// If there are any windows, voluntary disruption starts only while one is open.
    pub only_during: Vec<Window>,
    pub rate: Option<Rate>,
    /// Whether expired nodes are replaced as drifted ones are: within budgets, and with the
    /// replacement first.
    pub gentle_expiry: bool,
    /// Whether the only replica of a Deployment is evicted only once its successor is Ready.
    pub surge_lone_replicas: bool,
    /// How many cheaper types a spot node that replaces one other spot node must be able to choose
    /// from.
    pub spot_to_spot_min_types: u32,
    /// The USD an hour that a consolidation must save for each pod that it evicts.
    pub min_saving_per_pod: f64,
    /// The share of the removed nodes' cost that a consolidation must save, from 0 to 1.
    pub min_saving_share: f64,
    /// Whether nodes that Karpenter launched are consolidated and repacked like any others.
    pub consolidate_adopted: bool,
}

impl Default for DisruptionSettings {
    fn default() -> Self {
        Self {
            time_zone: None,
            only_during: Vec::new(),
            rate: None,
            gentle_expiry: false,
            surge_lone_replicas: false,
            spot_to_spot_min_types: 15,
            min_saving_per_pod: 0.0005,
            min_saving_share: 0.02,
            consolidate_adopted: false,
        }
    }
}

/// Why a schedule, window or rate cannot be read.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ScheduleError {
    #[error("{0:?} is not a cron expression of five fields: {1}")]
    Cron(String, String),
    #[error("{0:?} is not a window such as \"0 22 * * 1-5 for 6h\"")]
    Window(String),
    #[error("{0:?} is not a rate such as 10/1h")]
    Rate(String),
}

/// A period of time that starts at each hit of a cron expression.
#[derive(Debug, Clone, PartialEq)]
pub struct Window {
    cron: croner::Cron,
    length: SignedDuration,
}

impl Window {
    pub fn new(cron: &str, length: SignedDuration) -> Result<Self, ScheduleError> {
        // Karpenter's cron library reads `5/10` as `5-59/10`.
        let parser = CronParser::builder()
            .seconds(Seconds::Disallowed)
            .year(Year::Disallowed)
            .sloppy_ranges(true)
            .build();
        let cron = parser
            .parse(cron)
            .map_err(|error| ScheduleError::Cron(cron.to_owned(), error.to_string()))?;
        Ok(Self { cron, length })
    }

    pub fn is_open(&self, now: Timestamp, zone: &TimeZone) -> bool {
        self.earliest_unfinished(now, zone)
            .is_some_and(|opening| opening <= now)
    }

    /// Returns the next moment at which [`Self::is_open`] may change.
    pub fn next_change(&self, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        let opening = self.earliest_unfinished(now, zone)?;
        if opening <= now {
            opening.checked_add(self.length).ok()
        } else {
            Some(opening)
        }
    }

    /// Returns the first opening that has not closed by `now`.
    fn earliest_unfinished(&self, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        let whole_second = Timestamp::from_second(now.as_second()).ok()?;
        let from = whole_second
            .checked_sub(self.length)
            .unwrap_or_default()
            .max(Timestamp::UNIX_EPOCH);
        let hit = self
            .cron
            .find_next_occurrence(&from.to_zoned_datetime(zone.clone()), false)
            .ok()?;
        Some(hit.timestamp())
    }
}

impl FromStr for Window {
    type Err = ScheduleError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let malformed = || ScheduleError::Window(text.to_owned());
        let (cron, length) = text.rsplit_once(" for ").ok_or_else(malformed)?;
        Self::new(
            cron.trim(),
            positive_duration(length).ok_or_else(malformed)?,
        )
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} for {:#}", self.cron, self.length)
    }
}

/// At most `nodes` disruptions start within any time of length `per`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rate {
    pub nodes: u32,
    pub per: SignedDuration,
}

impl FromStr for Rate {
    type Err = ScheduleError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(nodes, per): (&str, &str)| {
            Some(Self {
                nodes: nodes.trim().parse().ok()?,
                per: positive_duration(per)?,
            })
        };
        text.split_once('/')
            .and_then(parse)
            .ok_or_else(|| ScheduleError::Rate(text.to_owned()))
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{:#}", self.nodes, self.per)
    }
}

fn positive_duration(text: &str) -> Option<SignedDuration> {
    text.trim().parse().ok().filter(SignedDuration::is_positive)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(time: &str) -> Timestamp {
        time.parse().unwrap()
    }

    #[test]
    fn a_window_is_open_from_its_hit_until_just_before_its_end() {
        let window: Window = "0 22 * * 1-5 for 6h".parse().unwrap();
        for (time, open, change) in [
            ("2026-06-01T21:59:59.5Z", false, "2026-06-01T22:00:00Z"),
            ("2026-06-01T22:00:00Z", true, "2026-06-02T04:00:00Z"),
            ("2026-06-02T03:59:59.5Z", true, "2026-06-02T04:00:00Z"),
            ("2026-06-06T04:00:00Z", false, "2026-06-08T22:00:00Z"),
        ] {
            assert_eq!(window.is_open(at(time), &TimeZone::UTC), open, "{time}");
            assert_eq!(
                window.next_change(at(time), &TimeZone::UTC),
                Some(at(change)),
                "{time}"
            );
        }
    }

    #[test]
    fn a_window_follows_summer_time() {
        let window: Window = "0 9 * * * for 1h".parse().unwrap();
        let berlin = TimeZone::get("Europe/Berlin").unwrap();
        assert!(window.is_open(at("2026-03-28T08:30:00Z"), &berlin));
        assert!(window.is_open(at("2026-03-29T07:30:00Z"), &berlin));
        assert!(!window.is_open(at("2026-03-29T08:30:00Z"), &berlin));
    }

    #[test]
    fn a_day_that_never_comes_opens_no_window() {
        let window: Window = "0 0 30 2 * for 1h".parse().unwrap();
        assert!(!window.is_open(at("2026-03-02T00:30:00Z"), &TimeZone::UTC));
    }

    #[test]
    fn malformed_windows_and_rates_are_refused() {
        for text in [
            "0 22 * * *",
            "0 22 * * * for 0s",
            "0 25 * * * for 1h",
            "0 0 22 * * * for 1h",
            "",
        ] {
            assert!(text.parse::<Window>().is_err(), "{text}");
        }
        for text in ["10", "10/hour", "-1/1h", "1/-1h"] {
            assert_eq!(text.parse::<Rate>(), Err(ScheduleError::Rate(text.into())));
        }
        assert_eq!(
            "10/1h30m".parse(),
            Ok(Rate {
                nodes: 10,
                per: SignedDuration::from_mins(90)
            })
        );
    }
}
