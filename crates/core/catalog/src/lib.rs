//! What can be bought: instance types, their prices, and what each leaves allocatable for pods.
//!
//! A [`joiner_model::Catalog`] holds the facts about one region. It comes from [`built_in`], from a
//! file ([`read`]) or from AWS. [`instance_types()`] turns those facts into the instance types of
//! one EC2NodeClass, as Karpenter's instance type provider does.

mod allocatable;
mod architecture;
mod built_in;
mod devices;
mod discovered;
mod file;
mod instance_types;
mod labels;
mod overlay;
mod tenancy;

pub use architecture::architecture_note;
pub use built_in::{DEFAULT_REGION, built_in, region_of_zone, regions, unpriced};
pub use discovered::DiscoveredCapacity;
pub use file::{CatalogError, MAX_FILE_BYTES, read, write};
pub use instance_types::{InstanceTypeInputs, caveats, instance_types};
pub use overlay::{conflicts, depends_on_pool};
