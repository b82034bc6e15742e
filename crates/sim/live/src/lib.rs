//! Attaches the simulated cloud and stand-in kubelets to a real API server, so that the real
//! controller can run without AWS.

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
