//! CloudWatch entities, which tie logs and metrics to the service of Application Signals that they
//! come from.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use lru::LruCache;
use serde_json::{Map, Value, json};

use crate::config::traces::Platform;
use crate::config::{ConfigFile, non_empty};
use crate::host::Host;
use crate::sync::lock;

/// This is more pods than the largest node has.
const REMEMBERED_PODS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// CloudWatch's limit for the key attributes of an entity. Its other attributes may be longer.
pub const MAX_NAME_BYTES: usize = 512;

/// The service that sent spans or metrics, as their OTLP resource names it.
#[derive(Clone, Debug, Default)]
pub struct ServiceIdentity {
    pub service: Option<String>,
    /// The resource's `deployment.environment`, which wins over what a span or a data point says.
    pub stated_environment: Option<String>,
    pub environment: String,
    pub namespace: String,
    pub workload: Option<String>,
    pub pod: Option<String>,
}

/// Knows where services run, and which service each pod runs. Traces learn that from a pod's spans,
/// and container logs are then filed under the same service. Clones share what is known.
#[derive(Clone, Debug)]
pub struct EntityStore {
    pub platform: Platform,
    /// The configuration's `hosted_in`, or else the cluster's name.
    pub cluster: String,
    pub host: Arc<Host>,
    by_pod: Arc<Mutex<LruCache<(String, String), ServiceIdentity>>>,
}

impl EntityStore {
    pub fn new(config: &ConfigFile, host: &Host) -> Self {
        let signals = config.logs.metrics_collected.application_signals.as_ref();
        Self {
            platform: config.joiner.traces.platform,
            cluster: signals
                .and_then(|signals| non_empty(&signals.hosted_in))
                .unwrap_or_else(|| host.cluster.clone()),
            host: Arc::new(host.clone()),
            by_pod: Arc::new(Mutex::new(LruCache::sparse(REMEMBERED_PODS))),
        }
    }

    /// Returns the default environment of the services in a namespace.
    pub fn environment(&self, namespace: &str) -> String {
        let prefix = if self.platform == Platform::Eks {
            "eks"
        } else {
            "k8s"
        };
        format!("{prefix}:{}/{namespace}", self.cluster)
    }

    /// Notes which service a pod runs, so that the pod's logs are filed under it.
    pub fn remember(&self, identity: &ServiceIdentity) {
        if let Some(pod) = &identity.pod {
            lock(&self.by_pod).put((identity.namespace.clone(), pod.clone()), identity.clone());
        }
    }

    /// Returns the attributes that say where a span or a record comes from. They call the node by
    /// its instance's id, where an entity has its name.
    pub fn fields(&self, identity: &ServiceIdentity) -> Vec<(&'static str, String)> {
        let host = &self.host;
        let mut fields = self.placement(identity, host.instance.id.as_ref().unwrap_or(&host.node));
        let machine = [
            ("Host", host.hostname()),
            (
                "EC2.AutoScalingGroup",
                host.auto_scaling_group().unwrap_or_default(),
            ),
        ];
        let known = machine.into_iter().filter(|(_, text)| !text.is_empty());
        fields.extend(known.map(|(key, text)| (key, text.to_owned())));
        fields
    }

    /// Returns the attributes that spans, records and entities share.
    fn placement(&self, identity: &ServiceIdentity, node: &str) -> Vec<(&'static str, String)> {
        let (platform, cluster_key) = match self.platform {
            Platform::Eks => ("AWS::EKS", "EKS.Cluster"),
            Platform::K8s => ("K8s", "K8s.Cluster"),
        };
        let fields = [
            ("PlatformType", Some(platform)),
            (cluster_key, Some(&*self.cluster)),
            ("K8s.Namespace", Some(&*identity.namespace)),
            ("K8s.Workload", identity.workload.as_deref()),
            ("K8s.Node", Some(node).filter(|node| !node.is_empty())),
            ("EC2.InstanceId", self.host.instance.id.as_deref()),
        ];
        fields
            .into_iter()
            .filter_map(|(key, text)| Some((key, text?.to_owned())))
            .collect()
    }

    /// Returns the `entity` of a PutLogEvents request. A service that has no name takes its
    /// workload's.
    pub fn entity(&self, identity: &ServiceIdentity) -> Option<Value> {
        let named = identity
            .service
            .as_deref()
            .filter(|name| !name.starts_with("unknown_service") && *name != "UnknownService");
        let (name, source) = named
            .map(|name| (name, "Instrumentation"))
            .or(identity.workload.as_deref().zip(Some("K8sWorkload")))?;
        let fields = self
            .placement(identity, &self.host.node)
            .into_iter()
            .chain([("AWS.ServiceNameSource", source.to_owned())]);
        let attributes: Map<_, _> = fields
            .map(|(key, text)| (key.to_owned(), text.into()))
            .collect();
        let environment =
            &identity.environment[..identity.environment.floor_char_boundary(MAX_NAME_BYTES)];
        let mut keys = json!({"Type": "Service", "Name": name, "Environment": environment});
        if let Some(account) = self.host.account() {
            keys["AwsAccountId"] = account.into();
        }
        Some(json!({"keyAttributes": keys, "attributes": attributes}))
    }

    /// Returns the entity under which a pod's logs are filed.
    pub fn entity_of_pod(
        &self,
        namespace: &str,
        pod: &str,
        workload: Option<&str>,
    ) -> Option<Value> {
        let known = lock(&self.by_pod)
            .get(&(namespace.to_owned(), pod.to_owned()))
            .cloned();
        let mut identity = known.unwrap_or_else(|| ServiceIdentity {
            environment: self.environment(namespace),
            namespace: namespace.to_owned(),
            ..ServiceIdentity::default()
        });
        identity.workload = identity.workload.or(workload.map(str::to_owned));
        self.entity(&identity)
    }
}
