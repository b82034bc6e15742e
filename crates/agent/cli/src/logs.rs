//! Logs, from files, the journal, event channels and the API server to CloudWatch Logs.
//!
//! ```text
//! sources ──read──> parcel ──> CloudWatch ──acknowledgement──> checkpoint
//!                     └──> spool, only if the source is about to lose it
//! ```

pub mod checkpoints;
pub mod cloudwatch;
pub mod collector;
pub mod escaped;
pub mod events;
pub mod files;
pub mod inputs;
pub mod journal;
mod lane;
pub mod parcel;
pub mod pipeline;
pub mod pods;
pub mod record;
pub mod rules;
pub mod source;
pub mod spool;
pub mod windows_events;
