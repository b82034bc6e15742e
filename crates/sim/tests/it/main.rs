//! The simulator's own parts, and the engine as it behaves in them.

mod cloud;
mod disruption;
mod interruptions;
mod kubernetes;
mod lifecycle;
mod provisioning;
mod random;
