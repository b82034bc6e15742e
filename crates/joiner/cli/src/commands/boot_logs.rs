//! `joiner boot-logs`: prints the script that ships an instance's boot logs, for Custom user data.

use anyhow::Result;
use joiner_bootstrap::BootLogs;
use joiner_model::{SignedDuration, parse_duration};

use crate::exit::ExitStatus;
use crate::output;

#[derive(clap::Args)]
#[command(
    after_help = "Other image families than Custom need only the annotation joiner.sh/boot-logs: \
                  \"true\".

Examples:
  joiner boot-logs --cluster-name prod.example.com > boot-logs.sh
  joiner boot-logs --cluster-name prod --os windows --for 1h"
)]
/// The arguments of `joiner boot-logs`.
pub struct Args {
    /// The logs go to /aws/containerinsights/NAME/boot
    #[arg(long, env, value_name = "NAME")]
    cluster_name: String,
    /// The machine's system
    #[arg(long, value_enum, default_value_t = OperatingSystem::Linux)]
    os: OperatingSystem,
    /// How long to send logs, unless the agent takes over first
    #[arg(
        long = "for",
        value_name = "DURATION",
        default_value = "30m",
        value_parser = parse_duration
    )]
    limit: SignedDuration,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum OperatingSystem {
    /// A script for bash, to run before any other
    Linux,
    /// A PowerShell statement, for the start of the user data's block
    Windows,
}

pub fn run(args: Args) -> Result<ExitStatus> {
    let logs = BootLogs::new(&args.cluster_name, args.limit)?;
    output::print(&match args.os {
        OperatingSystem::Linux => logs.for_linux(),
        OperatingSystem::Windows => logs.for_windows(),
    })?;
    Ok(ExitStatus::Success)
}
