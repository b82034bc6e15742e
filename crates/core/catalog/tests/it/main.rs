//! Tests of the built-in catalogue, of catalogue files, and of the instance types of a node class.

mod files;
mod hardware;
mod instance_types;
