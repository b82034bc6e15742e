//! Where a cluster is, and the names, ARNs and tags of its resources that follow from that.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};

use crate::options::{is_made_of, require};
use crate::{Error, InfraPart, Options};

pub(crate) const CONTROLLER: &str = "controller";
pub(crate) const LINUX_NODE: &str = "linux-node";
pub(crate) const WINDOWS_NODE: &str = "windows-node";
pub(crate) const AGENT: &str = "agent";

/// This much of the cluster's name is kept. It leaves room for the longest suffix within the 64
/// characters of a role's or a rule's name.
const READABLE_LENGTH: usize = 28;

/// A cluster's name, region and account.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClusterLocation {
    pub cluster: String,
    pub region: String,
    pub account: String,
}

/// The names of everything that the chosen parts may have created, whatever the other options were
/// at the time.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ResourceScope {
    pub queue: Option<String>,
    pub rules: Vec<String>,
    pub roles: Vec<String>,
    /// The roles that may have an access entry.
    pub node_role_arns: Vec<String>,
    /// The roles that may have a Pod Identity association.
    pub pod_role_arns: Vec<String>,
    pub spot_role: bool,
}

/// Returns the partition in a region's ARNs.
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
    partitions
        .into_iter()
        .find(|(prefix, _)| region.starts_with(prefix))
        .map_or("aws", |(_, partition)| partition)
}

impl ClusterLocation {
    pub fn new(cluster: &str, region: &str, account: &str) -> Result<Self, Error> {
        Self::check_cluster(cluster)?;
        let is_region = is_made_of(region, "-", 30)
            && region == region.to_ascii_lowercase()
            && region.split('-').count() >= 3
            && region.ends_with(|c: char| c.is_ascii_digit());
        require(is_region, "--region", region, "a region such as us-east-1")?;
        let is_account = account.len() == 12 && account.bytes().all(|digit| digit.is_ascii_digit());
        require(is_account, "--account-id", account, "12 digits")?;
        Ok(Self {
            cluster: cluster.to_owned(),
            region: region.to_owned(),
            account: account.to_owned(),
        })
    }

    pub fn check_cluster(name: &str) -> Result<(), Error> {
        let is_name =
            is_made_of(name, "-_.", 100) && name.starts_with(|c: char| c.is_ascii_alphanumeric());
        let expected =
            "a letter or digit, followed by up to 99 letters, digits, dots, dashes or underscores";
        require(is_name, "--cluster-name", name, expected)
    }

    pub fn partition(&self) -> &'static str {
        partition(&self.region)
    }

    /// Returns the queue's name, which is also the start of every other name. It always has a hash,
    /// because IAM's names are shared by all regions and ignore case, and because a long name is
    /// cut. A later release must never compute it differently.
    pub fn queue_name(&self) -> String {
        let readable: String = self
            .cluster
            .replace('.', "-")
            .chars()
            .take(READABLE_LENGTH)
            .collect();
        let digest = Sha256::digest(format!("{}/{}", self.region, self.cluster));
        let hash: String = digest
            .iter()
            .take(5)
            .map(|byte| format!("{byte:02x}"))
            .collect();
        format!("joiner-{readable}-{hash}")
    }

    pub(crate) fn name(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.queue_name())
    }

    pub(crate) fn arn(&self, service: &str, resource: &str) -> String {
        let region = if service == "iam" { "" } else { &self.region };
        format!(
            "arn:{}:{service}:{region}:{}:{resource}",
            self.partition(),
            self.account
        )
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

    /// Returns the tags that mark a resource as made for this cluster by `tool`.
    pub(crate) fn tags_of(&self, tool: &str) -> BTreeMap<String, String> {
        [
            ("joiner.sh/cluster".into(), self.cluster.clone()),
            ("joiner.sh/managed-by".into(), tool.into()),
        ]
        .into()
    }

    /// Returns the tags that `apply` sets. A resource without them is never changed or deleted.
    pub fn tags(&self) -> BTreeMap<String, String> {
        self.tags_of("joiner")
    }

    pub fn scope(&self, options: &Options) -> ResourceScope {
        let mut scope = ResourceScope::default();
        if options.parts.contains(&InfraPart::Queue) {
            scope.queue = Some(self.queue_name());
            scope.rules = crate::describe::patterns()
                .iter()
                .map(|(suffix, _)| self.name(suffix))
                .collect();
        }
        if options.parts.contains(&InfraPart::ControllerRole) {
            scope.roles.push(self.name(CONTROLLER));
            scope.pod_role_arns.push(self.role_arn(CONTROLLER));
        }
        if options.parts.contains(&InfraPart::NodeRoles) {
            scope
                .roles
                .extend([LINUX_NODE, WINDOWS_NODE, AGENT].map(|suffix| self.name(suffix)));
            scope
                .node_role_arns
                .extend([LINUX_NODE, WINDOWS_NODE].map(|suffix| self.role_arn(suffix)));
            scope.pod_role_arns.push(self.role_arn(AGENT));
        }
        scope.spot_role = options.has_spot_role();
        scope
    }
}
