//! Serves the access entries and Pod Identity associations of the cluster [`CLUSTER`], which moto
//! lacks.

use std::collections::BTreeMap;

use joiner_apimachinery::json::text;
use serde_json::{Value, json};

use super::account::CLUSTER;
use super::{Reply, Request};

/// Returns the name of the action that a method and the segments of a path stand for.
pub(super) fn action(method: &str, segments: &[&str]) -> Option<String> {
    if let ("POST", ["", "tags", _]) = (method, segments) {
        return Some("TagResource".to_owned());
    }
    let (["", "clusters", _, collection], id) = segments.split_at_checked(4)? else {
        return None;
    };
    let kinds = [
        ("access-entries", "AccessEntry"),
        ("pod-identity-associations", "PodIdentityAssociation"),
    ];
    let (_, kind) = kinds.into_iter().find(|(name, _)| name == collection)?;
    match (method, id) {
        ("POST", []) => Some(format!("Create{kind}")),
        ("GET", []) if kind == "PodIdentityAssociation" => Some(format!("List{kind}s")),
        ("GET", [_]) => Some(format!("Describe{kind}")),
        ("DELETE", [_]) => Some(format!("Delete{kind}")),
        _ => None,
    }
}

/// The access entries and Pod Identity associations that exist.
#[derive(Default)]
pub(super) struct EksResources {
    /// The resources, by the JSON key under which EKS returns that kind and by id.
    stored: BTreeMap<(&'static str, String), Value>,
}

impl EksResources {
    pub fn all(&self) -> Vec<Value> {
        self.stored.values().cloned().collect()
    }

    pub fn put_access_entry(&mut self, arn: &str, kind: &str) {
        let now = k8s_openapi::jiff::Timestamp::now().as_second();
        self.stored.insert(
            ("accessEntry", arn.to_owned()),
            json!({"principalArn": arn, "type": kind, "createdAt": now}),
        );
    }

    pub fn answer(&mut self, request: &Request) -> Option<Reply> {
        let name = request.name();
        if (request.service(), name) == ("eks", "TagResource") {
            return self.tag(request);
        }
        let kinds = [
            ("AccessEntry", "accessEntry"),
            ("PodIdentity", "association"),
        ];
        let (_, kind) = kinds
            .into_iter()
            .find(|(part, _)| request.service() == "eks" && name.contains(part))?;
        let missing = || Reply::error(404, "ResourceNotFoundException", "It could not be found.");
        let Some(rest) = request.path.strip_prefix(&format!("/clusters/{CLUSTER}/")) else {
            return Some(missing());
        };
        let id = rest
            .split_once('/')
            .and_then(|(_, id)| form_urlencoded::parse(id.as_bytes()).next());
        let key = (kind, id.map(|(id, _)| id.into_owned()).unwrap_or_default());
        let found = |item: Option<Value>| {
            item.map_or_else(missing, |item| Reply::Json(json!({kind: item})))
        };
        Some(match name {
            _ if name.starts_with("Create") => self.create(kind, request.json.clone()),
            _ if name.starts_with("Describe") => found(self.stored.get(&key).cloned()),
            _ if name.starts_with("Delete") => found(self.stored.remove(&key)),
            _ => {
                let ids = self.stored.keys().filter(|(stored, _)| *stored == kind);
                Reply::Json(json!({
                    "associations": ids.map(
                        |(_, id)| json!({"associationId": id})
                    ).collect::<Vec<_>>(),
                }))
            }
        })
    }

    fn tag(&mut self, request: &Request) -> Option<Reply> {
        let encoded = request.path.strip_prefix("/tags/")?;
        let (arn, _) = form_urlencoded::parse(encoded.as_bytes()).next()?;
        let (_, item) = (self.stored.iter_mut())
            .find(|((kind, _), item)| item[format!("{kind}Arn")] == *arn)?;
        for (key, value) in request.json["tags"].as_object()? {
            item["tags"][key] = value.clone();
        }
        Some(Reply::Json(json!({})))
    }

    fn create(&mut self, kind: &'static str, mut item: Value) -> Reply {
        let id = match item["principalArn"].as_str() {
            Some(arn) => arn.to_owned(),
            None => format!(
                "a-{}.{}",
                text(&item["namespace"]),
                text(&item["serviceAccount"])
            ),
        };
        item["associationId"] = json!(id);
        item[format!("{kind}Arn")] = json!(format!("arn:aws:eks:::{kind}/{CLUSTER}/{id}"));
        match self.stored.entry((kind, id)).or_insert(item.clone()) {
            // A request counts as a repeat only if it is identical, including its client token.
            first if *first == item => Reply::Json(json!({kind: item})),
            _ => Reply::error(
                409,
                "ResourceInUseException",
                "It is already in use on this cluster.",
            ),
        }
    }
}
