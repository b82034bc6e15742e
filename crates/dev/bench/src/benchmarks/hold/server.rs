//! A stand-in for the API server that can list, watch and take writes, at a size for which a real
//! one needs many cores.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use axum::body::{Body, Bytes};
use axum::extract::{Query, State};
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::fleet::PodTemplates;

const PAGE: usize = 500;

type Params = BTreeMap<String, String>;

/// The server's objects, and the history of their changes.
#[derive(Default)]
pub struct ServedObjects {
    /// The objects, by plural and then by name. Names are unique across namespaces.
    objects: BTreeMap<String, BTreeMap<String, Bytes>>,
    /// The pods are too many to keep, so each is written out when it is listed.
    pub pods: PodTemplates,
    /// Every change with its plural. A change's resource version is its position, counted from 1.
    log: Vec<(String, Bytes)>,
    versions: watch::Sender<()>,
    pub writes: usize,
    /// When each NodeClaim was created.
    pub claimed: Vec<Instant>,
}

impl ServedObjects {
    pub fn get(&self, plural: &str, name: &str) -> Option<Value> {
        serde_json::from_slice(self.objects.get(plural)?.get(name)?).ok()
    }

    /// Stores an object, and tells the watches.
    pub fn put(&mut self, plural: &str, mut object: Value) -> Value {
        let metadata = &mut object["metadata"];
        let version = self.log.len() + 1;
        metadata["resourceVersion"] = version.to_string().into();
        if metadata["uid"].is_null() {
            metadata["uid"] = format!("{version:036}").into();
            metadata["generation"] = 1.into();
            metadata["creationTimestamp"] = match self.versions.receiver_count() {
                0 => joiner_bench::karpenter::long_ago().into(),
                _ => json!(joiner_model::Timestamp::now()),
            };
        }
        let name = metadata["name"].as_str().unwrap_or_default().to_owned();
        let text = Bytes::from(object.to_string());
        self.objects
            .entry(plural.to_owned())
            .or_default()
            .insert(name, text.clone());
        self.log.push((plural.to_owned(), text));
        self.versions.send_replace(());
        object
    }

    fn list(&self, plural: &str, params: &Params) -> Vec<u8> {
        let token = params
            .get("continue")
            .and_then(|token| token.split_once('-'));
        let (version, start) = token.map_or((self.log.len().to_string(), 0), |(version, start)| {
            (
                version.to_owned(),
                start.parse().expect("this server's token"),
            )
        });
        let stored = self.objects.get(plural);
        let total = if plural == "pods" {
            self.pods.count()
        } else {
            stored.map_or(0, BTreeMap::len)
        };
        let end = total.min(start + PAGE);
        let metadata = json!({
            "resourceVersion": version,
            "continue": (end < total).then(|| format!("{version}-{end}")),
        });
        let mut page = format!(r#"{{"metadata":{metadata},"items":["#).into_bytes();
        let mut texts = stored.into_iter().flat_map(BTreeMap::values).skip(start);
        for position in start..end {
            page.extend_from_slice(if position > start { b"," } else { b"" });
            match plural {
                "pods" => self.pods.write(position, &mut page),
                _ => page.extend_from_slice(texts.next().expect("it was counted")),
            }
        }
        page.extend_from_slice(b"]}");
        page
    }

    /// Returns the events for a watch that has `seen` that many changes, and moves `seen` to the
    /// end.
    fn changes(&self, plural: &str, seen: &mut usize) -> Vec<u8> {
        let new = self.log[std::mem::replace(seen, self.log.len())..]
            .iter()
            .filter(|change| change.0 == plural);
        new.flat_map(|(_, text)| [br#"{"type":"MODIFIED","object":"#, &text[..], b"}\n"])
            .collect::<Vec<_>>()
            .concat()
    }

    fn write(
        &mut self,
        method: &Method,
        plural: &str,
        name: &str,
        mut body: Value,
    ) -> Option<Value> {
        self.writes += usize::from(plural != "leases");
        let object = match (method.as_str(), plural) {
            ("POST", "selfsubjectaccessreviews") => {
                return Some(json!({"spec": {}, "status": {"allowed": true}}));
            }
            ("POST", "events") => return Some(body),
            ("POST", "nodeclaims") => {
                self.claimed.push(Instant::now());
                body
            }
            ("POST" | "PUT", "leases") => {
                body["metadata"]["namespace"] = "default".into();
                body
            }
            ("PATCH", _) => {
                let mut object = self.get(plural, name)?;
                match serde_json::from_value::<json_patch::Patch>(body.clone()) {
                    Ok(steps) => json_patch::patch(&mut object, &steps).expect("the patch applies"),
                    Err(_) => json_patch::merge(&mut object, &body),
                }
                object
            }
            _ => panic!("a full cluster at rest needs no {method} of {plural} {name}"),
        };
        Some(self.put(plural, object))
    }
}

/// A shared handle to the store, which serves it over HTTP.
#[derive(Clone)]
pub struct ApiServer(Arc<Mutex<ServedObjects>>);

impl ApiServer {
    pub fn new(store: ServedObjects) -> Self {
        Self(Arc::new(Mutex::new(store)))
    }

    pub fn lock(&self) -> MutexGuard<'_, ServedObjects> {
        self.0.lock().expect("no request panics")
    }

    pub async fn serve(self, listener: tokio::net::TcpListener) {
        use axum::serve::ListenerExt;
        let listener = listener.tap_io(|stream| stream.set_nodelay(true).expect("a socket option"));
        axum::serve(
            listener,
            axum::Router::new().fallback(answer).with_state(self),
        )
        .await
        .expect("the server runs");
    }

    fn watch(self, plural: String, seen: usize) -> Body {
        let versions = self.lock().versions.subscribe();
        let next = |(server, plural, mut versions, mut seen): (
            Self,
            String,
            watch::Receiver<()>,
            usize,
        )| async move {
            loop {
                let lines = server.lock().changes(&plural, &mut seen);
                if !lines.is_empty() {
                    return Some((Ok::<_, Infallible>(lines), (server, plural, versions, seen)));
                }
                versions.changed().await.ok()?;
            }
        };
        Body::from_stream(futures::stream::unfold(
            (self, plural, versions, seen),
            next,
        ))
    }
}

/// Returns the plural and the name in an API path.
fn target(path: &str) -> (&str, &str) {
    let parts: Vec<_> = path
        .split('/')
        .skip(if path.starts_with("/api/") { 3 } else { 4 })
        .collect();
    let parts = if parts.len() > 2 && parts[0] == "namespaces" {
        &parts[2..]
    } else {
        &parts[..]
    };
    (parts.first().unwrap_or(&""), parts.get(1).unwrap_or(&""))
}

async fn answer(
    State(server): State<ApiServer>,
    method: Method,
    uri: Uri,
    Query(params): Query<Params>,
    body: Bytes,
) -> Response {
    let (plural, name) = target(uri.path());
    let object = match method {
        Method::GET if params.contains_key("watch") => {
            return server
                .watch(
                    plural.to_owned(),
                    params["resourceVersion"].parse().unwrap_or(0),
                )
                .into_response();
        }
        Method::GET if name.is_empty() => {
            return server.lock().list(plural, &params).into_response();
        }
        Method::GET => server.lock().get(plural, name),
        _ => server.lock().write(
            &method,
            plural,
            name,
            serde_json::from_slice(&body).unwrap_or_default(),
        ),
    };
    match object {
        Some(object) => object.to_string().into_response(),
        None => {
            let status =
                json!({"kind": "Status", "status": "Failure", "reason": "NotFound", "code": 404});
            (StatusCode::NOT_FOUND, status.to_string()).into_response()
        }
    }
}
