//! What AWS says about a class and its cluster.

use joiner_model::Timestamp;
use joiner_model::cloud::CloudError;
use serde_json::Value;

use crate::{Fact, NetworkFacts, UnknownFact};

#[derive(Debug, Clone)]
pub struct AccountFacts {
    pub region: String,
    /// `None` if EKS has no cluster of the name.
    pub eks: Fact<Option<EksCluster>>,
    /// The error says why the selectors give none.
    pub images: Fact<Result<Vec<ImageFacts>, String>>,
    pub identity: Fact<NodeIdentity>,
    /// Of the node role.
    pub access_entry: Fact<Option<AccessEntry>>,
    /// The VPC CNI's ServiceAccount has a Pod Identity association.
    pub cni_has_pod_identity: Fact<bool>,
    pub has_spot_role: Fact<bool>,
    /// Those that would encrypt the class's volumes, the account's default among them.
    pub keys: Fact<Vec<KmsKey>>,
    pub controller: Fact<RoleFacts>,
    /// The credentials in use are the controller's.
    pub is_controller: bool,
    /// By action, what EC2 says to a dry run. Empty where the controller's own runs speak for the class.
    pub dry_runs: Fact<Vec<(&'static str, Result<(), CloudError>)>>,
    pub network: NetworkFacts,
}

impl AccountFacts {
    pub fn unknown(gap: &UnknownFact) -> Self {
        Self {
            region: String::new(),
            eks: Err(gap.into()),
            images: Err(gap.into()),
            identity: Err(gap.into()),
            access_entry: Err(gap.into()),
            cni_has_pod_identity: Err(gap.into()),
            has_spot_role: Err(gap.into()),
            keys: Err(gap.into()),
            controller: Err(gap.into()),
            is_controller: false,
            dry_runs: Err(gap.into()),
            network: NetworkFacts::unknown(gap),
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct EksCluster {
    pub endpoint: String,
    /// Base64 of the PEM.
    pub ca_bundle: String,
    pub service_cidr: String,
    pub ipv6: bool,
    pub has_access_entries: bool,
    pub reads_aws_auth: bool,
    /// Those in which the control plane may have interfaces.
    pub subnets: Vec<String>,
    /// Those of the control plane's interfaces.
    pub security_groups: Vec<String>,
    pub private_access: bool,
    /// Who may use the public endpoint. Empty if there is none.
    pub public_ranges: Vec<ipnet::Ipv4Net>,
}

#[derive(Debug, Clone, Default)]
pub struct ImageFacts {
    pub id: String,
    pub name: String,
    pub windows: bool,
    /// AWS publishes it.
    pub from_amazon: bool,
    pub created: Option<Timestamp>,
    pub deprecated: bool,
    /// The root device's name, and its size in GiB.
    pub root: Option<(String, i64)>,
}

/// What the class's `role` or `instanceProfile` comes to.
#[derive(Debug, Clone)]
pub enum NodeIdentity {
    Role(RoleFacts),
    NoRole(String),
    NoProfile(String),
    EmptyProfile(String),
}

#[derive(Debug, Clone)]
pub struct RoleFacts {
    /// With its path.
    pub arn: String,
    pub created: Timestamp,
    pub trust: Value,
    pub policies: Fact<Policies>,
}

impl RoleFacts {
    pub fn name(&self) -> &str {
        self.arn.rsplit('/').next().unwrap_or_default()
    }

    /// The start of every ARN of its account in IAM, such as `arn:aws:iam::111122223333`.
    pub(super) fn account_prefix(&self) -> &str {
        self.arn.split(":role/").next().unwrap_or_default()
    }
}

#[derive(Debug, Clone, Default)]
pub struct Policies {
    /// Inline and attached.
    pub documents: Vec<Value>,
    pub boundary: Option<Value>,
}

#[derive(Debug, Clone, Default)]
pub struct AccessEntry {
    /// Such as `EC2_LINUX`.
    pub kind: String,
    pub created: Timestamp,
}

#[derive(Debug, Clone)]
pub struct KmsKey {
    /// As the class or the account names it.
    pub id: String,
    /// `None` if there is no such key.
    pub found: Fact<Option<KmsKeyDetails>>,
}

#[derive(Debug, Clone)]
pub struct KmsKeyDetails {
    pub arn: String,
    /// Such as `Enabled` or `PendingDeletion`.
    pub state: String,
    pub symmetric: bool,
    pub managed_by_aws: bool,
    pub policy: Fact<Value>,
}
