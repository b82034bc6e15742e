//! Tests on the real API server and kube-scheduler.

mod planted;
mod random;
mod shared_claims;
