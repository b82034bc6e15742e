//! `joiner controller --cloud simulated` on real etcd, kube-apiserver, kube-scheduler and
//! kube-controller-manager.

mod cost;
mod dashboards;
mod disruption;
mod landing;
mod process;
mod provisioning;
