//! Loads the account's own catalogue: instance types and zones from EC2, and prices from the Price
//! List API and the spot market.

mod prices;
mod types;

use std::collections::{BTreeMap, HashMap};

use joiner_model::{Catalog, CatalogEntry, Caveat};

use self::prices::{OnDemandPrices, SpotPrices};
pub(crate) use self::types::architecture;
use crate::Session;
use crate::error::{Result, invalid};

impl Session {
    /// Returns the built-in catalogue of this region. A region that it lacks gets the default
    /// region's prices, and no zones.
    pub fn built_in_catalog(&self) -> Catalog {
        joiner_catalog::built_in(&self.region).unwrap_or_else(|_| {
            let other =
                joiner_catalog::built_in(joiner_catalog::DEFAULT_REGION).unwrap_or_default();
            let without_zones = |known| CatalogEntry {
                zones: Vec::new(),
                spot: BTreeMap::new(),
                ..known
            };
            let types = other.types.into_iter().map(without_zones).collect();
            Catalog {
                region: self.region.clone(),
                types,
                ..Catalog::default()
            }
        })
    }

    /// Fails if EC2 does not list its types. Prices that cannot be had come from `fallback`, and a
    /// caveat says so.
    pub async fn catalog(&self, fallback: &Catalog, isolated_vpc: bool) -> Result<Catalog> {
        let (described, zones, on_demand, spot) = tokio::join!(
            self.instance_types(),
            self.offered_zones(),
            self.on_demand_prices(isolated_vpc),
            self.spot_prices()
        );
        let described = described?;
        let mut zones = zones?;
        let mut caveats = Vec::new();
        // China's prices are in yuan, and must not be compared with built-in ones in dollars.
        let in_yuan = self.region.starts_with("cn-");
        match &on_demand {
            Ok(_) if in_yuan => caveats.push(Caveat::PricesInYuan),
            Ok(_) => {}
            Err(error) => caveats.push(Caveat::OnDemandLookupFailed(error.clone())),
        }
        if let Err(error) = &spot {
            caveats.push(Caveat::SpotLookupFailed(error.clone()));
        }
        let on_demand = on_demand.ok();
        let spot = if in_yuan && on_demand.is_none() {
            None
        } else {
            spot.ok()
        };
        let usable = if in_yuan && on_demand.is_some() {
            &[]
        } else {
            fallback.types.as_slice()
        };
        let prices = Prices {
            on_demand,
            spot,
            fallback: usable
                .iter()
                .map(|known| (known.name.as_str(), known))
                .collect(),
        };

        let mut types = Vec::new();
        let mut unpriced = Vec::new();
        for (mut facts, sells_spot) in described {
            let Some(offered) = zones.remove(&facts.name) else {
                continue;
            };
            facts.zones = offered.into_iter().collect();
            // A type without a price stays, because a Capacity Block of it may be paid for.
            if prices.apply(&mut facts, sells_spot).is_none() {
                unpriced.push(facts.name.clone());
            }
            types.push(facts);
        }
        if unpriced.len() == types.len() {
            return Err(invalid(
                "EmptyCatalog",
                format!(
                    "EC2 offers no instance type with a known price in {}",
                    self.region
                ),
            ));
        }
        types.sort_by(|a, b| a.name.cmp(&b.name));
        unpriced.sort();
        if !unpriced.is_empty() {
            caveats.push(Caveat::UnpricedTypes(unpriced));
        }
        // Zone names differ between accounts, so the built-in ids would be wrong.
        let zone_ids = prices.spot.map(|spot| spot.zone_ids).unwrap_or_default();
        Ok(Catalog {
            region: self.region.clone(),
            zone_ids,
            types,
            caveats,
        })
    }
}

struct Prices<'a> {
    on_demand: Option<OnDemandPrices>,
    spot: Option<SpotPrices>,
    fallback: HashMap<&'a str, &'a CatalogEntry>,
}

impl Prices<'_> {
    /// Fills in an instance type's prices. Returns `None` if no source has a price for it.
    fn apply(&self, facts: &mut CatalogEntry, sells_spot: bool) -> Option<()> {
        let name = facts.name.as_str();
        let old = self.fallback.get(name);
        let live = self.on_demand.as_ref();
        facts.on_demand = live
            .and_then(|live| live.linux.get(name).copied())
            .or(old.map(|old| old.on_demand))
            .filter(|price| *price > 0.0)?;
        facts.windows_on_demand = match live {
            Some(live) => live.windows.get(name).copied(),
            None => old.and_then(|old| old.windows_on_demand),
        };
        facts.branch_interfaces = old.and_then(|old| old.branch_interfaces);
        let spot_zones: &[String] = if sells_spot { &facts.zones } else { &[] };
        let in_zones = |price: &dyn Fn(&String) -> Option<f64>| {
            spot_zones
                .iter()
                .filter_map(|zone| Some((zone.clone(), price(zone)?)))
                .collect()
        };
        if let Some(live) = &self.spot {
            facts.spot = in_zones(&|zone| live.linux.get(name)?.get(zone).copied());
            facts.windows_spot = in_zones(&|zone| live.windows.get(name)?.get(zone).copied());
        } else {
            facts.spot = in_zones(&|zone| {
                old.and_then(|old| old.spot.get(zone).copied())
                    .or(Some(facts.on_demand))
            });
            facts.windows_spot = in_zones(&|zone| old?.windows_spot.get(zone).copied());
        }
        Some(())
    }
}
