//! What cannot be carried over names its line, and yields no route.

use std::collections::BTreeMap;

use joiner_fluent_bit::Severity::{Blocker, Warning};
use joiner_fluent_bit::{convert_windows, harmless_part};

use crate::{INPUT, MAIN, OUTPUT, classic, convert, convert_files, lines, routes, routes_of};

/// Expects the last line of `sections[at]` to be the one blocker.
fn assert_blocks(sections: &[&str], at: usize) {
    let conversion = convert(sections);
    let line = sections[at].rsplit("; ").next().unwrap();
    assert_eq!(lines(&conversion, Blocker, sections), [line]);
    assert!(routes_of(&conversion).is_empty(), "{line}");
}

#[test]
fn an_unknown_filter_key_or_value_blocks_its_route() {
    for rest in [
        "Name lua",
        "Name throttle",
        "Name kubernetes; Namespace_Labels On",
        "Name kubernetes; Merge_Logs On",
        "Name kubernetes; Merge_Log perhaps",
        "Name kubernetes; Use_Kubelet On; Kube_Tag_Prefix kube.var.log.containers.w",
        "Name aws; vpc_id true",
        "Name grep; Regex log (",
        "Name grep; Regex log ${NODE}",
        "Name grep; Regex a b; Exclude c d; Logical_Op and",
        "Name modify; Add token ${SECRET}",
        "Name modify; Rename only",
        "Name modify; Condition Matching_keys_have_matching_values a b",
        "Name record_modifier; Uuid_key id",
        "Name rewrite_tag; Rule $log . kube.again false",
        "Name multiline; multiline.key_content log; multiline.parser ruby",
        "multiline.key_content message; multiline.parser java; Name multiline",
    ] {
        let filter = format!("[FILTER]; Match kube.*; {rest}");
        let sections = [INPUT, &filter, OUTPUT];
        let conversion = convert(&sections);
        let line = rest.rsplit("; ").next().unwrap();
        assert_eq!(lines(&conversion, Blocker, &sections), [line]);
        // The records that the looping rule does not take still have their route.
        let wanted = usize::from(rest.contains("rewrite_tag"));
        assert_eq!(routes_of(&conversion).len(), wanted, "{line}");
    }
}

#[test]
fn an_input_or_an_output_that_cannot_be_carried_blocks() {
    for rest in [
        "Offset_Key offset",
        "Multiline On",
        "Path /data/*.log",
        "Name forward",
    ] {
        assert_blocks(&[&format!("{INPUT}; {rest}"), OUTPUT], 0);
    }
    let input = "[INPUT]; Name tail; Path /var/log/containers/*; multiline.parser java, cri";
    assert_blocks(&[input, OUTPUT], 0);
    for rest in [
        "role_arn arn:aws:iam::111122223333:role/logs",
        "metric_namespace shop",
        "log_stream_template $kubernetes['a']/$kubernetes['b']",
        "log_group_name ${SECRET}",
        "auto_create_group On; log_retention_days 2",
        "Name cloudwatch; log_group_name $(uuid)",
        "Name cloudwatch; credentials_endpoint /v2/other",
    ] {
        assert_blocks(&[INPUT, &format!("{OUTPUT}; {rest}")], 1);
    }
}

#[test]
fn another_destination_blocks_but_leaves_the_routes() {
    for other in [
        "[OUTPUT]; Match kube.*; Name s3".to_owned(),
        format!("{OUTPUT}; Match none; region us-east-2"),
        format!("{OUTPUT}; Match none; endpoint logs.example"),
    ] {
        let sections = [INPUT, OUTPUT, &other];
        let conversion = convert(&sections);
        let line = other.rsplit("; ").next().unwrap();
        assert_eq!(lines(&conversion, Blocker, &sections), [line]);
        assert_eq!(routes_of(&conversion).len(), 1);
    }
}

#[test]
fn what_reaches_no_output_does_not_block() {
    let routes = routes(&[
        INPUT,
        "[INPUT]; Name fluentbit_metrics; Tag metrics",
        "[FILTER]; Name lua; Match other.*",
        "[OUTPUT]; Name prometheus_exporter; Match metrics",
        "[OUTPUT]; Name stdout; Match *",
        "[OUTPUT]; Name es; Match other.*; HTTP_Passwd ${SECRET}",
        &format!("{OUTPUT}; Match kube.*"),
    ]);
    assert_eq!(routes.len(), 1);
}

#[test]
fn a_blocker_is_reported_where_the_tags_after_it_are_unknown() {
    let output = format!("{OUTPUT}; Match team.a.*");
    let rule = "[FILTER]; Name rewrite_tag; Match kube.*; Rule $log ( team.a.x false";
    assert_blocks(&[INPUT, rule, &output], 1);
    let input = format!("{INPUT}; Tag team.<name>.x; Tag_Regex (");
    assert_blocks(&[&input, &output], 0);
    assert_blocks(&["[INPUT]; Name forward", &output], 0);
}

#[test]
fn a_fluent_bit_that_sends_elsewhere_is_left_alone() {
    let conversion = convert(&[INPUT, "[OUTPUT]; Name loki; Match *"]);
    assert!(conversion.config.is_null());
    let severities: Vec<_> = conversion.findings.iter().map(|it| it.severity).collect();
    assert_eq!(severities, [Warning]);
}

#[test]
fn filters_that_multiply_the_routes_are_cut_short() {
    let filter = |n| format!("[FILTER]; Name multiline; Mode partial_message; Match *_{n}_*");
    let filters: Vec<_> = (0..12).map(filter).collect();
    let text = classic(&[INPUT, &filters.join("\n"), &format!("{OUTPUT}; Match none")]);
    let conversion = convert_files(&[], &[(MAIN, &text)]).unwrap();
    assert!(conversion.findings[0].message.contains("too many routes"));
}

#[test]
fn on_windows_only_the_stock_settings_are_carried() {
    let stock = [
        r"[INPUT]; Name tail; Tag application.*; Path C:\\var\\log\\containers\\*.log",
        "[INPUT]; Name winlog; Channels System",
        "[OUTPUT]; Name cloudwatch_logs; log_group_name /aws/containerinsights/${CLUSTER}/host",
    ];
    for (more, blocked) in [
        ("[FILTER]; Name aws", None),
        (
            "[INPUT]; Name winlog; Channels Security",
            Some("Channels Security"),
        ),
        (
            "[FILTER]; Name kubernetes; K8S-Logging.Exclude On",
            Some("K8S-Logging.Exclude On"),
        ),
        (
            "[OUTPUT]; Name cloudwatch_logs; log_key log",
            Some("log_key log"),
        ),
    ] {
        let sections = [stock.as_slice(), &[more]].concat();
        let text = classic(&sections);
        let conversion = convert_windows(&BTreeMap::from([("c.conf", text.as_str())]));
        assert_eq!(
            lines(&conversion, Blocker, &sections),
            Vec::from_iter(blocked)
        );
        assert_eq!(conversion.config["joiner"]["logs"]["host"]["windows"], true);
    }
}

#[test]
fn a_value_is_quoted_only_under_a_harmless_key() {
    for (line, shown) in [
        ("    Name   lua", "Name   lua"),
        ("  - name: http", "- name: http"),
        ("[ CUSTOM ]", "[ CUSTOM ]"),
        ("K8S-Logging.Parser On", "K8S-Logging.Parser On"),
        ("Header X-Door open sesame", "Header"),
        ("  shared_pin: 123456", "shared_pin:"),
        ("- {name: http, pin: 123456}", ""),
        ("opensesame", ""),
        ("[a, 123456]", ""),
    ] {
        assert_eq!(harmless_part(line), shown);
    }
}
