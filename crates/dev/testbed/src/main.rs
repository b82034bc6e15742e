//! Runs the test bed by hand: a local cluster to watch, or one command against an empty control
//! plane.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use joiner_testbed::{Cluster, ControlPlane, Process, checkout, folder, tool};
use tokio::signal::unix::{SignalKind, signal};

#[derive(Parser)]
struct Cli {
    /// The joiner binary [default: build it, without AWS]
    #[arg(long, global = true, value_name = "FILE")]
    joiner: Option<PathBuf>,
    #[command(subcommand)]
    task: Task,
}

#[derive(clap::Subcommand)]
enum Task {
    /// Run a real control plane and `joiner controller --cloud simulated` until Ctrl-C
    Cluster {
        /// Flags of the controller
        #[arg(last = true)]
        flags: Vec<String>,
    },
    /// Run a command with KUBECONFIG set to an empty control plane, and fail if it does
    With {
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
}

fn main() -> Result<()> {
    let cli = Cli::parse();
    let cluster = || -> Result<Cluster> {
        let joiner = cli.joiner.map_or_else(build_joiner, Ok)?;
        eprintln!("Starting etcd, kube-apiserver, kube-scheduler and kube-controller-manager.");
        Ok(Cluster::new(ControlPlane::start_without_permit(), joiner))
    };
    match cli.task {
        Task::Cluster { flags } => {
            tokio::runtime::Runtime::new()?.block_on(serve(&cluster()?, &flags))
        }
        Task::With { command } => {
            let plane = ControlPlane::start_without_permit();
            let status = Command::new(&command[0])
                .args(&command[1..])
                .env("KUBECONFIG", plane.kubeconfig())
                .status();
            ensure!(
                status
                    .with_context(|| format!("cannot run {}", command[0]))?
                    .success(),
                "{} failed",
                command[0]
            );
            Ok(())
        }
    }
}

/// Builds `joiner` with this program's own profile, so that the binary lands beside this one.
fn build_joiner() -> Result<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args(["build", "--package=joiner", "--no-default-features"])
        .current_dir(checkout());
    if !cfg!(debug_assertions) {
        cargo.arg("--release");
    }
    ensure!(
        cargo.status().context("cannot run cargo")?.success(),
        "joiner does not build"
    );
    Ok(std::env::current_exe()?.with_file_name("joiner"))
}

async fn serve(cluster: &Cluster, flags: &[String]) -> Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let kubeconfig = folder().join("kubeconfig");
    std::fs::copy(cluster.kubeconfig(), &kubeconfig)?;
    let mut command = cluster.controller_command(&["--cloud=simulated"]);
    command.args(flags).env("TMPDIR", cluster.folder());
    let mut controller = Process::spawn_on_terminal(&mut command);
    println!(
        "\nThe cluster is up, with no nodes. Ctrl-C removes it. In another terminal:\n\n    \
         export KUBECONFIG='{}' PATH='{}':\"$PATH\"\n    cd '{}'\n    kubectl apply -f \
         examples/nodepool.yaml -f examples/system.yaml -f examples/shop.yaml\n    kubectl get \
         nodeclaims --watch\n",
        kubeconfig.display(),
        tool("kubernetes").display(),
        checkout().display(),
    );
    loop {
        tokio::select! {
            _ = interrupt.recv() => return Ok(()),
            _ = terminate.recv() => return Ok(()),
            () = tokio::time::sleep(std::time::Duration::from_millis(500)) => {}
        }
        if let Some(status) = controller.exit_status() {
            bail!("the controller ended with {status}");
        }
    }
}
