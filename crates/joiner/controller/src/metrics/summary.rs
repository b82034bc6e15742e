//! Prometheus summaries, which Karpenter has for two durations and `prometheus-client` lacks.

use std::collections::VecDeque;
use std::fmt::Write;
use std::time::{Duration, Instant};

const QUANTILES: [f64; 5] = [0.0, 0.5, 0.9, 0.99, 1.0];
/// The quantiles cover this window, as in Go's client.
const WINDOW: Duration = Duration::from_mins(10);
const MAX_SAMPLES: usize = 4096;

/// The recent observations of one series, and the count and sum of all.
#[derive(Debug, Clone, Default)]
pub struct Summary {
    recent: VecDeque<(Instant, f64)>,
    count: u64,
    sum: f64,
}

impl Summary {
    pub fn observe(&mut self, value: f64) {
        if self.recent.len() == MAX_SAMPLES {
            self.recent.pop_front();
        }
        self.recent.push_back((Instant::now(), value));
        self.count += 1;
        self.sum += value;
    }

    /// The values of `labels` are names of objects, which need no escapes.
    pub fn write(
        &self,
        text: &mut String,
        name: &str,
        labels: &[(&str, String)],
    ) -> std::fmt::Result {
        let in_window = self
            .recent
            .iter()
            .filter(|(time, _)| time.elapsed() < WINDOW);
        let mut sorted: Vec<f64> = in_window.map(|(_, value)| *value).collect();
        sorted.sort_by(f64::total_cmp);
        let labels: String = labels
            .iter()
            .map(|(key, value)| format!("{key}=\"{value}\","))
            .collect();
        for quantile in QUANTILES {
            let rank = (quantile * sorted.len() as f64).ceil() as usize;
            let value = sorted.get(rank.saturating_sub(1)).unwrap_or(&f64::NAN);
            writeln!(text, "{name}{{{labels}quantile=\"{quantile}\"}} {value}")?;
        }
        let labels = labels
            .strip_suffix(',')
            .map_or(String::new(), |labels| format!("{{{labels}}}"));
        writeln!(
            text,
            "{name}_sum{labels} {}\n{name}_count{labels} {}",
            self.sum, self.count
        )
    }
}
