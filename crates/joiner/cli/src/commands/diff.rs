//! `joiner diff`: shows how objects change, which nodes the change replaces, and what it costs.
//! `joiner-preview` works out the answer, and this module loads the two sides.

mod live;
mod render;
mod sides;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use joiner_k8s_manifests::Contents;
use joiner_model::{Object, SignedDuration, Timestamp};
use joiner_preview::diff::{self, DiffEffect, DiffSide, EffectOptions, ObjectChange};
use serde::Serialize;

use crate::exit::ExitStatus;
use crate::input::{self, CatalogArgs, ClusterArgs};
use crate::output::{self, OutputArgs};
use crate::settings::SettingsArgs;

const EXAMPLES: &str = "Examples:
  joiner diff --to nodeclass.yaml                      # against the current cluster
  joiner diff --from main/ --to branch/ -o markdown    # for a pull request
  helmfile template | joiner diff --to -

Exit status: 0 no differences; 1 there are differences; 2 bad input or usage; 3 the cluster could \
                        not be read.";

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum DiffFormat {
    Table,
    Json,
    Yaml,
    Markdown,
}

/// The arguments of `joiner diff`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A file, a folder, or - for standard input; may be repeated. Without it, the current cluster
    /// is read
    #[arg(long, value_name = "OLD", conflicts_with_all = ["kubeconfig", "context"])]
    from: Vec<PathBuf>,
    /// A file, a folder, or - for standard input; may be repeated
    #[arg(long, value_name = "NEW", required = true)]
    to: Vec<PathBuf>,
    /// How to print the result
    #[arg(short = 'o', long = "output", value_enum, default_value_t = DiffFormat::Table)]
    format: DiffFormat,
    /// The namespace of objects that name none. Without it, they are looked for in every namespace
    /// of the cluster, and then in the context's [default: default]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Also show the values that may be secret, though never a Secret's
    #[arg(long)]
    show_values: bool,
    /// Judge budgets as if the change were applied at this time, such as 2026-06-01T22:00:00Z
    /// [default: now]
    #[arg(long, value_name = "TIME")]
    at: Option<Timestamp>,
    /// How long one node takes, from its replacement's launch until it is gone
    #[arg(long, value_name = "DURATION", default_value = "5m")]
    replace_time: SignedDuration,
    #[command(flatten)]
    catalog: CatalogArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    settings: SettingsArgs,
}

/// A diff as JSON or YAML.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct DiffDocument {
    changes: Vec<ObjectChange>,
    /// The objects that RBAC did not allow to be read, or whose namespace could not be told.
    not_compared: Vec<String>,
    /// This is `None` if some of the input could not be read, because a missing object would look
    /// like a removal.
    effect: Option<DiffEffect>,
}

pub fn run(args: Args) -> Result<ExitStatus> {
    let piped = args
        .from
        .iter()
        .chain(&args.to)
        .filter(|path| *path == Path::new("-"));
    ensure!(piped.count() <= 1, "standard input can be read only once");
    let limits = SignedDuration::from_secs(1)..=SignedDuration::from_hours(24);
    ensure!(
        limits.contains(&args.replace_time),
        "--replace-time must be from 1s to 24h"
    );
    let sides = if args.from.is_empty() {
        live::sides(&args)?
    } else {
        sides::of_files(&args)?
    };
    let effect = if sides.is_complete {
        Some(effect(&args, sides.before, sides.after)?)
    } else {
        None
    };
    let document = DiffDocument {
        changes: sides.changes,
        not_compared: sides.not_compared,
        effect,
    };
    let format = match args.format {
        DiffFormat::Table | DiffFormat::Markdown => output::Format::Table,
        DiffFormat::Json => output::Format::Json,
        DiffFormat::Yaml => output::Format::Yaml,
    };
    let render = if args.format == DiffFormat::Markdown {
        render::markdown
    } else {
        render::text
    };
    OutputArgs { format }.print(&document, || render(&document))?;
    Ok(match (sides.is_complete, document.changes.is_empty()) {
        (false, _) => ExitStatus::BadInput,
        (true, false) => ExitStatus::Findings,
        (true, true) => ExitStatus::Success,
    })
}

fn effect(args: &Args, before: Contents, after: Contents) -> Result<DiffEffect> {
    let mut zones = before.zones.clone();
    zones.extend(
        after
            .zones
            .iter()
            .filter(|zone| !before.zones.contains(zone))
            .cloned(),
    );
    let catalog = Arc::new(args.catalog.load_for(&zones)?);
    let has_nodes = before
        .objects
        .iter()
        .any(|object| matches!(object, Object::Node(_) | Object::NodeClaim(_)));
    let [(before, _), (after, notes)] = [before, after].map(
        |Contents {
             objects,
             mut settings,
             mut notes,
             ..
         }| {
            notes.extend(input::enable_needed_gates(&mut settings, &objects));
            (
                DiffSide {
                    catalog: catalog.clone(),
                    settings: Arc::new(settings),
                    objects,
                },
                notes,
            )
        },
    );
    input::show(
        "note",
        &[
            notes,
            catalog.caveats.iter().map(ToString::to_string).collect(),
        ]
        .concat(),
    );
    let now = args.at.unwrap_or_else(Timestamp::now);
    let is_planned = !has_nodes && !args.from.is_empty();
    Ok(diff::effect(
        &before,
        &after,
        EffectOptions {
            now,
            replace_time: args.replace_time,
            is_planned,
        },
    ))
}
