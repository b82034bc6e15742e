//! The Kubernetes client, watches, the Lease and events. Of what objects mean, it knows only who owns a pod.

mod access;
mod collection;
mod election;
mod error;
mod events;
mod throttle;
mod workload;

pub use access::{Access, is_allowed};
pub use collection::{Change, Collection, list, watch};
pub use election::{Election, Leadership, Term};
pub use error::{Error, in_time};
pub use events::{Occurrence, record};
pub use kube::Client;
pub use throttle::Throttle;
pub use workload::workload_of;
