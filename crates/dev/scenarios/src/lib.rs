//! Builders and random scenarios for tests that run the in-memory simulator.
//!
//! ```no_run
//! use joiner_scenarios::*;
//!
//! let mut sim = Sim::new(1);
//! sim.apply(pool("default").families(&["c6a"]));
//! sim.apply(deployment("web", 6).cpu("1").spread(keys::ZONE));
//! sim.settle();
//! assert!(sim.all_running(), "{}", sim.describe());
//! ```

mod pools;
pub mod random;
mod sim_ext;
mod volumes;
mod workloads;

use std::sync::{Arc, LazyLock};

pub use joiner_model::keys;
use joiner_model::{Catalog, SignedDuration};
pub use joiner_sim_memory::Sim;
pub use pools::*;
pub use sim_ext::SimExt;
pub use volumes::*;
pub use workloads::*;

/// The instance families that [`SimExt::new`] sells. They are few, since a debug build plans
/// slowly.
pub const FAMILIES: [&str; 10] = [
    "c5a", "c6a", "c6i", "m6a", "m6g", "r6a", "r7i", "t3a", "g5", "m5",
];
pub const ZONES: [&str; 3] = ["us-east-1a", "us-east-1b", "us-east-1c"];

pub fn secs(count: i64) -> SignedDuration {
    SignedDuration::from_secs(count)
}

pub fn mins(count: i64) -> SignedDuration {
    SignedDuration::from_mins(count)
}

pub fn hours(count: i64) -> SignedDuration {
    SignedDuration::from_hours(count)
}

/// Returns these families of the built-in catalogue, limited to [`ZONES`].
pub fn catalog_of(families: &[&str]) -> Arc<Catalog> {
    static WHOLE: LazyLock<Catalog> = LazyLock::new(|| {
        joiner_catalog::built_in("us-east-1").expect("the built-in catalogue has us-east-1")
    });
    let wanted = |name: &str| {
        name.split_once('.')
            .is_some_and(|(family, _)| families.contains(&family))
    };
    let mut types: Vec<_> = WHOLE
        .types
        .iter()
        .filter(|kind| wanted(&kind.name))
        .cloned()
        .collect();
    for kind in &mut types {
        kind.zones.retain(|zone| ZONES.contains(&zone.as_str()));
        kind.spot.retain(|zone, _| ZONES.contains(&zone.as_str()));
    }
    Arc::new(Catalog {
        region: WHOLE.region.clone(),
        zone_ids: WHOLE.zone_ids.clone(),
        types,
        caveats: Vec::new(),
    })
}
