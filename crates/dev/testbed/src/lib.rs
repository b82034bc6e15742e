//! Starts the real control plane, moto and the strict stand-ins for tests.
//!
//! Programs are installed on first use by `scripts/testbed.py`. They listen on free loopback ports
//! and die with the test that started them. Everything here panics on failure.

pub mod aws;
pub mod boot;
pub mod cloudwatch;
mod control_plane;
mod controller;
mod helm;
mod http;
mod kubelets;
mod loopback;
pub mod manual;
mod moto;
pub mod objects;
pub mod otlp_samples;
mod process;
pub mod released;
mod tools;
mod usage;
mod wait;
pub mod xray;

pub use control_plane::{ControlPlane, has_condition};
pub use controller::{Cluster, Controller, is_ready};
pub use helm::with_helm;
pub use http::http_get;
pub use kubelets::Kubelets;
pub use loopback::Loopback;
pub use moto::{Moto, aws_variables};
pub use process::{Process, free_port};
pub use tools::{checkout, folder, tool};
pub use usage::{Usage, percentile};
pub use wait::{HeavyTestPermit, PATIENCE, eventually, eventually_async, eventually_within, until};
