//! The provider through the real SDK, against the strict server and moto.

mod catalog;
mod class;
mod cleanup;
mod engine;
mod interruptions;
mod launch;
mod policy;
mod support;
mod template;
