//! Which metrics are sent to CloudWatch, and so are paid for.

use serde::Deserialize;

use super::values::Names;

/// The keys under `joiner.metrics.filters`. An empty `include` list includes everything.
#[derive(Clone, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct MetricFilter {
    include_namespaces: Names,
    exclude_namespaces: Names,
    include_metrics: Names,
    exclude_metrics: Names,
    exclude_dimensions: Names,
}

fn passes(include: &Names, exclude: &Names, name: &str) -> bool {
    (include.0.is_empty() || include.0.is_match(name)) && !exclude.0.is_match(name)
}

impl MetricFilter {
    /// Says whether the metrics of a Kubernetes namespace are wanted.
    pub fn has_namespace(&self, namespace: &str) -> bool {
        passes(
            &self.include_namespaces,
            &self.exclude_namespaces,
            namespace,
        )
    }

    pub fn for_any_namespace(&self) -> Self {
        Self {
            include_namespaces: Names::default(),
            exclude_namespaces: Names::default(),
            ..self.clone()
        }
    }

    pub fn has_metric(&self, name: &str) -> bool {
        passes(&self.include_metrics, &self.exclude_metrics, name)
    }

    pub fn has_dimension(&self, key: &str) -> bool {
        !self.exclude_dimensions.0.is_match(key)
    }
}
