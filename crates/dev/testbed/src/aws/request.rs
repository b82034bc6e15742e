//! Requests and replies, in the query and JSON protocols alike.

use std::collections::BTreeMap;

use axum::http::request::Parts;
use serde_json::{Value, json};

use super::{Access, xml};

/// The tags of an AWS resource.
pub type Tags = BTreeMap<String, String>;

/// The parameters of the query protocol, with flat keys such as `Filter.1.Name`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Params(pub BTreeMap<String, String>);

impl Params {
    pub fn of(pairs: &[(&str, &str)]) -> Self {
        Self(
            pairs
                .iter()
                .map(|&(key, value)| (key.to_owned(), value.to_owned()))
                .collect(),
        )
    }

    /// Returns a parameter, or an empty string if it is absent.
    pub fn get(&self, key: &str) -> &str {
        self.0.get(key).map_or("", String::as_str)
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// Returns the parameters whose keys start with `prefix.`, with that taken off.
    pub fn under(&self, prefix: &str) -> Self {
        let prefix = format!("{prefix}.");
        let rest = |(key, value): (&String, &String)| {
            Some((key.strip_prefix(&prefix)?.to_owned(), value.clone()))
        };
        Self(self.0.range(prefix.clone()..).map_while(rest).collect())
    }

    /// Returns the values of `prefix.1`, `prefix.2` and so on.
    pub fn values(&self, prefix: &str) -> Vec<&str> {
        (1..)
            .map_while(|index| self.0.get(&format!("{prefix}.{index}")).map(String::as_str))
            .collect()
    }

    /// Returns the structures under `prefix.1`, `prefix.2` and so on.
    pub fn each(&self, prefix: &str) -> Vec<Self> {
        (1..)
            .map(|index| self.under(&format!("{prefix}.{index}")))
            .take_while(|one| !one.0.is_empty())
            .collect()
    }

    pub fn tags(&self, prefix: &str) -> Tags {
        self.each(prefix)
            .iter()
            .map(|tag| (tag.get("Key").to_owned(), tag.get("Value").to_owned()))
            .collect()
    }

    /// Returns the tags that the request asks for, by resource type.
    pub fn tag_specifications(&self) -> BTreeMap<String, Tags> {
        self.each("TagSpecification")
            .iter()
            .map(|one| (one.get("ResourceType").to_owned(), one.tags("Tag")))
            .collect()
    }
}

/// A request to AWS, as the stand-in records it.
#[derive(Debug, Clone, Default)]
pub struct Request {
    /// The action as IAM names it, such as `ec2:CreateFleet`.
    pub action: String,
    /// The region that the request was signed for.
    pub region: String,
    pub path: String,
    /// The parameters of a request in the query protocol.
    pub params: Params,
    /// The body of a JSON request.
    pub json: Value,
    /// What IAM would have to allow.
    pub accesses: Vec<Access>,
    /// The error code that the request was answered with, if any.
    pub error: Option<String>,
}

impl Request {
    pub(super) fn parse(head: &Parts, body: &[u8]) -> Self {
        let header = |name| {
            head.headers
                .get(name)
                .and_then(|value| value.to_str().ok())
                .unwrap_or_default()
        };
        let scope: Vec<_> = header("authorization").split('/').collect();
        let region = scope.get(2).copied().unwrap_or_default();
        let service = scope.get(3).copied().unwrap_or_default();
        let is_query = header("content-type").contains("x-www-form-urlencoded");
        let params = Params(
            form_urlencoded::parse(if is_query { body } else { &[] })
                .into_owned()
                .collect(),
        );
        let path = head.uri.path();
        let name = match (
            service,
            head.method.as_str(),
            path.split('/').collect::<Vec<_>>().as_slice(),
        ) {
            _ if is_query => params.get("Action").to_owned(),
            ("eks", "GET", ["", "clusters", _]) => "DescribeCluster".to_owned(),
            ("arc-zonal-shift", "GET", ["", "managedresources", _]) => {
                "GetManagedResource".to_owned()
            }
            (_, method, segments) => match header("x-amz-target").rsplit_once('.') {
                Some((_, name)) => name.to_owned(),
                None => super::eks::action(method, segments)
                    .unwrap_or_else(|| format!("{method} {path}")),
            },
        };
        let json = serde_json::from_slice(body).unwrap_or_default();
        let action = format!("{service}:{name}");
        let region = region.to_owned();
        let path = path.to_owned();
        Self {
            action,
            region,
            path,
            params,
            json,
            ..Self::default()
        }
    }

    pub fn service(&self) -> &str {
        self.action.split_once(':').unwrap_or_default().0
    }

    /// Returns the action without its service.
    pub fn name(&self) -> &str {
        self.action.split_once(':').unwrap_or_default().1
    }

    pub fn is_dry_run(&self) -> bool {
        self.params.get("DryRun") == "true"
    }
}

/// An answer of the stand-in, before it is encoded for the request's protocol.
#[derive(Debug, Clone, PartialEq)]
pub enum Reply {
    /// The content of `<ActionResponse>`. Arrays become `item`s.
    Xml(Value),
    Json(Value),
    /// An error, which is encoded as the request's service encodes errors.
    Error {
        status: u16,
        code: String,
        message: String,
    },
    Raw {
        status: u16,
        headers: Vec<(String, String)>,
        body: String,
    },
}

impl Reply {
    pub fn error(status: u16, code: &str, message: impl Into<String>) -> Self {
        Self::Error {
            status,
            code: code.to_owned(),
            message: message.into(),
        }
    }

    pub fn denied(request: &Request) -> Self {
        let code = if request.service() == "ec2" {
            "UnauthorizedOperation"
        } else {
            "AccessDeniedException"
        };
        Self::error(
            403,
            code,
            format!("You are not authorized to perform {}.", request.action),
        )
    }

    pub fn throttled(request: &Request) -> Self {
        match request.service() {
            "ec2" => Self::error(503, "RequestLimitExceeded", "Request limit exceeded."),
            _ => Self::error(400, "ThrottlingException", "Rate exceeded"),
        }
    }

    /// Returns the HTTP status, headers and body.
    pub(super) fn encode(self, request: &Request) -> (u16, Vec<(String, String)>, String) {
        let typed = |kind: &str| vec![("content-type".to_owned(), kind.to_owned())];
        match self {
            Self::Raw {
                status,
                headers,
                body,
            } => (status, headers, body),
            Self::Xml(value) => (
                200,
                typed("text/xml"),
                xml::write(&format!("{}Response", request.name()), &value),
            ),
            Self::Json(value) => (200, typed("application/json"), value.to_string()),
            Self::Error {
                status,
                code,
                message,
            } => {
                let error = json!({"Error": {"Code": code, "Message": message}});
                match request.service() {
                    "ec2" => (
                        status,
                        typed("text/xml"),
                        xml::write("Response", &json!({"Errors": error})),
                    ),
                    _ if request.params.has("Action") => (
                        status,
                        typed("text/xml"),
                        xml::write("ErrorResponse", &error),
                    ),
                    _ => (
                        status,
                        typed("application/json"),
                        json!({"__type": code, "message": message}).to_string(),
                    ),
                }
            }
        }
    }
}

pub(super) fn invalid<T>(code: &str, message: impl Into<String>) -> Result<T, Reply> {
    Err(Reply::error(400, code, message))
}
