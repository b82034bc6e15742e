//! Reads the old side of a diff from the cluster. The cluster is only listed, never written to.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use joiner_k8s_client::{Client, Collection, Error, in_time, json};
use joiner_preview::diff::{DiffKey, KindRegistry, is_cluster_managed};
use kube::core::{Request, params::GetParams};
use serde_json::Value;

use super::Args;
use super::sides::{self, DiffInput};
use crate::exit::ExternalFailure;
use crate::output;

pub fn sides(args: &Args) -> Result<DiffInput> {
    let to = args.read(&args.to)?;
    ensure!(!to.objects.is_empty(), "--to holds no Kubernetes object");
    let mut manifests: Vec<_> = to
        .objects
        .into_iter()
        .filter(|object| !is_cluster_managed(object))
        .collect();
    let LiveObjects {
        kinds,
        objects,
        refused,
        namespace,
        ..
    } = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(async {
            let client = args
                .cluster
                .access()
                .connect()
                .await
                .context("without --from the cluster is read, but there is none")?;
            LiveObjects::fetch(&client, args, &manifests)
                .await
                .context(ExternalFailure::KUBERNETES)
        })?;
    // An object that may not be read must not follow its release to another namespace.
    let is_refused = |manifest: &Value| {
        let mut id = kinds.id(manifest);
        if let Some(own) = id.as_mut().and_then(|id| id.namespace.as_mut())
            && json::namespace(manifest).is_empty()
        {
            own.clone_from(&namespace);
        }
        id.is_some_and(|id| refused.contains(&id))
    };
    manifests.retain(|manifest| !is_refused(manifest));
    let unplaced = args.place(&kinds, &mut manifests, &objects, &namespace);
    let old = sides::by_id(&kinds, objects);
    let mut new = sides::by_id(&kinds, manifests);
    for id in &refused {
        output::warn(format_args!(
            "not allowed to read {id}, so it is not compared"
        ));
    }
    let changes = args.apply(&kinds, &old, &mut new);
    let mut before = args.manifests(true);
    let mut after = args.manifests(true);
    args.cluster.for_each(&[], |object| {
        after.add(
            kinds
                .id(&object)
                .and_then(|id| new.remove(&id))
                .unwrap_or_else(|| object.clone()),
        );
        before.add(object);
    })?;
    new.into_values().for_each(|object| after.add(object));
    let before = before.finish();
    let after = after.finish();
    args.show("warning", &before.errors);
    let is_complete = to.contents.errors.is_empty() && unplaced.is_empty();
    let not_compared = refused
        .iter()
        .map(DiffKey::to_string)
        .chain(unplaced)
        .collect();
    Ok(DiffInput {
        changes,
        not_compared,
        before,
        after,
        is_complete,
    })
}

/// The versions that the cluster has stored of the objects in `--to`.
struct LiveObjects {
    kinds: KindRegistry,
    objects: Vec<Value>,
    refused: Vec<DiffKey>,
    /// The namespace that kubectl would put a manifest in that names none.
    namespace: String,
    /// Whether such a manifest's object is looked for in every namespace.
    searches: bool,
}

impl LiveObjects {
    async fn fetch(client: &Client, args: &Args, manifests: &[Value]) -> Result<Self, Error> {
        let mut by_kind = BTreeMap::<_, Vec<_>>::new();
        for manifest in manifests {
            let kind = manifest["apiVersion"]
                .as_str()
                .zip(manifest["kind"].as_str());
            kind.into_iter()
                .for_each(|kind| by_kind.entry(kind).or_default().push(manifest));
        }
        let namespace = args.namespace.as_deref();
        let mut stored = Self {
            kinds: args.kinds(manifests),
            objects: Vec::new(),
            refused: Vec::new(),
            namespace: namespace.unwrap_or(client.default_namespace()).to_owned(),
            searches: namespace.is_none(),
        };
        let mut in_use = BTreeSet::new();
        for ((api_version, kind), manifests) in by_kind {
            let before = stored.objects.len();
            stored
                .fetch_kind(client, api_version, kind, &manifests)
                .await?;
            if stored.objects.len() > before {
                in_use.insert(api_version);
            }
        }
        for api_version in in_use {
            if let Some(document) = open_api(client, api_version).await {
                stored.kinds.learn_served(api_version, document);
            }
        }
        // A CustomResourceDefinition that is applied with its objects replaces the cluster's.
        manifests.iter().for_each(|it| stored.kinds.learn(it));
        Ok(stored)
    }

    async fn fetch_kind(
        &mut self,
        client: &Client,
        api_version: &str,
        kind: &str,
        manifests: &[&Value],
    ) -> Result<(), Error> {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let Some((plural, is_namespaced)) = discover(client, api_version, kind).await? else {
            output::note(format_args!(
                "the cluster does not serve {kind} of {api_version}, so each one counts as new"
            ));
            return Ok(());
        };
        if !is_namespaced {
            self.kinds.set_cluster_scoped(group, kind);
        }
        if group.contains('.') {
            let crds = Collection::new(
                "apiextensions.k8s.io",
                "v1",
                "CustomResourceDefinition",
                "customresourcedefinitions",
            );
            let learn = |crd| self.kinds.learn(&crd);
            match joiner_k8s_client::list(client, &crds.named(&format!("{plural}.{group}")), learn)
                .await
            {
                Err(error) if error.is_forbidden() => {}
                result => result?,
            }
        }
        for manifest in manifests {
            let Some(mut id) = self.kinds.id(manifest) else {
                continue;
            };
            let mut collection = Collection::new(group, version, kind, &plural).named(&id.name);
            if let Some(namespace) = &mut id.namespace {
                if json::namespace(manifest).is_empty() {
                    if self.searches && self.list(client, &collection).await? {
                        continue;
                    }
                    namespace.clone_from(&self.namespace);
                }
                collection = collection.in_namespace(namespace);
            }
            if !self.list(client, &collection).await? {
                self.refused.push(id);
            }
        }
        Ok(())
    }

    /// Keeps the objects of a collection. Returns whether they may be read.
    async fn list(&mut self, client: &Client, collection: &Collection) -> Result<bool, Error> {
        match joiner_k8s_client::list(client, collection, |it| self.objects.push(it)).await {
            Err(error) if error.is_forbidden() => Ok(false),
            // The name is invalid, so no such object exists.
            Err(error) if error.code() == Some(400) => Ok(true),
            result => result.map(|()| true),
        }
    }
}

/// Fetches the OpenAPI v3 document of an `apiVersion` that is served. An aggregated API may have
/// none.
async fn open_api(client: &Client, api_version: &str) -> Option<Value> {
    let (parent, version) = match api_version.split_once('/') {
        Some((group, version)) => (format!("/openapi/v3/apis/{group}"), version),
        None => ("/openapi/v3/api".to_owned(), api_version),
    };
    let request = Request::new(parent)
        .get(version, &GetParams::default())
        .ok()?;
    let fetched = in_time(client.request(request)).await;
    let tell = |error: &Error| {
        output::note(format_args!(
            "cannot read the schema of {api_version}, so unknown fields may show as changes: {error}"
        ))
    };
    fetched.inspect_err(tell).ok()
}

/// Asks the discovery API for a kind's plural name and whether it is namespaced. Returns `None` if
/// the kind is not served.
async fn discover(
    client: &Client,
    api_version: &str,
    kind: &str,
) -> Result<Option<(String, bool)>, Error> {
    if !api_version
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "./-".contains(c))
    {
        return Ok(None);
    }
    let listed = if api_version.contains('/') {
        in_time(client.list_api_group_resources(api_version)).await
    } else {
        in_time(client.list_core_api_resources(api_version)).await
    };
    let resources = match listed {
        Err(error) if error.is_not_served() => return Ok(None),
        listed => listed?.resources,
    };
    let own = resources
        .into_iter()
        .find(|resource| resource.kind == kind && !resource.name.contains('/'));
    Ok(own.map(|resource| (resource.name, resource.namespaced)))
}
