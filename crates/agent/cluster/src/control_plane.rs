//! Container Insights' records of the control plane, from the API server's own `/metrics`.

use std::collections::BTreeMap;
use std::pin::pin;

use anyhow::ensure;
use futures::AsyncReadExt;
use joiner_agent_base::emf::{EmfRecord, MetricValue};
use joiner_agent_base::exposition::{MetricType, Parser, Sample};
use joiner_k8s_client::{Client, Error};

use crate::insights::ClusterReport;

const MAX_PAGE_BYTES: usize = 256 << 20;
const MAX_SERIES: usize = 50_000;
const CHUNK_BYTES: usize = 64 << 10;
const STARTED: &str = "process_start_time_seconds";
const REQUESTS: &str = "apiserver_request_total";

/// A metric's name, its unit, and the labels that are its dimensions beside `ClusterName`.
type MetricSpec = (&'static str, &'static str, &'static [&'static str]);

const METRICS: &[MetricSpec] = &[
    (
        "apiserver_admission_controller_admission_duration_seconds",
        "Seconds",
        &["operation"],
    ),
    (
        "apiserver_admission_step_admission_duration_seconds",
        "Seconds",
        &["operation"],
    ),
    (
        "apiserver_admission_webhook_admission_duration_seconds",
        "Seconds",
        &["name"],
    ),
    (
        "apiserver_current_inflight_requests",
        "Count",
        &["request_kind"],
    ),
    (
        "apiserver_current_inqueue_requests",
        "Count",
        &["request_kind"],
    ),
    (
        "apiserver_flowcontrol_rejected_requests_total",
        "Count",
        &["reason"],
    ),
    (
        "apiserver_flowcontrol_request_concurrency_limit",
        "Count",
        &["priority_level"],
    ),
    ("apiserver_longrunning_requests", "Count", &["resource"]),
    ("apiserver_request_duration_seconds", "Seconds", &["verb"]),
    (REQUESTS, "Count", &["code", "verb"]),
    ("apiserver_requested_deprecated_apis", "Count", &["group"]),
    (
        "apiserver_storage_db_total_size_in_bytes",
        "Bytes",
        &["endpoint"],
    ),
    (
        "apiserver_storage_list_duration_seconds",
        "Seconds",
        &["resource"],
    ),
    ("apiserver_storage_objects", "Count", &["resource"]),
    ("apiserver_storage_size_bytes", "Bytes", &["endpoint"]),
    ("etcd_db_total_size_in_bytes", "Bytes", &["endpoint"]),
    ("etcd_request_duration_seconds", "Seconds", &["operation"]),
    ("rest_client_request_duration_seconds", "Seconds", &["verb"]),
    ("rest_client_requests_total", "Count", &["code", "method"]),
];
/// Metrics that were renamed. Newer API servers have only the first name, and dashboards know only
/// the second.
const SUCCESSORS: [(&str, &str); 2] = [
    (
        "apiserver_flowcontrol_nominal_limit_seats",
        "apiserver_flowcontrol_request_concurrency_limit",
    ),
    ("apiserver_resource_objects", "apiserver_storage_objects"),
];

#[derive(Default)]
struct Series {
    kind: MetricType,
    /// For a histogram, this is its count.
    value: f64,
    sum: f64,
    /// Each bucket is an upper bound with its cumulative count.
    buckets: Vec<(f64, f64)>,
}

/// A series' name and labels. The labels are one string, each as `name=value` and a NUL, because
/// thousands of series are kept from one scrape to the next.
type SeriesKey = (&'static str, String);

/// The series that Container Insights wants from one reading of the API server's `/metrics`.
#[derive(Default)]
pub struct ApiServerScrape {
    /// The process's start time tells apart the servers behind one address, and a server from
    /// itself before a restart.
    started: Option<f64>,
    series: BTreeMap<SeriesKey, Series>,
}

fn known_name(name: &str) -> Option<&'static str> {
    let family = ["_bucket", "_sum", "_count"]
        .iter()
        .find_map(|suffix| name.strip_suffix(suffix))
        .unwrap_or(name);
    let names = METRICS
        .iter()
        .map(|(name, ..)| *name)
        .chain(SUCCESSORS.map(|(newer, _)| newer));
    names.chain([STARTED]).find(|known| *known == family)
}

impl ApiServerScrape {
    pub async fn fetch(client: &Client) -> anyhow::Result<Self> {
        let request = http::Request::get("/metrics").body(Vec::new())?;
        let mut page = pin!(client.request_stream(request).await.map_err(Error::from)?);
        let mut scrape = Self::default();
        let mut parser = Parser::only(|name| known_name(name).is_some());
        let mut chunk = vec![0; CHUNK_BYTES];
        let mut bytes = 0;
        while let read @ 1.. = page.read(&mut chunk).await? {
            bytes += read;
            ensure!(
                bytes <= MAX_PAGE_BYTES,
                "the page is over the limit of {} MiB",
                MAX_PAGE_BYTES >> 20
            );
            ensure!(
                scrape.series.len() <= MAX_SERIES,
                "the page has over {MAX_SERIES} series"
            );
            parser.feed(&chunk[..read], &mut |sample| scrape.add(&sample));
        }
        parser.finish(&mut |sample| scrape.add(&sample));
        Ok(scrape)
    }

    fn add(&mut self, sample: &Sample) {
        let Some(name) = known_name(sample.name) else {
            return;
        };
        if name == STARTED {
            self.started = Some(sample.value);
            return;
        }
        let labels = sample.labels.iter().filter(|(key, _)| *key != "le");
        let series = self.series.entry((
            name,
            labels
                .flat_map(|(key, value)| [key, "=", value, "\0"])
                .collect(),
        ));
        let series = series.or_insert_with(|| Series {
            kind: sample.kind,
            ..Series::default()
        });
        match sample.label("le").and_then(|bound| bound.parse().ok()) {
            Some(bound) => series.buckets.push((bound, sample.value)),
            None if sample.name.ends_with("_sum") => series.sum = sample.value,
            None => series.value = sample.value,
        }
    }

    /// Makes a record for each series. A counter or histogram gives its increase since `before`,
    /// and nothing if that is of another server.
    pub fn records<'a>(
        &'a self,
        before: Option<&'a Self>,
        report: &'a ClusterReport,
    ) -> impl Iterator<Item = EmfRecord> {
        let before = before.filter(|before| before.started == self.started);
        self.series.iter().filter_map(move |(key, series)| {
            let reading = match series.kind {
                MetricType::Counter | MetricType::Histogram => {
                    series.since(before?.series.get(key).unwrap_or(&Series::default()))?
                }
                // The count of objects is -1 while it is not known.
                _ => MetricValue::Number(Some(series.value).filter(|value| *value >= 0.0)?),
            };
            Some(record(report, self.metric(key.0)?, &key.1, reading))
        })
    }

    fn metric(&self, name: &str) -> Option<&'static MetricSpec> {
        let name = match SUCCESSORS.into_iter().find(|(newer, _)| *newer == name) {
            Some((_, older)) if self.has(older) => return None,
            Some((_, older)) => older,
            None => name,
        };
        METRICS.iter().find(|(known, ..)| *known == name)
    }

    fn has(&self, name: &'static str) -> bool {
        self.series
            .range((name, String::new())..)
            .next()
            .is_some_and(|((found, _), _)| *found == name)
    }
}

impl Series {
    fn since(&self, before: &Self) -> Option<MetricValue> {
        let count = self.value - before.value;
        let sum = self.sum - before.sum;
        if self.kind == MetricType::Counter {
            return if count >= 0.0 {
                Some(MetricValue::Number(count))
            } else {
                None
            };
        }
        if count <= 0.0 || sum < 0.0 {
            return None;
        }
        let earlier = before
            .buckets
            .iter()
            .map(|(_, count)| *count)
            .chain(std::iter::repeat(0.0));
        let added = self
            .buckets
            .iter()
            .zip(earlier)
            .map(|((bound, now), earlier)| (*bound, now - earlier));
        let min = added
            .clone()
            .take_while(|(_, added)| *added <= 0.0)
            .last()
            .map_or(0.0, |(bound, _)| bound);
        let max = added
            .clone()
            .find(|(_, added)| *added >= count)
            .map_or(f64::INFINITY, |(bound, _)| bound);
        // No observation is more than what the others leave of the sum, which also bounds the last,
        // open bucket.
        let mean = sum / count;
        let most = sum - min * (count - 1.0);
        Some(MetricValue::Statistics {
            count,
            sum,
            min: min.min(mean),
            max: max.min(most).max(mean),
        })
    }
}

/// Returns a record of each metric that the API server can give.
pub fn example_records(report: &ClusterReport) -> Vec<EmfRecord> {
    let example = |metric| record(report, metric, "code=500\0", MetricValue::Number(1.0));
    METRICS.iter().map(example).collect()
}

fn record(
    report: &ClusterReport,
    (name, unit, dimensions): &MetricSpec,
    labels: &str,
    reading: MetricValue,
) -> EmfRecord {
    let mut record = report.record("ControlPlane");
    for (key, value) in labels.split('\0').filter_map(|label| label.split_once('=')) {
        record.text(
            if key == "type" {
                "kubernetes_type"
            } else {
                key
            },
            value,
        );
    }
    let sets = [
        vec!["ClusterName"],
        [&["ClusterName"], *dimensions].concat(),
    ];
    if *name == REQUESTS
        && record
            .get_text("code")
            .is_some_and(|code| code.starts_with('5'))
    {
        record.metric("apiserver_request_total_5xx", unit, reading.clone(), &sets);
    }
    record.metric(name, unit, reading, &sets);
    record
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use joiner_agent_base::config::MetricFilter;
    use joiner_agent_base::delivery::batch::Destination;
    use joiner_agent_base::emf::MetricSinks;
    use joiner_agent_base::host::Host;

    fn scrape(started: u32, page: &str) -> ApiServerScrape {
        let mut scrape = ApiServerScrape::default();
        Parser::default().feed(
            format!("{STARTED} {started}\n{page}").as_bytes(),
            &mut |sample| scrape.add(&sample),
        );
        scrape
    }

    fn records(before: Option<&ApiServerScrape>, now: &ApiServerScrape) -> Vec<Value> {
        let report = ClusterReport {
            host: &Host {
                cluster: "c".into(),
                ..Host::default()
            },
            settings: &Default::default(),
            sink: &MetricSinks::new(MetricFilter::default(), Default::default()).sink("test", 0),
            destination: &Destination::for_metrics("group", "stream"),
            millis: 1_700_000_000_000,
        };
        let encoded = now
            .records(before, &report)
            .filter_map(|record| record.encode(&MetricFilter::default()));
        let checked = encoded.inspect(|_record| {
            #[cfg(unix)]
            joiner_testbed::cloudwatch::emf::validate(_record).unwrap();
        });
        checked
            .map(|record| serde_json::from_str(&record).unwrap())
            .collect()
    }

    /// The second page of a histogram adds three observations between 0.1 and 1, which sum to 1.5.
    fn pages(name: &str, kind: &str, keys: &str) -> [String; 2] {
        let labels: String = keys.split(' ').map(|key| format!("{key}=\"x\",")).collect();
        [(1, 2, 7.0), (4, 5, 8.5)].map(|(quick, count, sum)| match kind {
            "histogram" => format!(
                "# TYPE {name} histogram\n{name}_bucket{{{labels}le=\"0.1\"}} \
                 1\n{name}_bucket{{{labels}le=\"1\"}} \
                 {quick}\n{name}_bucket{{{labels}le=\"+Inf\"}} {count}\n{name}_sum{{{labels}}} \
                 {sum}\n{name}_count{{{labels}}} {count}\n"
            ),
            _ => format!("# TYPE {name} {kind}\n{name}{{{labels}}} {count}\n"),
        })
    }

    #[test]
    fn every_metric_has_its_unit_dimensions_and_value() {
        for (name, kind, unit, keys) in [
            ("apiserver_storage_size_bytes", "gauge", "Bytes", "endpoint"),
            (
                "apiserver_storage_db_total_size_in_bytes",
                "gauge",
                "Bytes",
                "endpoint",
            ),
            ("etcd_db_total_size_in_bytes", "gauge", "Bytes", "endpoint"),
            (
                "apiserver_storage_list_duration_seconds",
                "histogram",
                "Seconds",
                "resource",
            ),
            (
                "apiserver_longrunning_requests",
                "gauge",
                "Count",
                "resource",
            ),
            ("apiserver_storage_objects", "gauge", "Count", "resource"),
            (
                "apiserver_request_duration_seconds",
                "histogram",
                "Seconds",
                "verb",
            ),
            (
                "rest_client_request_duration_seconds",
                "histogram",
                "Seconds",
                "verb",
            ),
            ("apiserver_request_total", "counter", "Count", "code verb"),
            (
                "rest_client_requests_total",
                "counter",
                "Count",
                "code method",
            ),
            (
                "apiserver_admission_controller_admission_duration_seconds",
                "histogram",
                "Seconds",
                "operation",
            ),
            (
                "apiserver_admission_step_admission_duration_seconds",
                "histogram",
                "Seconds",
                "operation",
            ),
            (
                "etcd_request_duration_seconds",
                "histogram",
                "Seconds",
                "operation",
            ),
            (
                "apiserver_current_inflight_requests",
                "gauge",
                "Count",
                "request_kind",
            ),
            (
                "apiserver_current_inqueue_requests",
                "gauge",
                "Count",
                "request_kind",
            ),
            (
                "apiserver_admission_webhook_admission_duration_seconds",
                "histogram",
                "Seconds",
                "name",
            ),
            (
                "apiserver_requested_deprecated_apis",
                "gauge",
                "Count",
                "group",
            ),
            (
                "apiserver_flowcontrol_rejected_requests_total",
                "counter",
                "Count",
                "reason",
            ),
            (
                "apiserver_flowcontrol_request_concurrency_limit",
                "gauge",
                "Count",
                "priority_level",
            ),
        ] {
            let [before, now] = pages(name, kind, keys).map(|page| scrape(1, &page));
            let [record] = &records(Some(&before), &now)[..] else {
                panic!("{name}")
            };
            let value = match kind {
                "gauge" => json!(5),
                "counter" => json!(3),
                _ => json!({"Count": 3, "Sum": 1.5, "Min": 0.1, "Max": 1}),
            };
            let finest: Vec<_> = ["ClusterName"].into_iter().chain(keys.split(' ')).collect();
            let directives = json!([
                {
                    "Namespace": "ContainerInsights",
                    "Dimensions": [["ClusterName"], finest],
                    "Metrics": [{"Name": name, "Unit": unit}],
                }
            ]);
            assert_eq!(
                (&record[name], &record["CloudWatchMetrics"]),
                (&value, &directives)
            );
            assert_eq!(record["Type"], "ControlPlane");
        }
    }

    #[test]
    fn a_first_scrape_or_another_server_gives_no_spike_and_new_server_errors_count_from_zero() {
        let page = |lines: &str| format!("# TYPE {REQUESTS} counter\n{lines}");
        let before = scrape(1, &page(""));
        let failures = page("apiserver_request_total{code=\"503\",type=\"a\"} 9\n");
        assert!(records(None, &scrape(1, &failures)).is_empty());
        assert!(records(Some(&before), &scrape(2, &failures)).is_empty());
        let record = records(Some(&before), &scrape(1, &failures)).remove(0);
        assert_eq!(
            [&record[REQUESTS], &record["apiserver_request_total_5xx"]],
            [9, 9]
        );
        assert_eq!(record["kubernetes_type"], "a");
    }

    #[test]
    fn a_newer_name_stands_in_only_where_the_older_is_missing() {
        let newer = "apiserver_resource_objects{resource=\"pods\"} \
                     4\napiserver_resource_objects{resource=\"x\"} -1\n";
        for (page, count) in [
            (newer.into(), 4),
            (
                format!("{newer}apiserver_storage_objects{{resource=\"pods\"}} 6\n"),
                6,
            ),
        ] {
            let records = records(None, &scrape(1, &page));
            assert_eq!(
                records
                    .iter()
                    .map(|record| &record["apiserver_storage_objects"])
                    .collect::<Vec<_>>(),
                [count]
            );
        }
    }
}
