//! `joiner placeholder`: runs in Karpenter's Deployment on kOps, and does nothing.
//!
//! kOps generates NodePools and EC2NodeClasses only while its Karpenter addon is on. The addon has
//! no setting for its replicas, restores whatever is changed by hand, and fails unless its pod is
//! Ready. But it does take any image.

use std::net::IpAddr;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use super::controller::listen;
use crate::exit::ExitStatus;

const EXAMPLES: &str = "Examples:
  joiner placeholder    # what the image joiner:TAG-placeholder runs; see docs/install.md";

/// The arguments of `joiner placeholder`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The port of /healthz and /readyz
    #[arg(long, env, value_name = "PORT", default_value_t = 8081)]
    health_probe_port: u16,
    /// The address to listen on [default: all]
    #[arg(long, env, value_name = "IP")]
    bind_address: Option<IpAddr>,
}

pub fn run(args: Args) -> Result<ExitStatus> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let probes = listen(
            args.bind_address,
            "--health-probe-port",
            args.health_probe_port,
        )
        .await?;
        crate::output::note(format_args!(
            "Karpenter is off: this pod only answers probes, on {}",
            probes.local_addr()?
        ));
        tokio::select! {
            served = joiner_controller::serve_passing_probes(probes) => served?,
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        Ok(ExitStatus::Success)
    })
}
