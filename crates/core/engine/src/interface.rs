//! What passes between the engine and the shell that drives it. The shell is the controller or the
//! simulator.

use std::sync::Arc;

use joiner_model::cloud::{CloudCall, CloudReply};
use joiner_model::join::{Inquiry, Texts};
pub use joiner_model::metrics::{Metric, MetricValue};
use joiner_model::{ApiCall, ApiError, ApiResult, Catalog, Kind, Object, ObjectKey, Settings};

use crate::decision_reason::DecisionReason;
use crate::solve::{Job, JobResult};

/// What the engine is told once, when it is created.
#[derive(Debug, Clone, Default)]
pub struct Config {
    pub cluster_name: String,
    /// These settings come from flags, and hold while there is no [`Object::Settings`].
    pub settings: Arc<Settings>,
    /// This catalogue is used until the cloud has answered with its own.
    pub catalog: Arc<Catalog>,
    /// Names and client tokens follow from the seed, so each start of a controller needs another.
    pub seed: u64,
    /// The engine decides and reports, but sends no call that changes anything, and records no
    /// event.
    pub dry_run: bool,
    /// RBAC does not allow `pods/binding`.
    pub binding_denied: bool,
    /// Images and subnets are looked up again this often. `None` means every minute.
    pub class_refresh: Option<jiff::SignedDuration>,
    /// The engine has the cloud run its preflight checks on each EC2NodeClass.
    pub preflight: bool,
}

/// Pairs a call with its answer. The shell answers every call exactly once, in any order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CallId(pub u64);

/// The input of a step.
#[derive(Debug)]
pub enum Event {
    Applied(Object),
    Deleted(ObjectKey),
    /// A watch starts over. Objects of this kind that are not applied again before `ListDone` are
    /// gone.
    ListStarted(Kind),
    ListDone(Kind),
    /// Changes may be missed until the watch resumes, which it does by itself.
    WatchFailed(Kind),
    /// Every first list is in, and this process is the leader. Until then the engine only fills its
    /// cache.
    Start,
    Api(CallId, ApiResult),
    Cloud(CallId, CloudReply),
    Inquired(CallId, Result<Texts, ApiError>),
    JobDone(JobResult),
    /// A tick is due at [`crate::Engine::next_wake`]. An extra one does no harm.
    Tick,
}

/// The output of a step, which the shell carries out.
#[derive(Debug)]
pub enum Action {
    /// Calls may run at the same time, because the engine never has two writes to one object in
    /// flight.
    Api {
        id: CallId,
        call: ApiCall,
        /// The call goes ahead of those that are waiting for the rate limit.
        urgent: bool,
    },
    Cloud {
        id: CallId,
        call: CloudCall,
    },
    /// The shell answers with [`Event::Inquired`].
    Inquire {
        id: CallId,
        inquiry: Inquiry,
    },
    /// The shell runs the job off the loop, and sends its result as [`Event::JobDone`].
    Run(Job),
    /// The shell records the event. The engine has already dropped repeats.
    Record(KubeEvent),
    Measure(Metric),
    /// The shell logs the decision, and shows it in reports.
    Decided(Decision),
    /// The shell logs the warning. The engine has already dropped repeats.
    Warn(String),
}

/// A Kubernetes Event about one object.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KubeEvent {
    pub object: ObjectKey,
    pub uid: String,
    pub warning: bool,
    pub reason: &'static str,
    pub message: String,
}

/// Something that the engine chose to do, or in a dry run would do.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Decision {
    pub reason: DecisionReason,
    /// The message is one sentence for a person.
    pub message: String,
    /// This and `removed` name NodeClaims, or Nodes that have no NodeClaim.
    pub launched: Vec<String>,
    pub removed: Vec<String>,
    /// The change is in USD an hour, and is negative for a saving.
    pub cost_change: f64,
}
