//! Finds what a new node must know about the cluster. It comes from the settings, and from EKS only
//! where those fall short.

use joiner_bootstrap::Cluster;
use joiner_model::ImageFamily;
use joiner_model::cloud::CloudError;

use crate::error::{Result, invalid};
use crate::{Aws, lock};

/// The fields of `DescribeCluster` that user data and AMI aliases need.
#[derive(Debug, Clone, Default)]
pub(crate) struct ClusterDescription {
    endpoint: Option<String>,
    ca_bundle: Option<String>,
    service_cidr: Option<String>,
    version: Option<String>,
}

impl Aws {
    pub(crate) async fn cluster(&self, family: ImageFamily) -> Result<Cluster> {
        let settings = &self.settings;
        let unset: Vec<_> = [
            ("CLUSTER_ENDPOINT", settings.cluster_endpoint.is_none()),
            ("CLUSTER_CA_BUNDLE", settings.cluster_ca_bundle.is_none()),
            (
                "CLUSTER_CIDR",
                settings.cluster_cidr.is_none() && family == ImageFamily::Al2023,
            ),
        ]
        .into_iter()
        .filter_map(|(name, unset)| unset.then_some(name))
        .collect();
        let eks = if unset.is_empty() || family == ImageFamily::Custom {
            ClusterDescription::default()
        } else {
            let hint = |error: CloudError| CloudError {
                message: format!(
                    "{}; outside EKS, set {}",
                    error.message,
                    unset.join(" and ")
                ),
                // The remedy may be a setting, so reports must show the message and not just ask
                // for a permission.
                action: None,
                ..error
            };
            self.eks_cluster().await.map_err(hint)?
        };
        let service_cidr = match settings.cluster_cidr.clone().or(eks.service_cidr) {
            None if family.is_windows() => self.range_for_windows().await,
            known => known,
        };
        Ok(Cluster {
            name: settings.cluster_name.clone(),
            endpoint: settings
                .cluster_endpoint
                .clone()
                .or(eks.endpoint)
                .unwrap_or_default(),
            ca_bundle: settings.cluster_ca_bundle.clone().or(eks.ca_bundle),
            service_cidr,
            dns_ip: settings.cluster_dns.clone(),
        })
    }

    /// Asks EKS for the service range that Windows nodes get. Given an endpoint, their bootstrap
    /// script asks EKS nothing and guesses the range. The guess is right unless the cluster chose
    /// its own, so a failure here stops no launch, and is cached so that not every launch asks
    /// again.
    async fn range_for_windows(&self) -> Option<String> {
        let warn = |error: &CloudError| {
            let message = format!(
                "Windows nodes will guess the service range unless CLUSTER_CIDR is set: {error}"
            );
            self.session.warn_once("service range", &message);
        };
        let fetch = async {
            Ok(self
                .eks_cluster()
                .await
                .inspect_err(warn)
                .ok()
                .and_then(|eks| eks.service_cidr))
        };
        self.windows_range.get("", fetch).await.ok().flatten()
    }

    pub(crate) async fn kubernetes_version(&self) -> Result<String> {
        let known = lock(&self.kubernetes_version).clone();
        let version = match known {
            Some(version) if !self.settings.eks_control_plane => Some(version),
            _ => self.eks_cluster().await?.version,
        };
        version.ok_or_else(|| {
            invalid(
                "NoVersion",
                "EKS gives no Kubernetes version for the cluster",
            )
        })
    }

    /// A cluster's endpoint, CA and range outlive an outage of EKS, so the last answer stands in
    /// for a failed one.
    async fn eks_cluster(&self) -> Result<ClusterDescription> {
        let fetch = async {
            let described = self.describe_cluster().await;
            let mut last = lock(&self.last_eks_cluster);
            described
                .map(|cluster| last.insert(cluster).clone())
                .or_else(|error| last.clone().ok_or(error))
        };
        self.eks_cluster.get("", fetch).await
    }

    async fn describe_cluster(&self) -> Result<ClusterDescription> {
        let request = || {
            self.session
                .eks
                .describe_cluster()
                .name(&self.settings.cluster_name)
                .send()
        };
        let cluster = self
            .session
            .send("eks:DescribeCluster", request)
            .await?
            .cluster;
        Ok(
            cluster.map_or_else(ClusterDescription::default, |cluster| ClusterDescription {
                endpoint: cluster.endpoint,
                ca_bundle: cluster
                    .certificate_authority
                    .and_then(|authority| authority.data),
                service_cidr: (cluster.kubernetes_network_config)
                    .and_then(|network| network.service_ipv4_cidr.or(network.service_ipv6_cidr)),
                version: cluster.version,
            }),
        )
    }
}

pub(crate) fn is_ipv6(cluster: &Cluster) -> bool {
    cluster
        .dns_ip
        .as_ref()
        .or(cluster.service_cidr.as_ref())
        .is_some_and(|address| address.contains(':'))
}
