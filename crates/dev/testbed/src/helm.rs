//! Runs Helm and helmfile at their pinned versions.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use crate::{checkout, tool};

/// Prepares `helm`, `helmfile` or a script that calls them and kubectl, to run in the checkout. It
/// sees only this kubeconfig, and keeps its own files beside that.
pub fn with_helm(program: &str, kubeconfig: &Path) -> Command {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        let rest = std::env::var("PATH").unwrap_or_default();
        format!(
            "{}:{}:{rest}",
            tool("helm").display(),
            tool("kubernetes").display()
        )
    });
    let mut command = Command::new(program);
    command
        .current_dir(checkout())
        .env_clear()
        .env("PATH", &*PATH)
        .env("KUBECONFIG", kubeconfig);
    command
        .env("HOME", kubeconfig.with_file_name("home"))
        .env("HELMFILE_UPGRADE_NOTICE_DISABLED", "1");
    command
}
