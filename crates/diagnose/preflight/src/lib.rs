//! Preflight checks: whether the nodes of an EC2NodeClass will join, judged before any is launched.
//!
//! The caller gathers the facts, and nothing here does I/O. Each fact is either known or an
//! [`UnknownFact`]. A check that needs an unknown fact is reported as not checked, unless what it
//! does know is enough to fail it. A check that does not apply, such as one for Windows on a Linux
//! class, gives no result.

mod access;
mod account;
mod addons;
mod bottlerocket;
mod cluster;
mod cluster_identity;
mod kubelet;
mod launch;
mod network;
mod outcome;
mod parsed_user_data;
mod policy;
mod queue;
mod reachability;
mod role;
mod traffic_rules;
mod user_data;
mod vpc;

use joiner_model::preflight::{CheckResult, PreflightSubject};
use joiner_model::{NodeClass, Timestamp};

pub use account::*;
pub use cluster::{ClusterFacts, ObjectQuery};
pub use network::*;
pub use queue::{QueueFacts, QueueRule, check_queue};

use self::outcome::CheckOutcome;
use self::parsed_user_data::ParsedUserData;

/// Something that a check needs to know, or the reason why it is not known.
pub type Fact<T> = Result<T, UnknownFact>;

/// Why a fact is not known.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UnknownFact {
    pub reason: String,
    /// The permission that was missing, if that is the reason.
    pub permission: Option<String>,
}

impl UnknownFact {
    pub fn new(reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            permission: None,
        }
    }

    pub fn denied(permission: &str) -> Self {
        Self {
            reason: format!("not allowed to {permission}"),
            permission: Some(permission.to_owned()),
        }
    }
}

impl From<&UnknownFact> for UnknownFact {
    fn from(unknown: &UnknownFact) -> Self {
        unknown.clone()
    }
}

/// The cluster's settings that the controller writes into the user data of new nodes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClusterSettings {
    pub cluster_name: Option<String>,
    pub endpoint: Option<String>,
    pub ca_bundle: Option<String>,
    pub service_cidr: Option<String>,
    pub dns_ip: Option<String>,
    /// The control plane's version, such as `1.34`.
    pub kubernetes_version: Option<String>,
}

/// Everything that the checks of one EC2NodeClass read.
#[derive(Debug, Clone)]
pub struct ClassFacts {
    pub subject: PreflightSubject,
    pub now: Timestamp,
    pub cluster_settings: ClusterSettings,
    pub cluster: ClusterFacts,
    pub account: AccountFacts,
}

/// What each check is given: the facts, and the user data that is rendered from them.
struct CheckContext<'a> {
    facts: &'a ClassFacts,
    class: &'a NodeClass,
    account: &'a AccountFacts,
    rendered: Result<String, joiner_bootstrap::Error>,
    parsed: Fact<ParsedUserData>,
}

/// A check's name, the ids of the causes that it looks for, and its function.
type Check = (
    &'static str,
    &'static [&'static str],
    fn(&CheckContext) -> Fact<CheckOutcome>,
);

/// The name of the check of Bottlerocket's settings, which `joiner migrate check` reports too.
pub const BOTTLEROCKET_SETTINGS_CHECK: &str = "bottlerocket-settings";

/// Every check of an EC2NodeClass, in the order in which a node would meet the faults.
const CHECKS: &[Check] = &[
    ("image", &["L7", "B9"], launch::image),
    ("volume-size", &["L9"], launch::volume_size),
    ("ebs-key", &["L8"], launch::ebs_key),
    ("subnets", &["L3"], launch::subnets),
    ("security-groups", &["L10"], launch::security_groups),
    ("instance-profile", &["L6"], launch::instance_profile),
    ("spot-role", &["L4"], launch::spot_role),
    ("dry-runs", &["L5"], launch::dry_runs),
    ("instance-metadata", &["L12"], launch::instance_metadata),
    (
        "user-data",
        &["L11", "B1", "B2", "B6", "W1"],
        user_data::format,
    ),
    ("cluster-settings", &["B3"], user_data::cluster_settings),
    (BOTTLEROCKET_SETTINGS_CHECK, &["B7"], bottlerocket::settings),
    ("boot-script", &[], user_data::script),
    ("kubelet-labels", &["K1"], kubelet::labels),
    ("kubelet-flags", &["K2"], kubelet::flags),
    ("kubelet-reservations", &["K3"], kubelet::reservations),
    ("kubelet-version", &[], kubelet::version),
    ("cluster-name", &["A4"], cluster_identity::name),
    ("cluster-endpoint", &["K6"], cluster_identity::endpoint),
    ("cluster-ca", &["K7"], cluster_identity::ca_bundle),
    ("service-range", &["W8"], cluster_identity::service_range),
    ("ip-family", &["W9"], cluster_identity::ip_family),
    ("vpc-dns", &["A7"], vpc::dns),
    ("ec2-path", &["B4"], reachability::ec2),
    ("api-path", &["K5"], reachability::api_server),
    (
        "node-access",
        &["A1", "A2", "A3", "A8", "W6"],
        access::node_access,
    ),
    ("ecr-path", &["R1"], reachability::registry),
    ("image-pull", &["R2"], role::image_pull),
    ("cni", &["R1"], addons::cni),
    ("windows-ipam", &["W7"], addons::windows_ipam),
    ("webhooks", &["R4"], addons::webhooks),
    ("startup-taints", &["R5"], addons::startup_taints),
    ("kubelet-port", &[], vpc::kubelet_port),
    ("dns-port", &[], vpc::dns_port),
    ("node-logs", &[], role::logs),
    ("boot-logs", &[], role::boot_logs),
];

/// Returns the name of every check, including that of the interruption queue.
pub fn check_names() -> impl Iterator<Item = &'static str> {
    CHECKS.iter().map(|(name, ..)| *name).chain([queue::NAME])
}

/// Runs every check that applies to an EC2NodeClass.
pub fn check_class(facts: &ClassFacts) -> Vec<CheckResult> {
    // The annotation that adds the boot log shipper is dropped, so that the checks judge only what
    // the user wrote.
    let plain = NodeClass {
        annotations: Default::default(),
        ..NodeClass::clone(&facts.subject.class)
    };
    let rendered = user_data::render(
        facts,
        &plain,
        facts
            .cluster_settings
            .cluster_name
            .as_deref()
            .unwrap_or("$name"),
    );
    let parsed = match &rendered {
        Ok(text) => Ok(ParsedUserData::read(text)),
        Err(_) => Err(UnknownFact::new("the user data cannot be made")),
    };
    let context = CheckContext {
        facts,
        class: &facts.subject.class,
        account: &facts.account,
        rendered,
        parsed,
    };
    CHECKS
        .iter()
        .filter_map(|(name, causes, check)| outcome::result(name, causes, check(&context)))
        .collect()
}

impl CheckContext<'_> {
    /// Returns the EKS cluster, or `None` if the cluster is self-managed.
    fn eks(&self) -> Fact<Option<&EksCluster>> {
        match self.account.eks.as_ref()? {
            None if self.expects_eks() => Err(UnknownFact::new("EKS has no cluster of this name")),
            found => Ok(found.as_ref()),
        }
    }

    /// Whether the cluster must be EKS: nodes are sent to an EKS endpoint, or only EKS could give
    /// them an endpoint.
    fn expects_eks(&self) -> bool {
        let configured = self.facts.cluster_settings.endpoint.as_deref();
        let written = self
            .parsed
            .as_ref()
            .ok()
            .and_then(|parsed| parsed.endpoint.as_deref());
        match written.or(configured) {
            Some(endpoint) => [".eks.amazonaws.com", ".api.aws"]
                .iter()
                .any(|domain| endpoint.contains(domain)),
            None => self.class.family() != joiner_model::ImageFamily::Custom,
        }
    }

    fn is_windows(&self) -> bool {
        match user_data::systems(self).first() {
            Some((system, _)) => *system == parsed_user_data::NodeOs::Windows,
            None => self
                .parsed
                .as_ref()
                .is_ok_and(|parsed| parsed.is_powershell),
        }
    }

    fn role(&self) -> Fact<&RoleFacts> {
        match self.account.identity.as_ref()? {
            NodeIdentity::Role(role) => Ok(role),
            _ => Err(UnknownFact::new("the class has no usable role")),
        }
    }
}
