//! The benchmarks, with one module for each subcommand.

pub mod agent_cluster;
pub mod agent_logs;
pub mod agent_node;
pub mod bill;
pub mod churn;
pub mod consolidation;
pub mod growth;
pub mod hold;
pub mod interruptions;
pub mod judge;
pub mod large_log;
pub mod scale;
pub mod webhook;
