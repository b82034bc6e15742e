//! Faults that make EC2 refuse the launch.

use joiner_diagnose_preflight::*;
use joiner_model::cloud::{CloudError, ErrorKind};
use joiner_model::{Condition, ConditionType, Requirement, keys};
use serde_json::{Value, json};

use super::*;

#[test]
fn full_subnets_and_foreign_groups() {
    let free = |counts: [i64; 2]| {
        move |it: &mut ClassFacts| {
            known(&mut it.account.network.subnets)
                .iter_mut()
                .zip(counts)
                .for_each(|(one, free)| one.free_addresses = free)
        }
    };
    expect(al2023(), free([0, 0]), &["subnets Failed L3"]);
    expect(al2023(), free([0, 900]), &["subnets Warning L3"]);
    expect(al2023(), free([5, 900]), &["subnets Warning R7"]);
    expect(
        al2023(),
        |it| known(&mut it.account.network.groups)[0].vpc = "vpc-2".into(),
        &["security-groups Failed L10"],
    );
}

#[test]
fn the_spot_role_matters_only_to_pools_that_allow_spot() {
    let mut facts = al2023();
    facts.account.has_spot_role = Ok(false);
    expect(facts.clone(), |_| {}, &["spot-role Failed L4"]);
    expect(
        facts,
        |it| {
            pool(it)
                .template
                .requirements
                .push(Requirement::equals(keys::CAPACITY_TYPE, "on-demand"))
        },
        &[],
    );
}

fn refused(kind: ErrorKind, code: &str, message: &str) -> impl FnOnce(&mut ClassFacts) {
    let error = CloudError::new(kind, code, message);
    |it| {
        it.account.dry_runs = Ok(vec![
            ("ec2:CreateFleet", Ok(())),
            ("ec2:RunInstances", Err(error)),
        ])
    }
}

#[test]
fn a_denied_dry_run_fails_only_if_it_binds_the_controller() {
    let denied = |why| refused(ErrorKind::Denied, "UnauthorizedOperation", why);
    let by_policy =
        "not authorized to perform: ec2:RunInstances because no identity-based policy allows it";
    let mut as_controller = al2023();
    as_controller.account.is_controller = true;
    expect(al2023(), denied(by_policy), &["dry-runs NotChecked"]);
    expect(as_controller, denied(by_policy), &["dry-runs Failed L5"]);
    expect(
        al2023(),
        denied("with an explicit deny in a service control policy"),
        &["dry-runs Failed L5"],
    );
    let kind = ConditionType::ValidationSucceeded.to_string();
    let reason = "CreateFleetAuthCheckFailed".to_owned();
    let reported = Condition {
        kind,
        reason,
        status: Some(false),
        ..Condition::default()
    };
    expect(
        al2023(),
        |it| class(it).status.conditions.set(reported),
        &["dry-runs Failed L5"],
    );
}

#[test]
fn other_refusals_name_their_cause() {
    for (message, wanted) in [
        (
            "Value (x) for parameter iamInstanceProfile.name is invalid. Invalid IAM Instance \
             Profile name",
            "Failed L6",
        ),
        (
            "Volume of size 8GB is smaller than snapshot 'snap-1', expect size >= 20GB",
            "Failed L9",
        ),
        ("User data is limited to 16384 bytes", "Failed L11"),
        (
            "'kubernetes.io/cluster/shop' is not a valid tag key. Tag keys must match pattern",
            "Failed L12",
        ),
        ("The instance type is not supported in this zone", "Warning"),
    ] {
        expect(
            al2023(),
            refused(ErrorKind::Invalid, "InvalidParameterValue", message),
            &[&format!("dry-runs {wanted}")],
        );
    }
}

#[test]
fn a_missing_profile_or_role() {
    for identity in [
        NodeIdentity::NoRole,
        NodeIdentity::NoProfile,
        NodeIdentity::EmptyProfile,
    ] {
        let mut facts = al2023();
        facts.account.identity = Ok(identity("KarpenterNode".into()));
        assert_eq!(
            findings(&facts)[..2],
            ["instance-profile Failed L6", "node-access NotChecked"]
        );
    }
    let for_pods = json!({
        "Statement": [
            {
                "Effect": "Allow",
                "Principal": {"Service": "pods.eks.amazonaws.com"},
                "Action": "sts:*",
            }
        ],
    });
    expect(
        al2023(),
        |it| role(&mut it.account).trust = for_pods,
        &["instance-profile Failed"],
    );
}

#[test]
fn images_that_are_gone_old_or_out_of_place() {
    expect(
        al2023(),
        |it| it.account.images = Ok(Err("nothing matches".into())),
        &["image Failed L7", "volume-size NotChecked"],
    );
    expect(
        al2(),
        |it| it.cluster_settings.kubernetes_version = Some("1.33".into()),
        &["image Failed L7"],
    );
    expect(
        al2023(),
        |it| image(it).deprecated = true,
        &["image Warning L7"],
    );
    let pinned = |it: &mut ClassFacts| {
        spec(
            it,
            json!({"amiFamily": "Windows2022", "amiSelectorTerms": [{"id": "ami-1"}]}),
        );
        it.now = day("2026-06-20");
    };
    expect(windows(), pinned, &["image Warning L7"]);
    let mut fips = bottlerocket();
    image(&mut fips).name = "bottlerocket-aws-k8s-1.32-fips-x86_64-v1.55.0-0a1b2c3d".into();
    assert_eq!(findings(&fips), ["image Failed B9"]);
    fips.account.region = "us-east-2".into();
    assert_eq!(result(&fips, "image").status, CheckStatus::Passed);
}

#[test]
fn a_volume_smaller_than_its_image_also_from_files() {
    let disk = |device, size| {
        json!({
            "blockDeviceMappings": [{"deviceName": device, "ebs": {"volumeSize": size}}],
        })
    };
    let mut small = windows();
    spec(&mut small, disk("/dev/sda1", "30Gi"));
    assert_eq!(findings(&small), ["volume-size Failed L9"]);
    assert_eq!(result(&offline(small, &[]), "volume-size").causes, ["L9"]);
    expect(al2023(), |it| spec(it, disk("/dev/xvdb", "5Gi")), &[]);
    expect(al2023(), |it| spec(it, disk("/dev/xvda", "21G")), &[]);
}

fn with_key(
    state: &str,
    principal: Value,
    controller_may: Option<&[&str]>,
) -> impl FnOnce(&mut ClassFacts) {
    let policy = json!({
        "Statement": [
            {
                "Effect": "Allow",
                "Principal": {"AWS": principal},
                "Action": "kms:*",
                "Resource": "*",
            }
        ],
    });
    let arn = "arn:aws:kms:eu-west-1:111122223333:key/1".to_owned();
    let state = state.to_owned();
    let found = Ok(Some(KmsKeyDetails {
        arn,
        state,
        symmetric: true,
        managed_by_aws: false,
        policy: Ok(policy),
    }));
    let policies = controller_may.map(|actions| RolePolicies {
        documents: vec![allow(actions)],
        boundary: None,
    });
    |it| {
        it.account.keys = Ok(vec![KmsKey {
            id: "alias/ebs".into(),
            found,
        }]);
        if let Some(policies) = policies {
            let arn = "arn:aws:iam::111122223333:role/controller".into();
            it.account.controller = Ok(RoleFacts {
                arn,
                policies: Ok(policies),
                ..role(&mut it.account).clone()
            });
        }
    }
}

#[test]
fn a_key_that_the_controller_cannot_use() {
    let [root, controller] =
        ["root", "role/controller"].map(|name| json!(format!("arn:aws:iam::111122223333:{name}")));
    expect(
        al2023(),
        with_key("PendingDeletion", json!("*"), None),
        &["ebs-key Failed L8"],
    );
    expect(
        al2023(),
        |it| {
            it.account.keys = Ok(vec![KmsKey {
                id: "x".into(),
                found: Ok(None),
            }])
        },
        &["ebs-key Failed L8"],
    );
    expect(al2023(), with_key("Enabled", json!("*"), None), &[]);
    expect(
        al2023(),
        with_key("Enabled", root.clone(), None),
        &["ebs-key NotChecked"],
    );
    expect(
        al2023(),
        with_key("Enabled", root.clone(), Some(&["ec2:*"])),
        &["ebs-key Warning L8"],
    );
    expect(al2023(), with_key("Enabled", root, Some(&["kms:*"])), &[]);
    expect(
        al2023(),
        with_key("Enabled", controller, Some(&["ec2:*"])),
        &[],
    );
}

#[test]
fn metadata_that_is_off() {
    let off =
        |it: &mut ClassFacts| spec(it, json!({"metadataOptions": {"httpEndpoint": "disabled"}}));
    expect(windows(), off, &["instance-metadata Failed W4"]);
}

#[test]
fn a_queue_that_nothing_reaches() {
    let rule = |source: &str, kinds: Value| QueueRule {
        enabled: true,
        pattern: json!({"source": [source], "detail-type": kinds}),
    };
    let healthy = QueueFacts {
        arn: "arn:aws:sqs:eu-west-1:111122223333:shop".into(),
        policy: json!({
            "Statement": [
                {
                    "Effect": "Allow",
                    "Principal": {"Service": ["events.amazonaws.com", "sqs.amazonaws.com"]},
                    "Action": "sqs:SendMessage",
                    "Resource": "arn:aws:sqs:eu-west-1:111122223333:shop",
                },
                {
                    "Effect": "Deny",
                    "Principal": "*",
                    "Action": "sqs:*",
                    "Resource": "*",
                    "Condition": {"Bool": {"aws:SecureTransport": false}},
                },
            ],
        }),
        kms_key: None,
        rules: Ok(vec![
            rule("aws.ec2", json!([{"prefix": "EC2 "}])),
            rule("aws.health", json!(["AWS Health Event"])),
        ]),
    };
    let status = |change: fn(&mut QueueFacts)| {
        let mut queue = healthy.clone();
        change(&mut queue);
        check_queue(Ok(Some("shop")), &Ok(Some(queue))).status
    };
    assert_eq!(status(|_| {}), CheckStatus::Passed);
    assert_eq!(status(|it| it.policy = Value::Null), CheckStatus::Failed);
    assert_eq!(
        status(|it| it.kms_key = Some("alias/aws/sqs".into())),
        CheckStatus::Failed
    );
    assert_eq!(
        status(|it| known(&mut it.rules)[0].enabled = false),
        CheckStatus::Failed
    );
    assert_eq!(
        status(|it| known(&mut it.rules).truncate(1)),
        CheckStatus::Warning
    );
    assert_eq!(
        status(|it| it.rules = Err(UnknownFact::denied("events:DescribeRule"))),
        CheckStatus::NotChecked
    );
    assert_eq!(
        check_queue(Ok(Some("shop")), &Ok(None)).status,
        CheckStatus::Failed
    );
    assert_eq!(
        check_queue(Ok(None), &Ok(None)).status,
        CheckStatus::Warning
    );
}
