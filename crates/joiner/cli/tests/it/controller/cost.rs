//! The cluster's cost matches the plan after the real kube-scheduler has placed the pods.

use joiner_bench::bill::{Bill, BillRun};

use crate::running::{self, *};

/// Measures the cost of 84 pods of many sizes, some with scheduling rules. The nodes are small
/// enough that the order in which they fill matters.
fn measure(binding_off: bool) -> Bill {
    let cluster = running::start();
    let apps = [
        deployment("tiny", 24, "100m", "256Mi"),
        deployment("small", 16, "250m", "1Gi"),
        deployment("busy", 10, "1500m", "1Gi"),
        deployment("hungry", 8, "500m", "6Gi"),
        deployment("large", 5, "4", "12Gi"),
        spread(deployment("web", 12, "1", "2Gi")),
        apart(deployment("store", 5, "2", "8Gi")),
        spread(apart(deployment("quorum", 4, "250m", "512Mi"))),
    ];
    let scenario = cluster.folder().join("scenario.json");
    std::fs::write(
        &scenario,
        list_of(
            [node_class(), pool(16), daemon_set("logs")]
                .into_iter()
                .chain(apps),
        ),
    )
    .unwrap();
    let flags = vec!["--simulated-boot=1s".into()];
    let bill = BillRun {
        scenario: scenario.display().to_string(),
        binding_off,
        flags,
        ..BillRun::default()
    }
    .measure(&cluster);

    assert_eq!(bill.pods, 84);
    assert_eq!(
        Vec::from_iter(counts_by(&cluster, "web", ZONE).into_values()),
        [4, 4, 4]
    );
    assert_eq!(counts_by(&cluster, "store", HOSTNAME).len(), 5);
    assert_no_node_is_overfull(&cluster);
    bill
}

#[test]
fn the_cost_matches_the_plan() {
    let bill = measure(false);
    assert!(bill.ratio() <= 1.05, "{bill:#?}");
}

/// kube-scheduler strands pods at random, and they get nodes of their own. The bound only rules out
/// a runaway.
#[test]
fn without_binding_every_pod_still_runs_at_a_bounded_cost() {
    let bill = measure(true);
    assert!(bill.ratio() <= 2.0, "{bill:#?}");
}
