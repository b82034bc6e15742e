//! Delivery to CloudWatch Logs, for logs and for embedded metrics alike.
//!
//! ```text
//! source ──read──> batches ──> CloudWatch ──acknowledgement──> checkpoint
//!                     └──> spool, only if they would be lost, or hold up another stream
//! ```

mod backoffs;
pub mod batch;
pub mod batcher;
mod buffers;
mod calls;
pub mod checkpoints;
pub mod cloudwatch;
pub mod collector;
pub mod escaped;
mod groups;
mod pending;
pub mod pipeline;
mod retry;
pub mod source;
mod source_state;
pub mod spool;
mod suspects;
