//! The Kubernetes basics that both programs need, named after Go's `k8s.io/apimachinery`.
//!
//! This crate does no I/O, reads no clock and knows nothing of planning or AWS, so any crate may
//! use it. `joiner-k8s-client` re-exports all of it.

pub mod cel;
pub mod json;
mod mute;
pub mod pod;
mod quantity;

pub use mute::{LogOnChange, LogOnce, Moment, Mute};
pub use quantity::{BINARY_SUFFIXES, Quantity};
