//! The record of a run, which tests assert on and `joiner simulate` summarises.

use std::collections::BTreeMap;

use joiner_engine::{Action, Decision, KubeEvent, MetricValue};
use joiner_model::cloud::CloudCall;
use joiner_model::interruption::{Call, Notification};
use joiner_model::{ApiCall, Object, Timestamp};

use crate::cluster::{WatchEvent, as_pod, is_ready, is_waiting};
use crate::time::seconds;

/// The state of the cluster from `time` until the next sample.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct ClusterSample {
    pub time: Timestamp,
    pub hourly_cost: f64,
    pub machines: usize,
    pub waiting_pods: usize,
}

/// Everything that the engine did in a run, and what was done to the cluster.
#[derive(Debug, Default)]
pub struct RunLog {
    pub decisions: Vec<(Timestamp, Decision)>,
    pub warnings: Vec<(Timestamp, String)>,
    /// The safety rules that the engine has broken, as found by the audit in `world/audit.rs`.
    pub violations: Vec<(Timestamp, String)>,
    /// When set, calls and events are not recorded, since a long run has very many.
    pub brief: bool,
    pub events: Vec<(Timestamp, KubeEvent)>,
    /// What users, faults and Kubernetes did, as opposed to the controller.
    pub outside: Vec<(Timestamp, String)>,
    /// The calls as they were sent, whether or not they succeeded.
    pub api_calls: Vec<(Timestamp, ApiCall)>,
    pub cloud_calls: Vec<(Timestamp, CloudCall)>,
    /// The value of each counter metric, summed over its labels.
    pub counters: BTreeMap<&'static str, u64>,
    /// How many jobs of each name have run.
    pub jobs: BTreeMap<&'static str, u64>,
    pub samples: Vec<ClusterSample>,
    /// The number of pods that the controller evicted or deleted, apart from those of DaemonSets.
    pub evictions: u64,
    pub crashes: u64,
    pub(crate) cost_changed: bool,
    pub(crate) waiting_pods: usize,
    /// The total seconds that pods had been Pending, and the time up to which that is counted.
    waited: (f64, Timestamp),
}

/// Describes a write in one line, if it is of a kind that helps in reading a run.
fn describe_write(WatchEvent { key, old, new }: &WatchEvent) -> Option<String> {
    match (old, new) {
        (Some(Object::Pod(old)), Some(Object::Pod(new))) if old.deleted != new.deleted => {
            Some(format!("{key} is deleted"))
        }
        (Some(Object::Pod(old)), Some(Object::Pod(new))) if old.node_name != new.node_name => {
            Some(format!("{key} is on {}", new.node_name.as_ref()?))
        }
        (Some(Object::Node(old)), Some(Object::Node(new))) if is_ready(old) != is_ready(new) => {
            Some(format!("{key} has Ready={}", is_ready(new)))
        }
        (Some(Object::Node(old)), Some(Object::Node(new))) if old.deleted != new.deleted => {
            Some(format!("{key} is deleted"))
        }
        (None, Some(Object::Pod(pod))) => Some(format!("{key} is created: {}", pod.spec.requests)),
        (None, Some(Object::Node(node))) => {
            Some(format!("{key} is created: {}", node.provider_id.as_ref()?))
        }
        (None, _) => Some(format!("{key} is created")),
        (_, None) => Some(format!("{key} is gone")),
        _ => None,
    }
}

impl RunLog {
    /// Records something that the controller did not do. The text is not built in a brief log.
    pub(crate) fn note_outside(&mut self, now: Timestamp, text: impl FnOnce() -> String) {
        if !self.brief {
            self.outside.push((now, text()));
        }
    }

    pub(crate) fn note(&mut self, now: Timestamp, action: &Action) {
        match action {
            Action::Decided(decision) => self.decisions.push((now, decision.clone())),
            Action::Warn(warning) => self.warnings.push((now, warning.clone())),
            Action::Run(job) => *self.jobs.entry(job.name()).or_default() += 1,
            Action::Measure(metric) => {
                if let MetricValue::Count(count) = metric.value {
                    *self.counters.entry(metric.name).or_default() += count;
                }
            }
            Action::Inquire { .. } => {}
            _ if self.brief => {}
            Action::Record(event) => self.events.push((now, event.clone())),
            Action::Api { call, .. } => self.api_calls.push((now, call.clone())),
            Action::Cloud { call, .. } => self.cloud_calls.push((now, call.clone())),
        }
    }

    pub(crate) fn observe(&mut self, now: Timestamp, change: &WatchEvent) {
        if !self.brief
            && let Some(text) = describe_write(change)
        {
            self.outside.push((now, text));
        }
        let [was, is] = [&change.old, &change.new].map(|it| {
            it.as_ref()
                .and_then(as_pod)
                .is_some_and(|pod| is_waiting(pod))
        });
        if was != is {
            self.waited = (self.pending_seconds(now), now);
            self.waiting_pods = self.waiting_pods + usize::from(is) - usize::from(was);
        }
    }

    /// Returns the time that pods have spent without a node, summed over pods.
    pub fn pending_seconds(&self, now: Timestamp) -> f64 {
        let (so_far, since) = self.waited;
        so_far + self.waiting_pods as f64 * seconds(since, now)
    }

    /// Returns what was sent to the notification webhook.
    pub fn notifications(&self) -> Vec<&Notification> {
        let calls = self.cloud_calls.iter();
        calls
            .filter_map(|(_, call)| {
                if let CloudCall::Interruption(Call::Notify(it)) = call {
                    Some(it)
                } else {
                    None
                }
            })
            .collect()
    }

    /// Returns the decisions with this reason, such as `provisioned` or `drifted`.
    pub fn decided(&self, reason: &str) -> Vec<&Decision> {
        self.decisions
            .iter()
            .map(|(_, decision)| decision)
            .filter(|decision| decision.reason.as_str() == reason)
            .collect()
    }

    /// Returns the Kubernetes events with this reason, such as `DisruptionBlocked`.
    pub fn recorded(&self, reason: &str) -> Vec<&KubeEvent> {
        self.events
            .iter()
            .map(|(_, event)| event)
            .filter(|event| event.reason == reason)
            .collect()
    }
}
