//! What can be bought: instance types, their prices, and what each leaves to pods.
//!
//! A [`joiner_model::Catalog`] holds facts about one region, from [`built_in`], from a file ([`read`]) or from AWS.
//! [`machine_types`] shapes those facts for one node class.

mod allocatable;
mod built_in;
mod devices;
mod file;
mod labels;
mod machine;
mod observed;
mod overlay;

pub use built_in::{DEFAULT_REGION, built_in, region_of_zone, regions, unpriced};
pub use file::{CatalogError, MAX_FILE_BYTES, read, write};
pub use machine::{Shaping, caveats, machine_types};
pub use observed::Observed;
pub use overlay::{conflicts, depends_on_pool};
