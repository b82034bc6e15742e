//! The program's entry: it parses the arguments, sets up the agent's own log, and turns signals
//! into a stop.

#[cfg(windows)]
mod service;

use std::fs;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context;
use clap::{CommandFactory, Parser};
use joiner_agent::args::{Cli, Command, RunArgs};
use joiner_agent::check::{OnBadSection, check, load};
use joiner_agent::exit::Exit;
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Check(args) => check(&args),
        Command::Completions { shell } => completions(shell),
        #[cfg(windows)]
        Command::Run(args) if args.windows_service => service::start(*args),
        Command::Run(args) => run(&args, CancellationToken::new()),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        if error
            .downcast_ref()
            .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
        {
            return Exit::Success;
        }
        let _ = writeln!(io::stderr(), "error: {error:#}");
        Exit::BadInput
    }) as u8)
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<Exit> {
    // The generator panics when it cannot write, so it writes to memory first.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "joiner-agent", &mut script);
    // For bash the generator spells the hyphen in a program's name in two ways, and the script then
    // completes no flag.
    let script = String::from_utf8(script)?.replace("joiner__subcmd__agent", "joiner__agent");
    io::stdout().write_all(script.as_bytes())?;
    Ok(Exit::Success)
}

fn run(args: &RunArgs, stop: CancellationToken) -> anyhow::Result<Exit> {
    let read = |path| load(path, OnBadSection::LeaveOut);
    let loaded = args.config.as_deref().map(read).transpose();
    start_logging(
        args,
        matches!(&loaded, Ok(Some(loaded)) if loaded.file.agent.debug),
    )?;
    let mut loaded = loaded?.unwrap_or_default();
    for warning in loaded.warnings.iter().chain(&loaded.unset_variables) {
        tracing::warn!("{warning}");
    }
    let own = &mut loaded.file.joiner.logs;
    own.retention_in_days = args.retention_days.or(own.retention_in_days);
    own.log_group_class = args.log_class.or(own.log_group_class);
    own.kms_key_id = args.kms_key_id.clone().or(own.kms_key_id.take());

    #[cfg(unix)]
    raise_descriptor_limit();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(async {
        stop_on_signals(&stop)?;
        joiner_agent::run::run(args.clone(), loaded, stop).await
    });
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

/// Raises the soft limit on open files to the hard one. containerd 2 leaves it at 1,024.
#[cfg(unix)]
fn raise_descriptor_limit() {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};
    let raised = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    if let Err(error) = raised {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}

fn start_logging(args: &RunArgs, debug: bool) -> anyhow::Result<()> {
    let writer = match &args.log_file {
        Some(path) => {
            let file = fs::File::options().create(true).append(true).open(path);
            BoxMakeWriter::new(Arc::new(
                file.with_context(|| format!("cannot write to {}", path.display()))?,
            ))
        }
        None => BoxMakeWriter::new(io::stderr),
    };
    let own = if debug { "debug" } else { "info" };
    // A target matches by its prefix, so `joiner_agent` covers every crate of the agent.
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| format!("error,joiner_k8s_client=warn,joiner_agent={own}").into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(writer)
        .with_ansi(false)
        .with_target(false)
        .init();
    Ok(())
}

fn stop_on_signals(stop: &CancellationToken) -> io::Result<()> {
    // Each kind of signal has a type of its own on Windows.
    macro_rules! stop_on {
        ($($signal:expr),*) => {$({
            let mut signal = $signal?;
            let stop = stop.clone();
            tokio::spawn(async move {
                signal.recv().await;
                tracing::info!("stopping, once everything has been flushed");
                stop.cancel();
            });
        })*};
    }
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};
        stop_on!(
            signal(SignalKind::terminate()),
            signal(SignalKind::interrupt())
        );
    }
    #[cfg(windows)]
    {
        use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close, ctrl_shutdown};
        stop_on!(ctrl_c(), ctrl_break(), ctrl_close(), ctrl_shutdown());
    }
    Ok(())
}
