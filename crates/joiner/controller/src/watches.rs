//! Runs one watch for each kind, and turns their changes into the engine's events.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::Arc;

use futures::StreamExt;
use joiner_engine::Event;
use joiner_k8s_client::json::{self, NamespacedName};
use joiner_k8s_client::{Change, Client, Collection, Error, LogOnce, Store};
use joiner_k8s_manifests::{Decoded, Decoder, RESOURCES, Resource};
use joiner_model::{CONFIG_MAP, Devices, Object, Settings};
use serde_json::Value;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;

use crate::calls::collection;
use crate::other_controllers::OtherControllers;

/// When the engine falls this many changes behind, the watches wait for it.
const BACKLOG: usize = 256;

/// Karpenter's own RBAC and CRDs may lack these kinds. The controller then goes on as if they had
/// no objects.
const OPTIONAL: [&str; 15] = [
    "CSIDriver",
    "CSIStorageCapacity",
    "DeviceClass",
    "ResourceClaim",
    "ResourceClaimTemplate",
    "ResourceSlice",
    "ConfigMap",
    "Job",
    "LimitRange",
    "PriorityClass",
    "RuntimeClass",
    "NodeOverlay",
    "CapacityBuffer",
    "PodTemplate",
    "Lease",
];
/// Leases are watched only to find other controllers.
const LEASES: Resource = Resource {
    group: "coordination.k8s.io",
    version: "v1",
    kind: "Lease",
    plural: "leases",
    namespaced: true,
    record: None,
};

/// All of the controller's watches, and how current each one is.
pub struct Watches {
    changes: mpsc::Receiver<(&'static Resource, Change)>,
    _tasks: JoinSet<()>,
    decoder: Decoder,
    unlisted: BTreeSet<&'static str>,
    /// The names of the objects that only the decoder keeps, such as LimitRanges. The engine
    /// handles the relists of the other kinds.
    decoder_objects: BTreeMap<&'static str, Store<()>>,
    warnings: LogOnce<String>,
    /// For each kind, the signal that makes its watch list again.
    restarts: BTreeMap<&'static str, Arc<Notify>>,
    /// The kinds whose watch has failed and has shown nothing since.
    failing: BTreeSet<&'static str>,
    /// The kinds that are to be listed again, each with whether that list has begun.
    refreshing: BTreeMap<&'static str, bool>,
    other_controllers: Option<OtherControllers>,
}

type Sender = mpsc::Sender<(&'static Resource, Change)>;

async fn follow(
    client: Client,
    resource: &'static Resource,
    watched: Collection,
    restart: Arc<Notify>,
    to: Sender,
) {
    loop {
        let mut changes = pin!(joiner_k8s_client::watch(client.clone(), watched.clone()));
        while let Some(change) = tokio::select! { biased; () = restart.notified() => None, next = changes.next() => next }
        {
            if to.send((resource, change)).await.is_err() {
                return;
            }
        }
    }
}

impl Watches {
    /// Starts the watches. `others` turns on the search for other controllers, and has the name of
    /// the Leases to look for.
    pub fn start(
        client: &Client,
        namespace: &str,
        settings: &Settings,
        others: Option<(OtherControllers, String)>,
    ) -> Self {
        let (sender, changes) = mpsc::channel(BACKLOG);
        let mut tasks = JoinSet::new();
        let mut restarts = BTreeMap::new();
        let (other_controllers, lease) = others.unzip();
        for resource in RESOURCES.iter().chain([&LEASES]) {
            let watched = match resource.kind {
                "Lease" => match &lease {
                    Some(name) => collection(resource).named(name),
                    None => continue,
                },
                "NodeOverlay" if !settings.gates.node_overlay => continue,
                "CapacityBuffer" | "PodTemplate" if !settings.gates.capacity_buffer => continue,
                "ConfigMap" => collection(resource)
                    .in_namespace(namespace)
                    .named(CONFIG_MAP),
                _ if settings.ignore_resource_claims
                    && resource.record.is_some_and(Devices::holds) =>
                {
                    continue;
                }
                _ => collection(resource),
            };
            let restart = restarts
                .entry(resource.kind)
                .or_insert_with(Arc::<Notify>::default)
                .clone();
            tasks.spawn(follow(
                client.clone(),
                resource,
                watched,
                restart,
                sender.clone(),
            ));
        }
        Self {
            changes,
            _tasks: tasks,
            decoder: Decoder::new(settings.clone()),
            unlisted: restarts.keys().copied().collect(),
            decoder_objects: BTreeMap::new(),
            warnings: LogOnce::default(),
            restarts,
            failing: BTreeSet::new(),
            refreshing: BTreeMap::new(),
            other_controllers,
        }
    }

    /// Relists the NodeClaims, and each kind whose watch is failing. A new leader that missed the
    /// previous leader's last claims would launch their nodes twice.
    pub fn refresh(&mut self) {
        for kind in self.failing.iter().copied().chain(["NodeClaim"]) {
            self.refreshing.insert(kind, false);
            self.restarts[kind].notify_one();
        }
    }

    /// Says whether the first lists, and the relists that [`Self::refresh`] asked for, have all
    /// ended.
    pub fn is_fresh(&self) -> bool {
        self.unlisted.is_empty() && self.refreshing.is_empty()
    }

    /// Describes each other controller that manages these nodes.
    pub fn other_controllers(&self) -> impl Iterator<Item = &str> {
        self.other_controllers
            .iter()
            .flat_map(OtherControllers::present)
    }

    /// Returns the kinds whose first list has not ended.
    pub fn unlisted(&self) -> Vec<&'static str> {
        self.unlisted.iter().copied().collect()
    }

    /// Waits for the next change and returns its events. No change is lost if the future is dropped
    /// while it waits.
    pub async fn next(&mut self) -> Vec<Event> {
        let Some((resource, change)) = self.changes.recv().await else {
            return std::future::pending().await;
        };
        self.track(resource.kind, &change);
        let kind = resource.record;
        match change {
            Change::Applied(_) | Change::Deleted(_) if *resource == LEASES => Vec::new(),
            Change::Applied(object) => self.applied(resource, &object),
            Change::Deleted(object) => self.deleted(resource, &json::namespaced_name(&object)),
            Change::ListStarted => {
                tracing::debug!(kind = resource.kind, "listing");
                self.decoder_objects
                    .entry(resource.kind)
                    .or_default()
                    .start_list();
                kind.map(Event::ListStarted).into_iter().collect()
            }
            Change::ListDone => {
                self.unlisted.remove(resource.kind);
                let gone = self
                    .decoder_objects
                    .entry(resource.kind)
                    .or_default()
                    .finish_list();
                gone.iter()
                    .flat_map(|(name, _)| self.deleted(resource, name))
                    .chain(kind.map(Event::ListDone))
                    .collect()
            }
            Change::Failed(error) => {
                self.failed(resource, &error);
                kind.map(Event::WatchFailed).into_iter().collect()
            }
        }
    }

    fn track(&mut self, kind: &'static str, change: &Change) {
        match change {
            Change::Failed(_) => {
                self.failing.insert(kind);
            }
            Change::ListStarted => {
                self.refreshing
                    .entry(kind)
                    .and_modify(|begun| *begun = true);
            }
            Change::ListDone => self
                .refreshing
                .retain(|other, begun| *other != kind || !*begun),
            _ => {}
        }
        if !matches!(change, Change::Failed(_) | Change::ListStarted) {
            self.failing.remove(kind);
        }
        if let Some(others) = &mut self.other_controllers {
            others.observe(kind, change);
        }
    }

    fn applied(&mut self, resource: &Resource, object: &Value) -> Vec<Event> {
        if resource.record.is_none() {
            self.decoder_objects
                .entry(resource.kind)
                .or_default()
                .insert(json::namespaced_name(object), ());
        }
        let decoded = self.decode_one(object);
        (decoded.objects.into_iter().map(Event::Applied))
            .chain(decoded.withdrawn.map(Event::Deleted))
            .collect()
    }

    fn deleted(&mut self, resource: &Resource, name: &NamespacedName) -> Vec<Event> {
        self.decoder_objects
            .entry(resource.kind)
            .or_default()
            .remove(name);
        let changed = self
            .decoder
            .delete(resource.kind, &name.0, &name.1)
            .into_iter()
            .map(Event::Applied);
        resource
            .key(&name.0, &name.1)
            .map(Event::Deleted)
            .into_iter()
            .chain(changed)
            .collect()
    }

    fn failed(&mut self, resource: &Resource, error: &Error) {
        let plural = resource.plural;
        if OPTIONAL.contains(&resource.kind) && (error.is_forbidden() || error.is_not_served()) {
            self.unlisted.remove(resource.kind);
            self.failing.remove(resource.kind);
            self.refreshing.remove(resource.kind);
            self.warn_once(format!("going on without {plural}: {error}"));
        } else if error.is_not_served() {
            self.warn_once(format!(
                "waiting for the CRD of {plural}: run `joiner crds | kubectl apply --server-side \
                 -f -`"
            ));
        } else if error.code() == Some(429) {
            // This is routine while the server fills its cache of a kind.
            self.warn_once(format!("the watch of {plural} has to wait: {error}"));
        } else {
            tracing::warn!(%error, "cannot watch {plural}");
        }
    }

    /// Turns objects into the model's records, and logs what is wrong with them.
    pub fn decode(&mut self, objects: &[Value]) -> Vec<Object> {
        (objects.iter())
            .flat_map(|object| self.decode_one(object).objects)
            .collect()
    }

    fn decode_one(&mut self, object: &Value) -> Decoded {
        let decoded = self.decoder.apply(json::text(&object["kind"]), object);
        for problem in decoded.warnings.iter().chain(&decoded.error) {
            self.warn_once(problem.to_string());
        }
        decoded
    }

    /// Logs a message only once, since a faulty object stays faulty through many updates.
    fn warn_once(&mut self, message: String) {
        if self.warnings.allows(&message) {
            tracing::warn!("{message}");
        }
    }
}
