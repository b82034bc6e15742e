//! `joiner controller --cloud simulated` on real etcd, kube-apiserver, kube-scheduler and kube-controller-manager.

mod bill;
mod disruption;
mod process;
mod provisioning;
