//! Fuzz targets for the parsers of metrics.

use joiner_agent_base::config::MetricFilter;
use joiner_agent_base::exposition::{Parser, Sample};
use joiner_agent_base::pod::LocalPod;
use joiner_agent_metrics::insights::devices::{gpu, neuron, volumes};
use joiner_agent_metrics::insights::kernel;
use joiner_agent_metrics::insights::summary::StatsSummary;
use joiner_agent_metrics::insights::usage::UsageMeter;
use joiner_agent_metrics::prometheus::config::PrometheusConfig;
use joiner_agent_metrics::prometheus::relabel;
use joiner_agent_metrics::rates::CounterHistory;
use joiner_agent_metrics::{embedded, statsd};
use joiner_testbed::cloudwatch::emf;
use serde_json::{Value, json};

use super::{Target, texts};

pub const KERNEL: Target = Target {
    name: "kernel-files",
    seeds: || {
        texts(&[
            "cpu  9 1 4 90 2 1 1 0\ncpu0 9 1 4 90 2 1 1 0\nMemTotal: 16 kB\nAnonPages: 4 \
             kB\nCached: 2 kB\nBuffers: 1 kB\n",
            "usage_usec 90\nanon 4096\ninactive_file 10\npgfault 3\ntotal_rss 7\nuser 2\n",
            "  eth0: 9 1 0 0 0 0 0 0 7 1 0 0 0 0 0 0\n 259 0 nvme0n1 1 0 8 1 2 0 16 1 0 2 2\n",
            "28 1 259:1 / /var rw,noatime shared:1 - xfs /dev/nvme0n1p1 rw,attr2\n",
            "0::/kubepods.slice/kubepods-burstable-pod1a_2b.slice/cri-containerd-c0ffee.scope\n",
        ])
    },
    run: |bytes| {
        let text = String::from_utf8_lossy(bytes);
        let mut rates = CounterHistory::default();
        let mut found =
            kernel::mounts(&text).count() + usize::from(kernel::membership(&text).is_some());
        // A rate takes two samples.
        for seconds in [0.0, 60.0] {
            let mut meter = UsageMeter::new(&mut rates, "a", seconds);
            kernel::node_cpu(&text, &mut meter);
            kernel::node_memory(&text, &mut meter);
            kernel::cgroup_v1(|_| text.to_string(), &mut meter);
            kernel::cgroup_v2(|_| text.to_string(), &mut meter);
            found += meter.values.len() + kernel::interfaces(&text, "a", &mut rates, seconds).len();
            found += kernel::disks(&text, |_| true, &mut rates, seconds).len();
        }
        found > 0
    },
};

/// The input is a pod, or the kubelet's summary of statistics.
pub const KUBELET: Target = Target {
    name: "kubelet",
    seeds: || {
        texts(&[
            r#"{"metadata":{"name":"a-7d9c5b6f4-x","labels":{"pod-template-hash":"7d9c5b6f4"},"ownerReferences":
            [{"kind":"ReplicaSet","name":"a-7d9c5b6f4","controller":true}]},"spec":{"containers":[{"name":"app",
            "ports":[{"containerPort":80}],"resources":{"limits":{"cpu":"250m","memory":"1.5Gi","x":"1e3"}}}]},"status":
            {"containerStatuses":[{"name":"app","restartCount":2,"containerID":"containerd://c","state":{"running":{}}}]}}"#,
            r#"{"node":{"cpu":{"time":"2027-01-15T08:00:00Z","usageCoreNanoSeconds":9},"memory":{"workingSetBytes":7}},
            "pods":[{"podRef":{"uid":"u"},"containers":[{"name":"app","rootfs":{"capacityBytes":9,"usedBytes":1}}]}]}"#,
        ])
    },
    run: |bytes| {
        if let Ok(summary) = serde_json::from_slice::<StatsSummary>(bytes) {
            summary.add_filesystems(&mut summary.usage(&mut CounterHistory::default()));
        }
        let Ok(object) = serde_json::from_slice::<Value>(bytes) else {
            return false;
        };
        joiner_k8s_client::pod::workload(&object);
        let pod = LocalPod::from(object);
        std::hint::black_box((pod.workload(), pod.request("cpu"), pod.limit("memory")));
        true
    },
};

pub const EXPOSITION: Target = Target {
    name: "prometheus-pages",
    seeds: || {
        texts(&[
            "# HELP a b\n# TYPE a histogram\na_bucket{le=\"+Inf\",b=\"c\\\"\\n\",} 3 \
             1800000000\na_sum 1e3\nb NaN\n# EOF",
            "DCGM_FI_DEV_FB_USED{gpu=\"0\",UUID=\"GPU-1\",device=\"nvidia0\",pod=\"p\"} 512\r\n",
            "neuroncore_utilization_ratio{neuroncore=\"3\"} \
             0.5\nexecution_latency_seconds{percentile=\"p50\"} 1\n",
            "aws_ebs_csi_read_ops_total{volume_id=\"vol-1\"} 7\n",
        ])
    },
    run: |page| {
        let mut gpus = gpu::DcgmScrape::default();
        let mut cores = neuron::NeuronScrape::default();
        let mut rates = CounterHistory::default();
        let mut disks = volumes::VolumeScrape::new(&volumes::DRIVERS[0]);
        let mut read = |chunk_bytes: usize| {
            let mut parser = Parser::default();
            let mut samples = Vec::new();
            let mut visit = |sample: Sample| {
                gpus.add_sample(&sample);
                cores.add_sample(&sample, &mut rates);
                disks.add_sample(&sample, &mut rates);
                samples.push(format!("{sample:?}"));
            };
            page.chunks(chunk_bytes)
                .for_each(|chunk| parser.feed(chunk, &mut visit));
            parser.finish(&mut visit);
            samples
        };
        let whole = read(usize::MAX);
        assert_eq!(whole, read(7));
        std::hint::black_box((gpus.devices(), cores.devices(), disks.devices().count()));
        !whole.is_empty()
    },
};

pub const SCRAPING: Target = Target {
    name: "prometheus-config",
    seeds: || {
        texts(&[
            "global: {scrape_interval: 1m30s}\nscrape_configs:\n- job_name: a\n  scrape_timeout: \
             500ms\n  kubernetes_sd_configs: [{role: pod}]\n  relabel_configs:\n  - \
             {source_labels: [a], regex: '(.+):(\\d+)', target_label: b, replacement: \
             '$1_${2}'}\n  - {action: labelmap, regex: 'a(.*)'}\n",
        ])
    },
    run: |bytes| {
        let Ok((config, _)) = PrometheusConfig::parse(&String::from_utf8_lossy(bytes)) else {
            return false;
        };
        for job in &config.scrape_configs {
            std::hint::black_box((job.interval(&config.global), job.timeout(&config.global)));
            relabel::apply(
                &job.relabel_configs,
                &mut [("a".to_owned(), "é:80".to_owned())].into(),
            );
        }
        true
    },
};

pub const STATSD: Target = Target {
    name: "statsd",
    seeds: || {
        texts(&[
            "a.b:1|c|@0.1|#env:prod,bare\nc,zone=a:-3.5|g\nd:u|s\ne:320|ms|@0.5\ne:0|ms\nf:1e3|h",
        ])
    },
    run: |datagram| {
        let mut aggregator = statsd::StatsdAggregator::default();
        aggregator.add_datagram(datagram, drop);
        let options = statsd::RecordOptions {
            namespace: "CWAgent".into(),
            separator: "_".into(),
            ..Default::default()
        };
        let records = aggregator.into_records(&options, jiff::Timestamp::now().as_millisecond());
        let validate = |record: String| {
            emf::validate(&record).unwrap_or_else(|violation| panic!("{violation}: {record}"))
        };
        records
            .filter_map(|record| record.encode(&MetricFilter::default()))
            .flat_map(validate)
            .count()
            > 0
    },
};

pub const EMBEDDED: Target = Target {
    name: "embedded-metrics",
    seeds: || {
        texts(&[
            r#"{"_aws":{"Timestamp":1800000000000,"LogGroupName":"g","CloudWatchMetrics":[{"Namespace":"n",
            "Dimensions":[["a"],["a","x"]],"Metrics":[{"Name":"b","Unit":"Count"},{"Name":"y"}]}]},"a":"1","x":"2","b":[1],"y":2}"#,
        ])
    },
    run: |line| {
        let narrow: MetricFilter =
            serde_json::from_value(json!({"exclude_metrics": ["y"], "exclude_dimensions": ["x"]}))
                .unwrap();
        embedded::parse(line, &MetricFilter::default()).is_ok()
            & embedded::parse(line, &narrow).is_ok()
    },
};
