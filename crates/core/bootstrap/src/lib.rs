//! Renders EC2 user data for each AMI family: the EC2NodeClass's own `spec.userData`, merged with
//! what makes the instance join its cluster.

mod al2;
mod al2023;
mod boot_logs;
mod bottlerocket;
mod kubelet;
mod mime;
#[cfg(test)]
mod tests;
mod windows;

use joiner_model::{ImageFamily, InstanceStorePolicy, Labels, NodeClass, Taint};

pub use crate::boot_logs::{BootLogs, has_boot_logs};
pub use crate::bottlerocket::LOG_READERS;
use crate::kubelet::KubeletOptions;

/// EC2's limit on the size of user data, before it is encoded in base64.
pub const MAX_BYTES: usize = 16 * 1024;

/// What a node must know about the cluster that it joins.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Cluster {
    pub name: String,
    pub endpoint: String,
    /// The cluster's certificate authority, in base64.
    pub ca_bundle: Option<String>,
    pub service_cidr: Option<String>,
    /// The address of the cluster's DNS service. It is used unless the node class sets
    /// `kubelet.clusterDNS`.
    pub dns_ip: Option<String>,
}

/// What the kubelet of one node registers with.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeOptions {
    /// Labels in the `kubernetes.io` and `k8s.io` domains are left out of the user data, because a
    /// kubelet may not set them.
    pub labels: Labels,
    /// The node's taints, including its startup taints.
    pub taints: Vec<Taint>,
    pub max_pods: Option<i64>,
}

/// Why user data cannot be rendered. No message quotes `spec.userData`, which may hold secrets.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(
        "the user data is {0} bytes, and EC2 takes {MAX_BYTES}; shorten spec.userData or let it \
         fetch a script"
    )]
    TooLarge(usize),
    #[error("spec.userData {0}")]
    Unreadable(String),
    #[error("the cluster's {0} is not known, and nodes cannot join without it")]
    Unknown(&'static str),
    #[error("the kubelet would refuse the {what} {text:?}")]
    Refused { what: &'static str, text: String },
    #[error(
        "the cluster name {0:?} cannot be part of a log group's; use letters, digits, dots, \
         dashes and underscores"
    )]
    NoLogGroup(String),
}

/// Returns a node's user data as plain text. It is empty only for the Custom family with no
/// `userData`.
pub fn render(class: &NodeClass, cluster: &Cluster, node: &NodeOptions) -> Result<String, Error> {
    let mut inputs = UserDataInputs::new(class, cluster, node);
    if class.family() != ImageFamily::Custom {
        inputs.kubelet.check()?;
        if cluster.endpoint.is_empty() {
            return Err(Error::Unknown("endpoint"));
        }
    }
    let mut text = inputs.write()?;
    // The boot log shipper must never keep a node from launching, so it is left out if there is no
    // room for it.
    if text.len() > MAX_BYTES && inputs.boot_logs.take().is_some() {
        text = inputs.write()?;
    }
    if text.len() > MAX_BYTES {
        return Err(Error::TooLarge(text.len()));
    }
    Ok(text)
}

/// What the writer of each AMI family works from.
struct UserDataInputs<'a> {
    class: &'a NodeClass,
    cluster: &'a Cluster,
    kubelet: KubeletOptions,
    /// The text of `spec.userData`, without a byte order mark and with Unix line ends.
    custom: String,
    boot_logs: Option<BootLogs>,
}

impl<'a> UserDataInputs<'a> {
    fn new(class: &'a NodeClass, cluster: &'a Cluster, node: &NodeOptions) -> Self {
        let custom = class.spec.user_data.as_deref().unwrap_or_default();
        let custom = custom.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let settings = class.settings();
        let wanted = settings.boot_logs && !has_boot_logs(&custom);
        let boot_logs = if wanted {
            BootLogs::new(&cluster.name, settings.boot_logs_for).ok()
        } else {
            None
        };
        Self {
            class,
            cluster,
            kubelet: KubeletOptions::new(class, cluster, node),
            custom,
            boot_logs,
        }
    }

    fn write(&self) -> Result<String, Error> {
        match self.class.family() {
            ImageFamily::Al2 => al2::write(self),
            ImageFamily::Al2023 => al2023::write(self),
            ImageFamily::Bottlerocket => bottlerocket::write(self),
            ImageFamily::Windows2019 | ImageFamily::Windows2022 | ImageFamily::Windows2025 => {
                windows::write(self)
            }
            ImageFamily::Custom => Ok(self.class.spec.user_data.clone().unwrap_or_default()),
        }
    }

    /// Joins parts into a MIME archive. The boot log shipper goes first as a boothook, which
    /// cloud-init runs before any script and before nodeadm starts the kubelet.
    fn archive(&self, parts: Vec<mime::MimePart>) -> String {
        let hook = self
            .boot_logs
            .iter()
            .map(|logs| mime::MimePart::new(mime::BOOTHOOK, &logs.for_linux()));
        mime::join(&hook.chain(parts).collect::<Vec<_>>())
    }

    fn wants_raid(&self) -> bool {
        self.class.spec.instance_store_policy == Some(InstanceStorePolicy::Raid0)
    }
}
