//! What the agent knows about itself: counters, and the problems that are open now.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use joiner_k8s_client::Mute;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Metric, Registry};

use crate::sync::lock;

/// The agent ships its own log too, so a lasting problem must not flood it.
const REMINDER: Duration = Duration::from_secs(60);
/// A problem that has not recurred for this long has gone with its file or pod.
const FORGOTTEN: Duration = Duration::from_secs(600);

type Labelled = Family<Vec<(&'static str, String)>, Counter>;

#[derive(Default)]
pub struct AgentStatus {
    pub sent_events: Counter,
    pub sent_bytes: Counter,
    pub filtered_events: Counter,
    pub restamped_events: Counter,
    pub lost_bytes: Counter,
    pub all_dropped_events: Counter,
    pub task_failures: Counter,
    pub lag_bytes: Gauge,
    pub lag_seconds: Gauge,
    pub buffered_bytes: Gauge,
    pub spool_bytes: Gauge,
    pub sources: Gauge,
    dropped_events: Labelled,
    aws_errors: Labelled,
    aws_denied: Labelled,
    packets_received: Labelled,
    packets_dropped: Labelled,
    /// The parts' own metrics.
    registered: Mutex<Registry>,
    problems: Mutex<BTreeMap<String, Problem>>,
    sources_of_data: Mutex<BTreeMap<String, Freshness>>,
    /// When each frequent kind of loss was last logged.
    log_mute: Mutex<Mute<(&'static str, &'static str)>>,
    heartbeat: Mutex<Option<Instant>>,
}

struct Problem {
    message: String,
    seen: Instant,
    logged: Instant,
}

struct Freshness {
    at: Instant,
    lasts: Duration,
}

impl AgentStatus {
    /// Opens or renews the problem called `topic`.
    pub fn report_problem(&self, topic: &str, message: impl Display) {
        let now = Instant::now();
        let message = message.to_string();
        let mut problems = lock(&self.problems);
        problems.retain(|_, problem| now - problem.seen < FORGOTTEN);
        let logged = problems.get(topic).map(|known| known.logged).filter(|at| now - *at < REMINDER);
        if logged.is_none() {
            tracing::warn!("{message}");
        }
        problems.insert(topic.to_owned(), Problem { message, seen: now, logged: logged.unwrap_or(now) });
    }

    pub fn resolve_problem(&self, topic: &str) {
        if lock(&self.problems).remove(topic).is_some() {
            tracing::info!("{topic} works again");
        }
    }

    pub fn problems(&self) -> BTreeMap<String, String> {
        let problems = lock(&self.problems);
        let open = problems.iter().filter(|(_, problem)| problem.seen.elapsed() < FORGOTTEN);
        open.map(|(topic, problem)| (topic.clone(), problem.message.clone())).collect()
    }

    pub fn dropped(&self, reason: &'static str, events: u64, detail: impl Display) {
        self.dropped_events.get_or_create(&vec![("reason", reason.to_owned())]).inc_by(events);
        self.all_dropped_events.inc_by(events);
        tracing::error!(reason, "dropped {events} events: {detail}");
    }

    /// Counts one event of `source` as dropped, and logs it at most once a minute.
    pub fn dropped_often(&self, reason: &'static str, source: &'static str, detail: impl Display) {
        self.dropped_events.get_or_create(&vec![("reason", reason.to_owned())]).inc();
        self.all_dropped_events.inc();
        if self.is_due_for_the_log(source, reason) {
            tracing::error!(reason, "dropping records of {source}: {detail}");
        }
    }

    fn is_due_for_the_log(&self, source: &'static str, reason: &'static str) -> bool {
        lock(&self.log_mute).allows((source, reason), Instant::now(), REMINDER)
    }

    pub fn packets_received(&self, listener: &str) -> Counter {
        self.packets_received.get_or_create(&vec![("listener", listener.to_owned())]).clone()
    }

    /// A sender's fault is no problem of the agent's, so it leaves the health endpoint as it is.
    pub fn packet_dropped(&self, listener: &'static str, reason: &'static str, detail: impl Display) {
        self.packets_dropped.get_or_create(&packet_labels(listener, reason)).inc();
        if self.is_due_for_the_log(listener, reason) {
            tracing::warn!(reason, "dropping input of {listener}: {detail}");
        }
    }

    pub fn packets_dropped(&self, listener: &str, reason: &str) -> u64 {
        self.packets_dropped.get(&packet_labels(listener, reason)).map_or(0, |counter| counter.get())
    }

    /// `source` is stale unless this is called again within `lasts`. Call it at the start, and after each success.
    pub fn mark_fresh(&self, source: &str, lasts: Duration) {
        lock(&self.sources_of_data).insert(source.to_owned(), Freshness { at: Instant::now(), lasts });
    }

    /// Starts the clock of `source`, unless it is running: a task that is started again is no fresher for that.
    pub fn expect_data(&self, source: &str, within: Duration) {
        let freshness = Freshness { at: Instant::now(), lasts: within };
        lock(&self.sources_of_data).entry(source.to_owned()).or_insert(freshness);
    }

    /// Nothing more is expected of `source`.
    pub fn forget(&self, source: &str) {
        lock(&self.sources_of_data).remove(source);
        lock(&self.problems).remove(source);
    }

    /// The sources that are overdue, with the seconds since their last data.
    pub fn stale(&self) -> BTreeMap<String, u64> {
        let sources = lock(&self.sources_of_data);
        let overdue = sources.iter().filter(|(_, freshness)| freshness.at.elapsed() > freshness.lasts);
        overdue.map(|(source, freshness)| (source.clone(), freshness.at.elapsed().as_secs())).collect()
    }

    /// Serves `metric` as `joiner_agent_NAME`. Call it once for each name.
    pub fn register(&self, name: &str, help: &str, metric: impl Metric) {
        lock(&self.registered).register(format!("joiner_agent_{name}"), help, metric);
    }

    /// The page of `/metrics`.
    pub fn exposition(&self) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        prometheus_client::encoding::text::encode_registry(&mut text, &lock(&self.registered))?;
        prometheus_client::encoding::text::encode(&mut text, &self.registry())?;
        Ok(text)
    }

    pub fn dropped_events(&self, reason: &'static str) -> u64 {
        self.dropped_events.get(&vec![("reason", reason.to_owned())]).map_or(0, |counter| counter.get())
    }

    pub fn aws_error(&self, action: &str, code: &str) {
        self.aws_errors.get_or_create(&vec![("action", action.to_owned()), ("code", code.to_owned())]).inc();
    }

    pub fn aws_denied(&self, action: &str) {
        self.aws_denied.get_or_create(&vec![("action", action.to_owned())]).inc();
    }

    pub fn beat(&self) {
        *lock(&self.heartbeat) = Some(Instant::now());
    }

    /// How long ago the collector last went round its loop; zero before it starts.
    pub fn silence(&self) -> Duration {
        lock(&self.heartbeat).map_or(Duration::ZERO, |at| at.elapsed())
    }

    fn registry(&self) -> Registry {
        let mut registry = Registry::with_prefix("joiner_agent");
        for (name, help, counter) in [
            ("logs_sent_events", "Events that CloudWatch has stored", &self.sent_events),
            ("logs_sent_bytes", "Bytes in acknowledged calls, as CloudWatch counts them", &self.sent_bytes),
            ("logs_filtered_events", "Events left out by a filter", &self.filtered_events),
            ("logs_restamped_events", "Events whose time was moved into CloudWatch's range", &self.restamped_events),
            ("logs_lost_bytes", "Bytes truncated or deleted before they could be read", &self.lost_bytes),
            ("task_failures", "Tasks of metrics and traces that failed", &self.task_failures),
        ] {
            registry.register(name, help, counter.clone());
        }
        for (name, help, gauge) in [
            ("logs_lag_bytes", "Bytes of logs not yet acknowledged", &self.lag_bytes),
            ("logs_lag_seconds", "The longest time that any source has been behind", &self.lag_seconds),
            ("logs_buffered_bytes", "Memory held by unacknowledged batches", &self.buffered_bytes),
            ("logs_spool_bytes", "Size of the disk spool", &self.spool_bytes),
            ("logs_sources", "Containers, file sets, journals and channels being read", &self.sources),
        ] {
            registry.register(name, help, gauge.clone());
        }
        for (name, help, family) in [
            (
                "logs_dropped_events",
                "Events that will never be stored: spool_full, invalid, expired, too_old, too_new, overwritten or \
                unreadable; for records of metrics, queue_full or too_large",
                &self.dropped_events,
            ),
            ("aws_errors", "AWS calls that failed", &self.aws_errors),
            ("aws_denied", "AWS calls that IAM denied", &self.aws_denied),
            ("packets_received", "Datagrams, lines and requests that reached a listener", &self.packets_received),
            (
                "packets_dropped",
                "Input that a listener turned away: malformed, oversized, rate, connections, series or overloaded",
                &self.packets_dropped,
            ),
        ] {
            registry.register(name, help, family.clone());
        }
        let stale = Gauge::<i64>::default();
        stale.set(self.stale().len() as i64);
        registry.register("stale_sources", "Sources of metrics or traces whose data is overdue", stale);
        registry
    }
}

fn packet_labels(listener: &str, reason: &str) -> Vec<(&'static str, String)> {
    vec![("listener", listener.to_owned()), ("reason", reason.to_owned())]
}
