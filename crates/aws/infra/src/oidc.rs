//! The IAM OIDC provider that roles for service accounts rely on. It belongs to the cluster, so
//! Joiner only says when it is missing.

use crate::{ClusterLocation, DesiredState, Options, PodCredentials};

/// The provider that the roles for pods trust.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OidcProvider {
    pub arn: String,
    /// The audiences of the tokens that the roles accept.
    pub audiences: &'static [&'static str],
}

/// Returns an issuer's URL as IAM writes it.
pub(crate) fn issuer(url: &str) -> &str {
    url.trim_start_matches("https://").trim_end_matches('/')
}

impl OidcProvider {
    pub(crate) fn new(location: &ClusterLocation, options: &Options, url: &str) -> Self {
        Self {
            arn: location.arn("iam", &format!("oidc-provider/{}", issuer(url))),
            // kOps registers only the second audience.
            audiences: if options.self_managed {
                &["sts.amazonaws.com", "amazonaws.com"]
            } else {
                &["sts.amazonaws.com"]
            },
        }
    }

    /// Returns the provider that the desired roles need, if any.
    pub fn of(desired: &DesiredState) -> Option<Self> {
        match &desired.options.identity {
            PodCredentials::Irsa(url) if desired.options.has_pod_roles() => {
                Some(Self::new(&desired.location, &desired.options, url))
            }
            _ => None,
        }
    }

    /// Says why pods would get no credentials. `registered` holds the audiences of the account's
    /// provider, or is `None` if the account has none.
    pub fn problem(&self, registered: Option<&[String]>) -> Option<String> {
        let Self { arn, audiences } = self;
        let Some(registered) = registered else {
            return Some(format!(
                "the OIDC provider {arn} does not exist, so pods will get no credentials; on kOps, \
                 set serviceAccountIssuerDiscovery.enableAWSOIDCProvider, and on EKS, run `eksctl \
                 utils associate-iam-oidc-provider`"
            ));
        };
        let is_usable = registered.iter().any(|it| audiences.contains(&it.as_str()));
        (!is_usable).then(|| {
            format!(
                "the OIDC provider {arn} lacks the audience {}, so pods will get no credentials",
                audiences.join(" or ")
            )
        })
    }
}
