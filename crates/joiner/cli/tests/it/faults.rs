//! A short run of the fault-injection trial.

use joiner_bench::faults::FaultRun;
use joiner_testbed::ControlPlane;

#[test]
fn two_replicas_come_through_every_fault() {
    FaultRun { rounds: 3, seed: 1 }
        .run(ControlPlane::start(), env!("CARGO_BIN_EXE_joiner").as_ref());
}
