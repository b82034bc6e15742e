//! Faults in the node role's access to the cluster and to AWS, and in the cluster's add-ons.

use joiner_diagnose_preflight::*;
use joiner_model::{Effect, Taint};
use serde_json::{Value, json};

use super::*;

const BARE_ROLE: &str = "arn:aws:iam::111122223333:role/KarpenterNode";
const NODE: &str = "system:node:{{EC2PrivateDNSName}}";

fn aws_auth(arn: &str, username: &str, more_groups: &str) -> Value {
    let roles = format!(
        "- rolearn: arn:aws:iam::111122223333:role/Admin\n  username: admin\n  groups: \
         [system:masters]\n- groups:\n  - system:bootstrappers\n  - system:nodes\n{more_groups}  \
         rolearn: {arn}\n  username: {username}\n"
    );
    object(
        "ConfigMap",
        "aws-auth",
        json!({"data": {"mapRoles": roles}}),
    )
}

fn only_mapped(map: Value) -> impl FnOnce(&mut ClassFacts) {
    move |it| {
        it.account.access_entry = Ok(None);
        put(it, &[map]);
    }
}

#[test]
fn a_role_that_nothing_maps() {
    let mut facts = windows();
    only_mapped(aws_auth(
        "arn:aws:iam::444455556666:role/KarpenterNode",
        NODE,
        "",
    ))(&mut facts);
    assert_eq!(findings(&facts), ["node-access Failed A1"]);
    let fix = format!(
        "aws eks create-access-entry --cluster-name shop --principal-arn {ROLE} --type EC2_WINDOWS"
    );
    assert_eq!(result(&facts, "node-access").fix, Some(fix));

    let mut entries_only = al2023();
    eks(&mut entries_only).reads_aws_auth = false;
    expect(
        entries_only,
        only_mapped(aws_auth(BARE_ROLE, NODE, "")),
        &["node-access Failed A1"],
    );
    let broken = object(
        "ConfigMap",
        "aws-auth",
        json!({"data": {"mapRoles": "- rolearn: a\n username: b"}}),
    );
    expect(al2023(), only_mapped(broken), &["node-access Failed A1"]);
    expect(
        al2023(),
        only_mapped(object("ConfigMap", "aws-auth", json!({}))),
        &["node-access Failed A1"],
    );
}

#[test]
fn mappings_in_aws_auth() {
    let profile = "arn:aws:iam::111122223333:instance-profile/KarpenterNode";
    expect(al2023(), only_mapped(aws_auth(BARE_ROLE, NODE, "")), &[]);
    expect(
        al2023(),
        only_mapped(aws_auth(ROLE, NODE, "")),
        &["node-access Failed A2"],
    );
    expect(
        al2023(),
        only_mapped(aws_auth(profile, NODE, "")),
        &["node-access Failed A2"],
    );
    expect(
        al2023(),
        only_mapped(aws_auth(BARE_ROLE, "karpenter", "")),
        &["node-access Failed A8"],
    );
    expect(
        windows(),
        only_mapped(aws_auth(BARE_ROLE, NODE, "")),
        &["node-access Failed W6"],
    );
    expect(
        windows(),
        only_mapped(aws_auth(BARE_ROLE, NODE, "  - eks:kube-proxy-windows\n")),
        &[],
    );
    expect(
        al2023(),
        |it| put(it, &[aws_auth(ROLE, "overridden by the entry", "")]),
        &[],
    );
}

#[test]
fn aws_auth_alone_proves_a_fault_but_never_health() {
    let status = |facts: &ClassFacts| result(facts, "node-access").status;
    assert_eq!(
        status(&offline(al2023(), &[aws_auth(ROLE, NODE, "")])),
        CheckStatus::Failed
    );
    assert_eq!(
        status(&offline(al2023(), &[aws_auth(BARE_ROLE, NODE, "")])),
        CheckStatus::NotChecked
    );
    let mut facts = al2023();
    facts.account.access_entry = Err(UnknownFact::denied("eks:DescribeAccessEntry"));
    for (arn, wanted) in [
        (ROLE, CheckStatus::Warning),
        (BARE_ROLE, CheckStatus::NotChecked),
    ] {
        put(&mut facts, &[aws_auth(arn, NODE, "")]);
        assert_eq!(status(&facts), wanted);
    }
    facts.account.access_entry = Ok(None);
    facts.cluster.insert(
        ObjectQuery::ALL[0],
        Err(UnknownFact::denied("list configmaps")),
    );
    assert_eq!(status(&facts), CheckStatus::NotChecked);
}

#[test]
fn access_entries() {
    expect(
        al2023(),
        |it| role(&mut it.account).created = day("2026-02-01"),
        &["node-access Failed A3"],
    );
    expect(
        al2023(),
        |it| entry(it).kind = "STANDARD".into(),
        &["node-access Failed A8"],
    );
    expect(
        windows(),
        |it| entry(it).kind = "EC2_LINUX".into(),
        &["node-access Failed W6"],
    );
}

fn without_policy(index: usize) -> impl FnOnce(&mut ClassFacts) {
    move |it| {
        drop(
            known(&mut role(&mut it.account).policies)
                .documents
                .remove(index),
        )
    }
}

#[test]
fn rights_that_the_role_lacks() {
    expect(al2023(), without_policy(0), &["image-pull Failed R2"]);
    expect(al2023(), without_policy(1), &["cni Failed R1"]);
    expect(al2023(), without_policy(2), &["node-logs Warning"]);
    expect(windows(), without_policy(2), &["node-logs Failed"]);
    let bounded = |it: &mut ClassFacts| {
        known(&mut role(&mut it.account).policies).boundary = Some(allow(&["ec2:*", "logs:*"]))
    };
    expect(al2023(), bounded, &["image-pull Failed R2"]);

    let mut irsa = al2023();
    let mut pod_identity = al2023();
    let annotated = json!({
        "metadata": {
            "annotations": {"eks.amazonaws.com/role-arn": "arn:aws:iam::111122223333:role/cni"},
        },
    });
    put(
        &mut irsa,
        &[object("ServiceAccount", "aws-node", annotated)],
    );
    pod_identity.account.cni_has_pod_identity = Ok(true);
    expect(irsa, without_policy(1), &[]);
    expect(pod_identity, without_policy(1), &[]);
}

#[test]
fn add_ons_that_are_missing() {
    let logs = daemon_set("fluent-bit", "/var/log", json!([{"operator": "Exists"}]));
    expect(
        al2023(),
        |it| put(it, std::slice::from_ref(&logs)),
        &["cni Failed R1"],
    );
    assert_eq!(
        result(&offline(al2023(), &[logs]), "cni").status,
        CheckStatus::NotChecked
    );
    let off = object(
        "ConfigMap",
        "amazon-vpc-cni",
        json!({"data": {"enable-windows-ipam": "false"}}),
    );
    expect(
        windows(),
        |it| put(it, std::slice::from_ref(&off)),
        &["windows-ipam Failed W7"],
    );
    assert_eq!(
        result(&offline(windows(), &[off]), "windows-ipam").status,
        CheckStatus::Failed
    );
}

#[test]
fn taints_that_nothing_lifts_or_tolerates() {
    let mut facts = al2023();
    pool(&mut facts).template.startup_taints.push(Taint::new(
        "node.cilium.io/agent-not-ready",
        Effect::NoExecute,
    ));
    let cilium = |tolerations| [daemon_set("cilium", "/opt/cni/bin", tolerations)];
    expect(facts.clone(), |_| {}, &["startup-taints Warning R5"]);
    expect(
        facts.clone(),
        |it| put(it, &cilium(json!([{"operator": "Exists"}]))),
        &[],
    );
    let narrow = json!([{"operator": "Exists", "effect": "NoSchedule"}]);
    expect(
        facts,
        |it| put(it, &cilium(narrow)),
        &["cni Failed R1", "startup-taints Warning R5"],
    );
}

#[test]
fn a_webhook_that_can_refuse_every_pod() {
    let configuration = |selector: Value| {
        let rules =
            json!([{"apiGroups": [""], "operations": ["CREATE", "UPDATE"], "resources": ["pods"]}]);
        let webhook = json!({
            "clientConfig": {"service": {"name": "policy"}},
            "failurePolicy": "Fail",
            "rules": rules,
            "namespaceSelector": selector,
            "objectSelector": {},
        });
        [object(
            "ValidatingWebhookConfiguration",
            "policy",
            json!({"webhooks": [webhook]}),
        )]
    };
    expect(
        al2023(),
        |it| put(it, &configuration(json!({}))),
        &["webhooks Warning R4"],
    );
    expect(
        al2023(),
        |it| put(it, &configuration(json!({"matchLabels": {"policy": "on"}}))),
        &[],
    );
}
