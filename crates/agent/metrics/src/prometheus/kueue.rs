//! The built-in job of `kueue_container_insights`, with the CloudWatch agent's metrics and dimension
//! sets.

use joiner_agent_base::config::metrics::Prometheus;
use serde_json::{Value, json};

use super::config::ScrapeConfig;

/// This names the job, and so its log stream.
const STREAM: &str = "kubernetes-kueue";
const SERVICE: &str = "kueue-controller-manager-metrics-service";
const TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";
/// Kueue's labels, and the dimensions that they become.
const DIMENSIONS: [(&str, &str); 5] = [
    ("cluster_queue", "ClusterQueue"),
    ("flavor", "Flavor"),
    ("reason", "Reason"),
    ("resource", "Resource"),
    ("status", "Status"),
];
/// Each pattern of names has the dimension sets that it gets beside those of all metrics.
const METRICS: [(&str, &[&str]); 4] = [
    ("pending_workloads", &["ClusterQueue Status", "Status"]),
    (
        "evicted_workloads_total",
        &["ClusterQueue Reason", "Reason"],
    ),
    ("admitted_active_workloads", &[]),
    (
        "cluster_queue_(resource_usage|nominal_quota)",
        &[
            "ClusterQueue Resource",
            "ClusterQueue Resource Flavor",
            "ClusterQueue Flavor",
        ],
    ),
];

/// Returns the job, and the settings that declare its metrics.
pub fn job(disable_metric_extraction: bool) -> serde_json::Result<(ScrapeConfig, Prometheus)> {
    let names = METRICS.map(|(name, _)| name).join("|");
    let keep = json!({"action": "keep", "source_labels": ["__name__"], "regex": format!("kueue_({names})")});
    let renames = DIMENSIONS.map(|(from, to)| json!({"source_labels": [from], "target_label": to}));
    let kept = DIMENSIONS.map(|(_, name)| name).join("|");
    let only_dimensions = json!({"action": "labelkeep", "regex": format!("__name__|{kept}")});
    let rules = Value::from_iter([keep].into_iter().chain(renames).chain([only_dimensions]));
    let service = ["__meta_kubernetes_service_name"];
    // Kueue signs its own certificate, and authorizes a scraper by its token.
    let job = json!({
        "job_name": STREAM,
        "scheme": "https",
        "bearer_token_file": TOKEN,
        "tls_config": {"insecure_skip_verify": true},
        "kubernetes_sd_configs": [{"role": "service", "namespaces": {"names": ["kueue-system"]}}],
        "relabel_configs": [{"action": "keep", "source_labels": service, "regex": SERVICE}],
        "metric_relabel_configs": rules,
    });
    let declarations = METRICS.map(|(name, own)| {
        let set = |keys: &&str| {
            Value::from_iter(["ClusterName"].into_iter().chain(keys.split_whitespace()))
        };
        let sets = Value::from_iter(["", "ClusterQueue"].iter().chain(own).map(set));
        json!({"metric_selectors": [format!("^kueue_{name}$")], "dimensions": sets})
    });
    let settings = json!({
        "disable_metric_extraction": disable_metric_extraction,
        "emf_processor": {"metric_declaration": declarations},
    });
    Ok((
        serde_json::from_value(job)?,
        serde_json::from_value(settings)?,
    ))
}

#[cfg(test)]
mod tests {
    use joiner_agent_base::config::MetricFilter;
    use joiner_agent_base::exposition::{Parser, Sample};

    use super::*;
    use crate::prometheus::convert::SampleConverter;
    use crate::prometheus::relabel::Labels;
    use crate::rates::CounterHistory;

    #[test]
    fn only_the_listed_metrics_are_kept_and_their_labels_become_dimensions() {
        let page = "# TYPE kueue_pending_workloads gauge\n\
                    kueue_pending_workloads{cluster_queue=\"gpu\",status=\"active\"} 4\n\
                    # TYPE kueue_build_info gauge\nkueue_build_info 1\n";
        let (job, settings) = job(false).unwrap();
        let target = Labels::from([("instance".to_owned(), "a:1".to_owned())]);
        let mut counters = CounterHistory::default();
        let mut converter = SampleConverter::new(&settings, &job, &target, "c", &mut counters);
        Parser::default().feed(page.as_bytes(), &mut |sample: Sample| {
            converter.add_within_limit(&sample, 10);
        });
        let [record] = converter.records(0).try_into().unwrap();
        let record = record.encode(&MetricFilter::default()).unwrap();
        let record: Value = serde_json::from_str(&record).unwrap();
        let keys = [
            "kueue_pending_workloads",
            "ClusterQueue",
            "Status",
            "instance",
        ];
        assert_eq!(
            json!(keys.map(|key| &record[key])),
            json!([4, "gpu", "active", null])
        );
        let declared = &record["CloudWatchMetrics"][0];
        assert_eq!(declared["Namespace"], "ContainerInsights/Prometheus");
        assert_eq!(declared["Dimensions"].as_array().unwrap().len(), 4);
    }
}
