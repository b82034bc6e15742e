//! What a booting instance talks to: a stand-in for instance metadata, and a proxy for CloudWatch
//! Logs that checks each signature.

use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use axum::body::{Bytes, to_bytes};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::request::Parts;
use k8s_openapi::jiff::civil::DateTime;
use k8s_openapi::jiff::tz::TimeZone;
use serde_json::{Value, json};

use crate::Loopback;

const REGION: &str = "us-east-1";
const METADATA_TOKEN: &str = "AQAEAMetadata+Token==";
const KEYS: [&str; 3] = [
    "ASIAEXAMPLE",
    "made/up+secret/for/tests",
    "made/up+session/token==",
];

/// A call to CloudWatch Logs that the instance has made.
#[derive(Debug, Clone)]
pub struct Call {
    pub action: String,
    pub body: Value,
    /// Whether the signature is the one that the AWS SDK's signer gives.
    pub signed: bool,
}

/// The loopback server for both services, and the calls that it has seen.
pub(super) struct InstanceServices {
    pub server: Loopback,
    pub calls: Arc<Mutex<Vec<Call>>>,
}

impl InstanceServices {
    pub fn start(instance_id: &str, upstream: &str) -> Self {
        let calls = Arc::<Mutex<Vec<Call>>>::default();
        let shared = (instance_id.to_owned(), upstream.to_owned(), calls.clone());
        let router = axum::Router::new().fallback(async move |request: Request| {
            let (head, body) = request.into_parts();
            let (instance_id, upstream, calls) = &shared;
            match head.uri.path().strip_prefix("/latest/") {
                Some(path) => metadata(&head, path, instance_id),
                None => {
                    logs(
                        head,
                        to_bytes(body, usize::MAX).await.unwrap_or_default(),
                        upstream,
                        calls,
                    )
                    .await
                }
            }
        });
        Self {
            server: Loopback::serve(router),
            calls,
        }
    }
}

fn header<'a>(head: &'a Parts, name: &str) -> &'a str {
    head.headers
        .get(name)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
}

/// Answers as the instance metadata service does when it requires IMDSv2.
fn metadata(head: &Parts, path: &str, instance_id: &str) -> (StatusCode, String) {
    let [key, secret, token] = KEYS;
    let keys =
        json!({"Code": "Success", "AccessKeyId": key, "SecretAccessKey": secret, "Token": token});
    let text = match (head.method.as_str(), path) {
        ("PUT", "api/token")
            if !header(head, "x-aws-ec2-metadata-token-ttl-seconds").is_empty() =>
        {
            METADATA_TOKEN
        }
        _ if header(head, "x-aws-ec2-metadata-token") != METADATA_TOKEN => {
            return (StatusCode::UNAUTHORIZED, String::new());
        }
        ("GET", "meta-data/instance-id") => instance_id,
        ("GET", "meta-data/placement/region") => REGION,
        ("GET", "meta-data/iam/security-credentials/") => "node",
        ("GET", "meta-data/iam/security-credentials/node") => {
            &format!("{keys:#}").replace("\":", "\" :")
        }
        _ => return (StatusCode::NOT_FOUND, String::new()),
    };
    (StatusCode::OK, text.to_owned())
}

async fn logs(
    mut head: Parts,
    body: Bytes,
    upstream: &str,
    calls: &Mutex<Vec<Call>>,
) -> (StatusCode, String) {
    let action = header(&head, "x-amz-target")
        .trim_start_matches("Logs_20140328.")
        .to_owned();
    let signed = is_signed(&head, &body) == Some(true);
    calls.lock().expect("no call panics").push(Call {
        action,
        body: serde_json::from_slice(&body).unwrap_or_default(),
        signed,
    });
    if !signed {
        return (
            StatusCode::BAD_REQUEST,
            json!({"__type": "InvalidSignatureException"}).to_string(),
        );
    }
    head.headers.remove("host");
    head.headers.remove("expect");
    let client = reqwest::Client::builder()
        .no_proxy()
        .build()
        .expect("a client");
    match client
        .post(upstream)
        .headers(head.headers)
        .body(body)
        .send()
        .await
    {
        Ok(answer) => (answer.status(), answer.text().await.unwrap_or_default()),
        Err(error) => (StatusCode::BAD_GATEWAY, error.to_string()),
    }
}

fn is_signed(head: &Parts, body: &[u8]) -> Option<bool> {
    let authorization = header(head, "authorization");
    let names = authorization
        .split_once("SignedHeaders=")?
        .1
        .split(',')
        .next()?;
    let time = DateTime::strptime("%Y%m%dT%H%M%SZ", header(head, "x-amz-date")).ok()?;
    let time = SystemTime::from(TimeZone::UTC.to_timestamp(time).ok()?);
    let identity =
        Credentials::new(KEYS[0], KEYS[1], Some(KEYS[2].to_owned()), None, "test").into();
    let params = SigningParams::builder()
        .identity(&identity)
        .region(REGION)
        .name("logs")
        .time(time);
    let params = params
        .settings(SigningSettings::default())
        .build()
        .ok()?
        .into();
    let url = format!("http://{}{}", header(head, "host"), head.uri);
    let headers = names.split(';').map(|name| (name, header(head, name)));
    let request = SignableRequest::new(
        head.method.as_str(),
        url,
        headers,
        SignableBody::Bytes(body),
    )
    .ok()?;
    let (instructions, _) = sign(request, &params).ok()?.into_parts();
    let is_same = instructions
        .headers()
        .all(|(name, value)| header(head, name) == value);
    Some(
        is_same
            && names.contains("x-amz-target")
            && time.elapsed().is_ok_and(|age| age.as_secs() < 300),
    )
}
