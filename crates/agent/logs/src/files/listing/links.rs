//! Follows symbolic links as the node would. Seen from the agent's pod, an absolute target would
//! lead out of the node's mounted file system.

use std::path::{Component, Path, PathBuf};

/// This is Linux's own limit.
const MAX_LINKS: usize = 40;

/// Returns where the agent finds `path`, which lies under `root`. That is `path` itself unless an
/// absolute link is on the way. The file need not exist.
pub fn reroot(root: &Path, path: &Path) -> PathBuf {
    let mounted = root.parent().and(path.strip_prefix(root).ok());
    mounted
        .and_then(|rest| resolve(root, rest))
        .unwrap_or_else(|| path.to_owned())
}

/// Returns `None` if the system resolves the path in the same way, or if its links form a loop.
fn resolve(root: &Path, rest: &Path) -> Option<PathBuf> {
    let mut reached = root.to_owned();
    let mut rest = rest.to_owned();
    let mut has_left_root = false;
    'links: for _ in 0..MAX_LINKS {
        let mut parts = rest.components();
        while let Some(part) = parts.next() {
            match part {
                Component::Normal(name) => reached.push(name),
                Component::ParentDir if reached != root => drop(reached.pop()),
                _ => continue,
            }
            let Ok(target) = reached.read_link() else {
                continue;
            };
            reached.pop();
            let inside = target.strip_prefix(root).ok();
            if target.has_root() {
                has_left_root |= inside.is_none();
                reached = root.to_owned();
            }
            rest = inside.unwrap_or(&target).join(parts.as_path());
            continue 'links;
        }
        return has_left_root.then_some(reached);
    }
    None
}
