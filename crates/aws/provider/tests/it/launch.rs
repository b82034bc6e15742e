//! A launch creates one fleet at most, and reports the offerings that were unavailable.

use std::collections::BTreeSet;

use futures::future::join_all;
use joiner_aws_provider::AwsSettings;
use joiner_model::cloud::{CloudCall, CloudReply, ErrorKind, LaunchOutcome};
use joiner_model::{CapacityType, UnavailableOffering};
use joiner_testbed::aws::{Fault, Reply, StrictAws};
use serde_json::json;

use crate::support::*;

#[track_caller]
fn unavailable_offerings(outcome: LaunchOutcome) -> Vec<UnavailableOffering> {
    match outcome {
        LaunchOutcome::NoCapacity {
            unavailable_offerings,
            ..
        } => unavailable_offerings,
        other => panic!("{other:?}"),
    }
}

fn lose_fleet_answers(account: &Account) {
    account
        .strict
        .intercept(|request| (request.action == "ec2:CreateFleet").then_some(Fault::LoseAnswer));
}

#[tokio::test]
async fn a_retry_after_a_lost_answer_gets_the_same_instance_though_prices_changed() {
    let account = Account::new();
    let class = account.ready(class(json!({}))).await;
    lose_fleet_answers(&account);
    let mut launch = launch_of(&class, "one", &["m5.large", "c5.large"], CapacityType::Spot);
    let LaunchOutcome::Unknown { sent, .. } = account.launch(&launch).await else {
        panic!("the answer was lost")
    };
    launch.sent_before = sent;

    account.strict.stop_intercepting();
    account.strict.deny("ec2:CreateFleet");
    let LaunchOutcome::Unknown { sent, .. } = account.launch(&launch).await else {
        panic!("a refusal does not show that the first call launched nothing")
    };
    launch.sent_before = sent;

    account.strict.stop_intercepting();
    launch.candidates.reverse();
    assert_eq!(account.launched(&launch).await.instance_type, "m5.large");
    assert_eq!(account.strict.instances().len(), 1);
}

#[tokio::test]
async fn after_a_crash_a_changed_request_is_a_mismatch_and_the_instance_is_found_by_its_claim() {
    let mut account = Account::new();
    let class = account.ready(class(json!({}))).await;
    let mut launch = launch_of(
        &class,
        "one",
        &["m5.large", "c5.large"],
        CapacityType::OnDemand,
    );
    let first = account.launched(&launch).await;
    account.restart();
    assert_eq!(account.launched(&launch).await.id, first.id);
    launch.candidates.reverse();
    assert_eq!(account.launch(&launch).await, LaunchOutcome::TokenMismatch);
    let found = account
        .instances(CloudCall::FindInstance {
            claim: "one".into(),
        })
        .await;
    assert_eq!(
        Vec::from_iter(found.iter().map(|instance| (&instance.id, &instance.tags))),
        [(&first.id, &first.tags)]
    );
}

#[tokio::test]
async fn a_throttled_launch_keeps_its_token() {
    let account = Account::new();
    let launch = plain_launch(&account.ready(class(json!({}))).await, "one");
    account.strict.intercept(|request| {
        (request.action == "ec2:CreateFleet").then(|| Fault::Answer(Reply::throttled(request)))
    });
    let outcome = account.launch(&launch).await;
    assert!(
        matches!(&outcome, LaunchOutcome::Refused { error, token_spent: false } if error.kind == ErrorKind::Throttled),
        "{outcome:?}"
    );
}

#[tokio::test]
async fn a_template_that_was_deleted_is_made_again() {
    let account = Account::new();
    let class = account.ready(class(json!({}))).await;
    account.launched(&plain_launch(&class, "one")).await;
    account.strict.lose_templates();
    account.launched(&plain_launch(&class, "two")).await;
}

#[tokio::test]
async fn a_shortage_makes_only_its_offering_unavailable() {
    let account = Account::new();
    let class = account.ready(class(json!({}))).await;
    let unavailable = UnavailableOffering {
        instance_type: Some("m5.large".into()),
        zone: Some(ZONE_A.into()),
        capacity_type: Some(CapacityType::Spot),
        ..UnavailableOffering::default()
    };
    for code in [
        "InsufficientInstanceCapacity",
        "UnfulfillableCapacity",
        "Unsupported",
        "MaxFleetCountExceeded",
    ] {
        account
            .strict
            .set_shortage(move |_, zone, _| (zone == ZONE_A).then_some(code));
        let mut launch = launch_of(&class, code, &["m5.large"], CapacityType::Spot);
        let LaunchOutcome::Launched {
            instances,
            unavailable_offerings: passed,
        } = account.launch(&launch).await
        else {
            panic!("{code}")
        };
        assert_eq!(
            (instances[0].zone.as_str(), passed),
            ("us-east-1b", vec![unavailable.clone()])
        );

        launch.token.push('2');
        launch.candidates[0].offerings.truncate(1);
        assert_eq!(
            unavailable_offerings(account.launch(&launch).await),
            std::slice::from_ref(&unavailable)
        );
    }
}

#[tokio::test]
async fn a_quota_rules_out_the_types_that_need_as_much_of_it() {
    let account = Account::new();
    let class = account.ready(class(json!({}))).await;
    for (code, capacity_type) in [
        ("VcpuLimitExceeded", CapacityType::OnDemand),
        ("MaxSpotInstanceCountExceeded", CapacityType::Spot),
    ] {
        account.strict.set_shortage(move |_, _, _| Some(code));
        let unavailable_offerings = unavailable_offerings(
            account
                .launch(&launch_of(&class, code, &["m5.xlarge"], capacity_type))
                .await,
        );
        assert!(
            unavailable_offerings
                .iter()
                .all(|unavailable| unavailable.zone.is_none()
                    && unavailable.capacity_type == Some(capacity_type))
        );
        let types: BTreeSet<_> = unavailable_offerings
            .iter()
            .map(|unavailable| unavailable.instance_type.as_deref().unwrap())
            .collect();
        assert!(
            ["m5.xlarge", "c6a.xlarge", "r5.4xlarge"]
                .iter()
                .all(|name| types.contains(name))
        );
        assert!(
            ["m5.large", "g4dn.xlarge", "inf2.xlarge", "trn1.2xlarge"]
                .iter()
                .all(|name| !types.contains(name))
        );
    }
}

#[tokio::test]
async fn without_the_service_linked_role_all_spot_is_unavailable() {
    const CODE: &str = "AuthFailure.ServiceLinkedRoleCreationNotPermitted";
    let account = Account::new();
    let class = account.ready(class(json!({}))).await;
    let all_spot = [UnavailableOffering {
        capacity_type: Some(CapacityType::Spot),
        ..UnavailableOffering::default()
    }];
    account.strict.set_shortage(|_, _, _| Some(CODE));
    assert_eq!(
        unavailable_offerings(
            account
                .launch(&launch_of(&class, "one", &["m5.large"], CapacityType::Spot))
                .await
        ),
        all_spot
    );
    account.strict.intercept(|request| {
        (request.action == "ec2:CreateFleet").then(|| Fault::Answer(Reply::error(400, CODE, "")))
    });
    assert_eq!(
        unavailable_offerings(
            account
                .launch(&launch_of(&class, "two", &["m5.large"], CapacityType::Spot))
                .await
        ),
        all_spot
    );
}

#[tokio::test]
async fn a_full_reservation_or_placement_group_rules_out_nothing_else() {
    let account = Account::new();
    account.reserve("cr-1", 0, json!({}));
    account.add_placement_group();
    let changes = json!({
        "capacityReservationSelectorTerms": [{"id": "cr-1"}],
        "placementGroupSelector": {"id": "pg-01"},
    });
    let class = account.ready(class(changes)).await;
    let reserved = unavailable_offerings(
        account
            .launch(&launch_of(
                &class,
                "one",
                &["m5.large"],
                CapacityType::Reserved,
            ))
            .await,
    );
    assert_eq!(
        reserved,
        [UnavailableOffering {
            reservation_id: Some("cr-1".into()),
            ..UnavailableOffering::default()
        }]
    );
    account
        .strict
        .set_shortage(|_, _, _| Some("InsufficientInstanceCapacity"));
    let grouped = unavailable_offerings(account.launch(&plain_launch(&class, "two")).await);
    assert_eq!(
        Vec::from_iter(
            grouped
                .iter()
                .map(|unavailable| unavailable.node_class.as_deref())
        ),
        [Some("default"); 3]
    );
}

#[tokio::test]
async fn addresses_are_counted_before_launch() {
    let account = Account::new();
    let set_free = |free: u32| {
        account.strict.edit("DescribeSubnets", |all| {
            all[0]["availableIpAddressCount"] = free.into()
        })
    };
    set_free(2);
    let class = account
        .ready(class(json!({"subnetSelectorTerms": [{"id": "subnet-0a"}]})))
        .await;
    let before = account.count("ec2:CreateFleet");
    let launches = ["one", "two", "three", "four"].map(|claim| plain_launch(&class, claim));
    let mut outcomes = join_all(launches.iter().map(|launch| account.launch(launch))).await;
    outcomes.retain(|outcome| !matches!(outcome, LaunchOutcome::Launched { .. }));
    let zone = vec![UnavailableOffering {
        zone: Some(ZONE_A.into()),
        node_class: Some("default".into()),
        ..UnavailableOffering::default()
    }];
    assert_eq!(
        Vec::from_iter(outcomes.into_iter().map(unavailable_offerings)),
        [zone.clone(), zone.clone()]
    );
    assert_eq!(account.count("ec2:CreateFleet") - before, 2);

    // Someone else takes the addresses after they were counted.
    set_free(5);
    account.resolve(&class).await;
    set_free(0);
    assert_eq!(
        unavailable_offerings(account.launch(&plain_launch(&class, "five")).await),
        zone
    );
}

#[tokio::test]
async fn a_full_subnet_gives_way_to_another_in_its_zone() {
    let account = Account::new();
    let spare =
        json!({"subnetId": "subnet-0d", "availabilityZone": ZONE_A, "availableIpAddressCount": 10});
    account
        .strict
        .edit("DescribeSubnets", |all| all.push(spare));
    let terms = json!([{"id": "subnet-0a"}, {"id": "subnet-0d"}]);
    let class = account
        .ready(class(json!({"subnetSelectorTerms": terms})))
        .await;
    account.strict.edit("DescribeSubnets", |all| {
        all[0]["availableIpAddressCount"] = 0.into()
    });
    let outcome = account.launch(&plain_launch(&class, "one")).await;
    assert!(
        matches!(
            outcome,
            LaunchOutcome::Refused {
                token_spent: true,
                ..
            }
        ),
        "{outcome:?}"
    );
    assert_eq!(
        account
            .launched(&plain_launch(&class, "two"))
            .await
            .subnet_id,
        "subnet-0d"
    );
}

#[tokio::test]
async fn launches_in_line_do_not_ask_for_what_was_just_found_lacking() {
    let account = Account::new();
    let class = account.ready(class(json!({}))).await;
    account
        .strict
        .set_shortage(|_, _, _| Some("InsufficientInstanceCapacity"));
    let launches: Vec<_> = (0..200)
        .map(|index| plain_launch(&class, &format!("claim-{index}")))
        .collect();
    let outcomes = join_all(launches.iter().map(|launch| account.launch(launch))).await;
    assert!(
        outcomes
            .into_iter()
            .all(|outcome| unavailable_offerings(outcome).len() == 3)
    );
    assert!(
        account.count("ec2:CreateFleet") < 100,
        "{:?}",
        account.strict.counts()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn unlike_launches_and_their_tags_stay_within_the_request_rates() {
    let account = Account::on(
        StrictAws::alone(REGION),
        AwsSettings {
            rate_factor: 10.0,
            ..settings()
        },
    );
    let class = account.ready(class(json!({}))).await;
    let node = async |index: u32| {
        let instance = account
            .launched(&plain_launch(&class, &format!("claim-{index}")))
            .await;
        account
            .done(CloudCall::TagInstance {
                id: instance.id.clone(),
                tags: [("Name".into(), instance.id)].into(),
            })
            .await;
    };
    join_all((0..1000).map(node)).await;
    assert_eq!(
        account.instances(CloudCall::ListInstances).await.len(),
        1000
    );
    assert_eq!(account.strict.over_rate(), 0);
    assert_eq!(
        (
            account.count("ec2:CreateFleet"),
            account.count("ec2:CreateLaunchTemplate")
        ),
        (1001, 2)
    );
}

#[tokio::test]
async fn fleets_wait_once_the_bucket_of_instances_is_empty() {
    let rate_factor = 1.0;
    let settings = AwsSettings {
        rate_factor,
        ..settings()
    };
    let account = Account::on(StrictAws::alone(REGION), settings);
    let class = account.ready(class(json!({}))).await;
    let waited = async |claim: &str, count| {
        let launch = shared(plain_launch(&class, claim), count);
        match account.aws.call(CloudCall::Launch(launch.into())).await {
            CloudReply::Launch { waited, .. } => waited.as_secs(),
            other => panic!("{other:?}"),
        }
    };
    // What a fleet did not launch is given back, or the next one would wait for eight minutes.
    account
        .strict
        .set_shortage(|_, _, _| Some("InsufficientInstanceCapacity"));
    assert!(waited("short", 1000).await < 400);
    account.strict.set_shortage(|_, _, _| None);
    // EC2's bucket is made larger, since the two start to refill at slightly different times.
    account.strict.set_rate_factor(2.0);
    assert!((1..400).contains(&waited("over", 1003).await));
    assert_eq!(account.strict.instances().len(), 1003);
}

#[tokio::test]
async fn a_shared_fleet_counts_the_addresses_of_every_instance() {
    let account = Account::new();
    account.strict.edit("DescribeSubnets", |all| {
        all[0]["availableIpAddressCount"] = 8.into()
    });
    let class = class(json!({"subnetSelectorTerms": [{"id": "subnet-0a"}]}));
    let class = account.ready(class).await;
    account
        .launched(&shared(plain_launch(&class, "one"), 7))
        .await;
    account.launched(&plain_launch(&class, "two")).await;
    let before = account.count("ec2:CreateFleet");
    unavailable_offerings(account.launch(&plain_launch(&class, "three")).await);
    assert_eq!(account.count("ec2:CreateFleet"), before);
}

#[tokio::test]
async fn the_strict_server_throttles_a_client_that_ignores_the_rates() {
    let account = Account::new();
    account.strict.set_rate_factor(0.05);
    join_all((0..20).map(|_| account.aws.call(CloudCall::ListInstances))).await;
    assert!(account.strict.over_rate() > 0);
}
