//! Tests of the simulator's own parts, and of the engine as it behaves in the simulator.

mod binding;
mod breaker;
mod cloud;
mod disruption;
mod faulty_packer;
mod fleets;
mod interruptions;
mod joins;
mod kubernetes;
mod landing;
mod leaving;
mod lifecycle;
mod partly_read;
mod priority;
mod provisioning;
mod random;
mod spot;
mod tenancy;
mod termination;
mod volumes;
