//! Sets up the log of the controller or the webhook: its level, destinations and format.

use std::fs::File;
use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::prelude::*;

/// The flags that configure the log.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Log")]
pub struct LogArgs {
    /// debug, info, warn or error
    #[arg(long, env, default_value = "info", value_name = "LEVEL")]
    log_level: String,
    /// stdout, stderr or files, with commas between them
    #[arg(
        long,
        env,
        default_value = "stderr",
        value_name = "PATHS",
        value_delimiter = ','
    )]
    log_output_paths: Vec<String>,
    /// The form of each line [default: text on a terminal, else json]
    #[arg(long, env, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl LogArgs {
    pub fn install(&self) -> Result<()> {
        let level: LevelFilter = match self.log_level.as_str() {
            "" => LevelFilter::INFO,
            name => name
                .parse()
                .with_context(|| format!("--log-level {name}"))?,
        };
        // Only Joiner's own crates log. Libraries would log whole requests and details of
        // credentials, and would repeat failures that Joiner reports itself.
        let targets = Targets::new().with_target("joiner", level);
        let mut layers = Vec::new();
        for path in self.log_output_paths.iter().map(|path| path.trim()) {
            let (writer, is_terminal) = match path {
                "stdout" => (BoxMakeWriter::new(io::stdout), io::stdout().is_terminal()),
                "stderr" | "" => (BoxMakeWriter::new(io::stderr), io::stderr().is_terminal()),
                path => {
                    let file = File::options().create(true).append(true).open(path);
                    (
                        BoxMakeWriter::new(
                            file.with_context(|| format!("cannot open the log file {path}"))?,
                        ),
                        false,
                    )
                }
            };
            let layer = tracing_subscriber::fmt::layer()
                .with_writer(writer)
                .with_target(false)
                .with_ansi(is_terminal);
            layers.push(
                match self.log_format.unwrap_or(if is_terminal {
                    LogFormat::Text
                } else {
                    LogFormat::Json
                }) {
                    LogFormat::Text => layer.boxed(),
                    LogFormat::Json => layer.json().flatten_event(true).boxed(),
                },
            );
        }
        tracing_subscriber::registry()
            .with(layers)
            .with(targets)
            .init();
        Ok(())
    }
}
