//! `joiner-agent check`, and the validation that `run` shares with it.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Context;
use joiner_agent_base::aws;
use joiner_agent_base::config::{ConfigFile, decode_text, non_empty, read_text, variables};
use joiner_agent_base::host::Host;
use joiner_agent_logs::settings::LogSettings;
use joiner_agent_metrics::bill::MonthlyBill;
use joiner_agent_metrics::prometheus;
use joiner_k8s_client::json::sorted;
use serde_json::Value;

use crate::args::{CheckArgs, Output};
use crate::exit::Exit;
use crate::sections::{self, BadSection};

/// A configuration that has been read and validated.
#[derive(Default)]
pub struct Loaded {
    pub file: ConfigFile,
    pub warnings: Vec<String>,
    /// A sentence for each `${NAME}` that is not set.
    pub unset_variables: Vec<String>,
    pub bad_sections: Vec<BadSection>,
    /// Container Insights' `cluster_name`, which every signal needs even if that section is bad.
    pub cluster_name: Option<String>,
}

/// What [`load`] does with a section that is not valid.
#[derive(Clone, Copy, PartialEq)]
pub enum OnBadSection {
    Fail,
    LeaveOut,
}

/// Checks what the types of the configuration cannot.
pub(crate) fn validate(file: &ConfigFile) -> anyhow::Result<()> {
    let any = || "any".to_owned();
    let host = Host {
        cluster: any(),
        node: any(),
        region: any(),
        ..Default::default()
    };
    LogSettings::new(file, &host)?;
    if let Some(settings) = &file.logs.metrics_collected.prometheus {
        prometheus::log_group(settings, &host)?;
    }
    if let Some(endpoint) = non_empty(&file.traces.endpoint_override) {
        aws::endpoint_url(&endpoint).context("traces.endpoint_override")?;
    }
    Ok(())
}

/// Reads and validates the configuration that the command line names, where `-` is standard input.
pub fn load(path: &Path, on_bad_section: OnBadSection) -> anyhow::Result<Loaded> {
    let name = || path.display().to_string();
    let text = if path == "-" {
        decode_text(io::stdin())
    } else {
        read_text(path)
    };
    let environment = |name: &str| std::env::var(name).ok();
    let (text, unset) = variables::expand(&text.with_context(name)?, &environment);
    let json: Value = serde_json::from_str(&text).unwrap_or_default();
    let whole = ConfigFile::parse(&text)
        .and_then(|(file, ignored)| validate(&file).map(|()| (file, ignored)));
    let mut warnings = Vec::new();
    let (file, ignored, bad_sections) = match whole {
        Ok((file, ignored)) => (file, ignored, Vec::new()),
        Err(error) if on_bad_section == OnBadSection::Fail => return Err(error.context(name())),
        Err(error) => {
            // Only this first error knows its line.
            warnings.push(format!("{error:#}"));
            sections::salvage(&json).ok_or(error).with_context(name)?
        }
    };
    let unsupported = |key| format!("{key} is not supported, and is ignored");
    warnings.extend(ignored.iter().map(unsupported));
    let collected = &file.logs.logs_collected;
    if cfg!(windows) && collected.journald.is_some() {
        warnings.push("logs.logs_collected.journald is read only on Linux".to_owned());
    }
    if !cfg!(windows) && collected.windows_events.is_some() {
        warnings.push("logs.logs_collected.windows_events is read only on Windows".to_owned());
    }
    let placed = |message: &str| format!("{}: {message}", name());
    let not_set = |variable| placed(&format!("${{{variable}}} is not set, and stays as written"));
    let cluster_name = &json["logs"]["metrics_collected"]["kubernetes"]["cluster_name"];
    Ok(Loaded {
        file,
        warnings: warnings.iter().map(|warning| placed(warning)).collect(),
        unset_variables: unset.iter().map(not_set).collect(),
        bad_sections,
        cluster_name: non_empty(&cluster_name.as_str().map(str::to_owned)),
    })
}

/// Validates a configuration, and prints its warnings and its estimated bill.
pub fn check(args: &CheckArgs) -> anyhow::Result<Exit> {
    let path = args
        .file
        .as_ref()
        .or(args.config.as_ref())
        .context("name a file")?;
    let Loaded {
        file,
        mut warnings,
        unset_variables,
        ..
    } = load(path, OnBadSection::Fail)?;
    // The agent's pod has variables that this machine may lack.
    for message in unset_variables {
        writeln!(io::stderr(), "note: {message}")?;
    }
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
