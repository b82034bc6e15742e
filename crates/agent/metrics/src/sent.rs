//! What a configuration makes this crate listen on and send, for `joiner migrate check`. Each answer
//! comes from a record that the real code builds.

use joiner_agent_base::config::ConfigFile;
use joiner_agent_base::emf::{EmfFormat, EmfRecord, MetricQuery};
use joiner_agent_base::exposition::{MetricType, Sample};
use joiner_agent_base::listen::ListenAddress;

use crate::insights::declarations::{
    EBS, EFA, GPU, INSTANCE_STORE, MetricLevel, NEURON_CORE, NEURON_DEVICE, NEURON_RUNTIME,
};
use crate::prometheus::config::ScrapeConfig;
use crate::prometheus::convert::SampleConverter;
use crate::prometheus::relabel::Labels;
use crate::rates::CounterHistory;
use crate::statsd::{self, RecordOptions, StatsdAggregator};

/// Returns the ports of StatsD and of embedded metrics, each with `TCP` or `UDP`.
pub fn ports(config: &ConfigFile) -> Vec<(u16, &'static str)> {
    let mut ports = Vec::new();
    if let Some(settings) = &config.metrics.metrics_collected.statsd {
        let address = settings.service_address;
        let address = address.unwrap_or(ListenAddress::port(statsd::PORT));
        ports.push((address.port, "UDP"));
    }
    if let Some(settings) = &config.logs.metrics_collected.emf {
        let service = settings.service_address.unwrap_or(crate::embedded::DEFAULT);
        ports.extend(service.tcp.then_some((service.address.port, "TCP")));
        ports.extend(service.udp.then_some((service.address.port, "UDP")));
    }
    ports
}

/// Says whether a node's Container Insights has the metric, given a node with the right devices.
pub fn by_insights(config: &ConfigFile, query: &MetricQuery) -> bool {
    let Some(settings) = &config.logs.metrics_collected.kubernetes else {
        return false;
    };
    let enhanced = settings.enhanced_container_insights;
    let mut devices = Vec::new();
    if enhanced {
        devices.extend([&EBS, &INSTANCE_STORE]);
    }
    if settings.has_accelerators() {
        devices.extend([&GPU, &NEURON_CORE, &NEURON_DEVICE, &NEURON_RUNTIME, &EFA]);
    }
    let mut record = EmfRecord::new(EmfFormat::Insights, "ContainerInsights", 0);
    record.number(&query.name, 1.0);
    for level in [MetricLevel::Node, MetricLevel::Pod, MetricLevel::Container] {
        level.declare(&mut record, enhanced);
        for device in &devices {
            device.declare(&mut record, level);
        }
    }
    !settings.disable_metric_extraction && query.is_fed_by(record, &config.joiner.metrics.filters)
}

/// Says whether a job may give the metric, if one of its targets has that series.
pub fn by_prometheus(config: &ConfigFile, job: &ScrapeConfig, query: &MetricQuery) -> bool {
    let Some(settings) = &config.logs.metrics_collected.prometheus else {
        return false;
    };
    let known = query.dimensions.iter();
    let known = known.filter_map(|(key, value)| Some((key.clone(), value.clone()?)));
    let mut labels = Labels::from([("job".to_owned(), job.job_name.clone())]);
    labels.extend(known);
    // A rule that reads a label which only the target knows may well let the series through.
    let mut settings = settings.clone();
    let relabels_job = !job.relabel_configs.is_empty() || job.honor_labels;
    for declaration in &mut settings.emf_processor.metric_declaration {
        let is_known = |key: &String| labels.contains_key(key) && !(key == "job" && relabels_job);
        if !declaration.source_labels.iter().all(is_known) {
            declaration.label_matcher = None;
        }
    }
    let plain = ScrapeConfig::default();
    let mut counters = CounterHistory::default();
    let mut converter = SampleConverter::new(&settings, &plain, &labels, "any", &mut counters);
    let sample = Sample {
        name: &query.name,
        family: &query.name,
        kind: MetricType::Gauge,
        labels: Vec::new(),
        value: 1.0,
    };
    converter.add_within_limit(&sample, 1);
    let mut records = converter.records(0).into_iter();
    records.any(|record| query.is_fed_by(record, &config.joiner.metrics.filters))
}

/// Says whether a client could send the metric by StatsD, without tags of the names `not_tags`.
pub fn by_statsd(config: &ConfigFile, query: &MetricQuery, not_tags: &[&str]) -> bool {
    let Some(settings) = &config.metrics.metrics_collected.statsd else {
        return false;
    };
    let common = statsd::common_keys(config, true);
    let tags = query.dimensions.keys().map(String::as_str);
    let tags = tags.filter(|key| !common.contains(key) && !not_tags.contains(key));
    let tags: String = tags.map(|key| format!(",{key}=any")).collect();
    let mut aggregator = StatsdAggregator::default();
    aggregator.add_datagram(format!("{}{tags}:1|c", query.name).as_bytes(), drop);
    let common = common
        .iter()
        .map(|key| ((*key).to_owned(), "any".to_owned()));
    let options = RecordOptions {
        namespace: statsd::namespace(config).to_owned(),
        separator: settings.metric_separator.clone().unwrap_or("_".to_owned()),
        common: common.collect(),
        rollups: config.metrics.aggregation_dimensions.clone(),
        high_resolution: false,
    };
    let mut records = aggregator.into_records(&options, 0);
    records.any(|record| query.is_fed_by(record, &config.joiner.metrics.filters))
}
