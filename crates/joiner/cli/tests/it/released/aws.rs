//! What needs an account: the names that the controller gives, and the output of `joiner infra`.

use joiner_testbed::aws::StrictAws;
use joiner_testbed::objects::{list_of, node_class, pool};
use joiner_testbed::released::Interface;
use joiner_testbed::{Cluster, ControlPlane, HeavyTestPermit, eventually};
use serde_json::json;

use super::assert_has_released_keys;
use crate::support::{joiner, run};

/// The controller deletes only the launch templates and instance profiles that it knows as its own
/// by these marks. The digests in their names may change, since nothing is looked up by them that
/// cannot be made again.
#[test]
fn launch_templates_and_instance_profiles_keep_their_prefixes_and_tags() {
    let cluster = Cluster::new(
        ControlPlane::start_api_server(),
        env!("CARGO_BIN_EXE_joiner"),
    );
    let strict = StrictAws::with_moto(&[]);
    strict.create_role("node");
    cluster.apply(&list_of([node_class(), pool(4)]));
    let flags = ["--cluster-name=test", "--disable-leader-election"];
    let _controller = cluster.controller(&flags, &[("AWS_ENDPOINT_URL", &strict.endpoint())]);
    let class = cluster
        .get("/apis/karpenter.k8s.aws/v1/ec2nodeclasses/default")
        .unwrap();
    let uid = class["metadata"]["uid"].as_str().unwrap();

    let mut marks = Interface::default();
    for (action, name_key, tags_key) in [
        (
            "ec2:CreateLaunchTemplate",
            "LaunchTemplateName",
            "TagSpecification.1.Tag",
        ),
        (
            "iam:CreateInstanceProfile",
            "InstanceProfileName",
            "Tags.member",
        ),
    ] {
        let params = eventually(action, || strict.requests_for(action).pop()).params;
        let prefix = params
            .get(name_key)
            .trim_end_matches(|it: char| it.is_ascii_hexdigit());
        marks.add(action, [format!("prefix {prefix}")]);
        marks.add(
            action,
            params
                .tags(tags_key)
                .iter()
                .map(|(key, it)| format!("tag {key}={it}")),
        );
        if params.has("Path") {
            marks.add(
                action,
                [format!("path {}", params.get("Path").replace(uid, "UID"))],
            );
        }
    }
    marks.assert_includes_list("aws-controller");
}

#[test]
fn infra_keeps_its_exit_statuses_and_json_keys() {
    let _permit = HeavyTestPermit::take();
    let strict = StrictAws::with_moto(&[]);
    let infra = |args: &[&str], status, output| {
        let mut command = joiner(&["infra"]);
        command
            .args(args)
            .args(["--only=queue", "--cluster-name=test", "--region=us-east-1"]);
        let ran = run(
            command
                .arg("-ojson")
                .env("AWS_ENDPOINT_URL", strict.endpoint()),
            "",
        );
        assert_eq!(ran.code, status, "{ran:#?}");
        assert_has_released_keys(output, &ran.json());
    };
    infra(&["apply", "--yes"], 0, "infra-apply");
    let queue = strict.ask_json("sqs", "ListQueues", &json!({}))["QueueUrls"][0].take();
    let drift = json!({"QueueUrl": queue, "Attributes": {"MessageRetentionPeriod": "60"}});
    strict.ask_json("sqs", "SetQueueAttributes", &drift);
    infra(&["plan"], 1, "infra-plan");
    infra(&["destroy", "--yes"], 0, "infra-destroy");
}
