//! What the name of a container's link says.

use std::path::Path;

/// The parts of `<pod>_<namespace>_<container>-<id>.log`. Those that a differently shaped name
/// lacks are empty.
#[derive(Clone)]
pub struct LogFileName {
    /// The whole name.
    pub file: String,
    pub pod: String,
    pub namespace: String,
    pub container: String,
    pub id: String,
}

impl LogFileName {
    pub fn parse(file: &str) -> Self {
        let mut parts = file.trim_end_matches(".log").splitn(3, '_');
        let mut next = || parts.next().unwrap_or_default();
        let pod = next();
        let namespace = next();
        let rest = next();
        let (container, id) = rest.rsplit_once('-').unwrap_or((rest, ""));
        Self {
            file: file.into(),
            pod: pod.into(),
            namespace: namespace.into(),
            container: container.into(),
            id: id.into(),
        }
    }

    /// Reads the pod's uid from the link, which leads into the folder `<namespace>_<pod>_<uid>`.
    pub fn pod_uid(&self, link: &Path) -> Option<String> {
        let prefix = format!("{}_{}_", self.namespace, self.pod);
        link.read_link()
            .ok()?
            .iter()
            .find_map(|part| part.to_str()?.strip_prefix(&prefix).map(String::from))
    }
}
