//! The AWS resources that Joiner needs, as data.
//!
//! [`describe`] says what should exist. [`Plan`] compares that with what an account holds, and [`render`] writes
//! it for other tools. Nothing here calls AWS.

mod describe;
mod options;
mod plan;
mod policy;
pub mod render;
mod resource;
mod site;

pub use describe::{Description, describe};
pub use options::{Error, Identity, Options, Part};
pub use plan::{Action, Change, Difference, Found, Plan};
pub use resource::*;
pub use site::{Scope, Site, partition};
