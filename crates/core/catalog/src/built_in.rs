//! The catalogue that ships with Joiner. `scripts/catalog.py` generates its data.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::sync::LazyLock;

use joiner_model::{Catalog, CatalogEntry, Caveat};
use serde::Deserialize;

use crate::CatalogError;

pub const DEFAULT_REGION: &str = "us-east-1";

#[derive(Deserialize)]
struct BuiltInData {
    price_date: String,
    price_region: String,
    types: Vec<CatalogEntry>,
    unpriced: Vec<String>,
    without_spot: BTreeSet<String>,
    regions: BTreeMap<String, Vec<BuiltInZone>>,
}

#[derive(Deserialize)]
struct BuiltInZone {
    name: String,
    id: Option<String>,
    /// One character for each priced type and then each unpriced one: `1` if the zone offers it,
    /// and `0` if not.
    offers: String,
}

impl BuiltInZone {
    fn offers(&self, position: usize) -> bool {
        self.offers.as_bytes().get(position) == Some(&b'1')
    }
}

static DATA: LazyLock<BuiltInData> = LazyLock::new(|| {
    let mut json = String::new();
    let mut unpacked = flate2::read::GzDecoder::new(&include_bytes!("../data/ec2.json.gz")[..]);
    unpacked
        .read_to_string(&mut json)
        .expect("the generated catalogue is gzip");
    serde_json::from_str(&json).expect("the generated catalogue has the expected fields")
});

/// Returns the regions that [`built_in`] knows.
pub fn regions() -> Vec<String> {
    DATA.regions.keys().cloned().collect()
}

/// Returns a zone's region, such as `us-west-2` for `us-west-2a` and for the Local Zone
/// `us-west-2-lax-1a`.
pub fn region_of_zone(zone: &str) -> Option<&str> {
    let number = zone.find(|c: char| c.is_ascii_digit())?;
    let end = number + zone[number..].find(|c: char| !c.is_ascii_digit())?;
    zone[..number].ends_with('-').then(|| &zone[..end])
}

/// Returns the built-in catalogue of a region. Its spot prices are the on-demand ones, and its
/// caveats say so.
pub fn built_in(region: &str) -> Result<Catalog, CatalogError> {
    let unknown = || CatalogError::UnknownRegion {
        region: region.to_owned(),
        known: regions(),
    };
    let zones = DATA.regions.get(region).ok_or_else(unknown)?;
    let offered = |(position, entry): (usize, &CatalogEntry)| {
        let zones: Vec<_> = zones
            .iter()
            .filter(|zone| zone.offers(position))
            .map(|zone| zone.name.clone())
            .collect();
        if zones.is_empty() {
            return None;
        }
        let mut spot = BTreeMap::new();
        if !DATA.without_spot.contains(&entry.name) {
            spot.extend(zones.iter().map(|zone| (zone.clone(), entry.on_demand)));
        }
        Some(CatalogEntry {
            zones,
            spot,
            ..entry.clone()
        })
    };
    let types: Vec<_> = DATA.types.iter().enumerate().filter_map(offered).collect();
    Ok(Catalog {
        region: region.to_owned(),
        zone_ids: zones
            .iter()
            .filter_map(|zone| Some((zone.name.clone(), zone.id.clone()?)))
            .collect(),
        caveats: caveats(region),
        types,
    })
}

fn caveats(region: &str) -> Vec<Caveat> {
    let mut caveats = vec![Caveat::BuiltInPrices {
        price_region: DATA.price_region.clone(),
        price_date: DATA.price_date.clone(),
        other_region: (region != DATA.price_region).then(|| region.to_owned()),
    }];
    let count = unpriced(region).len();
    if count > 0 {
        caveats.push(Caveat::NoBuiltInPrice(count));
    }
    caveats
}

/// Returns the types that a region offers but [`built_in`] leaves out, because it has no price for
/// them.
pub fn unpriced(region: &str) -> Vec<&'static str> {
    let zones = DATA.regions.get(region).map_or(&[][..], Vec::as_slice);
    let numbered = (DATA.types.len()..).zip(&DATA.unpriced);
    numbered
        .filter(|(position, _)| zones.iter().any(|zone| zone.offers(*position)))
        .map(|(_, name)| name.as_str())
        .collect()
}

pub(crate) fn family(instance_type: &str) -> &str {
    instance_type
        .split_once('.')
        .map_or(instance_type, |(family, _)| family)
}
