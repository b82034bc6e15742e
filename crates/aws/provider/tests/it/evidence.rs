//! Tests how the provider gathers what AWS knows of an instance's boot.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use joiner_aws_infra::{ClusterLocation, InfraResource, Options, describe};
use joiner_model::cloud::{CloudCall, CloudReply};
use joiner_model::join::CloudEvidence;
use joiner_testbed::aws::{CLUSTER, Fault, Reply, allows};
use serde_json::json;

use crate::support::*;

async fn launched(account: &Account) -> String {
    let class = account.ready(class(json!({}))).await;
    account.launched(&plain_launch(&class, "a")).await.id
}

async fn gather(account: &Account, id: &str) -> CloudEvidence {
    match account
        .aws
        .call(CloudCall::Gather {
            id: id.to_owned(),
            remote: true,
        })
        .await
    {
        CloudReply::CloudEvidence(gathered) => *gathered,
        other => panic!("{other:?}"),
    }
}

/// Sets up an instance that is not Nitro, whose log stream has this many lines behind an empty
/// page, and whose commands SSM is slow to know.
fn play_aws(account: &Account, lines: usize) {
    let mut polls = 0;
    account.strict.intercept(move |request| {
        let asked = &request.json;
        Some(Fault::Answer(match request.name() {
            "GetConsoleOutput" if request.params.has("Latest") => {
                Reply::error(400, "UnsupportedOperation", "Not Nitro.")
            }
            "GetConsoleOutput" => {
                Reply::Xml(json!({"output": BASE64_STANDARD.encode(b"booted \xff")}))
            }
            "DescribeInstanceStatus" => Reply::Xml(
                json!({"instanceStatusSet": [{"instanceStatus": {"status": "impaired"}}]}),
            ),
            "GetLogEvents" if lines == 0 => {
                Reply::error(400, "ResourceNotFoundException", "No such stream.")
            }
            "GetLogEvents" if asked["nextToken"].is_null() => Reply::Json(
                json!({"events": [], "nextForwardToken": "f", "nextBackwardToken": "b"}),
            ),
            "GetLogEvents" => {
                let limit = lines.min(asked["limit"].as_u64().unwrap() as usize);
                let first = if asked["nextToken"] == "f" {
                    0
                } else {
                    lines - limit
                };
                let event = |n| json!({"timestamp": 1, "message": format!("[kubelet] line {n}")});
                Reply::Json(json!({"events": Vec::from_iter((first..first + limit).map(event))}))
            }
            "SendCommand" => Reply::Json(json!({"Command": {"CommandId": "c"}})),
            "GetCommandInvocation" => {
                polls += 1;
                match polls {
                    1 => Reply::error(400, "InvocationDoesNotExist", ""),
                    _ => Reply::Json(
                        json!({"Status": "Success", "StandardOutputContent": "from the machine"}),
                    ),
                }
            }
            _ => return None,
        }))
    });
}

#[tokio::test]
async fn every_source_is_read_and_the_policy_allows_it() {
    let account = Account::new();
    let id = launched(&account).await;
    account.strict.edit("DescribeInstances", |all| {
        all[0]["instanceState"]["name"] = "running".into();
        all[0]["stateReason"] = json!({"code": "Client.Odd", "message": "Client.Odd: odd"});
    });
    let before = account.strict.requests().len();
    play_aws(&account, 0);
    let texts = gather(&account, &id).await.texts;
    let ec2 = "State: running\nStateReason: Client.Odd: odd\ninstance status check impaired";
    assert_eq!(
        ["ec2", "console", "ssm"].map(|source| &*texts[source]),
        [ec2, "booted \u{fffd}", "from the machine"]
    );

    for (diagnose_with_ssm, expected) in [
        (true, &[][..]),
        (false, &["ssm:GetCommandInvocation", "ssm:SendCommand"]),
    ] {
        let site = ClusterLocation::new(CLUSTER, REGION, "123456789012").unwrap();
        let resources = describe(
            site,
            Options {
                diagnose_with_ssm,
                ..Options::default()
            },
        )
        .unwrap()
        .resources;
        let policy = resources.iter().find_map(|it| match it {
            InfraResource::Role(role) => role.inline_policies.get("controller"),
            _ => None,
        });
        let accesses = account
            .strict
            .requests()
            .into_iter()
            .skip(before)
            .flat_map(|request| request.accesses);
        let denied = accesses
            .filter(|access| !allows(policy.unwrap(), access))
            .map(|access| access.action);
        assert_eq!(
            Vec::from_iter(std::collections::BTreeSet::from_iter(denied)),
            expected
        );
    }
}

#[tokio::test]
async fn a_long_boot_log_gives_its_start_and_its_end_and_spares_ssm() {
    let account = Account::new();
    let id = launched(&account).await;
    for (lines, kept) in [(3, 3), (5000, 5000), (9000, 8000)] {
        account.strict.stop_intercepting();
        play_aws(&account, lines);
        let log = &gather(&account, &id).await.texts["boot/kubelet"];
        assert!(log.starts_with("line 0\n") && log.ends_with(&format!("line {}\n", lines - 1)));
        assert_eq!(log.lines().count(), kept);
    }
    assert!(account.strict.requests_for("ssm:SendCommand").is_empty());
}

#[tokio::test]
async fn a_denied_source_is_a_gap_and_stops_no_other() {
    let account = Account::new();
    let id = launched(&account).await;
    ["ec2:GetConsoleOutput", "logs:GetLogEvents"]
        .into_iter()
        .for_each(|action| account.strict.deny(action));
    let gathered = gather(&account, &id).await;
    assert!(
        gathered.gaps["console"].contains("ec2:GetConsoleOutput")
            && gathered.gaps["boot"].contains("logs:GetLogEvents")
    );
    assert_eq!(gathered.instance.unwrap().id, id);
    assert!(gather(&account, "i-0000000000000dead").await.gaps["ec2"].starts_with("NotListed"));
}
