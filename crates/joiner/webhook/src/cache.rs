//! Keeps what admission needs to know of the cluster. Admission makes a call only for a pod that
//! takes variables from a ConfigMap.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use futures::future::join_all;
use joiner_k8s_client::json::text;
use joiner_k8s_client::{Client, Collection, Error};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::timeout;

use crate::fields::TextMap;
use crate::inject::pod::IncomingPod;
use crate::inject::{self, Namespace, PodContext};
use crate::instrumentation::Instrumentation;
use crate::kinds::OperatorKind;
use crate::reflector::Reflector;
use crate::settings::InjectionSettings;

/// How long to wait for a namespace, which may get its first pod before the watch shows it.
const NAMESPACE_TIMEOUT: Duration = Duration::from_millis(500);
const CONFIG_MAP_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a ConfigMap is cached: long enough for a ReplicaSet's burst of pods, and short enough
/// that a restart after an edit sees the edit.
const CONFIG_MAP_TTL: Duration = Duration::from_secs(1);
/// The most ConfigMaps that are read for one pod, and the most that are cached. Each may hold a
/// mebibyte.
const MAX_CONFIG_MAPS: usize = 32;

#[derive(Clone)]
struct Service {
    selector: TextMap,
    created: String,
}

type ConfigMaps = HashMap<(String, String), (Instant, Arc<TextMap>)>;

/// The watched Namespaces, Instrumentations and Services, and the ConfigMaps that were read last.
pub struct ClusterCache {
    client: Client,
    namespaces: Reflector<Arc<Namespace>>,
    instrumentations: Reflector<Result<Instrumentation, String>>,
    /// Services are watched only for `monitorAllServices`.
    services: Option<Reflector<Arc<Service>>>,
    config_maps: Mutex<ConfigMaps>,
}

fn text_map(value: &Value) -> TextMap {
    TextMap::deserialize(value).unwrap_or_default()
}

impl ClusterCache {
    pub fn watch(client: &Client, settings: &InjectionSettings) -> Self {
        let namespace = |object: Value| {
            let is_restricted =
                object["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] == "restricted";
            Arc::new(Namespace {
                annotations: text_map(&object["metadata"]["annotations"]),
                is_restricted,
            })
        };
        let service = |object: Value| {
            let created = text(&object["metadata"]["creationTimestamp"]).into();
            Arc::new(Service {
                selector: text_map(&object["spec"]["selector"]),
                created,
            })
        };
        let namespaces = Collection::new("", "v1", "Namespace", "namespaces");
        let services = Collection::new("", "v1", "Service", "services");
        let kind = OperatorKind::Instrumentation;
        Self {
            client: client.clone(),
            namespaces: Reflector::watch(client, "Namespace", namespaces, namespace),
            instrumentations: Reflector::watch(client, kind.name(), kind.collection(), |object| {
                Instrumentation::read(&object)
            }),
            services: if settings.selection.monitor_all_services {
                Some(Reflector::watch(client, "Service", services, service))
            } else {
                None
            },
            config_maps: Mutex::default(),
        }
    }

    pub fn is_listed(&self) -> bool {
        self.namespaces.get().is_some()
            && self.instrumentations.get().is_some()
            && self
                .services
                .as_ref()
                .is_none_or(|services| services.get().is_some())
    }

    /// Returns when the oldest Service that selects these labels was created, in RFC 3339.
    pub fn served_since(&self, namespace: &str, labels: &TextMap) -> Option<String> {
        let services = self.services.as_ref()?.get()?;
        let selects = |selector: &TextMap| {
            selector
                .iter()
                .all(|(key, value)| labels.get(key) == Some(value))
        };
        let own = services
            .in_namespace(namespace)
            .map(|(_, service)| service)
            .filter(|own| !own.selector.is_empty() && selects(&own.selector));
        own.map(|service| &service.created).min().cloned()
    }

    pub fn namespace(&self, name: &str) -> Arc<Namespace> {
        self.namespaces
            .get()
            .and_then(|all| all.get(&(String::new(), name.into())).cloned())
            .unwrap_or_default()
    }

    /// Gathers what the injection into this pod depends on. `name` is the pod's namespace.
    pub async fn pod_context(
        &self,
        name: &str,
        pod: &IncomingPod,
        settings: &InjectionSettings,
    ) -> PodContext {
        let key = (String::new(), name.to_owned());
        let _ = timeout(
            NAMESPACE_TIMEOUT,
            self.namespaces.wait_until(|all| all.contains_key(&key)),
        )
        .await;
        let mut context = PodContext {
            name: name.into(),
            namespace: self.namespace(name),
            is_behind_a_service: self.served_since(name, &pod.metadata.labels).is_some(),
            instrumentations: self.instrumentations.get().unwrap_or_default(),
            ..PodContext::default()
        };
        let wanted = inject::config_maps(pod, &context, settings);
        let reads: Vec<_> = wanted
            .iter()
            .take(MAX_CONFIG_MAPS)
            .map(|map| self.config_map((name.into(), map.clone())))
            .collect();
        let unread =
            std::iter::repeat(Err(format!("at most {MAX_CONFIG_MAPS} are read for a pod")));
        context.config_maps = wanted
            .into_iter()
            .zip(join_all(reads).await.into_iter().chain(unread))
            .collect();
        context
    }

    async fn config_map(&self, key: (String, String)) -> Result<Arc<TextMap>, String> {
        let kept = || {
            self.config_maps
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
        };
        if let Some((_, data)) = kept()
            .get(&key)
            .filter(|(at, _)| at.elapsed() < CONFIG_MAP_TTL)
        {
            return Ok(data.clone());
        }
        let asked = Instant::now();
        let api = Api::<ConfigMap>::namespaced(self.client.clone(), &key.0);
        let found = timeout(CONFIG_MAP_TIMEOUT, api.get_opt(&key.1))
            .await
            .map_err(|_| "no answer in time")?;
        let found = found.map_err(|error| Error::from(error).to_string())?;
        let data = Arc::new(found.and_then(|map| map.data).unwrap_or_default());
        let mut kept = kept();
        kept.retain(|_, (at, _)| at.elapsed() < CONFIG_MAP_TTL);
        if kept.len() < MAX_CONFIG_MAPS {
            kept.insert(key, (asked, data.clone()));
        }
        Ok(data)
    }
}
