//! User data for each image family: the user's own, followed by what makes the machine join its cluster.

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
use crate::kubelet::Registration;

/// EC2's limit, before base64.
pub const MAX_BYTES: usize = 16 * 1024;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Cluster {
    pub name: String,
    pub endpoint: String,
    /// In base64.
    pub ca_bundle: Option<String>,
    pub service_cidr: Option<String>,
    /// Used unless the node class sets `kubelet.clusterDNS`.
    pub dns_ip: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Machine {
    /// Those of the Kubernetes domains are left out, since a kubelet may not set them.
    pub labels: Labels,
    /// Startup taints included.
    pub taints: Vec<Taint>,
    pub max_pods: Option<i64>,
}

/// No message quotes the user's own user data, which may hold secrets.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the user data is {0} bytes, and EC2 takes {MAX_BYTES}; shorten spec.userData or let it fetch a script")]
    TooLarge(usize),
    #[error("spec.userData {0}")]
    Unreadable(String),
    #[error("the cluster's {0} is not known, and nodes cannot join without it")]
    Unknown(&'static str),
    #[error("the kubelet would refuse the {what} {text:?}")]
    Refused { what: &'static str, text: String },
    #[error(
        "the cluster name {0:?} cannot be part of a log group's; use letters, digits, dots, dashes and underscores"
    )]
    NoLogGroup(String),
}

/// The plain text of a machine's user data. It is empty only for the Custom family with no `userData`.
pub fn render(class: &NodeClass, cluster: &Cluster, machine: &Machine) -> Result<String, Error> {
    let mut job = Job::new(class, cluster, machine);
    if class.family() != ImageFamily::Custom {
        job.registration.check()?;
        if cluster.endpoint.is_empty() {
            return Err(Error::Unknown("endpoint"));
        }
    }
    let mut text = job.write()?;
    // The shipper must never be what keeps a machine from launching.
    if text.len() > MAX_BYTES && job.boot_logs.take().is_some() {
        text = job.write()?;
    }
    if text.len() > MAX_BYTES {
        return Err(Error::TooLarge(text.len()));
    }
    Ok(text)
}

/// What the writer of each family works from.
struct Job<'a> {
    class: &'a NodeClass,
    cluster: &'a Cluster,
    registration: Registration,
    /// The user's own text, without a byte order mark and with Unix line ends.
    own: String,
    boot_logs: Option<BootLogs>,
}

impl<'a> Job<'a> {
    fn new(class: &'a NodeClass, cluster: &'a Cluster, machine: &Machine) -> Self {
        let own = class.spec.user_data.as_deref().unwrap_or_default();
        let own = own.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let settings = class.settings();
        let wanted = settings.boot_logs && !has_boot_logs(&own);
        let boot_logs = BootLogs::new(&cluster.name, settings.boot_logs_for).ok().filter(|_| wanted);
        Self { class, cluster, registration: Registration::new(class, cluster, machine), own, boot_logs }
    }

    fn write(&self) -> Result<String, Error> {
        match self.class.family() {
            ImageFamily::Al2 => al2::write(self),
            ImageFamily::Al2023 => al2023::write(self),
            ImageFamily::Bottlerocket => bottlerocket::write(self),
            ImageFamily::Windows2019 | ImageFamily::Windows2022 | ImageFamily::Windows2025 => windows::write(self),
            ImageFamily::Custom => Ok(self.class.spec.user_data.clone().unwrap_or_default()),
        }
    }

    /// cloud-init runs a boothook before any script, and before nodeadm starts the kubelet.
    fn archive(&self, parts: Vec<mime::Part>) -> String {
        let hook = self.boot_logs.iter().map(|logs| mime::Part::new(mime::BOOTHOOK, &logs.for_linux()));
        mime::join(&hook.chain(parts).collect::<Vec<_>>())
    }

    fn wants_raid(&self) -> bool {
        self.class.spec.instance_store_policy == Some(InstanceStorePolicy::Raid0)
    }
}
