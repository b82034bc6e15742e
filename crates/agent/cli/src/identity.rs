//! Works out the cluster, node, region and instance. None of them needs the instance metadata
//! service.

use std::time::Duration;

use anyhow::{Context, ensure};
use aws_config::default_provider::region::DefaultRegionChain;
use joiner_agent_base::config::{ConfigFile, non_empty};
use joiner_agent_base::host::{Host, Instance};
use joiner_agent_base::instance;
use joiner_k8s_client::Client;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use tokio::time::{sleep, timeout};

use crate::args::{Component, RunArgs};

const NODE_TIMEOUT: Duration = Duration::from_secs(10);
const NODE_RETRY: Duration = Duration::from_secs(1);
/// The start waits this long for the instance's details. Later ones are missing from the first
/// records.
const DETAILS_TIMEOUT: Duration = Duration::from_secs(3);

pub async fn find(
    args: &RunArgs,
    config: &ConfigFile,
    client: Option<&Client>,
) -> anyhow::Result<Host> {
    let cluster = args
        .cluster_name
        .clone()
        .or_else(|| non_empty(&config.insights().cluster_name));
    let cluster = cluster.context("the cluster has no name; pass --cluster-name")?;
    let root = std::path::absolute(&args.host_root).context("--host-root")?;
    if args.only.contains(&Component::Logs) || args.only.contains(&Component::Metrics) {
        ensure!(
            args.node_name.is_some(),
            "the node has no name; pass --node-name"
        );
        ensure!(
            root.is_dir(),
            "--host-root: {} is not a folder",
            root.display()
        );
    }
    let node = match client.zip(args.node_name.as_deref()) {
        Some((client, name)) => read_node(client, name).await,
        None => None,
    };
    let node = node.unwrap_or_default();
    let label = |key| node.metadata.labels.as_ref()?.get(key).cloned();
    // A provider ID looks like `aws:///us-east-1a/i-0123456789abcdef0`.
    let provider = node.spec.as_ref().and_then(|spec| {
        spec.provider_id
            .as_ref()?
            .strip_prefix("aws:///")?
            .split_once('/')
    });
    let addresses = node
        .status
        .iter()
        .flat_map(|status| status.addresses.iter().flatten());
    let instance = Instance {
        zone: non_empty(&args.zone)
            .or_else(|| label("topology.kubernetes.io/zone"))
            .or(provider.map(|(zone, _)| zone.into())),
        id: non_empty(&args.instance_id).or(provider.map(|(_, id)| id.into())),
        address: addresses
            .filter(|address| address.type_ == "InternalIP")
            .map(|address| address.address.clone())
            .next(),
        details: Default::default(),
    };
    let region = non_empty(&args.region)
        .or_else(|| non_empty(&config.agent.region))
        .or_else(|| non_empty(&std::env::var("AWS_REGION").ok()))
        .or_else(|| label("topology.kubernetes.io/region"))
        .or_else(|| region_of(instance.zone.as_deref()?));
    let region = match region {
        Some(region) => region,
        None if args.dry_run => "unknown".to_owned(),
        None => {
            let found = DefaultRegionChain::builder().build().region().await;
            found
                .context("the AWS region is not known; pass --region")?
                .to_string()
        }
    };
    ensure!(
        region
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || letter == '-'),
        "{region:?} is not an AWS region"
    );
    let host = Host {
        cluster,
        node: args.node_name.clone().unwrap_or_default(),
        region,
        instance,
        root,
        windows: cfg!(windows),
    };
    if let Some(kind) = label("node.kubernetes.io/instance-type") {
        let _ = host.instance.details.instance_type.set(kind);
    }
    // A NodePool's instance is in no Auto Scaling group, so a burst of them costs EC2 no call.
    let may_have_group = label("karpenter.sh/nodepool").is_none();
    let details = instance::look_up(host.clone(), args.dry_run, may_have_group);
    let _ = timeout(DETAILS_TIMEOUT, tokio::spawn(details)).await;
    Ok(host)
}

/// Returns the name of the agent's own pod, or outside a pod that of the machine.
pub fn pod_name() -> String {
    ["HOSTNAME", "COMPUTERNAME"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok())
        .unwrap_or_default()
}

/// Returns a zone's region. `us-west-2a` and `us-west-2-lax-1a` are both in `us-west-2`.
fn region_of(zone: &str) -> Option<String> {
    let digit = zone.find(|letter: char| letter.is_ascii_digit())?;
    Some(zone[..=digit].to_owned())
}

async fn read_node(client: &Client, name: &str) -> Option<Node> {
    let mut cause = "no answer".to_owned();
    let attempts = async {
        loop {
            match Api::<Node>::all(client.clone())
                .get(name)
                .await
                .map_err(joiner_k8s_client::Error::from)
            {
                Ok(node) => return Some(node),
                Err(error) => {
                    cause = error.to_string();
                    if matches!(error.code(), Some(401 | 403 | 404)) {
                        return None;
                    }
                }
            }
            sleep(NODE_RETRY).await;
        }
    };
    let node = timeout(NODE_TIMEOUT, attempts).await.ok().flatten();
    if node.is_none() {
        tracing::warn!(
            "cannot read the Node {name}, so its zone and instance come from flags alone: {cause}"
        );
    }
    node
}
