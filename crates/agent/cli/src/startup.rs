//! Builds what every component is given: the clients of the API server and the kubelet, the host's
//! names and the cache of pods.

use std::sync::Arc;

use anyhow::Context as _;
use joiner_agent_base::config::ConfigFile;
use joiner_agent_base::context::{AgentContext, RunOptions};
use joiner_agent_base::emf::MetricSinks;
use joiner_agent_base::entity::EntityStore;
use joiner_agent_base::host::Host;
use joiner_agent_base::lookup::ClusterAgentClient;
use joiner_agent_base::pod_cache::PodCache;
use joiner_agent_base::status::AgentStatus;
use joiner_k8s_client::{Access, Client};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::args::{Component, PodSource, RunArgs};
use crate::identity;

pub async fn context(
    args: &RunArgs,
    config: ConfigFile,
    stop: CancellationToken,
) -> anyhow::Result<AgentContext> {
    let access = Access {
        kubeconfig: args.kubeconfig.clone(),
        context: args.context.clone(),
    };
    let kubernetes = connect(&access, args.only.contains(&Component::Cluster)).await?;
    let host = identity::find(args, &config, kubernetes.as_ref()).await?;
    let status = Arc::new(AgentStatus::default());
    let kubelet = match &args.kubelet_url {
        Some(url) => Some(
            kubelet(url, kubernetes.is_some().then_some(&access))
                .await
                .context("--kubelet-url")?,
        ),
        None => None,
    };
    let on_a_node = args
        .only
        .iter()
        .any(|component| *component != Component::Cluster)
        && !host.node.is_empty();
    let kubelet_for_pods = if args.pods_from == Some(PodSource::Api) {
        None
    } else {
        kubelet.clone()
    };
    let pods = if on_a_node {
        follow_pods(
            kubelet_for_pods,
            kubernetes.clone(),
            &config,
            &host,
            &status,
        )
    } else {
        None
    };
    let entities = EntityStore::new(&config, &host);
    let sinks = MetricSinks::new(config.joiner.metrics.filters.clone(), status.clone());
    let cluster_agent = (args.cluster_agent_url.clone())
        .map(|url| ClusterAgentClient::new(url, kubernetes.clone(), !host.windows).map(Arc::new))
        .transpose()
        .context("--cluster-agent-url")?;
    let options = Arc::new(RunOptions {
        once: args.once,
        dry_run: args.dry_run,
        bind: args.bind,
        in_container: is_in_container(&host),
        has_cluster_agent: cluster_agent.is_some() || args.only.contains(&Component::Cluster),
        cluster_listen: args.cluster_listen,
    });
    let config = Arc::new(config);
    let host = Arc::new(host);
    let tasks = TaskTracker::new();
    Ok(AgentContext {
        options,
        config,
        host,
        status,
        sinks,
        kubernetes,
        kubelet,
        cluster_agent,
        pods,
        entities,
        stop,
        tasks,
    })
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty())
}

/// Says whether the agent runs in a container. The CloudWatch agent goes by `RUN_IN_CONTAINER`,
/// which its image sets. Without that, a pod's variables or a mounted node show it.
fn is_in_container(host: &Host) -> bool {
    match std::env::var("RUN_IN_CONTAINER") {
        Ok(stated) => stated.eq_ignore_ascii_case("true"),
        Err(_) => is_set("KUBERNETES_SERVICE_HOST") || host.root.parent().is_some(),
    }
}

/// Connects to the API server if it is `required`, or if the flags or the environment name one. A
/// node's agent never falls back on `~/.kube/config`, which may name any cluster.
async fn connect(access: &Access, required: bool) -> anyhow::Result<Option<Client>> {
    if required || access.kubeconfig.is_some() || access.context.is_some() {
        return Ok(Some(access.connect().await?));
    }
    if !is_set("KUBECONFIG") && !is_set("KUBERNETES_SERVICE_HOST") {
        return Ok(None);
    }
    let warn = |error: &_| {
        tracing::warn!("going on without Kubernetes, so records lack their pods' details: {error}")
    };
    Ok(access.connect().await.inspect_err(warn).ok())
}

/// Builds a client of the kubelet, which accepts the API server's token and, on EKS, has a
/// certificate from the same authority.
async fn kubelet(url: &http::Uri, access: Option<&Access>) -> anyhow::Result<Client> {
    let mut config = match access {
        Some(access) => access.config().await?,
        None => kube::Config::new(url.clone()),
    };
    config.cluster_url = url.clone();
    config.tls_server_name = None;
    Ok(Client::try_from(config)?)
}

fn follow_pods(
    kubelet: Option<Client>,
    api: Option<Client>,
    config: &ConfigFile,
    host: &Host,
    status: &Arc<AgentStatus>,
) -> Option<PodCache> {
    let pods = PodCache::new(config);
    match kubelet {
        Some(kubelet) => tokio::spawn(pods.clone().poll(kubelet, status.clone())),
        None => tokio::spawn(pods.clone().watch(api?, host.node.clone(), status.clone())),
    };
    Some(pods)
}
