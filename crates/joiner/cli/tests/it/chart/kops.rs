//! What Joiner brings for kOps: the chart's values, the sample class and the placeholder.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;

use joiner_testbed::{Process, eventually, free_port};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{CHART, helm, succeed};
use crate::support::{joiner, root};

/// kOps registers no other audience with IAM.
const AUDIENCE: &str = "amazonaws.com";

#[test]
fn the_controllers_token_is_one_that_kops_and_the_role_accept_and_the_crds_stay_kopss() {
    let template =
        format!("template joiner {CHART} --set=clusterName=own --values=deploy/kops/values.yaml");
    let rendered = succeed(&mut helm(Path::new("/dev/null"), &template), "").stdout;
    assert!(rendered.contains(&format!("audience: {AUDIENCE}\n")));
    assert!(rendered.contains("StaticCapacity=true"));
    assert!(!rendered.contains("name: nodepools.karpenter.sh"));

    let infra = "infra render --format=cloudformation --cluster-name=own --region=eu-west-1 \
                 --account-id=111122223333 --self-managed --oidc-issuer=https://example.com/own \
                 --only=queue,controller-role";
    let stack = succeed(&mut joiner(&Vec::from_iter(infra.split(' '))), "").stdout;
    let resources = &serde_saphyr::from_str::<Value>(&stack).unwrap()["Resources"];
    let trust = &resources["ControllerRole"]["Properties"]["AssumeRolePolicyDocument"];
    let accepted = &trust["Statement"][0]["Condition"]["StringEquals"]["example.com/own:aud"];
    assert!(accepted.as_array().unwrap().contains(&json!(AUDIENCE)));
    assert!(resources["SpotServiceLinkedRole"].is_object());
}

#[test]
fn the_sample_class_keeps_to_its_groups_subnets_and_asks_for_a_public_address() {
    let sample = fs::read_to_string(root().join("deploy/kops/nodepool.yaml")).unwrap();
    let class = &serde_saphyr::from_multiple::<Value>(&sample).unwrap()[0]["spec"];
    assert_eq!(class["associatePublicIPAddress"], true);
    assert_eq!(
        class["subnetSelectorTerms"][0]["tags"]["kops.k8s.io/instance-group/GROUP_HERE"],
        "true"
    );
}

#[test]
fn the_placeholder_passes_karpenters_probes_and_stops_when_told() {
    let folder = tempfile::tempdir().unwrap();
    let port = free_port();
    let mut command = joiner(&["placeholder", "--bind-address=127.0.0.1"]);
    command.env("HEALTH_PROBE_PORT", port.to_string());
    let mut pod = Process::spawn(&mut command, &folder.path().join("log"));
    for path in ["/healthz", "/readyz"] {
        let mut probe = eventually("the port", || TcpStream::connect(("127.0.0.1", port)).ok());
        write!(probe, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        let mut answer = String::new();
        probe.read_to_string(&mut answer).unwrap();
        assert!(answer.contains(" 200 OK"), "{answer}");
    }
    pod.signal(Signal::SIGTERM);
    assert!(eventually("it to stop", || pod.exit_status()).success());
}
