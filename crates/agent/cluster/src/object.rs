//! What is kept of an object that is not a pod: its `kube_*` samples and a few details.

use std::net::IpAddr;

use joiner_k8s_client::json::{condition_status, count, items, text};
use serde_json::Value;

use crate::interner::InternedStr;
use crate::kind::ObjectKind;
use crate::pod::Interners;
use crate::series::{self, StoredSample};

/// A node has failed if it reports one of these conditions as other than `False`. All are `Unknown`
/// once its kubelet is silent.
const FAILURES: [&str; 4] = [
    "MemoryPressure",
    "DiskPressure",
    "PIDPressure",
    "NetworkUnavailable",
];

/// What is kept of an object that is not a pod.
pub struct ObjectRecord {
    pub details: ObjectDetails,
    pub samples: Box<[StoredSample]>,
}

/// The replica counts of a workload.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Replicas {
    pub desired: u32,
    pub ready: u32,
    pub available: u32,
    pub unavailable: u32,
}

/// What Container Insights and the lookups need of an object, by its kind.
pub enum ObjectDetails {
    None,
    Node { failed: bool },
    Service { ips: Box<[IpAddr]> },
    Slice(Box<Slice>),
    Workload(Replicas),
    Claim { phase: InternedStr },
}

/// What is kept of an EndpointSlice.
pub struct Slice {
    pub service: InternedStr,
    pub ready_pods: Box<[InternedStr]>,
    /// Any one of the slice's pods, even if it is not ready, because calls to a Service that is
    /// down matter most.
    pub some_pod: Option<InternedStr>,
}

impl ObjectRecord {
    pub fn read(kind: ObjectKind, object: &Value, interners: &mut Interners) -> Self {
        Self {
            details: ObjectDetails::read(kind, object, interners),
            samples: series::samples(kind, object, &mut interners.names),
        }
    }
}

impl ObjectDetails {
    fn read(kind: ObjectKind, object: &Value, interners: &mut Interners) -> Self {
        let spec = &object["spec"];
        let status = &object["status"];

        match kind {
            ObjectKind::Node => Self::Node {
                failed: FAILURES
                    .iter()
                    .any(|kind| !matches!(condition_status(object, kind), "" | "False")),
            },
            ObjectKind::Service => Self::Service {
                ips: items(&spec["clusterIPs"])
                    .filter_map(|ip| text(ip).parse().ok())
                    .collect(),
            },
            ObjectKind::EndpointSlice => {
                let pods = || {
                    items(&object["endpoints"])
                        .filter(|endpoint| endpoint["targetRef"]["kind"] == "Pod")
                };
                let ready = pods().filter(|endpoint| endpoint["conditions"]["ready"] != false);
                Self::Slice(Box::new(Slice {
                    service: interners
                        .name(&object["metadata"]["labels"]["kubernetes.io/service-name"]),
                    ready_pods: ready
                        .map(|endpoint| interners.name(&endpoint["targetRef"]["name"]))
                        .collect(),
                    some_pod: pods()
                        .next()
                        .map(|endpoint| interners.name(&endpoint["targetRef"]["name"])),
                }))
            }
            ObjectKind::Deployment | ObjectKind::ReplicaSet | ObjectKind::StatefulSet => {
                Self::Workload(Replicas {
                    desired: count(&spec["replicas"]),
                    ready: count(&status["readyReplicas"]),
                    available: count(&status["availableReplicas"]),
                    unavailable: count(&status["unavailableReplicas"]),
                })
            }
            ObjectKind::DaemonSet => Self::Workload(Replicas {
                desired: count(&status["desiredNumberScheduled"]),
                ready: count(&status["numberReady"]),
                available: count(&status["numberAvailable"]),
                unavailable: count(&status["numberUnavailable"]),
            }),
            ObjectKind::PersistentVolumeClaim => Self::Claim {
                phase: interners.name(&status["phase"]),
            },
            _ => Self::None,
        }
    }
}
