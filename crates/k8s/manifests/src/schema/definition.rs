//! Builds the frame of a CustomResourceDefinition that has one version.
//!
//! `kube::CustomResource` is not used for this, because it would bring the Kubernetes client into
//! the crates that do no I/O.

use serde_json::{Value, json};

use crate::Resource;

/// The name, type and JSON path of a column of `kubectl get`.
pub type Column = (&'static str, &'static str, &'static str);

pub const READY: Column = (
    "Ready",
    "string",
    r#".status.conditions[?(@.type=="Ready")].status"#,
);
pub const AGE: Column = ("Age", "date", ".metadata.creationTimestamp");

/// What a CRD says besides its schemas.
pub struct Definition<'a> {
    pub resource: &'a Resource,
    pub description: &'a str,
    pub short_names: &'a [&'a str],
    pub columns: &'a [Column],
    pub wide_columns: &'a [Column],
}

impl Definition<'_> {
    /// Builds the CRD from the schemas of `spec` and `status`.
    pub fn build(&self, spec: Value, status: Value) -> Value {
        let Resource {
            group,
            version,
            kind,
            plural,
            namespaced,
            ..
        } = self.resource;
        let columns = [(self.columns, 0), (self.wide_columns, 1)]
            .into_iter()
            .flat_map(|(columns, priority)| {
                columns.iter().map(move |(name, kind, path)| {
                    json!({
                        "name": name,
                        "type": kind,
                        "jsonPath": path,
                        "priority": priority,
                    })
                })
            });
        let text = json!({"type": "string"});
        json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {
                "group": group,
                "scope": if *namespaced { "Namespaced" } else { "Cluster" },
                "names": {
                    "kind": kind,
                    "listKind": format!("{kind}List"),
                    "plural": plural,
                    "singular": kind.to_lowercase(),
                    "shortNames": self.short_names,
                },
                "versions": [{
                    "name": version,
                    "served": true,
                    "storage": true,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": columns.collect::<Value>(),
                    "schema": {"openAPIV3Schema": {
                        "type": "object",
                        "description": self.description,
                        "properties": {
                            "apiVersion": text, "kind": text, "metadata": {"type": "object"},
                            "spec": spec, "status": status,
                        },
                    }},
                }],
            },
        })
    }
}
