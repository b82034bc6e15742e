//! Tests of the chart, with real Helm.

#[cfg(feature = "aws")]
mod account;
#[cfg(feature = "aws")]
mod install;
mod kops;
mod ownership;
mod render;
mod values;

use std::path::Path;
use std::process::Command;

use joiner_testbed::with_helm;

use crate::support::{Ran, run};

const CHART: &str = "charts/joiner";

/// Runs `helm ARGS` in the namespace kube-system. The arguments are split at spaces.
fn helm(kubeconfig: &Path, args: &str) -> Command {
    let mut command = with_helm("helm", kubeconfig);
    command.arg("--namespace=kube-system").args(args.split(' '));
    command
}

#[track_caller]
fn succeed(command: &mut Command, stdin: &str) -> Ran {
    let ran = run(command, stdin);
    assert_eq!(ran.code, 0, "{command:?}: {ran:#?}");
    ran
}
