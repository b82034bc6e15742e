//! Container Insights' records of the cluster, its namespaces, Services, workloads and volumes.

pub mod sent;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use futures::future::BoxFuture;
use joiner_agent_base::config::InsightsConfig;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::emf::{EmfFormat, EmfRecord, MetricSink};
use joiner_agent_base::host::Host;
use joiner_agent_base::sync::lock;
use serde_json::json;

use crate::index::ClusterIndex;
use crate::interner::InternedStr;
use crate::kind::ObjectKind;
use crate::object::{ObjectDetails, ObjectRecord, Replicas};
use crate::pod::CompactPod;
use crate::table::{ObjectKey, visit_page};

type Sets = &'static [&'static [&'static str]];

const CLUSTER: &[&str] = &["ClusterName"];
const NAMESPACE: &[&str] = &["ClusterName", "Namespace"];
const WORKLOAD: &[&str] = &["ClusterName", "Namespace", "PodName"];
const CLAIM_SETS: Sets = &[
    CLUSTER,
    NAMESPACE,
    &["ClusterName", "Namespace", "PersistentVolumeClaimName"],
];
const SERVICE_SETS: Sets = &[CLUSTER, &["ClusterName", "Namespace", "Service"]];
const POD_SETS: Sets = &[
    CLUSTER,
    WORKLOAD,
    &["ClusterName", "Namespace", "PodName", "FullPodName"],
];
const WORKLOADS: [ObjectKind; 4] = [
    ObjectKind::Deployment,
    ObjectKind::DaemonSet,
    ObjectKind::StatefulSet,
    ObjectKind::ReplicaSet,
];

/// Makes and sends the records of one reporting period.
pub struct ClusterReport<'a> {
    pub host: &'a Host,
    pub settings: &'a InsightsConfig,
    pub sink: &'a MetricSink,
    pub destination: &'a Arc<Destination>,
    pub millis: i64,
}

#[derive(Default)]
struct Totals {
    running_pods: usize,
    ingresses: usize,
}

impl ClusterReport<'_> {
    pub fn record(&self, kind: &str) -> EmfRecord {
        let mut record = EmfRecord::new(EmfFormat::Insights, "ContainerInsights", self.millis);
        record
            .text("Type", kind)
            .text("ClusterName", &self.host.cluster)
            .text("NodeName", &self.host.node);
        record.json("Sources", json!(["apiserver"]));
        record
    }

    pub fn send<'a>(
        &'a self,
        records: impl IntoIterator<Item = EmfRecord, IntoIter: Send + 'a>,
    ) -> BoxFuture<'a, ()> {
        let records = records.into_iter();
        Box::pin(async move {
            for mut record in records {
                if self.settings.disable_metric_extraction {
                    record.undeclare();
                }
                self.sink.send(self.destination, record);
                self.sink.room().await;
                tokio::task::consume_budget().await;
            }
        })
    }

    /// Sends the records of everything in the index. A kind that could not be listed gives no
    /// metrics, because a zero would be wrong.
    pub async fn of_objects(&self, index: &Mutex<ClusterIndex>) {
        let namespaces = namespace_totals(&lock(index));
        let cluster = self.cluster(&lock(index), &namespaces);
        self.send([cluster]).await;
        let listed =
            [ObjectKind::Pod, ObjectKind::Ingress].map(|kind| lock(index).has_listed(kind));
        self.send(
            namespaces
                .iter()
                .map(|(name, totals)| self.namespace(name, totals, listed)),
        )
        .await;
        let services = service_totals(&lock(index));
        self.send(
            services
                .iter()
                .map(|(service, pods)| self.service(service, *pods)),
        )
        .await;
        if !self.settings.enhanced_container_insights {
            return;
        }
        let volumes = self.volumes(&lock(index));
        self.send(volumes).await;
        for kind in WORKLOADS
            .into_iter()
            .chain([ObjectKind::PersistentVolumeClaim, ObjectKind::Pod])
        {
            let mut cursor = None;
            loop {
                let records = self.page(&lock(index), kind, &mut cursor);
                self.send(records).await;
                if cursor.is_none() {
                    break;
                }
            }
        }
    }

    fn page(
        &self,
        index: &ClusterIndex,
        kind: ObjectKind,
        cursor: &mut Option<ObjectKey>,
    ) -> Vec<EmfRecord> {
        let mut records = Vec::new();
        match kind {
            ObjectKind::Pod => visit_page(&index.pods, cursor, |key, pod| {
                records.extend(self.unscheduled(key, pod))
            }),
            _ => visit_page(index.objects(kind), cursor, |key, object| {
                records.extend(self.object(kind, key, object))
            }),
        }
        records
    }

    fn cluster(
        &self,
        index: &ClusterIndex,
        namespaces: &BTreeMap<InternedStr, Totals>,
    ) -> EmfRecord {
        let mut record = self.record("Cluster");
        let nodes = index.objects(ObjectKind::Node);
        if index.has_listed(ObjectKind::Node) {
            let failed = nodes
                .iter()
                .filter(|(_, node)| matches!(node.details, ObjectDetails::Node { failed: true }));
            record.metric(
                "cluster_node_count",
                "Count",
                nodes.iter().len() as f64,
                &[CLUSTER],
            );
            record.metric(
                "cluster_failed_node_count",
                "Count",
                failed.count() as f64,
                &[CLUSTER],
            );
        }
        if index.has_listed(ObjectKind::Pod) && self.settings.enhanced_container_insights {
            let running: usize = namespaces.values().map(|totals| totals.running_pods).sum();
            record.metric(
                "cluster_number_of_running_pods",
                "Count",
                running as f64,
                &[CLUSTER],
            );
        }
        record
    }

    fn namespace(&self, name: &str, totals: &Totals, [pods, ingresses]: [bool; 2]) -> EmfRecord {
        let mut record = self.record("ClusterNamespace");
        let sets = [CLUSTER, NAMESPACE];
        record
            .text("Namespace", name)
            .json("kubernetes", json!({"namespace_name": name}));
        if pods {
            record.metric(
                "namespace_number_of_running_pods",
                "Count",
                totals.running_pods as f64,
                &sets,
            );
        }
        if ingresses && self.settings.enhanced_container_insights {
            record.metric(
                "namespace_ingress_count",
                "Count",
                totals.ingresses as f64,
                &sets,
            );
        }
        record
    }

    fn service(&self, ObjectKey { namespace, name }: &ObjectKey, pods: usize) -> EmfRecord {
        let mut record = self.record("ClusterService");
        record.text("Namespace", namespace).text("Service", name);
        record.json(
            "kubernetes",
            json!({"namespace_name": namespace, "service_name": name}),
        );
        record.metric(
            "service_number_of_running_pods",
            "Count",
            pods as f64,
            SERVICE_SETS,
        );
        record
    }

    fn volumes(&self, index: &ClusterIndex) -> Option<EmfRecord> {
        if !index.has_listed(ObjectKind::PersistentVolume) {
            return None;
        }
        let mut record = self.record("PersistentVolume");
        let count = index.objects(ObjectKind::PersistentVolume).iter().len();
        record.metric("persistent_volume_count", "Count", count as f64, &[CLUSTER]);
        Some(record)
    }

    fn object(
        &self,
        kind: ObjectKind,
        key: &ObjectKey,
        object: &ObjectRecord,
    ) -> Option<EmfRecord> {
        let mut record = match &object.details {
            // A Deployment keeps ten empty ReplicaSets by default, and the metrics of each would be
            // paid for.
            ObjectDetails::Workload(replicas)
                if kind == ObjectKind::ReplicaSet && *replicas == Replicas::default() =>
            {
                return None;
            }
            ObjectDetails::Workload(replicas) => self.workload(kind, &key.name, replicas),
            ObjectDetails::Claim { phase } => self.claim(&key.name, phase),
            _ => return None,
        };
        record.text("Namespace", &key.namespace);
        Some(record)
    }

    fn workload(&self, kind: ObjectKind, name: &str, replicas: &Replicas) -> EmfRecord {
        let metrics = [
            ("replicas_desired", replicas.desired, true),
            ("replicas_ready", replicas.ready, true),
            ("status_replicas_available", replicas.available, true),
            (
                "status_replicas_unavailable",
                replicas.unavailable,
                matches!(kind, ObjectKind::Deployment | ObjectKind::DaemonSet),
            ),
            (
                "daemonset_status_number_available",
                replicas.available,
                kind == ObjectKind::DaemonSet,
            ),
            (
                "daemonset_status_number_unavailable",
                replicas.unavailable,
                kind == ObjectKind::DaemonSet,
            ),
        ];
        let mut record = self.record(&format!("Cluster{}", kind.name()));
        for (metric, count, _) in metrics.into_iter().filter(|(.., applies)| *applies) {
            record.metric(metric, "Count", f64::from(count), &[CLUSTER, WORKLOAD]);
        }
        record.text("PodName", name);
        record
    }

    fn claim(&self, name: &str, phase: &str) -> EmfRecord {
        let mut record = self.record("PersistentVolumeClaim");
        record.text("PersistentVolumeClaimName", name);
        record.metric("persistent_volume_claim_count", "Count", 1.0, CLAIM_SETS);
        for status in ["bound", "lost", "pending"] {
            let holds = f64::from(phase.eq_ignore_ascii_case(status));
            record.metric(
                &format!("persistent_volume_claim_status_{status}"),
                "Count",
                holds,
                CLAIM_SETS,
            );
        }
        record
    }

    /// Makes the record of a Pending pod that has no node. Every other pod is reported by its
    /// node's agent.
    fn unscheduled(&self, key: &ObjectKey, pod: &CompactPod) -> Option<EmfRecord> {
        let name = pod.status.unscheduled_name.as_ref()?;
        let mut record = self.record("Pod");
        let workload = &pod.template.workload;
        record.text("PodName", name).text("FullPodName", &key.name);
        record
            .text("Namespace", &key.namespace)
            .text("NodeName", "pending")
            .text("pod_status", "Pending");
        let mut details =
            json!({"namespace_name": key.namespace, "pod_name": key.name, "pod_id": pod.uid});
        if workload.kind != "Pod" {
            details["pod_owners"] =
                json!([{"owner_kind": workload.kind, "owner_name": workload.name}]);
        }
        record.json("kubernetes", details);
        for status in [
            "pending",
            "running",
            "succeeded",
            "failed",
            "unknown",
            "ready",
            "scheduled",
        ] {
            record.metric(
                &format!("pod_status_{status}"),
                "Count",
                f64::from(status == "pending"),
                POD_SETS,
            );
        }
        Some(record)
    }
}

/// Counts the running pods and the Ingresses of each namespace that has a pod or an Ingress.
fn namespace_totals(index: &ClusterIndex) -> BTreeMap<InternedStr, Totals> {
    let mut totals = BTreeMap::<_, Totals>::new();
    for (key, pod) in index.pods.iter() {
        totals
            .entry(key.namespace.clone())
            .or_default()
            .running_pods += usize::from(pod.is_in("Running"));
    }
    for (key, _) in index.objects(ObjectKind::Ingress).iter() {
        totals.entry(key.namespace.clone()).or_default().ingresses += 1;
    }
    totals
}

/// Counts the ready pods of each Service that has EndpointSlices.
fn service_totals(index: &ClusterIndex) -> BTreeMap<ObjectKey, usize> {
    let service = |of: &ObjectKey, name: &InternedStr| ObjectKey {
        namespace: of.namespace.clone(),
        name: name.clone(),
    };
    let slices = index
        .objects(ObjectKind::EndpointSlice)
        .iter()
        .filter_map(|(key, object)| match &object.details {
            ObjectDetails::Slice(slice) if !slice.service.is_empty() => {
                Some((service(key, &slice.service), 0))
            }
            _ => None,
        });
    let mut totals: BTreeMap<_, _> = slices.collect();
    for (pod, name) in index.endpoints() {
        totals
            .entry(service(pod, name))
            .and_modify(|pods| *pods += 1);
    }
    totals
}
