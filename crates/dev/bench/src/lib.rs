//! The parts of `joiner-bench` that the tests of `joiner` use too: the fault run, the measurement
//! of the real bill, and objects as Karpenter leaves them. They drive a built `joiner` binary from
//! outside, and panic on failure.
//!
//! The benchmarks themselves are modules of the binary, listed in `main.rs`.

pub mod bill;
pub mod faults;
pub mod karpenter;

use joiner_testbed::ControlPlane;
use tokio::runtime::Runtime;

/// Runs a stand-in kubelet for each NodeClaim that has an instance, until the runtime is dropped.
pub fn kubelets(plane: &ControlPlane) -> Runtime {
    let runtime = Runtime::new().expect("a runtime");
    runtime.spawn(joiner_sim_live::run_kubelets_for_claims(
        runtime.block_on(plane.client()),
    ));
    runtime
}

/// Returns how many requests of a FlowSchema the API server has served.
pub fn dispatched_requests(plane: &ControlPlane, schema: &str) -> f64 {
    let metrics = plane.kubectl(&["get", "--raw", "/metrics"]);
    let series =
        format!(r#"apiserver_flowcontrol_dispatched_requests_total{{flow_schema="{schema}""#);
    metrics
        .lines()
        .filter_map(|line| {
            line.strip_prefix(&series)?
                .rsplit(' ')
                .next()?
                .parse::<f64>()
                .ok()
        })
        .sum()
}
