//! What the agent knows about itself: its counters, its open problems, and which data is overdue.

mod metrics;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use joiner_k8s_client::Mute;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Metric, Registry};

use self::metrics::{ActionLabel, AwsErrorLabels, ListenerLabel, ReasonLabel, RefusalLabels};
use crate::sync::lock;

pub use self::metrics::DropReason;

/// The agent ships its own log too, so a lasting problem must not flood it.
const LOG_PERIOD: Duration = Duration::from_secs(60);
/// A problem that has not recurred for this long has gone with its file or pod.
const PROBLEM_EXPIRY: Duration = Duration::from_secs(600);
/// Senders name their own log groups, each of which may have a problem, so their number needs a
/// bound.
const MAX_PROBLEMS: usize = 1024;

/// The state that `/healthz`, `/readyz` and `/metrics` report. All components share one.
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
    /// How far AWS's clock is ahead of the node's, if that is over a minute.
    pub clock_skew_seconds: Gauge,
    rejected_entities: Counter,
    dropped_events: Family<ReasonLabel, Counter>,
    aws_errors: Family<AwsErrorLabels, Counter>,
    aws_denied: Family<ActionLabel, Counter>,
    packets_received: Family<ListenerLabel, Counter>,
    packets_dropped: Family<RefusalLabels, Counter>,
    /// The metrics that components have added with [`AgentStatus::register`].
    registered: Mutex<Registry>,
    /// The open problems, by topic. The health endpoints show the topic as it is.
    problems: Mutex<BTreeMap<String, Problem>>,
    freshness: Mutex<BTreeMap<String, Freshness>>,
    /// Limits how often each frequent kind of loss is logged, by its source and reason.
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
    /// Opens or renews the problem called `topic`. It fails `/readyz`, and is logged at most once a
    /// minute.
    pub fn report_problem(&self, topic: &str, message: impl Display) {
        let now = Instant::now();
        let message = message.to_string();
        let mut problems = lock(&self.problems);
        if self.is_due_for_the_log("problems", "expiry") {
            problems.retain(|_, problem| now - problem.seen < PROBLEM_EXPIRY);
        }
        if problems.len() >= MAX_PROBLEMS && !problems.contains_key(topic) {
            if self.is_due_for_the_log("problems", "overflow") {
                tracing::warn!("{message}; there are too many problems to list each");
            }
            return;
        }
        let logged = problems
            .get(topic)
            .map(|known| known.logged)
            .filter(|at| now - *at < LOG_PERIOD);
        if logged.is_none() {
            tracing::warn!("{message}");
        }
        problems.insert(
            topic.to_owned(),
            Problem {
                message,
                seen: now,
                logged: logged.unwrap_or(now),
            },
        );
    }

    /// Closes the problem called `topic`, if it is open.
    pub fn resolve_problem(&self, topic: &str) {
        if lock(&self.problems).remove(topic).is_some() {
            tracing::info!("{topic} works again");
        }
    }

    /// Returns the message of each open problem, by its topic.
    pub fn problems(&self) -> BTreeMap<String, String> {
        let problems = lock(&self.problems);
        let open = problems
            .iter()
            .filter(|(_, problem)| problem.seen.elapsed() < PROBLEM_EXPIRY);
        open.map(|(topic, problem)| (topic.clone(), problem.message.clone()))
            .collect()
    }

    /// Counts and logs events that will never be stored.
    pub fn dropped(&self, reason: DropReason, events: u64, detail: impl Display) {
        let reason = reason.as_str();
        self.dropped_events
            .get_or_create(&ReasonLabel { reason })
            .inc_by(events);
        self.all_dropped_events.inc_by(events);
        tracing::error!(reason, "dropped {events} events: {detail}");
    }

    /// Counts one event of `source` as dropped, and logs it at most once a minute.
    pub fn dropped_often(&self, reason: DropReason, source: &'static str, detail: impl Display) {
        let reason = reason.as_str();
        self.dropped_events
            .get_or_create(&ReasonLabel { reason })
            .inc();
        self.all_dropped_events.inc();
        if self.is_due_for_the_log(source, reason) {
            tracing::error!(reason, "dropping records of {source}: {detail}");
        }
    }

    /// Counts a call whose events were stored without their entity, and logs it at most once a
    /// minute.
    pub fn entity_rejected(&self, detail: impl Display) {
        self.rejected_entities.inc();
        if self.is_due_for_the_log("logs", "entity") {
            tracing::warn!("{detail}");
        }
    }

    fn is_due_for_the_log(&self, source: &'static str, reason: &'static str) -> bool {
        lock(&self.log_mute).allows((source, reason), Instant::now(), LOG_PERIOD)
    }

    pub fn packets_received(&self, listener: &'static str) -> Counter {
        self.packets_received
            .get_or_create(&ListenerLabel { listener })
            .clone()
    }

    /// Counts input that a listener refused. That is the sender's fault, so it does not fail
    /// `/readyz`.
    pub fn packet_dropped(
        &self,
        listener: &'static str,
        reason: &'static str,
        detail: impl Display,
    ) {
        self.packets_dropped
            .get_or_create(&RefusalLabels { listener, reason })
            .inc();
        if self.is_due_for_the_log(listener, reason) {
            tracing::warn!(reason, "dropping input of {listener}: {detail}");
        }
    }

    /// Notes that `source` has delivered data. It becomes stale unless this is called again within
    /// `lasts`.
    pub fn mark_fresh(&self, source: &str, lasts: Duration) {
        lock(&self.freshness).insert(
            source.to_owned(),
            Freshness {
                at: Instant::now(),
                lasts,
            },
        );
    }

    /// Makes `source` stale unless it delivers data `within` that time. An earlier deadline stands,
    /// because restarting a task does not make its data any fresher.
    pub fn expect_data(&self, source: &str, within: Duration) {
        let freshness = Freshness {
            at: Instant::now(),
            lasts: within,
        };
        lock(&self.freshness)
            .entry(source.to_owned())
            .or_insert(freshness);
    }

    /// Stops expecting data from `source`, and closes its problem.
    pub fn forget(&self, source: &str) {
        lock(&self.freshness).remove(source);
        lock(&self.problems).remove(source);
    }

    /// Returns the sources that are overdue, with the seconds since their last data.
    pub fn stale(&self) -> BTreeMap<String, u64> {
        let sources = lock(&self.freshness);
        let overdue = sources
            .iter()
            .filter(|(_, freshness)| freshness.at.elapsed() > freshness.lasts);
        overdue
            .map(|(source, freshness)| (source.clone(), freshness.at.elapsed().as_secs()))
            .collect()
    }

    /// Serves `metric` as `joiner_agent_NAME`. Call it once for each name.
    pub fn register(&self, name: &str, help: &str, metric: impl Metric) {
        lock(&self.registered).register(format!("joiner_agent_{name}"), help, metric);
    }

    /// Renders the page that `/metrics` serves.
    pub fn exposition(&self) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        prometheus_client::encoding::text::encode_registry(&mut text, &lock(&self.registered))?;
        prometheus_client::encoding::text::encode(&mut text, &self.registry())?;
        Ok(text)
    }

    pub fn dropped_events(&self, reason: DropReason) -> u64 {
        let reason = reason.as_str();
        self.dropped_events
            .get(&ReasonLabel { reason })
            .map_or(0, |counter| counter.get())
    }

    pub fn aws_error(&self, action: &str, code: &str) {
        self.aws_errors
            .get_or_create(&AwsErrorLabels {
                action: action.to_owned(),
                code: code.to_owned(),
            })
            .inc();
    }

    pub fn aws_denied(&self, action: &str) {
        self.aws_denied
            .get_or_create(&ActionLabel {
                action: action.to_owned(),
            })
            .inc();
    }

    /// Notes that the collector has gone round its loop.
    pub fn record_heartbeat(&self) {
        *lock(&self.heartbeat) = Some(Instant::now());
    }

    /// Returns how long ago the collector last went round its loop, or zero before it starts.
    pub fn since_last_heartbeat(&self) -> Duration {
        lock(&self.heartbeat).map_or(Duration::ZERO, |at| at.elapsed())
    }
}
