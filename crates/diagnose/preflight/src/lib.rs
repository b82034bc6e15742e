//! Whether the nodes of a class will join, judged before any is launched. Facts go in, and results come out.
//!
//! Each fact is either known or a [`UnknownFact`]. A check that meets a gap is not checked, unless what it does know is enough
//! to fail it. A check that does not apply, such as one for Windows on a Linux class, gives no result.

mod access;
mod account;
mod addons;
mod boot;
mod bottlerocket;
mod cluster;
mod filters;
mod identity;
mod kubelet;
mod launch;
mod network;
mod outcome;
mod paths;
mod policy;
mod queue;
mod role;
mod user_data;
mod vpc;

use joiner_model::preflight::{CheckResult, Subject};
use joiner_model::{NodeClass, Timestamp};

pub use account::*;
pub use cluster::{ClusterFacts, Listing};
pub use network::*;
pub use queue::{QueueFacts, QueueRule, check_queue};

use self::boot::Boot;
use self::outcome::Outcome;

pub type Fact<T> = Result<T, UnknownFact>;

/// Why a fact is not known.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UnknownFact {
    pub reason: String,
    pub permission: Option<String>,
}

impl UnknownFact {
    pub fn new(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), permission: None }
    }

    pub fn denied(permission: &str) -> Self {
        Self { reason: format!("not allowed to {permission}"), permission: Some(permission.to_owned()) }
    }
}

impl From<&UnknownFact> for UnknownFact {
    fn from(gap: &UnknownFact) -> Self {
        gap.clone()
    }
}

/// What the controller tells new nodes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClusterSettings {
    pub cluster_name: Option<String>,
    pub endpoint: Option<String>,
    pub ca_bundle: Option<String>,
    pub service_cidr: Option<String>,
    pub dns_ip: Option<String>,
    /// Of the control plane, such as `1.34`.
    pub kubernetes_version: Option<String>,
}

#[derive(Debug, Clone)]
pub struct ClassFacts {
    pub subject: Subject,
    pub now: Timestamp,
    pub told: ClusterSettings,
    pub cluster: ClusterFacts,
    pub account: AccountFacts,
}

/// The facts, with the user data that follows from them.
struct Case<'a> {
    facts: &'a ClassFacts,
    class: &'a NodeClass,
    account: &'a AccountFacts,
    rendered: Result<String, joiner_bootstrap::Error>,
    boot: Fact<Boot>,
}

/// A name, the causes that it looks for, and how.
type Check = (&'static str, &'static [&'static str], fn(&Case) -> Fact<Outcome>);

/// In the order in which a node would meet them.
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
    ("user-data", &["L11", "B1", "B2", "B6", "W1"], user_data::format),
    ("cluster-settings", &["B3"], user_data::cluster_settings),
    ("bottlerocket-settings", &["B7"], bottlerocket::settings),
    ("boot-script", &[], user_data::script),
    ("kubelet-labels", &["K1"], kubelet::labels),
    ("kubelet-flags", &["K2"], kubelet::flags),
    ("kubelet-reservations", &["K3"], kubelet::reservations),
    ("kubelet-version", &[], kubelet::version),
    ("cluster-name", &["A4"], identity::name),
    ("cluster-endpoint", &["K6"], identity::endpoint),
    ("cluster-ca", &["K7"], identity::authority),
    ("service-range", &["W8"], identity::service_range),
    ("ip-family", &["W9"], identity::ip_family),
    ("vpc-dns", &["A7"], vpc::dns),
    ("ec2-path", &["B4"], paths::ec2),
    ("api-path", &["K5"], paths::api_server),
    ("node-access", &["A1", "A2", "A3", "A8", "W6"], access::node_access),
    ("ecr-path", &["R1"], paths::registry),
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

pub fn check_names() -> impl Iterator<Item = &'static str> {
    CHECKS.iter().map(|(name, ..)| *name).chain([queue::NAME])
}

pub fn check_class(facts: &ClassFacts) -> Vec<CheckResult> {
    // The boot shipper, which an annotation adds, is not the user's to answer for.
    let plain = NodeClass { annotations: Default::default(), ..NodeClass::clone(&facts.subject.class) };
    let rendered = user_data::render(facts, &plain, facts.told.cluster_name.as_deref().unwrap_or("$name"));
    let boot = match &rendered {
        Ok(text) => Ok(Boot::read(text)),
        Err(_) => Err(UnknownFact::new("the user data cannot be made")),
    };
    let case = Case { facts, class: &facts.subject.class, account: &facts.account, rendered, boot };
    CHECKS.iter().filter_map(|(name, causes, check)| outcome::result(name, causes, check(&case))).collect()
}

impl Case<'_> {
    /// `None` where the cluster is not EKS's.
    fn eks(&self) -> Fact<Option<&EksCluster>> {
        match self.account.eks.as_ref()? {
            None if self.expects_eks() => Err(UnknownFact::new("EKS has no cluster of this name")),
            found => Ok(found.as_ref()),
        }
    }

    /// Nodes are sent to an address of EKS's, or only EKS could give them one.
    fn expects_eks(&self) -> bool {
        let told = self.facts.told.endpoint.as_deref();
        let written = self.boot.as_ref().ok().and_then(|boot| boot.endpoint.as_deref());
        match written.or(told) {
            Some(endpoint) => [".eks.amazonaws.com", ".api.aws"].iter().any(|domain| endpoint.contains(domain)),
            None => self.class.family() != joiner_model::ImageFamily::Custom,
        }
    }

    fn is_windows(&self) -> bool {
        match user_data::systems(self).first() {
            Some((system, _)) => *system == boot::System::Windows,
            None => self.boot.as_ref().is_ok_and(|boot| boot.is_powershell),
        }
    }

    fn role(&self) -> Fact<&RoleFacts> {
        match self.account.identity.as_ref()? {
            NodeIdentity::Role(role) => Ok(role),
            _ => Err(UnknownFact::new("the class has no usable role")),
        }
    }
}
