//! `joiner diff` finds where the real API server has stored an object, and what it has dropped.

use joiner_testbed::ControlPlane;
use joiner_testbed::objects::{deployment, list_of};
use serde_json::{Value, json};

use super::{column, with};
use crate::support::{Ran, joiner, run};

fn diff(plane: &ControlPlane, objects: &[Value], flags: &[&str]) -> Ran {
    let mut command = joiner(&["diff", "--to", "-", "-o", "json", "--kubeconfig"]);
    run(
        command.arg(plane.kubeconfig()).args(flags),
        list_of(objects.to_vec()),
    )
}

/// Applies as Helm does, for which an unknown field is no error.
fn install(plane: &ControlPlane, namespace: &str, objects: &[Value]) {
    let args = [
        "apply",
        "--validate=false",
        "--namespace",
        namespace,
        "--filename=-",
    ];
    let output = plane.try_kubectl(&args, &list_of(objects.to_vec()));
    assert!(output.status.success(), "{output:?}");
}

fn of_release(release: &str, name: &str) -> Value {
    let labels = json!({"app.kubernetes.io/instance": release});
    with(deployment(name, 0, "1", "1Gi"), "/metadata/labels", labels)
}

#[test]
fn a_manifest_without_a_namespace_is_compared_with_the_object_that_runs() {
    let plane = ControlPlane::start_api_server();
    let twin = deployment("twin", 0, "1", "1Gi");
    let alone = deployment("alone", 0, "1", "1Gi");
    for team in ["shop", "blog"] {
        plane.kubectl(&["create", "namespace", team]);
        install(&plane, team, &[of_release(team, "web"), twin.clone()]);
    }
    install(&plane, "blog", std::slice::from_ref(&alone));

    let rendered = [of_release("shop", "web"), of_release("blog", "web"), alone];
    let same = diff(&plane, &rendered, &[]);
    assert!(
        same.code == 0 && same.stderr.contains("namespace shop"),
        "{same:#?}"
    );

    // A new object follows its release, and a new release has no namesake in another.
    let changed = [
        with(of_release("shop", "web"), "/spec/minReadySeconds", 5.into()),
        of_release("shop", "worker"),
        of_release("wiki", "web"),
    ];
    let changes = diff(&plane, &changed, &[]).json()["changes"].take();
    assert_eq!(column(&changes, "action"), ["add", "change", "add"]);
    assert_eq!(column(&changes, "namespace"), ["default", "shop", "shop"]);

    let twins = std::slice::from_ref(&twin);
    let unsure = diff(&plane, twins, &[]);
    assert!(
        unsure.code == 2 && unsure.stderr.contains("each of blog, shop"),
        "{unsure:#?}"
    );
    assert_eq!(unsure.json()["notCompared"], json!(["Deployment twin"]));
    assert_eq!(diff(&plane, twins, &["-n", "shop"]).code, 0);
    let elsewhere = diff(&plane, twins, &["-n", "default"]).json();
    assert_eq!(column(&elsewhere["changes"], "action"), ["add"]);

    let dump = tempfile::NamedTempFile::new().unwrap();
    let listed = plane.kubectl(&["get", "deployments", "--all-namespaces", "--output=yaml"]);
    std::fs::write(&dump, listed).unwrap();
    let args = [
        "diff",
        "--from",
        dump.path().to_str().unwrap(),
        "--to",
        "-",
        "-o",
        "json",
    ];
    let from_dump = run(&mut joiner(&args), list_of(rendered)).json();
    assert_eq!(column(&from_dump["changes"], "name"), ["twin", "twin"]);
}

fn widget_definition(fields: Value) -> Value {
    let spec = json!({"type": "object", "properties": fields});
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "widgets.example.com"},
        "spec": {
            "group": "example.com",
            "scope": "Namespaced",
            "names": {"kind": "Widget", "plural": "widgets"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    })
}

#[test]
fn a_field_that_the_api_server_drops_is_no_change() {
    let plane = ControlPlane::start_api_server();
    let fields = json!({
        "size": {"type": "integer"},
        "closed": {"type": "object"},
        "open": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
        "parts": {"type": "array", "items": {"type": "object", "properties": {"id": {"type": "integer"}}}},
    });
    plane.install_crds(&widget_definition(fields.clone()).to_string());
    let widget = json!({
        "apiVersion": "example.com/v1",
        "kind": "Widget",
        "metadata": {"name": "one", "owner": "shop"},
        "spec": {"size": 1, "depth": 2, "closed": {"a": 1}, "open": {"a": 1}, "parts": [{"id": 1, "b": 2}]},
    });
    let pod = "/spec/template/spec";
    let web = with(
        deployment("web", 0, "1", "1Gi"),
        &format!("{pod}/resources2/cpu"),
        1.into(),
    );
    let web = with(web, &format!("{pod}/containers/0/replicas"), 2.into());
    let service = json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": "web"},
        "spec": {"replicas": 2, "ports": [{"port": 80, "containerPort": 80}]},
    });
    let objects = [widget.clone(), web.clone(), service];
    install(&plane, "default", &objects);

    let same = diff(&plane, &objects, &[]);
    assert_eq!(
        (same.code, &same.json()["changes"]),
        (0, &json!([])),
        "{same:#?}"
    );
    let dropped = "the API server does not store this field";
    assert_eq!(same.stderr.matches(dropped).count(), 8, "{same:#?}");

    let paths = |objects: &[Value]| {
        let changes = diff(&plane, objects, &[]).json()["changes"].take();
        column(
            &changes.as_array().unwrap().last().unwrap()["fields"],
            "path",
        )
    };
    assert_eq!(
        paths(&[with(widget.clone(), "/spec/open/b", 2.into())]),
        ["spec.open.b"]
    );
    assert_eq!(
        paths(&[with(web, &format!("{pod}/nodeSelector/team"), "a".into())]),
        ["spec.template.spec.nodeSelector.team"]
    );
    let deeper = widget_definition(with(fields, "/depth/type", "integer".into()));
    assert_eq!(paths(&[deeper, widget]), ["spec.depth"]);
}
