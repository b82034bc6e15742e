//! `joiner completions`: prints a shell's completion script.

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::exit::ExitStatus;
use crate::{Cli, output};

const EXAMPLES: &str = "Examples:
  joiner completions bash > ~/.local/share/bash-completion/completions/joiner
  joiner completions zsh > ~/.zfunc/_joiner    # a folder on $fpath
  joiner completions fish > ~/.config/fish/completions/joiner.fish";

/// The arguments of `joiner completions`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The shell that will read the script
    shell: Shell,
}

pub fn run(args: Args) -> Result<ExitStatus> {
    // The generator panics when it cannot write, so it writes to memory and not to stdout.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "joiner", &mut script);
    output::print(&String::from_utf8(script)?)?;
    Ok(ExitStatus::Success)
}
