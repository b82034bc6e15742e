//! The kinds of object that the cluster agent watches, and their names in the API.

use joiner_k8s_client::Collection;

/// A kind of object that the cluster agent watches.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ObjectKind {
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

impl ObjectKind {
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

    /// Returns the kind as the API spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Node => "Node",
            Self::Namespace => "Namespace",
            Self::Service => "Service",
            Self::EndpointSlice => "EndpointSlice",
            Self::Ingress => "Ingress",
            Self::Deployment => "Deployment",
            Self::ReplicaSet => "ReplicaSet",
            Self::StatefulSet => "StatefulSet",
            Self::DaemonSet => "DaemonSet",
            Self::Job => "Job",
            Self::CronJob => "CronJob",
            Self::PersistentVolume => "PersistentVolume",
            Self::PersistentVolumeClaim => "PersistentVolumeClaim",
            Self::Pod => "Pod",
        }
    }

    pub fn singular(self) -> String {
        self.name().to_lowercase()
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
        Collection::new(group, "v1", self.name(), &self.plural())
    }
}
