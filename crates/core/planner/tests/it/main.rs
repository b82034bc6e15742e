//! Tests of the planner. `joiner_verify` checks every plan that they make.

mod cases;
mod colocation;
mod devices;
mod large_consolidation;
mod leaving;
mod optimum;
mod prices;
mod priority;
mod random;
mod random_claims;
mod reasons;
mod replicas;
mod rules;
mod spot;
mod support;
mod tenants;
mod volumes;
