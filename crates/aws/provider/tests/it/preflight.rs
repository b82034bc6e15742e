//! Tests how the facts for preflight checks are gathered. What the checks make of them is tested in
//! `joiner-diagnose-preflight`.

use std::collections::BTreeSet;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use joiner_aws_infra::{ClusterLocation, InfraResource, Options, describe};
use joiner_aws_provider::Requester;
use joiner_diagnose_preflight::{ClusterFacts, ObjectQuery, check_class, check_queue};
use joiner_model::preflight::{CheckResult, CheckStatus, PreflightSubject};
use joiner_model::{NodeClass, NodePool};
use joiner_testbed::aws::{CLUSTER, Fault, Reply, allows, items};
use serde_json::{Value, json};

use crate::support::*;

const PERSON: Requester = Requester::Person {
    controller_role: None,
};

fn subject(class: NodeClass) -> PreflightSubject {
    PreflightSubject {
        class: Arc::new(class),
        pools: vec![Arc::new(NodePool::default())],
        ..PreflightSubject::default()
    }
}

fn with_role(changes: Value) -> NodeClass {
    let mut class = class(changes);
    class.spec.instance_profile = None;
    class.spec.role = Some("node".into());
    class
}

async fn results(account: &Account, class: &NodeClass) -> Vec<CheckResult> {
    let mut cluster = ClusterFacts::default();
    for query in ObjectQuery::ALL {
        let cni = json!({"kind": "DaemonSet", "metadata": {"name": "aws-node"}});
        cluster.insert(query, Ok(Vec::from_iter(query.holds(&cni).then_some(cni))));
    }
    check_class(
        &account
            .aws
            .class_facts(&subject(class.clone()), cluster, &PERSON)
            .await,
    )
}

#[track_caller]
fn assert_findings(results: Vec<CheckResult>, wanted: &[&str]) {
    let found: Vec<_> = results
        .into_iter()
        .filter(|result| result.status != CheckStatus::Passed)
        .collect();
    let show = |it: &CheckResult| match &it.permission {
        Some(permission) => format!("{} needs {permission}", it.check),
        None => format!("{} {:?} {}", it.check, it.status, it.causes.concat())
            .trim_end()
            .to_owned(),
    };
    assert_eq!(
        found.iter().map(show).collect::<Vec<_>>(),
        wanted,
        "{found:#?}"
    );
}

fn policy(actions: &[&str]) -> String {
    json!({
        "Version": "2012-10-17",
        "Statement": [{"Effect": "Allow", "Action": actions, "Resource": "*"}],
    })
    .to_string()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// The cases run one after the other, because they share a moto.
#[tokio::test]
async fn an_account_is_mended_and_broken_step_by_step() {
    let account = Account::with_moto();
    let class = with_role(json!({}));
    let pem = BASE64_STANDARD
        .encode("-----BEGIN CERTIFICATE-----\nMIIDBTCC\n-----END CERTIFICATE-----\n");
    account
        .strict
        .edit_cluster(|cluster| cluster["certificateAuthority"]["data"] = pem.into());
    mend_the_role(&account, &class).await;
    let changes = account.strict.requests().into_iter().filter(|request| {
        !request.is_dry_run()
            && !["Describe", "Get", "List"]
                .iter()
                .any(|verb| request.name().starts_with(verb))
    });
    assert_eq!(
        (changes.count(), account.strict.templates().len()),
        (0, 0),
        "doctor only reads"
    );
    deny_each_read(&account, &class).await;
    disable_a_key(&account).await;
    feed_a_queue(&account).await;
    the_controllers_policy_allows_its_checks(&account, &class).await;
    break_the_network(&account, &class).await;
}

async fn mend_the_role(account: &Account, class: &NodeClass) {
    let bare = [
        "spot-role Failed L4",
        "node-access Failed A1",
        "image-pull Failed R2",
        "cni Failed R1",
        "node-logs Warning",
    ];
    assert_findings(results(account, class).await, &bare);
    let mut missing = class.clone();
    missing.spec.role = Some("typo".into());
    assert!(
        results(account, &missing)
            .await
            .iter()
            .any(|it| it.status == CheckStatus::Failed && it.causes == ["L6"])
    );

    let strict = &account.strict;
    strict.ask_iam(
        "CreateServiceLinkedRole",
        &[("AWSServiceName", "spot.amazonaws.com")],
    );
    strict.create_access_entry("node", "EC2_LINUX");
    let made = strict.ask_iam(
        "CreatePolicy",
        &[
            ("PolicyName", "pull"),
            ("PolicyDocument", &policy(&["ecr:*", "ec2:*"])),
        ],
    );
    strict.ask_iam(
        "AttachRolePolicy",
        &[
            ("RoleName", "node"),
            (
                "PolicyArn",
                text(&made["CreatePolicyResult"]["Policy"]["Arn"]),
            ),
        ],
    );
    strict.ask_iam(
        "PutRolePolicy",
        &[
            ("RoleName", "node"),
            ("PolicyName", "logs"),
            ("PolicyDocument", &policy(&["logs:*"])),
        ],
    );
    assert_findings(results(account, class).await, &[]);
    let template = strict
        .requests_for("ec2:CreateLaunchTemplate")
        .pop()
        .unwrap()
        .params;
    assert_eq!(
        template.get("LaunchTemplateData.MetadataOptions.InstanceMetadataTags"),
        "disabled"
    );
}

async fn deny_each_read(account: &Account, class: &NodeClass) {
    // No route leads through a NAT gateway yet.
    for action in account
        .strict
        .counts()
        .into_keys()
        .filter(|action| action != "ec2:DescribeNatGateways")
    {
        let denied = action.clone();
        account.strict.intercept(move |request| {
            (request.action == denied).then(|| Fault::Answer(Reply::denied(request)))
        });
        let found = results(account, class).await;
        account.strict.stop_intercepting();
        assert_eq!(
            found.iter().find(|result| result.fix.is_some()),
            None,
            "{action} is denied"
        );
        let named: BTreeSet<_> = found
            .iter()
            .filter_map(|result| result.permission.as_ref())
            .collect();
        assert_eq!(named, BTreeSet::from([&action]));
    }
}

async fn disable_a_key(account: &Account) {
    let key = account.strict.ask_json("kms", "CreateKey", &json!({}))["KeyMetadata"]["Arn"].take();
    let class = |key: &Value| {
        with_role(
            json!({"blockDeviceMappings": [{"deviceName": "/dev/xvdb", "ebs": {"kmsKeyID": key}}]}),
        )
    };
    assert_findings(
        results(account, &class(&key)).await,
        &["ebs-key NotChecked L8"],
    );
    let requester = Requester::Person {
        controller_role: Some("other".into()),
    };
    let facts = account
        .aws
        .class_facts(&subject(class(&key)), ClusterFacts::default(), &requester)
        .await;
    assert!(
        check_class(&facts)
            .iter()
            .any(|it| it.status == CheckStatus::Warning && it.causes == ["L8"])
    );
    account
        .strict
        .ask_json("kms", "DisableKey", &json!({"KeyId": key}));
    assert_findings(results(account, &class(&key)).await, &["ebs-key Failed L8"]);
    assert_findings(
        results(account, &class(&json!("alias/typo"))).await,
        &["ebs-key Failed L8"],
    );
}

async fn feed_a_queue(account: &Account) {
    let status =
        async || check_queue(Ok(Some("events")), &account.aws.queue_facts("events").await).status;
    assert_eq!(status().await, CheckStatus::Failed);
    let strict = &account.strict;
    let arn = "arn:aws:sqs:us-east-1:123456789012:events";
    let statement = json!({
        "Effect": "Allow",
        "Principal": {"Service": "events.amazonaws.com"},
        "Action": "sqs:SendMessage",
        "Resource": arn,
    });
    let policy = json!({"Version": "2012-10-17", "Statement": [statement]}).to_string();
    strict.ask_json(
        "sqs",
        "CreateQueue",
        &json!({"QueueName": "events", "Attributes": {"Policy": policy}}),
    );
    assert_eq!(status().await, CheckStatus::Failed);
    let pattern = json!({"source": ["aws.ec2", "aws.health"]}).to_string();
    strict.ask_json(
        "events",
        "PutRule",
        &json!({"Name": "all", "EventPattern": pattern}),
    );
    strict.ask_json(
        "events",
        "PutTargets",
        &json!({"Rule": "all", "Targets": [{"Id": "1", "Arn": arn}]}),
    );
    assert_eq!(status().await, CheckStatus::Passed);
    strict.deny("events:DescribeRule");
    assert_eq!(status().await, CheckStatus::NotChecked);
    strict.stop_intercepting();
}

async fn the_controllers_policy_allows_its_checks(account: &Account, class: &NodeClass) {
    let ready = account.ready(class.clone()).await;
    results(account, &ready).await;
    assert!(
        account
            .strict
            .requests()
            .last()
            .is_some_and(|it| it.action == "ec2:CreateFleet" && it.is_dry_run())
    );

    let resources = describe(
        ClusterLocation::new(CLUSTER, REGION, "123456789012").unwrap(),
        Options::default(),
    )
    .unwrap()
    .resources;
    let of_role = |resource| {
        if let InfraResource::Role(mut role) = resource {
            role.inline_policies.remove("controller")
        } else {
            None
        }
    };
    let policy = resources.into_iter().find_map(of_role).unwrap();
    let before = account.strict.requests().len();
    let subject = subject(ready);
    let (first, second) = tokio::join!(
        account.aws.preflight(&subject),
        account.aws.preflight(&subject)
    );
    let made = account.strict.requests().split_off(before);
    assert_eq!(
        (
            first,
            made.iter()
                .filter(|request| request.action == "iam:GetRole")
                .count()
        ),
        (second, 1)
    );
    assert_eq!(
        made.iter()
            .flat_map(|request| &request.accesses)
            .find(|access| !allows(&policy, access)),
        None
    );
}

async fn break_the_network(account: &Account, class: &NodeClass) {
    let ask = |action, params: &[(&str, &str)]| account.strict.ask_moto(action, params);
    let config = account
        .strict
        .edit_cluster(|cluster| cluster["resourcesVpcConfig"].clone());
    let vpc = text(&config["vpcId"]);
    let subnet = text(&config["subnetIds"][0]);

    // The first subnet moves behind a NAT gateway, which the public endpoint does not know.
    let table = ask("CreateRouteTable", &[("VpcId", vpc)])["routeTable"]["routeTableId"].take();
    ask(
        "AssociateRouteTable",
        &[("RouteTableId", text(&table)), ("SubnetId", subnet)],
    );
    let no_way_out = ["ec2-path Failed B4", "ecr-path Failed R1"];
    assert_findings(results(account, class).await, &no_way_out);
    let address = ask("AllocateAddress", &[("Domain", "vpc")]);
    let home = [
        ("SubnetId", text(&config["subnetIds"][1])),
        ("AllocationId", text(&address["allocationId"])),
    ];
    let nat = ask("CreateNatGateway", &home)["natGateway"]["natGatewayId"].take();
    ask(
        "CreateRoute",
        &[
            ("RouteTableId", text(&table)),
            ("DestinationCidrBlock", "0.0.0.0/0"),
            ("NatGatewayId", text(&nat)),
        ],
    );
    assert_findings(results(account, class).await, &[]);
    account.strict.deny("ec2:DescribeNatGateways");
    let open = [
        "ec2-path needs ec2:DescribeNatGateways",
        "ecr-path needs ec2:DescribeNatGateways",
    ];
    assert_findings(results(account, class).await, &open);
    account.strict.stop_intercepting();
    account.strict.edit_cluster(|cluster| {
        cluster["resourcesVpcConfig"]["endpointPrivateAccess"] = false.into();
        cluster["resourcesVpcConfig"]["publicAccessCidrs"] = json!(["198.51.100.0/24"]);
    });
    let found = results(account, class).await;
    assert!(
        found
            .iter()
            .any(|result| result.message.contains(text(&address["publicIp"]))),
        "{found:#?}"
    );
    assert_findings(found, &["api-path Failed K5"]);
    account
        .strict
        .edit_cluster(|cluster| cluster["resourcesVpcConfig"] = config.clone());

    // An endpoint takes over from the NAT gateway, and its group admits nobody.
    let closed = ask(
        "CreateSecurityGroup",
        &[
            ("VpcId", vpc),
            ("GroupName", "closed"),
            ("GroupDescription", "Closed"),
        ],
    );
    let endpoint = [
        ("VpcId", vpc),
        ("VpcEndpointType", "Interface"),
        ("ServiceName", "com.amazonaws.us-east-1.ec2"),
        ("PrivateDnsEnabled", "true"),
        ("SubnetId.1", subnet),
        ("SecurityGroupId.1", text(&closed["groupId"])),
    ];
    ask("CreateVpcEndpoint", &endpoint);
    assert_findings(results(account, class).await, &no_way_out[..1]);

    let acls = ask(
        "DescribeNetworkAcls",
        &[("Filter.1.Name", "vpc-id"), ("Filter.1.Value.1", vpc)],
    );
    let entry = [
        (
            "NetworkAclId",
            text(&items(&acls["networkAclSet"])[0]["networkAclId"]),
        ),
        ("RuleNumber", "10"),
        ("Protocol", "6"),
        ("RuleAction", "deny"),
        ("Egress", "true"),
        ("CidrBlock", "0.0.0.0/0"),
        ("PortRange.From", "443"),
        ("PortRange.To", "443"),
    ];
    ask("CreateNetworkAclEntry", &entry);
    ask(
        "ModifyVpcAttribute",
        &[("VpcId", vpc), ("EnableDnsHostnames.Value", "false")],
    );
    assert_findings(
        results(account, class).await,
        &[
            "vpc-dns Failed A7",
            no_way_out[0],
            "api-path Failed K5",
            no_way_out[1],
        ],
    );
}
