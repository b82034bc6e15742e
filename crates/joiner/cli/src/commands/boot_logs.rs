//! `joiner boot-logs`: prints the script that ships an instance's boot logs, for Custom user data.

use anyhow::Result;
use joiner_bootstrap::BootLogs;
use joiner_model::{SignedDuration, parse_duration};

use crate::exit::Status;
use crate::output;

#[derive(clap::Args)]
#[command(after_help = "Other image families than Custom need only the annotation joiner.sh/boot-logs: \"true\".

Examples:
  joiner boot-logs --cluster-name prod.example.com > boot-logs.sh
  joiner boot-logs --cluster-name prod --os windows --for 1h")]
/// The arguments of `joiner boot-logs`.
pub struct Args {
    /// The logs go to /aws/containerinsights/NAME/boot
    #[arg(long, env, value_name = "NAME")]
    cluster_name: String,
    /// The machine's system
    #[arg(long, value_enum, default_value_t = System::Linux)]
    os: System,
    /// How long to send logs, unless the agent takes over first
    #[arg(long = "for", value_name = "DURATION", default_value = "30m", value_parser = parse_duration)]
    limit: SignedDuration,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum System {
    /// A script for bash, to run before any other
    Linux,
    /// A PowerShell statement, for the start of the user data's block
    Windows,
}

pub fn run(args: Args) -> Result<Status> {
    let logs = BootLogs::new(&args.cluster_name, args.limit)?;
    output::print(&match args.os {
        System::Linux => logs.for_linux(),
        System::Windows => logs.for_windows(),
    })?;
    Ok(Status::Success)
}
