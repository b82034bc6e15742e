//! Tests a node's metrics.

mod bill;
mod contract;
mod devices;
mod insights;
mod listeners;
mod machine;
mod prometheus;
mod slow;
mod spikes;

use std::collections::BTreeMap;

use joiner_testbed::cloudwatch::emf::Metric;
use joiner_testbed::{Process, eventually, free_port, http_get};
use serde_json::Value;

use crate::running::Site;

/// The real program, running with `--only metrics`.
struct Agent {
    process: Process,
    health: u16,
}

impl Agent {
    fn start(site: &Site, config: &Value, flags: &[&str]) -> Self {
        Self::start_with(site, config, flags, &[])
    }

    fn start_with(site: &Site, config: &Value, flags: &[&str], variables: &[(&str, &str)]) -> Self {
        let health = free_port();
        let mut config = config.clone();
        config["logs"]["force_flush_interval"] = 0.into();
        let mut command = site.command(&[
            "--only",
            "metrics",
            "--bind",
            "127.0.0.1",
            "--shutdown-seconds",
            "10",
        ]);
        command
            .args(["--listen", &format!("127.0.0.1:{health}"), "--config"])
            .arg(site.node.config(&config));
        Self {
            process: site.spawn(command.args(flags).envs(variables.iter().copied())),
            health,
        }
    }

    fn health(&self) -> Value {
        let (_, body) = eventually("the health endpoint", || http_get(self.health, "/readyz"));
        serde_json::from_str(&body).unwrap()
    }

    /// Returns the value of one of the agent's own metrics, or zero if it is not served.
    fn count(&self, series: &str) -> u64 {
        let (_, page) = eventually("the agent's metrics", || http_get(self.health, "/metrics"));
        let value = page
            .lines()
            .find_map(|line| line.strip_prefix(&format!("joiner_agent_{series} ")));
        value.map_or(0, |value| value.parse().unwrap())
    }

    fn dropped(&self, listener: &str, reason: &str) -> u64 {
        self.count(&format!(
            "packets_dropped_total{{listener=\"{listener}\",reason=\"{reason}\"}}"
        ))
    }
}

/// Returns the data points of the series that has exactly these dimensions.
fn points(site: &Site, name: &str, dimensions: &[(&str, &str)]) -> Vec<Metric> {
    let wanted: BTreeMap<_, _> = dimensions
        .iter()
        .map(|(key, value)| (key.to_string(), value.to_string()))
        .collect();
    let service = site.cloudwatch.service();
    service
        .metrics()
        .iter()
        .filter(|metric| metric.name == name && metric.dimensions == wanted)
        .cloned()
        .collect()
}

fn wait_for(site: &Site, name: &str, dimensions: &[(&str, &str)]) -> Metric {
    eventually(&format!("{name} by {dimensions:?}"), || {
        points(site, name, dimensions).pop()
    })
}
