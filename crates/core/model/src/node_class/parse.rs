//! Parses the fields of an EC2NodeClass for which serde's own rules do not match Karpenter's CRD.

use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeOwned, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::MetadataOptions;

/// Reads a field whose type in the CRD is wider than in the model, such as `int64` for an `i32`.
/// The value is read as a `Wide` first, so that an error speaks of the type that users know.
pub(super) fn via<'de, Wide, T, D>(deserializer: D) -> Result<T, D::Error>
where
    Wide: Deserialize<'de> + IntoDeserializer<'de, D::Error>,
    T: DeserializeOwned,
    D: Deserializer<'de>,
{
    T::deserialize(Wide::deserialize(deserializer)?.into_deserializer())
}

/// Does what [`via`] does, for a field that may be null.
pub(super) fn optional_via<'de, Wide, T, D>(deserializer: D) -> Result<Option<T>, D::Error>
where
    Wide: Deserialize<'de> + IntoDeserializer<'de, D::Error>,
    T: DeserializeOwned,
    D: Deserializer<'de>,
{
    Option::<Wide>::deserialize(deserializer)?
        .map(|wide| T::deserialize(wide.into_deserializer()))
        .transpose()
}

/// Reads `metadataOptions` only from a map. Serde would also take a list for a struct whose fields
/// all have defaults.
pub(super) fn metadata_options<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<MetadataOptions, D::Error> {
    struct MapOnly;

    impl<'de> Visitor<'de> for MapOnly {
        type Value = MetadataOptions;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("struct MetadataOptions")
        }

        fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<MetadataOptions, A::Error> {
            MetadataOptions::deserialize(MapAccessDeserializer::new(map))
        }
    }

    deserializer.deserialize_map(MapOnly)
}
