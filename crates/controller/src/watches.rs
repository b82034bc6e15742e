//! One watch for each kind, joined into the engine's events.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::pin::pin;

use futures::StreamExt;
use joiner_api::{Decoder, RESOURCES, Resource};
use joiner_cluster::{Change, Client, Error};
use joiner_engine::Event;
use joiner_model::{CONFIG_MAP, Object, Settings};
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::calls::collection;

/// When the loop falls this far behind, the watches wait for it.
const BACKLOG: usize = 256;
const MUTED_MESSAGES: usize = 10_000;

/// Karpenter's own RBAC and CRDs may lack these. Without them the controller goes on as if there were none.
const OPTIONAL: [&str; 8] =
    ["ConfigMap", "Job", "LimitRange", "PriorityClass", "RuntimeClass", "NodeOverlay", "CapacityBuffer", "PodTemplate"];

type Name = (String, String);

pub struct Watches {
    changes: mpsc::Receiver<(&'static Resource, Change)>,
    _tasks: JoinSet<()>,
    decoder: Decoder,
    unlisted: BTreeSet<&'static str>,
    /// The objects of kinds that only the decoder keeps, and whether the latest list has had each.
    kept: BTreeMap<&'static str, BTreeMap<Name, bool>>,
    said: HashSet<String>,
}

impl Watches {
    pub fn start(client: &Client, namespace: &str, settings: &Settings) -> Self {
        let (sender, changes) = mpsc::channel(BACKLOG);
        let (mut tasks, mut unlisted) = (JoinSet::new(), BTreeSet::new());
        for resource in RESOURCES {
            let watched = match resource.kind {
                "NodeOverlay" if !settings.gates.node_overlay => continue,
                "CapacityBuffer" | "PodTemplate" if !settings.gates.capacity_buffer => continue,
                "ConfigMap" => collection(resource).in_namespace(namespace).named(CONFIG_MAP),
                _ => collection(resource),
            };
            let (client, sender) = (client.clone(), sender.clone());
            unlisted.insert(resource.kind);
            tasks.spawn(async move {
                let mut changes = pin!(joiner_cluster::watch(client, watched));
                while let Some(change) = changes.next().await
                    && sender.send((resource, change)).await.is_ok()
                {}
            });
        }
        let decoder = Decoder::new(settings.clone());
        Self { changes, _tasks: tasks, decoder, unlisted, kept: BTreeMap::new(), said: HashSet::new() }
    }

    /// The kinds whose first list is not in yet.
    pub fn unlisted(&self) -> Vec<&'static str> {
        self.unlisted.iter().copied().collect()
    }

    /// The events of the next change. Nothing is lost if this is dropped while it waits.
    pub async fn next(&mut self) -> Vec<Event> {
        let Some((resource, change)) = self.changes.recv().await else { return std::future::pending().await };
        let kind = resource.record;
        match change {
            Change::Applied(object) => self.applied(resource, &object),
            Change::Deleted(object) => self.deleted(resource, &name_of(&object)),
            Change::ListStarted => {
                self.kept.entry(resource.kind).or_default().values_mut().for_each(|listed| *listed = false);
                kind.map(Event::ListStarted).into_iter().collect()
            }
            Change::ListDone => {
                self.unlisted.remove(resource.kind);
                let kept = self.kept.entry(resource.kind).or_default();
                let gone: Vec<_> = kept.extract_if(.., |_, listed| !*listed).collect();
                gone.iter()
                    .flat_map(|(name, _)| self.deleted(resource, name))
                    .chain(kind.map(Event::ListDone))
                    .collect()
            }
            Change::Failed(error) => {
                self.failed(resource, &error);
                Vec::new()
            }
        }
    }

    fn applied(&mut self, resource: &Resource, object: &Value) -> Vec<Event> {
        if resource.record.is_none() {
            self.kept.entry(resource.kind).or_default().insert(name_of(object), true);
        }
        self.decode(std::slice::from_ref(object)).into_iter().map(Event::Applied).collect()
    }

    fn deleted(&mut self, resource: &Resource, name: &Name) -> Vec<Event> {
        self.kept.entry(resource.kind).or_default().remove(name);
        let changed = self.decoder.delete(resource.kind, &name.0, &name.1).into_iter().map(Event::Applied);
        resource.key(&name.0, &name.1).map(Event::Deleted).into_iter().chain(changed).collect()
    }

    fn failed(&mut self, resource: &Resource, error: &Error) {
        let plural = resource.plural;
        if OPTIONAL.contains(&resource.kind) && (error.is_forbidden() || error.is_not_served()) {
            self.unlisted.remove(resource.kind);
            self.warn_once(format!("going on without {plural}: {error}"));
        } else if error.is_not_served() {
            self.warn_once(format!(
                "waiting for the CRD of {plural}: run `joiner crds | kubectl apply --server-side -f -`"
            ));
        } else if error.code() == Some(429) {
            // This is routine while the server fills its cache of a kind.
            self.warn_once(format!("the watch of {plural} has to wait: {error}"));
        } else {
            tracing::warn!(%error, "cannot watch {plural}");
        }
    }

    pub fn decode(&mut self, objects: &[Value]) -> Vec<Object> {
        let mut records = Vec::new();
        for object in objects {
            let decoded = self.decoder.apply(object["kind"].as_str().unwrap_or_default(), object);
            decoded.warnings.iter().chain(&decoded.error).for_each(|problem| self.warn_once(problem.to_string()));
            records.extend(decoded.objects);
        }
        records
    }

    /// An object keeps its fault through many changes.
    fn warn_once(&mut self, message: String) {
        if self.said.len() >= MUTED_MESSAGES {
            self.said.clear();
        }
        if !self.said.contains(&message) {
            tracing::warn!("{message}");
            self.said.insert(message);
        }
    }
}

fn name_of(object: &Value) -> Name {
    let field = |name: &str| object["metadata"][name].as_str().unwrap_or_default().to_owned();
    (field("namespace"), field("name"))
}
