//! Reading objects as plain JSON. Whatever is absent or of the wrong type reads as empty.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::Value;

pub type TextMap = BTreeMap<String, String>;

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// A null reads as absent, as it does in Go. The error names the field.
pub fn parse<T: DeserializeOwned>(mut value: Value) -> Result<T, String> {
    remove_nulls(&mut value);
    serde_path_to_error::deserialize(value).map_err(|error| error.to_string())
}

pub fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(remove_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        _ => {}
    }
}

/// Neither a registry's port nor a digest is a tag.
pub fn image_tag(image: &str) -> &str {
    let name = image.split('@').next().and_then(|image| image.rsplit('/').next()).unwrap_or_default();
    name.split_once(':').map_or("", |(_, tag)| tag)
}
