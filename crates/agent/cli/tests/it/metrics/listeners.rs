//! Tests the listeners for StatsD and for the embedded metric format.

use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};

use joiner_agent_base::config::MetricFilter;
use joiner_agent_base::emf::{EmfFormat, EmfRecord};
use joiner_agent_base::listen::Refusal;
use joiner_agent_metrics::embedded;
use joiner_agent_metrics::statsd::{RecordOptions, StatsdAggregator};
use joiner_testbed::cloudwatch::emf::{Metric, validate};
use joiner_testbed::{eventually, free_port, until};
use serde_json::{Value, json};

use super::machine::encoded;
use super::{Agent, points, wait_for};
use crate::running::Site;

const MILLIS: i64 = 1_800_000_000_000;

pub fn send(port: u16, datagram: &[u8]) {
    UdpSocket::bind("127.0.0.1:0")
        .unwrap()
        .send_to(datagram, ("127.0.0.1", port))
        .unwrap();
}

fn aggregate(lines: &str) -> (Vec<Metric>, Vec<Refusal>) {
    let mut aggregator = StatsdAggregator::default();
    let mut refusals = Vec::new();
    aggregator.add_datagram(lines.as_bytes(), |refusal| refusals.push(refusal));
    let options = RecordOptions {
        namespace: "CWAgent".into(),
        separator: "_".into(),
        ..Default::default()
    };
    let records = encoded(
        aggregator.into_records(&options, MILLIS).collect(),
        &MetricFilter::default(),
    );
    (
        records
            .iter()
            .flat_map(|record| validate(record).unwrap())
            .collect(),
        refusals,
    )
}

fn embedded(group: &str, name: &str, value: u32) -> Value {
    let directive = json!({
        "Namespace": "shop",
        "Dimensions": [["Service"], ["Service", "User"]],
        "Metrics": [{"Name": name, "Unit": "Count"}],
    });
    let metadata = json!({
        "Timestamp": jiff::Timestamp::now().as_millisecond(),
        "LogGroupName": group,
        "CloudWatchMetrics": [directive],
    });
    json!({"_aws": metadata, "Service": "cart", "User": "u", name: value})
}

#[test]
fn each_kind_of_statsd_is_aggregated() {
    let timer = json!({
        "Values": [10.25, 100],
        "Counts": [2, 2],
        "Count": 4,
        "Sum": 220.5,
        "Min": 10,
        "Max": 100,
    });
    for (lines, name, dimensions, value) in [
        (
            "a.b:1|c\r\na.b:2|c|@0.1\n\na.b:-4|c",
            "a_b",
            json!({"metric_type": "counter"}),
            json!(17),
        ),
        (
            "g:5|g\ng:9|g\ng:-2|g\ng:+0.5|g",
            "g",
            json!({"metric_type": "gauge"}),
            json!(7.5),
        ),
        (
            "s:ann|s\ns:bo|s\ns:ann|s",
            "s",
            json!({"metric_type": "set"}),
            json!(2),
        ),
        (
            "t:10|ms\nt:10.5|ms\nt:100|ms|@0.5",
            "t",
            json!({"metric_type": "timing"}),
            timer,
        ),
        (
            "x:1|c|#u:a:b,v\nx,u=a=b:1|q\nx:1|c|#v,u:a:b|T1",
            "x",
            json!({"metric_type": "counter", "u": "a:b", "v": "<empty>"}),
            json!(2),
        ),
        (
            "x:1|c:2|c|@0.5:3:4|c|#u:a|c:container",
            "x",
            json!({"metric_type": "counter", "u": "a"}),
            json!(12),
        ),
        (
            "x,region=eu:3|g",
            "x",
            json!({"metric_type": "gauge", "region": "eu"}),
            json!(3),
        ),
    ] {
        let (metrics, _) = aggregate(lines);
        let found: Vec<_> = metrics
            .iter()
            .map(|metric| (&*metric.name, json!(metric.dimensions), &metric.value))
            .collect();
        assert_eq!(found, [(name, dimensions, &value)]);
    }
}

#[test]
fn one_statsd_line_can_hold_values_of_several_kinds() {
    let (metrics, refusals) = aggregate("x:1|c:7|g:a:b|s:2|c");
    let found = metrics
        .iter()
        .map(|metric| (metric.dimensions["metric_type"].clone(), &metric.value));
    assert_eq!(
        (
            Value::from_iter(found.map(|(kind, value)| (kind, value.clone()))),
            refusals
        ),
        (json!({"counter": 3, "gauge": 7, "set": 1}), vec![])
    );
}

#[test]
fn the_host_is_a_dimension_only_outside_a_container_or_on_request() {
    for (agent, in_container, has_host) in [
        (json!({}), "True", false),
        (json!({}), "False", true),
        (json!({"omit_hostname": false}), "True", true),
    ] {
        let site = Site::new();
        let port = free_port();
        let statsd =
            json!({"service_address": format!(":{port}"), "metrics_aggregation_interval": 1});
        let metrics =
            json!({"namespace": "shop/${STAGE}", "metrics_collected": {"statsd": statsd}});
        let variables = [("RUN_IN_CONTAINER", in_container), ("STAGE", "blue")];
        let config = json!({"agent": agent, "metrics": metrics});
        let _agent = Agent::start_with(&site, &config, &[], &variables);
        let metric = eventually("the metric", || {
            send(port, b"visits:1|c");
            site.cloudwatch.service().metrics().first().cloned()
        });
        assert_eq!(
            (&*metric.namespace, metric.dimensions.contains_key("host")),
            ("shop/blue", has_host)
        );
    }
}

#[test]
fn a_datagram_holds_one_embedded_record_over_many_lines_or_one_on_each() {
    let site = Site::new();
    let port = free_port();
    let emf = json!({"service_address": format!("udp://:{port}")});
    let config = json!({"logs": {"metrics_collected": {"emf": emf}}});
    let _agent = Agent::start(&site, &config, &[]);
    let [a, b, c] = ["a", "b", "c"].map(|name| embedded("g", name, 1));
    until("all three", || {
        send(port, format!("{a:#}\n").replace('\n', "\r\n").as_bytes());
        send(port, format!("{b}\n{c}").as_bytes());
        let has = |name| !points(&site, name, &[("Service", "cart")]).is_empty();
        ["a", "b", "c"].into_iter().all(has)
    });
}

#[test]
fn statsd_is_held_to_its_grammar_and_its_memory() {
    let bad = [
        "x",
        "x:1",
        ":1|c",
        "x:one|c",
        "x:NaN|g",
        "x:1e400|g",
        "x:1|z",
        "x:1|c:2",
        "x:1|c:two|c",
        "x:1|c|@0",
        "x:1|c|@2",
        "é:1|c",
        "x:1|c|#x:1",
    ];
    let (metrics, refusals) = aggregate(&format!("{}\ngood:1|c", bad.join("\n")));
    assert_eq!(
        (metrics.len(), refusals),
        (1, vec![Refusal::Malformed; bad.len()])
    );

    let wide =
        String::from_iter((0..1000).map(|power| format!("t:{}|h\n", 1.05_f64.powi(power - 500))));
    let value = aggregate(&wide).0.remove(0).value;
    assert!(value["Count"] == 1000 && value["Values"].as_array().unwrap().len() <= 100);

    let flood =
        String::from_iter((0..20_000).map(|index| format!("known:1|c\nseries{index}:1|c\n")));
    let (metrics, refusals) = aggregate(&flood);
    assert!(refusals.len() > 1000 && refusals.iter().all(|refusal| *refusal == Refusal::Series));
    assert_eq!(metrics.len() + refusals.len(), 20_001);
    assert_eq!(
        metrics
            .iter()
            .find(|metric| metric.name == "known")
            .unwrap()
            .value,
        20_000
    );
}

#[test]
fn the_writer_keeps_awkward_records_within_the_rules() {
    let mut record = EmfRecord::new(EmfFormat::Insights, "n", MILLIS);
    record
        .text("long", &"é".repeat(2000))
        .text("blank", " ")
        .text("_aws", "x");
    let sets = [&["long"][..], &["long", "long"], &["blank"], &["absent"]];
    for index in 0..150 {
        record.metric(&format!("m{index}"), "", 1.0, &sets);
    }
    for (name, value) in [
        ("nan", f64::NAN),
        ("huge", 1e200),
        ("Timestamp", 1.0),
        ("CloudWatchMetrics", 1.0),
    ] {
        record.metric(name, "", value, &sets);
    }
    assert_eq!(
        validate(&record.encode(&MetricFilter::default()).unwrap())
            .unwrap()
            .len(),
        150
    );
}

#[test]
fn embedded_records_are_filtered_like_any_other() {
    let pass = |record: &Value, filter: Value| {
        embedded::parse(
            record.to_string().as_bytes(),
            &serde_json::from_value(filter).unwrap(),
        )
        .unwrap()
        .message
    };
    let sets = |message: Option<String>| {
        Vec::from_iter(
            validate(&message.unwrap())
                .unwrap()
                .iter()
                .map(|metric| metric.dimensions.len()),
        )
    };
    let mut record = embedded("g", "orders", 1);
    assert_eq!(sets(pass(&record, json!({}))), [1, 2]);
    assert_eq!(
        sets(pass(&record, json!({"exclude_dimensions": ["User"]}))),
        [1]
    );
    assert_eq!(
        sets(pass(&record, json!({"exclude_metrics": ["ord*"]}))),
        [0; 0]
    );
    record["Namespace"] = "dev".into();
    assert_eq!(pass(&record, json!({"include_namespaces": ["prod"]})), None);
}

#[test]
fn bad_input_is_counted_and_dropped_and_what_follows_it_arrives() {
    let site = Site::new();
    let emf = free_port();
    let statsd = free_port();
    site.cloudwatch
        .service()
        .fail(|_, group| (group == "denied").then_some("AccessDenied"));
    let config = json!({
        "logs": {"metrics_collected": {"emf": {"service_address": format!(":{emf}")}}},
        "metrics": {
            "namespace": "Shop",
            "aggregation_dimensions": [[]],
            "metrics_collected": {"statsd": {"service_address": format!(":{statsd}")}},
        },
    });
    let mut agent = Agent::start(&site, &config, &[]);
    let mut stream = eventually("the listener", || {
        TcpStream::connect(("127.0.0.1", emf)).ok()
    });
    let bad = [
        &b"not json"[..],
        b"[1]",
        b"\xff",
        br#"{"_aws": {}}"#,
        br#"{"CloudWatchMetrics": [7]}"#,
        br#"{"log_group_name": "a b"}"#,
    ];
    for line in bad
        .into_iter()
        .chain([&[b'['; 100_000][..], &[b'x'; 300_000]])
    {
        stream.write_all(&[line, b"\n"].concat()).unwrap();
    }
    write!(
        stream,
        "{}\r\n{}",
        embedded("denied", "late", 1),
        embedded("shop-metrics", "orders", 2)
    )
    .unwrap();
    drop(stream);
    send(
        emf,
        format!("{{\n{}\n", embedded("shop-metrics", "refunds", 3)).as_bytes(),
    );
    send(statsd, &[b'x'; 40_000]);
    send(statsd, b"nonsense\nvisits:4|c");

    let cart = [("Service", "cart")];
    assert_eq!(
        [
            wait_for(&site, "orders", &cart).value,
            wait_for(&site, "refunds", &cart).value
        ],
        [2, 3]
    );
    assert_eq!(
        [
            agent.dropped("emf", "malformed"),
            agent.dropped("emf", "oversized")
        ],
        [8, 1]
    );
    until("StatsD's counts", || {
        [
            agent.dropped("statsd", "malformed"),
            agent.dropped("statsd", "oversized"),
        ] == [1, 1]
    });
    site.cloudwatch.service().recover();
    wait_for(&site, "late", &cart);

    // The interval has not ended, so this is the flush at shutdown.
    assert!(agent.process.terminate().success());
    let visits = points(&site, "visits", &[("metric_type", "counter")]);
    assert_eq!(
        (
            &*visits[0].namespace,
            &visits[0].value,
            points(&site, "visits", &[]).len()
        ),
        ("Shop", &json!(4), 1)
    );
}

#[test]
fn a_flood_is_cut_to_the_rate_and_spares_the_other_listener() {
    let site = Site::new();
    let emf = free_port();
    let statsd = free_port();
    let config = json!({
        "logs": {
            "metrics_collected": {"emf": {"service_address": format!("tcp://127.0.0.1:{emf}")}},
        },
        "metrics": {"metrics_collected": {"statsd": {"service_address": format!(":{statsd}")}}},
        "joiner": {"listeners": {"messages_per_second": 5, "connections": 1}},
    });
    let agent = Agent::start(&site, &config, &[]);
    let mut idle = eventually("the listener", || {
        TcpStream::connect(("127.0.0.1", emf)).ok()
    });
    let mut stream = TcpStream::connect(("127.0.0.1", emf)).unwrap();
    idle.set_nonblocking(true).unwrap();
    until("the idle connection to make room", || {
        idle.read(&mut [0]).is_ok_and(|bytes| bytes == 0)
    });
    until("the flood to be cut", || {
        (0..100).for_each(|_| send(statsd, b"x:1|c"));
        agent.dropped("statsd", "rate") > 50
    });
    writeln!(stream, "{}", embedded("g", "orders", 1)).unwrap();
    wait_for(&site, "orders", &[("Service", "cart")]);
    assert_eq!(
        [
            agent.dropped("emf", "connections"),
            agent.dropped("emf", "rate")
        ],
        [1, 0]
    );
    assert_eq!(agent.health()["problems"], json!({}));
}
