//! Watches in, actions out; events and metrics.
