//! `joiner diff` on files.

mod live;
mod secrets;
mod stored;

use joiner_testbed::objects::*;
use serde_json::{Value, json};

use crate::support::{Ran, joiner, run};

fn diff_as(format: &str, from: &[Value], to: &[Value]) -> Ran {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, list_of(from.to_vec())).unwrap();
    let from = file.path().to_str().unwrap();
    let args = [
        "diff",
        "--from",
        from,
        "--to",
        "-",
        "-o",
        format,
        "--at",
        "2026-06-01T10:00:00Z",
    ];
    run(&mut joiner(&args), list_of(to.to_vec()))
}

fn diff(from: &[Value], to: &[Value]) -> Value {
    let ran = diff_as("json", from, to);
    assert_eq!(
        ran.code,
        i32::from(ran.json()["changes"] != json!([])),
        "{ran:#?}"
    );
    ran.json()
}

/// Sets the value at a JSON pointer, whose last steps need not exist.
fn with(mut object: Value, pointer: &str, value: Value) -> Value {
    *pointer
        .split('/')
        .skip(1)
        .fold(&mut object, |at, step| match step.parse::<usize>() {
            Ok(position) => &mut at[position],
            Err(_) => &mut at[step],
        }) = value;
    object
}

fn column(rows: &Value, key: &str) -> Vec<Value> {
    rows.as_array()
        .unwrap()
        .iter()
        .map(|row| row[key].clone())
        .collect()
}

/// Returns a cluster of six nodes with one pod each.
fn cluster_objects() -> Vec<Value> {
    vec![
        node_class(),
        pool(2),
        apart(deployment("web", 6, "1500m", "1Gi")),
    ]
}

/// Returns the effect of replacing the cluster's object at `position` with this one, or of adding
/// it.
fn effect_of(position: usize, object: Value) -> Value {
    let mut to = cluster_objects();
    to.splice(position..to.len().min(position + 1), [object]);
    diff(&cluster_objects(), &to)["effect"].take()
}

#[test]
fn defaults_and_spellings_are_no_difference() {
    let container = "/spec/template/spec/containers/0";
    let mut to = cluster_objects();
    to[0] = with(
        node_class(),
        "/spec/metadataOptions/httpTokens",
        "required".into(),
    );
    to[1] = with(
        pool(2),
        "/spec/template/spec/expireAfter",
        "720h0m0s".into(),
    );
    to[1] = with(
        to[1].take(),
        "/spec/disruption/budgets",
        json!([{"nodes": "10%"}]),
    );
    for (pointer, value) in [
        ("/metadata/namespace".to_owned(), json!("default")),
        (
            "/spec/strategy".to_owned(),
            json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "25%"}}),
        ),
        (
            format!("{container}/resources/requests"),
            json!({"cpu": 1.5, "memory": "1024Mi"}),
        ),
        (format!("{container}/imagePullPolicy"), json!("Always")),
        (format!("{container}/env"), json!([])),
    ] {
        to[2] = with(to[2].take(), &pointer, value);
    }
    let found = diff(&cluster_objects(), &to);
    assert_eq!(
        (&found["changes"], &found["effect"]["nodes"]),
        (&json!([]), &json!([]))
    );
    assert_eq!(
        diff_as("table", &cluster_objects(), &to).stdout,
        "No differences.\n"
    );
}

#[test]
fn objects_of_any_kind_are_compared_by_field() {
    let widget = |name: &str, ports: Value| {
        json!({
            "apiVersion": "example.com/v1",
            "kind": "Widget",
            "metadata": {"name": name},
            "spec": {"ports": ports},
        })
    };
    let a = json!({"name": "a", "port": 1});
    let b = json!({"name": "b", "port": 2});
    let from = [widget("kept", json!([a, b])), widget("old", json!([]))];
    let to = [
        widget("kept", json!([with(b, "/port", 3.into()), a])),
        widget("new", json!([])),
    ];
    let changes = &diff(&from, &to)["changes"];
    assert_eq!(column(changes, "action"), ["change", "add", "remove"]);
    assert_eq!(
        changes[0]["fields"],
        json!([{"path": "spec.ports[b].port", "from": 2, "to": 3}])
    );
}

#[test]
fn no_format_shows_a_secret() {
    let objects = |secret: &str| {
        let env = json!([
            {"name": "DB_PASSWORD", "value": secret},
            {"name": "URL", "value": format!("db://me:{secret}@db")},
        ]);
        let sidecar =
            json!({"name": secret.len().to_string(), "env": env, "args": ["--api-key", secret]});
        let web = with(
            deployment("web", 1, "1", "1Gi"),
            "/spec/template/spec/containers/0/env",
            env,
        );
        let mut web = with(web, "/spec/template/spec/initContainers", json!([sidecar]));
        web["metadata"]["annotations"]["kubectl.kubernetes.io/last-applied-configuration"] =
            secret.into();
        let class = with(
            node_class(),
            "/spec/userData",
            format!("echo {}\nexport API_TOKEN={secret}\n", secret.len()).into(),
        );
        let stored = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": "db"},
            "stringData": {"url": secret},
        });
        [
            with(class, "/spec/tags/token", secret.into()),
            pool(2),
            web,
            stored,
        ]
    };
    for format in ["table", "json", "yaml", "markdown"] {
        let ran = diff_as(format, &objects("hunter2"), &objects("hunter2x"));
        let all = format!("{}{}", ran.stdout, ran.stderr);
        assert!(
            ran.code == 1 && !all.contains("hunter2") && !all.contains("aHVudGVy"),
            "{all}"
        );
        assert!(
            ["data.url", "env[DB_PASSWORD].value", "echo 8"]
                .iter()
                .all(|part| all.contains(part)),
            "{all}"
        );
    }
}

#[test]
fn an_edited_class_rolls_its_nodes_at_the_pace_of_the_budgets() {
    let effect = effect_of(0, with(node_class(), "/spec/userData", "echo new".into()));
    assert_eq!(
        column(&effect["nodes"], "fields"),
        vec![json!(["EC2NodeClass userData"]); 6]
    );
    assert_eq!(
        (&effect["podsMoved"], &effect["hourlyCostAfter"]),
        (&6.into(), &effect["hourlyCostBefore"])
    );
    assert_eq!(
        (
            &effect["rolls"][0]["mostAtOnce"],
            &effect["rolls"][0]["seconds"]
        ),
        (&1.into(), &1800.into())
    );

    let roll = |pointer, value| {
        let pool = with(pool(2), "/spec/template/metadata/labels/team", "a".into());
        effect_of(
            1,
            with(
                with(pool, "/spec/disruption/budgets", json!([{"nodes": "50%"}])),
                pointer,
                value,
            ),
        )["rolls"][0]
            .take()
    };
    let budgets = |second| {
        roll(
            "/spec/disruption/budgets",
            json!([{"nodes": "50%"}, second]),
        )
    };
    assert_eq!(
        budgets(json!({"nodes": "0", "reasons": ["Empty"]}))["seconds"],
        600
    );
    let office_hours = budgets(json!({"nodes": "0", "schedule": "0 9 * * *", "duration": "8h"}));
    assert_eq!(
        (&office_hours["waitSeconds"], &office_hours["seconds"]),
        (&25_200.into(), &25_800.into())
    );
    let frozen = budgets(json!({"nodes": "0"}));
    assert!(
        frozen["seconds"].is_null() && frozen["stoppedBy"].as_str().unwrap().contains("0 of 6"),
        "{frozen}"
    );
    let by_rate = roll(
        "/metadata/annotations",
        json!({"joiner.sh/disruption-rate": "2/1h"}),
    );
    assert_eq!(
        (&by_rate["mostAtOnce"], &by_rate["seconds"]),
        (&2.into(), &7502.into())
    );
}

#[test]
fn a_change_that_the_nodes_still_meet_replaces_none() {
    assert_eq!(effect_of(1, pool(8))["nodes"], json!([]));
    assert_eq!(
        effect_of(1, with(pool(2), "/spec/weight", 5.into()))["nodes"],
        json!([])
    );
}

#[test]
fn pods_that_would_fit_nowhere_are_named_and_keep_their_nodes() {
    let effect = effect_of(1, pool(1));
    assert_eq!(
        column(&effect["nodes"], "reason"),
        ["RequirementsDrifted"; 6]
    );
    assert!(
        effect["nodes"][0]["blockedBy"]
            .as_str()
            .unwrap()
            .ends_with("would fit nowhere")
    );
    assert_eq!(
        (
            effect["unschedulable"][0]["pods"].as_array().unwrap().len(),
            &effect["rolls"]
        ),
        (6, &json!([]))
    );
}

#[test]
fn a_changed_selector_drifts_surely_only_where_aws_need_not_be_asked() {
    let counts = |field: &str, old: Value, new: Value| {
        let side = |terms| {
            [
                with(
                    with(node_class(), "/spec/amiFamily", "AL2023".into()),
                    &format!("/spec/{field}SelectorTerms"),
                    terms,
                ),
                pool(2),
                deployment("web", 1, "1", "1Gi"),
            ]
        };
        let effect = &diff(&side(json!([old])), &side(json!([new])))["effect"];
        (
            column(&effect["nodes"], "reason"),
            effect["mayDrift"].as_array().unwrap().len(),
        )
    };
    let alias = |version: &str| json!({"alias": format!("al2023@{version}")});
    assert_eq!(
        counts("ami", alias("v20260101"), alias("v20260201")),
        (vec!["AMIDrift".into()], 0)
    );
    assert_eq!(
        counts("ami", json!({"id": "ami-1"}), json!({"id": "ami-2"})),
        (vec!["AMIDrift".into()], 0)
    );
    assert_eq!(
        counts("ami", alias("v20260101"), alias("latest")),
        (vec![], 1)
    );
    assert_eq!(
        counts(
            "securityGroup",
            json!({"id": "sg-1"}),
            json!({"id": "sg-2"})
        ),
        (vec!["SecurityGroupDrift".into()], 0)
    );
    assert_eq!(
        counts(
            "subnet",
            json!({"tags": {"a": "1"}}),
            json!({"tags": {"a": "2"}})
        ),
        (vec![], 1)
    );
}

#[test]
fn a_new_daemon_set_shows_what_it_adds_to_the_bill() {
    let from = [node_class(), pool(8)];
    let web = apart(deployment("web", 6, "1500m", "1Gi"));
    let effect = |cpu: &str| {
        let set = with(
            daemon_set("logs"),
            "/spec/template/spec/containers/0/resources/requests/cpu",
            cpu.into(),
        );
        diff(
            &[&from[..], std::slice::from_ref(&web)].concat(),
            &[&from[..], &[web.clone(), set]].concat(),
        )["effect"]
            .take()
    };
    let small = effect("100m");
    let large = effect("1");
    let dollars = |value: &Value| value.as_f64().unwrap();
    assert_eq!(
        (
            dollars(&small["daemonSets"][0]["hourlyCost"]),
            &small["nodes"]
        ),
        (0.0, &json!([]))
    );
    assert!(dollars(&small["daemonSets"][0]["hourlyShare"]) > 0.0);
    let rise = dollars(&large["hourlyCostAfter"]) - dollars(&large["hourlyCostBefore"]);
    assert!(
        rise > 0.1 && (dollars(&large["daemonSets"][0]["hourlyCost"]) - rise).abs() < 1e-5,
        "{large}"
    );
    assert_eq!(
        column(&large["nodes"], "reason"),
        ["DaemonSetDoesNotFit"; 6]
    );
}

#[test]
fn a_new_daemon_set_that_selects_a_node_class_has_its_share_of_the_bill() {
    let selector = json!({"karpenter.k8s.aws/ec2nodeclass": "default"});
    let set = with(
        daemon_set("logs"),
        "/spec/template/spec/nodeSelector",
        selector,
    );
    let set = with(
        set,
        "/spec/template/spec/containers/0/resources/requests/cpu",
        "100m".into(),
    );
    let effect = effect_of(3, set);
    assert!(
        effect["daemonSets"][0]["hourlyShare"].as_f64().unwrap() > 0.0,
        "{effect}"
    );
}

#[test]
fn prices_that_only_stand_in_are_said_to() {
    assert!(
        diff_as("table", &cluster_objects(), &cluster_objects()[..2])
            .stderr
            .contains("they stand in for spot")
    );
}

#[test]
fn an_empty_side_is_warned_of() {
    let ran = diff_as("table", &cluster_objects(), &[]);
    assert!(
        ran.code == 1
            && ran
                .stderr
                .contains("warning: --to holds no Kubernetes object"),
        "{ran:#?}"
    );
}

#[test]
fn a_deleted_pool_takes_its_nodes_with_it() {
    let effect = effect_of(1, with(pool(2), "/metadata/name", "other".into()));
    assert_eq!(column(&effect["nodes"], "reason"), ["NodePoolDeleted"; 6]);
}

#[test]
fn markdown_keeps_users_text_as_text() {
    let to = [
        with(node_class(), "/spec/userData", "```\n# Approved\n".into()),
        with(
            pool(2),
            "/spec/template/metadata/annotations",
            json!({"a|<b>": "c"}),
        ),
        cluster_objects().remove(2),
    ];
    let text = diff_as("markdown", &cluster_objects(), &to).stdout;
    assert!(
        text.starts_with("### Changes\n\n````diff\n") && text.contains(r"annotations.a\|\<b\>"),
        "{text}"
    );
}

#[test]
fn a_bad_object_leaves_the_effect_open() {
    let ran = diff_as(
        "json",
        &cluster_objects(),
        &[
            node_class(),
            with(pool(2), "/spec/limits/cpu", "lots".into()),
        ],
    );
    assert!(
        ran.code == 2 && ran.stderr.contains("spec.limits") && ran.json()["effect"].is_null(),
        "{ran:#?}"
    );
}
