//! The Kubernetes client, watches, the Lease and events. Nothing here knows what the objects mean.

mod access;
mod collection;
mod election;
mod error;
mod events;
mod throttle;

pub use access::{Access, is_allowed};
pub use collection::{Change, Collection, list, watch};
pub use election::{Election, Leadership, Term};
pub use error::{Error, in_time};
pub use events::{Occurrence, record};
pub use kube::Client;
pub use throttle::Throttle;
