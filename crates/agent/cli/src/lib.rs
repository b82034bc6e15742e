//! `joiner-agent`: ships the logs, metrics and traces of a node or a cluster to CloudWatch and X-Ray.

pub mod args;
pub mod aws;
pub mod cluster;
pub mod config;
pub mod emf;
pub mod exposition;
mod health;
pub mod host;
mod identity;
pub mod listen;
pub mod logs;
pub mod metrics;
pub mod parts;
pub mod pod;
pub mod run;
pub mod status;
pub mod traces;

/// Of every JSON document that the agent prints or serves.
pub const API_VERSION: &str = "joiner.sh/v1";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Success = 0,
    Findings = 1,
    BadInput = 2,
    ServiceFailed = 3,
}
