//! Turns AmazonCloudWatchAgents, DcgmExporters and NeuronMonitors into workloads.
//!
//! An object is written only if it is absent or belongs to the resource. Kubernetes deletes it with
//! its owner.

pub mod agent;
mod desired;
mod exporters;
mod owned;
mod status;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select_all;
use joiner_k8s_client::json::{self, entries};
use joiner_k8s_client::{Client, Error};
use kube::api::Patch;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use self::desired::{DesiredWorkloads, MANAGED_BY};
use self::exporters::Tls;
use self::owned::{OwnedKind, is_owned, revision, takeover};
use self::status::{Readiness, ReadyReason};
use crate::WebhookState;
use crate::calls::{self, MANAGER};
use crate::kinds::OperatorKind;
use crate::reflector::Reflector;

const KINDS: [OperatorKind; 3] = [
    OperatorKind::Agent,
    OperatorKind::DcgmExporter,
    OperatorKind::NeuronMonitor,
];
/// The least time between passes, since a large DaemonSet's status changes all the time.
const PAUSE: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(15);

/// The images for the resources that name none.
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

/// Keeps each resource's objects and status in step with its spec.
pub(crate) struct WorkloadReconciler<'a> {
    client: &'a Client,
    shared: &'a WebhookState,
    images: &'a Images,
    /// The exporters' Secret, and the certificate in it once that is known.
    tls: Option<(&'a str, watch::Receiver<String>)>,
    resources: [Reflector<Arc<Value>>; KINDS.len()],
    children: [Reflector<Arc<Value>>; OwnedKind::ALL.len()],
    /// What was last applied, and the server's answer. No call is made while neither has changed.
    applied: BTreeMap<(OwnedKind, String), (Value, Arc<Value>)>,
}

impl<'a> WorkloadReconciler<'a> {
    pub fn new(
        client: &'a Client,
        shared: &'a WebhookState,
        images: &'a Images,
        tls: Option<(&'a str, watch::Receiver<String>)>,
    ) -> Self {
        let namespace = &shared.settings.agent_namespace;
        let resources =
            KINDS.map(|kind| Reflector::watch(client, kind.name(), kind.collection(), Arc::new));
        let children = OwnedKind::ALL.map(|child| {
            Reflector::watch(client, child.kind(), child.collection(namespace), Arc::new)
        });
        Self {
            client,
            shared,
            images,
            tls,
            resources,
            children,
            applied: BTreeMap::new(),
        }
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
        let exists = |child: OwnedKind, name| {
            children[child as usize]
                .get()
                .is_some_and(|all| all.contains_key(&(namespace.clone(), name)))
        };
        self.applied
            .retain(|(child, name), _| exists(*child, name.clone()));
        for (at, kind) in KINDS.into_iter().enumerate() {
            for resource in self.resources[at].get().unwrap_or_default().values() {
                let is_left_alone = resource["spec"]["managementState"] == "unmanaged";
                if !is_left_alone && !json::is_deleting(resource) {
                    self.reconcile(kind, resource).await;
                }
            }
        }
    }

    async fn reconcile(&mut self, kind: OperatorKind, resource: &Value) {
        let (namespace, name) = json::namespaced_name(resource);
        let mut notes: Vec<_> = kind
            .ignored_fields(&resource["spec"])
            .iter()
            .map(|field| format!("{field} is ignored"))
            .collect();
        let workload = match self.desired_state(kind, resource) {
            Ok(desired_state) => self.write(resource, &desired_state, &mut notes).await,
            Err(fault) => Err(fault),
        };
        if matches!(workload, Err((ReadyReason::WriteFailed, _))) {
            self.shared.metrics.failed_to_reconcile(kind.name());
        }
        let status = status::status(resource, workload.as_deref(), &notes);
        if entries(&status).all(|(field, value)| resource["status"][field] == *value) {
            return;
        }
        if let Err((reason, message)) = &workload {
            tracing::warn!(
                kind = kind.name(),
                namespace,
                name,
                reason = reason.as_str(),
                "{message}"
            );
        }
        if let Err(error) = calls::patch_status(
            self.client,
            &kind.collection().in_namespace(&namespace),
            &name,
            &status,
        )
        .await
        {
            tracing::warn!(kind = kind.name(), namespace, name, %error, "cannot write the status");
        }
    }

    fn desired_state(
        &self,
        kind: OperatorKind,
        resource: &Value,
    ) -> Result<DesiredWorkloads, Readiness> {
        let allowed = &self.shared.settings.agent_namespace;
        if resource["metadata"]["namespace"] != *allowed {
            return Err((
                ReadyReason::OtherNamespace,
                format!("workloads are made only in the namespace {allowed}"),
            ));
        }
        let certificate = self
            .tls
            .as_ref()
            .map(|(_, in_use)| in_use.borrow().clone())
            .unwrap_or_default();
        let tls = self.tls.as_ref().map(|(secret, _)| Tls {
            secret,
            certificate: &certificate,
        });
        match kind {
            OperatorKind::Agent => agent::desired_state(resource, &self.images.agent)
                .map_err(|error| (ReadyReason::Invalid, error)),
            _ if tls.is_some() && certificate.is_empty() => Err((
                ReadyReason::NoCertificate,
                "the Secret has no certificate yet".into(),
            )),
            OperatorKind::DcgmExporter => {
                Ok(exporters::dcgm(resource, &self.images.dcgm_exporter, tls))
            }
            _ => Ok(exporters::neuron(
                resource,
                &self.images.neuron_monitor,
                tls,
            )),
        }
    }

    fn existing(&self, child: OwnedKind, name: &str) -> Option<Arc<Value>> {
        self.children[child as usize]
            .get()?
            .get(&(self.shared.settings.agent_namespace.clone(), name.into()))
            .cloned()
    }

    /// Applies a resource's objects, deletes those that it no longer needs, and returns the
    /// workload.
    async fn write(
        &mut self,
        resource: &Value,
        desired_state: &DesiredWorkloads,
        notes: &mut Vec<String>,
    ) -> Result<Arc<Value>, Readiness> {
        let before = self.existing(desired_state.workload, json::name(resource));
        let objects = desired_state.objects(
            resource,
            before
                .as_ref()
                .and_then(|own| own.pointer("/spec/selector/matchLabels")),
        );
        let mut own = Vec::new();
        for (child, object) in &objects {
            let name = json::name(object);
            let taken = format!("the {} {name} belongs to something else", child.kind());
            match child {
                _ if self
                    .existing(*child, name)
                    .is_none_or(|found| is_owned(&found, resource)) =>
                {
                    own.push((*child, object))
                }
                OwnedKind::ServiceAccount => {}
                OwnedKind::Service => notes.push(taken),
                _ => return Err((ReadyReason::NameInUse, taken)),
            }
        }
        let mut workload = Arc::default();
        for (child, object) in own {
            let failed = |error| {
                (
                    ReadyReason::WriteFailed,
                    format!("cannot write the {}: {error}", child.kind()),
                )
            };
            let written = self.apply(child, object).await.map_err(failed)?;
            workload = if child.is_workload() {
                written
            } else {
                workload
            };
        }
        self.prune(resource, &objects)
            .await
            .map_err(|error| (ReadyReason::WriteFailed, format!("cannot delete: {error}")))?;
        Ok(workload)
    }

    async fn apply(&mut self, child: OwnedKind, object: &Value) -> Result<Arc<Value>, Error> {
        let name = json::name(object);
        let collection = child.collection(&self.shared.settings.agent_namespace);
        if let Some(found) = self.existing(child, name) {
            let last = self.applied.get(&(child, name.into()));
            if last.is_some_and(|(asked, answer)| {
                asked == object && revision(answer) == revision(&found)
            }) {
                return Ok(found);
            }
            if let Some(takeover) = takeover(&found) {
                calls::patch(self.client, &collection, name, &Patch::Merge(&takeover)).await?;
            }
        }
        let answer =
            Arc::new(calls::patch(self.client, &collection, name, &Patch::Apply(object)).await?);
        self.applied
            .insert((child, name.into()), (object.clone(), answer.clone()));
        Ok(answer)
    }

    /// Deletes what only an earlier spec needed, such as the Deployment of an agent that has become
    /// a DaemonSet.
    async fn prune(&self, resource: &Value, wanted: &[(OwnedKind, Value)]) -> Result<(), Error> {
        for child in OwnedKind::ALL {
            for ((namespace, name), found) in self.children[child as usize]
                .get()
                .unwrap_or_default()
                .iter()
            {
                let is_wanted = wanted
                    .iter()
                    .any(|(kind, object)| *kind == child && object["metadata"]["name"] == *name);
                let is_ours =
                    found["metadata"]["labels"][MANAGED_BY] == MANAGER && is_owned(found, resource);
                // A ServiceAccount is never deleted, since the spec may have come to name the very
                // one that was made for it.
                if is_ours && !is_wanted && child != OwnedKind::ServiceAccount {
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
