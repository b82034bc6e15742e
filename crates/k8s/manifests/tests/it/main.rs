//! Tests how manifests and API objects are read, and how records are written back.

mod bad_input;
mod bindable;
mod claims;
mod decoder;
mod files;
mod pods;
mod pools;
mod server;
mod settings;
mod support;
mod workloads;
