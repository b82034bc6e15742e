//! Every metric that the controller serves. `docs/controller-metrics.md` is made from it.

use Type::{Counter, Gauge, Histogram, Summary};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Type {
    Counter,
    Gauge,
    Histogram,
    Summary,
}

/// Name, type, labels with spaces between them, and meaning.
pub type Row = (&'static str, Type, &'static str, &'static str);

const OF_A_NODE: &str = "node_name nodepool instance_type capacity_type zone arch os resource_type";

/// Those that Karpenter declares stable.
const STABLE: &[Row] = &[
    ("karpenter_build_info", Gauge, "version", "Always 1."),
    ("karpenter_nodeclaims_created_total", Counter, "reason nodepool min_values_relaxed", "NodeClaims made."),
    ("karpenter_nodeclaims_terminated_total", Counter, "nodepool capacity_type zone", "NodeClaims that are gone."),
    ("karpenter_nodes_created_total", Counter, "nodepool zone", "Nodes that registered."),
    ("karpenter_nodes_terminated_total", Counter, "nodepool zone", "Nodes that are gone."),
    ("karpenter_pods_startup_duration_seconds", Summary, "", "From a pod's creation until it runs."),
    ("karpenter_scheduler_scheduling_duration_seconds", Histogram, "controller", "The time of a planning job."),
    (
        "karpenter_voluntary_disruption_decisions_total",
        Counter,
        "decision reason consolidation_type",
        "Disruptions carried out.",
    ),
    ("karpenter_interruption_received_messages_total", Counter, "message_type", "Messages from the queue."),
    ("karpenter_interruption_deleted_messages_total", Counter, "", "Messages deleted from the queue."),
    (
        "karpenter_interruption_message_queue_duration_seconds",
        Histogram,
        "",
        "From an event until its message is read.",
    ),
    (
        "karpenter_interruption_instance_status_unhealthy_total",
        Counter,
        "category",
        "Failed status checks and scheduled events.",
    ),
    ("karpenter_cluster_state_synced", Gauge, "", "1 once every kind has been listed, unless a watch is stale."),
    ("karpenter_cluster_state_unsynced_time_seconds", Gauge, "", "How long the state has not been synced."),
    ("karpenter_cluster_state_node_count", Gauge, "", "All Nodes of the cluster."),
];

/// Karpenter's others.
const SHARED: &[Row] = &[
    (
        "karpenter_nodeclaims_disrupted_total",
        Counter,
        "reason nodepool capacity_type",
        "NodeClaims that the controller deleted.",
    ),
    (
        "karpenter_nodeclaims_termination_duration_seconds",
        Histogram,
        "nodepool",
        "From a NodeClaim's deletion until it is gone.",
    ),
    ("karpenter_nodes_termination_duration_seconds", Summary, "nodepool", "From a Node's deletion until it is gone."),
    ("karpenter_nodes_allocatable", Gauge, OF_A_NODE, "What a node offers to pods."),
    ("karpenter_nodes_total_pod_requests", Gauge, OF_A_NODE, "What all pods on a node request."),
    ("karpenter_nodes_total_daemon_requests", Gauge, OF_A_NODE, "What DaemonSets' pods on a node request."),
    ("karpenter_nodes_system_overhead", Gauge, OF_A_NODE, "A node's capacity less its allocatable."),
    ("karpenter_pods_bound_duration_seconds", Histogram, "", "From a pod's creation until it is bound."),
    ("karpenter_pods_drained_total", Counter, "", "Pods that a drain evicted or deleted."),
    ("karpenter_nodepools_usage", Gauge, "nodepool resource_type", "The capacity of a pool's nodes."),
    ("karpenter_nodepools_limit", Gauge, "nodepool resource_type", "A pool's limits."),
    ("karpenter_nodepools_cost_total", Gauge, "nodepool", "USD an hour for a pool's instances."),
    (
        "karpenter_nodepools_allowed_disruptions",
        Gauge,
        "nodepool reason",
        "How many more nodes a pool's budgets let go now.",
    ),
    ("karpenter_scheduler_queue_depth", Gauge, "controller", "Pods that wait for a plan."),
    ("karpenter_scheduler_unschedulable_pods_count", Gauge, "controller", "Pods for which the last plan had no node."),
    (
        "karpenter_voluntary_disruption_queue_failures_total",
        Counter,
        "reason consolidation_type",
        "Disruptions called off.",
    ),
    ("karpenter_voluntary_disruption_eligible_nodes", Gauge, "reason", "Nodes that may be disrupted, budgets aside."),
    ("karpenter_cloudprovider_duration_seconds", Histogram, "method provider", "The time of a call to the cloud."),
    ("karpenter_cloudprovider_errors_total", Counter, "error method provider", "Calls to the cloud that failed."),
    ("karpenter_cloudprovider_instance_launch_failures_total", Counter, "reason nodepool", "Launches that failed."),
    ("leader_election_master_status", Gauge, "name", "1 in the replica that holds the Lease."),
    (
        "client_go_request_total",
        Counter,
        "code method",
        "Calls to the API server, without watches, events and the Lease.",
    ),
    ("client_go_request_duration_seconds", Histogram, "kind verb", "The time of such a call."),
];

/// Joiner's own.
const OWN: &[Row] = &[
    ("joiner_breaker_open", Gauge, "cause", "1 while the breaker holds terminations back."),
    ("joiner_rival_controllers", Gauge, "", "Pods and Leases of other controllers. With any, this one does not act."),
    ("joiner_join_failures_total", Counter, "cause stage nodepool nodeclass", "NodeClaims whose node did not join."),
    ("joiner_nodeclass_backed_off", Gauge, "nodeclass cause", "1 while failed joins keep a class from launching."),
    ("joiner_failed_machines_kept", Gauge, "", "Machines that never joined, and run on for inspection."),
    ("joiner_pods_bound_total", Counter, "", "Pods that Joiner bound itself."),
    (
        "joiner_plans_rejected_total",
        Counter,
        "",
        "Plans that broke a rule and gave way to a simpler one. Any is a bug.",
    ),
    ("joiner_plans_overtaken_total", Counter, "", "Plans that the cluster changed under."),
];

pub fn find(name: &str) -> Option<&'static Row> {
    [STABLE, SHARED, OWN].into_iter().flatten().find(|row| row.0 == name)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::fmt::Write;
    use std::path::Path;

    use super::*;

    const HEAD: &str = "# The controller's metrics

<!-- Generated from crates/joiner/controller/src/metrics/table.rs by `UPDATE_DOCS=1 cargo test -p joiner-controller`. -->

They are served at `/metrics` on port 8080. A counter, histogram or summary appears when it is first measured, and only
in the leader. A summary's quantiles cover the last ten minutes, or the last 4,096 observations. CPU is in cores.
[Compatibility](compatibility.md) lists the metrics of Karpenter that are not served.
";

    fn crates() -> &'static Path {
        Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
    }

    #[test]
    fn the_reference_page_is_fresh() {
        let mut page = HEAD.to_owned();
        for (title, rows) in
            [("Karpenter's stable metrics", STABLE), ("Its other metrics", SHARED), ("Joiner's own", OWN)]
        {
            writeln!(page, "\n## {title}\n\n| Name | Type | Labels | Meaning |\n|---|---|---|---|").unwrap();
            for (name, kind, labels, meaning) in rows {
                let labels: Vec<_> = labels.split_whitespace().map(|label| format!("`{label}`")).collect();
                writeln!(page, "| `{name}` | {kind:?} | {} | {meaning} |", labels.join(", ")).unwrap();
            }
        }
        let path = crates().join("../docs/controller-metrics.md");
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(&path, &page).unwrap();
        }
        assert_eq!(std::fs::read_to_string(path).unwrap(), page, "run this test with UPDATE_DOCS=1");
    }

    #[test]
    fn the_table_has_exactly_the_metrics_that_the_code_names() {
        let name = regex::Regex::new(r#""((?:karpenter|joiner|client_go|leader_election)_[a-z_]+)""#).unwrap();
        let files = ["core/engine/src", "joiner/controller/src"]
            .into_iter()
            .flat_map(|folder| walkdir::WalkDir::new(crates().join(folder)));
        let mut named = BTreeSet::new();
        for file in
            files.flatten().filter(|file| file.file_type().is_file() && !file.path().ends_with("metrics/table.rs"))
        {
            let code = std::fs::read_to_string(file.path()).unwrap();
            named.extend(name.captures_iter(&code).map(|found| found[1].to_owned()));
        }
        assert_eq!(named, [STABLE, SHARED, OWN].into_iter().flatten().map(|row| row.0.to_owned()).collect());
    }
}
