//! Where a cluster is, and the names that follow from that.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};

use crate::options::{is_made_of, require};
use crate::{Error, Options, Part};

pub(crate) const CONTROLLER: &str = "controller";
pub(crate) const LINUX_NODE: &str = "linux-node";
pub(crate) const WINDOWS_NODE: &str = "windows-node";
pub(crate) const AGENT: &str = "agent";

/// Leaves room for the longest suffix within the 64 characters of a role's or a rule's name.
const READABLE_LENGTH: usize = 28;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Site {
    pub cluster: String,
    pub region: String,
    pub account: String,
}

/// Everything that the chosen parts may have created, whatever the other options were then.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Scope {
    pub queue: Option<String>,
    pub rules: Vec<String>,
    pub roles: Vec<String>,
    /// The roles that may have an access entry.
    pub node_role_arns: Vec<String>,
    /// The roles that may have a Pod Identity association.
    pub pod_role_arns: Vec<String>,
    pub spot_role: bool,
}

/// The partition that a region's ARNs name.
pub fn partition(region: &str) -> &'static str {
    let partitions = [
        ("cn-", "aws-cn"),
        ("us-gov-", "aws-us-gov"),
        ("us-iso-", "aws-iso"),
        ("us-isob-", "aws-iso-b"),
        ("eu-isoe-", "aws-iso-e"),
        ("us-isof-", "aws-iso-f"),
        ("eusc-", "aws-eusc"),
    ];
    partitions.into_iter().find(|(prefix, _)| region.starts_with(prefix)).map_or("aws", |(_, partition)| partition)
}

impl Site {
    pub fn new(cluster: &str, region: &str, account: &str) -> Result<Self, Error> {
        Self::check_cluster(cluster)?;
        let is_region = is_made_of(region, "-", 30)
            && region == region.to_ascii_lowercase()
            && region.split('-').count() >= 3
            && region.ends_with(|c: char| c.is_ascii_digit());
        require(is_region, "--region", region, "a region such as us-east-1")?;
        let is_account = account.len() == 12 && account.bytes().all(|digit| digit.is_ascii_digit());
        require(is_account, "--account-id", account, "12 digits")?;
        Ok(Self { cluster: cluster.to_owned(), region: region.to_owned(), account: account.to_owned() })
    }

    pub fn check_cluster(name: &str) -> Result<(), Error> {
        let is_name = is_made_of(name, "-_.", 100) && name.starts_with(|c: char| c.is_ascii_alphanumeric());
        let expected = "a letter or digit, followed by up to 99 letters, digits, dots, dashes or underscores";
        require(is_name, "--cluster-name", name, expected)
    }

    pub fn partition(&self) -> &'static str {
        partition(&self.region)
    }

    /// Also the start of every other name. The hash is always there: IAM's names are shared by all regions and
    /// ignore case, and a long name is cut. Released versions must never compute it differently.
    pub fn queue_name(&self) -> String {
        let readable: String = self.cluster.replace('.', "-").chars().take(READABLE_LENGTH).collect();
        let digest = Sha256::digest(format!("{}/{}", self.region, self.cluster));
        let hash: String = digest.iter().take(5).map(|byte| format!("{byte:02x}")).collect();
        format!("joiner-{readable}-{hash}")
    }

    pub(crate) fn name(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.queue_name())
    }

    pub(crate) fn arn(&self, service: &str, resource: &str) -> String {
        let region = if service == "iam" { "" } else { &self.region };
        format!("arn:{}:{service}:{region}:{}:{resource}", self.partition(), self.account)
    }

    pub(crate) fn queue_arn(&self) -> String {
        self.arn("sqs", &self.queue_name())
    }

    pub(crate) fn cluster_arn(&self) -> String {
        self.arn("eks", &format!("cluster/{}", self.cluster))
    }

    pub(crate) fn role_arn(&self, suffix: &str) -> String {
        self.arn("iam", &format!("role/{}", self.name(suffix)))
    }

    /// What marks a resource as made for this cluster by `tool`.
    pub(crate) fn tags_of(&self, tool: &str) -> BTreeMap<String, String> {
        [("joiner.sh/cluster".into(), self.cluster.clone()), ("joiner.sh/managed-by".into(), tool.into())].into()
    }

    /// The tags that `apply` sets, and without which nothing is changed or deleted.
    pub fn tags(&self) -> BTreeMap<String, String> {
        self.tags_of("joiner")
    }

    pub fn scope(&self, options: &Options) -> Scope {
        let mut scope = Scope::default();
        if options.parts.contains(&Part::Queue) {
            scope.queue = Some(self.queue_name());
            scope.rules = crate::describe::patterns().iter().map(|(suffix, _)| self.name(suffix)).collect();
        }
        if options.parts.contains(&Part::ControllerRole) {
            scope.roles.push(self.name(CONTROLLER));
            scope.pod_role_arns.push(self.role_arn(CONTROLLER));
        }
        if options.parts.contains(&Part::NodeRoles) {
            scope.roles.extend([LINUX_NODE, WINDOWS_NODE, AGENT].map(|suffix| self.name(suffix)));
            scope.node_role_arns.extend([LINUX_NODE, WINDOWS_NODE].map(|suffix| self.role_arn(suffix)));
            scope.pod_role_arns.push(self.role_arn(AGENT));
            scope.spot_role = true;
        }
        scope
    }
}
