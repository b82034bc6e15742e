//! The user's choices for `joiner infra`, and their validation.

use std::collections::{BTreeMap, BTreeSet};

/// AWS allows 50 tags on a resource, and two are Joiner's.
const MAX_TAGS: usize = 48;

/// A group of resources that `--only` can select.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum InfraPart {
    Queue,
    ControllerRole,
    /// The node roles, with the agent's role.
    NodeRoles,
}

impl InfraPart {
    pub const ALL: [Self; 3] = [Self::Queue, Self::ControllerRole, Self::NodeRoles];
}

/// How pods get the credentials of an IAM role.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum PodCredentials {
    #[default]
    PodIdentity,
    /// IAM roles for service accounts, with the URL of the cluster's OIDC issuer.
    Irsa(String),
}

/// What to create, and for which ServiceAccounts. The fields follow the flags of `joiner infra`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Options {
    pub parts: BTreeSet<InfraPart>,
    /// There is no EKS cluster.
    pub self_managed: bool,
    pub identity: PodCredentials,
    pub namespace: String,
    pub service_account: String,
    /// If set, the agent has a role of its own.
    pub agent_service_account: Option<String>,
    pub agent_namespace: String,
    /// Nodes are let in by the aws-auth ConfigMap, not by access entries.
    pub aws_auth: bool,
    pub ipv6: bool,
    /// The controller may run commands on its instances, to read the logs of one that has not
    /// joined.
    pub diagnose_with_ssm: bool,
    /// The names or ARNs of other roles that EC2NodeClasses may use.
    pub pass_roles: Vec<String>,
    /// The ARNs of further managed policies for the controller's role.
    pub controller_policies: Vec<String>,
    /// The ARNs of further managed policies for the node roles.
    pub node_policies: Vec<String>,
    /// Further log groups that the agent may write. A `*` stands for any text.
    pub log_groups: Vec<String>,
    /// The user's own tags, for every resource but the service-linked role.
    pub tags: BTreeMap<String, String>,
    /// The ARN of the permissions boundary of every role but the service-linked one.
    pub permissions_boundary: Option<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            parts: InfraPart::ALL.into(),
            self_managed: false,
            identity: PodCredentials::default(),
            namespace: "kube-system".into(),
            service_account: "joiner".into(),
            agent_service_account: None,
            agent_namespace: "amazon-cloudwatch".into(),
            aws_auth: false,
            ipv6: false,
            diagnose_with_ssm: false,
            pass_roles: Vec::new(),
            controller_policies: Vec::new(),
            node_policies: Vec::new(),
            log_groups: Vec::new(),
            tags: BTreeMap::new(),
            permissions_boundary: None,
        }
    }
}

/// Why the options cannot be turned into resources.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{flag} {value:?} is not {expected}")]
    Malformed {
        flag: &'static str,
        value: String,
        expected: &'static str,
    },
    #[error(
        "a self-managed cluster has no Pod Identity: give --oidc-issuer, or leave the role out \
         with --only queue,node-roles"
    )]
    NoIssuer,
    #[error("the controller and the agent cannot share the service account {0:?}")]
    SharedAccount(String),
    #[error("--tag gives {0} tags, and AWS allows {MAX_TAGS} beside Joiner's own")]
    TooManyTags(usize),
    #[error("the role {role} would have {found} {what}, and IAM allows {limit}")]
    OverLimit {
        role: String,
        what: &'static str,
        found: usize,
        limit: usize,
    },
}

/// Whether `text` has only letters, digits and the characters of `others`, and fits in `longest`.
pub(crate) fn is_made_of(text: &str, others: &str, longest: usize) -> bool {
    (1..=longest).contains(&text.len())
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

pub(crate) fn require(
    holds: bool,
    flag: &'static str,
    value: &str,
    expected: &'static str,
) -> Result<(), Error> {
    if holds {
        Ok(())
    } else {
        Err(Error::Malformed {
            flag,
            value: value.to_owned(),
            expected,
        })
    }
}

impl Options {
    /// Validates the options. No value that passes can start a variable in a policy or a template.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let is_name =
            |name: &str, others| is_made_of(name, others, 253) && name == name.to_ascii_lowercase();
        for (flag, name) in [
            ("--namespace", &self.namespace),
            ("--agent-namespace", &self.agent_namespace),
        ] {
            require(is_name(name, "-"), flag, name, "the name of a namespace")?;
        }
        let agent = self
            .agent_service_account
            .iter()
            .map(|name| ("--agent-service-account", name));
        for (flag, name) in agent.chain([("--service-account", &self.service_account)]) {
            require(
                is_name(name, "-."),
                flag,
                name,
                "the name of a service account",
            )?;
        }
        if self.agent_namespace == self.namespace
            && self.agent_accounts().contains(&self.service_account)
        {
            return Err(Error::SharedAccount(self.service_account.clone()));
        }
        for role in &self.pass_roles {
            let is_role =
                !role.contains(':') || role.starts_with("arn:") && role.contains(":role/");
            require(
                is_role && is_made_of(role, "+=,.@_-:/*", 600),
                "--pass-role",
                role,
                "a role's name or ARN",
            )?;
        }
        for (flag, arns) in [
            ("--controller-policy", self.controller_policies.as_slice()),
            ("--node-policy", self.node_policies.as_slice()),
            (
                "--permissions-boundary",
                self.permissions_boundary.as_slice(),
            ),
        ] {
            for arn in arns {
                let is_arn = arn.starts_with("arn:")
                    && arn.contains(":policy/")
                    && is_made_of(arn, "+=,.@_-:/", 2048);
                require(is_arn, flag, arn, "the ARN of a managed policy")?;
            }
        }
        for group in &self.log_groups {
            require(
                is_made_of(group, "_-/.#*", 512),
                "--log-group",
                group,
                "the name of a log group",
            )?;
        }
        self.check_tags()?;
        self.check_identity()
    }

    /// Applies IAM's rules for tags, which are the strictest of the four services.
    fn check_tags(&self) -> Result<(), Error> {
        let is_text = |text: &str, longest| {
            text.chars().count() <= longest
                && text
                    .chars()
                    .all(|c| c.is_alphanumeric() || " _.:/=+-@".contains(c))
        };
        let mut keys = BTreeSet::new();
        for (key, value) in &self.tags {
            let tag = format!("{key}={value}");
            require(
                !key.is_empty() && is_text(key, 128) && is_text(value, 256),
                "--tag",
                &tag,
                "a key of 1 to 128 and a value of up to 256 letters, digits, spaces or _.:/=+-@",
            )?;
            let key = key.to_lowercase();
            let is_free = !key.starts_with("aws:") && !key.starts_with("joiner.sh/");
            require(
                is_free,
                "--tag",
                &tag,
                "allowed: the prefixes aws: and joiner.sh/ are reserved",
            )?;
            require(
                keys.insert(key),
                "--tag",
                &tag,
                "unique: IAM ignores the case of keys",
            )?;
        }
        if self.tags.len() > MAX_TAGS {
            return Err(Error::TooManyTags(self.tags.len()));
        }
        Ok(())
    }

    fn check_identity(&self) -> Result<(), Error> {
        match &self.identity {
            PodCredentials::Irsa(url) => {
                let is_url = url
                    .strip_prefix("https://")
                    .is_some_and(|rest| is_made_of(rest, "-._/", 247));
                require(
                    is_url,
                    "--oidc-issuer",
                    url,
                    "an https URL without a port or a query",
                )
            }
            PodCredentials::PodIdentity if self.self_managed && self.has_pod_roles() => {
                Err(Error::NoIssuer)
            }
            PodCredentials::PodIdentity => Ok(()),
        }
    }

    /// Returns the chart's ServiceAccounts that share the agent's role. Pod Identity does not reach
    /// pods on Windows, so theirs is listed only for IRSA.
    pub(crate) fn agent_accounts(&self) -> Vec<String> {
        let suffixes =
            &["", "-cluster", "-windows"][..if self.identity == PodCredentials::PodIdentity {
                2
            } else {
                3
            }];
        let names = self.agent_service_account.iter();
        names
            .flat_map(|name| suffixes.iter().map(move |suffix| format!("{name}{suffix}")))
            .collect()
    }

    /// Whether the service-linked role for spot is wanted. It comes with the node roles, or with the
    /// controller's on a self-managed cluster, whose installer makes node roles but not this one.
    pub(crate) fn has_spot_role(&self) -> bool {
        self.parts.contains(&InfraPart::NodeRoles)
            || (self.self_managed && self.parts.contains(&InfraPart::ControllerRole))
    }

    /// Whether any of the chosen parts is a role for pods.
    pub fn has_pod_roles(&self) -> bool {
        self.parts.contains(&InfraPart::ControllerRole)
            || self.parts.contains(&InfraPart::NodeRoles) && self.agent_service_account.is_some()
    }
}
