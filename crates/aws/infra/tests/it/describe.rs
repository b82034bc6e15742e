//! Which resources are described, what they are named, and which options are refused.

use std::collections::BTreeSet;

use joiner_aws_infra::{
    ClusterLocation, Error, InfraPart, InfraResource, Options, PodCredentials, describe,
};

use crate::{ACCOUNT, demo, described};

#[test]
fn names_never_change() {
    // The hash in the name comes from `printf us-east-1/demo | sha256sum`.
    assert_eq!(demo().location.queue_name(), "joiner-demo-76f38e5937");
}

#[test]
fn similar_clusters_share_no_name_and_every_name_is_legal() {
    let long = "x".repeat(99);
    let clusters = [
        "a.b",
        "a-b",
        "A-B",
        "a_b",
        "a",
        "a-spot",
        &format!("{long}1"),
        &format!("{long}2"),
    ]
    .map(String::from);
    let options = Options {
        agent_service_account: Some("agent".into()),
        ..Options::default()
    };
    let mut seen = BTreeSet::new();
    for (cluster, region) in clusters
        .iter()
        .flat_map(|cluster| [(cluster, "us-east-1"), (cluster, "us-east-2")])
    {
        for resource in described(cluster, region, options.clone()).resources {
            if let InfraResource::Queue(_) | InfraResource::Rule(_) | InfraResource::Role(_) =
                resource
            {
                let name = resource.name();
                assert!(
                    name.len() <= 64
                        && name
                            .chars()
                            .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)),
                    "{name}"
                );
                assert!(seen.insert(name.to_lowercase()), "{name}");
            }
        }
    }
    assert_eq!(seen.len(), 16 * 11);
}

#[test]
fn the_longest_names_stay_within_the_limits_on_policies() {
    let options = Options {
        namespace: "n".repeat(63),
        service_account: "s".repeat(253),
        pass_roles: vec!["r".repeat(64); 4],
        ..Options::default()
    };
    for region in ["ap-southeast-7", "cn-northwest-1", "us-gov-west-1"] {
        for resource in described(&"x".repeat(100), region, options.clone()).resources {
            match resource {
                InfraResource::Queue(queue) => assert!(queue.policy.to_string().len() <= 8_192),
                InfraResource::Role(role) => {
                    assert!(
                        role.inline_policies
                            .values()
                            .map(|policy| policy.to_string().len())
                            .sum::<usize>()
                            <= 10_240
                    );
                    assert!(role.trust.to_string().len() <= 2_048);
                }
                _ => {}
            }
        }
    }
}

#[test]
fn a_policy_over_the_limit_is_refused() {
    let options = Options {
        pass_roles: vec!["r".repeat(64); 60],
        ..Options::default()
    };
    assert!(matches!(
        describe(demo().location, options),
        Err(Error::OverLimit { limit: 10_240, .. })
    ));
}

#[test]
fn malformed_input_names_its_flag() {
    let flag = |error| {
        if let Error::Malformed { flag, .. } = error {
            flag
        } else {
            panic!("{error}")
        }
    };
    for cluster in [
        "",
        "-a",
        "a b",
        "a*",
        "${aws:username}",
        "é",
        &"x".repeat(101),
    ] {
        assert_eq!(
            flag(ClusterLocation::new(cluster, "us-east-1", ACCOUNT).unwrap_err()),
            "--cluster-name"
        );
    }
    for region in ["", "us-east-1a", "US-EAST-1", "*"] {
        assert_eq!(
            flag(ClusterLocation::new("a", region, ACCOUNT).unwrap_err()),
            "--region"
        );
    }
    assert_eq!(
        flag(ClusterLocation::new("a", "us-east-1", "12345678901").unwrap_err()),
        "--account-id"
    );
    let bad = || vec!["${a}".to_owned()];
    let base = Options::default;
    for (options, expected) in [
        (
            Options {
                namespace: "*".into(),
                ..base()
            },
            "--namespace",
        ),
        (
            Options {
                service_account: "A".into(),
                ..base()
            },
            "--service-account",
        ),
        (
            Options {
                pass_roles: bad(),
                ..base()
            },
            "--pass-role",
        ),
        (
            Options {
                node_policies: bad(),
                ..base()
            },
            "--node-policy",
        ),
        (
            Options {
                log_groups: bad(),
                ..base()
            },
            "--log-group",
        ),
        (
            Options {
                identity: PodCredentials::Irsa("example.com".into()),
                ..base()
            },
            "--oidc-issuer",
        ),
    ] {
        assert_eq!(
            flag(describe(demo().location, options).unwrap_err()),
            expected
        );
    }
}

#[test]
fn a_self_managed_cluster_needs_an_issuer_only_for_the_roles_of_pods() {
    let options = Options {
        self_managed: true,
        ..Options::default()
    };
    assert_eq!(
        describe(demo().location, options.clone()),
        Err(Error::NoIssuer)
    );
    let nodes = describe(
        demo().location,
        Options {
            parts: [InfraPart::NodeRoles].into(),
            ..options
        },
    )
    .unwrap();
    let kinds: Vec<_> = nodes.resources.iter().map(InfraResource::kind).collect();
    assert_eq!(kinds, ["role", "role", "service-linked-role"]);
}
