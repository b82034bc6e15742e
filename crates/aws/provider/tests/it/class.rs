//! Node classes resolve into their status, and say what did not.

use joiner_aws_provider::AwsSettings;
use joiner_model::ConditionType;
use joiner_model::NodeClass;
use joiner_model::cloud::{ClassProblem, ResolvedClass};
use joiner_testbed::aws::{Fault, Reply, StrictAws, tag_set};
use serde_json::json;

use crate::support::*;

#[track_caller]
fn problem(resolved: &ResolvedClass, condition: ConditionType) -> &ClassProblem {
    resolved
        .problems
        .get(&condition)
        .unwrap_or_else(|| panic!("{condition}: {:#?}", resolved.problems))
}

fn image_ids(class: &NodeClass) -> Vec<&str> {
    class
        .status
        .amis
        .iter()
        .map(|image| image.id.as_str())
        .collect()
}

#[tokio::test]
async fn every_page_of_every_term_counts_once() {
    let account = Account::new();
    let terms = json!([
        {"tags": {"karpenter.sh/discovery": "*"}},
        {"id": "subnet-0a"},
        {"id": "subnet-gone"},
    ]);
    let groups = json!([{"name": "nodes"}, {"id": "sg-01"}]);
    let class = account
        .ready(class(
            json!({"subnetSelectorTerms": terms, "securityGroupSelectorTerms": groups}),
        ))
        .await;
    let subnets: Vec<_> = class
        .status
        .subnets
        .iter()
        .map(|one| (one.id.as_str(), one.zone_id.as_deref().unwrap()))
        .collect();
    assert_eq!(
        subnets,
        [
            ("subnet-0a", "zone-a"),
            ("subnet-0b", "zone-b"),
            ("subnet-0c", "zone-c")
        ]
    );
    assert_eq!(class.status.security_groups.len(), 1);
    assert_eq!(
        image_ids(&class),
        ["ami-0a12023", "ami-0a12023a", "ami-0a12023d"]
    );
    assert!(
        account
            .strict
            .requests_for("ec2:DescribeSubnets")
            .iter()
            .any(|request| request.params.has("NextToken"))
    );
}

#[tokio::test]
async fn conditions_name_what_did_not_resolve() {
    let account = Account::new();
    let class = class(json!({
        "subnetSelectorTerms": [{"tags": {"tier": "private"}}, {"id": "subnet-9"}],
        "securityGroupSelectorTerms": [{}],
        "amiSelectorTerms": [{"alias": "al2@latest"}],
        "placementGroupSelector": {"id": "pg-9"},
    }));
    let resolved = account.resolve(&class).await;
    for (condition, reason, text) in [
        (
            ConditionType::SubnetsReady,
            "SubnetsNotFound",
            "(tag tier=private) or (id subnet-9)",
        ),
        (
            ConditionType::SecurityGroupsReady,
            "SecurityGroupsNotFound",
            "spec.securityGroupSelectorTerms",
        ),
        (
            ConditionType::AMIsReady,
            "AMINotFound",
            "/aws/service/eks/optimized-ami/1.34/amazon-linux-2/recommended/image_id",
        ),
        (
            ConditionType::PlacementGroupReady,
            "PlacementGroupNotFound",
            "id pg-9",
        ),
        (
            ConditionType::ValidationSucceeded,
            "DependenciesNotReady",
            "SubnetsReady",
        ),
    ] {
        let problem = problem(&resolved, condition);
        assert!(
            problem.reason == reason && problem.message.contains(text) && !problem.transient,
            "{problem:?}"
        );
    }
}

#[tokio::test]
async fn a_failed_lookup_keeps_the_status_so_that_nothing_drifts() {
    let mut account = Account::new();
    let class = account.ready(class(json!({}))).await;
    account.restart();
    account.strict.intercept(|request| {
        let is_hit = request.params.has("NextToken") || request.json.to_string().contains("nvidia");
        is_hit.then(|| Fault::Answer(Reply::throttled(request)))
    });
    let resolved = account.resolve(&class).await;
    assert_eq!(resolved.status, class.status);
    for condition in [
        ConditionType::SubnetsReady,
        ConditionType::AMIsReady,
        ConditionType::ValidationSucceeded,
    ] {
        assert!(problem(&resolved, condition).transient, "{condition}");
    }
}

#[tokio::test]
async fn images_by_name_come_only_from_trusted_owners() {
    let account = Account::new();
    for (id, owner, year) in [("ami-01", "self", 2025), ("ami-02", "999999999999", 2026)] {
        let image = json!({
            "imageId": id,
            "name": format!("golden-{year}"),
            "architecture": "x86_64",
            "imageState": "available",
            "imageOwnerAlias": owner,
            "creationDate": format!("{year}-01-01T00:00:00.000Z"),
            "tagSet": tag_set([("by", owner)]),
        });
        account.strict.edit("DescribeImages", |all| all.push(image));
    }
    let parameter = "/aws/service/bottlerocket/aws-k8s-1.34/x86_64/latest/image_id";
    for (term, wanted) in [
        (json!({"name": "golden-*"}), "ami-01"),
        (
            json!({"name": "golden-*", "owner": "999999999999"}),
            "ami-02",
        ),
        (json!({"tags": {"by": "self"}}), "ami-01"),
        (json!({"id": "ami-02"}), "ami-02"),
        (json!({"ssmParameter": parameter}), "ami-0b0771e"),
    ] {
        let class = account
            .ready(class(
                json!({"amiFamily": "AL2023", "amiSelectorTerms": [term]}),
            ))
            .await;
        assert_eq!(image_ids(&class), [wanted], "{term}");
    }
}

#[tokio::test]
async fn an_alias_follows_an_upgrade_of_the_control_plane() {
    let account = Account::new();
    let class = account.ready(class(json!({}))).await;
    account.aws.set_kubernetes_version("1.35".into());
    assert!(
        problem(&account.resolve(&class).await, ConditionType::AMIsReady)
            .message
            .contains("Kubernetes 1.35")
    );
}

#[tokio::test]
async fn reservations_come_with_their_free_slots() {
    let account = Account::new();
    let soon = (jiff::Timestamp::now() + jiff::SignedDuration::from_mins(30)).to_string();
    account.reserve("cr-1", 3, json!({}));
    account.reserve(
        "cr-2",
        1,
        json!({"reservationType": "capacity-block", "endDate": soon}),
    );
    account.reserve("cr-3", 1, json!({"state": "expired"}));
    account.reserve("cr-4", 1, json!({"ownerId": "999999999999"}));
    account.reserve("cr-5", 0, json!({"tagSet": [], "interruptible": true}));
    let terms = json!([
        {"tags": {"team": "a"}, "ownerID": "123456789012"},
        {"id": "cr-gone"},
        {"id": "cr-5"},
    ]);
    let resolved = account
        .resolve(&class(json!({"capacityReservationSelectorTerms": terms})))
        .await;
    let found = resolved.status.capacity_reservations.iter();
    let found: Vec<_> = found
        .map(|one| {
            (
                one.id.as_str(),
                one.state.as_str(),
                one.interruptible,
                resolved.free_slots[&one.id],
            )
        })
        .collect();
    assert_eq!(
        found,
        [
            ("cr-1", "active", false, 3),
            ("cr-2", "expiring", false, 1),
            ("cr-5", "active", true, 0)
        ]
    );
}

#[tokio::test]
async fn a_dry_run_names_the_action_that_is_denied() {
    for action in [
        "ec2:CreateLaunchTemplate",
        "ec2:CreateFleet",
        "ec2:RunInstances",
    ] {
        let account = Account::new();
        account.strict.deny(action);
        let resolved = account.resolve(&class(json!({}))).await;
        let problem = problem(&resolved, ConditionType::ValidationSucceeded);
        assert_eq!(
            (problem.reason.clone(), problem.transient),
            (format!("{}AuthCheckFailed", &action[4..]), false)
        );

        account.strict.stop_intercepting();
        account.ready(class(json!({}))).await;
        let before = account.count(action);
        account.ready(class(json!({}))).await;
        assert_eq!(account.count(action), before, "a success is remembered");
        assert!(account.strict.instances().is_empty());
    }
}

#[tokio::test]
async fn what_ec2_would_refuse_is_found_before_any_launch() {
    let account = Account::new();
    let many: serde_json::Map<_, _> = (0..45)
        .map(|index| (format!("tag-{index}"), json!("x")))
        .collect();
    for (changes, reason, text) in [
        (
            json!({"userData": format!("#!/bin/sh\n#{}", "x".repeat(17_000))}),
            "UserDataInvalid",
            "16",
        ),
        (
            json!({"tags": {"kubernetes.io/cluster/other": "owned"}}),
            "TagValidationFailed",
            "kubernetes.io/cluster/other",
        ),
        (
            json!({"tags": {"team": "x".repeat(257)}}),
            "TagValidationFailed",
            "team",
        ),
        (json!({"tags": many}), "TagValidationFailed", "45 tags"),
    ] {
        let resolved = account.resolve(&class(changes)).await;
        let problem = problem(&resolved, ConditionType::ValidationSucceeded);
        assert!(
            problem.reason == reason && problem.message.contains(text),
            "{problem:?}"
        );
    }
    assert_eq!(account.count("ec2:CreateLaunchTemplate"), 0);
}

#[tokio::test]
async fn a_self_managed_cluster_needs_no_eks() {
    let own = AwsSettings {
        cluster_endpoint: Some("https://api.kops.example.com".into()),
        cluster_ca_bundle: Some("T3duIENB".into()),
        cluster_cidr: Some("100.64.0.0/13".into()),
        ..settings()
    };
    let account = Account::on(StrictAws::alone(REGION), own.clone());
    let class = account.ready(class(json!({}))).await;
    let data =
        user_data(&account.template_of(&account.launched(&plain_launch(&class, "one")).await));
    assert!(
        ["https://api.kops.example.com", "T3duIENB", "100.64.0.0/13"]
            .iter()
            .all(|part| data.contains(part)),
        "{data}"
    );
    assert_eq!(account.count("eks:DescribeCluster"), 0);

    let account = Account::on(
        StrictAws::alone(REGION),
        AwsSettings {
            cluster_cidr: None,
            ..own
        },
    );
    account.strict.deny("eks:DescribeCluster");
    let resolved = account.resolve(&class).await;
    assert!(
        problem(&resolved, ConditionType::ValidationSucceeded)
            .message
            .contains("set CLUSTER_CIDR")
    );
}

#[tokio::test]
async fn windows_is_told_the_service_range_if_eks_gives_it() {
    let own = AwsSettings {
        cluster_endpoint: Some("https://api.example.com".into()),
        cluster_ca_bundle: Some("T3duIENB".into()),
        ..settings()
    };
    for may_ask in [true, false] {
        let account = Account::on(StrictAws::alone(REGION), own.clone());
        if !may_ask {
            account.strict.deny("eks:DescribeCluster");
        }
        account
            .ready(class(
                json!({"amiFamily": "Windows2022", "amiSelectorTerms": [{"id": "ami-0a12023"}]}),
            ))
            .await;
        let data = user_data(
            &account
                .strict
                .templates()
                .into_values()
                .next()
                .unwrap()
                .under("LaunchTemplateData"),
        );
        assert_eq!(
            data.contains("-ServiceCIDR '172.20.0.0/16'"),
            may_ask,
            "{data}"
        );
    }
}

#[tokio::test]
async fn read_only_resolution_only_reads() {
    let account = Account::on(
        StrictAws::alone(REGION),
        AwsSettings {
            read_only: true,
            ..settings()
        },
    );
    account
        .ready(class(json!({"instanceProfile": null, "role": "node"})))
        .await;
    let actions: Vec<_> = account.strict.counts().into_keys().collect();
    assert!(
        actions
            .iter()
            .all(|action| action.contains(":Describe") || action.contains(":Get")),
        "{actions:?}"
    );
}
