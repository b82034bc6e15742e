//! The kinds besides pods, and what is kept of each: its `kube_*` samples and a few facts.

use std::net::IpAddr;

use joiner_k8s_client::Collection;
use joiner_k8s_client::json::{condition_status, count, items, text};
use serde_json::Value;

use crate::interner::Name;
use crate::pod::Shared;
use crate::series::{self, Sample};

/// A node has failed unless each of these that it reports is `False`. All are `Unknown` once its kubelet is silent.
const FAILURES: [&str; 4] = ["MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Node,
    Namespace,
    Service,
    EndpointSlice,
    Ingress,
    Deployment,
    ReplicaSet,
    StatefulSet,
    DaemonSet,
    Job,
    CronJob,
    PersistentVolume,
    PersistentVolumeClaim,
    Pod,
}

impl Kind {
    pub const ALL: [Self; 14] = [
        Self::Node,
        Self::Namespace,
        Self::Service,
        Self::EndpointSlice,
        Self::Ingress,
        Self::Deployment,
        Self::ReplicaSet,
        Self::StatefulSet,
        Self::DaemonSet,
        Self::Job,
        Self::CronJob,
        Self::PersistentVolume,
        Self::PersistentVolumeClaim,
        Self::Pod,
    ];

    pub fn singular(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn plural(self) -> String {
        self.singular() + if self == Self::Ingress { "es" } else { "s" }
    }

    pub fn collection(self) -> Collection {
        let group = match self {
            Self::EndpointSlice => "discovery.k8s.io",
            Self::Ingress => "networking.k8s.io",
            Self::Deployment | Self::ReplicaSet | Self::StatefulSet | Self::DaemonSet => "apps",
            Self::Job | Self::CronJob => "batch",
            _ => "",
        };
        Collection::new(group, "v1", &format!("{self:?}"), &self.plural())
    }
}

pub struct Object {
    pub facts: Facts,
    pub samples: Box<[Sample]>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Replicas {
    pub desired: u32,
    pub ready: u32,
    pub available: u32,
    pub unavailable: u32,
}

pub enum Facts {
    None,
    Node { failed: bool },
    Service { ips: Box<[IpAddr]> },
    Slice(Box<Slice>),
    Workload(Replicas),
    Claim { phase: Name },
}

pub struct Slice {
    pub service: Name,
    pub ready_pods: Box<[Name]>,
    /// Ready or not: calls to a Service that is down matter most.
    pub some_pod: Option<Name>,
}

impl Object {
    pub fn read(kind: Kind, object: &Value, shared: &mut Shared) -> Self {
        Self { facts: Facts::read(kind, object, shared), samples: series::samples(kind, object, &mut shared.names) }
    }
}

impl Facts {
    fn read(kind: Kind, object: &Value, shared: &mut Shared) -> Self {
        let spec = &object["spec"];
        let status = &object["status"];

        match kind {
            Kind::Node => Self::Node {
                failed: FAILURES.iter().any(|kind| !matches!(condition_status(object, kind), "" | "False")),
            },
            Kind::Service => {
                Self::Service { ips: items(&spec["clusterIPs"]).filter_map(|ip| text(ip).parse().ok()).collect() }
            }
            Kind::EndpointSlice => {
                let pods = || items(&object["endpoints"]).filter(|endpoint| endpoint["targetRef"]["kind"] == "Pod");
                let ready = pods().filter(|endpoint| endpoint["conditions"]["ready"] != false);
                Self::Slice(Box::new(Slice {
                    service: shared.name(&object["metadata"]["labels"]["kubernetes.io/service-name"]),
                    ready_pods: ready.map(|endpoint| shared.name(&endpoint["targetRef"]["name"])).collect(),
                    some_pod: pods().next().map(|endpoint| shared.name(&endpoint["targetRef"]["name"])),
                }))
            }
            Kind::Deployment | Kind::ReplicaSet | Kind::StatefulSet => Self::Workload(Replicas {
                desired: count(&spec["replicas"]),
                ready: count(&status["readyReplicas"]),
                available: count(&status["availableReplicas"]),
                unavailable: count(&status["unavailableReplicas"]),
            }),
            Kind::DaemonSet => Self::Workload(Replicas {
                desired: count(&status["desiredNumberScheduled"]),
                ready: count(&status["numberReady"]),
                available: count(&status["numberAvailable"]),
                unavailable: count(&status["numberUnavailable"]),
            }),
            Kind::PersistentVolumeClaim => Self::Claim { phase: shared.name(&status["phase"]) },
            _ => Self::None,
        }
    }
}
