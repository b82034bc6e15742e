//! The records that every decision is made from.
//!
//! `joiner-k8s-manifests` turns manifests and API objects into these records, `joiner-catalog` adds
//! the instance types, and together they form a [`Snapshot`]. The planner answers a snapshot with a
//! [`Plan`], which `joiner-verify` checks. Calls to Kubernetes ([`ApiCall`]) and to AWS ([`cloud`])
//! are data too, so that the engine needs no I/O.

pub mod annotations;
mod api_call;
mod budget;
mod catalog;
mod caveat;
mod claim;
pub mod cloud;
mod condition;
mod devices;
pub mod interruption;
pub mod join;
pub mod keys;
pub mod metrics;
mod node;
mod node_class;
mod node_labels;
mod object;
mod plan;
mod plan_warning;
mod pod;
mod pod_rules;
mod pool;
pub mod preflight;
mod priority;
pub mod quantity;
mod resources;
pub mod secrets;
mod selector;
mod settings;
mod snapshot;
mod spot;
mod storage;
mod supply;
mod taint;
mod workload;

pub use api_call::*;
pub use budget::*;
pub use catalog::*;
pub use caveat::*;
pub use claim::*;
pub use condition::*;
pub use devices::*;
pub use jiff::{SignedDuration, Timestamp};
pub use node::*;
pub use node_class::*;
pub use object::*;
pub use plan::*;
pub use plan_warning::*;
pub use pod::*;
pub use pool::*;
pub use priority::Preemptors;
pub use resources::*;
pub use selector::*;
pub use settings::*;
pub use snapshot::*;
pub use spot::*;
pub use storage::*;
pub use supply::*;
pub use taint::*;
pub use workload::*;
