//! Chooses the region, and loads its instance types: the built-in ones, a file, or the account's
//! own.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use joiner_catalog::{DEFAULT_REGION, MAX_FILE_BYTES, region_of_zone};
use joiner_model::Catalog;

#[cfg(feature = "aws")]
use crate::aws::account_catalog;

/// The flags that choose the catalogue of instance types and prices.
#[derive(Debug, Clone, clap::Args)]
pub struct CatalogArgs {
    /// Instance types and prices as JSON, in place of the built-in ones
    #[arg(long = "catalog", value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// Ask AWS for the account's own instance types, zones and prices
    #[arg(long, conflicts_with = "file")]
    pub from_account: bool,
    /// The AWS region [default: that of the input's zones; else the SDK's when AWS is asked, or
    /// us-east-1]
    #[arg(long)]
    pub region: Option<String>,
}

impl CatalogArgs {
    pub fn load(&self) -> Result<Catalog> {
        self.load_for(&[])
    }

    /// Loads the catalogue. Without `--region`, the first of `zones` that is in a known region
    /// decides the region.
    pub fn load_for(&self, zones: &[String]) -> Result<Catalog> {
        let Some(path) = &self.file else {
            let known = joiner_catalog::regions();
            let implied = zones
                .iter()
                .filter_map(|zone| region_of_zone(zone))
                .find(|it| known.iter().any(|own| own == it));
            let region = self.region.as_deref().or(implied);
            if self.from_account {
                return account_catalog(region);
            }
            return Ok(joiner_catalog::built_in(region.unwrap_or(DEFAULT_REGION))?);
        };
        let catalog =
            read(path).with_context(|| format!("cannot read the catalogue {}", path.display()))?;
        match &self.region {
            Some(region) if *region != catalog.region => {
                bail!(
                    "--region is {region}, but {} is a catalogue of {}",
                    path.display(),
                    catalog.region
                )
            }
            _ => Ok(catalog),
        }
    }
}

#[cfg(not(feature = "aws"))]
fn account_catalog(_region: Option<&str>) -> Result<Catalog> {
    bail!("--from-account needs AWS support, which this build of joiner leaves out")
}

fn read(path: &Path) -> Result<Catalog> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(MAX_FILE_BYTES + 1)
        .read_to_end(&mut bytes)?;
    Ok(joiner_catalog::read(&bytes)?)
}

/// Returns a warning if the input names a zone outside the catalogue's region.
pub(super) fn foreign_zones(catalog: &Catalog, zones: &[String]) -> Option<String> {
    let zone = zones
        .iter()
        .find(|zone| region_of_zone(zone).is_some_and(|region| region != catalog.region))?;
    Some(format!(
        "the input names zone {zone}, but the region in use is {}; see --region and --catalog",
        catalog.region
    ))
}
