//! Computes the SVG step charts of a simulation: cost, nodes and pending pods over time.

use std::fmt::Write;

use super::HistoryPoint;
use crate::units;

/// The width of a chart in SVG units. A line has at most one step for each unit.
pub const WIDTH: usize = 1000;
pub const HEIGHT: f64 = 100.0;
/// The possible distances between ticks, in seconds: from one second to a year.
const TIME_STEPS: [f64; 12] = [
    1.0, 10.0, 60.0, 300.0, 900.0, 3600.0, 10800.0, 21600.0, 86400.0, 6.048e5, 2.592e6, 3.1536e7,
];
const MAX_TICKS: f64 = 12.0;

/// One chart, ready for the template.
pub struct Chart {
    pub title: &'static str,
    pub class: &'static str,
    /// The value at the top edge.
    pub top: f64,
    /// The SVG path data. The path returns to the baseline outside the visible area, so that the
    /// line does not seem to fall at the end.
    pub path: String,
}

/// A label on the time axis.
pub struct Tick {
    /// The distance from the left edge, as a percentage of the width.
    pub percent: f64,
    pub label: String,
}

pub fn charts(history: &[HistoryPoint]) -> Vec<Chart> {
    let chart = |title, class, value: fn(&HistoryPoint) -> f64| {
        let columns = columns(history, value);
        let top = round_up(columns.iter().copied().fold(0.0, f64::max));
        Chart {
            title,
            class,
            top,
            path: path(&columns, top),
        }
    };
    if history.is_empty() {
        return Vec::new();
    }
    vec![
        chart("Cost, USD an hour", "cost", |moment| moment.hourly_cost),
        chart("Nodes", "nodes", |moment| moment.nodes as f64),
        chart("Pods without a node", "waiting", |moment| {
            moment.waiting_pods as f64
        }),
    ]
}

fn length(history: &[HistoryPoint]) -> f64 {
    history.last().map_or(0.0, |last| last.seconds).max(1.0)
}

pub fn ticks(history: &[HistoryPoint]) -> Vec<Tick> {
    let length = length(history);
    let step = TIME_STEPS
        .into_iter()
        .find(|step| length / step <= MAX_TICKS)
        .unwrap_or(length);
    let times = (0..)
        .map(|index| f64::from(index) * step)
        .take_while(|time| *time <= length);
    times
        .map(|time| Tick {
            percent: 100.0 * time / length,
            label: units::duration(time),
        })
        .collect()
}

/// Returns the highest value in each column of the chart, so that no short peak is lost.
fn columns(history: &[HistoryPoint], value: fn(&HistoryPoint) -> f64) -> Vec<f64> {
    let column = |moment: &HistoryPoint| {
        ((moment.seconds / length(history) * WIDTH as f64) as usize).min(WIDTH - 1)
    };
    let mut columns = vec![0.0; WIDTH];
    for (index, moment) in history.iter().enumerate() {
        let last = history.get(index + 1).map_or(WIDTH - 1, column);
        let held = columns.iter_mut().take(last + 1).skip(column(moment));
        held.for_each(|highest| *highest = value(moment).max(*highest));
    }
    columns
}

fn path(columns: &[f64], top: f64) -> String {
    let mut path = format!("M0 {HEIGHT}");
    let mut level = 0.0;
    for (x, value) in columns.iter().enumerate() {
        if *value != std::mem::replace(&mut level, *value) {
            let _ = write!(path, "H{x}V{:.1}", HEIGHT * (1.0 - value / top));
        }
    }
    format!("{path}H{}V{HEIGHT}", 2 * WIDTH)
}

/// Rounds up to a round number for the top of the scale, such as 30, 400 or 0.06.
fn round_up(value: f64) -> f64 {
    let unit = 10f64.powi(value.max(0.01).log10().floor() as i32);
    let round = [1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 10.0]
        .into_iter()
        .map(|digit| digit * unit)
        .find(|round| *round >= value);
    if value > 0.0 {
        (round.unwrap_or(value) * 100.0).round() / 100.0
    } else {
        1.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peak_of_one_second_shows_in_a_month() {
        let moment = |seconds, waiting_pods| HistoryPoint {
            seconds,
            waiting_pods,
            ..HistoryPoint::default()
        };
        let history = [
            moment(0.0, 0),
            moment(1e6, 30),
            moment(1e6 + 1.0, 0),
            moment(2e6, 0),
        ];
        let waiting = charts(&history).pop().unwrap();
        assert_eq!(
            (waiting.top, waiting.path.as_str()),
            (30.0, "M0 100H500V0.0H501V100.0H2000V100")
        );
        let labels: Vec<_> = ticks(&history).into_iter().map(|tick| tick.label).collect();
        assert_eq!(labels, ["0s", "7d", "14d", "21d"]);
    }
}
