//! Tests the provider through the real SDK, against the strict stand-in for AWS and against moto.

mod catalog;
mod class;
mod cleanup;
mod contract;
mod engine;
mod evidence;
mod interruptions;
mod launch;
mod policy;
mod preflight;
mod refusals;
mod support;
mod template;
