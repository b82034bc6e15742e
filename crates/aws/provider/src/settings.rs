//! What the provider needs to know about the cluster and the account.

#[derive(Debug, Clone, PartialEq)]
pub struct AwsSettings {
    pub cluster_name: String,
    /// EKS is asked for the endpoint, the CA and the service range only if user data needs one that is unset.
    pub cluster_endpoint: Option<String>,
    /// Base64 of the PEM.
    pub cluster_ca_bundle: Option<String>,
    pub cluster_cidr: Option<String>,
    /// The address of the cluster's DNS Service.
    pub cluster_dns: Option<String>,
    /// Such as `1.34`. [`crate::Aws::set_kubernetes_version`] keeps it current.
    pub kubernetes_version: Option<String>,
    /// Take the Kubernetes version from EKS.
    pub eks_control_plane: bool,
    /// There is no route to IAM or the Price List API.
    pub isolated_vpc: bool,
    pub disable_dry_run: bool,
    /// The `ReservedCapacity` feature gate.
    pub reserved_capacity: bool,
    /// Resolve node classes without creating profiles or templates.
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
