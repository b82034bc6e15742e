//! A cloud, kubelets and a cluster in memory, on a virtual clock.
//!
//! [`Sim`] is a shell around the same engine that the controller runs. It holds a [`SimCluster`] of
//! API objects, stand-ins for Kubernetes' own controllers and scheduler, and a [`SimCloud`].
//! `joiner controller --cloud simulated` also uses the [`SimCloud`] alone, beside a real API
//! server.

mod cloud;
mod cluster;
mod log;
mod scheduler;
pub mod script;
mod time;
mod workloads;
mod world;

pub use cloud::{
    BootStage, CloudFaults, KubeletRegistration, Machine, RestoreError, SimCloud, Timing,
};
pub use cluster::{NodeInfo, SimCluster};
pub use log::{ClusterSample, RunLog};
pub use world::{ClusterFaults, Delays, NodeSurprises, START, Sim, SurpriseTaint, dumped_at};
