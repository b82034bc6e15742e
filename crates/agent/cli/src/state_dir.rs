//! The folder under `--state-dir` that one agent uses, and the lock that keeps a second agent out
//! of it.

use std::fs::{self, TryLockError};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::bail;

use crate::args::Component;

const LOCK_TIMEOUT: Duration = Duration::from_secs(40);
const POLL: Duration = Duration::from_millis(100);

/// Names the folder after the components, so that agents that run different ones can share
/// `--state-dir`.
pub fn folder_name(components: &[Component]) -> &'static str {
    let folders = [
        (Component::Logs, "logs"),
        (Component::Cluster, "cluster"),
        (Component::Metrics, "metrics"),
    ];
    folders
        .into_iter()
        .find(|(component, _)| components.contains(component))
        .map_or("traces", |(_, folder)| folder)
}

/// Locks the folder, and waits if an earlier agent is still flushing. A folder that cannot be
/// written is no error here, because the checkpoints report that.
pub async fn lock(folder: &Path) -> anyhow::Result<Option<fs::File>> {
    let Ok(file) = fs::create_dir_all(folder).and_then(|()| fs::File::create(folder.join("lock")))
    else {
        return Ok(None);
    };
    let started = Instant::now();
    if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
        tracing::warn!(
            "waiting for another joiner-agent to leave {}",
            folder.display()
        );
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            if started.elapsed() > LOCK_TIMEOUT {
                bail!(
                    "another joiner-agent is using {}; stop it, or pass another --state-dir",
                    folder.display()
                );
            }
            tokio::time::sleep(POLL).await;
        }
    }
    Ok(Some(file))
}
