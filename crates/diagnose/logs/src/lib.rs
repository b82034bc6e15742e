//! Finds in a node's logs why it did not join the cluster.
//!
//! [`Evidence`] scans logs for the signatures in `data/signatures.yaml`, and keeps a few matching
//! lines of each. [`Evidence::diagnose`] drops the errors that the node recovered from, and takes
//! the earliest boot stage that still fails. Where one signature has several causes, [`Facts`]
//! decide between them.

mod cause;
mod diagnosis;
mod evidence;
mod facts;
mod harmless;
mod mask;
pub mod preflight;
mod progress;
mod ranking;
mod read;
mod signatures;
mod time;

pub use cause::{Cause, cause, causes};
pub use diagnosis::*;
pub use evidence::Evidence;
pub use facts::{FACTS_FILE, Facts};
pub use harmless::{is_harmless_value, is_plain_name, sounds_secret};
pub use joiner_model::secrets::MASK;
pub use mask::{is_nested_under, is_secret_name, mask};
pub use read::{ReadError, is_skipped};
