//! Karpenter's metrics that are read off the index.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{Resources, StateNode, keys};

use crate::cache::{Changes, Index, StateNodeId, pool_usage};
use crate::context::Context;
use crate::interface::Metric;

pub(crate) fn time_pods(cx: &mut Context, changes: &Changes) {
    changes
        .pods_bound
        .iter()
        .for_each(|pod| cx.outbox.time_since("karpenter_pods_bound_duration_seconds", &[], pod.created));
    changes
        .pods_started
        .iter()
        .for_each(|pod| cx.outbox.time_since("karpenter_pods_startup_duration_seconds", &[], pod.created));
}

pub(crate) fn gauges(index: &Index, unplaced: usize) -> Vec<Metric> {
    let provisioner = [("controller", "provisioner")];
    let mut gauges = vec![
        Metric::gauge("karpenter_cluster_state_node_count", &[], index.nodes().count() as f64),
        Metric::gauge(
            "karpenter_scheduler_queue_depth",
            &provisioner,
            index.waiting().count().saturating_sub(unplaced) as f64,
        ),
        Metric::gauge("karpenter_scheduler_unschedulable_pods_count", &provisioner, unplaced as f64),
    ];
    let mut costs = BTreeMap::<_, f64>::new();
    for claim in index.claims().filter(|claim| claim.status.provider_id.is_some()) {
        let price = index.state_node(&StateNodeId::Claim(claim.name.clone())).and_then(|state_node| state_node.price);
        *costs.entry(claim.pool().unwrap_or_default()).or_default() += price.unwrap_or(0.0);
    }
    let usage = pool_usage(index);
    for pool in index.pools() {
        let labels = [("nodepool", pool.name.as_str())];
        let limits = pool.limits.iter().map(|(name, limit)| (name.as_str(), *limit));
        by_resource(&mut gauges, "karpenter_nodepools_limit", &labels, limits);
        by_resource(
            &mut gauges,
            "karpenter_nodepools_usage",
            &labels,
            usage.get(&pool.name).into_iter().flat_map(Resources::iter),
        );
        gauges.push(Metric::gauge(
            "karpenter_nodepools_cost_total",
            &labels,
            costs.get(pool.name.as_str()).copied().unwrap_or(0.0),
        ));
    }
    gauges
}

/// The gauges of single nodes. There may be 100,000, so they are worked out off the loop, as they are written.
#[derive(Debug, Default)]
pub struct NodeGauges(Vec<Arc<StateNode>>);

type Reading = fn(&StateNode) -> Resources;

impl NodeGauges {
    const READINGS: [(&'static str, Reading); 4] = [
        ("karpenter_nodes_allocatable", |state_node| state_node.allocatable.clone()),
        ("karpenter_nodes_total_pod_requests", |state_node| state_node.pods.iter().map(|pod| &pod.spec.requests).sum()),
        ("karpenter_nodes_total_daemon_requests", |state_node| {
            state_node.pods.iter().filter(|pod| pod.is_daemon()).map(|pod| &pod.spec.requests).sum()
        }),
        ("karpenter_nodes_system_overhead", |state_node| {
            let mut overhead = state_node.capacity.clone();
            overhead -= &state_node.allocatable;
            overhead
        }),
    ];

    pub fn of(index: &Index) -> Self {
        Self(index.actual_state_nodes())
    }

    /// Each name, with its gauges.
    pub fn families(&self) -> impl Iterator<Item = (&'static str, impl Iterator<Item = Metric>)> {
        let family = |(name, read): (_, Reading)| {
            (name, self.0.iter().flat_map(move |state_node| of_node(name, state_node, read)))
        };
        Self::READINGS.into_iter().map(family)
    }
}

fn of_node(name: &'static str, state_node: &StateNode, read: Reading) -> Vec<Metric> {
    let label = |key| state_node.labels.get(key).map_or("", String::as_str);
    let labels = [
        ("node_name", state_node.name.as_str()),
        ("nodepool", label(keys::NODE_POOL)),
        ("instance_type", label(keys::INSTANCE_TYPE)),
        ("capacity_type", label(keys::CAPACITY_TYPE)),
        ("zone", label(keys::ZONE)),
        ("arch", label(keys::ARCH)),
        ("os", label(keys::OS)),
    ];
    let mut gauges = Vec::new();
    by_resource(&mut gauges, name, &labels, read(state_node).iter());
    gauges
}

fn by_resource<'a>(
    gauges: &mut Vec<Metric>,
    name: &'static str,
    labels: &[(&'static str, &str)],
    amounts: impl Iterator<Item = (&'a str, i64)>,
) {
    for (resource, amount) in amounts {
        let mut gauge = Metric::gauge(name, labels, amount as f64 / if resource == keys::CPU { 1000.0 } else { 1.0 });
        gauge.labels.push(("resource_type", resource.to_lowercase().replace('-', "_")));
        gauges.push(gauge);
    }
}
