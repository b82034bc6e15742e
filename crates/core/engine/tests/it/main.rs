//! Tests of the engine alone. The simulator's tests cover the reconcilers.

mod cache;
mod layers;
mod pod_enis;
