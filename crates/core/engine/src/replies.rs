//! The handlers that wait for the replies to cloud calls and inquiries.
//!
//! A reconciler gives a handler with each call, and the handler takes that call's own reply type.
//! No reconciler therefore matches replies to calls.

use std::any::Any;

use joiner_model::ApiError;
use joiner_model::cloud::CloudReply;
use joiner_model::join::Texts;
use rustc_hash::FxHashMap;

use crate::caller::ReconcilerId;
use crate::interface::CallId;

/// The handlers of all calls that are under way. `Cx` is the context that they run in.
pub(crate) struct Replies<Cx> {
    pub cloud: Handlers<Cx, CloudReply>,
    pub inquiries: Handlers<Cx, Result<Texts, ApiError>>,
}

impl<Cx> Default for Replies<Cx> {
    fn default() -> Self {
        Self {
            cloud: Handlers(FxHashMap::default()),
            inquiries: Handlers(FxHashMap::default()),
        }
    }
}

/// A function that runs on the reconciler that made a call, with the call's reply.
type Handler<Cx, Reply> = Box<dyn FnOnce(&mut dyn Any, &mut Cx, Reply) + Send + Sync>;

/// The handlers of one kind of call, each with the reconciler that made the call.
pub(crate) struct Handlers<Cx, Reply>(FxHashMap<CallId, (ReconcilerId, Handler<Cx, Reply>)>);

impl<Cx, Reply> Handlers<Cx, Reply> {
    /// Stores a handler. `R` must be the type of the reconciler `caller`.
    pub fn insert<R: Any>(
        &mut self,
        id: CallId,
        caller: ReconcilerId,
        handler: impl FnOnce(&mut R, &mut Cx, Reply) + Send + Sync + 'static,
    ) {
        let handler = move |reconciler: &mut dyn Any, cx: &mut Cx, reply| {
            let reconciler = reconciler
                .downcast_mut()
                .expect("a handler takes the reconciler that made the call");
            handler(reconciler, cx, reply);
        };
        self.0.insert(id, (caller, Box::new(handler)));
    }

    pub fn take(&mut self, id: CallId) -> Option<(ReconcilerId, Handler<Cx, Reply>)> {
        self.0.remove(&id)
    }
}
