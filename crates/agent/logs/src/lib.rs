//! The agent's sources of logs: container and plain files, the journal, Windows event channels and
//! Kubernetes events.
//!
//! Each implements `Source`. The collector in `joiner_agent_base::delivery` reads them in turns,
//! sends what they yield to CloudWatch Logs, and stores their checkpoints.

pub mod files;
pub mod inputs;
pub mod journal;
pub mod kubernetes_events;
pub mod record;
pub mod routes;
pub mod rules;
pub mod sent;
pub mod settings;
pub mod windows_events;
