//! Runs the real `joiner` binary, as a user would.

#[cfg(feature = "aws")]
mod aws;
mod cases;
mod catalog;
mod controller;
mod explain;
mod infra;
mod plan;
mod running;
mod simulate;
mod support;
