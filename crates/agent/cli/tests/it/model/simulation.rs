//! The collector between logs in memory and a CloudWatch that fails by scope, on a virtual clock
//! that is fine enough to measure delays.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::delivery::batcher::Batcher;
use joiner_agent_base::delivery::collector::{Collector, Delivery, DeliveryLimits, Failure};
use joiner_agent_base::delivery::escaped::Escaped;
use joiner_agent_base::delivery::source::{Backlog, Source, SourceContext};
use joiner_agent_base::status::AgentStatus;
use serde_json::Value;
use tempfile::TempDir;

use super::faults::{Scope, Streams};

/// A call takes one tick.
pub const TICK: Duration = Duration::from_millis(50);
/// The flush interval and five seconds.
pub const PROMISE: Duration = Duration::from_secs(10);
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// CloudWatch calls any batch invalid that has such a line.
const POISON: &str = "poison";

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// What a fault does to a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    Fails(Failure),
    Hangs,
}

/// One line on its way to one stream.
pub struct Line {
    pub log: usize,
    pub destination: Arc<Destination>,
    pub written: Duration,
    pub arrivals: Vec<Duration>,
}

impl Line {
    /// Says whether it arrived exactly once, and within the promise of `healthy_from`.
    pub fn was_on_time(&self, healthy_from: Duration) -> bool {
        matches!(self.arrivals[..], [at] if at <= self.written.max(healthy_from) + PROMISE)
    }
}

#[derive(Default)]
struct Unsent {
    records: VecDeque<(Arc<Destination>, String)>,
    bytes: u64,
    deleted: bool,
    polls: usize,
}

struct MemorySource {
    unsent: Arc<Mutex<Unsent>>,
    taken: usize,
}

impl Source for MemorySource {
    fn poll(&mut self, _: &SourceContext) -> anyhow::Result<Backlog> {
        let mut unsent = self.unsent.lock().unwrap();
        unsent.polls += 1;
        Ok(Backlog {
            orphaned_bytes: if unsent.deleted { unsent.bytes } else { 0 },
            at_risk: unsent.deleted,
            ended: unsent.deleted,
            ..Backlog::of(unsent.bytes)
        })
    }

    fn read(&mut self, batcher: &mut Batcher, _: &SourceContext) -> anyhow::Result<bool> {
        let unsent = self.unsent.lock().unwrap();
        self.taken = 0;
        while !batcher.is_full()
            && let Some((destination, text)) = unsent.records.get(self.taken)
        {
            let now = batcher.now();
            batcher.push(destination, now, &Escaped::new(text), &Escaped::default());
            self.taken += 1;
        }
        Ok(self.taken < unsent.records.len())
    }

    fn commit(&mut self) -> Option<Value> {
        let mut unsent = self.unsent.lock().unwrap();
        let sent = unsent.records.drain(..std::mem::take(&mut self.taken));
        let bytes: usize = sent.map(|(_, text)| text.len()).sum();
        unsent.bytes -= bytes as u64;
        None
    }
}

struct Log {
    /// Each line goes to all of these.
    destinations: Vec<Arc<Destination>>,
    unsent: Arc<Mutex<Unsent>>,
}

pub struct Simulation {
    pub status: Arc<AgentStatus>,
    /// The time since the start.
    pub now: Duration,
    /// The first that hits a call counts.
    pub faults: Vec<(Scope, Effect)>,
    pub streams: Streams,
    pub lines: Vec<Line>,
    pub failed_calls: usize,
    pub peak_bytes: i64,
    collector: Collector,
    logs: Vec<Log>,
    /// Each call, and when it times out if it hangs.
    in_flight: Vec<(Delivery, Option<Duration>)>,
    started: Instant,
    _state: TempDir,
}

impl Simulation {
    pub fn new(limits: DeliveryLimits) -> Self {
        // The jitter of the collector's pauses comes from this thread's generator.
        fastrand::seed(1);
        let state = TempDir::new().unwrap();
        let status = Arc::<AgentStatus>::default();
        let started = Instant::now();
        Self {
            collector: Collector::new(Some(state.path().into()), limits, status.clone(), started),
            status,
            now: Duration::ZERO,
            faults: Vec::new(),
            streams: Streams::default(),
            lines: Vec::new(),
            failed_calls: 0,
            peak_bytes: 0,
            logs: Vec::new(),
            in_flight: Vec::new(),
            started,
            _state: state,
        }
    }

    /// Adds a log with a stream of its own in each group, and returns its number.
    pub fn add_log(&mut self, groups: &[&str]) -> usize {
        let log = self.logs.len();
        let unsent = Arc::<Mutex<Unsent>>::default();
        let source = MemorySource {
            unsent: unsent.clone(),
            taken: 0,
        };
        let now = self.started + self.now;
        self.collector.sources.add(format!("{log:05}"), source, now);
        let destination = |group: &&str| Destination::new(group, &format!("{group}-{log}"));
        self.logs.push(Log {
            destinations: groups.iter().map(destination).collect(),
            unsent,
        });
        log
    }

    pub fn add_logs(&mut self, count: usize, group: &str) -> Vec<usize> {
        (0..count).map(|_| self.add_log(&[group])).collect()
    }

    pub fn destinations(&self, log: usize) -> &[Arc<Destination>] {
        &self.logs[log].destinations
    }

    pub fn write(&mut self, log: usize, text: &str) {
        let mut unsent = self.logs[log].unsent.lock().unwrap();
        for destination in &self.logs[log].destinations {
            let text = format!("{} {text}", self.lines.len());
            unsent.bytes += text.len() as u64;
            unsent.records.push_back((destination.clone(), text));
            self.lines.push(Line {
                log,
                destination: destination.clone(),
                written: self.now,
                arrivals: Vec::new(),
            });
        }
    }

    pub fn write_poison(&mut self, log: usize) {
        self.write(log, POISON);
    }

    /// Ends a log's pod, so that its unsent lines exist only while the agent holds them.
    pub fn delete(&mut self, log: usize) {
        self.logs[log].unsent.lock().unwrap().deleted = true;
    }

    pub fn is_held(&self, log: usize) -> bool {
        self.logs[log].unsent.lock().unwrap().bytes > 0
    }

    pub fn polls(&self, log: usize) -> usize {
        self.logs[log].unsent.lock().unwrap().polls
    }

    pub fn tick(&mut self) {
        self.now += TICK;
        let now = self.started + self.now;
        for (mut delivery, hangs_until) in std::mem::take(&mut self.in_flight) {
            let effect = match hangs_until {
                Some(until) if self.now >= until => Some(Effect::Fails(Failure::Unavailable)),
                Some(_) => Some(Effect::Hangs),
                None => self.answer(&mut delivery),
            };
            match effect {
                None => self.collector.delivered(delivery, Ok(()), now),
                Some(Effect::Fails(failure)) => {
                    self.failed_calls += 1;
                    self.collector.delivered(delivery, Err(failure), now);
                }
                Some(Effect::Hangs) => {
                    let until = hangs_until.unwrap_or(self.now + CALL_TIMEOUT);
                    self.in_flight.push((delivery, Some(until)));
                }
            }
        }
        loop {
            let (deliveries, wait) = self.collector.step(now);
            self.in_flight
                .extend(deliveries.into_iter().map(|it| (it, None)));
            self.peak_bytes = self.peak_bytes.max(self.status.buffered_bytes.get());
            if !wait.is_zero() {
                return;
            }
        }
    }

    /// Stores the batches up to the first that fails.
    fn answer(&mut self, delivery: &mut Delivery) -> Option<Effect> {
        while let Some(batch) = delivery.batches.front() {
            let mut faults = self.faults.iter();
            let fault = faults.find(|(scope, _)| self.streams.is_in(scope, &batch.destination));
            if let Some((_, effect)) = fault {
                return Some(*effect);
            }
            self.streams.create(&batch.destination);
            let events = batch.decode().unwrap();
            if events.iter().any(|event| event.message.ends_with(POISON)) {
                return Some(Effect::Fails(Failure::Invalid));
            }
            for event in events {
                let (number, _) = event.message.split_once(' ').unwrap();
                let line = &mut self.lines[number.parse::<usize>().unwrap()];
                assert_eq!(line.destination, batch.destination);
                line.arrivals.push(self.now);
            }
            delivery.batches.pop_front();
        }
        None
    }

    pub fn run(&mut self, time: Duration) {
        let until = self.now + time;
        while self.now < until {
            self.tick();
        }
    }

    /// Runs while each of `logs` writes this many lines a second.
    pub fn run_writing(&mut self, logs: &[usize], rate: usize, time: Duration) {
        for _ in 0..time.as_secs() {
            for log in logs {
                (0..rate).for_each(|_| self.write(*log, "line"));
            }
            self.run(seconds(1));
        }
    }

    /// Counts the lines that have not arrived exactly once.
    pub fn missing_or_repeated(&self) -> usize {
        self.lines
            .iter()
            .filter(|it| it.arrivals.len() != 1)
            .count()
    }

    /// Counts the lines of a group that were not delivered as promised.
    pub fn late(&self, group: &str, healthy_from: Duration) -> usize {
        let lines = self.lines.iter();
        lines
            .filter(|it| it.destination.log_group_name == group && !it.was_on_time(healthy_from))
            .count()
    }
}
