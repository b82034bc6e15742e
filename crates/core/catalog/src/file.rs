//! Reads and writes catalogue files. A file is a bare JSON array of instance types, or Joiner's
//! versioned object around such an array.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use joiner_model::{Catalog, CatalogEntry, Caveat};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::region_of_zone;

/// The largest file that is read. This is over thirty times the size of a region's whole catalogue.
pub const MAX_FILE_BYTES: u64 = 64 << 20;
const API_VERSION: &str = "joiner.sh/v1";
const KIND: &str = "Catalog";
/// This is 1 PiB, which keeps amounts in bytes far from overflowing.
const MAX_MEMORY_MIB: u64 = 1 << 30;
const MAX_PRICE: f64 = 1e6;

/// Why a catalogue cannot be loaded.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CatalogError {
    #[error("the built-in catalogue has no region {region:?}; it has {}", known.join(", "))]
    UnknownRegion { region: String, known: Vec<String> },
    #[error("a catalogue may have at most {} MiB", MAX_FILE_BYTES >> 20)]
    TooLarge,
    #[error("a catalogue must be JSON text in UTF-8 or UTF-16")]
    NotText,
    /// The text is not valid. The message ends with the line and column.
    #[error("not a JSON catalogue: {0}")]
    Malformed(String),
    #[error("this is a {kind} of {api_version}; this release reads a {KIND} of {API_VERSION}")]
    UnknownFormat { api_version: String, kind: String },
    #[error("the catalogue lists no instance type")]
    Empty,
    #[error("entry {position} ({name}): {problem}")]
    BadEntry {
        position: usize,
        name: String,
        problem: &'static str,
    },
}

/// The part of a file that is read first, so that an unknown version gets a clear error.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Header {
    api_version: String,
    kind: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct CatalogFile {
    api_version: String,
    kind: String,
    region: String,
    #[serde(default)]
    zone_ids: BTreeMap<String, String>,
    #[serde(default)]
    caveats: Vec<Caveat>,
    types: Vec<CatalogEntry>,
}

/// Reads either format. A bare array names no region, so that is taken from its zones.
pub fn read(bytes: &[u8]) -> Result<Catalog, CatalogError> {
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(CatalogError::TooLarge);
    }
    let mut text = String::new();
    let mut decoded = encoding_rs_io::DecodeReaderBytesBuilder::new()
        .strip_bom(true)
        .build(bytes);
    decoded
        .read_to_string(&mut text)
        .map_err(|_| CatalogError::NotText)?;
    let catalog = if text.trim_start().starts_with('[') {
        from_array(&text)?
    } else {
        from_saved(&text)?
    };
    validate(&catalog.types)?;
    Ok(catalog)
}

pub fn write(catalog: &Catalog) -> String {
    let Catalog {
        region,
        zone_ids,
        types,
        caveats,
    } = catalog.clone();
    let saved = CatalogFile {
        api_version: API_VERSION.to_owned(),
        kind: KIND.to_owned(),
        region,
        zone_ids,
        caveats,
        types,
    };
    serde_json::to_string_pretty(&saved).expect("a catalogue's maps have string keys") + "\n"
}

fn from_array(text: &str) -> Result<Catalog, CatalogError> {
    let types: Vec<CatalogEntry> = parse(text)?;
    let region = types
        .iter()
        .flat_map(|entry| &entry.zones)
        .find_map(|zone| region_of_zone(zone));
    Ok(Catalog {
        region: region.unwrap_or_default().to_owned(),
        types,
        ..Catalog::default()
    })
}

fn from_saved(text: &str) -> Result<Catalog, CatalogError> {
    let Header { api_version, kind } = parse(text)?;
    if api_version != API_VERSION || kind != KIND {
        return Err(CatalogError::UnknownFormat { api_version, kind });
    }
    let CatalogFile {
        region,
        zone_ids,
        caveats,
        types,
        ..
    } = parse(text)?;
    Ok(Catalog {
        region,
        zone_ids,
        types,
        caveats,
    })
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T, CatalogError> {
    // Tracking the path to each field is slow, so it is done only to describe a failure.
    serde_json::from_str(text).map_err(|plain| {
        let tracked =
            serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_str(text));
        CatalogError::Malformed(
            tracked
                .err()
                .map_or_else(|| plain.to_string(), |error| error.to_string()),
        )
    })
}

fn validate(types: &[CatalogEntry]) -> Result<(), CatalogError> {
    let mut seen = BTreeSet::new();
    for (position, entry) in types.iter().enumerate() {
        let repeated = (!seen.insert(&entry.name)).then_some("name is listed twice");
        if let Some(problem) = repeated.or_else(|| problem(entry)) {
            return Err(CatalogError::BadEntry {
                position,
                name: entry.name.clone(),
                problem,
            });
        }
    }
    if types.is_empty() {
        Err(CatalogError::Empty)
    } else {
        Ok(())
    }
}

fn problem(entry: &CatalogEntry) -> Option<&'static str> {
    let on_demand = [&entry.on_demand]
        .into_iter()
        .chain(&entry.windows_on_demand);
    let mut prices = on_demand
        .chain(entry.spot.values())
        .chain(entry.windows_spot.values());
    [
        (entry.name.is_empty(), "name is empty"),
        (
            !["amd64", "arm64"].contains(&entry.arch.as_str()),
            "arch must be amd64 or arm64",
        ),
        (entry.vcpus == 0, "vcpus must be at least 1"),
        (
            !(1..=MAX_MEMORY_MIB).contains(&entry.memory_mib),
            "memory_mib must be from 1 to 2^30",
        ),
        (
            prices.any(|price| !(0.0..=MAX_PRICE).contains(price)),
            "on_demand and spot prices must be from 0 to 1e6",
        ),
    ]
    .into_iter()
    .find_map(|(wrong, problem)| wrong.then_some(problem))
}
