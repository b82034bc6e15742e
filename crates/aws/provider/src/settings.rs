//! What the provider needs to know about the cluster and the account.

/// The provider's configuration, from the controller's flags and from the cluster.
#[derive(Debug, Clone, PartialEq)]
pub struct AwsSettings {
    pub cluster_name: String,
    /// EKS is asked for the endpoint, the CA and the service range only if user data needs one that
    /// is unset.
    pub cluster_endpoint: Option<String>,
    /// The cluster's CA certificates, as base64 of their PEM.
    pub cluster_ca_bundle: Option<String>,
    pub cluster_cidr: Option<String>,
    /// The address of the cluster's DNS Service.
    pub cluster_dns: Option<String>,
    /// The version, such as `1.34`, at the start. [`crate::Aws::set_kubernetes_version`] keeps it
    /// current.
    pub kubernetes_version: Option<String>,
    /// Whether the Kubernetes version is taken from EKS.
    pub eks_control_plane: bool,
    /// Whether the VPC has no route to IAM or the Price List API.
    pub isolated_vpc: bool,
    pub disable_dry_run: bool,
    /// Whether the `ReservedCapacity` feature gate is on.
    pub reserved_capacity: bool,
    /// Whether EC2NodeClasses are resolved without creating instance profiles or launch templates.
    pub read_only: bool,
    /// The account's EC2 request rates, as a multiple of the documented ones.
    pub rate_factor: f64,
}

impl Default for AwsSettings {
    fn default() -> Self {
        Self {
            cluster_name: String::new(),
            cluster_endpoint: None,
            cluster_ca_bundle: None,
            cluster_cidr: None,
            cluster_dns: None,
            kubernetes_version: None,
            eks_control_plane: false,
            isolated_vpc: false,
            disable_dry_run: false,
            reserved_capacity: true,
            read_only: false,
            rate_factor: 1.0,
        }
    }
}
