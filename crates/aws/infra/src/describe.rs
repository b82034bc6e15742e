//! Decides which AWS resources should exist for a cluster. `plan`, `apply` and `render` all start
//! from this one description.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::location::{AGENT, CONTROLLER, LINUX_NODE, WINDOWS_NODE};
use crate::{
    AccessEntry, ClusterLocation, Error, EventRule, IamRole, InfraPart, InfraResource, Options,
    PodCredentials, PodIdentity, Queue, RuleTarget, policy,
};

/// IAM's limit on all the inline policies of a role together, without white space.
const INLINE_CHARACTERS: usize = 10_240;
const TRUST_CHARACTERS: usize = 2_048;
const MANAGED_POLICIES: usize = 10;

/// The resources that should exist for one cluster.
#[derive(Debug, Clone, PartialEq)]
pub struct DesiredState {
    pub location: ClusterLocation,
    pub options: Options,
    /// Each resource comes after those that it depends on.
    pub resources: Vec<InfraResource>,
}

impl DesiredState {
    /// Returns the tags of a resource that `tool` creates: the user's own, and Joiner's.
    pub(crate) fn tags_of(&self, tool: &str) -> BTreeMap<String, String> {
        let mut tags = self.options.tags.clone();
        tags.extend(self.location.tags_of(tool));
        tags
    }
}

/// Describes the resources that the options ask for. Fails if an option is malformed, or if a role
/// would be over one of IAM's limits.
pub fn describe(location: ClusterLocation, options: Options) -> Result<DesiredState, Error> {
    options.check()?;
    let mut resources = Vec::new();
    for part in &options.parts {
        resources.extend(match part {
            InfraPart::Queue => queue(&location),
            InfraPart::ControllerRole => controller_role(&location, &options),
            InfraPart::NodeRoles => node_roles(&location, &options),
        });
    }
    if options.has_spot_role() {
        resources.push(InfraResource::SpotRole);
    }
    for resource in &resources {
        if let InfraResource::Role(role) = resource {
            check_limits(role)?;
        }
    }
    Ok(DesiredState {
        location,
        options,
        resources,
    })
}

/// Returns the name suffix and the event pattern of each EventBridge rule.
pub(crate) fn patterns() -> [(&'static str, Value); 6] {
    let ec2 = |detail_type: &str| json!({"source": ["aws.ec2"], "detail-type": [detail_type]});
    let mut state = ec2("EC2 Instance State-change Notification");
    state["detail"] = json!({"state": ["shutting-down", "stopped", "stopping", "terminated"]});
    let health = json!({
        "source": ["aws.health"],
        "detail-type": ["AWS Health Event"],
        "detail": {"service": ["EC2"], "eventTypeCategory": ["scheduledChange"]},
    });
    let lifecycle = json!({
        "source": ["aws.autoscaling"],
        "detail-type": [
            "EC2 Instance-launch Lifecycle Action",
            "EC2 Instance-terminate Lifecycle Action",
        ],
    });
    [
        ("spot", ec2("EC2 Spot Instance Interruption Warning")),
        ("rebalance", ec2("EC2 Instance Rebalance Recommendation")),
        ("state", state),
        (
            "reservation",
            ec2("EC2 Capacity Reservation Instance Interruption Warning"),
        ),
        ("maintenance", health),
        ("lifecycle", lifecycle),
    ]
}

fn queue(location: &ClusterLocation) -> Vec<InfraResource> {
    let rules = patterns().map(|(suffix, pattern)| EventRule {
        name: location.name(suffix),
        pattern,
        enabled: true,
        targets: [(
            "queue".to_owned(),
            RuleTarget {
                arn: location.queue_arn(),
                rewrites_input: false,
            },
        )]
        .into(),
    });
    let rule_arns = rules
        .iter()
        .map(|rule| location.arn("events", &format!("rule/{}", rule.name)))
        .collect();
    let queue = Queue {
        name: location.queue_name(),
        // Four days are enough to outlast an outage of the controller over a weekend.
        retention_seconds: 4 * 24 * 3600,
        delay_seconds: 0,
        visibility_seconds: 30,
        // This is the largest event that EventBridge delivers.
        max_message_bytes: 256 * 1024,
        encrypted: true,
        policy: policy::queue(location, rule_arns),
    };
    [InfraResource::Queue(queue)]
        .into_iter()
        .chain(rules.map(InfraResource::Rule))
        .collect()
}

fn controller_role(location: &ClusterLocation, options: &Options) -> Vec<InfraResource> {
    let role = IamRole {
        managed_policies: options.controller_policies.iter().cloned().collect(),
        inline_policies: [(
            "controller".to_owned(),
            policy::controller(location, options),
        )]
        .into(),
        ..IamRole::default()
    };
    for_pods(
        location,
        options,
        CONTROLLER,
        (
            &options.namespace,
            std::slice::from_ref(&options.service_account),
        ),
        role,
    )
}

/// Names a role, and lets some ServiceAccounts of a namespace assume it. With Pod Identity, their
/// associations are returned too.
fn for_pods(
    location: &ClusterLocation,
    options: &Options,
    suffix: &str,
    pods: (&str, &[String]),
    role: IamRole,
) -> Vec<InfraResource> {
    let (namespace, accounts) = pods;
    let role = IamRole {
        name: location.name(suffix),
        trust: policy::pod_trust(location, options, namespace, accounts),
        permissions_boundary: options.permissions_boundary.clone(),
        ..role
    };
    let mut resources = vec![InfraResource::Role(role)];
    if options.identity == PodCredentials::PodIdentity {
        resources.extend(accounts.iter().map(|account| {
            InfraResource::PodIdentity(PodIdentity {
                namespace: namespace.to_owned(),
                service_account: account.clone(),
                role_arn: location.role_arn(suffix),
            })
        }));
    }
    resources
}

fn node_roles(location: &ClusterLocation, options: &Options) -> Vec<InfraResource> {
    let mut resources = Vec::new();
    // A role can have only one access entry, and an entry is for one operating system, so each
    // needs its own role.
    for (suffix, kind) in [(LINUX_NODE, "EC2_LINUX"), (WINDOWS_NODE, "EC2_WINDOWS")] {
        resources.push(InfraResource::Role(node_role(location, options, suffix)));
        if !options.self_managed && !options.aws_auth {
            resources.push(InfraResource::AccessEntry(AccessEntry {
                role_arn: location.role_arn(suffix),
                kind: kind.into(),
            }));
        }
    }
    if options.agent_service_account.is_some() {
        let inline_policies =
            [("telemetry".to_owned(), policy::telemetry(location, options))].into();
        let pods = (&*options.agent_namespace, &*options.agent_accounts());
        resources.extend(for_pods(
            location,
            options,
            AGENT,
            pods,
            IamRole {
                inline_policies,
                ..IamRole::default()
            },
        ));
    }
    resources
}

fn node_role(location: &ClusterLocation, options: &Options, suffix: &str) -> IamRole {
    let is_linux = suffix == LINUX_NODE;
    let is_eks = !options.self_managed;
    let managed = [
        ("AmazonEC2ContainerRegistryPullOnly", true),
        ("AmazonSSMManagedInstanceCore", true),
        ("AmazonEKSWorkerNodePolicy", is_eks),
        ("AmazonEKS_CNI_Policy", is_eks && is_linux && !options.ipv6),
    ];
    let managed = (managed.into_iter().filter(|(_, wanted)| *wanted))
        .map(|(name, _)| format!("arn:{}:iam::aws:policy/{name}", location.partition()));
    // Pod Identity does not reach pods on Windows.
    let agent_has_role = options.agent_service_account.is_some()
        && (is_linux || options.identity != PodCredentials::PodIdentity);
    let mut inline_policies = BTreeMap::new();
    if agent_has_role {
        inline_policies.insert("boot-logs".to_owned(), policy::boot_logs(location));
    } else {
        inline_policies.insert("telemetry".to_owned(), policy::telemetry(location, options));
    }
    if is_linux && options.ipv6 {
        inline_policies.insert("ipv6".to_owned(), policy::ipv6_cni(location));
    }
    if !is_eks {
        inline_policies.insert("node".to_owned(), policy::self_managed_node());
    }
    IamRole {
        name: location.name(suffix),
        trust: policy::node_trust(location),
        managed_policies: managed
            .chain(options.node_policies.iter().cloned())
            .collect(),
        inline_policies,
        permissions_boundary: options.permissions_boundary.clone(),
    }
}

fn check_limits(role: &IamRole) -> Result<(), Error> {
    let inline = role
        .inline_policies
        .values()
        .map(|policy| policy.to_string().len())
        .sum();
    let limits = [
        ("characters of inline policies", inline, INLINE_CHARACTERS),
        (
            "characters of trust policy",
            role.trust.to_string().len(),
            TRUST_CHARACTERS,
        ),
        (
            "managed policies",
            role.managed_policies.len(),
            MANAGED_POLICIES,
        ),
    ];
    match limits.into_iter().find(|(_, found, limit)| found > limit) {
        Some((what, found, limit)) => Err(Error::OverLimit {
            role: role.name.clone(),
            what,
            found,
            limit,
        }),
        None => Ok(()),
    }
}
