//! Where a service runs, in the words of Application Signals.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use lru::LruCache;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::config::file::File;
use crate::config::stated;
use crate::host::Host;
use crate::status::lock;
use crate::traces::attributes::{cut, find_text, pair};

/// More than the largest node has.
const REMEMBERED_PODS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// Of an entity's key attributes. The others may be longer.
const MAX_NAME_BYTES: usize = 512;
const WORKLOAD_KEYS: [&str; 5] =
    ["k8s.deployment.name", "k8s.statefulset.name", "k8s.daemonset.name", "k8s.cronjob.name", "k8s.job.name"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Platform {
    #[default]
    Eks,
    /// Any other Kubernetes, such as that of kOps.
    K8s,
}

/// Who sent something, by its resource.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub service: Option<String>,
    /// `deployment.environment`, which wins over what a span or a point says.
    pub stated_environment: Option<String>,
    pub environment: String,
    pub namespace: String,
    pub workload: Option<String>,
    pub pod: Option<String>,
}

/// Shared by traces, which learn each pod's service, and container logs, which are filed under it.
#[derive(Clone, Debug)]
pub struct Hosting {
    platform: Platform,
    /// `hosted_in`, or the cluster's name.
    cluster: String,
    host: Arc<Host>,
    by_pod: Arc<Mutex<LruCache<(String, String), Identity>>>,
}

impl Hosting {
    pub fn new(file: &File, host: &Host) -> Self {
        let signals = file.logs.metrics_collected.application_signals.as_ref();
        Self {
            platform: file.joiner.traces.platform,
            cluster: signals.and_then(|signals| stated(&signals.hosted_in)).unwrap_or_else(|| host.cluster.clone()),
            host: Arc::new(host.clone()),
            by_pod: Arc::new(Mutex::new(LruCache::sparse(REMEMBERED_PODS))),
        }
    }

    pub fn environment(&self, namespace: &str) -> String {
        let prefix = if self.platform == Platform::Eks { "eks" } else { "k8s" };
        format!("{prefix}:{}/{namespace}", self.cluster)
    }

    /// Also notes the pod's service, for its logs.
    pub fn identify(&self, resource: &[KeyValue]) -> Identity {
        let first = |names: &[&str]| {
            names.iter().find_map(|name| find_text(resource, name)).map(|text| cut(text, MAX_NAME_BYTES).to_owned())
        };
        let namespace = first(&["k8s.namespace.name"]).unwrap_or_else(|| "UnknownNamespace".to_owned());
        let stated_environment = first(&["deployment.environment.name", "deployment.environment"]);
        let identity = Identity {
            service: first(&["aws.local.service", "service.name"]),
            environment: stated_environment.clone().unwrap_or_else(|| self.environment(&namespace)),
            stated_environment,
            namespace,
            workload: first(&WORKLOAD_KEYS),
            pod: first(&["k8s.pod.name"]),
        };
        if let Some(pod) = &identity.pod {
            lock(&self.by_pod).put((identity.namespace.clone(), pod.clone()), identity.clone());
        }
        identity
    }

    /// What spans and records say of where they come from.
    pub fn fields(&self, identity: &Identity) -> Vec<(&'static str, String)> {
        let (platform, cluster_key) = match self.platform {
            Platform::Eks => ("AWS::EKS", "EKS.Cluster"),
            Platform::K8s => ("K8s", "K8s.Cluster"),
        };
        let fields = [
            ("PlatformType", Some(platform)),
            (cluster_key, Some(&*self.cluster)),
            ("K8s.Namespace", Some(&*identity.namespace)),
            ("K8s.Workload", identity.workload.as_deref()),
            ("K8s.Node", Some(&*self.host.node).filter(|node| !node.is_empty())),
            ("EC2.InstanceId", self.host.instance.id.as_deref()),
        ];
        fields.into_iter().filter_map(|(key, text)| Some((key, text?.to_owned()))).collect()
    }

    /// Adds what the agent knows and the resource lacks. With an identity, what the agent knows wins.
    pub fn complete(&self, resource: &mut Vec<KeyValue>, identity: Option<&Identity>) {
        let host = &self.host;
        let log_group = self.host.group("application");
        let known = [
            ("cloud.provider", Some("aws")),
            ("cloud.platform", Some(if self.platform == Platform::Eks { "aws_eks" } else { "aws_ec2" })),
            ("cloud.region", Some(&*host.region)),
            ("cloud.availability_zone", host.instance.zone.as_deref()),
            ("host.id", host.instance.id.as_deref()),
            ("k8s.cluster.name", Some(&*self.cluster)),
            ("aws.log.group.names", identity.map(|_| &*log_group)),
            ("K8s.Workload", identity.and_then(|identity| identity.workload.as_deref())),
            ("K8s.Pod", identity.and_then(|identity| identity.pod.as_deref())),
        ];
        for (key, text) in known.into_iter().filter_map(|(key, text)| Some((key, text?))) {
            resource.retain(|stated| identity.is_none() || stated.key != key);
            if resource.iter().all(|stated| stated.key != key) {
                resource.push(pair(key, text));
            }
        }
    }

    /// The `entity` of PutLogEvents. A service that has not been given a name goes by its workload's.
    pub fn entity(&self, identity: &Identity) -> Option<Value> {
        let named = identity
            .service
            .as_deref()
            .filter(|name| !name.starts_with("unknown_service") && *name != "UnknownService");
        let (name, source) =
            named.map(|name| (name, "Instrumentation")).or(identity.workload.as_deref().zip(Some("K8sWorkload")))?;
        let fields = self.fields(identity).into_iter().chain([("AWS.ServiceNameSource", source.to_owned())]);
        let attributes: Map<_, _> = fields.map(|(key, text)| (key.to_owned(), text.into())).collect();
        let keys = json!({"Type": "Service", "Name": name, "Environment": cut(&identity.environment, MAX_NAME_BYTES)});
        Some(json!({"keyAttributes": keys, "attributes": attributes}))
    }

    /// The entity of a pod's logs.
    pub fn entity_of_pod(&self, namespace: &str, pod: &str, workload: Option<&str>) -> Option<Value> {
        let heard = lock(&self.by_pod).get(&(namespace.to_owned(), pod.to_owned())).cloned();
        let mut identity = heard.unwrap_or_else(|| Identity {
            environment: self.environment(namespace),
            namespace: namespace.to_owned(),
            ..Identity::default()
        });
        identity.workload = identity.workload.or(workload.map(str::to_owned));
        self.entity(&identity)
    }
}
