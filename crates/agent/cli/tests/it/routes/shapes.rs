//! What steps and parsers make of a record.

use serde_json::{Value, json};

use super::{config, route};
use crate::node::{Node, Printed, append, cri};

/// Runs each list of steps on its line, in a container of its own, and returns their events.
fn run(cases: &[(&str, Value)], parsers: &Value) -> Vec<Vec<Printed>> {
    let node = Node::new();
    let mut routes = Vec::new();
    for (index, (line, steps)) in cases.iter().enumerate() {
        let name = format!("p{index}");
        node.container("ns", &name).write(line);
        let mut all = vec![json!({"keep": ["log"]})];
        all.extend(steps.as_array().unwrap().iter().cloned());
        routes.push(route(
            &name,
            json!({"match": {"pods": [name]}, "steps": all}),
        ));
    }
    let mut config = config(&routes);
    config["joiner"]["logs"]["parsers"] = parsers.clone();
    let mut events: Vec<Vec<Printed>> = cases.iter().map(|_| Vec::new()).collect();
    for event in node.dry_run(&config) {
        events[event.group[1..].parse::<usize>().unwrap()].push(event);
    }
    events
}

/// Each case is a line, the steps, and the record, which is `null` if it is dropped.
fn assert_records(cases: &Value, parsers: &Value) {
    let cases = cases.as_array().unwrap();
    let inputs: Vec<_> = cases
        .iter()
        .map(|case| (case[0].as_str().unwrap(), case[1].clone()))
        .collect();
    for (events, case) in run(&inputs, parsers).iter().zip(cases) {
        assert!(events.len() <= 1, "{case}");
        let record = events.first().map_or(Value::Null, Printed::record);
        assert_eq!(record, case[2], "{case}");
    }
}

#[test]
fn json_is_merged_where_the_step_says() {
    let line = r#"{"log": "inner", "n": {"m": "a\n"}, "t": "b\n\n"}"#;
    let parsed = json!({"log": "inner", "n": {"m": "a\n"}, "t": "b\n\n"});
    let trimmed = json!({"log": "inner", "n": {"m": "a\n"}, "t": "b"});
    let cases = json!([
        [line, [{"parse": {}}], parsed],
        [line, [{"parse": {"overwrite": false}}, {"keep": ["log"]}], {"log": line}],
        [line, [{"parse": {"overwrite": false, "keep_field": false}}], parsed],
        [line, [{"parse": {"into": "a.b"}}], {"log": line, "a": {"b": parsed}}],
        [line, [{"parse": {"into": "log", "trim": true}}], {"log": trimmed}],
        [line, [{"set": {"x": "1"}}, {"parse": {"keep_others": false}}], parsed],
        [" { } ", [{"parse": {"into": "a"}}], {"log": " { } "}],
        ["{}", [{"parse": {"keep_field": false}}], null],
        ["[1]", [{"parse": {"keep_field": false}}], {"log": "[1]"}],
        [r#"{"a":1} x"#, [{"parse": {}}, {"parse": {"into": "b"}}], {"log": r#"{"a":1} x"#}],
        [
            r#"{"a\"": "{\"b\": \"\\u00e9\"}"}"#,
            [{"parse": {}}, {"parse": {"field": "a\""}}, {"keep": ["b"]}],
            {"b": "é"}
        ],
    ]);
    assert_records(&cases, &json!({}));
}

#[test]
fn fields_are_kept_dropped_renamed_nested_and_lifted() {
    let line = r#"{"a": 1, "ab": 2, "o": {"x.y": true, "z": {"k": null}}}"#;
    let case = |steps: Value, record: Value| {
        let mut all = vec![json!({"parse": {"keep_field": false}})];
        all.extend(steps.as_array().unwrap().iter().cloned());
        json!([line, all, record])
    };
    let o = json!({"x.y": true, "z": {"k": null}});
    let cases = json!([
        case(
            json!([{"remove": ["a*", "o['x.y']", "o.z.k", "no.such"]}]),
            json!({"o": {"z": {}}})
        ),
        case(
            json!([{"keep": ["a", "o.z.*", "ab.c"]}]),
            json!({"a": 1, "o": {"z": {"k": null}}})
        ),
        case(json!([{"remove": ["/^(?!ab)/"]}]), json!({"ab": 2})),
        case(
            json!([{"rename": {"from": "a", "to": "ab"}}]),
            json!({"a": 1, "ab": 2, "o": o})
        ),
        case(
            json!([{"rename": {"from": "o.z", "to": "a", "overwrite": true}}]),
            json!({"a": {"k": null}, "ab": 2, "o": {"x.y": true}}),
        ),
        case(
            json!([{"copy": {"from": "o", "to": "p"}}, {"remove": ["p.z", "a*"]}]),
            json!({"o": o, "p": {"x.y": true}}),
        ),
        case(
            json!([
                {"add": {"a": "no", "b": "{{{record.ab}}}"}},
                {"set": {"ab": "{record.none}", "o": "{namespace}"}},
            ]),
            json!({"a": 1, "ab": 2, "b": "{2}", "o": "ns"}),
        ),
        case(
            json!([{"nest": {"fields": ["a*"], "under": "o", "add_prefix": "_"}}]),
            json!({"o": {"_a": 1, "_ab": 2}}),
        ),
        case(
            json!([{"lift": {"field": "o", "remove_prefix": "x.", "add_prefix": "o_"}}]),
            json!({"a": 1, "ab": 2, "o_y": true, "o_z": {"k": null}}),
        ),
        case(
            json!([
                {"add_kubernetes": {}},
                {"keep": ["kubernetes.namespace_name", "kubernetes.host"]},
                {"lift": {"field": "kubernetes"}},
            ]),
            json!({"namespace_name": "ns", "host": "n"}),
        ),
        case(
            json!([
                {"capture": {"value": "{container}-{record.a}", "matches": r"(\w+)-(\d)"}},
                {"remove": ["*"]},
                {"set": {"c": "{vars.2}{vars.1}"}},
            ]),
            json!({"c": "1app"}),
        ),
    ]);
    assert_records(&cases, &json!({}));
}

#[test]
fn conditions_decide_which_records_and_steps_there_are() {
    let line = r#"{"level": 30, "user": {"name": "ann"}}"#;
    let conditions = json!([
        [{"field": "user.name"}, true],
        [{"field": "user.id"}, false],
        [{"field": "level", "equals": "30"}, true],
        [{"field": "level", "matches": "3", "is_text": true}, false],
        [{"field": "user", "matches": ""}, false],
        [{"field": "user.*", "matches": "^an"}, true],
        [{"value": "{namespace}.{record.level}", "equals": "ns.30"}, true],
        [{"value": "{labels.app}"}, false],
        [{"any": [{"field": "x"}, {"not": {"field": "y"}}]}, true],
        [{"all": [{"field": "level"}, {"field": "x"}]}, false],
    ]);
    let mut cases = Vec::new();
    for case in conditions.as_array().unwrap() {
        let holds = case[1] == true;
        let run = |step: Value, kept: bool| {
            let record = kept.then(|| json!({"level": 30}));
            json!([line, [{"parse": {}}, step, {"keep": ["level"]}], record])
        };
        let drop_all = json!([{"exclude": {}}]);
        cases.extend([
            run(json!({"include": case[0]}), holds),
            run(json!({"exclude": case[0]}), !holds),
            run(
                json!({"if": {"when": case[0], "then": [], "else": drop_all}}),
                holds,
            ),
        ]);
    }
    assert_records(&cases.into(), &json!({}));
}

#[test]
fn parsers_give_their_fields_and_types() {
    let parsers = json!({"own": {
        "format": "regex",
        "regex": r"^(?<n>\S+) (?<f>\S+) (?<b>\S+) (?<h>\S+)(?<rest>.*)",
        "types": {"n": "integer", "f": "float", "b": "bool", "h": "hex"},
    }});
    let case = |line: &str, parser: &str, record: Value| json!([line, [{"parse": {"parsers": ["json", parser], "keep_field": false}}], record]);
    let access = r#"1.2.3.4 - bo [01/Jan/2027:10:00:00 +0000] "GET /a?b HTTP/1.1" 200 5 "-" "c d""#;
    let request = json!({
        "user": "bo", "method": "GET", "path": "/a?b", "code": "200", "size": "5",
        "referer": "-", "agent": "c d", "host": "1.2.3.4",
    });
    let mut by_nginx = request.clone();
    by_nginx["remote"] = "1.2.3.4".into();
    by_nginx["host"] = "-".into();
    let cases = json!([
        case(
            "12ms 0.5 TRUE ff",
            "own",
            json!({"n": 12, "f": 0.5, "b": true, "h": 255})
        ),
        case(
            "- - - - x",
            "own",
            json!({"n": 0, "f": 0.0, "b": "-", "h": 0, "rest": " x"})
        ),
        case("short", "own", json!({"log": "short"})),
        case(
            r#"a=1 b="x \"y\"" c d= e="open"#,
            "logfmt",
            json!({"a": "1", "b": "x \"y\"", "c": true, "d": null, "e": "open"}),
        ),
        case(access, "nginx", by_nginx),
        case(access, "apache", request.clone()),
        case(access, "apache2", request),
        case(
            "[Fri Jan 01 10:00:00 2027] [error] [pid 7] no file",
            "apache_error",
            json!({"time": "Jan 01 10:00:00 2027", "level": "error", "pid": "7", "message": "no file"}),
        ),
        case(
            "2027-01-01T10:00:00.5Z stderr F a b",
            "cri",
            json!({"time": "2027-01-01T10:00:00.5Z", "stream": "stderr", "logtag": "F", "message": "a b"}),
        ),
        case(
            "<13>Jan  1 10:00:00 h cron[7]: ran",
            "syslog-rfc3164",
            json!({"pri": "13", "time": "Jan  1 10:00:00", "host": "h", "ident": "cron", "pid": "7", "message": "ran"}),
        ),
        case(
            "<13>Jan  1 10:00:00 cron: ran",
            "syslog-rfc3164-local",
            json!({"pri": "13", "time": "Jan  1 10:00:00", "ident": "cron", "message": "ran"}),
        ),
        case(
            "<13>1 t h app - id [a b] ran",
            "syslog-rfc5424",
            json!({"pri": "13", "host": "h", "ident": "app", "pid": "-", "msgid": "id", "extradata": "[a b]", "message": "ran"}),
        ),
    ]);
    assert_records(&cases, &parsers);
}

#[test]
fn a_parser_gives_the_event_its_time() {
    let second = jiff::Timestamp::now().as_second() - 7200;
    let time = jiff::Timestamp::from_second(second).unwrap();
    let local = jiff::Timestamp::from_second(second - 5 * 3600).unwrap();
    let parsers = json!({
        "local": {"format": "json", "time_key": "at", "time_format": "%F %T,%L", "time_offset": "-05:00"},
        "epoch": {"format": "logfmt", "time_format": "%s.%L", "keep_time": true},
    });
    let lines = [
        format!(r#"{{"at": "{},250", "a": 1}}"#, local.strftime("%F %T")),
        format!("time={second}.25"),
        format!(r#"{{"time": "{}.25Z"}}"#, time.strftime("%FT%T")),
    ];
    let steps = |name| json!([{"parse": {"parsers": [name], "keep_field": false}}]);
    let cases: Vec<_> = (lines.iter().map(String::as_str))
        .zip(["local", "epoch", "docker"].map(steps))
        .collect();
    let events = run(&cases, &parsers);
    for event in &events {
        assert_eq!(event[0].timestamp, second * 1000 + 250, "{event:?}");
    }
    assert_eq!(events[0][0].record(), json!({"a": 1}));
    assert_eq!(events[1][0].record()["time"], format!("{second}.25"));
}

#[test]
fn a_record_too_long_for_an_event_is_split_and_stays_json() {
    let node = Node::new();
    let text = "\"é".repeat(300_000);
    append(&node.container("ns", "web").log, cri("F", &text));
    let events = node.dry_run(&config(&[route("r", json!({}))]));
    let mut joined = String::new();
    for event in &events {
        let record = event.record();
        assert!(event.message.len() <= 1_000_000 && record["kubernetes"]["pod_name"] == "web");
        joined += record["log"].as_str().unwrap();
    }
    assert!(events.len() > 1 && joined == text);
}
