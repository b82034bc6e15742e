//! Parses the values that the webhook's flags and resources hold.

use std::collections::BTreeMap;

use joiner_k8s_client::json::remove_nulls;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Labels, annotations, variables or files, by name.
pub type TextMap = BTreeMap<String, String>;

/// Parses JSON into a type. A null reads as absent, as it does in Go, and an error names the field.
pub fn parse<T: DeserializeOwned>(mut value: Value) -> Result<T, String> {
    remove_nulls(&mut value);
    serde_path_to_error::deserialize(value).map_err(|error| error.to_string())
}

/// Returns an image's tag, or an empty string. Neither a registry's port nor a digest counts as a
/// tag.
pub fn image_tag(image: &str) -> &str {
    let name = image
        .split('@')
        .next()
        .and_then(|image| image.rsplit('/').next())
        .unwrap_or_default();
    name.split_once(':').map_or("", |(_, tag)| tag)
}
