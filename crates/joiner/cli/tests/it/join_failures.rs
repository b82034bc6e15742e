//! A Windows node whose role is not mapped, on the real control plane and moto. Its kubelet's lines
//! are synthetic.

use std::time::Instant;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use joiner_testbed::aws::StrictAws;
use joiner_testbed::boot::BootingInstance;
use joiner_testbed::{Cluster, eventually, until};
use serde_json::{Value, json};

use crate::aws::{controller, instance_id, windows_objects};
use crate::running::{self, list_of, name};
use crate::support::{Ran, joiner, run};

const KUBELET: &str = r#"I0101 10:04:01.120000    4120 server.go:487] "Kubelet version" kubeletVersion="v1.34.1-eks-113cf36"
I0101 10:04:02.310000    4120 server.go:1264] "Started kubelet"
E0101 10:04:02.320000    4120 kubelet.go:1491] "Image garbage collection failed once" err="invalid capacity 0 on image filesystem"
I0101 10:04:02.500000    4120 kubelet_node_status.go:73] "Attempting to register node" node="ip-10-0-16-4.ec2.internal"
E0101 10:04:02.740000    4120 kubelet_node_status.go:96] "Unable to register node with API server" err="Unauthorized" node="ip-10-0-16-4.ec2.internal"
E0101 10:04:07.000000    4120 kubelet.go:2900] "Container runtime network not ready" networkReady="cni plugin not initialized"
"#;
const PROOF: &str = r#""Unable to register node with API server" err="Unauthorized""#;
const REQUEST: &str = "-----BEGIN CERTIFICATE REQUEST-----
MIGyMGYCAQAwMzEVMBMGA1UECgwMc3lzdGVtOm5vZGVzMRowGAYDVQQDDBFzeXN0
ZW06bm9kZTpvdGhlcjAqMAUGAytlcAMhAFtHB3Uz5KgRQ3rFajcLTgE7V1S33Nz1
7Y46Gbk1jLruoAAwBQYDK2VwA0EA4oRetc3IozZykeHbjUOpT9ehYLfIVVC0mKkk
NAbBV/hmPx42XIwugsEu+lHS6KMTv9UOQ9olniq9zupMpUv1Dg==
-----END CERTIFICATE REQUEST-----
";

fn diagnose(cluster: &Cluster, strict: &StrictAws, args: &[&str]) -> Ran {
    run(
        cluster
            .joiner(&[&["diagnose"], args].concat())
            .env("AWS_ENDPOINT_URL", strict.endpoint()),
        "",
    )
}

fn cause_ids(ran: &Ran) -> Vec<Value> {
    ran.json()["causes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|cause| cause["id"].clone())
        .collect()
}

/// Runs the user data that the instance was launched with, until its shipper has sent the kubelet's
/// lines.
fn boot(strict: &StrictAws, id: &str) {
    let attribute = strict.ask_moto(
        "DescribeInstanceAttribute",
        &[("InstanceId", id), ("Attribute", "userData")],
    );
    let data = String::from_utf8(
        BASE64_STANDARD
            .decode(attribute["userData"]["value"].as_str().unwrap())
            .unwrap(),
    )
    .unwrap();
    let machine = BootingInstance::new(true, id, &strict.moto().endpoint());
    machine.append("journal/kubelet", KUBELET);
    assert!(
        machine
            .run(
                &data
                    .replace("<powershell>", "")
                    .replace("</powershell>", "")
            )
            .status
            .success()
    );
    until("the boot logs", || {
        machine
            .calls()
            .iter()
            .any(|call| call.action == "PutLogEvents")
    });
}

#[test]
fn an_unmapped_windows_role_is_named_and_its_evidence_outlives_the_instance() {
    let cluster = running::start();
    let strict = StrictAws::with_moto(&[]);
    strict.create_role("node");
    let mut objects = windows_objects();
    objects[0]["metadata"]["annotations"] =
        json!({"joiner.sh/boot-logs": "true", "joiner.sh/boot-logs-for": "3m"});
    cluster.apply(&list_of(objects));
    let controller = controller(&cluster, &strict, &[]);
    let claim = eventually("a launch", || {
        cluster
            .claims()
            .into_iter()
            .find(|claim| instance_id(claim).is_some())
    });
    let id = instance_id(&claim).unwrap();
    let claim = name(&claim);
    let launched = Instant::now();
    boot(&strict, id);

    let booting = diagnose(&cluster, &strict, &[claim, "-o", "json"]);
    assert_eq!(
        (
            booting.code,
            cause_ids(&booting),
            &booting.json()["recorded"]
        ),
        (1, vec![json!("A1")], &Value::Null)
    );

    // The NodeClaim counts as late after a fifth of this timeout, which has just passed.
    let timeout = format!("{}s", 5 * launched.elapsed().as_secs().max(10));
    let settings = json!({
        "windows-join-timeout": timeout,
        "join-backoff-after": "1",
        "keep-failed-machines": "1",
    });
    cluster.apply(
        &json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "joiner-settings"},
            "data": settings,
        })
        .to_string(),
    );
    let verdict = eventually("the verdict on the claim", || {
        let stored = cluster
            .claims()
            .into_iter()
            .find(|stored| name(stored) == claim)?;
        let conditions = stored["status"]["conditions"].as_array()?;
        conditions
            .iter()
            .find(|it| it["type"] == "JoinFailed" && it["status"] == "True")
            .cloned()
    });
    assert!(
        verdict["reason"] == "A1" && verdict["message"].as_str().unwrap().contains(PROOF),
        "{verdict}"
    );
    let state = || {
        let found = strict.ask_moto("DescribeInstances", &[("InstanceId.1", id)]);
        found["reservationSet"][0]["instancesSet"][0]["instanceState"]["name"].clone()
    };
    assert_eq!(state(), "running");
    assert_eq!(controller.metric("joiner_failed_machines_kept"), 1.0);
    cluster.kubectl(&["annotate", "nodeclaim", claim, "joiner.sh/kept-until-"]);
    until("the claim and its instance to go", || {
        cluster.claims().is_empty() && state() == "terminated"
    });

    assert!(
        controller
            .log()
            .contains("its node cannot join, for cause A1")
    );
    let metrics = controller.metrics();
    let of_a1 = |name: &str| {
        metrics
            .lines()
            .any(|line| line.starts_with(name) && line.contains(r#"cause="A1""#))
    };
    assert!(
        of_a1("joiner_join_failures_total") && of_a1("joiner_nodeclass_backed_off"),
        "{metrics}"
    );
    assert!(
        cluster
            .kubectl(&["get", "events", "--field-selector=reason=JoinFailed"])
            .contains("A1: ")
    );
    assert_eq!(strict.instances().len(), 1, "nothing more is bought");
    drop(controller);

    for named in [claim, id] {
        let shown = diagnose(&cluster, &strict, &[named]);
        println!("{}", shown.stdout);
        assert!(
            shown.code == 1
                && [PROOF, "A1 (certain)", claim, id]
                    .iter()
                    .all(|it| shown.stdout.contains(it)),
            "{shown:#?}"
        );
    }
    let summary = diagnose(&cluster, &strict, &["-o", "json"]).json();
    let zone = json!({"name": "us-east-1b", "joined": 0, "failed": 1, "causes": {"A1": 1}});
    assert_eq!(
        (&summary["zones"][0], &summary["recent"][0]["claim"]),
        (&zone, &json!(claim))
    );
    println!("{}", diagnose(&cluster, &strict, &[]).stdout);

    // The diagnosis is the same from CloudWatch's whole log and from the controller's record alone.
    let bundle = cluster.folder().join("evidence.tar.gz");
    for _ in 0..2 {
        diagnose(
            &cluster,
            &strict,
            &[claim, "--bundle", bundle.to_str().unwrap()],
        );
        let read = run(joiner(&["diagnose", "-o", "json", "-f"]).arg(&bundle), "");
        assert!(
            cause_ids(&read) == ["A1"] && read.stdout.contains("Unable to register node"),
            "{read:#?}"
        );
        strict.deny("logs:GetLogEvents");
    }
    for unknown in ["windows-zzzzz", "i-0000000000000dead"] {
        assert_eq!(diagnose(&cluster, &strict, &[unknown]).code, 2);
    }
    events_and_csrs_speak_for_a_node_of_a_group(&cluster, &strict);
}

fn events_and_csrs_speak_for_a_node_of_a_group(cluster: &Cluster, strict: &StrictAws) {
    let id = "i-0000000000000beef";
    let event = |host: &str, message: &str| {
        json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": host, "namespace": "kube-system"},
            "involvedObject": {"kind": "Pod", "namespace": "kube-system", "name": "aws-node"},
            "source": {"host": host},
            "type": "Warning",
            "reason": "Failed",
            "message": message,
        })
    };
    cluster.apply(&list_of([
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": "other"},
            "spec": {"providerID": format!("aws:///z/{id}")},
        }),
        event(
            "other",
            "Failed to pull image: pull access denied, no basic auth credentials",
        ),
        event("third", "failed to get sandbox image"),
    ]));
    assert_eq!(
        cause_ids(&diagnose(cluster, strict, &[id, "-o", "json"])),
        ["R2"]
    );

    let spec = json!({
        "request": BASE64_STANDARD.encode(REQUEST),
        "signerName": "kubernetes.io/kubelet-serving",
        "usages": ["server auth"],
    });
    let request = json!({
        "apiVersion": "certificates.k8s.io/v1",
        "kind": "CertificateSigningRequest",
        "metadata": {"name": "csr-1"},
        "spec": spec,
    });
    let create = [
        "create",
        "-f-",
        &format!("--as=admin:{id}"),
        "--as-group=system:masters",
    ];
    assert!(
        cluster
            .try_kubectl(&create, &request.to_string())
            .status
            .success()
    );
    assert_eq!(
        cause_ids(&diagnose(cluster, strict, &[id, "-o", "json"]))[0],
        "A8"
    );
}

#[test]
fn the_shipper_is_printed_for_custom_user_data() {
    let print = |args: &[&str]| {
        run(
            &mut joiner(&[&["boot-logs", "--cluster-name"], args].concat()),
            "",
        )
    };
    let linux = print(&["prod.example.com", "--for", "1h"]).stdout;
    assert!(
        linux.starts_with("#!/bin/bash\n")
            && linux.contains("/aws/containerinsights/prod.example.com/boot 3600")
    );
    assert!(
        print(&["prod", "--os", "windows"])
            .stdout
            .contains("Get-WinEvent")
    );
    assert_eq!(print(&["$(id)"]).code, 2);
}
