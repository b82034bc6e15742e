//! Listing, terminating and garbage collection touch only what is this cluster's.

use std::sync::Arc;

use futures::future::join_all;
use joiner_aws_provider::AwsSettings;
use joiner_model::ConditionType;
use joiner_model::NodeClass;
use joiner_model::cloud::{CloudCall, CloudReply, ErrorKind, InstanceState};
use joiner_testbed::aws::{Fault, Reply};
use serde_json::json;

use crate::support::*;

#[track_caller]
fn failure(reply: &CloudReply) -> ErrorKind {
    match reply {
        CloudReply::Failed(error) => error.kind,
        other => panic!("{other:?}"),
    }
}

/// Acts as the controller of another cluster in the same account, until the next restart.
fn become_neighbour(account: &mut Account) {
    let settings = AwsSettings {
        cluster_name: "test2".into(),
        cluster_endpoint: Some("https://neighbour.example.com".into()),
        cluster_ca_bundle: Some("Q0E=".into()),
        cluster_cidr: Some("10.96.0.0/16".into()),
        ..settings()
    };
    account.aws = connect(&account.strict, REGION, settings);
}

fn fail_second_pages(account: &Account) {
    let failure = Fault::Answer(Reply::error(500, "InternalError", ""));
    account
        .strict
        .intercept(move |request| request.params.has("NextToken").then(|| failure.clone()));
}

#[tokio::test]
async fn a_neighbours_instance_is_neither_listed_nor_terminated() {
    let mut account = Account::new();
    become_neighbour(&mut account);
    let class = account.ready(class(json!({}))).await;
    let theirs = account.launched(&plain_launch(&class, "same-name")).await;
    account.restart();
    assert_eq!(account.instances(CloudCall::ListInstances).await, []);
    assert_eq!(
        account
            .instances(CloudCall::FindInstance {
                claim: "same-name".into()
            })
            .await,
        []
    );
    assert_eq!(
        failure(
            &account
                .aws
                .call(CloudCall::Terminate { id: theirs.id })
                .await
        ),
        ErrorKind::Denied
    );
    assert_eq!(account.count("ec2:TerminateInstances"), 0);
}

#[tokio::test]
async fn a_listing_is_whole_or_fails() {
    let account = Account::new();
    let class = account.ready(class(json!({}))).await;
    for claim in ["one", "two", "three"] {
        account.launched(&plain_launch(&class, claim)).await;
    }
    assert_eq!(account.instances(CloudCall::ListInstances).await.len(), 3);
    fail_second_pages(&account);
    assert_eq!(
        failure(&account.aws.call(CloudCall::ListInstances).await),
        ErrorKind::Unavailable
    );
}

#[tokio::test]
async fn terminations_are_batched_and_one_bad_instance_stops_no_other() {
    let account = Account::new();
    let class = account.ready(class(json!({}))).await;
    let mut ids = vec![format!("i-{}", "0".repeat(300))];
    for index in 0..64 {
        ids.push(
            account
                .launched(&plain_launch(&class, &format!("claim-{index}")))
                .await
                .id,
        );
    }
    account.strict.edit("DescribeInstances", |all| {
        all[0]["disableApiTermination"] = true.into()
    });
    let replies = join_all(
        ids.iter()
            .map(|id| account.aws.call(CloudCall::Terminate { id: id.clone() })),
    )
    .await;
    assert_eq!(
        [failure(&replies[0]), failure(&replies[1])],
        [ErrorKind::NotFound, ErrorKind::Invalid]
    );
    assert_eq!(
        replies[2..],
        vec![CloudReply::Terminating(InstanceState::ShuttingDown); 63]
    );
    assert!(
        account.count("ec2:TerminateInstances") <= 13,
        "{:?}",
        account.strict.counts()
    );
    let again = account
        .aws
        .call(CloudCall::Terminate { id: ids[2].clone() })
        .await;
    assert_eq!(again, CloudReply::Terminating(InstanceState::Terminated));
}

#[tokio::test]
async fn garbage_collection_takes_only_this_clusters_old_and_idle_templates() {
    let mut account = Account::new();
    become_neighbour(&mut account);
    account.ready(class(json!({}))).await;
    let mut kept: Vec<_> = account.strict.templates().into_keys().collect();
    account.restart();
    for team in ["a", "b", "c"] {
        account.ready(class(json!({"tags": {"team": team}}))).await;
    }
    account.restart();
    account.done(CloudCall::DeleteUnusedTemplates).await;
    assert_eq!(account.strict.templates().len(), 4, "they are new");

    account.strict.backdate();
    fail_second_pages(&account);
    failure(&account.aws.call(CloudCall::DeleteUnusedTemplates).await);
    assert_eq!(account.strict.templates().len(), 4, "the listing failed");

    account.strict.stop_intercepting();
    account.ready(class(json!({"tags": {"team": "a"}}))).await;
    kept.push(
        account
            .strict
            .requests_for("ec2:CreateLaunchTemplate")
            .pop()
            .unwrap()
            .params
            .get("LaunchTemplateName")
            .into(),
    );
    kept.sort();
    account.done(CloudCall::DeleteUnusedTemplates).await;
    assert_eq!(Vec::from_iter(account.strict.templates().into_keys()), kept);
}

#[tokio::test]
async fn a_profile_lives_as_long_as_its_class_or_an_instance_needs_it() {
    let mut account = Account::with_moto();
    let iam = aws_sdk_iam::Client::new(&config(&account.strict.moto().endpoint(), REGION));
    let profiles = async || {
        let listed = iam
            .list_instance_profiles()
            .send()
            .await
            .unwrap()
            .instance_profiles;
        let mut names: Vec<_> = listed
            .into_iter()
            .map(|profile| profile.instance_profile_name)
            .collect();
        names.sort();
        names
    };
    let with_role = |class: &NodeClass, role: &str| {
        let mut class = class.clone();
        class.spec.instance_profile = None;
        class.spec.role = Some(role.into());
        class
    };
    let name = |class: &NodeClass| class.status.instance_profile.clone().unwrap();
    let first = with_role(&class(json!({})), "node");
    become_neighbour(&mut account);
    let theirs = name(&account.ready(first.clone()).await);

    // The status was never written, and yet a second controller finds the same profile.
    account.restart();
    let made = account.ready(first.clone()).await;
    account.restart();
    assert_eq!(name(&account.ready(first).await), name(&made));
    let profile = iam
        .get_instance_profile()
        .instance_profile_name(name(&made))
        .send()
        .await
        .unwrap()
        .instance_profile
        .unwrap();
    assert_eq!(
        (profile.path(), profile.roles()[0].role_name()),
        ("/karpenter/us-east-1/test/uid-1/", "node")
    );

    // A name that Karpenter chose is kept, as is this one for a class that was restored under
    // another uid.
    assert_eq!(
        name(
            &account
                .ready(NodeClass {
                    uid: "uid-2".into(),
                    ..made.clone()
                })
                .await
        ),
        name(&made)
    );

    let missing = account.resolve(&with_role(&made, "misspelt")).await;
    assert_eq!(
        missing.problems[&ConditionType::InstanceProfileReady].reason,
        "NodeRoleNotFound"
    );
    let changed = account.ready(with_role(&made, "other")).await;
    assert_eq!(profiles().await.len(), 4);

    account.restart();
    let sweep = CloudCall::DeleteUnusedProfiles {
        keep: [name(&changed)].into(),
    };
    account.done(sweep.clone()).await;
    assert_eq!(profiles().await.len(), 4, "they are new");
    let instance = account.launched(&plain_launch(&made, "one")).await;
    account.strict.backdate();
    account.done(sweep.clone()).await;
    assert!(
        profiles().await.len() == 3 && profiles().await.contains(&name(&made)),
        "an instance has it"
    );
    account
        .aws
        .call(CloudCall::Terminate { id: instance.id })
        .await;
    account.done(sweep).await;
    assert_eq!(profiles().await, [theirs.clone(), name(&changed)]);

    account
        .done(CloudCall::ReleaseClass(Arc::new(changed)))
        .await;
    assert_eq!(profiles().await, [theirs]);
    assert_eq!(account.strict.templates().len(), 1, "the neighbour's");
}
