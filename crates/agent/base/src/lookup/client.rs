//! Sends a node agent's requests to the cluster agent.
//!
//! A HostProcess pod on Windows has no cluster DNS, and the node's own network may not reach a
//! Service's IP. So a URL that names a Service can be resolved through the API server instead, to
//! one of the Service's ready endpoints.

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Context as _;
use joiner_k8s_client::json::{items, text};
use joiner_k8s_client::{Client, Collection};
use reqwest::Url;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sync::lock;

/// A client of the cluster agent.
pub struct ClusterAgentClient {
    url: Url,
    http: reqwest::Client,
    kubernetes: Option<Client>,
    has_cluster_dns: bool,
    /// The URL of the endpoint that the API server named. It is kept until a request to it fails.
    endpoint: Mutex<Option<Url>>,
}

impl ClusterAgentClient {
    /// Without `has_cluster_dns` the API server is asked first, and with it only when the URL
    /// cannot be connected to.
    pub fn new(
        url: Url,
        kubernetes: Option<Client>,
        has_cluster_dns: bool,
    ) -> anyhow::Result<Self> {
        // Each component has a runtime of its own, so they share no connection.
        let mut http = reqwest::Client::builder()
            .user_agent(crate::aws::USER_AGENT)
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .pool_max_idle_per_host(0);
        if url.scheme() == "http" {
            http = http.tls_certs_only([]);
        }
        Ok(Self {
            url,
            http: http.build()?,
            kubernetes,
            has_cluster_dns,
            endpoint: Mutex::default(),
        })
    }

    /// Posts a question to one of the routes of [`crate::lookup`].
    pub async fn ask<Answer: DeserializeOwned>(
        &self,
        route: &str,
        question: &impl Serialize,
        within: Duration,
    ) -> anyhow::Result<Answer> {
        let exchange = async { anyhow::Ok(self.send(route, question).await?.json().await?) };
        let answer = tokio::time::timeout(within, exchange).await;
        answer
            .context("no answer in time")
            .flatten()
            .inspect_err(|_| *lock(&self.endpoint) = None)
    }

    async fn send(
        &self,
        route: &str,
        question: &impl Serialize,
    ) -> anyhow::Result<reqwest::Response> {
        let post = |base: &Url| {
            let mut url = base.clone();
            url.set_path(route);
            let sent = self.http.post(url).json(question).send();
            async { sent.await?.error_for_status() }
        };
        let known = lock(&self.endpoint).clone();
        if let Some(endpoint) = known {
            return Ok(post(&endpoint).await?);
        }
        let Some((client, service)) = self.kubernetes.as_ref().zip(service_of(&self.url)) else {
            return Ok(post(&self.url).await?);
        };
        let endpoint = if self.has_cluster_dns {
            match post(&self.url).await {
                // A node with DNS need not have the rights to read endpoints, so its own error says
                // more.
                Err(error) if error.is_connect() => {
                    self.locate(client, service).await.map_err(|_| error)?
                }
                outcome => return Ok(outcome?),
            }
        } else {
            self.locate(client, service).await?
        };
        *lock(&self.endpoint) = Some(endpoint.clone());
        Ok(post(&endpoint).await?)
    }

    /// Returns the URL of one of the Service's ready endpoints, chosen at random to spread the nodes
    /// over the replicas.
    async fn locate(
        &self,
        client: &Client,
        (name, namespace): (&str, &str),
    ) -> anyhow::Result<Url> {
        let number = self.url.port_or_known_default().unwrap_or_default();
        let service = Collection::new("", "v1", "Service", "services");
        let mut port_name = None;
        joiner_k8s_client::list(
            client,
            &service.in_namespace(namespace).named(name),
            |service| {
                let port = items(&service["spec"]["ports"]).find(|port| port["port"] == number);
                port_name = port.map(|port| text(&port["name"]).to_owned());
            },
        )
        .await?;
        let port_name = port_name.with_context(|| {
            format!("there is no Service {namespace}/{name} with port {number}")
        })?;
        let slices = Collection::new("discovery.k8s.io", "v1", "EndpointSlice", "endpointslices")
            .in_namespace(namespace)
            .with_labels(&format!("kubernetes.io/service-name={name}"));
        let mut ready = Vec::new();
        joiner_k8s_client::list(client, &slices, |slice| {
            let port = items(&slice["ports"]).find(|port| text(&port["name"]) == port_name);
            let address = |endpoint: &serde_json::Value| {
                let ip = text(&endpoint["addresses"][0]).parse().ok()?;
                Some(SocketAddr::new(
                    ip,
                    port?["port"].as_u64()?.try_into().ok()?,
                ))
            };
            let endpoints = items(&slice["endpoints"]);
            let endpoints = endpoints.filter(|one| one["conditions"]["ready"] != false);
            ready.extend(endpoints.filter_map(address));
        })
        .await?;
        let random = RandomState::new();
        let address = ready
            .into_iter()
            .min_by_key(|address| random.hash_one(address))
            .with_context(|| format!("the Service {namespace}/{name} has no ready endpoint"))?;
        Ok(Url::parse(&format!("http://{address}"))?)
    }
}

/// Returns the Service and namespace of a URL such as `http://NAME.NAMESPACE.svc:2021`. HTTPS is
/// left out, because a certificate would not name an endpoint's address.
fn service_of(url: &Url) -> Option<(&str, &str)> {
    let mut labels = url.domain()?.split('.');
    let service = (labels.next()?, labels.next()?);
    (labels.next()? == "svc" && url.scheme() == "http").then_some(service)
}
