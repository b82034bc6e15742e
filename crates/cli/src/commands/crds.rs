//! `joiner crds`.

use anyhow::Result;
use serde_json::json;

use crate::exit::Status;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// How to print them
    #[arg(short, long, value_enum, default_value_t = Format::Yaml)]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Yaml,
    Json,
}

pub fn run(args: Args) -> Result<Status> {
    let crds = joiner_api::crds();
    output::print(&match args.output {
        Format::Yaml => serde_saphyr::to_string_multiple(&crds)?,
        Format::Json => serde_json::to_string_pretty(&json!({"apiVersion": "v1", "kind": "List", "items": crds}))?,
    })?;
    Ok(Status::Success)
}
