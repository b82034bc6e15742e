//! A cloud, kubelets and a cluster in memory, on a virtual clock.
