//! The short form of the fault run.

use joiner_bench::faults::Faults;
use joiner_testbed::ControlPlane;

#[test]
fn two_replicas_come_through_every_fault() {
    Faults { rounds: 3, seed: 1 }.run(ControlPlane::start(), env!("CARGO_BIN_EXE_joiner").as_ref());
}
