//! `joiner diff`: how objects differ, and what the change does to nodes, pods and cost.

mod apply;
mod cost;
mod defaults;
mod effect;
mod exposure;
mod fields;
pub(crate) mod free_text;
mod kinds;
mod namespaces;
mod prune;
mod selectors;
mod side;

pub use apply::applied;
pub use cost::{DaemonSetCost, UnschedulablePods};
pub use effect::{DiffEffect, EffectOptions, NodeEffect, Rollout, effect};
pub use exposure::{ShownValues, problem_text};
pub use fields::{FieldChange, ObjectAction, ObjectChange, compare};
pub use kinds::{DiffKey, KindRegistry, is_cluster_managed, is_node_or_claim};
pub use namespaces::{NamespaceGuesses, place_manifests};
pub use side::DiffSide;
