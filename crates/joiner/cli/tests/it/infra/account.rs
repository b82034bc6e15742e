//! `plan`, `apply` and `destroy` against moto.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use joiner_testbed::aws::{Fault, Reply, Request, StrictAws, allows, items};
use joiner_testbed::{HeavyTestPermit, eventually, is_ready, until};
use serde_json::{Value, json};

use crate::aws::{controller, instance_id, kubelets};
use crate::running::{self, deployment, list_of, name, node_class, pods_of, pool};
use crate::support::{Ran, joiner, run};

/// This is the name that moto gives it.
const SPOT_ROLE: &str = "AWSServiceRoleForspot";
const NEIGHBOUR: &str = "--cluster-name=Test --self-managed --oidc-issuer=https://example.com";

fn account() -> StrictAws {
    StrictAws::with_moto(&[("MOTO_IAM_LOAD_MANAGED_POLICIES", "true")])
}

fn infra_with_input(strict: &StrictAws, args: &str, stdin: &str) -> Ran {
    let args: Vec<_> = ["infra"].into_iter().chain(args.split(' ')).collect();
    let variables = [
        ("AWS_ENDPOINT_URL", &*strict.endpoint()),
        ("AWS_REGION", "us-east-1"),
        ("CLUSTER_NAME", "test"),
    ];
    run(joiner(&args).envs(variables), stdin)
}

#[track_caller]
fn infra(strict: &StrictAws, args: &str, code: i32) -> Ran {
    let ran = infra_with_input(strict, args, "");
    assert_eq!(ran.code, code, "{ran:#?}");
    ran
}

fn is_write(request: &Request) -> bool {
    !["Describe", "Get", "List"]
        .iter()
        .any(|verb| request.name().starts_with(verb))
}

fn writes(strict: &StrictAws) -> usize {
    strict
        .requests()
        .iter()
        .filter(|request| is_write(request))
        .count()
}

/// The names of all queues, rules, roles, access entries and associations.
fn inventory(strict: &StrictAws) -> Vec<String> {
    let queues = strict.ask_json("sqs", "ListQueues", &json!({}));
    let rules = strict.ask_json("events", "ListRules", &json!({}));
    let roles = strict.ask_iam("ListRoles", &[]);
    let rules = items(&rules["Rules"]).iter().map(|rule| &rule["Name"]);
    let roles = items(&roles["ListRolesResult"]["Roles"])
        .iter()
        .map(|role| &role["RoleName"]);
    let eks = strict.eks_resources();
    let all = items(&queues["QueueUrls"])
        .iter()
        .chain(rules)
        .chain(roles)
        .chain(eks.iter().map(|it| &it["associationId"]));
    all.map(|name| {
        name.as_str()
            .unwrap()
            .rsplit('/')
            .next()
            .unwrap()
            .to_owned()
    })
    .collect()
}

fn queue_url(strict: &StrictAws, queue: &Value) -> Value {
    strict.ask_json("sqs", "GetQueueUrl", &json!({"QueueName": queue}))["QueueUrl"].clone()
}

#[test]
fn apply_repeats_drift_shows_and_destroy_spares_the_neighbour() {
    let _permit = HeavyTestPermit::take();
    let strict = account();
    infra(&strict, &format!("apply --yes {NEIGHBOUR}"), 0);
    let neighbours = inventory(&strict);
    let before = writes(&strict);
    assert!(
        neighbours.iter().any(|name| name == SPOT_ROLE),
        "{neighbours:?}"
    );

    assert!(infra(&strict, "plan", 1).stdout.ends_with("13 changes.\n"));
    assert!(infra(&strict, "apply", 2).stderr.contains("give --yes"));
    assert_eq!(infra_with_input(&strict, "apply", "n\n").code, 1);
    assert!(
        infra(&strict, "apply --yes --account-id=000000000000", 2)
            .stderr
            .contains("belong to 123456789012")
    );
    assert!(
        infra(&strict, "plan --cluster-name=absent", 2)
            .stderr
            .contains("--self-managed")
    );
    assert_eq!(writes(&strict), before);

    assert_eq!(
        infra_with_input(&strict, "apply --agent-service-account=agent", "yes\r\n").code,
        0
    );
    let applied = writes(&strict);
    let again = infra(&strict, "apply --agent-service-account=agent -o json", 0).json();
    assert_eq!((&again["changes"], writes(&strict)), (&json!([]), applied));

    let queue = &again["outputs"]["interruption-queue"];
    let role = again["outputs"]["linux-node-role"].as_str().unwrap();
    let url = queue_url(&strict, queue);
    let rule = format!("{}-spot", queue.as_str().unwrap());
    // moto drops the policy of a queue unless each edit repeats it.
    let stored = strict.ask_json(
        "sqs",
        "GetQueueAttributes",
        &json!({"QueueUrl": url, "AttributeNames": ["Policy"]}),
    );
    let edit = json!({"MessageRetentionPeriod": "60", "Policy": stored["Attributes"]["Policy"]});
    strict.ask_json(
        "sqs",
        "SetQueueAttributes",
        &json!({"QueueUrl": url, "Attributes": edit}),
    );
    strict.ask_json("events", "DisableRule", &json!({"Name": rule}));
    strict.ask_json(
        "events",
        "PutTargets",
        &json!({"Rule": rule, "Targets": [{"Id": "spy", "Arn": "arn:aws:sqs:us-east-1:1:spy"}]}),
    );
    strict.ask_iam(
        "AttachRolePolicy",
        &[
            ("RoleName", role),
            ("PolicyArn", "arn:aws:iam::aws:policy/AdministratorAccess"),
        ],
    );
    insta::assert_snapshot!(infra(&strict, "plan --agent-service-account=agent", 1).stdout);
    infra(&strict, "apply --yes --agent-service-account=agent", 0);
    infra(&strict, "plan --agent-service-account=agent", 0);

    strict.ask_iam(
        "CreateInstanceProfile",
        &[("InstanceProfileName", "in-use")],
    );
    strict.ask_iam(
        "AddRoleToInstanceProfile",
        &[("InstanceProfileName", "in-use"), ("RoleName", role)],
    );
    let before = writes(&strict);
    assert!(
        infra(&strict, "destroy --yes", 1)
            .stdout
            .contains("nodes may still use it through in-use")
    );
    assert_eq!(writes(&strict), before);
    infra(&strict, "destroy --yes --force", 0);
    assert_eq!(inventory(&strict), neighbours);
    infra(&strict, &format!("plan {NEIGHBOUR}"), 0);

    // This queue is someone else's, but happens to have Joiner's name.
    strict.ask_json("sqs", "CreateQueue", &json!({"QueueName": queue}));
    let before = writes(&strict);
    assert!(
        infra(&strict, "apply --yes --only=queue", 1)
            .stdout
            .contains("blocked")
    );
    assert!(
        infra(&strict, "destroy --yes", 0)
            .stdout
            .contains("is left alone")
    );
    assert_eq!(writes(&strict), before);
}

#[test]
fn tags_and_a_boundary_reach_new_and_old_resources_and_a_missing_oidc_provider_is_named() {
    let _permit = HeavyTestPermit::take();
    let strict = account();
    let boundary = |name: &str| format!("--permissions-boundary=arn:aws:iam::aws:policy/{name}");
    let first = format!("--tag=team=a {}", boundary("PowerUserAccess"));
    infra(&strict, &format!("apply --yes {first}"), 0);
    infra(&strict, &format!("plan {first}"), 0);
    let create = &strict.requests_for("iam:CreateRole")[0];
    assert!(
        create
            .params
            .get("PermissionsBoundary")
            .ends_with("/PowerUserAccess")
    );

    let second = format!("--tag=team=b --tag=empty= {}", boundary("ReadOnlyAccess"));
    infra(&strict, &format!("apply --yes {second}"), 0);
    infra(&strict, &format!("plan {second}"), 0);
    infra(&strict, "plan", 0);
    assert!(
        strict
            .requests()
            .iter()
            .all(|it| !it.name().starts_with("Delete"))
    );

    let notes = |issuer: &str| {
        let flags = format!("--cluster-name=own --self-managed --oidc-issuer={issuer}");
        let plan = infra(
            &strict,
            &format!("plan --only=controller-role -o json {flags}"),
            1,
        );
        plan.json()["notes"].to_string()
    };
    for (issuer, audience) in [
        ("https://a.example.com/own", "amazonaws.com"),
        ("https://b.example.com", "other"),
    ] {
        assert!(notes(issuer).contains("does not exist"));
        let provider = [
            ("Url", issuer),
            ("ClientIDList.member.1", audience),
            ("ThumbprintList.member.1", &"0".repeat(40)),
        ];
        strict.ask_iam("CreateOpenIDConnectProvider", &provider);
    }
    assert_eq!(notes("https://a.example.com/own"), "[]");
    assert!(notes("https://b.example.com").contains("lacks the audience"));
}

#[test]
fn a_profile_of_aws_login_gives_credentials_and_a_bad_ca_bundle_is_named() {
    let strict = StrictAws::alone("us-east-1");
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("config");
    let profile =
        "[default]\nlogin_session = arn:aws:iam::123456789012:user/operator\nregion = us-east-1\n";
    std::fs::write(&config, profile).unwrap();
    let token = json!({
        "accessToken": {
            "accessKeyId": "signed-in",
            "secretAccessKey": "test",
            "sessionToken": "test",
            "accountId": "123456789012",
            "expiresAt": "2200-01-01T00:00:00Z",
        },
        "tokenType": "aws_sigv4",
        "refreshToken": "unused",
        "clientId": "unused",
        "dpopKey": "unused",
    });
    // The cache names a token after the SHA-256 of its session.
    let cached = "05d4293b920f9332873333ef86001c397e826748e69c2ddcd0f661ed93f13355.json";
    std::fs::write(folder.path().join(cached), token.to_string()).unwrap();
    let mut command = joiner(&["catalog", "--from-account"]);
    command
        .env_remove("AWS_ACCESS_KEY_ID")
        .env_remove("AWS_SECRET_ACCESS_KEY")
        .env("AWS_ENDPOINT_URL", strict.endpoint())
        .env("AWS_CONFIG_FILE", &config)
        .env("AWS_LOGIN_CACHE_DIRECTORY", folder.path());
    let ran = run(&mut command, "");
    assert!(ran.code == 0 && ran.stdout.contains("m5.large"), "{ran:#?}");

    let ran = run(command.env("AWS_CA_BUNDLE", &config), "");
    assert!(
        ran.code == 2 && ran.stderr.contains("AWS_CA_BUNDLE"),
        "{ran:#?}"
    );
}

/// Each run is allowed up to three writes and is then refused, as if it had been killed.
#[test]
fn apply_and_destroy_finish_wherever_they_were_cut_short() {
    let _permit = HeavyTestPermit::take();
    let strict = account();
    let allowance = Arc::new(AtomicUsize::new(0));
    let left = allowance.clone();
    strict.intercept(move |request| {
        let is_spent = is_write(request)
            && left
                .fetch_update(Ordering::SeqCst, Ordering::SeqCst, |n| n.checked_sub(1))
                .is_err();
        is_spent.then(|| Fault::Answer(Reply::denied(request)))
    });
    let cut_short = |args: &str| {
        let attempt = |index: &usize| {
            allowance.store(1 + index % 3, Ordering::SeqCst);
            let ran = infra_with_input(&strict, args, "");
            assert!([0, 3].contains(&ran.code), "{ran:#?}");
            ran.code == 0
        };
        (0..60)
            .find(attempt)
            .expect("it gets further with each run")
    };
    assert!(cut_short("apply --yes") > 10);
    assert_eq!(
        (
            infra(&strict, "plan", 0).stdout.as_str(),
            inventory(&strict).len()
        ),
        ("No changes.\n", 14)
    );
    assert!(cut_short("destroy --yes") > 10);
    assert_eq!(inventory(&strict), [SPOT_ROLE]);
}

#[test]
fn a_spot_warning_travels_from_the_event_bus_to_a_new_node() {
    let cluster = running::start();
    let strict = account();
    let _kubelets = kubelets(&cluster);
    let outputs = infra(&strict, "apply --yes -o json", 0).json()["outputs"].clone();
    let queue = &outputs["interruption-queue"];
    let by_infra = strict.requests().len();
    let mut class = node_class();
    let mut pool = pool(4);
    class["spec"]["role"] = outputs["linux-node-role"].clone();
    pool["spec"]["template"]["spec"]["requirements"][1]["values"] = json!(["spot"]);
    cluster.apply(&list_of([
        class,
        pool,
        deployment("web", 2, "500m", "512Mi"),
    ]));
    let controller = controller(
        &cluster,
        &strict,
        &["--interruption-queue", queue.as_str().unwrap()],
    );
    let running_pods = || {
        Some(pods_of(&cluster, "web")).filter(|pods| pods.len() == 2 && pods.iter().all(is_ready))
    };
    let old_node = eventually("the pods to run", running_pods)[0]["spec"]["nodeName"].clone();
    let old = cluster.claims().remove(0);

    let detail =
        json!({"instance-id": instance_id(&old), "instance-action": "terminate"}).to_string();
    let event = json!({
        "Source": "aws.ec2",
        "DetailType": "EC2 Spot Instance Interruption Warning",
        "Detail": detail,
    });
    strict.ask_json("events", "PutEvents", &json!({"Entries": [event]}));
    until("the old claim to go", || {
        cluster
            .claims()
            .iter()
            .all(|claim| name(claim) != name(&old))
    });
    assert!(
        eventually("the pods to run again", running_pods)
            .iter()
            .all(|pod| pod["spec"]["nodeName"] != old_node)
    );
    let market = |claim: &Value| {
        ["node.kubernetes.io/instance-type", running::ZONE]
            .map(|key| claim["metadata"]["labels"][key].clone())
    };
    assert!(
        matches!(cluster.claims().as_slice(), [new] if market(new) != market(&old)),
        "{}",
        controller.log()
    );
    assert!(
        cluster
            .list("/api/v1/events")
            .iter()
            .any(|event| event["reason"] == "SpotInterrupted")
    );
    let counts = strict.ask_json(
        "sqs",
        "GetQueueAttributes",
        &json!({"QueueUrl": queue_url(&strict, queue), "AttributeNames": ["All"]}),
    );
    assert_eq!(
        ["", "NotVisible"]
            .map(|suffix| &counts["Attributes"][format!("ApproximateNumberOfMessages{suffix}")]),
        ["0", "0"]
    );

    cluster.kubectl(&[
        "delete",
        "deployments,nodepools,ec2nodeclasses",
        "--all",
        "--timeout=240s",
    ]);
    let requests = strict.requests();
    let put = requests
        .iter()
        .find(|request| request.params.get("PolicyName") == "controller")
        .unwrap();
    let policy = serde_json::from_str(put.params.get("PolicyDocument")).unwrap();
    for access in requests[by_infra..]
        .iter()
        .flat_map(|request| &request.accesses)
    {
        assert!(allows(&policy, access), "{access:#?}");
    }
    drop(controller);
    infra(&strict, "destroy --yes", 0);
    assert_eq!(inventory(&strict), [SPOT_ROLE]);
}
