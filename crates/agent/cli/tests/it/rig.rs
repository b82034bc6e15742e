//! The collector on real files, with a virtual clock and the test in CloudWatch's place.

use std::sync::Arc;
use std::time::{Duration, Instant};

use joiner_agent_base::config::ConfigFile;
use joiner_agent_base::delivery::collector::{Collector, Delivery, DeliveryLimits, Failure};
use joiner_agent_base::host::Host;
use joiner_agent_base::status::AgentStatus;
use joiner_agent_logs::inputs::add_node_inputs;
use joiner_agent_logs::settings::LogSettings;
use serde_json::Value;

use crate::node::Node;

pub const TICK: Duration = Duration::from_millis(500);

pub struct Rig {
    pub collector: Collector,
    pub status: Arc<AgentStatus>,
    pub now: Instant,
    pub in_flight: Vec<Delivery>,
}

pub fn limits() -> DeliveryLimits {
    let flush_interval = Duration::from_secs(5);
    DeliveryLimits {
        calls: 4,
        buffer_bytes: 4 << 20,
        spool_bytes: 1 << 30,
        orphaned_bytes: 1 << 30,
        flush_interval,
    }
}

/// Returns each event's stream and message.
pub fn events(delivery: &Delivery) -> Vec<(String, String)> {
    let batches = delivery
        .batches
        .iter()
        .map(|batch| (&batch.destination.log_stream_name, batch.decode().unwrap()));
    batches
        .flat_map(|(stream, events)| {
            events
                .into_iter()
                .map(|event| (stream.clone(), event.message))
        })
        .collect()
}

pub fn log_of(message: &str) -> String {
    serde_json::from_str::<Value>(message).unwrap()["log"]
        .as_str()
        .unwrap()
        .to_owned()
}

impl Rig {
    pub fn start(node: &Node, limits: DeliveryLimits) -> Self {
        Self::start_as(node, limits, false)
    }

    pub fn start_as(node: &Node, limits: DeliveryLimits, windows: bool) -> Self {
        Self::with_file(node, limits, windows, &ConfigFile::default())
    }

    pub fn configured(node: &Node, limits: DeliveryLimits, config: &Value) -> Self {
        let (file, _) = ConfigFile::parse(&config.to_string()).unwrap();
        Self::with_file(node, limits, false, &file)
    }

    fn with_file(node: &Node, limits: DeliveryLimits, windows: bool, file: &ConfigFile) -> Self {
        let host = Host {
            cluster: "c".into(),
            node: "n".into(),
            root: node.root().into(),
            windows,
            ..Default::default()
        };
        let status = Arc::<AgentStatus>::default();
        let now = Instant::now();
        let mut collector = Collector::new(Some(node.path("state")), limits, status.clone(), now);
        add_node_inputs(
            &mut collector,
            &host,
            &LogSettings::new(file, &host).unwrap(),
            None,
            now,
        );
        Self {
            collector,
            status,
            now,
            in_flight: Vec::new(),
        }
    }

    /// Moves the clock on, and steps until the collector would wait.
    pub fn tick(&mut self) {
        self.now += TICK;
        loop {
            let (deliveries, wait) = self.collector.step(self.now);
            self.in_flight.extend(deliveries);
            if !wait.is_zero() {
                return;
            }
        }
    }

    pub fn answer(&mut self, mut delivery: Delivery, outcome: Result<(), Failure>) {
        if outcome.is_ok() {
            delivery.batches.clear();
        }
        self.collector.delivered(delivery, outcome, self.now);
    }

    /// Answers every call in the same way for so many ticks, and returns the events that were
    /// accepted.
    pub fn run(&mut self, ticks: usize, outcome: Result<(), Failure>) -> Vec<(String, String)> {
        let mut accepted = Vec::new();
        for _ in 0..ticks {
            self.tick();
            for delivery in std::mem::take(&mut self.in_flight) {
                accepted.extend(outcome.map(|()| events(&delivery)).unwrap_or_default());
                self.answer(delivery, outcome);
            }
        }
        accepted
    }

    /// Returns the `log` of every record, until none has come for longer than any timeout or pause.
    pub fn drain(&mut self) -> Vec<String> {
        let rounds =
            std::iter::repeat_with(|| self.run(50, Ok(()))).take_while(|events| !events.is_empty());
        rounds
            .flatten()
            .map(|(_, message)| log_of(&message))
            .collect()
    }
}
