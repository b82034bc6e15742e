//! The one description of what should exist.

use serde_json::{Value, json};

use crate::site::{AGENT, CONTROLLER, LINUX_NODE, WINDOWS_NODE};
use crate::{
    AccessEntry, Error, Identity, Options, Part, PodIdentity, Queue, Resource, Role, Rule, Site, Target, policy,
};

/// Of all the inline policies of a role together, without white space.
const INLINE_CHARACTERS: usize = 10_240;
const TRUST_CHARACTERS: usize = 2_048;
const MANAGED_POLICIES: usize = 10;

#[derive(Debug, Clone, PartialEq)]
pub struct Description {
    pub site: Site,
    pub options: Options,
    /// Each comes after those that it needs.
    pub resources: Vec<Resource>,
}

pub fn describe(site: Site, options: Options) -> Result<Description, Error> {
    options.check()?;
    let mut resources = Vec::new();
    for part in &options.parts {
        resources.extend(match part {
            Part::Queue => queue(&site),
            Part::ControllerRole => controller_role(&site, &options),
            Part::NodeRoles => node_roles(&site, &options),
        });
    }
    for resource in &resources {
        if let Resource::Role(role) = resource {
            check_limits(role)?;
        }
    }
    Ok(Description { site, options, resources })
}

/// Each rule's suffix and pattern.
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
        "detail-type": ["EC2 Instance-launch Lifecycle Action", "EC2 Instance-terminate Lifecycle Action"],
    });
    [
        ("spot", ec2("EC2 Spot Instance Interruption Warning")),
        ("rebalance", ec2("EC2 Instance Rebalance Recommendation")),
        ("state", state),
        ("reservation", ec2("EC2 Capacity Reservation Instance Interruption Warning")),
        ("maintenance", health),
        ("lifecycle", lifecycle),
    ]
}

fn queue(site: &Site) -> Vec<Resource> {
    let rules = patterns().map(|(suffix, pattern)| Rule {
        name: site.name(suffix),
        pattern,
        enabled: true,
        targets: [("queue".to_owned(), Target { arn: site.queue_arn(), rewrites_input: false })].into(),
    });
    let rule_arns = rules.iter().map(|rule| site.arn("events", &format!("rule/{}", rule.name))).collect();
    let queue = Queue {
        name: site.queue_name(),
        // Long enough to outlast an outage of the controller over a weekend.
        retention_seconds: 4 * 24 * 3600,
        delay_seconds: 0,
        visibility_seconds: 30,
        // The largest event that EventBridge delivers.
        max_message_bytes: 256 * 1024,
        encrypted: true,
        policy: policy::queue(site, rule_arns),
    };
    [Resource::Queue(queue)].into_iter().chain(rules.map(Resource::Rule)).collect()
}

fn controller_role(site: &Site, options: &Options) -> Vec<Resource> {
    let role = Role {
        managed_policies: options.controller_policies.iter().cloned().collect(),
        inline_policies: [("controller".to_owned(), policy::controller(site, options))].into(),
        ..Role::default()
    };
    for_pods(site, options, CONTROLLER, (&options.namespace, std::slice::from_ref(&options.service_account)), role)
}

/// The role, named and trusted for some service accounts of a namespace, and what ties them together.
fn for_pods(site: &Site, options: &Options, suffix: &str, pods: (&str, &[String]), role: Role) -> Vec<Resource> {
    let (namespace, accounts) = pods;
    let role = Role { name: site.name(suffix), trust: policy::pod_trust(site, options, namespace, accounts), ..role };
    let associations =
        accounts.iter().filter(|_| options.identity == Identity::PodIdentity).map(|account| PodIdentity {
            namespace: namespace.to_owned(),
            service_account: account.clone(),
            role_arn: site.role_arn(suffix),
        });
    [Resource::Role(role)].into_iter().chain(associations.map(Resource::PodIdentity)).collect()
}

fn node_roles(site: &Site, options: &Options) -> Vec<Resource> {
    let mut resources = Vec::new();
    // A role has one access entry, and an entry is for one system.
    for (suffix, kind) in [(LINUX_NODE, "EC2_LINUX"), (WINDOWS_NODE, "EC2_WINDOWS")] {
        resources.push(Resource::Role(node_role(site, options, suffix)));
        if !options.self_managed && !options.aws_auth {
            resources.push(Resource::AccessEntry(AccessEntry { role_arn: site.role_arn(suffix), kind: kind.into() }));
        }
    }
    if options.agent_service_account.is_some() {
        let inline_policies = [("telemetry".to_owned(), policy::telemetry(site, options))].into();
        let pods = (&*options.agent_namespace, &*options.agent_accounts());
        resources.extend(for_pods(site, options, AGENT, pods, Role { inline_policies, ..Role::default() }));
    }
    resources.push(Resource::SpotRole);
    resources
}

fn node_role(site: &Site, options: &Options, suffix: &str) -> Role {
    let is_linux = suffix == LINUX_NODE;
    let is_eks = !options.self_managed;
    let managed = [
        ("AmazonEC2ContainerRegistryPullOnly", true),
        ("AmazonSSMManagedInstanceCore", true),
        ("AmazonEKSWorkerNodePolicy", is_eks),
        ("AmazonEKS_CNI_Policy", is_eks && is_linux && !options.ipv6),
    ];
    let managed = (managed.into_iter().filter(|(_, wanted)| *wanted))
        .map(|(name, _)| format!("arn:{}:iam::aws:policy/{name}", site.partition()));
    // Pod Identity does not reach pods on Windows.
    let agent_has_role =
        options.agent_service_account.is_some() && (is_linux || options.identity != Identity::PodIdentity);
    let inline = [
        ("telemetry", (!agent_has_role).then(|| policy::telemetry(site, options))),
        ("boot-logs", agent_has_role.then(|| policy::boot_logs(site))),
        ("ipv6", (is_linux && options.ipv6).then(|| policy::ipv6_cni(site))),
        ("node", (!is_eks).then(policy::self_managed_node)),
    ];
    Role {
        name: site.name(suffix),
        trust: policy::node_trust(site),
        managed_policies: managed.chain(options.node_policies.iter().cloned()).collect(),
        inline_policies: inline.into_iter().filter_map(|(name, policy)| Some((name.to_owned(), policy?))).collect(),
    }
}

fn check_limits(role: &Role) -> Result<(), Error> {
    let inline = role.inline_policies.values().map(|policy| policy.to_string().len()).sum();
    let limits = [
        ("characters of inline policies", inline, INLINE_CHARACTERS),
        ("characters of trust policy", role.trust.to_string().len(), TRUST_CHARACTERS),
        ("managed policies", role.managed_policies.len(), MANAGED_POLICIES),
    ];
    match limits.into_iter().find(|(_, found, limit)| found > limit) {
        Some((what, found, limit)) => Err(Error::OverLimit { role: role.name.clone(), what, found, limit }),
        None => Ok(()),
    }
}
