//! Declares Karpenter's kinds as they are written and stored. Doc comments here become the
//! descriptions in the CRDs, unless `description = ""` keeps one out.
//!
//! The schemas accept and keep whatever Karpenter's do, so that either set of CRDs can replace the
//! other. The Rust types ask for less than the schemas: a manifest that lacks what only a launch
//! needs can still be planned.
//!
//! EC2NodeClass is not here: its record in the model has the shape of its JSON, so the schema is
//! derived from that.

mod buffer;
mod claim;
mod common;
mod crd;
pub mod definition;
mod overlay;
mod pool;

use joiner_apimachinery::cel::rules;

pub use buffer::*;
pub use claim::*;
pub use common::*;
pub use crd::crds;
pub use overlay::*;
pub use pool::*;
