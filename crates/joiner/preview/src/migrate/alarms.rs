//! Finds the alarms and metric filters that the old stack gives data, and that the new configuration
//! would not.
//!
//! Each is traced to the sources that may feed it today, such as StatsD or one log group. The same
//! question is then put to the new configuration.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use joiner_agent_base::config::ConfigFile;
use joiner_agent_base::emf::MetricQuery;
use joiner_agent_metrics::{prometheus, sent, statsd};
use joiner_agent_traces::signals;
use regex::Regex;
use serde_json::Value;

use super::Severity::{Blocker, Note, Warning};
use super::addresses::OldAddresses;
use super::stack::{CLOUDWATCH_AGENT, FLUENT_BIT, FLUENTD, OldStack};
use super::telemetry::Telemetry;
use super::{MigrationFinding, alarm_metrics, items, text};

const INSIGHTS: &str = "ContainerInsights";
const PROMETHEUS: &str = prometheus::convert::NAMESPACE;
const SIGNALS: &str = signals::NAMESPACE;
/// The starts of the namespaces that only AWS's services and agents write to.
const AWS_NAMESPACES: [&str; 5] = ["AWS/", "ECS/", "LambdaInsights", INSIGHTS, SIGNALS];

/// A field in a JSON filter pattern, such as `$.kubernetes.pod_name` or `$.['a.b']`. Quoted text
/// and regular expressions match too, so that nothing inside them is taken for a field.
static SELECTOR: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#""(?:[^"\\]|\\.)*"|%[^%]*%|\$((?:\.?\['[^']*'\]|\.[\w@-]+)+)"#)
        .expect("the pattern is valid")
});
static KEY: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\['([^']*)'\]|([\w@-]+)").expect("the pattern is valid"));

/// A region's alarms and metric filters, as CloudWatch's API gives them.
#[derive(Debug, Default)]
pub struct Monitors {
    pub alarms: Vec<Value>,
    pub metric_filters: Vec<Value>,
}

/// What the switch does to a metric or a filter. Later ones are worse.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    /// The stack does not feed it.
    Unrelated,
    Kept,
    /// It names this cluster, but gets no data today and would get none afterwards.
    Idle,
    Lost(String),
}

fn fate(is_fed: bool, will_be_fed: bool, why: &str) -> Fate {
    match (is_fed, will_be_fed) {
        (false, _) => Fate::Unrelated,
        (true, true) => Fate::Kept,
        (true, false) => Fate::Lost(why.to_owned()),
    }
}

/// The old stack and the new configuration, side by side.
pub(super) struct Comparison<'a> {
    pub stack: &'a OldStack<'a>,
    pub addresses: &'a OldAddresses<'a>,
    /// The part of the old stack's configuration that could be read.
    pub old: Option<&'a Telemetry>,
    pub new: &'a Telemetry,
    /// Joiner's agents already send metrics.
    pub is_switched: bool,
    /// They already send logs.
    pub ships_logs: bool,
}

fn by_insights(config: &ConfigFile, query: &MetricQuery) -> bool {
    sent::by_insights(config, query) || joiner_agent_cluster::sends_metric(config, query)
}

/// Whether Joiner's Container Insights has a metric of this name under any configuration.
fn is_known_insight(name: &str) -> bool {
    let mut config = ConfigFile::default();
    let settings = config
        .logs
        .metrics_collected
        .kubernetes
        .insert(Default::default());
    settings.enhanced_container_insights = true;
    let query = MetricQuery {
        namespace: INSIGHTS.to_owned(),
        name: name.to_owned(),
        is_open: true,
        ..MetricQuery::default()
    };
    by_insights(&config, &query)
}

/// Whether a metric can be of this cluster, going by its `ClusterName`.
fn may_be_of(cluster: &str, query: &MetricQuery) -> bool {
    query.value("ClusterName").is_none_or(|it| it == cluster)
}

fn feeding_jobs<'a>(telemetry: &'a Telemetry, query: &MetricQuery) -> BTreeSet<&'a str> {
    let settings = telemetry.config.logs.metrics_collected.prometheus.as_ref();
    let stated = settings.and_then(|it| it.cluster_name.as_deref());
    let cluster = stated.filter(|it| !it.is_empty());
    let is_ours = may_be_of(cluster.unwrap_or(&telemetry.host.cluster), query);
    let jobs = telemetry.jobs.iter();
    jobs.filter(|job| is_ours && sent::by_prometheus(&telemetry.config, job, query))
        .map(|job| job.job_name.as_str())
        .collect()
}

fn takes_embedded_metrics(config: &ConfigFile) -> [bool; 2] {
    let mut routes = config.joiner.logs.routes.iter();
    [
        config.logs.metrics_collected.emf.is_some(),
        routes.any(|route| route.embedded_metrics),
    ]
}

/// Whether a signal other than logs writes its records to this group.
fn has_metric_records(telemetry: &Telemetry, group: &str) -> bool {
    let collected = &telemetry.config.logs.metrics_collected;
    let scraped = collected.prometheus.as_ref();
    let scraped = scraped.and_then(|it| prometheus::log_group(it, &telemetry.host).ok());
    collected.kubernetes.is_some() && group == telemetry.host.group("performance")
        || collected.application_signals.is_some() && group == signals::LOG_GROUP
        || !telemetry.jobs.is_empty() && scraped.is_some_and(|it| it == group)
}

fn may_write(telemetry: &Telemetry, group: &str, path: &[String]) -> bool {
    joiner_agent_logs::sent::may_write(&telemetry.config, &telemetry.host, group, path)
}

/// Returns the fields that a filter's pattern reads.
fn fields(pattern: &str) -> Vec<Vec<String>> {
    if !pattern.trim_start().starts_with('{') {
        return Vec::new();
    }
    let keys = |selector: &str| {
        let keys = KEY.captures_iter(selector);
        let keys = keys.filter_map(|it| Some(it.get(1).or(it.get(2))?.as_str().to_owned()));
        keys.collect()
    };
    let selectors = SELECTOR.captures_iter(pattern);
    selectors
        .filter_map(|it| Some(keys(it.get(1)?.as_str())))
        .collect()
}

impl Comparison<'_> {
    fn cluster(&self) -> &str {
        let name = self.stack.cluster_name.as_deref();
        name.unwrap_or(&self.new.host.cluster)
    }

    fn has(&self, ids: &[&str]) -> bool {
        self.stack.programs.iter().any(|it| ids.contains(&it.id))
    }

    /// Whether a CloudWatch agent runs whose configuration is not known, and may hold anything.
    fn has_unread_agent(&self) -> bool {
        self.stack.has_unread(&[CLOUDWATCH_AGENT])
    }

    fn was(&self, test: impl Fn(&Telemetry) -> bool) -> bool {
        self.old.is_some_and(test)
    }

    pub fn findings(&self, monitors: &Monitors) -> Vec<MigrationFinding> {
        let mut findings = Vec::new();
        let mut kept = [0, 0];
        let mut of_filters = BTreeMap::new();
        for filter in &monitors.metric_filters {
            let name = text(&filter["filterName"]);
            let group = text(&filter["logGroupName"]);
            let mut fate = self.of_filter(filter);
            kept[1] += usize::from(fate == Fate::Kept);
            if let Fate::Lost(why) = &mut fate {
                let message =
                    format!("the metric filter {name} of {group} would lose its data: {why}");
                findings.push(MigrationFinding::new(Blocker, "metric-filter", message));
                *why = format!("it comes from the metric filter {name}");
            }
            for made in items(&filter["metricTransformations"]) {
                let key = (text(&made["metricNamespace"]), text(&made["metricName"]));
                let worst = of_filters.entry(key).or_insert(Fate::Unrelated);
                *worst = fate.clone().max(worst.clone());
            }
        }
        for alarm in &monitors.alarms {
            let name = text(&alarm["AlarmName"]);
            let fates = alarm_metrics::watched_by(alarm).into_iter().map(|metric| {
                let of_filter = of_filters.get(&(&*metric.namespace, &*metric.name));
                let fate = of_filter.cloned();
                (fate.unwrap_or_else(|| self.of_metric(&metric)), metric)
            });
            match fates.max_by(|a, b| a.0.cmp(&b.0)) {
                Some((Fate::Lost(why), metric)) => {
                    let message = format!("the alarm {name} would lose {metric}: {why}");
                    findings.push(MigrationFinding::new(Blocker, "alarm", message));
                }
                Some((Fate::Idle, metric)) => {
                    let message = format!(
                        "the alarm {name} names {metric}, which neither the old stack nor the new \
                         configuration sends"
                    );
                    findings.push(MigrationFinding::new(Warning, "idle-alarm", message));
                }
                Some((Fate::Kept, _)) => kept[0] += 1,
                _ => {}
            }
        }
        let message = format!(
            "alarms that keep the data that this cluster may give them: {} of {}; metric filters: \
             {} of {}",
            kept[0],
            monitors.alarms.len(),
            kept[1],
            monitors.metric_filters.len()
        );
        findings.push(MigrationFinding::new(Note, "alarms-checked", message));
        findings
    }

    fn of_filter(&self, filter: &Value) -> Fate {
        let group = text(&filter["logGroupName"]);
        let usual = group.strip_prefix(&format!("/aws/containerinsights/{}/", self.cluster()));
        let is_of_metrics = matches!(usual, Some("performance" | "prometheus"));
        if self.was(|old| has_metric_records(old, group))
            || is_of_metrics && self.has_unread_agent()
        {
            let why = "the new configuration sends no metrics to that group";
            return fate(true, has_metric_records(self.new, group), why);
        }
        if has_metric_records(self.new, group) && self.is_switched {
            return Fate::Kept;
        }

        // Without a shipper, the old configuration's defaults stand for nothing that runs.
        let has_shipper = self.stack.programs.iter().any(|it| {
            let lists_files = it.config["logs"]["logs_collected"].is_object();
            !it.config.is_null() && (it.id == FLUENT_BIT || lists_files)
        });
        let is_presumed =
            usual.is_some() && !is_of_metrics && self.stack.has_unread(&[FLUENT_BIT, FLUENTD]);
        let has = |path: &[String]| {
            is_presumed || has_shipper && self.was(|old| may_write(old, group, path))
        };
        let will_have = |path: &[String]| may_write(self.new, group, path);
        if !has(&[]) {
            return fate(self.ships_logs && will_have(&[]), true, "");
        }
        if !will_have(&[]) {
            return Fate::Lost("the new configuration sends no logs to that group".to_owned());
        }
        let mut read = fields(text(&filter["filterPattern"]));
        for made in items(&filter["metricTransformations"]) {
            let dimensions = made["dimensions"].as_object().into_iter().flatten();
            for value in dimensions.map(|(_, it)| it).chain([&made["metricValue"]]) {
                read.extend(fields(&format!("{{{}}}", text(value))));
            }
        }
        match read.iter().find(|path| has(path) && !will_have(path)) {
            Some(path) => Fate::Lost(format!("the new records lack $.{}", path.join("."))),
            None => Fate::Kept,
        }
    }

    fn of_metric(&self, query: &MetricQuery) -> Fate {
        let traced = match query.namespace.as_str() {
            INSIGHTS => self.of_insights(query),
            SIGNALS => self.of_signals(query),
            _ => Fate::Unrelated,
        };
        let traced = [
            traced,
            self.of_prometheus(query),
            self.of_statsd(query),
            self.of_unsupported(query),
        ];
        let traced = traced.into_iter().max().unwrap_or(Fate::Unrelated);
        // A program may give an embedded metric any name, so it is what remains.
        if traced != Fate::Unrelated && !query.is_open {
            return traced;
        }
        traced.max(self.of_embedded(query))
    }

    /// Settles a metric that belongs to this cluster by its dimensions.
    fn of_named(&self, is_fed: bool, will_be_fed: bool, why: &str) -> Fate {
        let is_our_concern = self.has(&[CLOUDWATCH_AGENT]) || self.is_switched;
        match (is_fed, will_be_fed) {
            (false, _) if !is_our_concern => Fate::Unrelated,
            (false, false) => Fate::Idle,
            _ => fate(true, will_be_fed, why),
        }
    }

    fn names_cluster(&self, query: &MetricQuery) -> bool {
        may_be_of(self.cluster(), query)
            && (query.is_open || query.dimensions.contains_key("ClusterName"))
    }

    fn of_insights(&self, query: &MetricQuery) -> Fate {
        if !self.names_cluster(query) {
            return Fate::Unrelated;
        }
        let is_known = is_known_insight(&query.name);
        let is_fed = self.has_unread_agent()
            || self.was(|old| {
                let is_on = old.config.logs.metrics_collected.kubernetes.is_some();
                is_on && !is_known || by_insights(&old.config, query)
            });
        let why = if is_known {
            "the new configuration's Container Insights does not send it"
        } else {
            "Joiner's Container Insights has no such metric"
        };
        let will_be_fed =
            may_be_of(&self.new.host.cluster, query) && by_insights(&self.new.config, query);
        self.of_named(is_fed, will_be_fed, why)
    }

    fn of_signals(&self, query: &MetricQuery) -> Fate {
        // An environment is `eks:CLUSTER/NAMESPACE`, unless the service has named its own.
        let is_on = |it: &Telemetry| {
            let settings = it
                .config
                .logs
                .metrics_collected
                .application_signals
                .as_ref();
            settings.is_some_and(|settings| {
                let stated = settings.hosted_in.as_deref().filter(|it| !it.is_empty());
                is_in(query, stated.unwrap_or(&it.host.cluster))
            })
        };
        let is_fed = self.was(is_on) || self.has_unread_agent() && is_in(query, self.cluster());
        let why = "the new configuration has no Application Signals for that environment";
        fate(is_fed, is_on(self.new), why)
    }

    fn of_prometheus(&self, query: &MetricQuery) -> Fate {
        let before = self.old.map(|old| feeding_jobs(old, query));
        let before = before.unwrap_or_default();
        let after = feeding_jobs(self.new, query);
        if let Some(job) = before
            .difference(&after)
            .next()
            .filter(|_| !after.is_empty())
        {
            return Fate::Lost(format!(
                "the new configuration lacks the Prometheus job {job}"
            ));
        }
        let why = "the new configuration does not scrape and declare it";
        if query.namespace == PROMETHEUS && self.names_cluster(query) {
            let is_fed = !before.is_empty() || self.has_unread_agent();
            return self.of_named(is_fed, !after.is_empty(), why);
        }
        fate(!before.is_empty(), !after.is_empty(), why)
    }

    fn of_statsd(&self, query: &MetricQuery) -> Fate {
        let added = self.old.map(|old| statsd::common_keys(&old.config, true));
        let added = added.unwrap_or_default();
        let is_presumed = self.has_unread_agent() && query.dimensions.contains_key("metric_type");
        let is_fed = is_presumed || self.was(|old| sent::by_statsd(&old.config, query, &[]));
        let why =
            "the new configuration gives no StatsD metric this namespace and these dimensions";
        fate(
            is_fed,
            sent::by_statsd(&self.new.config, query, &added),
            why,
        )
    }

    /// Traces a metric such as `mem_used_percent` to a section that Joiner's agent ignores.
    fn of_unsupported(&self, query: &MetricQuery) -> Fate {
        let Some(old) = self.old else {
            return Fate::Unrelated;
        };
        let mut sections = old.ignored.iter();
        let section = sections.find(|key| {
            let plugin = key.strip_prefix("metrics.metrics_collected.");
            plugin.is_some_and(|plugin| query.name.starts_with(plugin))
                && statsd::namespace(&old.config) == query.namespace
        });
        section.map_or(Fate::Unrelated, |key| {
            Fate::Lost(format!("{key} is not supported"))
        })
    }

    fn of_embedded(&self, query: &MetricQuery) -> Fate {
        let mut reserved = AWS_NAMESPACES.iter();
        if reserved.any(|start| query.namespace.starts_with(start)) {
            return Fate::Unrelated;
        }
        let mut before = self
            .old
            .map_or([false; 2], |it| takes_embedded_metrics(&it.config));
        let port = joiner_agent_metrics::embedded::DEFAULT.address.port;
        before[0] |= self.has_unread_agent() && self.addresses.has_port(port);
        let after = takes_embedded_metrics(&self.new.config);
        let why =
            "pods may send it as an embedded metric, which the new configuration does not take";
        let fates = before.into_iter().zip(after);
        let fates = fates.map(|(before, after)| fate(before, after, why));
        fates.max().unwrap_or(Fate::Unrelated)
    }
}

/// Whether an Application Signals metric can be of a service that is hosted in this cluster.
fn is_in(query: &MetricQuery, cluster: &str) -> bool {
    let environment = query.value("Environment");
    match environment.and_then(|it| it.split_once(':')) {
        Some(("eks" | "k8s", rest)) => rest.split('/').next() == Some(cluster),
        Some(("ec2" | "ecs" | "lambda", _)) => false,
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fields_of_a_json_pattern_are_found() {
        let pattern =
            r#"{ ($.a.b-c = "\" $.no") && $.['x.y'].z[0] = %$.not% || $.list[*].id > 1 }"#;
        assert_eq!(
            fields(pattern),
            [vec!["a", "b-c"], vec!["x.y", "z"], vec!["list"]]
        );
        assert!(fields("\"costs $.50\"").is_empty());
    }
}
