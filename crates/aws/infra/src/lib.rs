//! The AWS resources that Joiner needs, as data.
//!
//! [`describe`] says what should exist. [`InfraPlan`] compares that with what an account holds, and
//! [`render`] writes it for other tools. Nothing here calls AWS.

mod describe;
mod location;
mod oidc;
mod options;
mod plan;
mod policy;
pub mod render;
mod resource;

pub use describe::{DesiredState, describe};
pub use location::{ClusterLocation, ResourceScope, partition};
pub use oidc::OidcProvider;
pub use options::{Error, InfraPart, Options, PodCredentials};
pub use plan::{ExistingResource, FieldDifference, InfraPlan, ResourceAction, ResourceChange};
pub use resource::*;
