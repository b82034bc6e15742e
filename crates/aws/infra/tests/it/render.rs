//! `.ci/checks/cloudformation` lints the snapshots of templates.

use insta::assert_snapshot;
use joiner_aws_infra::{Description, Identity, Options, Part, render};

use crate::{demo, described};

fn cases() -> [(&'static str, Description); 4] {
    let kops = Options {
        self_managed: true,
        identity: Identity::Irsa("https://discovery.example.com/prod.k8s.local/".into()),
        pass_roles: vec!["nodes.prod.k8s.local".into()],
        ..Options::default()
    };
    let everything = Options {
        namespace: "joiner".into(),
        agent_service_account: Some("joiner-agent".into()),
        aws_auth: true,
        ipv6: true,
        node_policies: vec!["arn:aws-us-gov:iam::012345678901:policy/volumes".into()],
        log_groups: vec!["/audit".into(), "/teams/*".into()],
        ..Options::default()
    };
    let only_queue = Options { parts: [Part::Queue].into(), ..Options::default() };
    [
        ("eks", demo()),
        ("china-self-managed", described("prod.k8s.local", "cn-northwest-1", kops)),
        ("govcloud-long-name", described(&"Long_name-".repeat(10), "us-gov-west-1", everything)),
        ("only-queue", described("0123", "eu-west-1", only_queue)),
    ]
}

#[test]
fn every_format() {
    for (name, description) in cases() {
        assert_snapshot!(format!("{name}.cloudformation"), render::cloudformation(&description));
        assert_snapshot!(format!("{name}.terraform"), render::terraform(&description));
        assert_snapshot!(format!("{name}.helm-values"), render::helm_values(&description));
    }
    assert_snapshot!("eks.aws-auth", render::aws_auth(&demo()));
}

#[test]
fn no_arn_leaves_its_partition() {
    for (name, description) in cases() {
        let template = render::cloudformation(&description);
        let ours = format!("'arn:{}:", description.site.partition());
        assert_eq!(template.matches("'arn:").count(), template.matches(&ours).count(), "{name}");
    }
}
