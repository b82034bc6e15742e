//! The simulator's own parts, and the engine as it behaves in them.

mod breaker;
mod cloud;
mod disruption;
mod interruptions;
mod joins;
mod kubernetes;
mod lifecycle;
mod provisioning;
mod random;
mod termination;
