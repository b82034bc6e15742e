//! Tests the calls about interruptions, and the IAM policy that `joiner infra` writes for all
//! calls.

use joiner_aws_infra::{ClusterLocation, Options, render};
use joiner_model::cloud::{CloudCall, CloudReply, ErrorKind};
use joiner_model::interruption::{Call, Hook, MaintenanceCode, NoticeKind, Power, Reply};
use joiner_testbed::aws::{self, Access, CLUSTER, Fault, allows};
use serde_json::{Value, json};

use crate::policy::whole_life;
use crate::support::*;

fn site() -> ClusterLocation {
    ClusterLocation::new(CLUSTER, REGION, "123456789012").unwrap()
}

async fn ask(account: &Account, call: Call) -> Reply {
    match account.aws.call(CloudCall::Interruption(call)).await {
        CloudReply::Interruption(reply) => reply,
        other => panic!("{other:?}"),
    }
}

fn answer(account: &Account, action: &'static str, reply: aws::Reply) {
    account
        .strict
        .intercept(move |request| (request.action == action).then(|| Fault::Answer(reply.clone())));
}

async fn read_the_queue(account: &Account) {
    let queue = site().queue_name();
    let missing = account
        .aws
        .call(CloudCall::Interruption(Call::Receive {
            queue: queue.clone(),
        }))
        .await;
    assert!(
        matches!(&missing, CloudReply::Failed(error) if error.kind == ErrorKind::NotFound),
        "{missing:?}"
    );

    let url = account
        .strict
        .ask_json("sqs", "CreateQueue", &json!({"QueueName": queue}))["QueueUrl"]
        .clone();
    for index in 0..11 {
        account.strict.ask_json(
            "sqs",
            "SendMessage",
            &json!({"QueueUrl": url, "MessageBody": format!("é{index}")}),
        );
    }
    let Reply::Messages(messages) = ask(
        account,
        Call::Receive {
            queue: queue.clone(),
        },
    )
    .await
    else {
        panic!()
    };
    assert_eq!(
        (
            messages.len(),
            messages[0].body.as_str(),
            messages[0].sent.is_some()
        ),
        (10, "é0", true)
    );
    let mut receipts: Vec<_> = messages
        .into_iter()
        .map(|message| message.receipt)
        .collect();
    receipts[9] = "expired".into();
    assert_eq!(
        ask(account, Call::Delete { queue, receipts }).await,
        Reply::Deleted(9)
    );

    let by_url = ask(
        account,
        Call::Receive {
            queue: url.as_str().unwrap().into(),
        },
    )
    .await;
    assert!(matches!(by_url, Reply::Messages(rest) if rest.len() == 1));
    assert_eq!(account.count("sqs:GetQueueUrl"), 2);
}

async fn read_statuses(account: &Account) {
    let failing = json!({
        "details": [
            {"name": "reachability", "status": "failed", "impairedSince": "2026-01-01T00:00:00Z"}
        ],
    });
    let event = |text: &str| {
        json!([
            {"code": "instance-stop", "description": text, "notBefore": "2026-02-01T00:00:00Z"}
        ])
    };
    let statuses = json!({
        "instanceStatusSet": [
            {"instanceId": "i-1", "systemStatus": failing},
            {
                "instanceId": "i-2",
                "attachedEbsStatus": failing,
                "instanceStatus": {"details": [{"status": "passed"}]},
            },
            {
                "instanceId": "i-3",
                "eventsSet": event("The instance is running on degraded hardware"),
            },
            {
                "instanceId": "i-4",
                "eventsSet": event("[Canceled] The instance is running on degraded hardware"),
            },
        ],
    });
    answer(
        account,
        "ec2:DescribeInstanceStatus",
        aws::Reply::Xml(statuses),
    );
    let Reply::Notices(notices) = ask(account, Call::Statuses).await else {
        panic!()
    };
    assert_eq!(notices[0].time.to_string(), "2026-01-01T00:00:00Z");
    let due = NoticeKind::Maintenance {
        code: MaintenanceCode::InstanceStop,
        start: "2026-02-01T00:00:00Z".parse().unwrap(),
    };
    let kinds: Vec<_> = notices
        .iter()
        .map(|notice| (notice.instance_id.as_str(), &notice.kind))
        .collect();
    assert_eq!(
        kinds,
        [
            ("i-1", &NoticeKind::Impaired { system: true }),
            ("i-3", &due),
            ("i-4", &NoticeKind::MaintenanceClosed)
        ]
    );
}

async fn read_zonal_shifts(account: &Account) {
    let shift = |zone, status| {
        json!({
            "awayFrom": zone,
            "appliedStatus": status,
            "zonalShiftId": "1",
            "resourceIdentifier": "a",
            "comment": "",
            "startTime": 1,
            "expiryTime": 2,
        })
    };
    let resource = json!({"appliedWeights": {}, "autoshifts": [shift("use1-az3", "APPLIED")],
        "zonalShifts": [shift("use1-az1", "APPLIED"), shift("use1-az2", "NOT_APPLIED")]});
    answer(
        account,
        "arc-zonal-shift:GetManagedResource",
        aws::Reply::Json(resource),
    );
    assert_eq!(
        ask(account, Call::ZonalShifts).await,
        Reply::ShiftedZones(["use1-az1".into(), "use1-az3".into()].into())
    );
}

/// Auto Scaling holds `i-77` for the hook `drain`, until that is completed.
fn hold_an_instance(account: &Account) {
    let mut is_held = true;
    account.strict.intercept(move |request| {
        let params = &request.params;
        let result = match request.action.strip_prefix("autoscaling:")? {
            "DescribeAutoScalingInstances" => {
                let ids = params.values("InstanceIds.member");
                assert!(ids.len() <= 50);
                let state = if ids.contains(&"i-77") {
                    "Terminating:Wait"
                } else {
                    "InService"
                };
                json!({
                    "AutoScalingInstances": {
                        "member": {
                            "InstanceId": "i-77",
                            "AutoScalingGroupName": "g",
                            "LifecycleState": state,
                        },
                    },
                })
            }
            "DescribeLifecycleHooks" => json!({
                "LifecycleHooks": {
                    "member": {
                        "LifecycleHookName": "drain",
                        "LifecycleTransition": "autoscaling:EC2_INSTANCE_TERMINATING",
                    },
                },
            }),
            _ if !is_held
                || ["AutoScalingGroupName", "LifecycleHookName", "InstanceId"]
                    .map(|key| params.get(key))
                    != ["g", "drain", "i-77"] =>
            {
                return Some(Fault::Answer(aws::Reply::error(
                    400,
                    "ValidationError",
                    "No active Lifecycle Action found",
                )));
            }
            _ => {
                is_held = params.get("LifecycleActionResult") != "CONTINUE";
                json!({})
            }
        };
        Some(Fault::Answer(aws::Reply::Xml(
            json!({format!("{}Result", request.name()): result}),
        )))
    });
}

async fn answer_a_hook(account: &Account) {
    hold_an_instance(account);
    let instance_ids = (0..120).map(|index| format!("i-{index}")).collect();
    let Reply::Notices(notices) = ask(account, Call::WaitingHooks { instance_ids }).await else {
        panic!()
    };
    let hook = Hook {
        group: "g".into(),
        name: "drain".into(),
        token: None,
    };
    assert_eq!(
        Vec::from_iter(notices.iter().map(|notice| &notice.kind)),
        [&NoticeKind::GroupTerminating(hook.clone())]
    );
    let instance_id = notices[0].instance_id.clone();
    let heartbeat = Call::Heartbeat {
        instance_id: instance_id.clone(),
        hook: hook.clone(),
    };
    assert_eq!(ask(account, heartbeat.clone()).await, Reply::Done);
    assert_eq!(
        ask(account, Call::CompleteHook { instance_id, hook }).await,
        Reply::Done
    );
    assert_eq!(ask(account, heartbeat).await, Reply::HookGone);
}

#[tokio::test]
async fn instances_are_inspected_within_the_limit_on_filters() {
    let account = Account::new();
    let id = account
        .launched(&plain_launch(
            &account.ready(class(json!({}))).await,
            "claim",
        ))
        .await
        .id;
    account.strict.edit("DescribeInstances", |all| {
        all[0]["instanceState"]["name"] = json!("stopping");
        all[0]["stateReason"] = json!({"code": "Server.SpotInstanceShutdown"});
    });
    let instance_ids = (0..450)
        .map(|index| format!("i-{index}"))
        .chain([id.clone()])
        .collect();
    let Reply::Instances(found) = ask(&account, Call::Inspect { instance_ids }).await else {
        panic!()
    };
    assert_eq!(
        (
            found.len(),
            &found[0].id,
            found[0].power,
            found[0].reclaimed
        ),
        (1, &id, Power::Stopped, true)
    );
    assert_eq!(found[0].tags["kubernetes.io/cluster/test"], "owned");
}

fn rendered_policy() -> Value {
    let options = Options {
        pass_roles: vec!["node".into()],
        ..Options::default()
    };
    let template = render::cloudformation(&joiner_aws_infra::describe(site(), options).unwrap());
    let template: Value = serde_saphyr::from_str(&template).unwrap();
    template["Resources"]["ControllerRole"]["Properties"]["Policies"][0]["PolicyDocument"].clone()
}

/// Returns the same request as the cluster `other` would make it.
fn for_another_cluster(access: &Access) -> Access {
    let other = |text: &String| {
        if text == CLUSTER {
            "other".into()
        } else {
            text.replace("cluster/test", "cluster/other")
        }
    };
    let context = access
        .context
        .iter()
        .map(|(key, values)| (other(key), values.iter().map(other).collect()));
    let resource = other(&access.resource)
        .replace(&site().queue_name(), "other")
        .replace("role/node", "role/admin");
    Access {
        action: access.action.clone(),
        resource,
        context: context.collect(),
    }
}

#[tokio::test]
async fn the_rendered_policy_allows_every_request_and_none_that_changes_another_cluster() {
    let account = Account::with_moto();
    whole_life(&account).await;
    read_the_queue(&account).await;
    read_statuses(&account).await;
    read_zonal_shifts(&account).await;
    answer_a_hook(&account).await;
    ask(
        &account,
        Call::Inspect {
            instance_ids: vec!["i-1".into()],
        },
    )
    .await;

    let policy = rendered_policy();
    let mut accesses: Vec<_> = account
        .strict
        .requests()
        .into_iter()
        .flat_map(|request| request.accesses)
        .collect();
    for access in accesses
        .iter_mut()
        .filter(|access| access.resource.contains("autoScalingGroupName/g"))
    {
        access.context.insert(
            "aws:ResourceTag/kubernetes.io/cluster/test".into(),
            vec!["owned".into()],
        );
    }
    println!("{} accesses", accesses.len());
    for access in &accesses {
        assert!(allows(&policy, access), "{access:#?}");
        let foreign = for_another_cluster(access);
        let only_reads = ["Describe", "Get", "List"]
            .iter()
            .any(|verb| access.action.contains(&format!(":{verb}")));
        assert!(
            only_reads || foreign == *access || !allows(&policy, &foreign),
            "{foreign:#?}"
        );
    }
    let termination = accesses
        .iter()
        .find(|access| access.action == "ec2:TerminateInstances")
        .unwrap();
    assert!(!allows(&policy, &for_another_cluster(termination)));
    assert!(!allows(
        &policy,
        &Access {
            context: [].into(),
            ..termination.clone()
        }
    ));

    let granted = policy["Statement"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|one| one["Action"].as_array().unwrap());
    let unused: Vec<_> = granted
        .filter(|action| accesses.iter().all(|access| **action == access.action))
        .collect();
    assert_eq!(unused, [&Value::Null; 0], "least privilege");
}
