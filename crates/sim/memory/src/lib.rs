//! A cloud, kubelets and a cluster in memory, on a virtual clock.
//!
//! [`Sim`] is a shell around the same engine that the controller runs. It holds a [`Cluster`] of API objects, the
//! controllers and the scheduler that Kubernetes brings, and a [`SimCloud`], which also serves on its own.

mod cloud;
mod cluster;
mod log;
mod scheduler;
pub mod script;
mod time;
mod workloads;
mod world;

pub use cloud::{CloudFaults, Kubelet, Machine, RestoreError, SimCloud, Stage, Timing};
pub use cluster::{Cluster, Seat};
pub use log::{Log, Sample};
pub use world::{Delays, Faults, START, Sim, dumped_at};
