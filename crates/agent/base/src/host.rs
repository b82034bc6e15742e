//! The machine that the agent runs on: its names, and where its files are.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;

use crate::instance::InstanceDetails;

const MAX_LINKS: usize = 8;

/// The names of this node and its cluster, and where the node's file system is mounted.
#[derive(Clone, Debug, Default)]
pub struct Host {
    pub cluster: String,
    pub node: String,
    pub region: String,
    pub instance: Instance,
    /// The path at which the agent sees the node's own `/` or `C:\`.
    pub root: PathBuf,
    pub windows: bool,
}

/// The node's EC2 instance. It serialises to the keys that host and dataplane records carry.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Instance {
    #[serde(rename = "az", skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    #[serde(rename = "ec2_instance_id", skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(skip)]
    pub address: Option<String>,
    /// Clones share these, so that all see what a slow lookup finds.
    #[serde(skip)]
    pub details: Arc<InstanceDetails>,
}

impl Host {
    /// Returns the name of one of the cluster's Container Insights log groups, such as
    /// `application`.
    pub fn group(&self, name: &str) -> String {
        format!("/aws/containerinsights/{}/{name}", self.cluster)
    }

    /// Returns the instance's host name, for which the node's name stands in.
    pub fn hostname(&self) -> &str {
        self.instance.details.hostname.get().unwrap_or(&self.node)
    }

    pub fn account(&self) -> Option<&str> {
        self.instance.details.account.get().map(String::as_str)
    }

    pub fn auto_scaling_group(&self) -> Option<&str> {
        let group = self.instance.details.auto_scaling_group.get();
        group.map(String::as_str)
    }

    /// Fills in the CloudWatch agent's placeholders, such as `{instance_id}`. The node's name
    /// stands in for whatever is not known of the instance.
    pub fn expand(&self, name: &str) -> String {
        let Host {
            node,
            cluster,
            region,
            instance,
            ..
        } = self;
        let values = [
            ("{instance_id}", instance.id.as_ref().unwrap_or(node)),
            ("{ip_address}", instance.address.as_ref().unwrap_or(node)),
            ("{hostname}", node),
            ("{local_hostname}", node),
            ("{aws_region}", region),
            ("{cluster_name}", cluster),
        ];
        values
            .into_iter()
            .fold(name.to_owned(), |name, (placeholder, value)| {
                name.replace(placeholder, value)
            })
    }

    /// Returns where the agent finds a path of the node. Drives other than `C:` are not under the
    /// root.
    pub fn path(&self, on_node: &str) -> PathBuf {
        let on_node = if self.windows {
            on_node.replace('\\', "/")
        } else {
            on_node.to_owned()
        };
        let rest = on_node
            .strip_prefix("C:")
            .or_else(|| on_node.strip_prefix("c:"))
            .unwrap_or(&on_node);
        if rest.get(1..2) == Some(":") {
            return on_node.into();
        }
        rest.split('/')
            .filter(|part| !part.is_empty())
            .fold(self.root.clone(), |path, part| path.join(part))
    }
}

/// Follows symbolic links as the node would, so that an absolute target lies under `root`. The
/// final target need not exist.
pub fn follow_links(root: &Path, link: &Path) -> io::Result<PathBuf> {
    let mut path = link.to_owned();
    let real_root = root.canonicalize().unwrap_or_else(|_| root.to_owned());
    for _ in 0..MAX_LINKS {
        let Ok(target) = path.read_link() else {
            return Ok(path);
        };
        path = match target.strip_prefix("/") {
            Ok(relative) if !target.starts_with(root) && !target.starts_with(&real_root) => {
                root.join(relative)
            }
            _ => path.parent().unwrap_or(root).join(target),
        };
    }
    Err(io::Error::other("too many symbolic links"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_paths_lie_under_the_root_unless_on_another_drive() {
        let host = Host {
            root: "host".into(),
            windows: true,
            ..Default::default()
        };
        assert_eq!(host.path(r"C:\var\log"), Path::new("host/var/log"));
        assert_eq!(host.path(r"D:\logs\a.log"), Path::new("D:/logs/a.log"));
    }
}
