//! Delivery to CloudWatch Logs, for logs and for embedded metrics alike.
//!
//! ```text
//! source ──read──> batches ──> CloudWatch ──acknowledgement──> checkpoint
//!                     └──> spool, only if the source is about to lose them
//! ```

pub mod batch;
pub mod batcher;
pub mod checkpoints;
pub mod cloudwatch;
pub mod collector;
pub mod escaped;
mod groups;
pub mod pipeline;
pub mod source;
mod source_state;
pub mod spool;
