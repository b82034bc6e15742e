//! `joiner catalog`: lists instance types with their prices, and saves them for `--catalog`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use globset::{Glob, GlobSet};
use joiner_model::{Catalog, CatalogEntry, keys, quantity};
use serde::Serialize;

use crate::exit::ExitStatus;
use crate::input::CatalogArgs;
use crate::output::{self, OutputArgs};

const LONGEST_PATTERN: usize = 1024;
const EXAMPLES: &str = "Examples:
  joiner catalog --arch arm64 --min-memory 16Gi --max-price 0.2
  joiner catalog 'm7*.xlarge' c6a --region eu-west-1
  joiner catalog --from-account --save catalog.json    # your own prices, for --catalog";

/// The arguments of `joiner catalog`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Write the types that match to a file for --catalog, in place of listing them
    #[arg(long, value_name = "FILE", conflicts_with_all = ["format", "windows"])]
    save: Option<PathBuf>,
    /// Show and filter by Windows prices, for the types that have one
    #[arg(long)]
    windows: bool,
    /// List the types that the built-in catalogue leaves out, as it has no price for them
    #[arg(long, conflicts_with_all = ["save", "windows", "file", "from_account"])]
    unpriced: bool,
    #[command(flatten)]
    source: CatalogArgs,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    filter: TypeFilter,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
struct TypeFilter {
    /// Types or families, with wildcards: m7i.large, c6a, 'm7*.xlarge'
    #[arg(value_name = "NAME", value_parser = pattern)]
    names: Vec<GlobSet>,
    /// The processor's architecture
    #[arg(long, value_parser = ["amd64", "arm64"])]
    arch: Option<String>,
    /// At least this many vCPUs
    #[arg(long, value_name = "COUNT")]
    min_cpu: Option<u32>,
    /// At most this many vCPUs
    #[arg(long, value_name = "COUNT")]
    max_cpu: Option<u32>,
    /// At least this much memory, such as 16Gi
    #[arg(long, value_name = "QUANTITY", value_parser = mebibytes)]
    min_memory: Option<u64>,
    /// At most this much memory
    #[arg(long, value_name = "QUANTITY", value_parser = mebibytes)]
    max_memory: Option<u64>,
    /// At least this many GPUs
    #[arg(long, value_name = "COUNT")]
    min_gpus: Option<u32>,
    /// At most this on-demand price, in USD an hour
    #[arg(long, value_name = "PRICE", value_parser = price)]
    max_price: Option<f64>,
    /// Keep only this zone. Can be repeated
    #[arg(long = "zone", value_name = "ZONE")]
    zones: Vec<String>,
}

#[derive(Serialize)]
struct CatalogListing<'a> {
    region: &'a str,
    types: Vec<TypeRow<'a>>,
    caveats: &'a [joiner_model::Caveat],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TypeRow<'a> {
    name: &'a str,
    arch: &'a str,
    vcpus: u32,
    memory_mib: u64,
    gpus: u32,
    gpu_name: Option<&'a str>,
    on_demand: f64,
    /// The spot price in each zone.
    spot: &'a BTreeMap<String, f64>,
    zones: &'a [String],
}

pub fn run(args: Args) -> Result<ExitStatus> {
    let mut catalog = args.source.load()?;
    if args.unpriced {
        let names = joiner_catalog::unpriced(&catalog.region);
        args.output.print(
            &serde_json::json!({"region": catalog.region, "unpriced": names}),
            || output::lines(&names),
        )?;
        return Ok(ExitStatus::Success);
    }
    if args.windows {
        use_windows_prices(&mut catalog)?;
    }
    args.filter.apply(&mut catalog);
    catalog.caveats.iter().for_each(output::note);
    // A saved catalogue keeps the types without a price, since a capacity reservation may hold them.
    if args.save.is_none() {
        catalog.types.retain(CatalogEntry::is_priced);
    }
    let status = if catalog.types.is_empty() {
        output::warn(format_args!(
            "no instance type of {} matches",
            catalog.region
        ));
        ExitStatus::Findings
    } else {
        ExitStatus::Success
    };
    match &args.save {
        Some(_) if catalog.types.is_empty() => {}
        Some(path) => {
            std::fs::write(path, joiner_catalog::write(&catalog))
                .with_context(|| format!("cannot write {}", path.display()))?;
            output::note(format_args!(
                "saved {} types of {} to {}",
                catalog.types.len(),
                catalog.region,
                path.display()
            ));
        }
        None => {
            let listing = listing(&catalog);
            args.output.print(&listing, || table(&listing.types))?;
        }
    }
    Ok(status)
}

fn use_windows_prices(catalog: &mut Catalog) -> Result<()> {
    let for_windows = |entry: CatalogEntry| {
        Some(CatalogEntry {
            on_demand: entry.windows_on_demand?,
            spot: entry.windows_spot.clone(),
            ..entry
        })
    };
    catalog.types = catalog.types.drain(..).filter_map(for_windows).collect();
    anyhow::ensure!(
        !catalog.types.is_empty(),
        "this catalogue has no Windows prices; --from-account gets them"
    );
    Ok(())
}

impl TypeFilter {
    fn apply(&self, catalog: &mut Catalog) {
        let is_wanted = |zone: &String| self.zones.is_empty() || self.zones.contains(zone);
        for entry in &mut catalog.types {
            entry.zones.retain(is_wanted);
            entry.spot.retain(|zone, _| is_wanted(zone));
            entry.windows_spot.retain(|zone, _| is_wanted(zone));
        }
        catalog.types.retain(|entry| self.accepts(entry));
    }

    fn accepts(&self, entry: &CatalogEntry) -> bool {
        let family = entry.name.split('.').next().unwrap_or_default();
        let is_named =
            |pattern: &GlobSet| pattern.is_match(&entry.name) || pattern.is_match(family);
        (self.names.is_empty() || self.names.iter().any(is_named))
            && self.arch.as_ref().is_none_or(|arch| *arch == entry.arch)
            && (self.min_cpu.unwrap_or(0)..=self.max_cpu.unwrap_or(u32::MAX)).contains(&entry.vcpus)
            && (self.min_memory.unwrap_or(0)..=self.max_memory.unwrap_or(u64::MAX))
                .contains(&entry.memory_mib)
            && self.min_gpus.is_none_or(|least| entry.gpu_count >= least)
            && self
                .max_price
                .is_none_or(|most| entry.is_priced() && entry.on_demand <= most)
            && !entry.zones.is_empty()
    }
}

/// Lists the instance types, cheapest first.
fn listing(catalog: &Catalog) -> CatalogListing<'_> {
    let rows = catalog.types.iter().map(|entry| TypeRow {
        name: &entry.name,
        arch: &entry.arch,
        vcpus: entry.vcpus,
        memory_mib: entry.memory_mib,
        gpus: entry.gpu_count,
        gpu_name: entry.gpu_name.as_deref(),
        on_demand: entry.on_demand,
        spot: &entry.spot,
        zones: &entry.zones,
    });
    let mut types: Vec<_> = rows.collect();
    types.sort_by(|a, b| a.on_demand.total_cmp(&b.on_demand).then(a.name.cmp(b.name)));
    CatalogListing {
        region: &catalog.region,
        types,
        caveats: &catalog.caveats,
    }
}

fn table(rows: &[TypeRow]) -> String {
    let cells = |row: &TypeRow| {
        let gpus = format!("{} {}", row.gpus, row.gpu_name.unwrap_or_default());
        let spot = row.spot.values().copied().reduce(f64::min);
        [
            row.name.to_owned(),
            row.arch.to_owned(),
            row.vcpus.to_string(),
            format!("{}Gi", (row.memory_mib as f64 / 10.24).round() / 100.0),
            if row.gpus > 0 { gpus } else { "-".to_owned() },
            format!("{:.4}", row.on_demand),
            spot.map_or("-".to_owned(), |price| format!("{price:.4}")),
            row.zones.len().to_string(),
        ]
    };
    output::table(
        &[
            "TYPE",
            "ARCH",
            "VCPUS",
            "MEMORY",
            "GPUS",
            "ON-DEMAND/H",
            "LOWEST SPOT/H",
            "ZONES",
        ],
        rows.iter().map(cells),
    )
}

fn pattern(text: &str) -> Result<GlobSet> {
    // A deeply nested pattern would overflow the stack of the glob parser.
    anyhow::ensure!(
        text.len() <= LONGEST_PATTERN,
        "a pattern has at most {LONGEST_PATTERN} characters"
    );
    Ok(GlobSet::new([Glob::new(text)?])?)
}

/// Parses an amount of memory into MiB. A bare `16` is refused: it would mean bytes, which nobody
/// intends.
fn mebibytes(text: &str) -> Result<u64, &'static str> {
    let bytes = quantity::parse(keys::MEMORY, text)
        .ok()
        .filter(|bytes| *bytes == 0 || *bytes >= 1 << 20);
    bytes
        .map(|bytes| bytes.unsigned_abs() >> 20)
        .ok_or("expected an amount with its unit, such as 16Gi")
}

fn price(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|price| *price >= 0.0)
        .ok_or("expected a price such as 0.25")
}
