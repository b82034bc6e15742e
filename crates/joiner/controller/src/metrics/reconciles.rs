//! Counts and times the controller's work under controller-runtime's names, which Karpenter's
//! dashboards ask for. One step of the engine, or one planning job, is one reconcile.

use joiner_engine::Event;
use joiner_model::metrics::{Counter, Metric, ReconcileTime, Reconciles, Timer};
use joiner_model::{Kind, SignedDuration};

/// Returns the `controller` label of a step, which says what caused it. All reconcilers run in
/// every step, so none of them could be named.
pub fn cause(event: &Event) -> &'static str {
    let kind = match event {
        Event::Applied(object) => object.key().kind,
        Event::Deleted(key) => key.kind,
        Event::ListStarted(kind) | Event::ListDone(kind) | Event::WatchFailed(kind) => *kind,
        Event::Api(..) | Event::Inquired(..) => return "reply.kubernetes",
        Event::Cloud(..) => return "reply.cloud",
        Event::JobDone(_) => return "reply.plan",
        Event::Start | Event::Tick => return "timer",
    };
    match kind {
        Kind::Pod => "state.pod",
        Kind::Node => "state.node",
        Kind::NodeClaim => "state.nodeclaim",
        Kind::NodePool => "state.nodepool",
        Kind::NodeClass => "nodeclass",
        Kind::DaemonSet => "state.daemonset",
        _ => "state.other",
    }
}

/// Measures one reconcile. None fails, since a failed call is an event of its own.
pub fn measure(controller: &str, took: SignedDuration) -> [Metric; 2] {
    let result = "success";
    [
        ReconcileTime { controller }.observe(took),
        Reconciles { controller, result }.increment(),
    ]
}
