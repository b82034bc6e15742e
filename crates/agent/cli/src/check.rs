//! `joiner-agent check`, and the validation that `run` shares with it.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Context;
use joiner_agent_base::config::{ConfigFile, decode_text, read_text};
use joiner_agent_base::host::Host;
use joiner_agent_logs::settings::LogSettings;
use joiner_agent_metrics::bill::MonthlyBill;
use joiner_agent_metrics::prometheus;
use joiner_k8s_client::json::sorted;

use crate::args::{CheckArgs, Output};
use crate::exit::Exit;

/// Reads and validates the configuration that the command line names, where `-` is standard input.
/// Returns it, and a warning for each key that is not supported.
pub fn load(path: &Path) -> anyhow::Result<(ConfigFile, Vec<String>)> {
    let name = || path.display().to_string();
    let text = if path == "-" {
        decode_text(io::stdin())
    } else {
        read_text(path)
    };
    let (file, ignored) = text
        .and_then(|text| ConfigFile::parse(&text))
        .with_context(name)?;
    let any = || "any".to_owned();
    let host = Host {
        cluster: any(),
        node: any(),
        region: any(),
        ..Default::default()
    };
    LogSettings::new(&file, &host).with_context(name)?;
    if let Some(settings) = &file.logs.metrics_collected.prometheus {
        prometheus::log_group(settings, &host).with_context(name)?;
    }
    let mut warnings: Vec<_> = ignored
        .iter()
        .map(|key| format!("{key} is not supported, and is ignored"))
        .collect();
    let collected = &file.logs.logs_collected;
    if cfg!(windows) && collected.journald.is_some() {
        warnings.push("logs.logs_collected.journald is read only on Linux".to_owned());
    }
    if !cfg!(windows) && collected.windows_events.is_some() {
        warnings.push("logs.logs_collected.windows_events is read only on Windows".to_owned());
    }
    Ok((
        file,
        warnings
            .iter()
            .map(|warning| format!("{}: {warning}", name()))
            .collect(),
    ))
}

/// Validates a configuration, and prints its warnings and its estimated bill.
pub fn check(args: &CheckArgs) -> anyhow::Result<Exit> {
    let path = args
        .file
        .as_ref()
        .or(args.config.as_ref())
        .context("name a file")?;
    let (file, mut warnings) = load(path)?;
    if let Some(settings) = &file.logs.metrics_collected.prometheus {
        // The path is one inside the agent's pod, and so may not exist on this machine.
        let path = &settings.prometheus_config_path;
        if prometheus::config::exists(path) {
            warnings.extend(prometheus::config::PrometheusConfig::read(path)?.1);
        } else {
            writeln!(
                io::stderr(),
                "note: {} is not here, and was not checked",
                path.display()
            )?;
        }
    }
    for warning in &warnings {
        writeln!(io::stderr(), "warning: {warning}")?;
    }
    let bill = MonthlyBill::estimate(&file, args.size);
    match args.output {
        Output::Table => write!(io::stdout(), "{} is valid\n\n{bill}", path.display())?,
        Output::Json => {
            let result = serde_json::json!({
                "apiVersion": joiner_agent_base::API_VERSION,
                "warnings": warnings,
                "bill": bill,
            });
            writeln!(io::stdout(), "{:#}", sorted(result))?;
        }
    }
    Ok(if args.strict && !warnings.is_empty() {
        Exit::Findings
    } else {
        Exit::Success
    })
}
