//! Connects the controller to AWS, for `--cloud aws`.

use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use joiner_aws_provider::{Aws, Session};
use joiner_controller::{Cloud, facts};
use joiner_engine::Config;
use joiner_k8s_client::Client;
use joiner_model::cloud::{CloudCall, CloudReply};

use super::Args;
use crate::commands::doctor;
use crate::exit::ExternalFailure;

const VERSION_REFRESH: Duration = Duration::from_mins(5);

struct AwsCloud(Aws);

#[async_trait::async_trait]
impl Cloud for AwsCloud {
    fn name(&self) -> &'static str {
        "aws"
    }

    async fn call(&self, call: CloudCall) -> CloudReply {
        self.0.call(call).await
    }
}

/// Connects to AWS. Settings that the flags leave unset are read from the cluster.
pub async fn open(
    args: &Args,
    client: &Client,
    ca_bundle: Option<String>,
    config: &mut Config,
) -> Result<Arc<dyn Cloud>> {
    let mut settings = args.aws.settings();
    settings.cluster_name.clone_from(&config.cluster_name);
    settings.reserved_capacity = config.settings.gates.reserved_capacity;
    settings.read_only = config.dry_run;
    settings.cluster_ca_bundle = settings.cluster_ca_bundle.or(ca_bundle);
    // A dry run's kubeconfig may trust other authorities than the controller's pod does.
    if !config.dry_run {
        Arc::make_mut(&mut config.settings).cluster_ca = settings
            .cluster_ca_bundle
            .as_deref()
            .and_then(facts::ca_digest);
    }
    settings.kubernetes_version = Some(
        facts::kubernetes_version(client)
            .await
            .context(ExternalFailure::KUBERNETES)?,
    );
    if settings.cluster_dns.is_none() {
        match facts::dns_address(client).await {
            Err(error) if error.is_forbidden() => {
                tracing::warn!(%error, "nodes will work out the DNS address themselves")
            }
            found => settings.cluster_dns = found.context(ExternalFailure::KUBERNETES)?,
        }
    }
    let session = Session::connect(args.catalog.region.as_deref(), settings.rate_factor).await?;
    let reader = client.clone();
    let aws = Aws::new(session, settings)
        .reading_cluster(move || Box::pin(doctor::cluster_facts(reader.clone())));
    let cloud = Arc::new(AwsCloud(aws));
    config.preflight = true;
    config.catalog = cloud.0.catalog();
    tokio::spawn(follow_upgrades(client.clone(), Arc::downgrade(&cloud)));
    Ok(cloud)
}

/// Keeps the provider's Kubernetes version current, so that AMI aliases follow an upgrade of the
/// control plane.
async fn follow_upgrades(client: Client, cloud: Weak<AwsCloud>) {
    loop {
        tokio::time::sleep(VERSION_REFRESH).await;
        let Some(cloud) = cloud.upgrade() else { return };
        if let Ok(version) = facts::kubernetes_version(&client).await {
            cloud.0.set_kubernetes_version(version);
        }
    }
}
