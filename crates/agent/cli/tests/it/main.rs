//! Tests that drive the whole agent. They are one binary, so that they are linked once.

#[cfg(unix)]
mod cluster;
mod config;
#[cfg(unix)]
mod delivery;
mod files;
#[cfg(unix)]
mod fluent_bit;
#[cfg(unix)]
mod instance;
#[cfg(unix)]
mod journal;
#[cfg(unix)]
mod kubernetes;
#[cfg(unix)]
mod links;
#[cfg(unix)]
mod manual;
#[cfg(unix)]
mod metrics;
mod model;
#[cfg(unix)]
mod moto;
#[cfg(unix)]
mod network;
mod node;
#[cfg(unix)]
mod node_shutdown;
mod overload;

mod records;
#[cfg(unix)]
mod released;
mod rig;
mod routes;
#[cfg(unix)]
mod running;
#[cfg(unix)]
mod sections;
#[cfg(unix)]
mod switch;
#[cfg(unix)]
mod traces;
mod windows;
#[cfg(windows)]
mod windows_metrics;
