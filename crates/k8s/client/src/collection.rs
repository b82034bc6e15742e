//! Lists and watches objects as plain JSON, so that one object that does not fit a type cannot fail
//! the whole list.

use std::borrow::Cow;

use futures::{Stream, StreamExt};
use kube::api::{ApiResource, ListParams, ObjectMeta};
use kube::core::{DynamicResourceScope, GroupVersionKind};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::{Error, in_time};

const PAGE_SIZE: u32 = 500;

/// Says which objects to list or watch: a kind, with an optional namespace and selectors.
#[derive(Debug, Clone)]
pub struct Collection {
    resource: ApiResource,
    namespace: Option<String>,
    fields: Option<String>,
    labels: Option<String>,
}

impl Collection {
    /// The core group is `""`.
    pub fn new(group: &str, version: &str, kind: &str, plural: &str) -> Self {
        let resource =
            ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind), plural);
        Self {
            resource,
            namespace: None,
            fields: None,
            labels: None,
        }
    }

    pub fn in_namespace(self, namespace: &str) -> Self {
        Self {
            namespace: Some(namespace.to_owned()),
            ..self
        }
    }

    pub fn named(self, name: &str) -> Self {
        self.with_fields(&format!("metadata.name={name}"))
    }

    pub fn with_fields(self, selector: &str) -> Self {
        Self {
            fields: Some(selector.to_owned()),
            ..self
        }
    }

    pub fn with_labels(self, selector: &str) -> Self {
        Self {
            labels: Some(selector.to_owned()),
            ..self
        }
    }

    /// Returns a builder of requests, such as patches, for these objects.
    pub fn requests(&self) -> kube::core::Request {
        kube::core::Request::new(Unparsed::url_path(
            &self.resource,
            self.namespace.as_deref(),
        ))
    }

    fn api(&self, client: Client) -> Api<Unparsed> {
        match &self.namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &self.resource),
            None => Api::all_with(client, &self.resource),
        }
    }

    /// Parses an object and adds its kind, which the items of a list lack.
    fn parse(&self, object: &Unparsed) -> Option<Value> {
        match serde_json::from_str::<serde_json::Map<_, _>>(object.json.get()) {
            Ok(mut fields) => {
                fields.insert(
                    "apiVersion".into(),
                    self.resource.api_version.as_str().into(),
                );
                fields.insert("kind".into(), self.resource.kind.as_str().into());
                Some(fields.into())
            }
            Err(error) => {
                let kind = &self.resource.kind;
                let ObjectMeta {
                    namespace, name, ..
                } = &object.meta;
                tracing::warn!(
                    kind,
                    namespace,
                    name,
                    %error,
                    "skipped an object that cannot be read"
                );
                None
            }
        }
    }
}

/// Passes every object to `each`. Only one page is in memory at a time.
pub async fn list(
    client: &Client,
    collection: &Collection,
    mut each: impl FnMut(Value),
) -> Result<(), Error> {
    let api = collection.api(client.clone());
    let mut params = ListParams::default().limit(PAGE_SIZE);
    params.field_selector = collection.fields.clone();
    params.label_selector = collection.labels.clone();
    loop {
        let page = in_time(api.list(&params)).await?;
        page.items
            .iter()
            .filter_map(|object| collection.parse(object))
            .for_each(&mut each);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(());
        }
    }
}

/// One event of a [`watch`]. A [`crate::Store`] turns these into the current set of objects.
#[derive(Debug, Clone, PartialEq)]
pub enum Change {
    /// A list has begun. Objects that are not applied again before `ListDone` are gone. A list that
    /// fails starts over.
    ListStarted,
    ListDone,
    Applied(Value),
    /// The object was deleted, and this was its last state.
    Deleted(Value),
    /// A request failed. The watch goes on after a pause.
    Failed(Error),
}

/// Lists in pages and then watches, and lists again whenever the watch has fallen behind. The
/// stream never ends.
pub fn watch(client: Client, collection: Collection) -> impl Stream<Item = Change> + Send {
    let mut config = watcher::Config::default().page_size(PAGE_SIZE);
    config.field_selector = collection.fields.clone();
    config.label_selector = collection.labels.clone();
    let events = watcher(collection.api(client), config).default_backoff();
    events.filter_map(move |event| {
        std::future::ready(match event {
            Ok(watcher::Event::Init) => Some(Change::ListStarted),
            Ok(watcher::Event::InitDone) => Some(Change::ListDone),
            Ok(watcher::Event::InitApply(object) | watcher::Event::Apply(object)) => {
                collection.parse(&object).map(Change::Applied)
            }
            Ok(watcher::Event::Delete(object)) => collection.parse(&object).map(Change::Deleted),
            Err(error) => failure(error).map(Change::Failed),
        })
    })
}

fn failure(error: watcher::Error) -> Option<Error> {
    use watcher::Error::{
        InitialListFailed, NoResourceVersion, WatchError, WatchFailed, WatchStartFailed,
    };
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => {
            Some(error.into())
        }
        // 410 Gone means that the watch has fallen behind. That is routine, and a relist follows.
        WatchError(status) if status.code == 410 => None,
        WatchError(status) => Some(kube::Error::Api(status).into()),
        NoResourceVersion => Some(Error::NoAnswer(error.to_string())),
    }
}

/// An object's JSON text, with the few metadata fields that kube's watcher needs.
#[derive(Debug, Clone)]
struct Unparsed {
    meta: ObjectMeta,
    json: Box<RawValue>,
}

impl<'de> Deserialize<'de> for Unparsed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Head {
            metadata: Identity,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Identity {
            namespace: Option<String>,
            name: Option<String>,
            resource_version: Option<String>,
        }
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let head: Head = serde_json::from_str(json.get()).map_err(serde::de::Error::custom)?;
        let Identity {
            namespace,
            name,
            resource_version,
        } = head.metadata;
        Ok(Self {
            meta: ObjectMeta {
                namespace,
                name,
                resource_version,
                ..Default::default()
            },
            json,
        })
    }
}

impl Resource for Unparsed {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.meta
    }
}
