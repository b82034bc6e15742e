//! What the engine asks of each reconciler.

use std::any::Any;

use joiner_model::{ApiCall, ApiResult, Timestamp};

use crate::cache::Changes;
use crate::context::Context;
use crate::interface::Metric;
use crate::solve::Solution;

/// One concern of the engine, like one of Karpenter's controllers.
///
/// A reconciler owns its state. It learns of the others only through the cache and the signals, and
/// it receives the answers to its own calls and jobs only. The reply to a cloud call goes to the
/// handler that it gave to [`Context::call_cloud`].
pub(crate) trait Reconciler: Any + Send + Sync {
    /// The engine calls this in every step, and again for as long as reconcilers change the cache.
    /// It must be quick when there is nothing to do.
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes);

    /// Returns when the reconciler wants a step even if nothing changes. After `reconcile`, that
    /// lies in the future.
    fn next_wake(&self) -> Option<Timestamp> {
        None
    }

    /// Returns the present values of the reconciler's gauges.
    fn gauges(&self, _cx: &Context) -> Vec<Metric> {
        Vec::new()
    }

    fn on_api(&mut self, _cx: &mut Context, _call: ApiCall, _result: ApiResult) {}

    fn on_job(&mut self, _cx: &mut Context, _solution: Solution) {}
}
