//! The simulated cloud and stand-in kubelets, attached to a real API server.

mod api;
mod claims;
mod cloud;
mod kubelets;
mod node;
mod pod;
mod volume;

pub use claims::run_kubelets_for_claims;
pub use cloud::SimulatedCloud;
pub use node::find_real_node;
