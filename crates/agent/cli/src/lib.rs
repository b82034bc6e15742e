//! `joiner-agent`: ships the logs, metrics and traces of a node or a cluster to CloudWatch and
//! X-Ray.
//!
//! This crate has the command line, and starts the components that the other crates of `agent/`
//! provide.

pub mod args;
pub mod check;
pub mod exit;
mod identity;
mod node_shutdown;
pub mod run;
pub mod sections;
mod startup;
mod state_dir;
