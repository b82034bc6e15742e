//! Tests injection on its own, and the whole webhook against a real control plane.

mod harness;
mod injection;
mod server;
mod skips;
mod support;
mod workloads;
