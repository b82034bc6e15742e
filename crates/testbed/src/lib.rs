//! Starts the real control plane, moto and the strict stand-ins for tests.
//!
//! Programs are installed on first use by `scripts/testbed.py`. They listen on free loopback ports and die with the
//! test that started them. Everything here panics on failure.

mod control_plane;
mod http;
mod moto;
mod process;
mod tools;
mod wait;

pub use control_plane::{ControlPlane, has_condition};
pub use http::http_get;
pub use moto::{Moto, aws_variables};
pub use process::{Process, free_port};
pub use tools::{checkout, folder, tool};
pub use wait::{PATIENCE, Turn, eventually, eventually_async, eventually_within, until};
