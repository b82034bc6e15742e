//! The built-in catalogue, catalogue files, and types as node classes shape them.

mod files;
mod shapes;
