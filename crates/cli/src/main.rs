//! `joiner`: arguments in, output and an exit status out. The work is done by the other crates.

#[cfg(feature = "aws")]
mod aws;
mod commands;
mod exit;
mod input;
mod output;
mod settings;

use std::process::ExitCode;

use clap::Parser;

/// The node layer of Kubernetes on AWS.
#[derive(Parser)]
#[command(version, after_help = exit::HELP)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    exit::code(Cli::parse().command.run())
}
