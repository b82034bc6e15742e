//! Every metric that the controller serves. `docs/controller-metrics.md` is generated from this
//! table.

use super::{Counter, Descriptor, Gauge, MetricKind, Series, Timer};

/// Turns each row into a struct with one field for each label, and lists the rows' descriptors in a
/// constant.
macro_rules! metrics {
    (
        $(#[$meta:meta])* $list:ident:
        $($series:ident $({ $($label:ident),+ })? = $kind:ident $name:literal, $help:literal;)*
    ) => {
        $(#[$meta])*
        pub const $list: &[&Descriptor] = &[$(<$series as Series>::DESCRIPTOR),*];
        $(metrics!(@row $series $kind $name $help $($($label)+)?);)*
    };
    (@row $series:ident $kind:ident $name:literal $help:literal) => {
        #[doc = concat!("`", $name, "`: ", $help)]
        #[derive(Debug, Clone, Copy)]
        pub struct $series;
        metrics!(@series $series, $kind $name $help);
    };
    (@row $series:ident $kind:ident $name:literal $help:literal $($label:ident)+) => {
        #[doc = concat!("`", $name, "`: ", $help)]
        #[derive(Debug, Clone, Copy)]
        pub struct $series<'a> {
            $(pub $label: &'a str,)+
        }
        metrics!(@series $series<'_>, $kind $name $help $($label)+);
    };
    (@series $series:ty, $kind:ident $name:literal $help:literal $($label:ident)*) => {
        impl Series for $series {
            const DESCRIPTOR: &'static Descriptor = &Descriptor {
                name: $name,
                kind: MetricKind::$kind,
                labels: &[$(stringify!($label)),*],
                help: $help,
            };

            fn labels(&self) -> Vec<(&'static str, String)> {
                vec![$((stringify!($label), self.$label.to_owned())),*]
            }
        }
        metrics!(@methods $kind $series);
    };
    (@methods Counter $series:ty) => { impl Counter for $series {} };
    (@methods Gauge $series:ty) => { impl Gauge for $series {} };
    (@methods Histogram $series:ty) => { impl Timer for $series {} };
    (@methods Summary $series:ty) => { impl Timer for $series {} };
}

metrics! {
    /// The metrics that Karpenter declares stable.
    KARPENTER_STABLE:

    BuildInfo { version }
        = Gauge "karpenter_build_info",
        "Always 1.";

    NodeClaimsCreated { reason, nodepool, min_values_relaxed }
        = Counter "karpenter_nodeclaims_created_total",
        "NodeClaims made.";

    NodeClaimsTerminated { nodepool, capacity_type, zone }
        = Counter "karpenter_nodeclaims_terminated_total",
        "NodeClaims that are gone.";

    NodesCreated { nodepool, zone }
        = Counter "karpenter_nodes_created_total",
        "Nodes that registered.";

    NodesTerminated { nodepool, zone }
        = Counter "karpenter_nodes_terminated_total",
        "Nodes that are gone.";

    PodsStartupDuration
        = Summary "karpenter_pods_startup_duration_seconds",
        "From a pod's creation until it runs.";

    SchedulingDuration { controller }
        = Histogram "karpenter_scheduler_scheduling_duration_seconds",
        "The time of a planning job.";

    VoluntaryDisruptionDecisions { decision, reason, consolidation_type }
        = Counter "karpenter_voluntary_disruption_decisions_total",
        "Disruptions carried out.";

    InterruptionReceivedMessages { message_type }
        = Counter "karpenter_interruption_received_messages_total",
        "Messages from the queue.";

    InterruptionDeletedMessages
        = Counter "karpenter_interruption_deleted_messages_total",
        "Messages deleted from the queue.";

    InterruptionMessageQueueDuration
        = Histogram "karpenter_interruption_message_queue_duration_seconds",
        "From an event until its message is read.";

    InterruptionInstanceStatusUnhealthy { category }
        = Counter "karpenter_interruption_instance_status_unhealthy_total",
        "Failed status checks and scheduled events.";

    ClusterStateSynced
        = Gauge "karpenter_cluster_state_synced",
        "1 once every kind has been listed, unless a watch is stale.";

    ClusterStateUnsyncedTime
        = Gauge "karpenter_cluster_state_unsynced_time_seconds",
        "How long the state has not been synced.";

    ClusterStateNodeCount
        = Gauge "karpenter_cluster_state_node_count",
        "All Nodes of the cluster.";
}

metrics! {
    /// Karpenter's other metrics that Joiner serves too.
    KARPENTER_OTHER:

    NodeClaimsDisrupted { reason, nodepool, capacity_type }
        = Counter "karpenter_nodeclaims_disrupted_total",
        "NodeClaims that the controller deleted.";

    NodeClaimsTerminationDuration { nodepool }
        = Histogram "karpenter_nodeclaims_termination_duration_seconds",
        "From a NodeClaim's deletion until it is gone.";

    NodesTerminationDuration { nodepool }
        = Summary "karpenter_nodes_termination_duration_seconds",
        "From a Node's deletion until it is gone.";

    NodesAllocatable {
        node_name, nodepool, instance_type, capacity_type, zone, arch, os, resource_type
    }
        = Gauge "karpenter_nodes_allocatable",
        "What a node offers to pods.";

    NodesTotalPodRequests {
        node_name, nodepool, instance_type, capacity_type, zone, arch, os, resource_type
    }
        = Gauge "karpenter_nodes_total_pod_requests",
        "What all pods on a node request.";

    NodesTotalDaemonRequests {
        node_name, nodepool, instance_type, capacity_type, zone, arch, os, resource_type
    }
        = Gauge "karpenter_nodes_total_daemon_requests",
        "What DaemonSets' pods on a node request.";

    NodesSystemOverhead {
        node_name, nodepool, instance_type, capacity_type, zone, arch, os, resource_type
    }
        = Gauge "karpenter_nodes_system_overhead",
        "A node's capacity less its allocatable.";

    PodsState {
        name, namespace, owner, node, scheduled, nodepool, zone, arch, capacity_type,
        instance_type, phase, ready, managed
    }
        = Gauge "karpenter_pods_state",
        "1 for each pod, unless `--disable-cluster-state-observability` is set.";

    PodsBoundDuration
        = Histogram "karpenter_pods_bound_duration_seconds",
        "From a pod's creation until it is bound.";

    PodsDrained
        = Counter "karpenter_pods_drained_total",
        "Pods that a drain evicted or deleted.";

    NodePoolsUsage { nodepool, resource_type }
        = Gauge "karpenter_nodepools_usage",
        "The capacity of a pool's nodes.";

    NodePoolsLimit { nodepool, resource_type }
        = Gauge "karpenter_nodepools_limit",
        "A pool's limits.";

    NodePoolsCost { nodepool }
        = Gauge "karpenter_nodepools_cost_total",
        "USD an hour for a pool's instances.";

    NodePoolsAllowedDisruptions { nodepool, reason }
        = Gauge "karpenter_nodepools_allowed_disruptions",
        "How many more nodes a pool's budgets let go now.";

    SchedulerQueueDepth { controller }
        = Gauge "karpenter_scheduler_queue_depth",
        "Pods that wait for a plan.";

    SchedulerUnschedulablePodsCount { controller }
        = Gauge "karpenter_scheduler_unschedulable_pods_count",
        "Pods for which the last plan had no node.";

    VoluntaryDisruptionQueueFailures { reason, consolidation_type }
        = Counter "karpenter_voluntary_disruption_queue_failures_total",
        "Disruptions called off.";

    VoluntaryDisruptionEligibleNodes { reason }
        = Gauge "karpenter_voluntary_disruption_eligible_nodes",
        "Nodes that may be disrupted, budgets aside.";

    CloudProviderDuration { method, provider }
        = Histogram "karpenter_cloudprovider_duration_seconds",
        "The time of a call to the cloud.";

    CloudProviderErrors { error, method, provider }
        = Counter "karpenter_cloudprovider_errors_total",
        "Calls to the cloud that failed.";

    InstanceLaunchFailures { reason, nodepool }
        = Counter "karpenter_cloudprovider_instance_launch_failures_total",
        "Launches that failed.";

    Reconciles { controller, result }
        = Counter "controller_runtime_reconcile_total",
        "Planning jobs (`provisioner`, `disruption`), and steps of the engine by their cause.";

    ReconcileTime { controller }
        = Histogram "controller_runtime_reconcile_time_seconds",
        "The time of such a job or step.";

    LeaderElectionMasterStatus { name }
        = Gauge "leader_election_master_status",
        "1 in the replica that holds the Lease.";

    ApiRequests { code, method }
        = Counter "client_go_request_total",
        "Calls to the API server, without watches, events and the Lease.";

    ApiRequestDuration { kind, verb }
        = Histogram "client_go_request_duration_seconds",
        "The time of such a call.";
}

metrics! {
    /// The metrics that Karpenter does not have.
    JOINER_ONLY:

    BreakerOpen { cause }
        = Gauge "joiner_breaker_open",
        "1 while the breaker holds terminations back.";

    RivalControllers
        = Gauge "joiner_rival_controllers",
        "Pods and Leases of other controllers. With any, this one does not act.";

    JoinFailures { cause, stage, nodepool, nodeclass }
        = Counter "joiner_join_failures_total",
        "NodeClaims whose node did not join.";

    NodeClassBackedOff { nodeclass, cause }
        = Gauge "joiner_nodeclass_backed_off",
        "1 while failed joins keep a class from launching.";

    FailedMachinesKept
        = Gauge "joiner_failed_machines_kept",
        "Machines that never joined, and run on for inspection.";

    PodsBound
        = Counter "joiner_pods_bound_total",
        "Pods that Joiner bound itself.";

    PlansRejected
        = Counter "joiner_plans_rejected_total",
        "Plans that broke a rule and gave way to a simpler one. Any is a bug.";

    PlansOvertaken
        = Counter "joiner_plans_overtaken_total",
        "Plans that the cluster changed under.";
}
