//! Which routes a pipeline comes to.

use joiner_fluent_bit::Severity::{Blocker, Warning};
use serde_json::{Value, json};

use crate::{INPUT, OUTPUT, convert, lines, routes};

#[test]
fn only_the_routes_send() {
    let input = format!("{INPUT}; Exclude_Path /var/log/containers/a*, *_b_*, /other/*");
    let route = json!({
        "name": "fb.kube",
        "exclude": [{"file_names": ["a*", "*_b_*"]}],
        "multiline": "none",
        "steps": [],
        "log_group_name": "logs",
        "log_stream_name": "from-kube.{dotted_path}",
        "add_entity": false,
    });
    let logs = json!({
        "containers": {"default_route": false},
        "dataplane": {"enabled": false},
        "host": {"enabled": false},
        "routes": [route],
    });
    assert_eq!(
        convert(&[&input, OUTPUT]).config,
        json!({"joiner": {"logs": logs}})
    );
}

#[test]
fn a_match_is_decided_beforehand_where_the_tag_allows() {
    let all = Some((Value::Null, json!([])));
    let named = |names: &[&str]| Some((json!({"file_names": names}), json!([])));
    let test = json!({"value": "kube.{dotted_path}", "matches": "^(?:.*_shop_)"});
    for (written, wanted) in [
        ("Match kube.*", all.clone()),
        ("Match *containers*", all.clone()),
        ("Match_Regex host|kube", all),
        ("Match kube", None),
        ("Match host.*", None),
        ("Match_Regex host|var", None),
        ("Match kube.var.log.containers.web*", named(&["web*"])),
        ("Match kube.*_shop_*", named(&["*_shop_*"])),
        ("Match *.web*", named(&["*.web*", "web*"])),
        (
            "Match_Regex .*_shop_",
            Some((Value::Null, json!([{"include": test}]))),
        ),
    ] {
        let routes = routes(&[INPUT, &OUTPUT.replace("Match *", written)]);
        let found = routes
            .first()
            .map(|it| (it["match"].clone(), it["steps"].clone()));
        assert_eq!(found, wanted, "{written}");
    }
}

#[test]
fn opting_out_holds_only_for_the_containers_that_the_filter_takes() {
    let filter = "[FILTER]; Name kubernetes; Match kube.*_shop_*; K8S-Logging.Exclude On";
    let routes = routes(&[INPUT, filter, OUTPUT]);
    let shop = json!({"file_names": ["*_shop_*"]});
    assert_eq!(routes.len(), 2);
    assert_eq!(routes[0]["exclude"], json!([shop]));
    assert_eq!(routes[0]["exclude_annotation"], Value::Null);
    assert_eq!(routes[1]["match"], shop);
    assert_eq!(routes[1]["exclude_annotation"], true);
    assert_eq!(routes[1]["name"], "fb.kube-2");
}

#[test]
fn pods_may_name_the_parsers_that_fluent_bit_has_loaded() {
    let sections = [
        "[SERVICE]; Parsers_File /fluent-bit/parsers/parsers.conf",
        "[PARSER]; Name own; Format regex; Regex /(?<all>.*)/m",
        "[PARSER]; Name tabs; Format ltsv",
        "[PARSER]; Name bare; Format regex; Regex (.*)",
        "[PARSER]; Name days; Format json; Time_Format %Y %j",
        INPUT,
        "[FILTER]; Name kubernetes; Match *; Merge_Log On; K8S-Logging.Parser On",
        OUTPUT,
    ];
    let names =
        |sections: &[&str]| routes(sections)[0]["steps"][0]["parse"]["annotation_parsers"].clone();
    assert!(
        names(&sections)
            .as_array()
            .unwrap()
            .contains(&json!("nginx"))
    );
    assert_eq!(names(&sections[1..]), json!(["own"]));
    let conversion = convert(&sections);
    assert_eq!(
        lines(&conversion, Warning, &sections),
        ["Format ltsv", "Regex (.*)", "Time_Format %Y %j"]
    );
    let own = json!({"format": "regex", "regex": "(?s)(?<all>.*)"});
    assert_eq!(
        conversion.config["joiner"]["logs"]["parsers"],
        json!({"own": own})
    );
}

#[test]
fn a_parser_that_is_not_in_the_input_blocks() {
    let sections = [
        "[SERVICE]; Parsers_File /own/parsers.conf",
        "[INPUT]; Name tail; Path /var/log/app.log; Parser app",
        OUTPUT,
    ];
    let conversion = convert(&sections);
    assert_eq!(lines(&conversion, Blocker, &sections), ["Parser app"]);
}

#[test]
fn retention_is_set_only_where_fluent_bit_sets_it() {
    for (more, wanted) in [
        ("auto_create_group false", json!([null, null])),
        ("auto_create_group true", json!([7, null])),
        ("auto_create_group true; Name cloudwatch", json!([null, 7])),
    ] {
        let route = &routes(&[INPUT, &format!("{OUTPUT}; log_retention_days 7; {more}")])[0];
        let found = json!([
            route["initial_retention_in_days"],
            route["retention_in_days"]
        ]);
        assert_eq!(found, wanted, "{more}");
    }
}

#[test]
fn a_tag_has_the_path_in_the_container_and_a_route_that_on_the_node() {
    let input = "[INPUT]; Name tail; Tag *; Path /host/var/app/*.log; Exclude_Path *old*";
    let route = &routes(&[input, &format!("{OUTPUT}; log_stream_prefix ${{NODE}}{{")])[0];
    let files = json!({"paths": ["/var/app/*.log"], "exclude": ["/var/app/*old*"]});
    assert_eq!(route["files"], files);
    assert_eq!(
        route["log_stream_name"],
        "{hostname}{{host.var.app.{file_name}"
    );
}

#[test]
fn a_journal_is_filtered_by_any_field_or_by_all() {
    let input = "[INPUT]; Name systemd; Systemd_Filter _PID=1; Systemd_Filter _UID=0";
    assert!(routes(&[&format!("{input}; Path /unmounted"), OUTPUT]).is_empty());
    let any = &routes(&[input, OUTPUT])[0];
    assert_eq!(
        any["journal"],
        json!({"fields": {"_PID": ["1"], "_UID": ["0"]}})
    );
    assert_eq!(any["log_stream_name"], "from-systemd.0");
    let input = format!("{input}; Systemd_Filter_Type And; Strip_Underscores On; Tag node.*");
    let all = &routes(&[&input, OUTPUT])[0];
    assert_eq!(all["journal"]["fields"], json!({"_PID": ["1"]}));
    assert_eq!(
        all["steps"],
        json!([{"include": {"field": "UID", "equals": "0"}}])
    );
    assert_eq!(all["log_stream_name"], "from-node.{unit}");
}
