//! Tests of the controller as a process: its flags, probes, Lease and RBAC permissions.

use joiner_testbed::{Cluster, ControlPlane, eventually, until};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::running::{self, *};
use crate::support::{joiner, run};

#[test]
fn bad_settings_are_refused_by_name() {
    let refusal = |args: &[&str], variables: &[(&str, &str)]| {
        let ran = run(
            joiner(&["controller", "--bind-address=127.0.0.1"])
                .args(args)
                .envs(variables.iter().copied()),
            "",
        );
        assert_eq!(ran.code, 2, "{ran:?}");
        ran.stderr
    };
    let simulated = [
        "--cloud=simulated",
        "--memory-limit",
        "-1",
        "--enable-profiling",
    ];
    assert!(refusal(&[], &[("CLUSTER_NAME", "")]).contains("--cluster-name"));
    assert!(refusal(&simulated, &[("KUBE_CLIENT_QPS", "0")]).contains("--kube-client-qps"));
    assert!(
        refusal(&simulated, &[("AMI_REFRESH_INTERVAL", "0s")]).contains("--ami-refresh-interval")
    );
    assert!(refusal(&simulated, &[("LOG_LEVEL", "loud")]).contains("--log-level"));
    assert!(refusal(&simulated, &[]).contains("no usable kubeconfig"));
    let broken = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&broken, "users:\n- user:\n    token: s3cret: [\n").unwrap();
    let message = refusal(
        &simulated,
        &[("KUBECONFIG", broken.path().to_str().unwrap())],
    );
    assert!(
        message.contains("line 3") && !message.contains("s3cret"),
        "{message}"
    );
    let message = refusal(
        &simulated,
        &[("NOTIFICATION_WEBHOOK", "ftp://127.0.0.1/s3cret")],
    );
    assert!(
        message.contains("--notification-webhook") && !message.contains("s3cret"),
        "{message}"
    );
}

#[test]
fn a_frozen_leader_is_replaced_and_does_nothing_when_it_wakes() {
    let cluster = running::start();
    cluster.apply(&list_of([
        node_class(),
        pool(4),
        deployment("web", 1, "3", "1Gi"),
    ]));
    let mut first = cluster.simulated(&["--simulated-boot=1s"]);
    until("the first pod to run", || cluster.is_settled_with(1));
    let mut second = cluster.simulated(&["--simulated-boot=1s"]);
    second.wait_until_ready();
    assert!(first.leads() && !second.leads());

    first.signal(Signal::SIGSTOP);
    cluster.kubectl(&["scale", "deployment", "web", "--replicas=2"]);
    until("the second controller to lead", || second.leads());
    first.signal(Signal::SIGCONT);
    assert_eq!(
        eventually("the first controller to end", || first.exit_status()).code(),
        Some(3)
    );
    until("both pods to run", || cluster.is_settled_with(2));
    assert_eq!(cluster.machines().len(), 2);

    assert!(second.terminate().success());
    let lease = cluster
        .get("/apis/coordination.k8s.io/v1/namespaces/default/leases/karpenter-leader-election")
        .unwrap();
    assert_eq!(lease["spec"]["holderIdentity"], "");
}

#[test]
fn readiness_waits_for_the_crds_but_not_for_kinds_that_karpenter_may_not_read() {
    let cluster = Cluster::new(
        ControlPlane::start_api_server(),
        env!("CARGO_BIN_EXE_joiner"),
    );
    cluster.kubectl(&["delete", "crd", "nodepools.karpenter.sh"]);
    let read = |group: &str, resources: &[&str]| {
        json!({
            "apiGroups": [group],
            "resources": resources,
            "verbs": ["get", "list", "watch"],
        })
    };
    let rules = json!([
        read("karpenter.sh", &["nodepools", "nodeclaims"]),
        read("karpenter.k8s.aws", &["ec2nodeclasses"]),
        read(
            "",
            &[
                "pods",
                "nodes",
                "persistentvolumes",
                "persistentvolumeclaims",
                "namespaces"
            ]
        ),
        read(
            "storage.k8s.io",
            &["storageclasses", "csinodes", "volumeattachments"]
        ),
        read(
            "apps",
            &["daemonsets", "deployments", "replicasets", "statefulsets"]
        ),
        read("policy", &["poddisruptionbudgets"]),
    ]);
    let controller = cluster.simulated(&[
        "--kubeconfig",
        cluster.account("stock", rules).to_str().unwrap(),
    ]);

    until("all else to be listed", || {
        controller.probe("/readyz") == Some((503, "not listed yet: NodePool".into()))
    });
    assert_eq!(controller.probe("/healthz"), Some((200, "ok".into())));
    assert_eq!(controller.metric("karpenter_cluster_state_synced"), 0.0);
    until("the advice", || {
        controller.log().contains("joiner crds | kubectl apply")
    });

    cluster.install_crds(&run(&mut joiner(&["crds"]), "").stdout);
    controller.wait_until_ready();
    // A new leader lists NodeClaims once more.
    until("the state to be synced", || {
        controller.metric("karpenter_cluster_state_synced") == 1.0
    });
    assert!(
        controller
            .log()
            .contains("RBAC does not allow pods/binding")
    );
}

#[test]
fn the_simulated_cloud_keeps_off_real_nodes_and_a_damaged_state() {
    let cluster = Cluster::new(
        ControlPlane::start_api_server(),
        env!("CARGO_BIN_EXE_joiner"),
    );
    std::fs::write(cluster.state_file(), "{\"version\": 1, \"machines\": ").unwrap();
    let state = format!("--simulated-state={}", cluster.state_file().display());
    let ran = run(
        &mut cluster.controller_command(&["--cloud=simulated", &state]),
        "",
    );
    assert!(
        ran.code == 2 && ran.stderr.contains("simulated.json") && ran.stderr.contains("damaged"),
        "{ran:?}"
    );

    let metadata = json!({"name": "prod-1", "labels": {"karpenter.sh/nodepool": "default"}});
    let status = json!({"nodeInfo": {"containerRuntimeVersion": "containerd://2.1.4"}});
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status});
    assert!(
        cluster
            .try_kubectl(&["create", "-f", "-"], &node.to_string())
            .status
            .success()
    );
    let ran = run(&mut cluster.controller_command(&["--cloud=simulated"]), "");
    assert!(
        ran.code == 2 && ran.stderr.contains("node prod-1 is real"),
        "{ran:?}"
    );
}
