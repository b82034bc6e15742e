//! What the agent's logs, metrics, traces and cluster crates share: the configuration, delivery to
//! AWS, the listeners' limits, this node's pods, and the agent's own status.
//!
//! Those crates never use each other. Whatever two of them need lives here.

pub mod aws;
pub mod config;
pub mod context;
pub mod delivery;
pub mod emf;
pub mod entity;
pub mod exposition;

pub mod health;
pub mod host;
pub mod instance;
pub mod leader;
pub mod listen;
pub mod lookup;
pub mod pod;
pub mod pod_cache;
pub mod status;
pub mod sync;

/// The `apiVersion` of every JSON document that the agent prints or serves.
pub const API_VERSION: &str = "joiner.sh/v1";
