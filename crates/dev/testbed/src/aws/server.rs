//! Handles one request: it is recorded, perhaps hit by a fault, checked against EC2's limits, and
//! then answered here or by moto.

use std::sync::{Arc, Mutex, MutexGuard};

use axum::body::{Body, to_bytes};
use axum::http::Response;
use axum::http::request::Parts;
use bytes::Bytes;
use joiner_apimachinery::json::text;

use super::access::{InstanceProfiles, accesses};
use super::account::{self, CLUSTER};
use super::ec2::Ec2;
use super::limits::{self, RequestRates};
use super::{Fault, Reply, Request};

/// A test's hook, which may return a fault for a request.
pub(super) type Interceptor = Box<dyn FnMut(&Request) -> Option<Fault> + Send>;

/// Everything that the stand-in knows.
#[derive(Default)]
pub(super) struct AccountState {
    pub ec2: Ec2,
    pub eks: super::eks::EksResources,
    pub rates: RequestRates,
    pub price_factor: f64,
    pub backdated: bool,
    pub interceptors: Vec<Interceptor>,
    pub log: Vec<Request>,
    pub over_rate: usize,
    pub profiles: InstanceProfiles,
}

/// The state, shared between the server's threads and the test.
#[derive(Clone)]
pub(super) struct SharedAccount(pub Arc<Mutex<AccountState>>);

impl SharedAccount {
    pub fn lock(&self) -> MutexGuard<'_, AccountState> {
        self.0.lock().expect("no request panics")
    }

    /// Answers a request. Like AWS, it finishes one whose sender has gone.
    pub async fn serve(self, request: axum::extract::Request) -> Response<Body> {
        let (head, body) = request.into_parts();
        let Ok(body) = to_bytes(body, usize::MAX).await else {
            return Response::default();
        };
        tokio::task::spawn_blocking(move || self.respond(&head, body))
            .await
            .expect("no request panics")
    }

    fn respond(&self, head: &Parts, body: Bytes) -> Response<Body> {
        let mut request = Request::parse(head, &body);
        let mut state = self.lock();
        let AccountState {
            ec2,
            profiles,
            interceptors,
            ..
        } = &mut *state;
        request.accesses = accesses(&request, ec2, profiles);
        let fault = interceptors
            .iter_mut()
            .find_map(|interceptor| interceptor(&request));
        let own = match &fault {
            _ if request.service() == "ec2" && !state.rates.admits(request.name()) => {
                state.over_rate += 1;
                Some(Reply::throttled(&request))
            }
            Some(Fault::Answer(reply)) => Some(reply.clone()),
            _ => state.answer(&request),
        };
        if let Some(Reply::Error { code, .. }) = &own {
            request.error = Some(code.clone());
        }
        state.log.push(request.clone());
        let moto = state.ec2.moto.clone();
        let backdated = state.backdated;
        // A long poll must not hold up other requests.
        drop(state);
        let mut reply = own.unwrap_or_else(|| forward(moto, head, body));
        if fault == Some(Fault::LoseAnswer) {
            reply = Reply::Raw {
                status: 504,
                headers: Vec::new(),
                body: String::new(),
            };
        }
        let (status, headers, body) = reply.encode(&request);
        let response = headers.into_iter().fold(
            Response::builder().status(status),
            |response, (name, value)| response.header(name, value),
        );
        response
            .body(if backdated { backdate(&body) } else { body }.into())
            .expect("a valid response")
    }
}

impl AccountState {
    /// Answers a request, or returns `None` to leave it to moto.
    fn answer(&mut self, request: &Request) -> Option<Reply> {
        let parameter = text(&request.json["Name"]);
        match request.action.as_str() {
            _ if request.service() == "ec2" => Some(
                limits::check(request)
                    .and_then(|()| self.ec2.answer(request))
                    .map_or_else(|error| error, Reply::Xml),
            ),
            "pricing:GetProducts" => Some(account::products(
                request,
                &self.ec2.region,
                self.price_factor,
            )),
            "ssm:GetParameter" if parameter.starts_with("/aws/") => {
                Some(account::public_parameter(parameter))
            }
            "eks:DescribeCluster" if request.path == format!("/clusters/{CLUSTER}") => Some(
                Reply::Json(serde_json::json!({"cluster": self.ec2.eks_cluster})),
            ),
            "eks:DescribeCluster" => Some(Reply::error(
                404,
                "ResourceNotFoundException",
                "No cluster found.",
            )),
            _ => self.eks.answer(request),
        }
    }
}

fn forward(moto: Option<String>, head: &Parts, body: Bytes) -> Reply {
    let Some(endpoint) = moto else {
        return Reply::error(400, "InvalidAction", "this action needs moto");
    };
    let exchange = || {
        let client = reqwest::blocking::Client::builder()
            .no_proxy()
            .timeout(None)
            .build()?;
        let mut headers = head.headers.clone();
        headers.remove("host");
        let response = client
            .request(head.method.clone(), format!("{endpoint}{}", head.uri))
            .headers(headers)
            .body(body)
            .send()?;
        let is_kept = |name: &str| name == "content-type" || name.starts_with("x-amz");
        let headers = (response
            .headers()
            .iter()
            .filter(|(name, _)| is_kept(name.as_str())))
        .map(|(name, value)| {
            (
                name.to_string(),
                value.to_str().unwrap_or_default().to_owned(),
            )
        })
        .collect();
        reqwest::Result::Ok(Reply::Raw {
            status: response.status().as_u16(),
            headers,
            body: response.text()?,
        })
    };
    exchange().unwrap_or_else(|error| Reply::error(502, "BadGateway", error.to_string()))
}

/// Moves the times at which things were made back by a century.
fn backdate(body: &str) -> String {
    let elements = ["createTime", "CreateDate", "launchTime"];
    elements.iter().fold(body.to_owned(), |body, name| {
        body.replace(&format!("<{name}>20"), &format!("<{name}>19"))
    })
}
