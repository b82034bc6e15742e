//! Starts a record with the fields that name its node, pod and container, and finishes it by
//! declaring its metrics.

use joiner_agent_base::emf::{EmfFormat, EmfRecord};
use joiner_agent_base::pod::{Container, LocalPod};
use joiner_k8s_client::json::text;
use serde_json::{Value, json};

use super::InsightsReport;
use crate::insights::declarations::MetricLevel;
use crate::insights::usage::Measurements;

/// Builds a record, and puts the level's prefix before the name of each number.
pub struct RecordBuilder {
    pub record: EmfRecord,
    pub level: MetricLevel,
}

impl RecordBuilder {
    pub fn put(&mut self, name: &str, value: impl Into<Option<f64>>) {
        if let Some(value) = value.into() {
            self.record.number(&self.level.metric(name), value);
        }
    }

    pub fn put_all(&mut self, prefix: &str, values: &Measurements) {
        values
            .iter()
            .for_each(|(name, value)| self.put(&format!("{prefix}{name}"), *value));
    }
}

impl InsightsReport<'_> {
    /// Starts a record with the fields that name its node, pod and container. `kind` is the end of
    /// its `Type`.
    pub(super) fn start_record(
        &self,
        level: MetricLevel,
        kind: &str,
        pod: Option<&LocalPod>,
        container: Option<&Container>,
    ) -> RecordBuilder {
        let host = self.host;
        let mut record = EmfRecord::new(EmfFormat::Insights, "ContainerInsights", self.millis);
        let provider = text(&self.node["spec"]["providerID"])
            .strip_prefix("aws:///")
            .and_then(|id| id.rsplit('/').next());
        (record
            .text("Type", &format!("{}{kind}", level.name()))
            .text("ClusterName", &host.cluster))
        .text("NodeName", &host.node)
        .text(
            "InstanceId",
            host.instance
                .id
                .as_deref()
                .or(provider)
                .unwrap_or(&host.node),
        )
        .text(
            "InstanceType",
            text(&self.node["metadata"]["labels"]["node.kubernetes.io/instance-type"]),
        )
        .text(
            "AutoScalingGroupName",
            host.auto_scaling_group().unwrap_or_default(),
        )
        .text("OperatingSystem", if host.windows { "windows" } else { "" })
        .json(
            "Sources",
            json!([
                if host.windows { "kubelet" } else { "/proc" },
                "pod",
                "calculated"
            ]),
        );
        let mut about = json!({"host": host.node});
        if let Some(pod) = pod {
            self.name_pod(&mut record, &mut about, pod);
        }
        if let Some(container) = container {
            record.text("ContainerName", &container.name);
            about["container_name"] = json!(container.name);
            about[if container.runtime.is_empty() {
                "containerd"
            } else {
                &container.runtime
            }] = json!({"container_id": container.id});
        }
        record.json("kubernetes", about);
        RecordBuilder { record, level }
    }

    fn name_pod(&self, record: &mut EmfRecord, about: &mut Value, pod: &LocalPod) {
        let settings = self.settings;
        let service = if settings.tag_service.unwrap_or(true) {
            self.services.of(pod).first()
        } else {
            None
        };
        (record
            .text("Namespace", &pod.namespace)
            .text("PodName", pod.metric_name(settings.keeps_full_names())))
        .text(
            "FullPodName",
            if settings.enhanced_container_insights {
                &pod.name
            } else {
                ""
            },
        )
        .text("Service", service.map_or("", String::as_str));
        about["namespace_name"] = json!(pod.namespace);
        about["pod_name"] = json!(pod.name);
        about["pod_id"] = json!(pod.node_uid);
        if !pod.labels.is_empty() {
            about["labels"] = json!(pod.labels);
        }
        if let Some(owner) = &pod.owner {
            about["pod_owners"] = json!([{"owner_kind": owner.kind, "owner_name": owner.name}]);
        }
        if let Some(service) = service {
            about["service_name"] = json!(service);
        }
    }

    pub(super) fn finish(&self, RecordBuilder { mut record, level }: RecordBuilder) -> EmfRecord {
        if !self.settings.disable_metric_extraction {
            level.declare(&mut record, self.settings.enhanced_container_insights);
        }
        record
    }
}
