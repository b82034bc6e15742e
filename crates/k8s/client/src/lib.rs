//! The Kubernetes plumbing that the controller, the webhook and the agent share: the client, lists
//! and watches, the store that a watch fills, leader election and Events.
//!
//! It also re-exports `joiner-apimachinery`, which has the parts that need no I/O.

mod access;
mod collection;
mod election;
mod error;
mod events;
mod store;
mod throttle;

pub use access::{Access, is_allowed};
pub use collection::{Change, Collection, list, watch};
pub use election::{Election, Leadership, Term};
pub use error::{Error, in_time};
pub use events::{NewEvent, record};
pub use joiner_apimachinery::{LogOnChange, LogOnce, Mute, Quantity, json, pod};
pub use kube::Client;
pub use store::Store;
pub use throttle::Throttle;
