//! Kubernetes client, watches, Lease and events.
