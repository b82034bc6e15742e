//! The node life cycle as a pure step: events and time go in, and actions come out.
//!
//! [`Engine::step`] stores an event in the cache and then lets each reconciler look at what has
//! changed. Nothing here reads a clock, opens a socket or spawns a thread, so the controller and
//! the simulator run the same rules.
//!
//! A module imports only from the rows below its own, and no reconciler imports another. A test
//! checks that no import circle appears.
//!
//! | Modules | Job |
//! |---|---|
//! | `engine` | The step, which routes each event to whoever waits for it |
//! | `reconcilers` | The rules, one module for each of Karpenter's controllers, and the list that orders them |
//! | `futile_launches` | What follows a launch that did not help its pods |
//! | `node_claims`, `reconciler`, `metrics` | Creating and deleting NodeClaims; the reconcilers' trait; gauges |
//! | `context` | The parts that every reconciler works with |
//! | `drain`, `breaker`, `signals` | Evicting pods; distrusting a suspect view; what reconcilers tell each other |
//! | `static_drift`, `join_timeout`, `interruption_record` | Facts about a NodeClaim that several reconcilers read |
//! | `cache` | The index of the cluster, and the writes that a watch has not shown yet |
//! | `outbox`, `replies`, `timers`, `dry_run` | The actions of a step; the handlers of calls; objects to look at later; what a dry run may do |
//! | `interface`, `solve` | Events and actions; the planning jobs that run off the loop |

mod breaker;
mod buffer_pods;
mod cache;
mod caller;
mod conditions;
mod context;
mod decision_reason;
mod drain;
mod dry_run;
mod engine;
mod futile_launches;
mod interface;
mod interruption_record;
mod join_timeout;
mod launch_attempt;
mod metrics;
mod node_claims;
mod outbox;
mod random;
mod reconciler;
mod reconcilers;
mod replies;
mod signals;
mod solve;
mod static_drift;
mod time;
mod timers;

pub use cache::{
    Index, StateNodeId, daemon_runs_on, is_initialized, is_landing, is_ready, preflight_subject,
};
pub use decision_reason::DecisionReason;
pub use engine::Engine;
pub use interface::*;
pub use metrics::{NodeGauges, PodGauges};
pub use reconcilers::binding::can_bind;
pub use reconcilers::{disruption, join_failure};
pub use solve::{Job, JobResult, Strategy, VerifiedPlan};
pub use static_drift::ca_digest;
