//! `joiner infra`.

#[cfg(feature = "aws")]
mod account;

use crate::support::{Ran, joiner, run};

fn render(args: &str) -> Ran {
    let args: Vec<_> = ["infra", "render"]
        .into_iter()
        .chain(args.split(' '))
        .collect();
    run(&mut joiner(&args), "")
}

const SITE: &str = "--cluster-name=demo --region=us-east-1 --account-id=012345678901";

#[test]
fn render_writes_the_chosen_parts_with_no_account_in_reach() {
    let ran = render(&format!(
        "{SITE} --format=cloudformation --only=queue,controller-role"
    ));
    let template: serde_json::Value = serde_saphyr::from_str(&ran.stdout).unwrap();
    let resources = template["Resources"].as_object().unwrap();
    assert!(
        resources.contains_key("Queue") && resources.contains_key("ControllerRole"),
        "{ran:#?}"
    );
    assert_eq!(
        (ran.code, resources.len(), ran.stderr.as_str()),
        (0, 10, "")
    );

    let values = render(&format!(
        "{SITE} --format=helm-values --oidc-issuer=https://example.com/id/1"
    ));
    let values: serde_json::Value = serde_saphyr::from_str(&values.stdout).unwrap();
    let outputs = &template["Outputs"];
    assert_eq!(
        values["settings"]["interruptionQueue"],
        outputs["InterruptionQueue"]["Value"]
    );
    assert_eq!(
        values["serviceAccount"]["annotations"]["eks.amazonaws.com/role-arn"],
        outputs["ControllerRoleArn"]["Value"]
    );
}

#[test]
fn bad_input_is_named() {
    for (args, cause) in [
        (
            "--cluster-name=demo --region=us-east-1".to_owned(),
            "needs --account-id",
        ),
        (SITE.replace("demo", "a*"), "--cluster-name \"a*\" is not"),
        (format!("{SITE} --self-managed"), "give --oidc-issuer"),
        (format!("{SITE} --identity=irsa"), "needs --oidc-issuer"),
        (format!("{SITE} --only=queues"), "controller-role"),
    ] {
        let ran = render(&format!("--format=terraform {args}"));
        assert!(
            ran.code == 2 && ran.stdout.is_empty() && ran.stderr.contains(cause),
            "{ran:#?}"
        );
    }
}

#[test]
fn tags_and_boundaries_that_aws_would_refuse_are_bad_input() {
    for (flags, complaint) in [
        ("--tag=team", "KEY=VALUE"),
        ("--tag==x", "a key of 1 to 128"),
        ("--tag=team=${var.x}", "letters, digits"),
        ("--tag=AWS:team=x", "reserved"),
        ("--tag=joiner.sh/cluster=other", "reserved"),
        ("--tag=team=a --tag=Team=b", "ignores the case"),
        (
            "--permissions-boundary=boundary",
            "the ARN of a managed policy",
        ),
    ] {
        let ran = render(&format!("{SITE} --format=terraform {flags}"));
        assert!(ran.code == 2 && ran.stderr.contains(complaint), "{ran:#?}");
    }
}
