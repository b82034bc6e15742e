//! The index and the node life cycle, as a pure step: events and time in, actions out.
//!
//! [`Engine::step`] files an event in the [`Index`], then lets each part look at what changed. Parts act through a
//! shared context, which queues their writes and shows them in the index at once. Nothing here reads a clock, opens
//! a socket or spawns a thread, so the controller and the simulator run the same rules.
//!
//! | Part | Concern |
//! |---|---|
//! | `provision` | Batches waiting pods, has them planned, and makes claims |
//! | `lifecycle` | Takes a claim through launch, registration, initialization and termination |
//! | `verdict` | Says why a node did not join, and backs off its class |
//! | `landing` | Binds pods to the nodes that were bought for them |
//! | `classes`, `pools` | Resolve node classes, and keep statuses |
//! | `sweep` | Refreshes the catalogue, and collects garbage |
//! | `breaker` | Holds terminations back while the view of the cluster or of EC2 is suspect |
//! | `disruption` | Consolidation, drift, expiry and repair |
//! | `interruption` | Notices from AWS |

mod breaker;
mod classes;
mod company;
mod context;
pub mod disruption;
mod engine;
mod index;
mod interface;
mod interruption;
mod job;
mod landing;
mod lifecycle;
mod metrics;
pub mod names;
mod pools;
mod provision;
mod sweep;
mod time;
pub mod verdict;

pub use classes::subject as preflight_subject;
pub use engine::Engine;
pub use index::{Index, MachineId, is_initialized, is_landing, is_ready};
pub use interface::*;
pub use job::{Job, JobResult, Strategy};
pub use landing::daemon_runs_on;
pub use metrics::NodeGauges;
