//! Fetches what a node's metrics need from Kubernetes: its own Node, and the Services of its pods.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use joiner_agent_base::context::AgentContext;
use joiner_agent_base::lookup::{self, ClusterAgentClient, MAX_ADDRESSES, SERVICES_ROUTE};
use joiner_agent_base::pod::LocalPod;
use joiner_k8s_client::{Client, in_time};
use serde::de::DeserializeOwned;

const LOOKUP_TOPIC: &str = "the pods' Services";
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Reads one JSON document from the API server or the kubelet.
pub async fn get<T: DeserializeOwned>(client: &Client, path: &str) -> anyhow::Result<T> {
    Ok(in_time(client.request(http::Request::get(path).body(Vec::new())?)).await?)
}

/// Reads this agent's Node. Every node asks every minute, so the API server's cache answers.
pub async fn node(context: &AgentContext) -> Option<serde_json::Value> {
    const TOPIC: &str = "this Node";
    let path = format!("/api/v1/nodes/{}?resourceVersion=0", context.host.node);
    let node = get(context.kubernetes.as_ref()?, &path).await;
    match &node {
        Ok(_) => context.status.resolve_problem(TOPIC),
        Err(error) => context.status.report_problem(
            TOPIC,
            format_args!("cannot read this Node for its metrics: {error:#}"),
        ),
    }
    node.ok()
}

pub fn pods(context: &AgentContext) -> Vec<Arc<LocalPod>> {
    context
        .pods
        .as_ref()
        .map(|pods| pods.all())
        .unwrap_or_default()
}

/// The names of the Services that select each pod, by `NAMESPACE/NAME`. The cluster agent supplies
/// them, and its last answer is kept while it cannot be reached.
#[derive(Default)]
pub struct PodServices(pub BTreeMap<String, Vec<String>>);

impl PodServices {
    pub fn of(&self, pod: &LocalPod) -> &[String] {
        self.0.get(&key(pod)).map_or(&[], Vec::as_slice)
    }

    pub async fn refresh(&mut self, context: &AgentContext, pods: &[Arc<LocalPod>]) {
        let Some(cluster_agent) = &context.cluster_agent else {
            return;
        };
        match fetch(cluster_agent, pods).await {
            Ok(services) => {
                self.0 = services;
                context.status.resolve_problem(LOOKUP_TOPIC);
            }
            Err(error) => {
                let message = format!(
                    "cannot ask the cluster agent for the Services of this node's pods: {error:#}"
                );
                context.status.report_problem(LOOKUP_TOPIC, message);
            }
        }
    }
}

fn key(pod: &LocalPod) -> String {
    format!("{}/{}", pod.namespace, pod.name)
}

async fn fetch(
    cluster_agent: &ClusterAgentClient,
    pods: &[Arc<LocalPod>],
) -> anyhow::Result<BTreeMap<String, Vec<String>>> {
    let live = pods.iter().filter(|pod| !pod.is_terminal());
    let question = lookup::ServicesRequest {
        pods: live.take(MAX_ADDRESSES).map(|pod| key(pod)).collect(),
    };
    let answer: lookup::ServicesResponse = cluster_agent
        .ask(SERVICES_ROUTE, &question, LOOKUP_TIMEOUT)
        .await?;
    Ok(answer.services)
}
