//! Drops from a manifest the fields that its schema lacks, as the API server does. Such a field is
//! never stored, so it would show as a change for ever.

use joiner_apimachinery::json::{self, text};
use serde_json::Value;

use super::apply::SERVER_METADATA;

/// The fields of `metadata` besides [`SERVER_METADATA`]. No CustomResourceDefinition lists them.
const METADATA: [&str; 7] = [
    "annotations",
    "finalizers",
    "generateName",
    "labels",
    "name",
    "namespace",
    "ownerReferences",
];

/// Walks a manifest beside its schema.
pub(super) struct Pruner<'a> {
    /// The schemas of the API server's OpenAPI document, or null for a CustomResourceDefinition's.
    components: &'a Value,
    dropped: Vec<String>,
}

impl<'a> Pruner<'a> {
    /// Prunes by a CustomResourceDefinition's schema, and returns the paths of the dropped fields.
    pub fn custom(schema: &'a Value, manifest: &mut Value, stored: &Value) -> Vec<String> {
        Self::run(&Value::Null, schema, manifest, stored)
    }

    /// Does the same by the OpenAPI v3 document of the manifest's `apiVersion`.
    pub fn served(document: &'a Value, manifest: &mut Value, stored: &Value) -> Vec<String> {
        let components = &document["components"]["schemas"];
        let is_of_kind = |schema: &&Value| {
            json::items(&schema["x-kubernetes-group-version-kind"])
                .any(|it| it["kind"] == manifest["kind"])
        };
        let schema = json::entries(components).map(|it| it.1).find(is_of_kind);
        schema.map_or_else(Vec::new, |it| Self::run(components, it, manifest, stored))
    }

    fn run(
        components: &'a Value,
        schema: &'a Value,
        manifest: &mut Value,
        stored: &Value,
    ) -> Vec<String> {
        let mut pruner = Self {
            components,
            dropped: Vec::new(),
        };
        pruner.prune("", schema, manifest, stored);
        pruner.dropped
    }

    fn resolved(&self, schema: &'a Value) -> &'a Value {
        let reference = schema.get("$ref").unwrap_or(&schema["allOf"][0]["$ref"]);
        match text(reference).strip_prefix("#/components/schemas/") {
            Some(name) => &self.components[name],
            None => schema,
        }
    }

    /// A field that the stored object has is kept. The schema is then older than the server's.
    fn prune(&mut self, path: &str, schema: &'a Value, value: &mut Value, stored: &Value) {
        let schema = self.resolved(schema);
        if let Some(items) = value.as_array_mut() {
            for (at, item) in items.iter_mut().enumerate() {
                self.prune(
                    &format!("{path}[{at}]"),
                    &schema["items"],
                    item,
                    &stored[at],
                );
            }
        }
        let Some(fields) = value.as_object_mut() else {
            return;
        };
        let is_custom = self.components.is_null();
        let is_resource = path.is_empty() || schema["x-kubernetes-embedded-resource"] == true;
        // A built-in type without properties, such as RawExtension, holds anything.
        let keeps_unknown = schema["x-kubernetes-preserve-unknown-fields"] == true
            || schema["additionalProperties"] == true
            || schema["type"] != "object"
            || !is_custom && schema["properties"].is_null();
        fields.retain(|key, field| {
            let path = format!("{path}.{key}");
            if is_custom && is_resource && ["apiVersion", "kind", "metadata"].contains(&&**key) {
                self.prune_metadata(&path, field);
                return true;
            }
            let of_any_key = Some(&schema["additionalProperties"]).filter(|it| it.is_object());
            if let Some(own) = schema["properties"].get(key).or(of_any_key) {
                self.prune(&path, own, field, &stored[key]);
                return true;
            }
            let is_kept = keeps_unknown || !stored[key].is_null();
            if !is_kept {
                self.dropped.push(path[1..].to_owned());
            }
            is_kept
        });
    }

    fn prune_metadata(&mut self, path: &str, metadata: &mut Value) {
        let Some(fields) = metadata.as_object_mut() else {
            return;
        };
        fields.retain(|key, _| {
            let is_known = METADATA.contains(&&**key) || SERVER_METADATA.contains(&&**key);
            if !is_known {
                self.dropped.push(format!("{}.{key}", &path[1..]));
            }
            is_known
        });
    }
}
