//! Runs the real `joiner` binary, as a user would.

#[cfg(feature = "aws")]
mod aws;
mod cases;
mod catalog;
mod chart;
mod controller;
mod diagnose;
mod diff;
mod doctor;
mod explain;
#[cfg(feature = "aws")]
mod faults;
mod help;
mod infra;
#[cfg(feature = "aws")]
mod join_failures;
mod migrate;
mod output;
mod plan;
mod released;
mod running;
mod simulate;
mod support;
#[cfg(feature = "aws")]
mod takeover;
