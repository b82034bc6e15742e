//! Reads the old side of a diff from the cluster. The cluster is only listed, never written to.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use joiner_k8s_client::{Client, Collection, Error, in_time};
use joiner_preview::diff::{DiffKey, KindRegistry, is_cluster_managed};
use serde_json::Value;

use super::Args;
use super::sides::{self, DiffInput, ObjectsById};
use crate::exit::ExternalFailure;
use crate::output;

pub fn sides(args: &Args) -> Result<DiffInput> {
    let to = args.read(&args.to)?;
    ensure!(!to.objects.is_empty(), "--to holds no Kubernetes object");
    let manifests: Vec<_> = to
        .objects
        .into_iter()
        .filter(|object| !is_cluster_managed(object))
        .collect();
    let LiveObjects {
        kinds,
        objects: old,
        refused,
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
            LiveObjects::fetch(&client, args.kinds(&manifests), &manifests)
                .await
                .context(ExternalFailure::KUBERNETES)
        })?;
    let mut new = sides::by_id(&kinds, manifests);
    for id in &refused {
        output::warn(format_args!(
            "not allowed to read {id}, so it is not compared"
        ));
        new.remove(id);
    }
    let changes = sides::apply(&kinds, &old, &mut new);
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
    sides::show("warning", &before.errors);
    let not_compared = refused.iter().map(DiffKey::to_string).collect();
    Ok(DiffInput {
        changes,
        not_compared,
        before,
        after,
        is_complete: to.contents.errors.is_empty(),
    })
}

/// The versions that the cluster has stored of the objects in `--to`.
struct LiveObjects {
    kinds: KindRegistry,
    objects: ObjectsById,
    refused: Vec<DiffKey>,
}

impl LiveObjects {
    async fn fetch(
        client: &Client,
        kinds: KindRegistry,
        manifests: &[Value],
    ) -> Result<Self, Error> {
        let mut by_kind = BTreeMap::<_, Vec<_>>::new();
        for manifest in manifests {
            let kind = manifest["apiVersion"]
                .as_str()
                .zip(manifest["kind"].as_str());
            kind.into_iter()
                .for_each(|kind| by_kind.entry(kind).or_default().push(manifest));
        }
        let mut stored = Self {
            kinds,
            objects: ObjectsById::new(),
            refused: Vec::new(),
        };
        for ((api_version, kind), manifests) in by_kind {
            stored
                .fetch_kind(client, api_version, kind, &manifests)
                .await?;
        }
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
        for id in manifests
            .iter()
            .filter_map(|manifest| self.kinds.id(manifest))
        {
            let mut collection = Collection::new(group, version, kind, &plural).named(&id.name);
            if let Some(namespace) = &id.namespace {
                collection = collection.in_namespace(namespace);
            }
            let keep = |object| {
                self.objects.insert(id.clone(), object);
            };
            match joiner_k8s_client::list(client, &collection, keep).await {
                Err(error) if error.is_forbidden() => self.refused.push(id),
                // The name is invalid, so no such object exists.
                Err(error) if error.code() == Some(400) => {}
                result => result?,
            }
        }
        Ok(())
    }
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
