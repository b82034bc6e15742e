//! Which metrics a configuration makes the cluster agent send, for `joiner migrate check`.

use std::collections::BTreeMap;
use std::time::Instant;

use joiner_agent_base::config::ConfigFile;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::emf::{MetricQuery, MetricSinks};
use joiner_agent_base::host::Host;
use joiner_k8s_client::Change;

use super::{ClusterReport, Totals, WORKLOADS};
use crate::control_plane;
use crate::index::ClusterIndex;
use crate::kind::ObjectKind;
use crate::object::Replicas;
use crate::table::ObjectKey;

/// Says whether the cluster's Container Insights has the metric, by building one record of each
/// type.
pub fn sends_metric(config: &ConfigFile, query: &MetricQuery) -> bool {
    let Some(settings) = &config.logs.metrics_collected.kubernetes else {
        return false;
    };
    let filter = &config.joiner.metrics.filters;
    let report = ClusterReport {
        host: &Host::default(),
        settings,
        sink: &MetricSinks::new(filter.clone(), Default::default()).sink("none", 0),
        destination: &Destination::for_metrics("none", "none"),
        millis: 0,
    };
    let mut index = ClusterIndex::default();
    for kind in ObjectKind::ALL {
        index.update(kind, &Change::ListStarted, Instant::now());
        index.update(kind, &Change::ListDone, Instant::now());
    }
    let service = ObjectKey {
        namespace: "any".into(),
        name: "any".into(),
    };
    let mut records = vec![
        report.cluster(&index, &BTreeMap::new()),
        report.namespace("any", &Totals::default(), [true; 2]),
        report.service(&service, 1),
    ];
    if settings.enhanced_container_insights {
        records.extend(report.volumes(&index));
        records.extend(WORKLOADS.map(|kind| report.workload(kind, "any", &Replicas::default())));
        records.push(report.claim("any", "Bound"));
        records.extend(control_plane::example_records(&report));
    }
    let mut named = records.into_iter().filter(|record| record.has(&query.name));
    !settings.disable_metric_extraction && named.any(|record| query.is_fed_by(record, filter))
}
