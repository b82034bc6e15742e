//! Evidence and configuration in, causes out.
//!
//! [`Evidence`] scans logs for the signs of `data/signs.yaml` and keeps a few lines of each. [`Evidence::diagnose`]
//! drops the errors that the node got past, takes the earliest stage that is left, and lets [`Facts`] settle between
//! the causes of one sign.

mod cause;
mod clock;
mod diagnosis;
mod evidence;
mod facts;
mod judge;
mod mask;
pub mod preflight;
mod progress;
mod read;
mod signs;

pub use cause::{Cause, cause, causes};
pub use diagnosis::*;
pub use evidence::Evidence;
pub use facts::{FACTS_FILE, Facts};
pub use mask::{MASK, is_secret_name, mask};
pub use read::{ReadError, is_skipped};
