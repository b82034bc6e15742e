//! Resource types, and how manifests and API objects become the model.
