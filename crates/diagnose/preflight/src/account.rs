//! The facts that come from the AWS account: the EKS cluster, AMIs, IAM roles and KMS keys.

use joiner_model::Timestamp;
use joiner_model::cloud::CloudError;
use serde_json::Value;

use crate::{Fact, NetworkFacts, UnknownFact};

/// What AWS says about an EC2NodeClass and its cluster.
#[derive(Debug, Clone)]
pub struct AccountFacts {
    pub region: String,
    /// This is `None` if EKS has no cluster of that name.
    pub eks: Fact<Option<EksCluster>>,
    /// The selected AMIs. The inner error says why the selectors match none.
    pub images: Fact<Result<Vec<ImageFacts>, String>>,
    pub identity: Fact<NodeIdentity>,
    /// The node role's access entry.
    pub access_entry: Fact<Option<AccessEntryFacts>>,
    /// The VPC CNI's ServiceAccount has a Pod Identity association.
    pub cni_has_pod_identity: Fact<bool>,
    pub has_spot_role: Fact<bool>,
    /// The keys that would encrypt the class's volumes, including the account's default key.
    pub keys: Fact<Vec<KmsKey>>,
    pub controller: Fact<RoleFacts>,
    /// The credentials in use are the controller's.
    pub is_controller: bool,
    /// EC2's answer to a dry run of each action. It is empty in the controller, whose own dry runs
    /// are in the class's status.
    pub dry_runs: Fact<Vec<(&'static str, Result<(), CloudError>)>>,
    pub network: NetworkFacts,
}

impl AccountFacts {
    pub fn unknown(unknown: &UnknownFact) -> Self {
        Self {
            region: String::new(),
            eks: Err(unknown.into()),
            images: Err(unknown.into()),
            identity: Err(unknown.into()),
            access_entry: Err(unknown.into()),
            cni_has_pod_identity: Err(unknown.into()),
            has_spot_role: Err(unknown.into()),
            keys: Err(unknown.into()),
            controller: Err(unknown.into()),
            is_controller: false,
            dry_runs: Err(unknown.into()),
            network: NetworkFacts::unknown(unknown),
        }
    }
}

/// What `eks:DescribeCluster` says.
#[derive(Debug, Clone, Default)]
pub struct EksCluster {
    pub endpoint: String,
    /// The CA, as base64 of the PEM.
    pub ca_bundle: String,
    pub service_cidr: String,
    pub ipv6: bool,
    pub has_access_entries: bool,
    pub reads_aws_auth: bool,
    /// The subnets in which the control plane may have network interfaces.
    pub subnets: Vec<String>,
    /// The security groups of the control plane's network interfaces.
    pub security_groups: Vec<String>,
    pub private_access: bool,
    /// The CIDRs that may use the public endpoint. It is empty if there is no public endpoint.
    pub public_ranges: Vec<ipnet::Ipv4Net>,
}

/// An AMI that the class selects.
#[derive(Debug, Clone, Default)]
pub struct ImageFacts {
    pub id: String,
    pub name: String,
    pub windows: bool,
    /// AWS publishes this AMI.
    pub from_amazon: bool,
    pub created: Option<Timestamp>,
    pub deprecated: bool,
    /// The root device's name, and its size in GiB.
    pub root: Option<(String, i64)>,
}

/// What IAM has for the class's `role` or `instanceProfile`.
#[derive(Debug, Clone)]
pub enum NodeIdentity {
    Role(RoleFacts),
    NoRole(String),
    NoProfile(String),
    EmptyProfile(String),
}

/// An IAM role, with its trust policy and its permissions.
#[derive(Debug, Clone)]
pub struct RoleFacts {
    /// The ARN, including the role's path.
    pub arn: String,
    pub created: Timestamp,
    pub trust: Value,
    pub policies: Fact<RolePolicies>,
}

impl RoleFacts {
    pub fn name(&self) -> &str {
        self.arn.rsplit('/').next().unwrap_or_default()
    }

    /// Returns the start of every IAM ARN in the role's account, such as
    /// `arn:aws:iam::111122223333`.
    pub(super) fn account_prefix(&self) -> &str {
        self.arn.split(":role/").next().unwrap_or_default()
    }
}

/// The policy documents that decide what a role may do.
#[derive(Debug, Clone, Default)]
pub struct RolePolicies {
    /// The inline and the attached policies.
    pub documents: Vec<Value>,
    pub boundary: Option<Value>,
}

/// The EKS access entry of the node role.
#[derive(Debug, Clone, Default)]
pub struct AccessEntryFacts {
    /// The entry's type, such as `EC2_LINUX`.
    pub kind: String,
    pub created: Timestamp,
}

/// A KMS key that would encrypt a volume.
#[derive(Debug, Clone)]
pub struct KmsKey {
    /// The id, ARN or alias, as the class or the account names it.
    pub id: String,
    /// This is `None` if there is no such key.
    pub found: Fact<Option<KmsKeyDetails>>,
}

/// What KMS says about a key that exists.
#[derive(Debug, Clone)]
pub struct KmsKeyDetails {
    pub arn: String,
    /// The key's state, such as `Enabled` or `PendingDeletion`.
    pub state: String,
    pub symmetric: bool,
    pub managed_by_aws: bool,
    pub policy: Fact<Value>,
}
