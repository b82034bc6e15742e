//! Turns AmazonCloudWatchAgents, DcgmExporters and NeuronMonitors into workloads.
//!
//! An object is written only if it is absent or belongs to the resource. Kubernetes deletes it with its owner.

pub mod agent;
mod blueprint;
mod exporters;
mod status;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select_all;
use joiner_k8s_client::json::{self, entries, items};
use joiner_k8s_client::{Client, Collection, Error};
use kube::api::Patch;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use self::blueprint::{Blueprint, MANAGED_BY};
use self::exporters::Tls;
use self::status::Fault;
use crate::Shared;
use crate::calls::{self, MANAGER};
use crate::kinds::Kind;
use crate::reflector::Reflector;

const KINDS: [Kind; 3] = [Kind::Agent, Kind::DcgmExporter, Kind::NeuronMonitor];
/// A large DaemonSet's status changes all the time.
const PAUSE: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(15);
/// The CloudWatch operator's name among an object's field managers.
const OPERATOR: &str = "manager";

/// For the resources that name no image.
#[derive(Debug, Clone)]
pub struct Images {
    pub agent: String,
    pub dcgm_exporter: String,
    pub neuron_monitor: String,
}

impl Default for Images {
    fn default() -> Self {
        Self {
            agent: "public.ecr.aws/cloudwatch-agent/cloudwatch-agent:1.300069.0b1529".into(),
            dcgm_exporter: "nvcr.io/nvidia/k8s/dcgm-exporter:4.6.0-4.8.3-distroless".into(),
            neuron_monitor: "public.ecr.aws/neuron/neuron-monitor:1.12.0".into(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Child {
    ServiceAccount,
    ConfigMap,
    Service,
    DaemonSet,
    Deployment,
    StatefulSet,
}

impl Child {
    const ALL: [Self; 6] =
        [Self::ServiceAccount, Self::ConfigMap, Self::Service, Self::DaemonSet, Self::Deployment, Self::StatefulSet];

    fn kind(self) -> &'static str {
        ["ServiceAccount", "ConfigMap", "Service", "DaemonSet", "Deployment", "StatefulSet"][self as usize]
    }

    fn is_workload(self) -> bool {
        self >= Self::DaemonSet
    }

    fn api_version(self) -> &'static str {
        if self.is_workload() { "apps/v1" } else { "v1" }
    }

    fn collection(self, namespace: &str) -> Collection {
        let group = if self.is_workload() { "apps" } else { "" };
        let plural = self.kind().to_lowercase() + "s";
        Collection::new(group, "v1", self.kind(), &plural).in_namespace(namespace)
    }
}

pub(crate) struct Reconciler<'a> {
    client: &'a Client,
    shared: &'a Shared,
    images: &'a Images,
    /// The exporters' Secret, and the certificate in it once that is known.
    tls: Option<(&'a str, watch::Receiver<String>)>,
    resources: [Reflector<Arc<Value>>; KINDS.len()],
    children: [Reflector<Arc<Value>>; Child::ALL.len()],
    /// What was last applied, and the server's answer. It spares a call while neither side has changed.
    applied: BTreeMap<(Child, String), (Value, Arc<Value>)>,
}

impl<'a> Reconciler<'a> {
    pub fn new(
        client: &'a Client,
        shared: &'a Shared,
        images: &'a Images,
        tls: Option<(&'a str, watch::Receiver<String>)>,
    ) -> Self {
        let namespace = &shared.settings.agent_namespace;
        let resources = KINDS.map(|kind| Reflector::watch(client, kind.name(), kind.collection(), Arc::new));
        let children =
            Child::ALL.map(|child| Reflector::watch(client, child.kind(), child.collection(namespace), Arc::new));
        Self { client, shared, images, tls, resources, children, applied: BTreeMap::new() }
    }

    pub async fn run(mut self) {
        loop {
            if self.children.iter().all(|store| store.get().is_some()) {
                self.pass().await;
            }
            let stores = self.resources.iter_mut().chain(&mut self.children);
            let changes: Vec<_> = stores.map(|store| store.changed().boxed()).collect();
            let _ = timeout(RETRY, select_all(changes)).await;
            sleep(PAUSE).await;
        }
    }

    async fn pass(&mut self) {
        let children = &self.children;
        let namespace = &self.shared.settings.agent_namespace;
        let exists = |child: Child, name| {
            children[child as usize].get().is_some_and(|all| all.contains_key(&(namespace.clone(), name)))
        };
        self.applied.retain(|(child, name), _| exists(*child, name.clone()));
        for (at, kind) in KINDS.into_iter().enumerate() {
            for resource in self.resources[at].get().unwrap_or_default().values() {
                let is_left_alone = resource["spec"]["managementState"] == "unmanaged";
                if !is_left_alone && !json::is_deleting(resource) {
                    self.reconcile(kind, resource).await;
                }
            }
        }
    }

    async fn reconcile(&mut self, kind: Kind, resource: &Value) {
        let (namespace, name) = json::namespaced_name(resource);
        let mut notes: Vec<_> =
            kind.ignored_fields(&resource["spec"]).iter().map(|field| format!("{field} is ignored")).collect();
        let workload = match self.blueprint(kind, resource) {
            Ok(blueprint) => self.write(resource, &blueprint, &mut notes).await,
            Err(fault) => Err(fault),
        };
        if matches!(workload, Err(("WriteFailed", _))) {
            self.shared.metrics.failed_to_reconcile(kind.name());
        }
        let status = status::status(resource, workload.as_deref(), &notes);
        if entries(&status).all(|(field, value)| resource["status"][field] == *value) {
            return;
        }
        if let Err((reason, message)) = &workload {
            tracing::warn!(kind = kind.name(), namespace, name, reason, "{message}");
        }
        if let Err(error) =
            calls::patch_status(self.client, &kind.collection().in_namespace(&namespace), &name, &status).await
        {
            tracing::warn!(kind = kind.name(), namespace, name, %error, "cannot write the status");
        }
    }

    fn blueprint(&self, kind: Kind, resource: &Value) -> Result<Blueprint, Fault> {
        let allowed = &self.shared.settings.agent_namespace;
        if resource["metadata"]["namespace"] != *allowed {
            return Err(("OtherNamespace", format!("workloads are made only in the namespace {allowed}")));
        }
        let certificate = self.tls.as_ref().map(|(_, in_use)| in_use.borrow().clone()).unwrap_or_default();
        let tls = self.tls.as_ref().map(|(secret, _)| Tls { secret, certificate: &certificate });
        match kind {
            Kind::Agent => agent::blueprint(resource, &self.images.agent).map_err(|error| ("Invalid", error)),
            _ if tls.is_some() && certificate.is_empty() => {
                Err(("NoCertificate", "the Secret has no certificate yet".into()))
            }
            Kind::DcgmExporter => Ok(exporters::dcgm(resource, &self.images.dcgm_exporter, tls)),
            _ => Ok(exporters::neuron(resource, &self.images.neuron_monitor, tls)),
        }
    }

    fn existing(&self, child: Child, name: &str) -> Option<Arc<Value>> {
        self.children[child as usize].get()?.get(&(self.shared.settings.agent_namespace.clone(), name.into())).cloned()
    }

    /// Returns the workload.
    async fn write(
        &mut self,
        resource: &Value,
        blueprint: &Blueprint,
        notes: &mut Vec<String>,
    ) -> Result<Arc<Value>, Fault> {
        let before = self.existing(blueprint.workload, json::name(resource));
        let objects =
            blueprint.objects(resource, before.as_ref().and_then(|own| own.pointer("/spec/selector/matchLabels")));
        let mut own = Vec::new();
        for (child, object) in &objects {
            let name = json::name(object);
            let taken = format!("the {} {name} belongs to something else", child.kind());
            match child {
                _ if self.existing(*child, name).is_none_or(|found| is_owned(&found, resource)) => {
                    own.push((*child, object))
                }
                Child::ServiceAccount => {}
                Child::Service => notes.push(taken),
                _ => return Err(("NameInUse", taken)),
            }
        }
        let mut workload = Arc::default();
        for (child, object) in own {
            let failed = |error| ("WriteFailed", format!("cannot write the {}: {error}", child.kind()));
            let written = self.apply(child, object).await.map_err(failed)?;
            workload = if child.is_workload() { written } else { workload };
        }
        self.prune(resource, &objects).await.map_err(|error| ("WriteFailed", format!("cannot delete: {error}")))?;
        Ok(workload)
    }

    async fn apply(&mut self, child: Child, object: &Value) -> Result<Arc<Value>, Error> {
        let name = json::name(object);
        let collection = child.collection(&self.shared.settings.agent_namespace);
        if let Some(found) = self.existing(child, name) {
            let last = self.applied.get(&(child, name.into()));
            if last.is_some_and(|(asked, answer)| asked == object && revision(answer) == revision(&found)) {
                return Ok(found);
            }
            if let Some(takeover) = takeover(&found) {
                calls::patch(self.client, &collection, name, &Patch::Merge(&takeover)).await?;
            }
        }
        let answer = Arc::new(calls::patch(self.client, &collection, name, &Patch::Apply(object)).await?);
        self.applied.insert((child, name.into()), (object.clone(), answer.clone()));
        Ok(answer)
    }

    /// Deletes what an earlier spec needed, such as the Deployment of what is now a DaemonSet.
    async fn prune(&self, resource: &Value, wanted: &[(Child, Value)]) -> Result<(), Error> {
        for child in Child::ALL {
            for ((namespace, name), found) in self.children[child as usize].get().unwrap_or_default().iter() {
                let is_wanted =
                    wanted.iter().any(|(kind, object)| *kind == child && object["metadata"]["name"] == *name);
                let is_ours = found["metadata"]["labels"][MANAGED_BY] == MANAGER && is_owned(found, resource);
                // The spec may have come to name the very ServiceAccount that was made for it.
                if is_ours && !is_wanted && child != Child::ServiceAccount {
                    match calls::delete(self.client, &child.collection(namespace), found).await {
                        Err(error) if error.code() != Some(404) => return Err(error),
                        _ => {}
                    }
                }
            }
        }
        Ok(())
    }
}

fn is_owned(object: &Value, resource: &Value) -> bool {
    items(&object["metadata"]["ownerReferences"]).any(|owner| owner["uid"] == resource["metadata"]["uid"])
}

/// Changes with all but the status, for the kinds that have a generation.
fn revision(object: &Value) -> [&Value; 2] {
    let metadata = &object["metadata"];
    [&metadata["uid"], metadata.get("generation").unwrap_or(&metadata["resourceVersion"])]
}

/// Makes the fields that the CloudWatch operator wrote ours, so that an apply removes those no longer wanted.
fn takeover(object: &Value) -> Option<Value> {
    let metadata = &object["metadata"];
    let mut managers: Vec<_> = items(&metadata["managedFields"]).cloned().collect();
    if managers.iter().any(|entry| entry["manager"] == MANAGER) {
        return None;
    }
    let entry = managers.iter_mut().find(|entry| entry["manager"] == OPERATOR && entry["subresource"].is_null())?;
    (entry["manager"], entry["operation"]) = (MANAGER.into(), "Apply".into());
    Some(json!({"metadata": {"resourceVersion": metadata["resourceVersion"], "managedFields": managers}}))
}
