//! `joiner diff`: how objects differ, and what the change does to nodes, pods and cost.

mod apply;
mod bill;
mod defaults;
mod effect;
mod fields;
mod fleet;
mod kinds;
mod secrets;
mod selectors;

pub use apply::applied;
pub use bill::{DaemonSetCost, Misfit};
pub use effect::{Effect, NodeEffect, Roll, Setting, effect};
pub use fields::{Action, FieldChange, ObjectChange, compare};
pub use fleet::World;
pub use kinds::{Kinds, ObjectId, is_machine, is_state};
