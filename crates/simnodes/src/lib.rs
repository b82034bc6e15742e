//! The simulated cloud and kubelets, attached to a real API server.
