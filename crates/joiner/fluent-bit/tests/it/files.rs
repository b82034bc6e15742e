//! Finding the files, and reading their two syntaxes.

use joiner_fluent_bit::Severity::Blocker;
use serde_json::json;

use crate::{INPUT, MAIN, OUTPUT, classic, convert, convert_files, routes_of};

#[test]
fn the_command_line_names_the_main_file() {
    let text = classic(&[INPUT, OUTPUT]);
    let files = [("/conf/own.conf", text.as_str())];
    for command in [
        &["/fluent-bit/bin/fluent-bit", "-c", "/conf/own.conf"][..],
        &["--workdir=/conf", "--config=own.conf"],
        &["-e", "/plugin.so", "-c/conf/../conf/own.conf"],
        &[
            "/bin/sh",
            "-c",
            "sleep 1 && exec bin/fluent-bit -c '/conf/own.conf'",
        ],
    ] {
        let conversion = convert_files(command, &files).unwrap();
        assert_eq!(routes_of(&conversion).len(), 1, "{command:?}");
    }
    assert!(convert_files(&[], &files).is_none());
    let by_flags = convert_files(&["-c", "/conf/own.conf", "-o", "es"], &files).unwrap();
    assert_eq!(by_flags.findings[0].severity, Blocker);
}

#[test]
fn includes_are_read_in_place_and_variables_hold_everywhere() {
    let filter = |key| format!("[FILTER]\r\n\tName modify\r\n\tMatch *\r\n\tRemove {key}\r\n");
    let output =
        format!("{OUTPUT}; log_group_name /${{CLUSTER}}/${{TEAM}}${{UNSET}}/${{UNSET:-x}}");
    let main = classic(&[INPUT, "@include parts/*.conf", &filter("c"), &output]);
    let first = filter("a") + "@INCLUDE fluent-bit.conf\n@SET TEAM=shop";
    let files = [
        (MAIN, main.as_str()),
        ("/fluent-bit/etc/parts/1.conf", &first),
        ("/fluent-bit/etc/parts/2.conf", &filter("b")),
        ("/fluent-bit/etc/parts/deeper/3.conf", &filter("unread")),
    ];
    let conversion = convert_files(&[], &files).unwrap();
    assert_eq!(conversion.findings, []);
    let route = &routes_of(&conversion)[0];
    assert_eq!(route["log_group_name"], "/prod/shop/x");
    let steps = json!([{"remove": ["a"]}, {"remove": ["b"]}, {"remove": ["c"]}]);
    assert_eq!(route["steps"], steps);
}

#[test]
fn yaml_means_the_same_as_the_classic_syntax() {
    let main = r#"
includes: [rules.yml]
pipeline:
  inputs:
    - {name: tail, tag: kube.*, path: /var/log/containers/*.log, multiline.parser: [docker, cri]}
  filters:
    - name: multiline
      match: "*"
      multiline.key_content: log
      multiline.parser: quoted
  outputs:
    - {name: cloudwatch_logs, match: "*", logGroupName: logs, log_stream_prefix: from-}
"#;
    let rules = r#"
multiline_parsers:
  - name: quoted
    type: regex
    rules:
      - {state: start_state, regex: '/^"\w/', next_state: more}
"#;
    let files = [("/c/main.yaml", main), ("/c/rules.yml", rules)];
    let yaml = convert_files(&["-c", "/c/main.yaml"], &files).unwrap();
    let classic = convert(&[
        INPUT,
        r#"[MULTILINE_PARSER]; name quoted; type regex; rule "start_state" "/^\"\w/" "more""#,
        "[FILTER]; Name multiline; Match *; multiline.key_content log; multiline.parser quoted",
        OUTPUT,
    ]);
    assert_eq!(yaml.config, classic.config);
    let rule = json!({"from": ["start_state"], "matches": r#"^"\w"#, "to": "more"});
    assert_eq!(routes_of(&yaml)[0]["multiline"], json!({"rules": [rule]}));
}

#[test]
fn a_file_that_cannot_be_read_names_its_line() {
    let deep = format!("service:\n  a: {}", "[".repeat(100));
    for (path, text, number) in [
        ("/c.conf", "# Comment\n\n@INCLUDE missing.conf", 3),
        ("/c.conf", "Name tail", 1),
        ("/c.conf", "[INPUT]\n  Name", 2),
        ("/c.conf", "[INPUT", 1),
        ("/c.yaml", "pipeline:\n  inputs: tail", 2),
        ("/c.yaml", "service: &a {}\nenv: *a", 2),
        ("/c.yaml", "service:\n  a: b: c", 2),
        ("/c.yaml", deep.as_str(), 2),
    ] {
        let conversion = convert_files(&["-c", path], &[(path, text)]).unwrap();
        let line = conversion.findings[0].line.as_ref().unwrap();
        assert_eq!((&*line.file, line.number), (path, number), "{text}");
        assert!(conversion.config.is_null());
    }
}

#[test]
fn a_damaged_configuration_never_panics() {
    let text = classic(&[
        &format!("{INPUT}; Tag_Regex (?<é>.)_; Tag é.<é>; Exclude_Path *é*"),
        "[FILTER]; Name rewrite_tag; Match é*é; Rule $a['é'] \"(é)\" x.$TAG[1].$1.$é false",
        "[FILTER]; Name kubernetes; Match_Regex é|x; Kube_Tag_Prefix x",
        &format!("{OUTPUT}; log_group_template ${{NODE}}$é['é'].$TAG[7]"),
    ]);
    for (at, sign) in text.match_indices(|letter| "é$'\"[]()<>{}*".contains(letter)) {
        let damaged = format!("{}{}", &text[..at], &text[at + sign.len()..]);
        assert!(convert_files(&[], &[(MAIN, &damaged)]).is_some());
    }
}
