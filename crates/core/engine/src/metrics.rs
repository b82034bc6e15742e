//! The metrics that are read off the cache, and so belong to no reconciler.
//!
//! [`joiner_model::metrics`] declares every metric's name, labels and meaning.

mod pods;

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::metrics::{
    ClusterStateNodeCount, Descriptor, Gauge, Metric, NodePoolsCost, NodePoolsLimit,
    NodePoolsUsage, NodesAllocatable, NodesSystemOverhead, NodesTotalDaemonRequests,
    NodesTotalPodRequests, PodsBoundDuration, PodsStartupDuration, SchedulerQueueDepth,
    SchedulerUnschedulablePodsCount, Series, Timer,
};
use joiner_model::{Resources, StateNode, keys};

pub use self::pods::PodGauges;
use crate::cache::{Changes, Index, StateNodeId, pool_usage};
use crate::context::Context;

/// Observes how long after their creation pods were bound, and how long until they ran.
pub(crate) fn time_pods(cx: &mut Context, changes: &Changes) {
    for pod in &changes.pods_bound {
        cx.outbox
            .measure(PodsBoundDuration.observe(cx.now.duration_since(pod.created)));
    }
    for pod in &changes.pods_started {
        cx.outbox
            .measure(PodsStartupDuration.observe(cx.now.duration_since(pod.created)));
    }
}

/// Returns the gauges of the cluster and of each NodePool. The last plans found no node for
/// `unplaced` pods.
pub(crate) fn gauges(index: &Index, unplaced: usize) -> Vec<Metric> {
    let controller = "provisioner";
    let mut gauges = vec![
        ClusterStateNodeCount.set(index.nodes().count() as f64),
        SchedulerQueueDepth { controller }
            .set(index.waiting().count().saturating_sub(unplaced) as f64),
        SchedulerUnschedulablePodsCount { controller }.set(unplaced as f64),
    ];
    let mut costs = BTreeMap::<_, f64>::new();
    for claim in index
        .claims()
        .filter(|claim| claim.status.provider_id.is_some())
    {
        let price = index
            .state_node(&StateNodeId::Claim(claim.name.clone()))
            .and_then(|state_node| state_node.price);
        *costs.entry(claim.pool().unwrap_or_default()).or_default() += price.unwrap_or(0.0);
    }
    let usage = pool_usage(index);
    for pool in index.pools() {
        let nodepool = pool.name.as_str();
        for (resource, limit) in &pool.limits {
            let (resource_type, value) = as_gauge(resource, *limit);
            gauges.push(
                NodePoolsLimit {
                    nodepool,
                    resource_type: &resource_type,
                }
                .set(value),
            );
        }
        for (resource, amount) in usage.get(nodepool).into_iter().flat_map(Resources::iter) {
            let (resource_type, value) = as_gauge(resource, amount);
            gauges.push(
                NodePoolsUsage {
                    nodepool,
                    resource_type: &resource_type,
                }
                .set(value),
            );
        }
        gauges.push(NodePoolsCost { nodepool }.set(costs.get(nodepool).copied().unwrap_or(0.0)));
    }
    gauges
}

/// Returns an amount's `resource_type` label and its value, with CPU in cores, as Karpenter reports
/// them.
fn as_gauge(resource: &str, amount: i64) -> (String, f64) {
    let unit = if resource == keys::CPU { 1000.0 } else { 1.0 };
    (
        resource.to_lowercase().replace('-', "_"),
        amount as f64 / unit,
    )
}

/// The gauges of single nodes. There may be 100,000, so they are worked out off the main loop, as
/// they are written.
#[derive(Debug, Default)]
pub struct NodeGauges(Vec<Arc<StateNode>>);

/// One of the metrics that every node has, with the function that returns a node's series of it.
type NodeMetric = (&'static Descriptor, fn(&StateNode) -> Vec<Metric>);

/// Builds a [`NodeMetric`] from the metric's type and a function that reads a node's resources.
macro_rules! node_metric {
    ($series:ident, $read:ident) => {
        ($series::DESCRIPTOR, |node| {
            let label = |key| node.labels.get(key).map_or("", String::as_str);
            let gauge = |(resource, amount): (&str, i64)| {
                let (resource_type, value) = as_gauge(resource, amount);
                let series = $series {
                    node_name: &node.name,
                    nodepool: label(keys::NODE_POOL),
                    instance_type: label(keys::INSTANCE_TYPE),
                    capacity_type: label(keys::CAPACITY_TYPE),
                    zone: label(keys::ZONE),
                    arch: label(keys::ARCH),
                    os: label(keys::OS),
                    resource_type: &resource_type,
                };
                series.set(value)
            };
            $read(node).iter().map(gauge).collect()
        })
    };
}

const NODE_METRICS: [NodeMetric; 4] = [
    node_metric!(NodesAllocatable, allocatable),
    node_metric!(NodesTotalPodRequests, pod_requests),
    node_metric!(NodesTotalDaemonRequests, daemon_requests),
    node_metric!(NodesSystemOverhead, system_overhead),
];

impl NodeGauges {
    pub fn of(index: &Index) -> Self {
        Self(index.actual_state_nodes())
    }

    /// Iterates over the metrics, each with its series for all nodes.
    pub fn families(
        &self,
    ) -> impl Iterator<Item = (&'static Descriptor, impl Iterator<Item = Metric>)> {
        NODE_METRICS.into_iter().map(|(descriptor, series_of)| {
            (
                descriptor,
                self.0.iter().flat_map(move |node| series_of(node)),
            )
        })
    }
}

fn allocatable(node: &StateNode) -> &Resources {
    &node.allocatable
}

fn pod_requests(node: &StateNode) -> Resources {
    node.pods.iter().map(|pod| &pod.spec.requests).sum()
}

fn daemon_requests(node: &StateNode) -> Resources {
    node.pods
        .iter()
        .filter(|pod| pod.is_daemon())
        .map(|pod| &pod.spec.requests)
        .sum()
}

fn system_overhead(node: &StateNode) -> Resources {
    let mut overhead = node.capacity.clone();
    overhead -= &node.allocatable;
    overhead
}
