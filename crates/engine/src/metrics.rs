//! Karpenter's metrics that are read off the index.

use std::collections::BTreeMap;

use joiner_model::{Node, Resources, keys};

use crate::context::Context;
use crate::index::{Changes, Index, MachineId};
use crate::{Metric, MetricValue, pools};

impl Metric {
    pub(crate) fn new(name: &'static str, labels: &[(&'static str, &str)], value: MetricValue) -> Self {
        Self { name, labels: labels.iter().map(|(key, value)| (*key, (*value).to_owned())).collect(), value }
    }

    pub(crate) fn gauge(name: &'static str, labels: &[(&'static str, &str)], value: f64) -> Self {
        Self::new(name, labels, MetricValue::Gauge(value))
    }
}

pub(crate) fn time_pods(cx: &mut Context, changes: &Changes) {
    changes.pods_bound.iter().for_each(|pod| cx.time_since("karpenter_pods_bound_duration_seconds", &[], pod.created));
    changes
        .pods_started
        .iter()
        .for_each(|pod| cx.time_since("karpenter_pods_startup_duration_seconds", &[], pod.created));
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
        let price = index.host(&MachineId::Claim(claim.name.clone())).and_then(|host| host.price);
        *costs.entry(claim.pool().unwrap_or_default()).or_default() += price.unwrap_or(0.0);
    }
    let usage = pools::usage(index);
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
    index.nodes().for_each(|node| of_node(&mut gauges, index, node));
    gauges
}

fn of_node(gauges: &mut Vec<Metric>, index: &Index, node: &Node) {
    let label = |key| node.labels.get(key).map_or("", String::as_str);
    let labels = [
        ("node_name", node.name.as_str()),
        ("nodepool", label(keys::NODE_POOL)),
        ("instance_type", label(keys::INSTANCE_TYPE)),
        ("capacity_type", label(keys::CAPACITY_TYPE)),
        ("zone", label(keys::ZONE)),
        ("arch", label(keys::ARCH)),
        ("os", label(keys::OS)),
    ];
    let requests = |daemons: bool| -> Resources {
        let pods = index.pods_on(&node.name).filter(|pod| !pod.is_finished() && (!daemons || pod.is_daemon()));
        pods.map(|pod| &pod.spec.requests).sum()
    };
    let mut overhead = node.capacity.clone();
    overhead -= &node.allocatable;
    by_resource(gauges, "karpenter_nodes_allocatable", &labels, node.allocatable.iter());
    by_resource(gauges, "karpenter_nodes_total_pod_requests", &labels, requests(false).iter());
    by_resource(gauges, "karpenter_nodes_total_daemon_requests", &labels, requests(true).iter());
    by_resource(gauges, "karpenter_nodes_system_overhead", &labels, overhead.iter());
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
