//! What passes between the engine and the shell that drives it.

use std::sync::Arc;

use joiner_model::cloud::{CloudCall, CloudReply};
use joiner_model::join::{Inquiry, Texts};
use joiner_model::{ApiCall, ApiError, ApiResult, Catalog, Kind, Object, ObjectKey, Settings};

use crate::{Job, JobResult};

#[derive(Debug, Clone, Default)]
pub struct Config {
    pub cluster_name: String,
    /// From flags. They hold while there is no [`Object::Settings`].
    pub settings: Arc<Settings>,
    /// Used until the cloud has answered with its own.
    pub catalog: Arc<Catalog>,
    /// Names and client tokens follow from it, so each start of a controller needs another.
    pub seed: u64,
    /// Decide and report, but send no call that changes anything, and record no event.
    pub dry_run: bool,
    /// RBAC does not allow `pods/binding`. The engine also finds that out from its first refusal.
    pub binding_denied: bool,
    /// How often images and subnets are looked up again. `None` is a minute.
    pub class_refresh: Option<jiff::SignedDuration>,
    /// Have the cloud run its preflight checks on each node class.
    pub preflight: bool,
}

/// Pairs a call with its answer. The shell answers every call exactly once, in any order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CallId(pub u64);

#[derive(Debug)]
pub enum Event {
    Applied(Object),
    Deleted(ObjectKey),
    /// A watch starts over. Objects of this kind that are not applied again before `ListDone` are gone.
    ListStarted(Kind),
    ListDone(Kind),
    /// Changes may be missed until the watch resumes, which it does by itself.
    WatchFailed(Kind),
    /// Every first list is in, and this process leads. Until then the engine only fills its index.
    Start,
    Api(CallId, ApiResult),
    Cloud(CallId, CloudReply),
    Inquired(CallId, Result<Texts, ApiError>),
    JobDone(JobResult),
    /// Due at [`crate::Engine::next_wake`]. One too many does no harm.
    Tick,
}

#[derive(Debug)]
pub enum Action {
    /// Calls may run at the same time: the engine never has two writes to one object under way.
    Api {
        id: CallId,
        call: ApiCall,
        /// It goes ahead of calls that are waiting for the rate limit.
        urgent: bool,
    },
    Cloud {
        id: CallId,
        call: CloudCall,
    },
    /// Answered with [`Event::Inquired`].
    Inquire {
        id: CallId,
        inquiry: Inquiry,
    },
    /// Run it off the loop, and send its result as [`Event::JobDone`].
    Run(Job),
    /// Repeats are muted already.
    Record(KubeEvent),
    Measure(Metric),
    /// To be logged, and shown in reports.
    Decided(Decision),
    /// To be logged. Repeats are muted already.
    Warn(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KubeEvent {
    pub object: ObjectKey,
    pub uid: String,
    pub warning: bool,
    pub reason: &'static str,
    pub message: String,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Metric {
    /// In full, such as `karpenter_nodeclaims_created_total`.
    pub name: &'static str,
    pub labels: Vec<(&'static str, String)>,
    pub value: MetricValue,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum MetricValue {
    /// Added to a counter.
    Count(u64),
    /// One observation of a histogram.
    Seconds(f64),
    Gauge(f64),
}

/// Something that the engine chose to do, or in a dry run would do.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Decision {
    /// Karpenter's word for it: `provisioned`, `empty`, `underutilized`, `drifted`, `expired`, `spot_interrupted`...
    pub reason: &'static str,
    /// One sentence for a person.
    pub message: String,
    /// NodeClaims, or Nodes that have none.
    pub launched: Vec<String>,
    pub removed: Vec<String>,
    /// USD an hour; negative for a saving.
    pub cost_change: f64,
}
