//! Snapshots of the rendered templates. `.ci/checks/cloudformation` also lints them.

use insta::assert_snapshot;
use joiner_aws_infra::{DesiredState, InfraPart, Options, PodCredentials, render};

use crate::{demo, described};

fn cases() -> [(&'static str, DesiredState); 4] {
    let kops = Options {
        self_managed: true,
        identity: PodCredentials::Irsa("https://discovery.example.com/prod.k8s.local/".into()),
        pass_roles: vec!["nodes.prod.k8s.local".into()],
        ..Options::default()
    };
    let everything = Options {
        namespace: "joiner".into(),
        agent_service_account: Some("joiner-agent".into()),
        aws_auth: true,
        ipv6: true,
        node_policies: vec!["arn:aws-us-gov:iam::012345678901:policy/volumes".into()],
        tags: [("cost center".to_owned(), "r+d/42".to_owned())].into(),
        permissions_boundary: Some("arn:aws-us-gov:iam::012345678901:policy/boundary".into()),
        log_groups: vec!["/audit".into(), "/teams/*".into()],
        ..Options::default()
    };
    let only_queue = Options {
        parts: [InfraPart::Queue].into(),
        ..Options::default()
    };
    [
        ("eks", demo()),
        (
            "china-self-managed",
            described("prod.k8s.local", "cn-northwest-1", kops),
        ),
        (
            "govcloud-long-name",
            described(&"Long_name-".repeat(10), "us-gov-west-1", everything),
        ),
        ("only-queue", described("0123", "eu-west-1", only_queue)),
    ]
}

#[test]
fn every_format() {
    for (name, desired) in cases() {
        assert_snapshot!(
            format!("{name}.cloudformation"),
            render::cloudformation(&desired)
        );
        assert_snapshot!(format!("{name}.terraform"), render::terraform(&desired));
        assert_snapshot!(format!("{name}.helm-values"), render::helm_values(&desired));
    }
    assert_snapshot!("eks.aws-auth", render::aws_auth(&demo()));
}

#[test]
fn no_arn_leaves_its_partition() {
    for (name, desired) in cases() {
        let template = render::cloudformation(&desired);
        let ours = format!("'arn:{}:", desired.location.partition());
        assert_eq!(
            template.matches("'arn:").count(),
            template.matches(&ours).count(),
            "{name}"
        );
    }
}
