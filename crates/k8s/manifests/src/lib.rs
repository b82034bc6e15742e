//! Turns manifests and API objects into the model's records, and records back into JSON. It also
//! defines the CRDs.
//!
//! ```text
//! watch event ──────────────────────> convert ──> Decoder ────> model::Object
//! files, listings ──> documents ────> convert ──> Manifests ──> model::Object, with workloads made into pods
//! model records ──> write ──> JSON for the API server
//! ```
//!
//! `convert` reads one object alone. What depends on other objects, such as a LimitRange's
//! defaults, is settled after it. `schema` holds Karpenter's kinds, from which [`crds`] are
//! generated.

mod admission;
mod convert;
mod decoder;
mod interner;
pub mod karpenter;
mod manifests;
mod problem;
mod resource;
pub mod schema;
pub mod write;

pub use decoder::{Decoded, Decoder};
pub use manifests::{Contents, MAX_DEPTH, MAX_FILE_BYTES, MAX_PODS, Manifests, Options};
pub use problem::InputProblem;
pub use resource::{PREVIEW_RESOURCES, RESOURCES, Resource};
pub use schema::crds;
