//! The documented switch and way back, with the real API server and real Helm. No pod runs.

use std::fs;

use joiner_testbed::{Cluster, ControlPlane, with_helm};

use super::*;

const DEPLOYMENT: &str = "/apis/apps/v1/namespaces/kube-system/deployments/karpenter";
const ACCOUNT: &str = "/api/v1/namespaces/kube-system/serviceaccounts/scaler";
const TAKE_OVER: &str = "--take-ownership --server-side=true --force-conflicts";

fn helm(cluster: &Cluster, args: &str) {
    let mut command = with_helm("helm", &cluster.kubeconfig());
    let ran = run(
        command.arg("--namespace=kube-system").args(args.split(' ')),
        "",
    );
    assert_eq!(ran.code, 0, "{args}: {ran:#?}");
}

/// Installs Karpenter as the release `nodes`, whose name does not tell Joiner's chart that it is
/// Karpenter's. It is applied as Helm 3 would, which installed most releases.
fn install_karpenter(cluster: &Cluster) {
    let chart = cluster.folder().join("karpenter");
    let role = json!({"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/scaler"});
    let account = json!({
        "apiVersion": "v1",
        "kind": "ServiceAccount",
        "metadata": {"name": "scaler", "annotations": role},
    });
    let env = variables(&[
        ("CLUSTER_NAME", "test"),
        ("LEADER_ELECTION_NAME", "leader"),
        ("RESERVED_ENIS", "1"),
        ("ISOLATED_VPC", "true"),
    ]);
    fs::create_dir_all(chart.join("templates")).unwrap();
    fs::write(
        chart.join("Chart.yaml"),
        "{apiVersion: v2, name: karpenter, version: 1.8.2}",
    )
    .unwrap();
    fs::write(chart.join("templates/account.yaml"), account.to_string()).unwrap();
    fs::write(
        chart.join("templates/controller.yaml"),
        karpenter("1.8.2", env).to_string(),
    )
    .unwrap();
    helm(
        cluster,
        &format!("install nodes --server-side=false {}", chart.display()),
    );
}

fn apply_with_status(cluster: &Cluster, objects: &[Value]) {
    for name in ["default", "amazon-cloudwatch"] {
        let namespace =
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
        let account = json!({
            "apiVersion": "v1",
            "kind": "ServiceAccount",
            "metadata": {"name": "default", "namespace": name},
        });
        cluster.apply(&list_of([namespace, account]));
    }
    cluster.apply(&list_of(objects.to_vec()));
    let with_status = list_of(
        objects
            .iter()
            .filter(|object| object["status"].is_object())
            .cloned(),
    );
    let args = [
        "apply",
        "--server-side",
        "--force-conflicts",
        "--subresource=status",
        "-f",
        "-",
    ];
    let applied = cluster.try_kubectl(&args, &with_status);
    assert!(applied.status.success(), "{applied:?}");
    cluster.kubectl(&["taint", "nodes", "--all", "node.kubernetes.io/not-ready-"]);
}

#[test]
fn a_live_cluster_is_checked_switched_and_switched_back() {
    let cluster = Cluster::new(
        ControlPlane::start_api_server(),
        env!("CARGO_BIN_EXE_joiner"),
    );
    install_karpenter(&cluster);
    apply_with_status(&cluster, &[cluster_objects(), stack()].concat());
    let values = cluster.folder().join("values.yaml");
    let live = || {
        run(
            cluster
                .joiner(&["migrate", "check", "-o", "json", "--values"])
                .arg(&values),
            "",
        )
    };

    let ran = live();
    let report = ran.json();
    assert_eq!(
        (ran.code, &report["karpenter"]["release"]),
        (0, &json!("nodes")),
        "{ran:#?}"
    );
    assert_eq!(report["cloudWatch"].as_array().unwrap().len(), 5);
    assert_eq!(
        report["repack"]["removedNodes"].as_array().unwrap().len(),
        2,
        "{report:#}"
    );
    let page = include_str!("../../../../../../docs/migrate.md").replace("\\\n", "");
    let command = page
        .lines()
        .find_map(|line| {
            line.strip_prefix("kubectl get ")?
                .strip_suffix(" > dump.yaml")
        })
        .unwrap();
    let dump = cluster.kubectl(
        &[
            &["get"][..],
            &command.split_whitespace().collect::<Vec<_>>(),
        ]
        .concat(),
    );
    assert_eq!(
        run(
            &mut joiner(&["migrate", "check", "-f", "-", "-o", "json"]),
            dump
        )
        .json(),
        report
    );

    let uids =
        || [DEPLOYMENT, ACCOUNT].map(|path| cluster.get(path).unwrap()["metadata"]["uid"].take());
    let before = uids();
    let own_values = cluster.folder().join("own-values.yaml");
    fs::write(
        &own_values,
        "{team: a, controller: {image: {repository: mirror.example/karpenter, tag: 1.8.2}}}",
    )
    .unwrap();
    let files = format!("-f {} -f {}", own_values.display(), values.display());
    helm(
        &cluster,
        &format!("upgrade nodes charts/joiner {files} {TAKE_OVER}"),
    );
    let pod = cluster.get(DEPLOYMENT).unwrap()["spec"]["template"]["spec"].take();
    let option = |flag| {
        joiner_k8s_manifests::karpenter::option(&pod["containers"][0], flag).unwrap_or_default()
    };
    let flags = [
        "cluster-name",
        "leader-election-name",
        "reserved-enis",
        "isolated-vpc",
    ];
    assert_eq!(
        (flags.map(option), &pod["serviceAccountName"]),
        (["test", "leader", "1", "true"], &json!("scaler"))
    );
    assert_eq!(
        pod["containers"][0]["image"],
        concat!("registry.invalid/joiner:", env!("CARGO_PKG_VERSION"))
    );
    assert!(
        cluster.get(ACCOUNT).unwrap()["metadata"]["annotations"]["eks.amazonaws.com/role-arn"]
            .is_string()
    );
    assert_eq!(
        (uids(), cluster.list("/apis/apps/v1/daemonsets").len()),
        (before.clone(), 4),
        "no agent is added yet"
    );

    helm(
        &cluster,
        "upgrade nodes charts/joiner --reset-then-reuse-values --set containerLogs.enabled=true",
    );
    let sets = json!(cluster.list("/apis/apps/v1/daemonsets")).to_string();
    assert!(sets.contains("\"--only=logs\""), "{sets}");
    let switched = live().json();
    assert_eq!(old_stack::messages(&switched, "crd-release"), [""; 0]);
    assert_eq!(switched["values"]["containerLogs"]["enabled"], true);
    let foreign = old_stack::messages(&switched, "foreign-values");
    assert!(foreign[0].ends_with(": team"), "{foreign:?}");
    helm(&cluster, "rollback nodes 1");
    assert_eq!(
        (
            uids(),
            live().json()["karpenter"].take(),
            cluster.claims().len()
        ),
        (before, report["karpenter"].clone(), 4)
    );

    store_an_older_version(&cluster);
    let refused = live();
    assert_eq!(
        (refused.code, &refused.json()["findings"][0]["id"]),
        (1, &json!("upgrade-first"))
    );
}

fn store_an_older_version(cluster: &Cluster) {
    let old = json!({
        "name": "v1beta1",
        "served": false,
        "storage": false,
        "schema": {"openAPIV3Schema": {"type": "object"}},
    });
    let add = json!([{"op": "add", "path": "/spec/versions/-", "value": old}]).to_string();
    cluster.kubectl(&[
        "patch",
        "crd",
        "nodepools.karpenter.sh",
        "--type=json",
        "-p",
        &add,
    ]);
    let stored = r#"{"status": {"storedVersions": ["v1beta1", "v1"]}}"#;
    cluster.kubectl(&[
        "patch",
        "crd",
        "nodepools.karpenter.sh",
        "--subresource=status",
        "--type=merge",
        "-p",
        stored,
    ]);
}
